"""Dask's own classes for starting clusters, with the changes that ours need."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import distributed.utils
from distributed import Scheduler, SpecCluster, Status
from distributed.deploy.cluster import Cluster
from distributed.diagnostics import nvml
from tornado.ioloop import PeriodicCallback

from gpulease._dask.private.nannies import cause_of
from gpulease._dask.private.patches import Patches
from gpulease._model.errors import ClusterError

_WATCH_MS = 1000


def keep_forkserver_preload() -> None:
    """In a nanny's own process, which would import NumPy and pandas only to name them to a running fork server."""
    distributed.utils._forkserver_preload_set = True


class SchedulerWithoutGpuMetrics(Scheduler):
    """Dask's own GPU metrics stop its start-up when the driver is broken or lacks a field."""

    def __init__(self, **options: Any) -> None:
        with Patches() as patches:
            patches.replace(nvml, "device_get_count", lambda: 0)
            super().__init__(**options)


@contextmanager
def explaining_failed_start() -> Iterator[None]:
    """Raise the cause of Dask's "Cluster failed to start" as a `ClusterError`."""
    try:
        yield
    except RuntimeError as error:
        raise ClusterError(f"The scheduler could not start: {cause_of(error)}") from error


def track_without_closing(cluster: Cluster, op: str, message: Any) -> None:
    """For `SpecCluster._update_worker_status`, which closes a worker for good if it looks while that restarts."""
    Cluster._update_worker_status(cluster, op, message)


class ProcessCluster(SpecCluster):
    """Its workers have `has_exited`."""

    _update_worker_status = track_without_closing

    def __init__(self, watch: Callable[[], None], clean_up: Callable[[], None], **options: Any) -> None:
        self._watch, self._clean_up = watch, clean_up
        self._inherited = dict(os.environb)  # By its workers
        super().__init__(**options)

    async def _correct_state_internal(self) -> None:
        for name in [name for name, worker in self.workers.items() if worker.has_exited]:
            await self.workers.pop(name).close()  # So that `scale` starts another
        await super()._correct_state_internal()
        try:
            if self.workers and self.status == Status.running:
                self.workers_have_started()
        except BaseException:
            await self._close()
            raise

    def workers_have_started(self) -> None:
        """It may be called again."""

    async def _start(self) -> None:
        self.periodic_callbacks.setdefault("gpulease", PeriodicCallback(self._watch, _WATCH_MS))
        with explaining_failed_start():
            await super()._start()

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._clean_up()
