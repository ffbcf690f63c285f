"""A Dask cluster as a pool."""

import asyncio
import os
import pickle
import warnings
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from distributed import Client, Future, KilledWorker

from gpulease._dask.client.connect import ClusterFile
from gpulease._dask.private.client import ask
from gpulease._dask.tasks.task import Task
from gpulease._host.child.shell import ShellCommand
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.pools.contact import CLUSTER_FILE
from gpulease._jobs.pools.pool import Listener, Pool
from gpulease._model import events
from gpulease._model.errors import ClusterError, InputError, TaskCrashedError
from gpulease._model.events import NO_RESULT
from gpulease._model.messages import Question
from gpulease._report.output import notify

NO_PROFILE = {"distributed.worker.profile.enabled": False}  # It would profile only Dask itself.
_CHECK_INTERVAL = 0.5
_WORKER_PATIENCE = 5
_GONE = "The cluster has gone away: its scheduler was stopped, killed or cut off. Its workers stop what they ran."


class ClusterPool(Pool):
    def __init__(self, client: Client) -> None:
        self._client = client
        self.client = client.id
        self.on_folder: Callable[[str], object] = len  # Hears of each folder that a command needs
        self._futures: dict[Any, Future[Any]] = {}  # By key, until each is finished or cancelled
        self._on_their_way: set[Any] = set()  # Dask may let a later request overtake these.
        self._all_arrived = asyncio.Event()
        self._all_arrived.set()
        self._inbox: asyncio.Queue[list[events.Event]] = asyncio.Queue()
        self._chores: list[asyncio.Task[None]] = []

    async def follow(self, listener: Listener) -> None:
        self._listener = listener
        self._client.subscribe_topic(events.TOPIC, lambda event: self._inbox.put_nowait(pickle.loads(event[1])))
        await self.ask(Question.FOLLOW, client=self.client)
        self._chores = [asyncio.create_task(self._pass_on_events()), asyncio.create_task(self._watch_for_loss())]

    def close(self) -> None:
        for chore in self._chores:
            chore.cancel()

    def submit(
        self, commands: Mapping[str, ShellCommand], options: CommandOptions, priority: float, retries: int
    ) -> None:
        for folder in {command.needed_folder for command in commands.values()} - {""}:
            self.on_folder(folder)
        task: Task[..., Any] = Task(ShellCommand.__call__, options.values, is_command=True)
        task._roles = options.demand.roles
        for_dask: dict[str, Any] = {"key": list(commands), "retries": retries, "priority": priority}
        futures = self._client.map(task, list(commands.values()), pure=False, **for_dask)
        self._futures.update(zip(commands, futures, strict=True))
        self._on_their_way.update(commands)
        self._all_arrived.clear()

    async def cancel(self, keys: Collection[str]) -> None:
        await self._all_arrived.wait()
        for key in self._futures.keys() & keys:
            self._futures.pop(key).release()

    async def ask(self, question: Question, /, **arguments: Any) -> Any:
        await self._all_arrived.wait()
        return await self._ask(question, **arguments)

    async def _ask(self, question: Question, /, **arguments: Any) -> Any:
        try:
            return await ask(self._client, question, **arguments)
        except (OSError, RuntimeError):
            raise self._loss() from None

    async def _pass_on_events(self) -> None:
        while True:
            for event in await self._inbox.get():
                self._on_their_way.discard(event.key)
                if not self._on_their_way:
                    self._all_arrived.set()
                self._listener(await self._with_error(event) if isinstance(event, events.Finished) else event)

    async def _with_error(self, result: events.Finished) -> events.Finished | ClusterError:
        """Add the error that Dask has for the command, and let Dask forget it."""
        future = self._futures.pop(result.key, None)
        if future is None:  # We have cancelled it, but a success that came first still counts.
            return result._replace(is_cancelled=result.is_cancelled or result.has_failed)
        error = await future.exception() if result.has_failed else None
        future.release()
        if result.is_cancelled or (result.has_failed and not error):
            return self._loss()
        if isinstance(error, KilledWorker):
            error = TaskCrashedError.about("The command", f"{NO_RESULT}: each worker that ran it has died. {error}")
        return result._replace(error=error)

    async def _watch_for_loss(self) -> None:
        """Notice what ends the stream in silence: a lost or new scheduler, or a graph that Dask refuses."""
        try:
            while self._client.status == "running" and await self._ask(Question.FOLLOW, client=self.client):
                await asyncio.sleep(_CHECK_INTERVAL)
                refused = (key for key in self._on_their_way if self._futures[key].status == "error")
                self._inbox.put_nowait([events.Finished(key, has_failed=True) for key in refused])
            self._listener(self._loss())
        except ClusterError as error:
            self._listener(error)
        self._all_arrived.set()

    def _loss(self) -> ClusterError:
        self.is_lost = True
        return getattr(self._client, "lost_contact", None) or ClusterError(_GONE)


@asynccontextmanager
async def pool_of(client: Client, folder: Path) -> AsyncIterator[ClusterPool]:
    """Open the pool of the run or queue in `folder`. Its commands run on until the client closes."""
    found = ClusterFile.of(client.scheduler_info()["address"], client.security)
    with suppress(InputError):  # Only `gpulease status` needs it, and others report a full disk.
        found.write(folder / CLUSTER_FILE)
    pool = ClusterPool(client)
    try:
        yield pool
    finally:
        pool.close()
        found.remove(folder / CLUSTER_FILE)


@asynccontextmanager
async def pool_on(cluster: Any, folder: Path) -> AsyncIterator[ClusterPool]:
    """Start a cluster of our own, and open the pool on it."""
    async with cluster, Client(cluster, asynchronous=True) as client, pool_of(client, folder) as pool:
        yield pool


async def warn_of_missing_folder(client: Client) -> None:
    """Name the hosts that lack this folder. Workers that join later say so themselves, as a command starts."""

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
