"""Where a run or the queue sends its commands: this machine, a running cluster, or Slurm jobs."""

import logging
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, contextmanager
from typing import Any, NamedTuple

import dask.config
from distributed import Client

from gpulease._agent.agent import make_offer
from gpulease._cli.pool_flags import LOCAL_OPTIONS, SLURM_OPTIONS
from gpulease._client.connect import connect
from gpulease._deploy.local import LocalCluster
from gpulease._devices.choice import choose
from gpulease._devices.discovery import discover
from gpulease._devices.locks import HostLocks
from gpulease._ledger.ledger import Ledger
from gpulease._model.settings import load_settings
from gpulease._model.units import parse_duration, plural


class Pool(NamedTuple):
    description: str
    ledger: Ledger  # Says what can never run there
    remote: bool
    open: Callable[[], AbstractAsyncContextManager[Client]]
    advice: str = ""


@contextmanager
def choose_pool(flags: Mapping[str, Any], pins: Collection[int | str]) -> Iterator[Pool]:
    if file := flags.get("cluster-file"):
        yield Pool(f"the cluster of {file}", Ledger(), True, lambda: connect(file, asynchronous=True))
    elif "slurm" in flags:
        job = {option: flags[flag] for flag, option in SLURM_OPTIONS.items() if flag in flags}
        yield _slurm_pool(flags.get("gpus", 1), flags.get("jobs", 1), **job)
    else:
        options: dict[str, Any] = {name: flags.get(name) for name in LOCAL_OPTIONS}
        settings = load_settings()
        discover(settings, **options)  # It refuses a count that cannot be met.
        with closing(HostLocks(settings.lock_file, "")) as locks:
            if options["gpus"]:
                candidates = discover(settings, None, options["devices"], options["simulate"])
                chosen = choose(candidates, options["gpus"], pins, locks, settings)
                options["devices"] = [gpu.index if gpu.simulated else gpu.uuid for gpu in chosen]
            yield _local_pool(options)


def _local_pool(options: Mapping[str, Any]) -> Pool:
    @asynccontextmanager
    async def start() -> AsyncIterator[Client]:
        dask.config.set({"distributed.worker.profile.enabled": False})  # It would profile only Dask itself.
        cluster = LocalCluster(**options, dashboard_address=None, asynchronous=True, silence_logs=logging.CRITICAL)
        async with cluster, Client(cluster, asynchronous=True) as client:
            cluster._broker.hide_pages_from_other_users()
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
            cluster.broker.hide_pages_from_other_users()
            cluster.adapt(maximum_jobs=jobs)
            yield client

    if options.get("walltime", "")[-1:].isalpha():  # As for --timeout
        options["walltime"] = str(-(-parse_duration(options["walltime"], "--time") // 60_000))
    ledger = Ledger(workers_may_join=True, planned=plan_job(gpus, options, load_settings()))
    description = f"up to {plural(jobs, 'Slurm job')} with {plural(gpus, 'GPU')}"
    return Pool(description, ledger, True, start, "--gpus, --job-cpus, --job-memory and --time set the size of a job.")
