"""Where a run or the queue sends its commands: this machine, a running cluster, or Slurm jobs."""

import asyncio
import logging
import os
import warnings
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from typing import Any, NamedTuple

import dask.config
from distributed import Client

from gpulease._cli.output import notify
from gpulease._cli.pool_flags import LOCAL_OPTIONS
from gpulease._cli.slurm_pools import OwnJob, job_options, own_job
from gpulease._dask.agent.agent import make_offer
from gpulease._dask.client.connect import connect
from gpulease._dask.deploy.local import LocalCluster
from gpulease._dask.deploy.slurm.allocation import StepCluster, describe_nodes
from gpulease._host.devices import slurm
from gpulease._host.devices.choice import choose
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.locks import HostLocks
from gpulease._host.devices.slurm_queries import JobNode, is_login_node
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import ClusterError
from gpulease._model.gpu import GPU
from gpulease._model.settings import load_settings
from gpulease._model.units import plural

_WORKER_PATIENCE = 5
_QUIET: dict[str, Any] = {"dashboard_address": None, "asynchronous": True, "silence_logs": logging.CRITICAL}
_NO_PROFILE = {"distributed.worker.profile.enabled": False}  # It would profile only Dask itself.


class Pool(NamedTuple):
    description: str
    ledger: Ledger  # Says what can never run there. That of an allocation knows only once it is open.
    remote: bool
    open: Callable[[], AbstractAsyncContextManager[Client]]
    advice: str = ""
    job: str = ""  # The Slurm job that it ends with


@contextmanager
def choose_pool(
    flags: Mapping[str, Any], pins: Collection[int | str], *, in_steps: bool = False, needs_folder: bool = True
) -> Iterator[Pool]:
    """`in_steps`: it may use all of the Slurm job that this process runs in."""
    if file := flags.get("cluster-file"):
        yield Pool(f"the cluster of {file}", Ledger(), True, lambda: connect(file, asynchronous=True))
        return
    if "slurm" in flags:
        yield _slurm_pool(job_options(flags), flags.get("jobs", 1))
        return
    options: dict[str, Any] = {name: flags.get(name) for name in LOCAL_OPTIONS}
    job = own_job() if in_steps else OwnJob([], None)
    if not (job.is_only_here or flags.keys() & LOCAL_OPTIONS):
        yield _allocation_pool(job.nodes, flags.get("interface"), needs_folder=needs_folder)
        return
    settings = load_settings()
    discover(settings, **options)  # It refuses a count that cannot be met.
    with closing(HostLocks(settings.lock_file, "")) as locks:
        if options["gpus"]:
            candidates = discover(settings, None, options["devices"], options["simulate"])
            options["devices"] = _names(choose(candidates, options["gpus"], pins, locks, settings))
        # When a batch script dies of Slurm's signal, its children are killed at once.
        in_script = "SLURMD_NODENAME" in os.environ and not slurm.is_started_by_slurm()
        yield _local_pool(options, job.here if in_script else None)


async def warn_of_missing_folder(client: Client) -> None:
    """Workers that join later say so themselves, as a command starts."""

    def host_without(folder: str) -> str:
        return "" if os.path.isdir(folder) else os.uname().nodename

    with suppress(OSError):  # A worker is lost or frozen.
        async with asyncio.timeout(_WORKER_PATIENCE):
            answers = await client.run(host_without, os.getcwd(), on_error="ignore")
        if hosts := ", ".join(sorted(set(filter(None, answers.values())))):
            remedy = "Start from a folder that all share, or move files with --inputs and --outputs."
            problem = f"there is no folder {os.getcwd()} on {hosts}, so commands run in another there."
            notify(f"Warning: {problem} {remedy}", "yellow")
            warnings.filterwarnings("ignore", "(?s).* runs in another folder: ")


def _names(gpus: Iterable[GPU]) -> list[int | str]:
    return [gpu.index if gpu.simulated else gpu.uuid for gpu in gpus]


@asynccontextmanager
async def _client_of(cluster: Any) -> AsyncIterator[Client]:
    async with cluster, Client(cluster, asynchronous=True) as client:
        yield client


def _local_pool(options: Mapping[str, Any], as_step_on: JobNode | None) -> Pool:
    @asynccontextmanager
    async def start() -> AsyncIterator[Client]:
        dask.config.set(_NO_PROFILE)
        async with AsyncExitStack() as stack:
            client = None
            if as_step_on:
                pool = {"gpus": len(inventory.gpus), "devices": _names(inventory.gpus) or None}
                step = StepCluster([as_step_on], own_pool=dict(options) | pool, **_QUIET)
                try:
                    client = await stack.enter_async_context(_client_of(step))
                except ClusterError as error:
                    notify(f"Note: after scancel, tasks get their grace only if this is started by exec. {error}")
            if not client:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "This uses one of the .* nodes")
                    cluster = LocalCluster(**options, **_QUIET)
                client = await stack.enter_async_context(_client_of(cluster))
            yield client

    settings, ledger = load_settings(), Ledger()
    inventory = discover(settings, **options)
    ledger.add_worker(make_offer(inventory, 1, settings))
    advice = "" if inventory.gpus else "Add --simulate 4 to try it without GPUs, or --gpus-per-task 0."
    if not (inventory.gpus or slurm.job_id(os.environ)) and is_login_node():
        advice += " This is a login node: --slurm runs it in Slurm jobs."
    noun = "GPU" if options["simulate"] is None else "simulated GPU"
    return Pool(plural(len(inventory.gpus), noun), ledger, False, start, advice, slurm.job_id(os.environ))


def _allocation_pool(nodes: Sequence[JobNode], interface: str | None, *, needs_folder: bool) -> Pool:
    @asynccontextmanager
    async def start() -> AsyncIterator[Client]:
        dask.config.set(_NO_PROFILE)
        cluster = StepCluster(nodes, interface=interface, needs_folder=needs_folder or under_srun, **_QUIET)
        async with _client_of(cluster) as client:
            if under_srun and cluster.problems:
                raise ClusterError("Another task of srun may run every line too. Start gpulease without srun.")
            for node in cluster.broker.ledger.nodes.values():
                ledger.add_worker(node.offer)
            yield client

    ledger, job, under_srun = Ledger(), slurm.job_id(os.environ), slurm.step_tasks(os.environ) > 1
    advice = "The options of sbatch or salloc set what each node has. With --ranks, one command can span nodes."
    return Pool(describe_nodes(job, nodes), ledger, True, start, advice, job)


def _slurm_pool(options: Mapping[str, Any], jobs: int) -> Pool:
    from gpulease._dask.deploy.slurm.cluster import SLURMCluster, plan_job

    @asynccontextmanager
    async def start() -> AsyncIterator[Client]:
        cluster = SLURMCluster(asynchronous=True, **options)
        async with _client_of(cluster) as client:
            cluster.adapt(maximum_jobs=jobs)
            yield client

    planned = plan_job(options, load_settings())[0]._replace(most=jobs)
    description = f"up to {plural(jobs, 'Slurm job')} with {plural(planned.gpus, 'GPU')}"
    advice = "--gpus, --job-cpus, --job-memory and --time set the size of a job, and --jobs their number."
    return Pool(description, Ledger(workers_may_join=True, planned=planned), True, start, advice)
