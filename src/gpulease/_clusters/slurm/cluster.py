"""`SLURMCluster`: a scheduler in this process, and one worker in each Slurm job."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Security, Status

from gpulease._core.errors import GPULeaseWarning, InputError

try:
    import dask_jobqueue.slurm
except ImportError:
    raise InputError("Slurm needs dask-jobqueue. Install gpulease with its extra: gpulease[slurm].") from None

from gpulease._clusters.cluster_file import ClusterFile
from gpulease._clusters.frameworks import check_required, parse_required
from gpulease._clusters.local import scheduler_options as default_scheduler_options
from gpulease._clusters.slurm.adaptive import LOCAL_WORKER, GPUAdaptive
from gpulease._clusters.slurm.job import Job, walltime_ms
from gpulease._clusters.slurm.watch import JobWatch
from gpulease._clusters.worker import LOOPBACK, WorkerProcess, WorkerRecipe, make_folder
from gpulease._core.prospect import Prospect
from gpulease._core.request import parse_count
from gpulease._core.settings import Settings, load_settings
from gpulease._core.units import parse_size
from gpulease._devices.discovery import discover
from gpulease._plugins.agent import closing_time
from gpulease._plugins.broker import Broker
from gpulease._plugins.internals import track_without_closing

_CORES_PER_GPU, _GB_PER_GPU = 4, 16
_START_UP_MS = 15_000  # Of a job's time, what passes before its worker takes tasks
_GPU_DIRECTIVE = re.compile(r"\s*(--gpus(?!-?bind)|-G|--gres[= ].*\bgpu\b)")


def _option(options: Mapping[str, Any], name: str) -> Any:
    configured = dask.config.get(f"jobqueue.{options.get('config_name') or 'slurm'}.{name}", None)
    return configured if options.get(name) is None else options[name]


def job_prospect(gpus: int, options: Mapping[str, Any], settings: Settings) -> Prospect:
    """What each job will offer, from `SLURMCluster`'s arguments."""
    cores = parse_count(_option(options, "cores") or _CORES_PER_GPU * max(gpus, 1), "cores", least=1)
    memory = parse_size(_option(options, "memory") or f"{_GB_PER_GPU * max(gpus, 1)}GB", "memory")
    walltime = walltime_ms(_option(options, "walltime") or 0)
    return Prospect(
        gpus, cores, memory, walltime and max(1, walltime - _START_UP_MS - int(closing_time(settings) * 1000))
    )


