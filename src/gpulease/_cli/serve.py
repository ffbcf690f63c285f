"""`gpulease scheduler` and `gpulease worker`."""

import asyncio
import logging
import os
import re
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import Any

from distributed import Security

from gpulease._broker.broker import Broker
from gpulease._cli.output import notify, show_logs
from gpulease._cli.signals import until_interrupted
from gpulease._client.cluster_file import ClusterFile, check_replaceable
from gpulease._client.connect import ask_once, shake_hands
from gpulease._dask.clusters import SchedulerWithoutGpuMetrics
from gpulease._dask.logs import shorten_lost_connections
from gpulease._deploy.local import scheduler_options
from gpulease._deploy.worker import WorkerProcess, WorkerRecipe, make_folder
from gpulease._devices.discovery import check_pool_options, discover
from gpulease._devices.inventory import Inventory
from gpulease._doctor.frameworks import check_required, parse_required
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.messages import Question
from gpulease._model.settings import Settings, load_settings
from gpulease._model.units import plural

_POLL = 0.2


def _find_gpus(settings: Settings, pool: Mapping[str, Any], required: Sequence[str]) -> Inventory:
    inventory = discover(settings, **pool)
    notify(f"This worker offers {plural(len(inventory.gpus), 'GPU')}. {inventory.note}".strip())
    for gpu in inventory.gpus:
        notify(f"  {gpu.describe()}, {gpu.uuid}")
    for entry in inventory.left_out:
        notify(f"  Not GPU {entry.index} ({entry.model}): {entry.reason}")
    check_required(required, inventory, os.environ)
    return inventory


def serve_scheduler(
    path: Path, listen: Mapping[str, Any], port: int, dashboard: str, worker: Mapping[str, Any] | None
) -> None:
    async def serve() -> None:
        async with AsyncExitStack() as stack:
            folder, security = make_folder(), Security.temporary()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            if worker and inventory:
                recipe = WorkerRecipe(inventory, settings, worker["threads"], remote=False, **listen)
                stack.callback(recipe.close)
            options = scheduler_options(Broker(settings, workers_may_join=True), security, folder, dashboard)
            options.update(listen, port=port)
            try:
                scheduler = await stack.enter_async_context(SchedulerWithoutGpuMetrics(**options))
            except (RuntimeError, OSError, ValueError) as error:
                raise ClusterError(f"The scheduler cannot listen there: {error.__cause__ or error}") from None
            if worker:
                await stack.enter_async_context(WorkerProcess(scheduler.address, None, recipe, security))
            found = ClusterFile.of(scheduler.address, security)
            found.write(path)
            stack.callback(found.remove, path)
            notify(f"The scheduler is at {scheduler.address}. Its dashboard is on port {scheduler.http_server.port}.")
            notify(f"On each machine with a copy of the file, run: gpulease worker --cluster-file {path}")
            stack.callback(logging.disable, logging.ERROR)  # Peers that reconnect while it closes cause tracebacks.
            await scheduler.finished()

    settings = load_settings()
    check_replaceable(path)
    inventory = _find_gpus(settings, worker["pool"], parse_required(worker["require"])) if worker else None
    show_logs(logging.INFO)
    shorten_lost_connections()
    asyncio.run(until_interrupted(serve()))


def parse_resources(text: str) -> dict[str, float]:
    pairs = [part.partition("=") for part in text.replace(",", " ").split()]
    if not all(name and re.fullmatch(r"\d{1,18}(\.\d*)?([eE]\d{1,2})?", amount) for name, _, amount in pairs):
        raise InputError(f"--resources {text!r} cannot be read. Write it like 'licence=2,disk=1e9'.")
    return {name: float(amount) for name, _, amount in pairs}


def serve_worker(
    path: Path, pool: Mapping[str, Any], require: Sequence[str], wait: float | None, name: str | None, **options: Any
) -> None:
    async def serve() -> None:
        found = await _find_scheduler(path, wait)
        await shake_hands(found, "worker", name)
        with closing(WorkerRecipe(inventory, settings, remote=True, **options)) as recipe:
            async with WorkerProcess(found.address, name, recipe, found.security()) as worker:
                notify(f"Joined the scheduler at {found.address}.")
                while not worker.has_exited:
                    await asyncio.sleep(_POLL)
        if worker.lost_contact:
            raise ClusterError(f"The worker lost contact with its scheduler at {found.address}, and killed its tasks.")
        notify("The worker has closed.")

    settings, required = load_settings(), parse_required(require)
    check_pool_options(**pool)
    show_logs(logging.WARNING)
    try:
        inventory = _find_gpus(settings, pool, required)
    except GPULeaseError as error:
        with suppress(GPULeaseError, OSError):
            asyncio.run(_withdraw(path, error))
        raise
    asyncio.run(until_interrupted(serve()))


async def _find_scheduler(path: Path, patience: float | None) -> ClusterFile:
    """The file is read anew each time: it may be an earlier scheduler's."""
    started, told, pause = time.monotonic(), "", _POLL
    while True:
        problem = f"{path} does not exist yet"
        if path.exists() and path.stat().st_size:
            found = ClusterFile.read(path)
            if not (problem := await asyncio.to_thread(found.problem)):
                return found
        if patience is not None and time.monotonic() - started >= patience:
            raise ClusterError(f"Gave up after {patience:g} s: {problem}.")
        if problem != told:
            notify(f"Waiting for the scheduler: {(told := problem)}.")
        await asyncio.sleep(pause := min(pause * 1.1, 3))


async def _withdraw(path: Path, error: GPULeaseError) -> None:
    """Let the clients hear why this worker does not come."""
    found = await _find_scheduler(path, 0)
    message = (
        str(error) if isinstance(error, ClusterError) else f"A worker on {socket.gethostname()} does not join: {error}"
    )
    await ask_once(found, Question.WITHDRAW, message=message)
