"""The pools on Dask: a running cluster, the Slurm jobs that flags describe, and the job that this process runs in."""

import logging
import os
import warnings
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import dask.config

from gpulease._dask.client.connect import connect
from gpulease._dask.deploy.local import LocalCluster
from gpulease._dask.deploy.slurm.allocation import StepCluster, describe_nodes
from gpulease._dask.deploy.slurm.directives import as_directive
from gpulease._host.child.current import is_under_lease
from gpulease._host.devices import slurm
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.slurm import JobNode, job_nodes, node_names, own_node
from gpulease._jobs.pools.cluster import NO_PROFILE, pool_of, pool_on, warn_of_missing_folder
from gpulease._jobs.pools.flags import LOCAL_OPTIONS, SLURM_OPTIONS
from gpulease._jobs.pools.pool import Choice, Pool
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import ClusterError
from gpulease._model.settings import load_settings
from gpulease._model.text import parse_duration, plural
from gpulease._report.output import notify

_QUIET: dict[str, Any] = {"dashboard_address": None, "asynchronous": True, "silence_logs": logging.CRITICAL}


def job_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for `SLURMCluster`."""
    options = {option: flags[flag] for flag, option in SLURM_OPTIONS.items() if flag in flags}
    if options.get("walltime", "")[-1:].isalpha():  # As for --timeout
        options["walltime"] = str(-(-parse_duration(options["walltime"], "--time") // 60_000))
    if "sbatch" in flags:
        configured = dask.config.get("jobqueue.slurm.job-extra-directives", None) or ()
        options["job_extra_directives"] = [*configured, *map(as_directive, flags["sbatch"])]
    quiet = {"scheduler_options": {"dashboard": False}, "silence_logs": logging.CRITICAL}
    return options | quiet | {"gpus": flags.get("gpus")}


class OwnJob(NamedTuple):
    nodes: list[JobNode]  # Those to use
    here: JobNode | None

    @property
    def is_only_here(self) -> bool:
        return self.nodes in ([], [self.here])


def own_job() -> OwnJob:
    """Return our Slurm job. It has no nodes outside a running one, or in a step that was given its own part."""
    environ = os.environ
    if not slurm.job_id(environ) or is_under_lease() or slurm.step_tasks(environ) == 1:
        return OwnJob([], None)
    try:
        nodes = job_nodes(slurm.job_id(environ))
        if slurm.step_tasks(environ):
            names = node_names(environ.get("SLURM_STEP_NODELIST", ""))
            return OwnJob([node for node in nodes if node.name in names], None)  # This task may see only its own GPU.
        return OwnJob(nodes, own_node(environ, nodes))
    except ClusterError as error:
        if (count := slurm.job_node_count(environ)) > 1:
            notify(f"Warning: only this node of the job's {count} is used, as Slurm cannot be asked. {error}", "yellow")
        return OwnJob([], None)


def choose_other_hosts(flags: Mapping[str, Any], job: OwnJob | None, *, needs_folder: bool) -> Choice | None:
    """Return a running cluster, new Slurm jobs, or the nodes of `job`. None if only this host is meant."""
    if file := flags.get("cluster-file"):

        @asynccontextmanager
        async def start(folder: Path) -> AsyncIterator[Pool]:
            async with connect(file, asynchronous=True) as client, pool_of(client, folder) as pool:
                if needs_folder:
                    await warn_of_missing_folder(client)
                yield pool

        return Choice(f"the cluster of {file}", Ledger(), True, start, has_own_environment=True)
    if "slurm" in flags:
        return _new_jobs(job_options(flags), flags.get("jobs", 1))
    if job and not (job.is_only_here or flags.keys() & LOCAL_OPTIONS):
        return _allocation(job.nodes, flags.get("interface"), needs_folder=needs_folder)
    return None


@asynccontextmanager
async def open_own_node(
    options: Mapping[str, Any], inventory: Inventory, job: OwnJob | None, folder: Path
) -> AsyncIterator[Pool]:
    """Open this node of our Slurm job. Its worker follows the job's end, and has a process of its own for that."""
    dask.config.set(NO_PROFILE)
    async with AsyncExitStack() as stack:
        pool = None
        # When a batch script dies of Slurm's signal, its children are killed at once. A step's are not.
        if job and job.here and "SLURMD_NODENAME" in os.environ and not slurm.is_started_by_slurm():
            names = [gpu.index if gpu.simulated else gpu.uuid for gpu in inventory.gpus]
            step = StepCluster([job.here], own_pool={**options, "gpus": len(names), "devices": names or None}, **_QUIET)
            try:
                pool = await stack.enter_async_context(pool_on(step, folder))
            except ClusterError as error:
                notify(f"Note: after scancel, tasks get their grace only if this is started by exec. {error}")
        if not pool:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "This uses one of the .* nodes")
                cluster = LocalCluster(**options, **_QUIET)
            pool = await stack.enter_async_context(pool_on(cluster, folder))
        yield pool


def _allocation(nodes: Sequence[JobNode], interface: str | None, *, needs_folder: bool) -> Choice:
    @asynccontextmanager
    async def start(folder: Path) -> AsyncIterator[Pool]:
        dask.config.set(NO_PROFILE)
        under_srun = slurm.step_tasks(os.environ) > 1
        cluster = StepCluster(nodes, interface=interface, needs_folder=needs_folder or under_srun, **_QUIET)
        async with pool_on(cluster, folder) as pool:
            if under_srun and cluster.problems:
                raise ClusterError("Another task of srun may run every line too. Start gpulease without srun.")
            for node in cluster.broker.ledger.nodes.values():
                ledger.add_worker(node.offer)
            yield pool

    ledger = Ledger()
    job = slurm.job_id(os.environ)
    advice = "The options of sbatch or salloc set what each node has. With --ranks, one command can span nodes."
    return Choice(describe_nodes(job, nodes), ledger, True, start, advice, job)


def _new_jobs(options: Mapping[str, Any], jobs: int) -> Choice:
    from gpulease._dask.deploy.slurm.cluster import SLURMCluster, plan_job

    @asynccontextmanager
    async def start(folder: Path) -> AsyncIterator[Pool]:
        cluster = SLURMCluster(asynchronous=True, **options)
        async with pool_on(cluster, folder) as pool:
            cluster.adapt(maximum_jobs=jobs)
            yield pool

    planned = plan_job(options, load_settings())[0]._replace(most=jobs)
    description = f"up to {plural(jobs, 'Slurm job')} with {plural(planned.gpus, 'GPU')}"
    advice = "--gpus, --job-cpus, --job-memory and --time set the size of a job, and --jobs their number."
    return Choice(description, Ledger(workers_may_join=True, planned=planned), True, start, advice)
