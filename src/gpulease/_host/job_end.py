"""Following the end of the Slurm job that this process runs in."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from gpulease._host.devices import slurm
from gpulease._host.devices.slurm import JobStatus, job_status
from gpulease._model.errors import ClusterError, EndCause
from gpulease._model.messages import WillLeave
from gpulease._model.settings import Settings

HANDOVER = 5  # Seconds for moving results to other workers
_SLURM_TIMEOUT = 20


def closing_time(settings: Settings) -> float:
    """Return how long before its job's end a worker leaves, so that Slurm's own signal reaches no task.

    A task that is just exiting then runs again: nothing tells its exit from one after a checkpoint.
    """
    return HANDOVER + settings.grace + 2


class JobEnd:
    """When the job ends, and why. Slurm is asked, and only if it does not answer is the job's variable used."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._settings = settings
        self._environ = environ
        self.job = slurm.job_id(environ)
        self.cause = EndCause.TIME_LIMIT
        self.was_alive = False
        self.is_over = False  # It was alive, and no longer is.
        self._end: float | None = None  # In Unix seconds

    async def read(self) -> WillLeave | None:
        """Return when to leave, or None outside a job."""
        if not self.job:
            return None
        if status := await self.ask(_SLURM_TIMEOUT):
            self._learn(status)
        elif not self._end and (end := slurm.job_end_time(self._environ)) and end > time.time():
            self._end = end
        return self._ending()

    async def follow(self, on_change: Callable[[WillLeave], object]) -> None:
        """Poll Slurm until it is time to leave. An administrator may move the end, as does a pre-emption with grace."""
        while (left := self._seconds_left()) is None or left > 0:
            await asyncio.sleep(min(left or math.inf, self._settings.slurm_poll))
            is_urgent = left is not None and left < self._settings.slurm_poll + _SLURM_TIMEOUT
            before = self._end, self.cause
            if status := await self.ask(1 if is_urgent else _SLURM_TIMEOUT):
                self._learn(status)
            if (self._end, self.cause) != before:
                on_change(self._ending())

    async def ask(self, timeout: float) -> JobStatus | None:
        with suppress(ClusterError):
            return await asyncio.to_thread(job_status, self.job, timeout)
        return None

    def _learn(self, status: JobStatus) -> None:
        self.is_over = self.was_alive and not status.is_alive
        if status.is_alive:  # Else Slurm's signal is on its way, or this shell has outlived its job.
            self.was_alive = True
            if self._end or (status.end and status.end > time.time()):  # Else the site has let it run over.
                self._end = status.end
                self.cause = status.cause

    def _seconds_left(self) -> float | None:
        return self._end and self._end - time.time() - closing_time(self._settings)

    def _ending(self) -> WillLeave:
        return WillLeave(self.job, self._seconds_left(), self.cause)
