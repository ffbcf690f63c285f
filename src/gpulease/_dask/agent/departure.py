"""When and why a worker closes. Its tasks first have their grace and are handed back, and only then does Dask close."""

import asyncio
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import dask.config
from dask.utils import parse_timedelta

from gpulease._dask.private.worker import DaskWorker
from gpulease._host.agent.leases import WorkerLeases
from gpulease._host.job_end import HANDOVER, JobEnd
from gpulease._host.supervisor.attempt import Outcome
from gpulease._model.errors import EndCause
from gpulease._model.messages import Ping, Question, WillLeave
from gpulease._model.settings import Settings

logger = logging.getLogger("gpulease")

_SIGNAL_SPREAD = 0.3  # Seconds within which Slurm signals all processes of a job
_PARTING_TIMEOUT = 2
_POLL = 0.02

# Reasons for closing. The last three are Dask's.
JOB_ENDS = "gpulease-job-ends"
LOST_CONTACT = "gpulease-lost-contact"
SCHEDULER_CLOSED = "scheduler-close"
CONNECTION_BROKEN = "worker-handle-scheduler-connection-broken"
FORGOTTEN = "worker-heartbeat-missing"


def longest_silence(contact_timeout: float | None) -> float:
    """Return how long a worker may be frozen before the broker, or Dask itself, could give its tasks to another."""
    ttl = parse_timedelta(dask.config.get("distributed.scheduler.worker-ttl", None))
    return min(contact_timeout or math.inf, 0.9 * ttl if ttl else math.inf)


class Departure:
    def __init__(self, dask: DaskWorker, settings: Settings, environ: Mapping[str, str]) -> None:
        self._dask = dask
        self._settings = settings
        self.end = JobEnd(settings, environ)
        self.job = self.end.job
        self._has_signal = False
        self._warned_at = -math.inf
        self._is_leaving = False
        self._closing: asyncio.Future[None] | None = None
        self.missed_pings = 0  # Counted, not timed: a task that hogs the GIL must not look like a lost scheduler.

    async def keep_contact(self) -> None:
        timeout = self._settings.contact_timeout
        ping = Ping(timeout)
        while self.missed_pings < round(timeout / ping.interval):
            self.missed_pings += 1
            self._dask.send(ping)
            await asyncio.sleep(ping.interval)
        logger.error("The scheduler has not answered for %g s. Killing this worker's tasks, and closing.", timeout)
        await asyncio.shield(self._dask.close(LOST_CONTACT))

    # The job's end

    async def follow_job(self) -> None:
        def tell(ending: WillLeave) -> None:
            if not self._is_leaving:
                self._dask.send(ending)

        await self.end.follow(tell)
        logger.info("%s. Its worker is leaving.", self.end.cause.of(self.job))
        self.leave_at_job_end()

    def leave_at_job_end(self) -> None:
        self._close(JOB_ENDS)

    # Slurm's signals

    def catch_signals(self, undo: ExitStack) -> None:
        """Handle SIGCONT and then SIGTERM, which some sites send to every process of a job, this one too."""
        loop = asyncio.get_running_loop()
        pid = os.getpid()

        # Not the event loop's handlers: these must have run before a task's answer is looked at.
        def note_continue(*_: object) -> None:
            self._warned_at = time.monotonic()

        def note_terminate(*_: object) -> None:
            if os.getpid() != pid:  # An ordinary task has forked.
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            self._has_signal = True
            loop.call_soon_threadsafe(lambda: self._close("gpulease-signal", nanny=False))

        def restore(number: int) -> None:
            if not self._is_leaving:  # Slurm may signal twice.
                signal.signal(number, signal.SIG_DFL)

        for number, handler in ((signal.SIGCONT, note_continue), (signal.SIGTERM, note_terminate)):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, handler)
                undo.callback(restore, number)

    async def has_cut_short(self, outcome: Outcome) -> bool:
        """Return True if Slurm's signal may be what has ended a task just now, which could pass for a success."""
        is_in_doubt = outcome.failed or time.monotonic() < self._warned_at + _SIGNAL_SPREAD
        if self.job and is_in_doubt and not self._has_signal:
            await asyncio.sleep(_SIGNAL_SPREAD)
        if self._has_signal:
            self._announce(None)
        return self._has_signal

    def _close(self, reason: str, *, nanny: bool = True) -> None:
        self._closing = self._closing or asyncio.ensure_future(self._dask.close(reason, nanny=nanny))

    # Closing

    def extra_time(self) -> float:
        """Return what closing may take beyond the tasks' grace."""
        return _PARTING_TIMEOUT + HANDOVER * bool(self.job)

    async def stop_and_hand_over(self, leases: WorkerLeases, reason: str) -> str:
        self._announce(self.end.cause if reason == JOB_ENDS else None)
        leases.stop_all()
        status = await self.end.ask(_PARTING_TIMEOUT) if self.end.was_alive and reason != JOB_ENDS else None
        if status and status.is_ending and status.cause:
            self._dask.send(WillLeave(self.job, 0, status.cause))
        while leases.leases:  # Each ends, even if its process cannot be killed.
            await asyncio.sleep(_POLL)
        handing_over = asyncio.create_task(self._hand_over(leases))
        deadline = time.monotonic() + self.extra_time()
        while reason != LOST_CONTACT and self._dask.is_connected() and time.monotonic() < deadline:
            if (await asyncio.wait([handing_over], timeout=_POLL))[0]:
                break
        handing_over.cancel()
        leases.leave_logs()
        return CONNECTION_BROKEN if reason == FORGOTTEN and await self._was_cut_off() else reason

    async def _was_cut_off(self) -> bool:
        """Return True if it was cut off, as after a freeze. It is then to join again, unlike one that was removed."""
        with suppress(OSError):
            async with asyncio.timeout(_PARTING_TIMEOUT):
                return bool(await self._dask.ask_broker(Question.WAS_CUT_OFF, worker=self._dask.address))
        return False

    async def _hand_over(self, leases: WorkerLeases) -> None:
        while leases.unfinished:
            await asyncio.sleep(_POLL)
        if self.job:
            with suppress(OSError):
                await self._dask.hand_over_results()

    def _announce(self, cause: EndCause | None) -> None:
        if not self._is_leaving:
            self._is_leaving = True
            self._dask.send(WillLeave(self.job, 0, cause))
