"""dask-jobqueue's classes for Slurm, with the changes that ours need."""

import asyncio
import itertools
import math
import re
import signal
from collections.abc import Callable
from typing import Any

from distributed import Adaptive, Security, Status

from gpulease._dask.private.clusters import OwnCluster
from gpulease._dask.private.hooks import require
from gpulease._dask.private.scheduled import is_leased
from gpulease._model.errors import InputError

_on_interrupt = signal.getsignal(signal.SIGINT)
try:
    from dask_jobqueue.slurm import SLURMCluster, SLURMJob
except ImportError:
    raise InputError("Slurm needs dask-jobqueue. Install gpulease with its extra: gpulease[slurm].") from None
if signal.getsignal(signal.SIGINT) is not _on_interrupt:  # That import makes Ctrl-C exit with status 0.
    signal.signal(signal.SIGINT, _on_interrupt)

LOCAL_WORKER = "local"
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
        """Quote the paths of the logs, which dask-jobqueue writes as they are, spaces and all."""
        pattern = rf"(?m)^#SBATCH (-[eo]) ({re.escape(self.log_directory)}/.*)$"
        self.job_header = re.sub(pattern, lambda line: f"#SBATCH {line[1]} {quote(line[2])}", self.job_header)

    def rewrite(self, directives: list[str], prologue: list[str], command: str) -> None:
        """Add to the script's directives, put `prologue` before the user's, and run `command` in the end."""
        self.job_header = "\n".join([self.job_header, *(f"#SBATCH {each}" for each in directives)])
        self._job_script_prologue: list[str] = [*prologue, *(self._job_script_prologue or ())]
        self._command_template = command


class BaseCluster(OwnCluster, SLURMCluster):
    _adaptive: Any
    loop: Any
    status: Status

    async def _started(self) -> None:
        """Act on the start of the cluster. It may be called again."""

    async def _closing(self) -> None:
        """Begin to close, while the scheduler still runs."""

    def _why_never(self, n_workers: int) -> Exception | None:
        """Return why there will never be so many workers, if that is known."""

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
        """Do nothing: the credentials go in the cluster file instead."""

    async def _start(self) -> None:
        if self.status == Status.created:
            try:
                await asyncio.to_thread(self._dummy_job.check)
            except BaseException:
                self.status = Status.closed
                self._undo.close()
                raise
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
        with self._undo:
            if self._adaptive:
                self._adaptive.stop()
            await self._closing()
            await super()._close()


class GPUAdaptive(Adaptive):
    """Scaling on GPU demand, without cancelling a job that works or losing a result."""

    cluster: Any

    async def target(self) -> int:
        scheduler = self.cluster.scheduler
        wanted: int = math.ceil(self.cluster.broker.workers_needed(exempt=LOCAL_WORKER))
        running = (ts for ws in scheduler.workers.values() for ts in ws.processing)
        if scheduler.queued or not all(map(is_leased, itertools.chain(running, scheduler.unrunnable))):
            wanted = max(wanted, scheduler.adaptive_target(self.target_duration) - (LOCAL_WORKER in scheduler.aliases))
        return wanted

    async def safe_target(self) -> int:
        target = await super().safe_target()
        return min(target, len(self.plan)) if self.cluster.watch.holds_back() else target

    def _is_idle(self, ws: Any) -> bool:
        return not ws.processing and not self.cluster.broker.is_busy(ws.address)

    async def workers_to_close(self, target: int) -> list[str]:
        workers = [ws for ws in self.cluster.scheduler.workers.values() if ws.name in self.plan]
        idle = sorted(filter(self._is_idle, workers), key=lambda ws: ws.nbytes)
        closing = idle[: max(0, len(workers) - target)]
        if len(closing) == len(self.cluster.scheduler.workers) and closing and closing[-1].has_what:
            closing.pop()  # Its results would have nowhere to go.
        return [ws.name for ws in closing]

    async def scale_down(self, workers: Any) -> None:
        scheduler = self.cluster.scheduler
        names = set(workers)
        if idle := [ws.address for ws in scheduler.workers.values() if ws.name in names and self._is_idle(ws)]:
            self.cluster.watch.retiring |= names
            await scheduler.retire_workers(idle, remove=True, close_workers=True)
        # Dask keeps a worker whose results it could not move. Its job must stay too.
        await self.cluster.scale_down(names - {ws.name for ws in scheduler.workers.values()})
        self.cluster.watch.retiring -= names
