"""What a process that uses a gpulease cluster changes in Dask and joblib."""

from __future__ import annotations

import functools
from typing import Any

from gpulease._plugins.annotated import keep_annotations
from gpulease._plugins.tensors import send_tensors_whole
from gpulease._runner.site.gpulease_caps import when_imported


@functools.cache
def prepare_client() -> None:
    keep_annotations()
    send_tensors_whole()
    when_imported("joblib._dask", _count_gpus_as_jobs)


def _count_gpus_as_jobs(module: Any) -> None:
    """joblib sends work by the number of threads, which leased tasks do not use. With one, it runs all in place."""
    backend = module.DaskDistributedBackend
    by_threads = backend.effective_n_jobs

    def effective_n_jobs(self: Any, n_jobs: int | None) -> int:
        threads: int = by_threads(self, n_jobs)
        try:
            gpus = self.client.sync(self.client.scheduler.gpulease_status)["gpus"]
        except ValueError:  # This cluster gives no leases.
            return threads
        return max(threads, len(gpus), n_jobs or 0, 2)

    backend.effective_n_jobs = effective_n_jobs
