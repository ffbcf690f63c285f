"""The leases that one worker holds, and the running of one try under each."""

from __future__ import annotations

import asyncio
import pickle
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed import Worker

from gpulease._core.lease import Lease
from gpulease._core.request import WHOLE, Request
from gpulease._core.settings import Settings
from gpulease._core.text import plain
from gpulease._devices.inventory import Inventory
from gpulease._files.courier import Courier, Errand, delivery_name
from gpulease._plugins import execution, internals, messages, relay, transfer
from gpulease._runner.attempt import Attempt, Outcome, Stop
from gpulease._runner.monitor import Tell
from gpulease._runner.supervisor import Supervisor

_EXCLUSIVE_POLL = 0.02
_DETAIL_LENGTH = 2000


@dataclass
class Held:
    key: Key | None  # None for a rank of a group
    attempt: Attempt
    may_grow: bool
    taken: bool = False  # We have been asked to run it
    fetching: asyncio.Task[None] | None = None  # Its input files


class Tenancy:
    def __init__(
        self, worker: Worker, supervisor: Supervisor, inventory: Inventory, settings: Settings, tell: Tell
    ) -> None:
        self._worker, self._supervisor, self._tell, self._warn_after = worker, supervisor, tell, settings.warn_after
        self._gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
        folder = Path(worker.local_directory, "gpulease-files")
        self._courier = Courier(folder, partial(relay.ask_depot, worker), settings.input_cache)
        self.leases: dict[int, Held] = {}
        self.granted: dict[Key | None, Held] = {}  # Not yet taken
        self.latest = 0
        self.exclusive: set[int] = set()

    def grant(
        self,
        key: Key | None,
        lease: int,
        lane: int,
        gpus: Sequence[str],
        fraction: int,
        gpu_memory: int,
        request: tuple[Any, ...],
        kind: str,
        may_grow: bool,
        restarts: int,
        submission: int,
        latest_submission: int,
    ) -> None:
        own = tuple(self._gpus[uuid] for uuid in gpus)
        granted = Lease(lease, own, fraction / WHOLE, gpu_memory or None, restarts=restarts)
        name = "The rank" if key is None else f"The task {key_split(key)}"
        attempt = Attempt(granted, lane, Request(*request), kind, name, submission, latest_submission)
        self.leases[lease] = held = Held(key, attempt, may_grow)
        self.latest = lease
        if key is not None:
            self.granted[key] = held
        if held.attempt.request.exclusive:
            self.exclusive.add(lease)

    def revoke(self, lease: int) -> None:
        if held := self.leases.get(lease):
            if held.taken:
                self._supervisor.stop(held.attempt, Stop.ELSEWHERE)
                if held.fetching:
                    held.fetching.cancel()
            else:
                self.granted.pop(held.key, None)
                self._end(held, Outcome())

    def recall(self, lease: int) -> None:
        if held := self.leases.get(lease):
            self._supervisor.recall(held.attempt)

    async def run(self, held: Held, packing: Awaitable[transfer.Packed]) -> Outcome:
        """One try, after which the lease has ended."""
        held.taken = True
        outcome, errand, group = Outcome(), None, held.attempt.lease.group
        try:
            try:
                packed = await packing
                if packed.job and packed.job.shipment:
                    delivery = delivery_name(self._worker.address, held.attempt.lease.id)
                    errand = Errand(self._courier, packed.job, group.rank if group else None, delivery)
                    packed = transfer.pack_command(errand.job)
                    held.fetching = asyncio.create_task(errand.fetch_inputs())
                    await asyncio.wait([held.fetching])
                    if not held.fetching.cancelled():
                        held.fetching.result()
                outcome = await self._attempt(held.attempt, packed)
                ago = time.monotonic() - held.attempt.ended
                outcome = outcome._replace(ended=time.time() - ago + self._worker.scheduler_delay)
            finally:
                self._end(held, outcome)  # The GPUs need not wait for files to travel.
            await asyncio.sleep(0)  # Let the lane's next task start first.
            if errand:
                await errand.finish_log()
                if outcome.reply and not outcome.failed:
                    await errand.deliver_outputs()
            return outcome
        finally:
            if errand:
                await errand.clean_up()

    async def _attempt(self, attempt: Attempt, packed: transfer.Packed) -> Outcome:
        if packed.job:
            attempt.is_command, attempt.name = True, "The command"
        if attempt.request.exclusive:
            await self._wait_for_ordinary_tasks(attempt)
        return await self._supervisor.run(attempt, packed.function, packed.arguments)

    async def _wait_for_ordinary_tasks(self, attempt: Attempt) -> None:
        tell_at: float | None = time.monotonic() + self._warn_after
        while not attempt.stop and (running := execution.ordinary_tasks_running(self._worker)):
            if tell_at and time.monotonic() > tell_at:
                tell_at = None
                self._tell(
                    attempt.lease.id,
                    f"is exclusive, and waits for the ordinary task {key_split(running[0])} to end. If that one "
                    "waits for it in turn, it must do so inside `with worker_client()`.",
                )
            await asyncio.sleep(_EXCLUSIVE_POLL)

    def _end(self, held: Held, outcome: Outcome) -> None:
        lease = held.attempt.lease.id
        del self.leases[lease]
        usage = tuple(outcome.usage) if outcome.usage else None
        result = "failed" if outcome.failed else "succeeded" if outcome.reply else "stopped"
        again = "larger" if outcome.out_of_memory and held.may_grow else "fresh" * outcome.needs_fresh
        # As bytes, because Dask would otherwise measure each part of each message.
        detail, began = plain(outcome.account[-_DETAIL_LENGTH:]), bool(held.attempt.started)
        report = pickle.dumps((lease, began, usage, outcome.ended, result, detail, again))
        internals.send_to_scheduler(self._worker, {"op": messages.ENDED, "report": report})
        if lease in self.exclusive:
            self.exclusive.remove(lease)
            execution.resume_threads(self._worker)
