"""Holding a job to its limits on memory while no engine does. An engine's one monitor for all jobs costs less."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache

from gpulease._host.child.sample import take_sample
from gpulease._host.devices.discovery import open_probes
from gpulease._model.lease import Lease, StopReason
from gpulease._model.settings import Settings

BEAT = 0.5  # Seconds between an engine's signs of life
_SILENCE = 3 * BEAT


class MemoryWatch:
    def __init__(self, lease: Lease, ram: int, settings: Settings, wake: Callable[[], object]) -> None:
        """Start watching. `wake` is called from another thread, once there is an `excess`."""
        self.excess: StopReason | None = None
        self.peak_ram = 0
        self.peak_gpu_memory = 0
        self._lease = lease
        self._ram = ram
        self._settings = settings
        self._wake = wake
        self._heard = time.monotonic()
        self._probes = cache(lambda: open_probes(lease.gpus, settings))
        is_share = lease.gpu_memory and not all(gpu.simulated for gpu in lease.gpus)
        # Each has a thread, because the driver may hang.
        for check in filter(None, [ram and self._check_ram, is_share and self._check_gpu]):
            threading.Thread(target=self._repeat, args=(check,), daemon=True).start()

    def note_engine(self, *, is_there: bool) -> None:
        self._heard = time.monotonic() if is_there else -math.inf

    def _repeat(self, check: Callable[[], StopReason | None]) -> None:
        while not self.excess:
            time.sleep(self._settings.poll_interval)
            if time.monotonic() > self._heard + _SILENCE:
                with suppress(Exception):  # The driver may answer next time.
                    self.excess = check() or self.excess
        self._wake()

    def _check_ram(self) -> StopReason | None:
        used = take_sample([], {os.getpid(): self._ram}).trees[os.getpid()].memory
        self.peak_ram = max(self.peak_ram, used)
        return StopReason.RAM if used > self._ram else None

    def _check_gpu(self) -> StopReason | None:
        sample = take_sample(self._probes(), {os.getpid(): 0})
        used = sample.held_by(os.getpid(), self._lease.gpus[0].uuid) or 0
        self.peak_gpu_memory = max(self.peak_gpu_memory, used)
        return StopReason.GPU_MEMORY if used > (self._lease.gpu_memory or 0) else None
