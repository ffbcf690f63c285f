"""`AllocationCluster`: a scheduler in this process, and a worker on each node of the Slurm job that it runs in."""

import logging
import os
import shutil
import socket
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from distributed import Security

from gpulease._dask.broker.broker import Broker
from gpulease._dask.deploy.local import fail_if_abandoned, scheduler_options
from gpulease._dask.deploy.slurm.step import Step, StepPlan
from gpulease._dask.deploy.worker import LOOPBACK, make_folder, worker_config
from gpulease._dask.private.clusters import ProcessCluster, SchedulerWithoutGpuMetrics
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm_queries import JobNode, address_seen_from, job_nodes, node_address
from gpulease._model.errors import ClusterError, GPULeaseWarning, InputError
from gpulease._model.settings import load_settings
from gpulease._model.units import parse_count, plural


def describe_nodes(job: str, nodes: Sequence[JobNode]) -> str:
    gpus = sum(len(node.gpus) for node in nodes)
    hosts = len({node.name for node in nodes})
    return f"{plural(gpus, 'GPU') if gpus else 'the GPUs'} of Slurm job {job}, on {plural(hosts, 'node')}"


class StepCluster(ProcessCluster):
    """A node whose worker cannot start is left out, with a warning."""

    def __init__(
        self,
        nodes: Sequence[JobNode],
        *,
        own_pool: Mapping[str, Any] | None = None,
        needs_folder: bool = False,
        interface: str | None = None,
        dashboard_address: str | None = None,
        asynchronous: bool = False,
        silence_logs: int = logging.WARNING,
        **worker_options: Any,
    ) -> None:
        """`own_pool` chooses the GPUs, where the one node is this one. `needs_folder`: it must see the current one."""
        self._job, self._nodes, self._undo = slurm.job_id(os.environ), nodes, ExitStack()
        self._has_started = False
        try:
            folder, security = make_folder(), Security.temporary()
            self._undo.callback(shutil.rmtree, folder, ignore_errors=True)
            self.broker = Broker(load_settings(), workers_may_join=False)
            scheduler = scheduler_options(self.broker, security, folder, dashboard_address)
            if interface:
                scheduler["interface"] = interface
            else:
                scheduler["host"] = LOOPBACK if own_pool else _address_towards(self._job, nodes[-1])
            self._marker = self._undo.enter_context(ExitStack())
            plan = StepPlan(
                dict(os.environ),
                worker_config(),
                own_pool or {},
                worker_options | {"interface": interface, "silence_logs": silence_logs},
                _mark_folder(self._marker) if needs_folder else "",
                os.readlink("/proc/self/ns/mnt") if own_pool else "",
            )
            options = {"plan": plan, "security": security, "broker": self.broker}
            super().__init__(
                lambda: fail_if_abandoned(self.broker, self.workers.values()),
                self._undo.close,
                scheduler={"cls": SchedulerWithoutGpuMetrics, "options": scheduler},
                workers={node.label: {"cls": Step, "options": options | {"node": node}} for node in nodes},
                security=security,
                asynchronous=asynchronous,
                silence_logs=silence_logs,
            )
        except BaseException:
            self._undo.close()
            raise

    def workers_have_started(self) -> None:
        if self._has_started:
            return
        self._marker.close()
        self.problems = {name: step.problem for name, step in self.workers.items() if step.problem}
        problems = list(self.problems.values())
        self._has_started = True
        if len(problems) == len(self._nodes):
            raise ClusterError(f"No worker could start in Slurm job {self._job}. {problems[0]}")
        for problem in problems:
            warnings.warn(f"{problem} Its GPUs stay unused.", GPULeaseWarning, stacklevel=1)

    def new_worker_spec(self) -> Any:
        raise InputError("An allocation has one worker on each node, and cannot grow. Use SLURMCluster for that.")

    def __repr__(self) -> str:
        return f"<gpulease.AllocationCluster with {describe_nodes(self._job, self._nodes)}>"


class AllocationCluster(StepCluster):
    """A Dask cluster on all GPUs of the Slurm job that this process runs in, with one worker on each node.

    `interface` names the network to use, such as `"ib0"`. The other arguments are as for `LocalCluster`.
    """

    __module__ = "gpulease"

    def __init__(
        self,
        threads: int | None = None,
        *,
        interface: str | None = None,
        resources: dict[str, float] | None = None,
        dashboard_address: str | None = f"{LOOPBACK}:0",
        asynchronous: bool = False,
        silence_logs: int = logging.WARNING,
    ) -> None:
        if not (job := slurm.job_id(os.environ)):
            raise InputError("This is not a Slurm job. Use LocalCluster here, or SLURMCluster to submit jobs.")
        if slurm.step_tasks(os.environ) > 1 and slurm.task_number(os.environ):
            raise InputError("srun has started this program several times. Start it once, without srun.")
        if not (nodes := job_nodes(job)):
            raise ClusterError(f"Slurm job {job}, which SLURM_JOB_ID names, is not running.")
        super().__init__(
            nodes,
            interface=interface,
            dashboard_address=dashboard_address,
            asynchronous=asynchronous,
            silence_logs=silence_logs,
            threads=None if threads is None else parse_count(threads, "threads", least=1),
            resources=resources,
        )


def _address_towards(job: str, node: JobNode) -> str:
    """Ours, on the network that Slurm itself uses. Nothing is sent."""
    try:
        address = node_address(node.name)
    except ClusterError:
        return address_seen_from(job, node)
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ClusterError(f"There is no way to the node {address}: {error.strerror}. Name an interface.") from None


def _mark_folder(undo: ExitStack) -> str:
    """A path that only the nodes with this very folder have. Each may have a /tmp of its own."""
    try:
        return str(undo.enter_context(tempfile.NamedTemporaryFile(prefix=".gpulease-", dir=os.getcwd())).name)
    except OSError:
        return os.getcwd()
