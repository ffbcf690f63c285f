"""Dask's own classes for starting clusters and workers, with the changes that ours need."""

import asyncio
import errno
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import distributed.utils
from distributed import Nanny, Scheduler, SpecCluster, Status, Worker
from distributed.deploy.cluster import Cluster
from distributed.diagnostics import nvml
from tornado.ioloop import PeriodicCallback

from gpulease._dask.private.patches import Patches
from gpulease._host.child.shell import describe_exit
from gpulease._model.errors import ClusterError, GPULeaseError

_WATCH_MS = 1000
_MOST_FAILED_RESTARTS = 3  # In a row. One may be bad luck, such as a kill while it starts.
_ABOUT_START = ("Failed to start", "Failed to initialize", "Failed to restart", "Worker failed to connect")
# Dask logs this when a worker that is closing shuts its own stop queue under the thread that reads it.
_FALSE_DEATH = "Worker process died unexpectedly"


class SchedulerWithoutGpuMetrics(Scheduler):
    """A scheduler without Dask's GPU metrics, which stop its start-up when the driver is broken or lacks a field."""

    def __init__(self, **options: Any) -> None:
        with Patches() as patches:
            patches.replace(nvml, "device_get_count", lambda: 0)
            super().__init__(**options)


class OwnCluster(SpecCluster):
    """What all our clusters change in Dask's. Their constructors do their work within `_setting_up`."""

    @contextmanager
    def _setting_up(self) -> Iterator[ExitStack]:
        """Yield the stack that cleans up when the cluster closes, or at once if it fails to start."""
        self._undo = ExitStack()
        try:
            yield self._undo
        except BaseException:
            self._undo.close()
            raise

    def __init__(self, *args: Any, **options: Any) -> None:
        self._inherited = dict(os.environb)  # By its workers
        super().__init__(*args, **options)

    def _update_worker_status(self, op: str, msg: Any) -> None:
        """Skip `SpecCluster`'s method, which closes a worker for good if it looks during a restart."""
        Cluster._update_worker_status(self, op, msg)

    async def _start(self) -> None:
        try:
            await super()._start()
        except RuntimeError as error:
            raise ClusterError(f"The scheduler could not start: {cause_of(error)}") from error


class ProcessCluster(OwnCluster):
    """A cluster whose workers are processes, and have `has_exited` and `problem`."""

    def __init__(self, scheduler: dict[str, Any], **options: Any) -> None:
        """Start it with these options for its scheduler, whose one plugin is the broker."""
        (self._broker,) = scheduler["plugins"]
        spec = {"cls": SchedulerWithoutGpuMetrics, "options": scheduler}
        super().__init__(scheduler=spec, security=scheduler["security"], **options)

    def _fail_if_abandoned(self) -> None:
        workers = self.workers.values()
        if workers and all(worker.has_exited for worker in workers):
            problem = " ".join(each.problem for each in workers).strip() or "The cluster's worker was killed or closed."
            self._broker.fail_stranded(self._broker.endings.own_job_ended or ClusterError(problem), groups=True)

    async def _correct_state_internal(self) -> None:
        for name in [name for name, worker in self.workers.items() if worker.has_exited]:
            await self.workers.pop(name).close()  # So that `scale` starts another
        await super()._correct_state_internal()
        try:
            if self.workers and self.status == Status.running:
                await self.until_workers_have_started()
        except BaseException:
            await self._close()
            raise

    async def until_workers_have_started(self) -> None:
        """Wait for the workers, and act on their start. It may be called again."""

    async def _start(self) -> None:
        self.periodic_callbacks.setdefault("gpulease", PeriodicCallback(self._fail_if_abandoned, _WATCH_MS))
        try:
            await super()._start()
        except asyncio.CancelledError:  # Dask closes it only after an error.
            await self._close()
            raise

    async def _close(self) -> None:
        with self._undo:
            await super()._close()


def cause_of(error: BaseException) -> str:
    """Describe what is behind Dask's "failed to start"."""
    while isinstance(error, RuntimeError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, GPULeaseError):
        return str(error)
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
        return f"{cause}. Make room in {tempfile.gettempdir()}, or set TMPDIR."
    return cause


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Filter out Dask's tracebacks of a failed start, whose cause the user gets as an error, and of a false death."""
    return not str(record.msg).startswith((*_ABOUT_START, _FALSE_DEATH))


class _Worker(Worker):
    """A worker that puts the cause in the text of its error, which would lose it on its way to the nanny."""

    _problem = ""

    async def start_unsafe(self) -> Any:
        try:
            return await super().start_unsafe()
        except Exception as error:
            self._problem = cause_of(error)  # Now, because closing a half-made worker may fail too.
            raise

    async def __aenter__(self) -> Any:
        logging.getLogger("distributed.nanny").addFilter(_is_worth_logging)
        with Patches() as patches:
            patches.filter_logs(logging.getLogger("distributed.worker"), lambda record: not record.exc_info)
            try:
                return await super().__aenter__()
            except Exception as error:
                raise ClusterError(self._problem or cause_of(error)) from None


class ExplainingNanny(Nanny):
    """A nanny that knows why its worker could not start, and does not try for ever."""

    def __init__(self, scheduler: str, **options: Any) -> None:
        # Or this process would import NumPy and pandas, only to name them to a fork server that already runs.
        distributed.utils._forkserver_preload_set = True
        super().__init__(scheduler, worker_class=_Worker, **options)
        logging.getLogger("distributed.nanny").addFilter(_is_worth_logging)
        self.reasons: list[str] = []  # For closing
        self.problem = ""  # Why the latest start of its worker failed
        self.has_given_up = asyncio.Event()
        self._failures = 0
        self._exit_code = 0

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        self.reasons.append(reason)
        super().close_gracefully(reason)

    async def instantiate(self) -> Status:
        try:
            status = await super().instantiate()
        except TimeoutError:
            self._note_failure(f"it has not joined the scheduler in {self.death_timeout:g} s.")
            raise
        except Exception as error:
            self._note_failure(cause_of(error))
            raise
        if status == Status.running:
            self.problem = ""
            self._failures = 0
        else:
            self._note_failure(f"its process {describe_exit(self._exit_code)}.")
        return status

    def _note_failure(self, problem: str) -> None:
        self.problem = problem
        self._failures += 1
        if self._failures >= _MOST_FAILED_RESTARTS:
            self.has_given_up.set()

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        self._exit_code = exitcode
        super()._on_worker_exit_sync(exitcode)
