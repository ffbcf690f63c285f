"""`gpulease scheduler` and `gpulease worker`."""

import asyncio
import logging
import os
import re
import shutil
import socket
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import Any

from distributed import Security
from distributed.comm import get_address_host_port

from gpulease._dask.broker.broker import Broker
from gpulease._dask.client.connect import ClusterFile, ask_once, left_behind, shake_hands
from gpulease._dask.deploy.launcher import CANNOT_START, Exit
from gpulease._dask.deploy.local import scheduler_options
from gpulease._dask.deploy.worker import WorkerProcess, WorkerRecipe, make_folder
from gpulease._dask.doctor.checks import check_required, parse_required
from gpulease._dask.private.clusters import SchedulerWithoutGpuMetrics, cause_of
from gpulease._dask.private.logs import shorten_lost_connections
from gpulease._host.devices.discovery import check_pool_options, discover
from gpulease._host.devices.inventory import Inventory
from gpulease._host.out_of_service import GpuStore
from gpulease._host.signals import until_interrupted
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.messages import Question
from gpulease._model.settings import Settings, load_settings
from gpulease._model.text import parse_duration, plural
from gpulease._report.output import notify

_POLL = 0.2
_SLOWEST_POLL = 2
_TIME_TO_RESTART = 10  # Seconds, after a scheduler has ended tidily
_TIMEOUTS_TO_RETURN = 5  # Times the contact timeout, after it was lost
_WHAT_HAPPENED = {
    Exit.SCHEDULER_CLOSED: "has ended",
    Exit.FORGOTTEN: "no longer knows this worker",
    Exit.CONNECTION_BROKEN: "is lost: it was killed, or the connection broke",
    Exit.LOST_CONTACT: "has not answered for gpulease.contact-timeout, so the worker has lost contact",
}


class _NotifyHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(self.format(record))


def _show_logs(level: int) -> None:
    """Print our logs from `level` up, and Dask's errors."""
    logging.getLogger("distributed").setLevel(logging.ERROR)
    logging.getLogger("gpulease").setLevel(level)
    logging.getLogger("gpulease").addHandler(_NotifyHandler())


def _find_gpus(settings: Settings, pool: Mapping[str, Any], required: Sequence[str]) -> Inventory:
    inventory = discover(settings, **pool)
    notify(f"This worker offers {plural(len(inventory.gpus), 'GPU')}. {inventory.note}".strip())
    for gpu in inventory.gpus:
        notify(f"  {gpu.describe()}, {gpu.uuid}")
    for entry in inventory.left_out:
        notify(f"  Not GPU {entry.index} ({entry.model}): {entry.reason}")
    check_required(required, inventory, os.environ)
    return inventory


def serve_scheduler(args: Namespace) -> None:
    async def serve() -> None:
        async with AsyncExitStack() as stack:
            folder = make_folder()
            security = earlier.security() if earlier else Security.temporary()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            if inventory:
                recipe = WorkerRecipe(inventory, settings, args.threads, remote=False, **listen)
                stack.callback(recipe.close)
            broker = Broker(settings, workers_may_join=True, store=store)
            options = scheduler_options(broker, security, folder, args.dashboard_address)
            options.update(listen, port=args.port or _earlier_port(earlier))
            try:
                scheduler = await stack.enter_async_context(SchedulerWithoutGpuMetrics(**options))
            except (RuntimeError, OSError, ValueError) as error:
                raise ClusterError(f"The scheduler could not start: {cause_of(error)}") from None
            if inventory:
                await stack.enter_async_context(WorkerProcess(scheduler.address, None, recipe, security))
            found = ClusterFile.of(scheduler.address, security)
            found.write(path)
            stack.callback(found.remove, path)
            notify(f"The scheduler is at {scheduler.address}. Its dashboard is on port {scheduler.http_server.port}.")
            notify(f"On each machine with a copy of the file, run: gpulease worker --cluster-file {path}")
            stack.callback(logging.disable, logging.ERROR)  # Peers that reconnect while it closes cause tracebacks.
            await scheduler.finished()

    path = args.cluster_file
    listen = {"host": args.host, "interface": args.interface}
    pool = {"gpus": args.gpus, "devices": args.devices, "simulate": args.simulate}
    if not args.with_worker and any(value is not None for value in (*pool.values(), args.threads, args.require)):
        raise InputError("Some of these flags describe a worker. Add --with-worker, or remove them.")
    if not 0 <= args.port < 2**16:
        raise InputError(f"--port {args.port} is not a port. Give one from 1 to 65535.")
    settings = load_settings()
    earlier = left_behind(path)
    store = GpuStore(path)
    if store.gpus:
        notify(f"{plural(len(store.gpus), 'GPU')} drained or quarantined earlier will stay so, as {store.path} says.")
    pool["simulated_pool"] = str(path.absolute())  # Simulated GPUs too must keep their UUIDs, to stay drained.
    inventory = _find_gpus(settings, pool, parse_required(args.require)) if args.with_worker else None
    _show_logs(logging.INFO)
    shorten_lost_connections()
    asyncio.run(until_interrupted(serve()))


