"""`SLURMCluster`: a scheduler in this process, and one worker in each Slurm job."""

import asyncio
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Security

from gpulease._dask.broker.broker import Broker
from gpulease._dask.client.connect import ClusterFile
from gpulease._dask.deploy.local import scheduler_options
from gpulease._dask.deploy.slurm.directives import JobOptions, directives_of_variables, read_directives
from gpulease._dask.deploy.slurm.job import JobWatch, SlurmJob
from gpulease._dask.deploy.worker import LOOPBACK, WorkerProcess, WorkerRecipe, scratch_folder
from gpulease._dask.doctor.checks import check_required, parse_required
from gpulease._dask.private.clusters import SchedulerWithoutGpuMetrics
from gpulease._dask.private.jobqueue import LOCAL_WORKER, BaseCluster, GPUAdaptive
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.slurm import hands_out_gpus, parse_time
from gpulease._host.job_end import closing_time
from gpulease._host.temporary import OwnFolder
from gpulease._ledger.scaling import PlannedWorker
from gpulease._model.errors import ClusterError, GPULeaseWarning, InputError
from gpulease._model.settings import Settings, load_settings
from gpulease._model.text import parse_count, parse_size, plural

_CORES_PER_GPU = 4
_GB_PER_GPU = 16
_START_UP_MS = 15_000  # Of a job's time, what passes before its worker takes tasks
_SBATCH_VARIABLES = {"queue": "SBATCH_PARTITION", "account": "SBATCH_ACCOUNT", "walltime": "SBATCH_TIMELIMIT"}


def _option(options: Mapping[str, Any], name: str) -> Any:
    """Return the argument, or else dask-jobqueue's setting of that name."""
    configured = dask.config.get(f"jobqueue.{options.get('config_name') or 'slurm'}.{name}", None)
    return configured if options.get(name) is None else options[name]


def with_sbatch_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the arguments that were not given from sbatch's own variables, which win over the configuration."""
    found = {name: os.environ[variable] for name, variable in _SBATCH_VARIABLES.items() if os.environ.get(variable)}
    given = {name: value for name, value in options.items() if value is not None}
    directives = list(_option(options, "job_extra_directives") or ())
    directives += directives_of_variables(os.environ, directives, set(given))
    return {**options, **found, **given, "job_extra_directives": directives}


def plan_job(options: Mapping[str, Any], settings: Settings) -> tuple[PlannedWorker, JobOptions]:
    """Return what each job will offer, and how it asks for that, from `SLURMCluster`'s arguments."""
    options = with_sbatch_variables(options)
    job = read_directives(options["job_extra_directives"], options.get("gpus"), options.get("gpu_type"))
    cores = parse_count(_option(options, "cores") or _CORES_PER_GPU * max(job.gpus, 1), "cores", least=1)
    memory = parse_size(_option(options, "memory") or f"{_GB_PER_GPU * max(job.gpus, 1)}GB", "memory")
    minutes = math.ceil(parse_time(job.time or _option(options, "walltime") or 0) / 60)  # Slurm rounds up.
    lifetime = minutes and minutes * 60_000 - _START_UP_MS - int(closing_time(settings) * 1000)
    if minutes and lifetime <= 0:
        raise InputError(
            f"A job of {plural(minutes, 'minute')} has no time for tasks, as they stop gpulease.grace "
            f"({settings.grace:g} s) before its end. Raise --time (walltime), or lower that setting."
        )
    return PlannedWorker(job.gpus, cores, memory, lifetime, int(settings.grace * 1000)), job


def _site_has_gres(job: JobOptions) -> bool:
    """Return whether Slurm knows of a GPU anywhere. If not, each job asks for a whole node."""
    try:
        return hands_out_gpus(cluster=job.clusters or os.environ.get("SBATCH_CLUSTERS", ""))
    except ClusterError:
        return True  # sbatch will say what is wrong.


