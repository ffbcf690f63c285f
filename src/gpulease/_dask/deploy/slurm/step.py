"""A worker as a step of the present Slurm job. Slurm gives a step its grace, even if the batch script dies at once."""

import asyncio
import os
import pickle
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import Security
from distributed.deploy.spec import ProcessInterface

from gpulease._dask.broker.broker import Broker
from gpulease._dask.client.cluster_file import ClusterFile
from gpulease._dask.deploy.launcher import python_command
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm_queries import JobNode, step_on
from gpulease._model.errors import ClusterError

_POLL = 0.05
_START_PATIENCE = 300  # Seconds. Importing Dask from a busy shared disk can take minutes.
_END_PATIENCE = 60


class StepPlan(NamedTuple):
    environ: dict[str, str]  # Of the process that starts the steps
    config: dict[str, Any]
    pool: Mapping[str, Any]
    worker_options: dict[str, Any]
    must_see: str  # A path, or empty
    mounts: str  # The mount namespace that it must have, or empty


class Step(ProcessInterface):
    """What `SpecCluster` starts and closes. One for each node, because nodes may differ in their GPUs."""

    def __init__(
        self, scheduler: str, name: str, node: JobNode, plan: StepPlan, security: Security, broker: Broker
    ) -> None:
        super().__init__()
        self._node, self._broker = node, broker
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
            await self._end(patience=0)
        await super().start()

    async def _start_worker(self) -> None:
        node = self._node
        command, env = step_on(slurm.job_id(os.environ), node)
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
        give_up = time.monotonic() + _START_PATIENCE
        while not self._broker.has_worker(node.label):
            if reason := self._broker.membership.withdrawn.get(node.label):
                raise ClusterError(reason)
            if self.has_exited:
                raise ClusterError(f"srun exited with status {self._srun.returncode}, and has printed why.")
            if time.monotonic() > give_up:
                raise ClusterError(f"it has not joined in {_START_PATIENCE} s.")
            await asyncio.sleep(_POLL)

    async def close(self) -> None:
        await self._end(self._broker.endings.longest_grace() + _END_PATIENCE)
        await super().close()

    async def _end(self, patience: float) -> None:
        if not self._srun:
            return
        assert self._srun.stdin
        with suppress(BrokenPipeError):
            self._srun.stdin.close()
        # Polled, because clusters are also closed at exit, when no thread can be started.
        for seconds, insist in ((patience + 2, self._srun.terminate), (10, self._srun.kill)):
            give_up = time.monotonic() + seconds
            while not self.has_exited and time.monotonic() < give_up:
                await asyncio.sleep(_POLL)
            insist()
        self._srun.wait()
