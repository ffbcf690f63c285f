"""The supervisor of a queue. Each try gets a parent of its own, which goes on without us, and which we can adopt."""

import asyncio
import errno
import os
import secrets
import socket
from contextlib import ExitStack
from dataclasses import dataclass

from gpulease._host.child.log import open_log, reserve_room
from gpulease._host.parent.folder import Tries
from gpulease._host.parent.parent import Assignment, Descriptors
from gpulease._host.parent.record import Head, Record, boot_id
from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.supervisor.parent import Parent
from gpulease._host.supervisor.pool import Use
from gpulease._host.supervisor.runner import Runner
from gpulease._host.supervisor.supervisor import Supervisor
from gpulease._host.turns.locks import QueueLocks
from gpulease._model.errors import GPULeaseError

_LASTING_ERRORS = (errno.EISDIR, errno.ENOTDIR, errno.ELOOP)  # No wait mends these.
_RETRY = 0.25  # Seconds


@dataclass(eq=False)
class QueueSupervisor(Supervisor):
    tries: Tries

    def _open_locks(self) -> QueueLocks:
        self._queue_locks = QueueLocks(self.settings.lock_file, self.surroundings.cluster, self.environ)
        return self._queue_locks

    def scratch_for(self, attempt: Attempt) -> str:
        return self._record_of(attempt).head.scratch if attempt.grant.began else str(self.tries.new_scratch())

    async def _runner_for(self, attempt: Attempt) -> Runner | None:
        parent = self._adopt(attempt) if attempt.grant.began else await self._start(attempt)
        if parent:
            self.pool.add(parent, Use.of(attempt, self.settings))
        return parent

    def _adopt(self, attempt: Attempt) -> Runner:
        record = self._record_of(attempt)
        record.is_adopted = True
        self._queue_locks.tries[record.head.tag] = record.head.gpus
        attempt.measured.unopened_looks = -1  # It may have had its GPU open before.
        granted = {uuid for rank in self.tries.find(record.head.job, record.head.number) for uuid in rank.head.gpus}
        attempt.measured.stray_gpus = frozenset(granted) - attempt.allowed_gpus  # They have left the pool.
        return Parent(attempt, self._launch_for(attempt), record, self._queue_locks)

    async def _start(self, attempt: Attempt) -> Runner | None:
        """Claim the GPUs and start a parent. Return None if that cannot be done just now, as on a full disk."""
        in_the_way = self.pool.leaving_from(attempt.gpus)
        if not (await self.pool.wait_until_gone(in_the_way) and await self._claim(attempt)):
            return None
        if not all(map(self._locks.claim, attempt.gpus)):  # Another share may have taken the claim with it meanwhile.
            return None
        try:
            return self._fork(attempt)
        except OSError as error:
            if error.errno in _LASTING_ERRORS:
                raise GPULeaseError(f"Cannot write {error.filename}: {error.strerror}.") from None
            self.tries.on_trouble()
            await asyncio.sleep(_RETRY)
            return None

    def _fork(self, attempt: Attempt) -> Runner:
        """Record the try, and ask the template for its parent. From then on, the parent's socket can be reached."""
        launch = self._launch_for(attempt)
        record = self.tries.new_record(self._head_of(attempt))
        with ExitStack() as ours, ExitStack() as undo:
            log = open_log(record.head.log)
            ours.callback(os.close, log)
            reserve_room(log)
            listener = ours.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(record.address)
            listener.listen()
            channel, their_channel = socket.socketpair()
            ours.enter_context(their_channel)
            undo.enter_context(channel)
            file = record.create()
            ours.callback(os.close, file)
            undo.callback(record.path.unlink)
            locks = self._queue_locks.hand_over(record.head.tag, attempt.gpus)
            undo.callback(self._queue_locks.tries.pop, record.head.tag)
            for fd in locks:
                ours.callback(os.close, fd)
            fds = Descriptors(their_channel.fileno(), listener.fileno(), file, log, *locks)
            assignment = Assignment(record, launch.env, attempt.request.memory, self.settings)
            self.pool.templates.plain().fork(assignment, fds)
            undo.pop_all()
            self.tries.keep(record)
            return Parent(attempt, launch, record, self._queue_locks, channel)

    def _head_of(self, attempt: Attempt) -> Head:
        command = attempt.command
        limits = attempt.call and attempt.call.limits
        group = attempt.lease.group
        assert command and command.log and command.batch and command.batch.queued and limits
        return Head(
            *command.batch.queued,
            number=command.batch.earlier_tries + attempt.lease.restarts + 1,
            rank=group.rank if group else 0,
            ranks=group.size if group else 1,
            tag=secrets.randbits(62),
            boot=boot_id(),
            gpus=attempt.grant.gpus,
            fraction=attempt.grant.fraction,
            gpu_memory=attempt.grant.gpu_memory,
            log=command.log,
            scratch=attempt.scratch,
            signal=limits.signal,
            grace=limits.grace,
        )

    def _record_of(self, attempt: Attempt) -> Record:
        batch = attempt.command and attempt.command.batch
        assert batch and batch.queued
        ranks = self.tries.find(batch.queued.id, batch.earlier_tries + attempt.lease.restarts + 1)
        return ranks[attempt.lease.group.rank if attempt.lease.group else 0]
