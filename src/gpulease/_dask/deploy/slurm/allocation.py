"""`AllocationCluster`: a scheduler in this process, and a worker on each node of the Slurm job that it runs in."""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Security
from distributed.deploy.spec import ProcessInterface

from gpulease._dask.broker.broker import Broker
from gpulease._dask.client.connect import ClusterFile
from gpulease._dask.deploy.launcher import python_command, until
from gpulease._dask.deploy.local import scheduler_options
from gpulease._dask.deploy.slurm.step_main import StepPlan
from gpulease._dask.deploy.worker import LOOPBACK, scratch_folder, worker_config
from gpulease._dask.private.clusters import ProcessCluster
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm import JobNode, address_seen_from, job_nodes, node_address, step_on
from gpulease._host.temporary import marked
from gpulease._model.errors import ClusterError, GPULeaseWarning, InputError
from gpulease._model.settings import load_settings
from gpulease._model.text import parse_count, plural

_START_TIMEOUT = 300  # Seconds. Importing Dask from a busy shared disk can take minutes.
_END_TIMEOUT = 60


def describe_nodes(job: str, nodes: Sequence[JobNode]) -> str:
    gpus = sum(len(node.gpus) for node in nodes)
    hosts = len({node.name for node in nodes})
    return f"{plural(gpus, 'GPU') if gpus else 'the GPUs'} of Slurm job {job}, on {plural(hosts, 'node')}"


class Step(ProcessInterface):
    """A worker as a step of the job. Slurm gives a step its grace, even if the batch script dies at once.

    Each node has its own step, because nodes may differ in their GPUs.
    """

    def __init__(
        self, scheduler: str, name: str, node: JobNode, plan: StepPlan, security: Security, broker: Broker
    ) -> None:
        super().__init__()
        self._node = node
        self._broker = broker
        plan = plan._replace(environ=slurm.as_in_component(plan.environ, node.part))
        self._message = pickle.dumps((name, ClusterFile.of(scheduler, security), plan))
        self._srun: subprocess.Popen[bytes] | None = None
        self.problem = ""  # Why it has no worker

    @property
    def has_exited(self) -> bool:
        return not self._srun or self._srun.poll() is not None

    async def start(self) -> None:
        try:
            await self._start_worker()
        except ClusterError as error:
            self.problem = f"The worker on {self._node.name} could not start: {error}"
            await self._end(timeout=0)
        await super().start()

    async def _start_worker(self) -> None:
        command, env = step_on(slurm.job_id(os.environ), self._node)
        try:
            self._srun = subprocess.Popen(
                [*command, *python_command("gpulease._dask.deploy.slurm.step_main")],
                env=env,
                stdin=subprocess.PIPE,  # The credentials need no shared disk, and leave no file.
                start_new_session=True,  # Ctrl-C would make srun kill the step.
            )
        except OSError as error:
            raise ClusterError(f"srun cannot be run here ({error.strerror}).") from None
        assert self._srun.stdin
        with suppress(BrokenPipeError):
            await asyncio.to_thread(self._srun.stdin.write, self._message)
            await asyncio.to_thread(self._srun.stdin.flush)
        if not await until(self._has_joined, _START_TIMEOUT):
            raise ClusterError(f"it has not joined in {_START_TIMEOUT} s.")

    def _has_joined(self) -> bool:
        """Return whether its worker has joined. Raise `ClusterError` if it never will."""
        if self._broker.has_worker(self._node.label):
            return True
        if reason := self._broker.membership.withdrawn.get(self._node.label):
            raise ClusterError(reason)
        if self._srun and self.has_exited:
            raise ClusterError(f"srun exited with status {self._srun.returncode}, and has printed why.")
        return False

    async def close(self) -> None:
        await self._end(self._broker.endings.longest_grace() + _END_TIMEOUT)
        await super().close()

    async def _end(self, timeout: float) -> None:
        if not self._srun:
            return
        assert self._srun.stdin
        with suppress(BrokenPipeError):
            self._srun.stdin.close()
        for seconds, send_signal in ((timeout + 2, self._srun.terminate), (10, self._srun.kill)):
            await until(lambda: self.has_exited, seconds)
            send_signal()
        self._srun.wait()


class StepCluster(ProcessCluster):
    """A cluster with a Slurm step on each node. A node whose worker cannot start is left out, with a warning."""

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
        """Start it. `own_pool` chooses the GPUs if this is the only node. `needs_folder`: each must see ours."""
        self._job = slurm.job_id(os.environ)
        self._nodes = nodes
        self._has_started = False
        with self._setting_up() as undo:
            folder = undo.enter_context(scratch_folder())
            security = Security.temporary()
            self.broker = Broker(load_settings(), workers_may_join=False)
            scheduler = scheduler_options(self.broker, security, folder, dashboard_address)
            if interface:
                scheduler["interface"] = interface
            else:
                scheduler["host"] = LOOPBACK if own_pool else _address_towards(self._job, nodes[-1])
            self._marker = undo.enter_context(ExitStack())
            plan = StepPlan(
                dict(os.environ),
                worker_config(),
                own_pool or {},
                worker_options | {"interface": interface, "silence_logs": silence_logs},
                self._marker.enter_context(marked(os.getcwd())) if needs_folder else "",
                os.readlink("/proc/self/ns/mnt") if own_pool else "",
            )
            options = {"plan": plan, "security": security, "broker": self.broker}
            workers = {node.label: {"cls": Step, "options": options | {"node": node}} for node in nodes}
            super().__init__(scheduler, workers=workers, asynchronous=asynchronous, silence_logs=silence_logs)

    async def until_workers_have_started(self) -> None:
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
        job = slurm.job_id(os.environ)
        if not job:
            raise InputError("This is not a Slurm job. Use LocalCluster here, or SLURMCluster to submit jobs.")
        if slurm.step_tasks(os.environ) > 1 and slurm.task_number(os.environ):
            raise InputError("srun has started this program several times. Start it once, without srun.")
        nodes = job_nodes(job)
        if not nodes:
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
    """Return our address on the network that Slurm itself uses. Nothing is sent."""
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
