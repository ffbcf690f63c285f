"""The process that srun starts on each node of an allocation. It serves until its standard input ends."""

import asyncio
import os
import pickle
import re
import signal
import sys
from collections.abc import Mapping
from contextlib import closing
from typing import Any, NamedTuple

import dask.config

from gpulease._dask.client.connect import ClusterFile, ask_once
from gpulease._dask.deploy.launcher import CANNOT_START, hang_up_event
from gpulease._dask.deploy.worker import WorkerProcess, WorkerRecipe
from gpulease._host.devices.discovery import discover
from gpulease._model.errors import ClusterError, GPULeaseError
from gpulease._model.messages import Question
from gpulease._model.settings import load_settings

_OF_ONE_NODE = re.compile(r"SLURM_(STEP\w*|\w+_ON_NODE|JOB_GPUS|TOPOLOGY_\w+|TASK_PID|CPU_BIND\w*)")


class StepPlan(NamedTuple):
    environ: dict[str, str]  # Of the process that starts the steps
    config: dict[str, Any]
    pool: Mapping[str, Any]
    worker_options: dict[str, Any]
    must_see: str  # A path, or empty
    mounts: str  # The mount namespace that it must have, or empty


def main() -> None:
    name, found, plan = pickle.load(sys.stdin.buffer)
    # Tasks see the job's variables, as they would in its script.
    os.environ.update(
        (key, value)
        for key, value in plan.environ.items()
        if key.startswith(("SLURM_", "SRUN_")) and not _OF_ONE_NODE.fullmatch(key)
    )
    dask.config.update(dask.config.config, plan.config)
    if problem := found.problem():
        sys.exit(f"gpulease on {name}: {problem}. Name a network that all nodes share, with --interface.")
    try:
        asyncio.run(_serve(name, found, plan))
    except GPULeaseError as error:
        asyncio.run(ask_once(found, Question.WITHDRAW, message=str(error).removeprefix(CANNOT_START), name=name))


async def _serve(name: str, found: ClusterFile, plan: StepPlan) -> None:
    if plan.must_see and not os.path.exists(plan.must_see):
        raise ClusterError("it does not share the current folder. Start from one that all nodes share.")
    if plan.mounts and os.readlink("/proc/self/ns/mnt") != plan.mounts:
        raise ClusterError("srun starts it outside this container.")
    unwanted = hang_up_event(sys.stdin)
    settings = load_settings()
    options: dict[str, Any] = {"threads": None} | plan.worker_options
    with closing(WorkerRecipe(discover(settings, **plan.pool), settings, remote=True, **options)) as recipe:
        async with WorkerProcess(found.address, name, recipe, found.security()) as worker:
            ends = [asyncio.create_task(each) for each in (unwanted.wait(), worker.until_exited())]
            await next(asyncio.as_completed(ends))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm may signal twice.
