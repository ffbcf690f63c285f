"""What the command makes of Slurm: the jobs that its flags describe, and the job that it runs in."""

import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import dask.config

from gpulease._cli.output import notify
from gpulease._cli.pool_flags import SLURM_OPTIONS
from gpulease._dask.deploy.slurm.directives import as_directive
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm_queries import JobNode, job_nodes, node_names, own_node
from gpulease._jobs.queue.home import is_under_lease
from gpulease._model.errors import ClusterError
from gpulease._model.units import parse_duration


def job_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """For `SLURMCluster`."""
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
    """With no nodes outside a running job, and in a step that was given its own part of one."""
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
