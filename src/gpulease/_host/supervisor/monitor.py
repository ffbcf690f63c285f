"""Measuring a worker's GPUs and running tasks: health, outside use, and memory limits."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from gpulease._host.child.sample import Sample, take_sample
from gpulease._host.devices.discovery import open_probes
from gpulease._host.devices.inventory import Inventory, Probe, Reading
from gpulease._host.devices.outsiders import Outsiders
from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.supervisor.hook import off_lease
from gpulease._host.supervisor.pool import RunnerPool
from gpulease._host.supervisor.unused import UnusedSince
from gpulease._host.turns.locks import HostLocks
from gpulease._host.turns.turns import Turns
from gpulease._model.gpu import GPU, Condition, Standing, Use
from gpulease._model.lease import StopReason
from gpulease._model.messages import UNOPENED_AFTER, ConditionChanged
from gpulease._model.settings import Settings
from gpulease._model.text import format_duration

logger = logging.getLogger("gpulease")

Tell = Callable[[int | None, str], None]  # Warns the client of that lease's task, or with None all clients

_LOOKS_TO_BE_SURE = 3
_YOUNG = 5  # Seconds in which a task may yet end, and must be seen often enough to tell if it opened its GPU
_CALM_POLLS = 7  # How many are left out while only older tasks run, on whole GPUs
_DRIVER_PATIENCE = 10  # Seconds. A driver that hangs must not hang us.
_UTILISATION_LAG = 2  # The driver averages over up to a second


class _Look(NamedTuple):
    began: float
    absent: set[str]  # The GPUs on which gpulease had nothing then
    attempts: dict[int, Attempt]  # By keeper
    measuring: asyncio.Future[Sample]


@dataclass(eq=False)
class Monitor:
    _inventory: Inventory
    _settings: Settings
    _pool: RunnerPool
    _locks: HostLocks
    _turns: Turns
    _stop: Callable[[Attempt, StopReason], None]
    _tell: Tell
    _send: Callable[[ConditionChanged], None]

    def __post_init__(self) -> None:
        gpus = self._inventory.gpus
        self.running: set[Attempt] = set()
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="gpulease-monitor")  # For the driver, and for RAM
        self._probes: list[Probe] | None = None
        self._other_probes = open_probes([gpu for gpu in self._inventory.on_host if gpu not in gpus], self._settings)
        self._hanging: _Look | None = None
        self._has_told_of_hanging = False
        self._one_at_a_time = asyncio.Lock()
        self._outsiders = {
            gpu.uuid: Outsiders(self._settings.outside_tolerance, gpu, self._locks.within) for gpu in gpus
        }
        self._unused = {gpu.uuid: UnusedSince(self._settings.unused_after) for gpu in gpus}
        self._told_of_unused: WeakSet[Attempt] = WeakSet()
        self._never_read = {gpu.uuid for gpu in gpus if not gpu.simulated}
        self.conditions = {gpu.uuid: Condition() for gpu in gpus}
        self.last_used = dict.fromkeys(self.conditions, 0.0)
        self.readings: dict[str, Reading] = {}
        self.oom_kills = 0  # As last counted
        self.is_awaited: Callable[[], bool] = lambda: True  # A task may be waiting for a GPU that others use.
        self.after_look: Callable[[], None] = lambda: None
        self._has_dozed = False
        self._marked: set[str] = set()  # The GPUs that may still have our mark
        self._sleepers: list[asyncio.Event] = []

    def wake(self) -> None:
        """Have the loops think again about how long to sleep, because a task has come, started or ended."""
        for woken in self._sleepers:
            woken.set()

    async def watch(self) -> None:
        await self._repeat(self.look, self._pause_between_looks)

    async def watch_ram(self) -> None:
        """Hold tasks to their limits on RAM. This loop is apart from `watch`, because the driver may hang."""

        def pause() -> float | None:
            return 0 if any(each.request.memory for each in self.running) else None

        await self._repeat(self._check_ram, pause)

    async def catch_up(self) -> None:
        """Look now, if the loop has been asleep for so long that outsiders may have come."""
        if self._probes and self._has_dozed:
            await self.look()

    def _pause_between_looks(self) -> float | None:
        """Return how much longer than the poll interval to sleep. None is until woken."""
        young = time.monotonic() - _YOUNG
        needs_care = any(each.started > young or each.request.is_share for each in self.running)
        is_leaving = any(not self._locks.is_ours(uuid) for uuid in self._marked)  # Other runs wait for that.
        self._has_dozed = not (needs_care or is_leaving or self.is_awaited())
        if not self._has_dozed:
            return 0
        return _CALM_POLLS * self._settings.poll_interval if self.running or self._pool.idle else None

    async def _repeat(self, check: Callable[[], Awaitable[None]], pause: Callable[[], float | None]) -> None:
        told = ""
        woken = asyncio.Event()
        self._sleepers.append(woken)
        while True:
            await asyncio.sleep(self._settings.poll_interval)
            try:
                await check()
            except Exception as error:
                if repr(error) != told:
                    told = repr(error)
                    logger.exception("Could not check on the GPUs and tasks")
                    self._tell(None, f"cannot check on its GPUs and tasks, so limits on memory may not hold: {told}")
            woken.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(pause()):
                    await woken.wait()

    async def look(self) -> None:
        """Bring `conditions` up to date, and stop the tasks that must stop."""
        async with self._one_at_a_time:
            self._has_dozed = False
            self._retire_idle_runners(time.monotonic())
            began, absent, attempts, measuring = self._hanging or await self._measure()
            if measuring.done():  # However late: a driver that is always slow must still be heard.
                self._hanging = None
                sample = measuring.result()
                self.readings = {uuid: each for uuid, each in sample.readings.items() if uuid in self.conditions}
                for pid, attempt in attempts.items():
                    if attempt in self.running and attempt.runner and pid in sample.trees:
                        self._check_use(attempt, sample, pid)
                for gpu in self._inventory.gpus:
                    trees = [
                        sample.trees.get(pid) for pid, each in attempts.items() if gpu.uuid in each.measured.stray_gpus
                    ]
                    strays = frozenset(pid for use in trees if use for pid in use.pids)
                    self._update_outsiders(gpu, sample, strays, began, was_absent=gpu.uuid in absent)
                self._note_unused()
            for uuid in self.conditions:
                self.publish(uuid)
            for attempt in list(self.running):
                if any(self.conditions[uuid].fault for uuid in attempt.gpus):
                    self._stop(attempt, StopReason.GPU_FAULT)
            self.after_look()

    def publish(self, uuid: str) -> None:
        before = self.conditions[uuid]
        standing = self._turns.standings.get(uuid) or Standing()
        condition = Condition(
            outside_memory=self._outsiders[uuid].memory,
            outside_work=self._outsiders[uuid].working,
            other_run=bool(standing.holder) or self._locks.claimed_by_another_run(uuid),
            stuck=self._why_out_of_service(uuid),
            fault=before.fault or self.readings.get(uuid, Reading()).fault,
            unanswered=self._hanging is not None,
            other_idle=self._locks.marked_by_another(uuid),
            standing=standing,
        )
        if condition != before:
            self.conditions[uuid] = condition
            self._send(ConditionChanged(uuid, condition))

    def uses(self) -> dict[str, Use]:
        return {
            uuid: Use(each.used, each.utilisation, self._outsiders[uuid].named(), self._unused[uuid].time)
            for uuid, each in self.readings.items()
        }

    def is_failing(self, uuid: str) -> bool:
        return bool(self.conditions[uuid].fault or self.readings.get(uuid, Reading()).error)

    async def pardon(self, uuid: str) -> None:
        """Forget this GPU's fault. One that lasts is reported anew."""
        async with self._one_at_a_time:
            for probe in self._probes or ():
                probe.forget_fault(uuid)
            self.readings.pop(uuid, None)
            self.conditions[uuid] = self.conditions[uuid]._replace(fault="")
            self._send(ConditionChanged(uuid, self.conditions[uuid]))
        await self.look()

    def count_oom_kills(self) -> int:
        """Count the processes that the kernel has killed for lack of RAM, the host's or a cgroup's."""
        with suppress(OSError):
            statistics = Path(self._settings.system_root, "proc/vmstat").read_text()
            if found := re.search(r"^oom_kill (\d+)", statistics, re.MULTILINE):
                self.oom_kills = int(found[1])
        return self.oom_kills

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _why_out_of_service(self, uuid: str) -> str:
        for runner in self._pool.stuck():
            if uuid in runner.gpus and runner.pids:
                return f"process {runner.pids.runner}, or one that it started, cannot be killed"
        reading = self.readings.get(uuid, Reading())
        if reading.error:
            return f"its driver answers {reading.error!r}"
        return "its driver has not said what runs on it" if uuid in self._never_read and not reading.fault else ""

    def _attempts_by_keeper(self) -> dict[int, Attempt]:
        return {each.runner.pids.keeper: each for each in self.running if each.runner and each.runner.pids}

    async def _measure(self) -> _Look:
        """Start a sample, and wait for it. If the driver hangs, it is returned unfinished."""
        began = time.monotonic()
        loop = asyncio.get_running_loop()
        absent = {
            uuid for uuid in self.conditions if not (self._pool.holders_of(uuid) or self._locks.marked_by_another(uuid))
        }
        attempts = self._attempts_by_keeper()
        keepers = dict.fromkeys(attempts, 0)

        def measure() -> Sample:
            self.count_oom_kills()
            if self._probes is None:
                self._probes = open_probes(self._inventory.gpus, self._settings)
            return take_sample(self._probes + (self._other_probes if keepers else []), keepers)

        if not attempts and self._probes == []:
            look = _Look(began, absent, attempts, loop.create_future())
            look.measuring.set_result(Sample({}, {}, frozenset()))
            return look
        look = _Look(began, absent, attempts, loop.run_in_executor(self._threads, measure))
        for _ in range(_DRIVER_PATIENCE):  # In ticks, so that a stall of our own is not held against the driver
            if (await asyncio.wait([look.measuring], timeout=1))[0]:
                self._has_told_of_hanging = False
                return look
        if not self._has_told_of_hanging:
            self._tell(
                None,
                f"has had no answer from the GPU driver for {_DRIVER_PATIENCE} s. Until it has, the last figures "
                "stand, and faults and shares of GPU memory go unchecked. Try nvidia-smi there.",
            )
        self._hanging = look
        self._has_told_of_hanging = True
        return look

    async def _check_ram(self) -> None:
        attempts = {pid: each for pid, each in self._attempts_by_keeper().items() if each.request.memory}
        if not attempts:
            return
        limits = {pid: attempt.request.memory for pid, attempt in attempts.items()}
        sample = await asyncio.get_running_loop().run_in_executor(self._threads, take_sample, [], limits)
        for pid, attempt in attempts.items():
            if attempt.runner:
                attempt.measured.peak_memory = max(attempt.measured.peak_memory, sample.trees[pid].memory)
                if attempt.measured.peak_memory > attempt.request.memory:
                    self._stop(attempt, StopReason.RAM)

    def _retire_idle_runners(self, now: float) -> None:
        unusable = {
            uuid
            for uuid, condition in self.conditions.items()
            if condition.fault or self._locks.claimed_by_another(uuid)
        }
        self._pool.retire_idle(
            lambda runner, use: (
                now - use.since >= use.keep_warm
                or (not unusable.isdisjoint(runner.gpus) and runner.may_hold_gpu_memory())
            )
        )
        self._pool.templates.close_unused(now - self._settings.idle_timeout)
        self._marked = {uuid for uuid in self.conditions if self._locks.is_ours(uuid) or self._pool.holders_of(uuid)}
        for uuid in self.conditions.keys() - self._marked:
            self._locks.unmark(uuid)

    def _update_outsiders(
        self, gpu: GPU, sample: Sample, strays: frozenset[int], began: float, *, was_absent: bool
    ) -> None:
        reading = sample.readings.get(gpu.uuid)
        outsiders = self._outsiders[gpu.uuid]
        if reading is None or reading.error or reading.fault:
            return  # The last figure stands.
        self._never_read.discard(gpu.uuid)
        # Another worker's processes look like strangers, but they make way when we claim the GPU.
        if self._locks.marked_by_another(gpu.uuid):
            return
        idle_for = began - self.last_used[gpu.uuid]
        if was_absent and idle_for > 0:
            outsiders.update_while_absent(reading, strays, quiet=idle_for > _UTILISATION_LAG)
        else:
            outsiders.update_while_present(reading, sample.strangers, strays)

    def _note_unused(self) -> None:
        """Tell the other runs which GPUs our tasks leave unused, and each such task's client once."""
        for uuid, reading in self.readings.items():
            ours = frozenset(each.lease.id for each in self.running if uuid in each.gpus)
            self._unused[uuid].note(reading, ours or self._outsiders[uuid].pids, time.time())
        unused = {uuid: each.time for uuid, each in self._unused.items() if each.time}
        self._turns.entry = self._turns.entry._replace(unused=tuple(unused.items()))
        for attempt in self.running if unused else ():
            has_opened = attempt.measured.peak_gpu_memory != 0  # Else it gets another warning.
            if has_opened and not unused.keys().isdisjoint(attempt.gpus) and attempt not in self._told_of_unused:
                self._told_of_unused.add(attempt)
                self._tell(
                    attempt.lease.id, f"left its GPU unused for over {format_duration(self._settings.unused_after)}."
                )

    def _check_use(self, attempt: Attempt, sample: Sample, keeper: int) -> None:
        seen = attempt.measured
        use = sample.trees[keeper]
        seen.cpu_time = use.cpu_time
        if not attempt.request.memory:  # With a limit, it is measured more carefully.
            seen.peak_memory = max(seen.peak_memory, use.memory)
        self._check_for_other_gpus(attempt, sample, keeper)
        share = attempt.lease.gpu_memory
        unopened = bool(attempt.gpus) and not seen.stray_gpus
        for uuid in attempt.gpus:
            processes = sample.readings.get(uuid, Reading()).processes
            unopened &= (
                processes is not None and sample.unknown.isdisjoint(processes) and use.pids.isdisjoint(processes)
            )
            if size := sample.held_by(keeper, uuid):
                seen.peak_gpu_memory = max(seen.peak_gpu_memory or 0, size)
                if share and size > share:
                    self._stop(attempt, StopReason.GPU_MEMORY)
        if not seen.peak_gpu_memory and seen.unopened_looks >= 0:
            seen.unopened_looks = seen.unopened_looks + 1 if unopened else -1
            seen.peak_gpu_memory = 0 if seen.unopened_looks >= _LOOKS_TO_BE_SURE else None

    def _check_for_other_gpus(self, attempt: Attempt, sample: Sample, keeper: int) -> None:
        """Stop or warn a task that has opened a GPU outside its lease, as a program that is not Python can."""
        seen = attempt.measured
        for gpu in self._inventory.on_host:
            if gpu.uuid not in attempt.allowed_gpus | seen.stray_gpus and sample.held_by(keeper, gpu.uuid) is not None:
                seen.stray_gpus |= {gpu.uuid}
                seen.off_lease = off_lease(attempt.lease, gpu)
                if self._settings.keep_on_lease:
                    self._stop(attempt, StopReason.OFF_LEASE)
                else:
                    self._tell(attempt.lease.id, seen.off_lease)

    def unopened(self) -> list[int]:
        """Return the leases of tasks that have run for long without opening their GPUs."""
        old = (each for each in self.running if each.started < time.monotonic() - UNOPENED_AFTER)
        return [each.lease.id for each in old if each.measured.peak_gpu_memory == 0]
