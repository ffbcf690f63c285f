"""The process that srun starts on each node of an allocation. It serves until its standard input ends."""

import asyncio
import os
import pickle
import re
import signal
import sys
from contextlib import closing

import dask.config

from gpulease._dask.client.cluster_file import ClusterFile
from gpulease._dask.client.connect import ask_once
from gpulease._dask.deploy.launcher import CANNOT_START
from gpulease._dask.deploy.slurm.step import StepPlan
from gpulease._dask.deploy.worker import WorkerProcess, WorkerRecipe
from gpulease._host.devices.discovery import discover
from gpulease._model.errors import ClusterError, GPULeaseError
from gpulease._model.messages import Question
from gpulease._model.settings import load_settings

_OF_ONE_NODE = re.compile(r"SLURM_(STEP\w*|\w+_ON_NODE|JOB_GPUS|TOPOLOGY_\w+|TASK_PID|CPU_BIND\w*)")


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
    loop, unwanted = asyncio.get_running_loop(), asyncio.Event()

    def hung_up() -> None:
        loop.remove_reader(sys.stdin)
        unwanted.set()

    loop.add_reader(sys.stdin, hung_up)
    loop.add_signal_handler(signal.SIGTERM, unwanted.set)
    settings, options = load_settings(), {"threads": None} | plan.worker_options
    with closing(WorkerRecipe(discover(settings, **plan.pool), settings, remote=True, **options)) as recipe:
        async with WorkerProcess(found.address, name, recipe, found.security()) as worker:
            ends = [asyncio.create_task(each) for each in (unwanted.wait(), worker.until_exited())]
            await next(asyncio.as_completed(ends))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm may signal twice.
