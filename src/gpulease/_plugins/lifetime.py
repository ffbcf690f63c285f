"""When a worker must stop by itself: it has lost its scheduler, or its Slurm job is about to end."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import suppress

import dask.config
from dask.utils import parse_timedelta
from distributed import Worker

from gpulease._plugins import internals, messages

logger = logging.getLogger("gpulease")

LOST_CONTACT = "gpulease-lost-contact"
HANDOVER = 5  # Seconds for moving results to other workers


def longest_silence(contact_timeout: float | None) -> float:
    """How long a worker may be frozen before the broker, or Dask itself, could give its tasks to another."""
    ttl = parse_timedelta(dask.config.get("distributed.scheduler.worker-ttl", None))
    return min(contact_timeout or math.inf, 0.9 * ttl if ttl else math.inf)


async def stay_in_contact(worker: Worker, timeout: float, stop_tasks: Callable[[], None]) -> None:
    missed = 0

    def hear() -> None:
        nonlocal missed
        missed = 0

    worker.stream_handlers[messages.PONG] = hear
    # Counted, not timed: a task that hogs the worker's GIL must not look like a lost scheduler.
    while missed < messages.PINGS_PER_TIMEOUT:
        missed += 1
        internals.send_to_scheduler(worker, {"op": messages.PING})
        await asyncio.sleep(timeout / messages.PINGS_PER_TIMEOUT)
    logger.error("The scheduler has not answered for %g s. Killing this worker's tasks, and closing.", timeout)
    stop_tasks()
    await asyncio.shield(worker.close(reason=LOST_CONTACT, timeout=2))


async def leave_after(worker: Worker, seconds: float) -> None:
    await asyncio.sleep(seconds)
    logger.warning("This job's time is nearly over. Its unfinished tasks will run elsewhere.")
    with suppress(OSError):
        handover = worker.scheduler.retire_workers(workers=[worker.address], close_workers=False, remove=False)
        await asyncio.wait_for(handover, HANDOVER)
    await asyncio.shield(worker.close(reason="gpulease-job-ends", timeout=2))  # Closing cancels this chore.
