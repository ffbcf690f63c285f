"""The supervisor's handle on the parent of a queued job."""

import asyncio
import os
import pickle
import signal
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from gpulease._host.child import tree, wire
from gpulease._host.child.shell import CommandResult
from gpulease._host.parent import record as records
from gpulease._host.parent.memory import BEAT
from gpulease._host.parent.record import TERMINATED, Record, boot_id, to_line
from gpulease._host.parent.survivors import end_survivors
from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.supervisor.runner import Runner
from gpulease._host.turns.locks import QueueLocks
from gpulease._model import messages
from gpulease._model.lease import StopReason, Usage
from gpulease._model.messages import Launch, Order, Reply

_RETRY = 0.25  # Seconds


class Parent(Runner):
    """Our handle on a try's parent. Whether we have started it or adopted it, we know only what its record says."""

    def __init__(
        self, attempt: Attempt, launch: Launch, record: Record, locks: QueueLocks, channel: socket.socket | None = None
    ) -> None:
        """Connect to the parent. One that is new has a `channel`, on which it waits for its command."""
        super().__init__(launch, attempt.gpus)
        self._attempt = attempt
        self._record = record
        self._locks = locks
        self._channel = channel
        self._connection = None if record.ended else record.connect()
        self._hung_up = self._loop.create_future()
        self._following = self._loop.create_task(self._follow())

    async def call(self, message: Sequence[wire.Buffer]) -> tuple[Reply, list[wire.Buffer]] | None:
        if self._channel:
            with suppress(OSError), self._channel:
                self._channel.setblocking(False)
                for piece in message:
                    await self._loop.sock_sendall(self._channel, piece)
        else:
            self._attempt.started = _monotonic(self._attempt.grant.began)
        if self._attempt.stop:
            self.end(Order.STOP)
        await asyncio.wait([self.gone, self._hung_up], return_when=asyncio.FIRST_COMPLETED)
        return self._answer() if self.gone.done() else None

    def end(self, order: Order) -> None:
        self.ending = True
        self._send(records.Order((self._attempt.stop or StopReason.WORKER_CLOSING).name, order == Order.KILL))
        if self.pids and self._connection:
            tree.send([self.pids.keeper], signal.SIGCONT)

    def hang_up(self) -> None:
        if not self._hung_up.done():
            self._hung_up.set_result(None)

    def last_output(self, lease: int) -> str:
        return self._record.ended.output if self._record.ended else ""

    def end_of_call(self) -> float:
        ended = self._record.ended
        return max(self._attempt.started, _monotonic(ended.time)) if ended else time.monotonic()

    async def _follow(self) -> None:
        """Wait until all processes of the try are gone, whether or not its parent lives to say so."""
        record = self._record
        if self._connection:
            self._beat()
            with self._connection:
                await self._listen(self._connection)
            self._connection = None
        while not record.ended:
            try:
                record.read_again()  # The parent may have ended before it could say so.
                break
            except OSError:
                await asyncio.sleep(_RETRY)
        if not record.ended:
            await self._outlast_survivors()
        self._locks.tries.pop(record.head.tag, None)
        self.ending = True
        self.gone.set_result(None)

    async def _listen(self, connection: socket.socket) -> None:
        record = self._record
        while not record.ended:
            if record.began:
                self.pids = messages.Started(record.began.pid, record.began.pid)
            try:
                line = await self._loop.sock_recv(connection, records.LONGEST_LINE)
            except ConnectionResetError:  # This only says that our last order went unread.
                continue
            if not line:
                return
            record.take(line)

    async def _outlast_survivors(self) -> None:
        """End what a lost parent has left running, and keep its GPUs locked meanwhile."""
        head = self._record.head
        self.pids = None
        if head.boot != boot_id():
            self.loss = "the host was restarted"
            return
        self.loss = f"its parent process {'was killed' if self._record.began else 'could not start'}"
        with ExitStack() as stack:
            for fd in self._locks.share(head.gpus):  # Some of them may have closed their own.
                stack.callback(os.close, fd)
            for pause in end_survivors(self._record, lambda: self._locks.is_alive(head.tag)):
                await asyncio.sleep(pause)

    def _answer(self) -> tuple[Reply, list[wire.Buffer]] | None:
        """Return what a runner would have. The parent has the last word on whether the try was stopped, and why."""
        attempt = self._attempt
        ended = self._record.ended
        scratch = self._record.head.scratch
        if not ended:
            return None
        if ended.stop == TERMINATED:
            self.loss = "its parent process got SIGTERM, as at a shutdown"
            return None
        if scratch and not self._channel and not (ended.stop or ended.reason or os.path.isdir(scratch)):
            self.loss = f"its outputs were removed from {os.path.dirname(scratch)} while no queue ran"
            return None
        attempt.stop = StopReason.__members__.get(ended.stop, StopReason.WORKER_CLOSING) if ended.stop else None
        seen = attempt.measured
        seen.peak_memory = max(seen.peak_memory, ended.peak_memory)
        seen.peak_gpu_memory = max(seen.peak_gpu_memory or 0, ended.peak_gpu_memory) or seen.peak_gpu_memory
        self.ended = messages.Ended(ended.code, "", ended.grace_ran_out and bool(ended.stop))
        usage = Usage(self.end_of_call() - attempt.started, ended.cpu_time, ended.peak_memory)
        assert attempt.command
        failure = attempt.command.failure(ended.reason, ended.code, ended.output) if ended.reason else None
        reply = Reply(
            failure=str(failure or ""),
            reason=ended.reason,
            plain=True,
            out_of_memory=ended.out_of_memory,
            wall_time=usage.wall_time,
            cpu_time=usage.cpu_time,
            peak_memory=usage.peak_memory,
            stopped=bool(ended.stop),
            remarks=tuple(ended.remarks),
        )
        return reply, [pickle.dumps(failure or CommandResult(0, "", "", usage))]

    def _beat(self) -> None:
        """Tell the parent, again and again, that our monitor holds the job to its memory."""
        if self._connection and (self._attempt.request.memory or self._attempt.lease.gpu_memory):
            self._send(records.Order())
            self._loop.call_later(BEAT, self._beat)

    def _send(self, order: records.Order) -> None:
        if self._connection:
            with suppress(OSError):
                self._connection.send(to_line(order), socket.MSG_NOSIGNAL)


def _monotonic(moment: float) -> float:
    return time.monotonic() - (time.time() - moment)
