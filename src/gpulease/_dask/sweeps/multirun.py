"""Running the jobs of a Hydra multirun, for `hydra_plugins.gpulease_launcher`."""

from __future__ import annotations

import atexit
import copy
import logging
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import cloudpickle
from distributed import Client, Future, as_completed
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from gpulease._dask.client.connect import connect
from gpulease._dask.private.submissions import capture_for, part_of
from gpulease._dask.sweeps import task_side
from gpulease._dask.sweeps.setup import own_cluster, take_dask_options
from gpulease._dask.tasks.task import task
from gpulease._host.child.state.packing import pack
from gpulease._model.errors import InputError, UnsatisfiableRequestError
from gpulease._model.options import parse_request
from gpulease._model.text import plain, plural

logger = logging.getLogger("gpulease.hydra")

_POOL = ("gpus", "devices", "simulate")

# A sweeper may launch many times, and never says which is the last.
_open = ExitStack()
atexit.register(_open.close)


class Multirun:
    def __init__(
        self, context: HydraContext, function: Callable[..., Any], config: DictConfig, options: Mapping[str, Any]
    ) -> None:
        self._context = context
        self._function = function
        self._config = config
        given = {name: value for name, value in options.items() if value is not None}
        self._pool = {name: given.pop(name) for name in _POOL if name in given}
        self._cluster_file = given.pop("cluster_file", None)
        self._for_dask = take_dask_options(given)
        if self._cluster_file and self._pool:
            raise InputError(f"hydra.launcher.{min(self._pool)} is for this machine, so leave out cluster_file or it.")
        if isinstance(self._pool.get("gpus"), float):
            raise InputError("hydra.launcher.gpus is how many GPUs to use in all. For each job, set gpus_per_task.")
        given["gpus"] = given.pop("gpus_per_task", None)
        parse_request(given, lambda name: f"hydra.launcher.{'gpus_per_task' if name == 'gpus' else name}")
        self._task = task(task_side.run, **given)
        self._client: Client | None = None

    def launch(self, job_overrides: Sequence[Sequence[str]], first: int) -> list[JobReturn]:
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        logger.info("Launching %s with gpulease", plural(len(job_overrides), "job"))
        configs = [self._config_of(number, overrides) for number, overrides in enumerate(job_overrides, first)]
        client = self._connect()
        packed = pack((Singleton.get_state(), self._context, self._function), "of Hydra")
        submission = capture_for(client, self._function)
        common = os.getcwd(), packed
        jobs: dict[Future[Any], DictConfig] = {}
        try:
            for config in configs:
                key = f"job-{config.hydra.job.num}-{uuid.uuid4().hex}"
                with part_of(submission, config.hydra.job.num):
                    future = client.submit(self._task, *common, cloudpickle.dumps(config), key=key, **self._for_dask)
                jobs[future] = config
            ended = {future: _ended(future, jobs[future]) for future in as_completed(jobs, loop=client.loop)}
        except BaseException:
            _open.close()
            raise
        return [ended[future] for future in jobs]

    def _config_of(self, number: int, overrides: Sequence[str]) -> DictConfig:
        logger.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        if config.hydra.launcher != self._config.hydra.launcher:
            raise InputError("hydra.launcher must be the same for all jobs. Start a multirun for each of its values.")
        with open_dict(config):
            config.hydra.job.id = str(number)
            config.hydra.job.num = number
        return config

    def _connect(self) -> Client:
        if not self._client or self._client.status != "running":
            _open.close()
            file = self._cluster_file
            opening = connect(file, set_as_default=False) if file else own_cluster(**self._pool)
            self._client = _open.enter_context(opening)
        assert self._client
        return self._client


def _ended(future: Future[Any], config: DictConfig) -> JobReturn:
    try:
        return future.result()  # type: ignore[no-any-return]
    except UnsatisfiableRequestError:  # So are all the others.
        raise
    except Exception as error:
        overrides = list(config.hydra.overrides.task)
        own = copy.deepcopy(config)
        with open_dict(own):
            del own["hydra"]
        # A sweeper raises only the first.
        cause = f"{type(error).__name__}: {next(iter(str(error).splitlines()), ''):.500}"
        logger.error(plain(f"Job #{config.hydra.job.num} ({' '.join(overrides)}) failed: {cause}"))
        failed = JobReturn(overrides, own, config, task_name=config.hydra.job.name, status=JobStatus.FAILED)
        failed.return_value = error
        return failed