class SLURMCluster(BaseCluster):
    """dask-jobqueue's class and arguments, with one gpulease worker in each job.

    `gpus` is how many each job asks for and must get (default: 1), of `gpu_type` if given. `modules` are loaded
    in the job. With `require="tensorflow"`, a worker joins only if that framework can use its GPUs.
    `local_worker=True` adds the GPUs that this process may use.
    """

    __module__ = "gpulease"
    job_cls: Any = SlurmJob

    def __init__(
        self,
        n_workers: int = 0,
        *,
        gpus: int | None = None,
        gpu_type: str | None = None,
        modules: str | Sequence[str] | None = None,
        require: str | Sequence[str] = (),
        local_worker: bool = False,
        **options: Any,
    ) -> None:
        settings = load_settings()
        required = parse_required(require)
        options = with_sbatch_variables(options | {"gpus": gpus, "gpu_type": gpu_type})
        planned, job = plan_job(options, settings)
        del options["gpus"], options["gpu_type"]
        self._local: WorkerProcess | None = None
        self._local_recipe: WorkerRecipe | None = None
        self._watching: asyncio.Task[None] | None = None
        with self._setting_up() as undo:
            options = self._with_defaults(options, undo)
            if local_worker:
                inventory = discover(settings)
                check_required(required, inventory, os.environ)
                recipe = WorkerRecipe(inventory, settings, None, remote=False, interface=options["interface"])
                self._local_recipe = undo.enter_context(closing(recipe))
            if job.replaced:
                options["job_directives_skip"] = [*(_option(options, "job_directives_skip") or ()), *job.replaced]
            options |= {"cores": planned.cpus, "memory": planned.memory}
            self.broker = Broker(settings, workers_may_join=True, planned=planned)
            self.watch = JobWatch(self)
            self.broker.expects_workers = self._expects_workers
            folder = undo.enter_context(scratch_folder())
            scheduler = scheduler_options(self.broker, options["security"], folder, f"{LOOPBACK}:0")
            given = options.pop("scheduler_options", None) or {}
            scheduler |= given | {"plugins": [self.broker, self.watch, *given.get("plugins", ())]}
            flags = ["--cluster-file", str(self._file), "--gpus", str(planned.gpus)]
            flags += [f"--require={name}" for name in required]
            flags += ["--wait", str(parse_timedelta(options["death_timeout"] or 60))]
            flags += ["--interface", options["interface"]] if options["interface"] else []
            flags += ["--local-directory", options["local_directory"]] if options["local_directory"] else []
            options.setdefault("scheduler_cls", SchedulerWithoutGpuMetrics)
            super().__init__(
                n_workers,
                scheduler_options=scheduler,
                directives=job.directives(site_has_gres=_site_has_gres(job)),
                modules=modules.split() if isinstance(modules, str) else list(modules or ()),
                flags=flags,
                **options,
            )

    def _with_defaults(self, options: dict[str, Any], undo: ExitStack) -> dict[str, Any]:
        """Fill in dask-jobqueue's configuration and our defaults, and make the shared folder."""
        names = "interface python death_timeout local_directory log_directory shared_temp_directory"
        options = options | {name: _option(options, name) for name in [*names.split(), "job_extra_directives"]}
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
            shared = undo.enter_context(OwnFolder(parent, ".gpulease-"))
        except OSError as error:
            raise InputError(f"Cannot write to {parent}: {error.strerror}. Set shared_temp_directory.") from None
        try:
            os.makedirs(options["log_directory"] or parent, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot make {error.filename}: {error.strerror}. Choose another log_directory.") from None
        self._file = Path(shared, "cluster.json")
        logs = os.path.abspath(options["log_directory"] or shared)
        return options | {"processes": 1, "protocol": "tls://", "log_directory": logs}

    @property
    def cluster_file(self) -> Path:
        """The file for `connect`, `gpulease doctor` and `gpulease worker`, while the cluster runs."""
        return self._file

    def adapt(self, *args: Any, **options: Any) -> Any:
        self.watch.failure = None
        options.setdefault("Adaptive", GPUAdaptive)
        adaptive = super().adapt(*args, **options)
        self.broker.limit_workers(math.inf if self._local_recipe else adaptive.maximum)
        return adaptive

    def scale(self, *args: Any, **options: Any) -> Any:
        self.watch.failure = None
        return super().scale(*args, **options)

    async def _started(self) -> None:
        if not self._watching:
            ClusterFile.of(self.scheduler_address, self.security).write(self._file)
            self._watching = asyncio.create_task(self.watch.run())
            if recipe := self._local_recipe:
                self._local = await WorkerProcess(self.scheduler_address, LOCAL_WORKER, recipe, self.security)

    def _expects_workers(self) -> bool:
        is_pending = len(self.broker.ledger.nodes) < len(self.worker_spec) + bool(self._local)
        return is_pending or (self.is_adaptive and not self.is_at_maximum)

    def _why_never(self, n_workers: int) -> Exception | None:
        return self.watch.failure if len(self.worker_spec) + bool(self._local) < n_workers else None

    async def _closing(self) -> None:
        if self._watching:
            self._watching.cancel()
            await self.broker.endings.stop_all()  # After scancel, they would have only Slurm's KillWait.
        if self._local:
            await self._local.close()
