"""dask-jobqueue's classes for Slurm, with the changes that ours need."""

import asyncio
import os
import re
import signal
from collections.abc import Callable
from typing import Any

from distributed import Security, Status

from gpulease._dask.private.clusters import SchedulerWithoutGpuMetrics, explaining_failed_start, track_without_closing
from gpulease._dask.private.hooks import require
from gpulease._model.errors import InputError

_on_interrupt = signal.getsignal(signal.SIGINT)
try:
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob
except ImportError:
    raise InputError("Slurm needs dask-jobqueue. Install gpulease with its extra: gpulease[slurm].") from None
if signal.getsignal(signal.SIGINT) is not _on_interrupt:  # That import makes Ctrl-C exit with status 0.
    signal.signal(signal.SIGINT, _on_interrupt)

HOOKS = {
    "dask_jobqueue.slurm:SLURMCluster": "_adaptive _dummy_job _get_worker_security _i _wait_for_workers",
    "dask_jobqueue.slurm:SLURMJob": "_command_template _job_script_prologue job_header",
}
require(HOOKS, "dask-jobqueue")


class BaseJob(SLURMJob):
    job_header: str

    def directives(self) -> list[str]:
        return [line.removeprefix("#SBATCH") for line in self.job_header.splitlines()]

    def quote_log_paths(self, quote: Callable[[str], str]) -> None:
        """dask-jobqueue writes them as they are, spaces and all."""
        pattern = rf"(?m)^#SBATCH (-[eo]) ({re.escape(self.log_directory)}/.*)$"
        self.job_header = re.sub(pattern, lambda line: f"#SBATCH {line[1]} {quote(line[2])}", self.job_header)

    def rewrite(self, directives: list[str], prologue: list[str], command: str) -> None:
        """Add to the script's directives, put `prologue` before the user's, and run `command` in the end."""
        self.job_header = "\n".join([self.job_header, *(f"#SBATCH {each}" for each in directives)])
        self._job_script_prologue: list[str] = [*prologue, *(self._job_script_prologue or ())]
        self._command_template = command


class BaseCluster(SLURMCluster):
    _adaptive: Any
    loop: Any
    status: Status
    _update_worker_status = track_without_closing  # The jobs that have ended are replaced by our own watch.

    def __init__(self, n_workers: int, **options: Any) -> None:
        options.setdefault("scheduler_cls", SchedulerWithoutGpuMetrics)
        self._inherited = dict(os.environb)  # By its workers
        super().__init__(n_workers, **options)

    async def _started(self) -> None:
        """It may be called again."""

    async def _closing(self) -> None:
        """While the scheduler still runs."""

    def _clean_up(self) -> None:
        """After closing, or failing to start."""

    def _why_never(self, n_workers: int) -> Exception | None:
        """Why there will not be so many workers, if that is known."""

    @property
    def is_adaptive(self) -> bool:
        return bool(self._adaptive and self._adaptive.periodic_callback)

    @property
    def is_at_maximum(self) -> bool:
        return self.is_adaptive and len(self.worker_spec) >= self._adaptive.maximum

    def drop_job(self, name: str) -> None:
        self.worker_spec.pop(name, None)
        self.loop.add_callback(self._correct_state)

    def replace_job(self, name: str) -> None:
        self.drop_job(name)
        if not self.is_adaptive:
            self.worker_spec.update(self.new_worker_spec())

    def new_worker_spec(self) -> Any:
        self._i += 1  # A name is never used twice.
        return super().new_worker_spec()

    def _get_worker_security(self, security: Security) -> None:
        """The credentials go in the cluster file instead."""

    async def _start(self) -> None:
        if self.status == Status.created:
            try:
                await asyncio.to_thread(self._dummy_job.check)
            except BaseException:
                self.status = Status.closed
                self._clean_up()
                raise
        with explaining_failed_start():
            await super()._start()
        await self._started()

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | str | None = None) -> None:
        waiting = asyncio.create_task(super()._wait_for_workers(n_workers, timeout))
        while not (await asyncio.wait([waiting], timeout=0.1))[0]:
            if failure := self._why_never(n_workers):
                waiting.cancel()
                raise failure
        await waiting

    async def _close(self) -> None:
        try:
            if self._adaptive:
                self._adaptive.stop()
            await self._closing()
            await super()._close()
        finally:
            self._clean_up()