def _earlier_port(earlier: ClusterFile | None) -> int:
    """Return the earlier scheduler's port if it is free, else 0. With it, the workers' cluster files stay valid."""
    if earlier:
        with suppress(OSError), socket.socket() as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            port = get_address_host_port(earlier.address)[1]
            trial.bind(("", port))
            return port
    return 0


def _parse_resources(text: str) -> dict[str, float]:
    pairs = [part.partition("=") for part in text.replace(",", " ").split()]
    if not all(name and re.fullmatch(r"\d{1,18}(\.\d*)?([eE]\d{1,2})?", amount) for name, _, amount in pairs):
        raise InputError(f"--resources {text!r} cannot be read. Write it like 'licence=2,disk=1e9'.")
    return {name: float(amount) for name, _, amount in pairs}


def serve_worker(args: Namespace) -> None:
    async def serve() -> None:
        found = await _find_scheduler(path, wait)
        greeting = await shake_hands(found, "worker")
        if args.name in greeting.names:
            raise ClusterError(f"The cluster already has a worker named {args.name!r}. Choose another --name.")
        with closing(WorkerRecipe(inventory, settings, remote=True, **options)) as recipe:
            while ending := await work_for(found, recipe):
                is_tidy = ending in (Exit.SCHEDULER_CLOSED, Exit.FORGOTTEN)
                news = f"The scheduler at {found.address} {_WHAT_HAPPENED[ending]}. This worker has stopped its tasks."
                patience = _TIMEOUTS_TO_RETURN * settings.contact_timeout if wait is None else wait
                patience = min(patience, _TIME_TO_RESTART) if is_tidy else patience
                try:
                    if not greeting.may_return:
                        raise ClusterError(news)
                    notify(f"{news} It waits {'' if args.stay else f'{patience:g} s '}for a scheduler on {path}.")
                    found = await _find_scheduler(path, None if args.stay else patience, args.name)
                except ClusterError:
                    if is_tidy:
                        break
                    raise
                before = greeting
                greeting = await shake_hands(found, "worker")
                if ending is Exit.FORGOTTEN and greeting.id == before.id:
                    break
        notify("The worker has closed.")

    async def work_for(found: ClusterFile, recipe: WorkerRecipe) -> Exit | None:
        try:
            async with WorkerProcess(found.address, args.name, recipe, found.security()) as worker:
                notify(f"Joined the scheduler at {found.address}.")
                return await worker.until_exited()  # type: ignore[no-any-return]
        except ClusterError as error:
            await _withdraw(path, _with_host(str(error).removeprefix(CANNOT_START)))
            raise

    path = args.cluster_file
    pool = {"gpus": args.gpus, "devices": args.devices, "simulate": args.simulate}
    wait = None if args.wait is None else parse_duration(args.wait, "--wait", allow_zero=True) / 1000
    options = {name: getattr(args, name) for name in ("threads", "host", "interface", "local_directory")}
    options["resources"] = _parse_resources(args.resources)
    settings = load_settings()
    required = parse_required(args.require or ())
    check_pool_options(**pool)
    _show_logs(logging.WARNING)
    try:
        inventory = _find_gpus(settings, pool, required)
    except GPULeaseError as error:
        asyncio.run(_withdraw(path, str(error) if isinstance(error, ClusterError) else _with_host(str(error))))
        raise
    asyncio.run(until_interrupted(serve()))


async def _find_scheduler(path: Path, patience: float | None, name: str | None = None) -> ClusterFile:
    """Wait for a scheduler that has no worker of that `name`. The file may be stale, so it is read each time."""
    started = time.monotonic()
    last_problem = ""
    pause = _POLL
    while True:
        problem = f"{path} does not exist yet"
        with suppress(OSError):  # A scheduler that is ending removes its file, and hangs up.
            if path.exists() and path.stat().st_size:
                found = ClusterFile.read(path)
                problem = await asyncio.to_thread(found.problem)
                if name and not problem:
                    problem = await _name_problem(found, name)
                if not problem:
                    return found
        if patience is not None and time.monotonic() - started >= patience:
            raise ClusterError(f"Gave up after {patience:g} s: {problem}.")
        if problem != last_problem:
            notify(f"Waiting for the scheduler: {problem}.")
        last_problem = problem
        pause = min(pause * 1.1, _SLOWEST_POLL)
        await asyncio.sleep(pause)


async def _name_problem(found: ClusterFile, name: str) -> str:
    answer = await ask_once(found, Question.HANDSHAKE, role="", identity={})
    return f"it has not yet given up on the worker {name!r}" if name in answer["names"] else ""


def _with_host(problem: str) -> str:
    return f"A worker on {socket.gethostname()} does not join: {problem}"


async def _withdraw(path: Path, message: str) -> None:
    """Tell the scheduler's clients why this worker does not join."""
    with suppress(GPULeaseError, OSError):
        found = await _find_scheduler(path, 0)
        await ask_once(found, Question.WITHDRAW, message=message)
