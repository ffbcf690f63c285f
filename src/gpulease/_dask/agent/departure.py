"""Leaving in good order: the tasks have their grace and are handed back, and only then does Dask close the worker."""

import asyncio
import logging
import math
import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from gpulease._dask.agent.leases import WorkerLeases
from gpulease._dask.agent.lifetime import CONNECTION_BROKEN, FORGOTTEN, HANDOVER, JOB_ENDS, LOST_CONTACT, closing_time
from gpulease._dask.private.worker import DaskWorker
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm_queries import JobStatus, job_status
from gpulease._host.supervisor.attempt import Outcome
from gpulease._model.errors import ClusterError
from gpulease._model.job_end import EndCause
from gpulease._model.messages import Question, WillLeave
from gpulease._model.settings import Settings

logger = logging.getLogger("gpulease")

_SIGNAL_SPREAD = 0.3  # Seconds within which Slurm signals all processes of a job
_SLURM_PATIENCE, _PARTING_PATIENCE = 20, 2
_POLL = 0.02


class Departure:
    def __init__(self, dask: DaskWorker, settings: Settings, environ: Mapping[str, str]) -> None:
        self._dask, self._settings, self._environ = dask, settings, environ
        self.job = slurm.job_id(environ)
        self._end: float | None = None  # Of the job, in Unix seconds
        self._cause = EndCause.TIME_LIMIT
        self._was_alive = False
        self._has_signal, self._warned_at = False, -math.inf
        self._is_leaving = False
        self._closing: asyncio.Future[None] | None = None

    # The job's end

    async def first_look(self) -> WillLeave | None:
        if not self.job:
            return None
        if status := await self._ask(_SLURM_PATIENCE):
            self._learn(status)
        elif (end := slurm.job_end_time(self._environ)) and end > time.time():
            self._end = end
        return self._ending()

    async def follow_job(self) -> None:
        """An administrator may move its end, and so does a pre-emption that has a grace time."""
        while (left := self._seconds_left()) is None or left > 0:
            await asyncio.sleep(min(left or math.inf, self._settings.slurm_poll))
            is_urgent = left is not None and left < self._settings.slurm_poll + _SLURM_PATIENCE
            before = self._end, self._cause
            if status := await self._ask(1 if is_urgent else _SLURM_PATIENCE):
                self._learn(status)
            if (self._end, self._cause) != before and not self._is_leaving:
                self._dask.send(self._ending())
        logger.info("%s. Its worker is leaving.", self._cause.of(self.job))
        self.go()

    def _learn(self, status: JobStatus) -> None:
        if status.is_alive:  # Else Slurm's signal is on its way, or this shell has outlived its job.
            self._was_alive = True
            if self._end or (status.end and status.end > time.time()):  # Else the site has let it run over.
                self._end, self._cause = status.end, status.cause

    def go(self) -> None:
        self._close(JOB_ENDS)

    def _seconds_left(self) -> float | None:
        return self._end and self._end - time.time() - closing_time(self._settings)

    def _ending(self) -> WillLeave:
        return WillLeave(self.job, self._seconds_left(), self._cause)

    async def _ask(self, patience: float) -> JobStatus | None:
        with suppress(ClusterError):
            return await asyncio.to_thread(job_status, self.job, patience)
        return None

    # Slurm's signals

    def catch_signals(self, undo: ExitStack) -> None:
        """Some sites signal every process of a job, this one too: first with SIGCONT, then with SIGTERM."""
        loop, pid = asyncio.get_running_loop(), os.getpid()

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
        """Whether Slurm's signal may be what has ended a task just now, which could pass for a success."""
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
        """What closing may take beyond the tasks' grace."""
        return _PARTING_PATIENCE + HANDOVER * bool(self.job)

    async def wind_down(self, leases: WorkerLeases, reason: str) -> str:
        self._announce(self._cause if reason == JOB_ENDS else None)
        leases.stop_all()
        if self._was_alive and reason != JOB_ENDS and (cause := await self._cause_of_signal()):
            self._dask.send(WillLeave(self.job, 0, cause))
        while leases.leases:  # Each ends, even if its process cannot be killed.
            await asyncio.sleep(_POLL)
        handing_over, give_up = asyncio.create_task(self._hand_over(leases)), time.monotonic() + self.extra_time()
        while reason != LOST_CONTACT and self._dask.is_connected() and time.monotonic() < give_up:
            if (await asyncio.wait([handing_over], timeout=_POLL))[0]:
                break
        handing_over.cancel()
        leases.leave_logs()
        return CONNECTION_BROKEN if reason == FORGOTTEN and await self._was_cut_off() else reason

    async def _was_cut_off(self) -> bool:
        """As after a freeze. Such a worker is to join again, unlike one that somebody has removed."""
        with suppress(OSError):
            asking = self._dask.ask_broker(Question.WAS_CUT_OFF, worker=self._dask.address)
            return bool(await asyncio.wait_for(asking, _PARTING_PATIENCE))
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

    async def _cause_of_signal(self) -> EndCause | None:
        status = await self._ask(_PARTING_PATIENCE)
        return status.cause if status and status.is_ending else None
