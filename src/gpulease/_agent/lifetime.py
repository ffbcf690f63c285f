"""When a worker must stop by itself: it has lost its scheduler, or its Slurm job is about to end."""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress

import dask.config
from dask.utils import parse_timedelta

from gpulease._dask.worker import DaskWorker
from gpulease._model.messages import PINGS_PER_TIMEOUT, Ping
from gpulease._model.settings import Settings

logger = logging.getLogger("gpulease")

LOST_CONTACT = "gpulease-lost-contact"
_HANDOVER = 5  # Seconds for moving results to other workers


def longest_silence(contact_timeout: float | None) -> float:
    """How long a worker may be frozen before the broker, or Dask itself, could give its tasks to another."""
    ttl = parse_timedelta(dask.config.get("distributed.scheduler.worker-ttl", None))
    return min(contact_timeout or math.inf, 0.9 * ttl if ttl else math.inf)


def closing_time(settings: Settings) -> float:
    """How long before its job's end a worker leaves, so that Slurm's own signal reaches no task."""
    return _HANDOVER + settings.grace + 2


class Contact:
    missed = 0  # Pings. Counted, not timed: a task that hogs the worker's GIL must not look like a lost scheduler.

    async def keep(self, dask: DaskWorker, timeout: float, stop_tasks: Callable[[], None]) -> None:
        while self.missed < PINGS_PER_TIMEOUT:
            self.missed += 1
            dask.send(Ping())
            await asyncio.sleep(timeout / PINGS_PER_TIMEOUT)
        logger.error("The scheduler has not answered for %g s. Killing this worker's tasks, and closing.", timeout)
        stop_tasks()
        await asyncio.shield(dask.close(LOST_CONTACT))


async def leave_after(dask: DaskWorker, seconds: float) -> None:
    await asyncio.sleep(seconds)
    logger.warning("This job's time is nearly over. Its unfinished tasks will run elsewhere.")
    with suppress(OSError):
        await asyncio.wait_for(dask.hand_over_results(), _HANDOVER)
    await asyncio.shield(dask.close("gpulease-job-ends"))  # Closing cancels this chore.
