"""When and why a worker closes, and its contact with the scheduler."""

import asyncio
import logging
import math

import dask.config
from dask.utils import parse_timedelta

from gpulease._dask.private.worker import DaskWorker
from gpulease._model.messages import PINGS_PER_TIMEOUT, Ping
from gpulease._model.settings import Settings

logger = logging.getLogger("gpulease")

# Reasons for closing. The last three are Dask's.
JOB_ENDS, LOST_CONTACT = "gpulease-job-ends", "gpulease-lost-contact"
SCHEDULER_CLOSED, CONNECTION_BROKEN = "scheduler-close", "worker-handle-scheduler-connection-broken"
FORGOTTEN = "worker-heartbeat-missing"
HANDOVER = 5  # Seconds for moving results to other workers


def longest_silence(contact_timeout: float | None) -> float:
    """How long a worker may be frozen before the broker, or Dask itself, could give its tasks to another."""
    ttl = parse_timedelta(dask.config.get("distributed.scheduler.worker-ttl", None))
    return min(contact_timeout or math.inf, 0.9 * ttl if ttl else math.inf)


def closing_time(settings: Settings) -> float:
    """How long before its job's end a worker leaves, so that Slurm's own signal reaches no task."""
    return HANDOVER + settings.grace + 2


class Contact:
    missed = 0  # Pings. Counted, not timed: a task that hogs the worker's GIL must not look like a lost scheduler.

    async def keep(self, dask: DaskWorker, timeout: float) -> None:
        while self.missed < PINGS_PER_TIMEOUT:
            self.missed += 1
            dask.send(Ping())
            await asyncio.sleep(timeout / PINGS_PER_TIMEOUT)
        logger.error("The scheduler has not answered for %g s. Killing this worker's tasks, and closing.", timeout)
        await asyncio.shield(dask.close(LOST_CONTACT))
