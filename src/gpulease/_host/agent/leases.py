"""The leases that one worker holds, and the running of one try under each."""

import asyncio
import os
import pickle
import re
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from gpulease._host.agent import transfer
from gpulease._host.child.log import add_to_log
from gpulease._host.child.stacks import as_call_stack
from gpulease._host.devices.inventory import in_lease_order
from gpulease._host.files.scratch import CommandFiles, InputCache, delivery_name
from gpulease._host.files.shipment import FileRequest
from gpulease._host.supervisor.attempt import Attempt, Outcome
from gpulease._host.supervisor.supervisor import Supervisor
from gpulease._model.errors import TransferError
from gpulease._model.events import NEVER_OPENED
from gpulease._model.lease import Lease, Rerun, StopReason
from gpulease._model.messages import Forwarded, Granted, LeaseEnded, Question, ToBroker, ToRank
from gpulease._model.request import WHOLE
from gpulease._model.text import plain

_EXCLUSIVE_POLL = 0.02
_DETAIL_LENGTH = 2000
_LONGEST_LABEL = 40
_TOKEN = re.compile(r"-([0-9a-f]{6})[0-9a-f-]{26,30}(?![0-9a-f])")  # A digest or a UUID


class Worker(Protocol):
    """What an agent needs of the worker that it runs in. The defaults are for one with no peers and no Dask."""

    address: str
    host_address: str  # At which the ranks of a group reach this host

    def send(self, message: ToBroker) -> None: ...

    def scratch_folder(self) -> Path:
        """Return a private folder for scratch files, which goes with the worker. It may not exist yet."""

    async def ask_broker(self, question: Question, **arguments: Any) -> Any: ...

    async def ask_agent(self, worker: str, request: ToRank) -> Any:
        raise OSError(f"There is no worker {worker}.")

    def scheduler_time(self, local: float) -> float:
        return local

    def name_of(self, key: Hashable) -> str:
        return "command"

    def forwarded_logging(self) -> tuple[Forwarded, ...]:
        return ()

    def ordinary_tasks_running(self) -> list[Any]:
        return []

    def resume_threads(self) -> None:
        """Let ordinary tasks start again, after an exclusive one."""
        return


@dataclass
class Held:
    grant: Granted
    attempt: Attempt
    taken: bool = False  # We have been asked to run it
    fetching: asyncio.Task[None] | None = None  # Its input files
    log: str | None = None  # A command's
    remarks: tuple[str, ...] = ()
    logged: int = 0  # How many of those


