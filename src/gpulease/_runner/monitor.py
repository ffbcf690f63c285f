"""Watching a worker's GPUs and running tasks: health, outside use, and memory limits."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor

from gpulease._core.gpu import GPU, Condition
from gpulease._core.settings import Settings
from gpulease._devices.discovery import open_probes
from gpulease._devices.inventory import Inventory, Probe, Reading
from gpulease._devices.locks import HostLocks
from gpulease._runner.attempt import Attempt, Stop
from gpulease._runner.outsiders import Outsiders
from gpulease._runner.pool import Pool
from gpulease._runner.sampling import Sample, take_sample

logger = logging.getLogger("gpulease")

UNOPENED_AFTER = 60  # Seconds
_LOOKS_TO_BE_SURE = 3
_DRIVER_PATIENCE = 10  # Seconds. A driver that hangs must not hang us.
_UTILISATION_LAG = 2  # The driver averages over up to a second


class Monitor:
    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        pool: Pool,
        locks: HostLocks,
        running: Collection[Attempt],
        stop: Callable[[Attempt, Stop], None],
        report: Callable[[str, Condition], None],
    ) -> None:
        self._inventory, self._settings, self._pool, self._locks = inventory, settings, pool, locks
        self._running, self._stop, self._report = running, stop, report
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="gpulease-monitor")
        self._probes: list[Probe] | None = None
        self._one_at_a_time = asyncio.Lock()
        self._outsiders = {gpu.uuid: Outsiders(settings.outside_tolerance) for gpu in inventory.gpus}
        self.conditions = {gpu.uuid: Condition() for gpu in inventory.gpus}
        self.last_used = dict.fromkeys(self.conditions, 0.0)
        self.readings: dict[str, Reading] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self._settings.poll_interval)
            try:
                await self.look()
            except Exception:
                logger.exception("Could not check on the GPUs and tasks")

    async def look(self) -> None:
        """Bring `conditions` up to date, and stop the tasks that must stop."""
        async with self._one_at_a_time:
            began = time.monotonic()
            self._retire_idle_runners(began)
            absent = {uuid for uuid in self.conditions if not self._is_used_by_gpulease(uuid)}
            attempts = {a.runner.pids.keeper: a for a in self._running if a.runner and a.runner.pids}
            sample = await self._sample({pid: a.request.memory for pid, a in attempts.items()})
            self.readings = sample.readings
            for gpu in self._inventory.gpus:
                self._update_outsiders(gpu, sample, began, was_absent=gpu.uuid in absent)
                self.publish(gpu.uuid)
            for pid, attempt in attempts.items():
                if attempt.runner and pid in sample.trees:
                    self._check_limits(attempt, sample, pid)
            for attempt in list(self._running):
                if any(self.conditions[uuid].fault for uuid in attempt.gpus):
                    self._stop(attempt, Stop.ELSEWHERE)

    def publish(self, uuid: str) -> None:
        before, outsiders = self.conditions[uuid], self._outsiders[uuid]
        stuck = [runner.pids.runner for runner in self._pool.stuck() if uuid in runner.gpus and runner.pids]
        condition = Condition(
            outside_memory=outsiders.memory,
            outside_work=outsiders.working,
            other_run=self._locks.claimed_by_another_run(uuid),
            stuck=f"process {stuck[0]}, or one that it started, cannot be killed" if stuck else "",
            fault=before.fault or self.readings.get(uuid, Reading()).fault,
        )
        if condition != before:
            self.conditions[uuid] = condition
            self._report(uuid, condition)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _sample(self, memory_limits: dict[int, int]) -> Sample:
        def measure() -> Sample:
            if self._probes is None:
                self._probes = open_probes(self._inventory, self._settings)
            return take_sample(self._probes, memory_limits)

        if memory_limits or self._probes != []:
            try:
                async with asyncio.timeout(_DRIVER_PATIENCE):
                    return await asyncio.get_running_loop().run_in_executor(self._thread, measure)
            except TimeoutError:
                logger.warning("The GPU driver has not answered for %d s", _DRIVER_PATIENCE)
        return Sample({}, {}, frozenset())

    def _retire_idle_runners(self, now: float) -> None:
        unusable = {
            uuid
            for uuid, condition in self.conditions.items()
            if condition.fault or self._locks.claimed_by_another(uuid)
        }
        self._pool.retire_idle(
            lambda runner, use: (
                now - use.since >= self._settings.idle_timeout
                or (not unusable.isdisjoint(runner.gpus) and runner.may_hold_gpu_memory())
            )
        )
        self._pool.templates.close_unused(now - self._settings.idle_timeout)
        for uuid in self.conditions:
            if not self._locks.is_ours(uuid) and not self._pool.holders_of(uuid):
                self._locks.unmark(uuid)

    def _is_used_by_gpulease(self, uuid: str) -> bool:
        return bool(self._pool.holders_of(uuid)) or self._locks.marked_by_another(uuid)

    def _update_outsiders(self, gpu: GPU, sample: Sample, began: float, *, was_absent: bool) -> None:
        reading, outsiders = sample.readings.get(gpu.uuid), self._outsiders[gpu.uuid]
        # Another worker's processes look like strangers, but they make way when we claim the GPU.
        if reading is None or self._locks.marked_by_another(gpu.uuid):
            return
        idle_for = began - self.last_used[gpu.uuid]
        if was_absent and idle_for > 0:
            quiet = idle_for > _UTILISATION_LAG
            outsiders.update_while_absent(reading, exclusive_process=gpu.exclusive_process, quiet=quiet)
        else:
            outsiders.update_while_present(reading, sample.strangers)

    def _check_limits(self, attempt: Attempt, sample: Sample, keeper: int) -> None:
        tree = sample.trees[keeper]
        attempt.peak_memory = max(attempt.peak_memory, tree.memory)
        attempt.cpu_time = tree.cpu_time
        if tree.memory > attempt.request.memory > 0:
            self._stop(attempt, Stop.RAM)
        unopened = bool(attempt.gpus)
        for uuid in attempt.gpus:
            processes = sample.readings.get(uuid, Reading()).processes
            unopened &= (
                processes is not None and sample.unknown.isdisjoint(processes) and tree.pids.isdisjoint(processes)
            )
            if size := sum(size or 0 for pid, size in (processes or {}).items() if pid in tree.pids):
                attempt.peak_gpu_memory = max(attempt.peak_gpu_memory or 0, size)
                if size > (attempt.lease.gpu_memory or 0) > 0:
                    self._stop(attempt, Stop.GPU_MEMORY)
        if not attempt.peak_gpu_memory and attempt.unopened_looks >= 0:
            attempt.unopened_looks = attempt.unopened_looks + 1 if unopened else -1
            attempt.peak_gpu_memory = 0 if attempt.unopened_looks >= _LOOKS_TO_BE_SURE else None

    def unopened(self) -> list[int]:
        """The leases of tasks that have run for long without opening their GPUs."""
        long_ago = time.monotonic() - UNOPENED_AFTER
        return [each.lease.id for each in self._running if each.peak_gpu_memory == 0 and each.started < long_ago]
