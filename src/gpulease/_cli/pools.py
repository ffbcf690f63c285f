"""Where `gpulease run` sends its commands: this machine, a running cluster, or Slurm jobs."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
from distributed import Client

from gpulease._agent.agent import make_offer
from gpulease._client.connect import connect
from gpulease._deploy.local import LocalCluster
from gpulease._devices.discovery import discover
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import InputError
from gpulease._model.settings import load_settings
from gpulease._model.units import parse_duration, plural


class Pool(NamedTuple):
    description: str
    ledger: Ledger  # Says what can never run there
    remote: bool
    open: Callable[[], AbstractAsyncContextManager[Client]]
    advice: str = ""


def choose_pool(local: Mapping[str, Any], cluster_file: Path | None, slurm: Mapping[str, Any] | None) -> Pool:
    chosen = [name for name, value in local.items() if value is not None and not (slurm and name == "gpus")]
    if cluster_file and slurm:
        raise InputError("--cluster-file and --slurm are two different pools. Choose one.")
    if chosen and (cluster_file or slurm):
        other = "--cluster-file" if cluster_file else "--slurm"
        raise InputError(f"--{chosen[0]} chooses this machine's GPUs, so it cannot go with {other}. Remove one.")
    if cluster_file:
        return Pool(f"the cluster of {cluster_file}", Ledger(), True, lambda: connect(cluster_file, asynchronous=True))
    return _slurm_pool(1 if local["gpus"] is None else local["gpus"], **slurm) if slurm else _local_pool(local)


def _local_pool(options: Mapping[str, Any]) -> Pool:
    @asynccontextmanager
    async def start() -> AsyncIterator[Client]:
        dask.config.set({"distributed.worker.profile.enabled": False})  # It would profile only Dask itself.
        cluster = LocalCluster(**options, dashboard_address=None, asynchronous=True, silence_logs=logging.CRITICAL)
        async with cluster, Client(cluster, asynchronous=True) as client:
            yield client

    inventory, ledger = discover(load_settings(), **options), Ledger()
    ledger.add_worker(make_offer(inventory, threads=1))
    advice = "" if inventory.gpus else "Add --simulate 4 to try it without GPUs, or --gpus-per-task 0."
    noun = "GPU" if options["simulate"] is None else "simulated GPU"
    return Pool(plural(len(inventory.gpus), noun), ledger, False, start, advice)


def _slurm_pool(gpus: int, jobs: int, **options: Any) -> Pool:
    from gpulease._deploy.slurm.cluster import SLURMCluster, plan_job

    @asynccontextmanager
    async def start() -> AsyncIterator[Client]:
        quiet: dict[str, Any] = {"scheduler_options": {"dashboard": False}, "silence_logs": logging.CRITICAL}
        cluster = SLURMCluster(gpus=gpus, asynchronous=True, **quiet, **options)
        async with cluster, Client(cluster, asynchronous=True) as client:
            cluster.adapt(maximum_jobs=jobs)
            yield client

    if options.get("walltime", "")[-1:].isalpha():  # As for --timeout
        options["walltime"] = str(-(-parse_duration(options["walltime"], "--time") // 60_000))
    ledger = Ledger(workers_may_join=True, planned=plan_job(gpus, options, load_settings()))
    description = f"up to {plural(jobs, 'Slurm job')} with {plural(gpus, 'GPU')}"
    return Pool(description, ledger, True, start, "--gpus, --job-cpus, --job-memory and --time set the size of a job.")