@dataclass(eq=False)
class WorkerLeases:
    _worker: Worker
    _supervisor: Supervisor
    _was_cut_short: Callable[[Outcome], Awaitable[bool]] | None

    def __post_init__(self) -> None:
        self._gpus = {gpu.uuid: gpu for gpu in self._supervisor.inventory.gpus}
        self.leases: dict[int, Held] = {}
        self.granted: dict[Hashable, Held] = {}  # Not yet taken, by key
        self.latest = 0
        self.exclusive: set[int] = set()
        self.unfinished = 0  # Tasks and ranks whose outcome has not been handed over
        self._files: set[CommandFiles] = set()
        self._is_closing = False

    @cached_property
    def _cache(self) -> InputCache:
        folder = self._worker.scratch_folder() / "gpulease-files"
        return InputCache(folder, self.ask_for_files, self._supervisor.settings.input_cache)

    @contextmanager
    def counted(self) -> Iterator[None]:
        self.unfinished += 1
        try:
            yield
        finally:
            self.unfinished -= 1

    def stop_all(self, why: StopReason = StopReason.WORKER_CLOSING) -> None:
        self._is_closing = True
        for lease in list(self.leases):
            self.revoke(lease, why)

    def leave_logs(self) -> None:
        for files in self._files:
            files.leave_log()

    def grant(self, grant: Granted) -> None:
        gpus = in_lease_order(self._supervisor.inventory, [self._gpus[uuid] for uuid in grant.gpus])
        lease = Lease(grant.lease, gpus, grant.fraction / WHOLE, grant.gpu_memory or None, restarts=grant.restarts)
        name = "The rank" if grant.key is None else f"The task {self._worker.name_of(grant.key)}"
        self.leases[lease.id] = held = Held(grant, Attempt(grant, lease, name, label=_label(grant.key)))
        self.latest = lease.id
        self._supervisor.sharing.add(held.attempt)
        if grant.key is not None:
            self.granted[grant.key] = held
        if grant.request.exclusive:
            self.exclusive.add(lease.id)
        if self._is_closing:
            self.revoke(lease.id, StopReason.WORKER_CLOSING)

    def note(self, lease: int, remark: str) -> None:
        if held := self.leases.get(lease):
            held.remarks += (remark,)
            _log_remarks(held)

    def revoke(self, lease: int, reason: StopReason, *, unless_running: bool = False) -> None:
        held = self.leases.get(lease)
        if not held or (unless_running and self._supervisor.is_under_way(held.attempt)):
            return
        if reason is StopReason.RECALLED:
            self._supervisor.recall(held.attempt)
        elif held.taken:
            self._supervisor.stop(held.attempt, reason)
            if held.fetching:
                held.fetching.cancel()
        else:
            self.granted.pop(held.grant.key, None)
            self._end(held, Outcome(stop=reason))

    async def stacks(self, keys: Collection[Hashable] | None) -> dict[Hashable, list[str]]:
        """Return the stacks of the functions that run, as `client.call_stack` gives them."""
        tasks = (held.attempt for held in self.leases.values() if held.grant.key is not None)
        attempts = (each for each in tasks if keys is None or each.grant.key in keys)
        runners = {each.grant.key: each.runner for each in attempts if each.runner and not each.is_command}
        dumps = await asyncio.gather(*(runner.stack() for runner in runners.values()))
        return {key: frames for key, dump in zip(runners, dumps, strict=True) if (frames := as_call_stack(dump))}

    async def ask_for_files(self, request: FileRequest) -> Any:
        route = {"server_id": request.shipment[0], "request": pickle.dumps(request)}
        answer = pickle.loads(await self._worker.ask_broker(Question.FILES, **route))
        if answer.problem:
            raise TransferError(answer.problem)
        return answer.value

    async def run(self, held: Held, packing: Awaitable[transfer.Packed]) -> Outcome:
        """Run one try, and end its lease."""
        held.taken = True
        outcome = Outcome()
        files = None
        try:
            try:
                packed = await packing
                held.attempt.command = packed.command
                if packed.command and packed.command.shipment:
                    delivery = delivery_name(self._worker.address, held.attempt.lease.id)
                    group = held.attempt.lease.group
                    scratch = held.attempt.scratch = self._supervisor.scratch_for(held.attempt)
                    files = CommandFiles(self._cache, packed.command, group.rank if group else None, delivery, scratch)
                    self._files.add(files)
                    packed = transfer.pack_command(files.command)
                if files and not held.grant.began:
                    held.fetching = asyncio.create_task(files.fetch_inputs())
                    await asyncio.wait([held.fetching])
                    if not held.fetching.cancelled():
                        held.fetching.result()
                held.log = packed.command.log if packed.command else None
                outcome = await self._attempt(held.attempt, packed)
                ago = time.monotonic() - held.attempt.ended
                outcome = outcome._replace(ended=self._worker.scheduler_time(time.time() - ago))
            finally:
                self._end(held, outcome)  # The GPUs need not wait for files to travel.
            await asyncio.sleep(0)  # Let the booking's next task start first.
            if files:
                await files.finish_log()
                if outcome.reply and not outcome.failed:
                    await files.deliver_outputs()
            return outcome
        finally:
            if files:
                self._files.remove(files)
                # A try that has a record may have to deliver again, until its result is stored.
                await files.clean_up(keep_scratch=bool(held.attempt.scratch and held.attempt.started))

    async def _attempt(self, attempt: Attempt, packed: transfer.Packed) -> Outcome:
        if packed.command:
            attempt.name = "The command"
            if (folder := packed.command.caller_cwd) and not packed.command.cwd and not os.path.isdir(folder):
                self._supervisor.tell(
                    attempt.lease.id, f"runs in another folder: {socket.gethostname()} has no {folder}."
                )
        if attempt.request.exclusive:
            await self._wait_for_ordinary_tasks(attempt)
        attempt.forwarded = self._worker.forwarded_logging()
        outcome = await self._supervisor.run(attempt, packed.function, packed.arguments)
        if self._was_cut_short and await self._was_cut_short(outcome):
            return Outcome(outcome.usage, stop=StopReason.JOB_ENDING)
        return outcome

    async def _wait_for_ordinary_tasks(self, attempt: Attempt) -> None:
        tell_at: float | None = time.monotonic() + self._supervisor.settings.warn_after
        while not attempt.stop and (running := self._worker.ordinary_tasks_running()):
            if tell_at and time.monotonic() > tell_at:
                tell_at = None
                self._supervisor.tell(
                    attempt.lease.id,
                    f"is exclusive, and waits for the ordinary task {self._worker.name_of(running[0])} to end. "
                    "If that one waits for it in turn, it must do so inside `with worker_client()`.",
                )
            await asyncio.sleep(_EXCLUSIVE_POLL)

    def _end(self, held: Held, outcome: Outcome) -> None:
        lease = held.attempt.lease.id
        del self.leases[lease]
        _log_remarks(held, *_last_words(outcome))
        self._supervisor.sharing.remove(held.attempt)  # The scheduler must hear whose turn it is, before the end.
        result = "failed" if outcome.failed else "succeeded" if outcome.reply else "stopped"
        rerun = Rerun.FRESH if outcome.needs_fresh else None
        if outcome.out_of_memory and held.grant.may_grow:
            rerun = Rerun.LARGER
        detail = plain(outcome.account[-_DETAIL_LENGTH:])
        self._worker.send(
            LeaseEnded(
                lease,
                result,
                outcome.usage,
                outcome.ended,
                detail,
                outcome.stop,
                rerun,
                kept=self._supervisor.kept_after(held.attempt),
                was_first=held.attempt.was_first,
                load_time=outcome.load_time,
                load_error=transfer.pickled_error(outcome) if outcome.load_failed and not rerun else None,
                has_begun=bool(held.attempt.started),
                reason=plain(outcome.reason),
                remarks=held.remarks,
            )
        )
        if lease in self.exclusive:
            self.exclusive.remove(lease)
            self._worker.resume_threads()


def _last_words(outcome: Outcome) -> list[str]:
    if outcome.error:
        return [outcome.error.reason]
    if outcome.stop and outcome.stop is not StopReason.CANCELLED:
        return [f"was stopped: {outcome.stop}."]
    return [NEVER_OPENED] if outcome.usage and outcome.usage.peak_gpu_memory == 0 and not outcome.failed else []


def _log_remarks(held: Held, *more: str) -> None:
    """Add new remarks to a command's log. Before its start, they would make that look like an earlier try's."""
    if held.log and held.attempt.started:
        for remark in (*held.remarks[held.logged :], *more):
            add_to_log(held.log, f"gpulease: the command {remark}")
        held.logged = len(held.remarks)


def _label(key: Hashable) -> str:
    """Return the start of the key, which `gpulease explain` takes."""
    text = _TOKEN.sub(r"-\1", str(key))
    return plain(text).replace("\n", " ")[:_LONGEST_LABEL]
