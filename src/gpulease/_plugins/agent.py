"""The worker plugin: it offers the worker's GPUs, and runs leased tasks in processes of their own."""

from __future__ import annotations

import asyncio
import os
import pickle
import socket
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dask.system import CPU_COUNT
from dask.typing import Key
from dask.utils import key_split
from distributed import Reschedule, Worker, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from gpulease._core.gpu import Condition, Offer
from gpulease._core.lease import Lease
from gpulease._core.request import WHOLE, Request
from gpulease._core.settings import Settings
from gpulease._devices import allocation
from gpulease._devices.inventory import Inventory
from gpulease._files.courier import Courier, Errand
from gpulease._plugins import handshake, internals, lifetime, messages, relay, transfer
from gpulease._runner.attempt import Attempt, Outcome, Stop
from gpulease._runner.supervisor import Supervisor
from gpulease._tasks import guard

_EXCLUSIVE_POLL = 0.02
_SIGNAL_SPREAD = 0.3  # Seconds within which Slurm signals all processes of a job


def granted_cpus(environ: Mapping[str, str]) -> int:
    return (
        allocation.granted(environ, "SLURM_CPUS_PER_TASK")
        or allocation.granted(environ, "SLURM_CPUS_ON_NODE")
        or CPU_COUNT
    )


def granted_memory(environ: Mapping[str, str]) -> int:
    return allocation.granted(environ, "SLURM_MEM_PER_NODE") << 20 or MEMORY_LIMIT


def closing_time(settings: Settings) -> float:
    """How long before its job's end a worker leaves, so that Slurm's own signal reaches no task."""
    return lifetime.HANDOVER + settings.grace + 2


def make_offer(inventory: Inventory, threads: int) -> Offer:
    return Offer(
        worker="",
        host=socket.gethostname(),
        gpus=inventory.gpus,
        distances=inventory.distances,
        cpus=granted_cpus(os.environ),
        memory=granted_memory(os.environ),
        allocation=f"{os.environ.get('SLURM_JOB_ID', '')} {sorted(os.sched_getaffinity(0))}",
        slots=threads,
        note=inventory.note,
    )


@dataclass
class _Held:
    key: Key
    attempt: Attempt
    may_grow: bool
    taken: bool = False  # Dask has asked us to run it
    fetching: asyncio.Task[None] | None = None  # Its input files