class SLURMCluster(dask_jobqueue.slurm.SLURMCluster):
    """dask-jobqueue's class and arguments, with one gpulease worker in each job.

    `gpus` is how many each job asks for and must get, of `gpu_type` if given. `modules` are loaded in the
    job. With `require="tensorflow"`, a worker joins only if that framework can use its GPUs.
    `local_worker=True` adds the GPUs that this process may use.
    """

    job_cls: Any = Job
    loop: Any
    _adaptive: Any
    status: Status
    _update_worker_status = track_without_closing  # `JobWatch` replaces the jobs that have ended.

    def __init__(
        self,
        n_workers: int = 0,
        *,
        gpus: int = 1,
        gpu_type: str | None = None,
        modules: str | Sequence[str] | None = None,
        require: str | Sequence[str] = (),
        local_worker: bool = False,
        **options: Any,
    ) -> None:
        settings, gpus, required = load_settings(), parse_count(gpus, "gpus"), parse_required(require)
        self._local: WorkerProcess | None = None
        self._local_recipe: WorkerRecipe | None = None
        self._watching: asyncio.Task[None] | None = None
        self._folders: list[str] = []
        try:
            options = self._completed(options)
            if local_worker:
                inventory = discover(settings)
                check_required(required, inventory, os.environ)
                self._local_recipe = WorkerRecipe(
                    inventory, settings, None, remote=False, interface=options["interface"]
                )
            prospect = job_prospect(gpus, options, settings)
            options |= {"cores": prospect.cpus, "memory": prospect.memory}
            self.broker, self.watch = Broker(settings, workers_may_join=True, prospect=prospect), JobWatch(self)
            self._folders.append(make_folder())
            scheduler = default_scheduler_options(self.broker, options["security"], self._folders[-1], f"{LOOPBACK}:0")
            given = options.pop("scheduler_options", None) or {}
            scheduler |= given | {"plugins": [self.broker, self.watch, *given.get("plugins", ())]}
            flags = [
                "--cluster-file",
                str(self._file),
                "--gpus",
                str(gpus),
                *(f"--require={name}" for name in required),
            ]
            flags += ["--wait", str(parse_timedelta(options["death_timeout"] or 60))]
            flags += ["--interface", options["interface"]] if options["interface"] else []
            flags += ["--local-directory", options["local_directory"]] if options["local_directory"] else []
            super().__init__(
                n_workers,
                scheduler_options=scheduler,
                gres=":".join(filter(None, ["gpu", gpu_type, str(gpus)])) if gpus else "",
                modules=modules.split() if isinstance(modules, str) else list(modules or ()),
                worker_flags=flags,
                **options,
            )
        except BaseException:
            self._clean_up()
            raise

    def _completed(self, options: dict[str, Any]) -> dict[str, Any]:
        """With dask-jobqueue's configuration and our defaults filled in. Also makes the shared folder."""
        names = "interface python death_timeout local_directory log_directory shared_temp_directory"
        options = options | {name: _option(options, name) for name in [*names.split(), "job_extra_directives"]}
        if any(map(_GPU_DIRECTIVE.match, options["job_extra_directives"] or ())):
            raise InputError("Ask for GPUs with gpus= and gpu_type=, not in job_extra_directives.")
        for name in ("queue", "account", "job_name", "log_directory"):
            if re.search(r"\s", str(options.get(name) or "")):
                raise InputError(f"{name}={options[name]!r} cannot go in a job script. Leave out the white space.")
        if options.get("processes") not in (None, 1):
            message = "processes= is ignored: a job has one worker, and each GPU task has its own process."
            warnings.warn(message, GPULeaseWarning, stacklevel=3)
        if not isinstance(options.get("security"), Security):
            options["security"] = Security.temporary()
        parent = Path(os.path.expandvars(options["shared_temp_directory"] or ".")).expanduser().absolute()
        try:
            self._folders.append(tempfile.mkdtemp(prefix=".gpulease-", dir=parent))
        except OSError as error:
            raise InputError(f"Cannot write to {parent}: {error.strerror}. Set shared_temp_directory.") from None
        try:
            os.makedirs(options["log_directory"] or parent, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {error.filename}: {error.strerror}. Choose another log_directory.") from None
        self._file = Path(self._folders[-1], "cluster.json")
        return options | {
            "processes": 1,
            "protocol": "tls://",
            "log_directory": os.path.abspath(options["log_directory"] or self._folders[-1]),
        }

    @property
    def cluster_file(self) -> Path:
        """For `connect`, `gpulease doctor` and `gpulease worker`, while the cluster runs."""
        return self._file

    @property
    def is_adaptive(self) -> bool:
        return bool(self._adaptive and self._adaptive.periodic_callback)

    @property
    def is_at_maximum(self) -> bool:
        return self.is_adaptive and len(self.worker_spec) >= self._adaptive.maximum

    def adapt(self, *args: Any, **options: Any) -> Any:
        self.watch.failure = None
        options.setdefault("Adaptive", GPUAdaptive)
        return super().adapt(*args, **options)

    def scale(self, *args: Any, **options: Any) -> Any:
        self.watch.failure = None
        return super().scale(*args, **options)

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
        await super()._start()
        if not self._watching:
            ClusterFile.of(self.scheduler_address, self.security).write(self._file)
            self._watching = asyncio.create_task(self.watch.run())
            if self._local_recipe:
                self._local = await WorkerProcess(
                    self.scheduler_address, LOCAL_WORKER, self._local_recipe, self.security
                )

    async def _wait_for_workers(self, n_workers: int = 0, timeout: float | str | None = None) -> None:
        waiting = asyncio.create_task(super()._wait_for_workers(n_workers, timeout))
        while not (await asyncio.wait([waiting], timeout=0.1))[0]:
            if self.watch.failure and len(self.worker_spec) + bool(self._local) < n_workers:
                waiting.cancel()
                raise self.watch.failure
        await waiting

    async def _close(self) -> None:
        try:
            if self._watching:
                self._watching.cancel()
            if self._local:
                await self._local.close()
            await super()._close()
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        if self._local_recipe:
            self._local_recipe.close()
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)