class Agent(WorkerPlugin):
    name = messages.PLUGIN_NAME

    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        environ: Mapping[str, str],
        *,
        remote: bool,
        owns_process: bool = True,
    ) -> None:
        """`environ` is what tasks get: the user's own, without the worker's mask and thread limits."""
        self.inventory, self._settings, self.environ = inventory, settings, environ
        self._remote, self._owns_process = remote, owns_process

    async def setup(self, worker: Worker) -> None:
        self._worker, settings = worker, self._settings
        self._gpus = {gpu.uuid: gpu for gpu in self.inventory.gpus}
        self._leases: dict[int, _Held] = {}
        self._granted: dict[Key, _Held] = {}  # Not yet taken
        self._exclusive: set[int] = set()
        self._chores: list[asyncio.Task[None]] = []
        self._joined = False
        self.supervisor = Supervisor(
            self.inventory, settings, self.environ, worker.scheduler.address, self._report_condition
        )
        folder = Path(worker.local_directory, "gpulease-files")
        self._courier = Courier(folder, partial(relay.ask_depot, worker), settings.input_cache)
        worker.stream_handlers |= {
            messages.GRANT: self._grant,
            messages.REVOKE: self._revoke,
            messages.RECALL: self._recall,
        }
        internals.take_over_leased_tasks(worker, self._run, lambda: not self._exclusive)
        internals.after_upload(worker, self.supervisor.pool.outdate_all)
        guard.agents[self] = self._owns_process
        await self.supervisor.start()
        seconds_left = None
        if self._remote:
            self._start(lifetime.stay_in_contact(worker, settings.contact_timeout, self.supervisor.stop_all))
            if end := await asyncio.to_thread(allocation.job_end_time, self.environ):
                seconds_left = end - time.time() - closing_time(settings)
                self._start(lifetime.leave_after(worker, seconds_left))
        # With no pause between them, so that nothing is granted on a GPU that outsiders already use.
        offer = pickle.dumps(make_offer(self.inventory, worker.state.nthreads))
        self._send(op=messages.JOIN, identity=handshake.identity(), offer=offer, seconds_left=seconds_left)
        self._joined = True
        for uuid, condition in self.supervisor.monitor.conditions.items():
            self._report_condition(uuid, condition)

    async def teardown(self, worker: Worker) -> None:
        if self in guard.agents:
            del guard.agents[self]
            for chore in self._chores:
                chore.cancel()
            await self.supervisor.close()

    def _start(self, chore: Coroutine[None, None, None]) -> None:
        self._chores.append(asyncio.create_task(chore))

    def _send(self, **message: Any) -> None:
        internals.send_to_scheduler(self._worker, message)

    def _report_condition(self, uuid: str, condition: Condition) -> None:
        if self._joined:
            self._send(op=messages.CONDITION, uuid=uuid, condition=tuple(condition))

    def _grant(
        self,
        key: Key,
        lease: int,
        lane: int,
        gpus: Sequence[str],
        fraction: int,
        gpu_memory: int,
        request: tuple[Any, ...],
        kind: str,
        may_grow: bool,
    ) -> None:
        granted = Lease(lease, tuple(self._gpus[uuid] for uuid in gpus), fraction / WHOLE, gpu_memory or None)
        attempt = Attempt(granted, lane, Request(*request), kind, f"The task {key_split(key)}")
        self._leases[lease] = self._granted[key] = _Held(key, attempt, may_grow)
        if attempt.request.exclusive:
            self._exclusive.add(lease)

    def _revoke(self, lease: int) -> None:
        if held := self._leases.get(lease):
            if held.taken:
                self.supervisor.stop(held.attempt, Stop.ELSEWHERE)
                if held.fetching:
                    held.fetching.cancel()
            else:
                del self._granted[held.key]
                self._end(held, Outcome())

    def _recall(self, lease: int) -> None:
        if held := self._leases.get(lease):
            self.supervisor.recall(held.attempt)

    def _end(self, held: _Held, outcome: Outcome) -> None:
        lease = held.attempt.lease.id
        del self._leases[lease]
        usage = tuple(outcome.usage) if outcome.usage else None
        grow = outcome.out_of_memory and held.may_grow
        self._send(op=messages.ENDED, lease=lease, usage=usage, grow=grow, fresh=outcome.needs_fresh)
        if lease in self._exclusive:
            self._exclusive.remove(lease)
            internals.resume_threads(self._worker)

    async def _run(
        self, key: Key, node: internals.GraphNode, inputs: dict[Key, object], input_bytes: int
    ) -> internals.Finished:
        # A task that is cancelled and submitted again gets a new lease while Dask still awaits the old call.
        while held := self._granted.pop(key, None):
            held.taken = True
            outcome, stopped = await self._run_once(held, node, inputs, input_bytes)
            if key in self._granted:
                continue
            if outcome.out_of_memory and held.may_grow:
                break
            if outcome.failed and "SLURM_JOB_ID" in self.environ:
                await asyncio.sleep(_SIGNAL_SPREAD)  # If its job was cancelled, we go too, and it runs elsewhere.
            if outcome.error:
                raise internals.TaskFailed(outcome.error)
            if outcome.reply and outcome.usage:
                return internals.Finished(await transfer.unpack(outcome), stopped - outcome.usage.wall_time, stopped)
        raise Reschedule  # This costs the task no retry.

    async def _run_once(
        self, held: _Held, node: internals.GraphNode, inputs: dict[Key, object], input_bytes: int
    ) -> tuple[Outcome, float]:
        outcome, errand = Outcome(), None
        try:
            try:
                packed = await transfer.pack(node, inputs, input_bytes)
                if packed.job and packed.job.shipment:
                    errand = Errand(self._courier, packed.job)
                    packed = transfer.pack_command(errand.job)
                    held.fetching = asyncio.create_task(errand.fetch_inputs())
                    await asyncio.wait([held.fetching])
                    if not held.fetching.cancelled():
                        held.fetching.result()
                outcome = await self._attempt(held.attempt, packed)
            finally:
                self._end(held, outcome)  # The GPUs need not wait for files to travel.
            stopped = time.time()
            await asyncio.sleep(0)  # Let the lane's next task start first.
            if errand:
                await errand.finish_log()
                if outcome.reply and not outcome.failed:
                    await errand.deliver_outputs()
            return outcome, stopped
        finally:
            if errand:
                await errand.clean_up()

    async def _attempt(self, attempt: Attempt, packed: transfer.Packed) -> Outcome:
        if packed.job:
            attempt.is_command, attempt.name = True, "The command"
        while attempt.request.exclusive and not attempt.stop and internals.ordinary_tasks_running(self._worker):
            await asyncio.sleep(_EXCLUSIVE_POLL)
        return await self.supervisor.run(attempt, packed.function, packed.arguments)
