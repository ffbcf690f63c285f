"""Feeding commands to a cluster and seeing how each ends, for a run and for the lasting queue alike."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from distributed import Client, Future, as_completed

from gpulease._dask.client.cluster_file import ClusterFile
from gpulease._dask.private.client import ask
from gpulease._host.child.shell import ShellCommand
from gpulease._jobs.plan.feed import PIECE
from gpulease._jobs.plan.journal import Record
from gpulease._jobs.plan.options import CommandOptions
from gpulease._jobs.run.folder import CLUSTER_FILE
from gpulease._jobs.store.jobs import Change, Jobs, Running, State
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.messages import Question
from gpulease._model.tries import Try

_TIME_TO_START = 0.03  # For one piece, before the next keeps the event loop busy
_POLL = 0.05  # For what people have changed
_PLENTY = 200  # Of jobs that Dask has
_HISTORY_INTERVAL = 1
_PARTING_PATIENCE = 5
_ARRIVAL_PATIENCE = 5
_GONE = "The cluster has gone away: its scheduler was stopped, killed or cut off. Its workers stop what they ran."


class Item(NamedTuple):
    """One job, as Dask gets it."""

    id: int
    key: str
    command: ShellCommand
    round: int = 0
    earlier_tries: int = 0


class Piece(NamedTuple):
    options: CommandOptions
    priority: float
    items: list[Item]


class Result(NamedTuple):
    item: Item
    error: BaseException | None
    ran: Running | None = None


class JobCancelledError(GPULeaseError):
    reason = "was cancelled"


def reason_of(error: BaseException) -> str:
    return (error.reason if isinstance(error, GPULeaseError) else "") or str(error) or repr(error)


def with_lead(priority: int, lead: int) -> float:
    """A pass that has begun is finished first, so that its results come early and its files go."""
    return priority + lead / (lead + 1) if lead else priority


class Source(Protocol):
    """Where the jobs come from, and their results go."""

    jobs: Jobs

    @property
    def is_over(self) -> bool: ...

    @property
    def is_paused(self) -> bool: ...

    def hear(self, changes: Sequence[Change], serial: int) -> None:
        """Another process has written to `jobs`. The changes are those for jobs that Dask does not have."""

    def take(self) -> Piece | None: ...

    def record(self, running: Sequence[Running], results: Sequence[Result]) -> None:
        """Called again and again."""

    async def record_history(self, gpus: Sequence[Record], tries: Sequence[Try]) -> None: ...


class Engine:
    def __init__(self, folder: Path) -> None:
        self.id = uuid.uuid4().hex  # For keys, because others may share the cluster
        self.lost_cluster = False  # Then nobody knows which of its commands had started.
        self._cluster_file = folder / CLUSTER_FILE
        self._items: dict[Future[Any], Item] = {}
        self._futures: dict[int, Future[Any]] = {}  # By job
        self._done: list[Future[Any]] = []
        self._by_key: dict[str, Item] = {}
        self._dropped: dict[str, Item] = {}  # Those that may still have processes
        self._running: dict[int, Running] = {}
        self._seen_changes, self._is_paused = -1, False
        self._serial, self._next_history = 0, 0.0  # Of the scheduler's history, as far as it is recorded
        self._gpus: set[str] = set()

    async def execute(self, client: Client, source: Source) -> None:
        """Cancelling this leaves the commands running: close the client to end them."""
        self._client, self._source, self._news = client, source, asyncio.Event()
        self._completed = as_completed(loop=client.loop)
        self._has_futures = asyncio.Event()
        found = ClusterFile.of(client.scheduler_info()["address"], client.security)
        with suppress(InputError):  # Only `gpulease status` needs it, and others report a full disk.
            found.write(self._cluster_file)
        watchers = [asyncio.create_task(each) for each in (self._watch_leases(), self._watch_futures())]
        try:
            while not source.is_over:
                await self._step()
            await self._record_history()
        except asyncio.CancelledError:
            await self._record_finished()
            with suppress(OSError):  # A timeout too: the scheduler may be frozen.
                await asyncio.wait_for(self._record_history(stopping=True), _PARTING_PATIENCE)
            raise
        except (OSError, RuntimeError, ClusterError) as error:
            self.lost_cluster = client.status != "running" or (isinstance(error, OSError) and error.errno is None)
            if self.lost_cluster:
                raise getattr(client, "lost_contact", None) or ClusterError(_GONE) from None
            raise
        finally:
            for watcher in watchers:
                watcher.cancel()
            found.remove(self._cluster_file)

    async def stop_all(self) -> None:
        """Returns once no command has processes. They stay unfinished."""
        await ask(self._client, Question.PAUSE, client=self._client.id, paused=True)
        await self._record_finished()
        for future in list(self._items):
            self._drop(future)
        known: list[int] = []
        while leases := await self._leases(known, at_once=not known):
            known = [lease[0] for lease in leases]
        await self._record_history()

    async def _step(self) -> None:
        await self._follow_changes()
        while piece := self._source.take():
            self._submit(piece)
            await asyncio.sleep(_TIME_TO_START if len(piece.items) == PIECE else 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL):
                await self._news.wait()
        self._news.clear()
        done, self._done = self._done, []
        done = [future for future in done if future in self._items]
        await self._record(done, await self._starts_of([self._items[future] for future in done]))
        if done and len(self._items) > _PLENTY:  # No GPU waits for us, and results cost less when taken together.
            await asyncio.sleep(_POLL)
        if not self._items and self._client.status != "running":
            raise ClusterError(_GONE)
        if self._next_history and time.monotonic() >= self._next_history:
            await self._record_history()

    async def _follow_changes(self) -> None:
        source, client = self._source, self._client
        serial, others, cancelled = 0, [], []
        if has_news := (seen := source.jobs.database.others_changes()) != self._seen_changes:
            self._seen_changes, (serial, changes) = seen, source.jobs.changes()
            for change in changes:
                if not (future := self._futures.get(change.id)):
                    others.append(change)
                elif change.state is State.CANCELLED or change.round != self._items[future].round:
                    cancelled.append(Result(self._drop(future), JobCancelledError()))
                else:
                    await self._set_priority(future, change.priority)
        if source.is_paused != self._is_paused:
            self._is_paused = await ask(client, Question.PAUSE, client=client.id, paused=source.is_paused)
        if has_news:
            source.record(list(self._running.values()), cancelled)
            source.hear(others, serial)

    async def _set_priority(self, future: Future[Any], priority: int) -> None:
        give_up = time.monotonic() + _ARRIVAL_PATIENCE
        while not await ask(self._client, Question.PRIORITY, key=future.key, priority=priority):
            if future.done() or time.monotonic() > give_up:
                return
            await asyncio.sleep(_POLL)

    def _submit(self, piece: Piece) -> None:
        priority: Any = piece.priority
        futures: list[Future[Any]] = self._client.map(
            piece.options.task,
            [item.command for item in piece.items],
            key=[item.key for item in piece.items],
            retries=piece.options.retries,
            priority=priority,
            pure=False,
        )
        for future, item in zip(futures, piece.items, strict=True):
            self._items[future], self._futures[item.id], self._by_key[item.key] = item, future, item
        self._completed.update(futures)
        self._has_futures.set()

    def _drop(self, future: Future[Any]) -> Item:
        item = self._items.pop(future)
        del self._futures[item.id]
        future.release()
        self._next_history = self._next_history or time.monotonic() + _HISTORY_INTERVAL
        self._dropped[item.key] = self._by_key.pop(item.key)
        return item

    async def _watch_futures(self) -> None:
        while await self._has_futures.wait():
            self._has_futures.clear()
            async for future in self._completed:
                self._done += [future, *self._completed.next_batch(block=False)]
                self._news.set()

    async def _watch_leases(self) -> None:
        known: list[int] = []
        with suppress(OSError, RuntimeError, ClusterError):  # The futures tell of a lost cluster.
            while True:
                dropped_before = set(self._dropped)
                leases = await self._leases(known)
                known, running = [lease[0] for lease in leases], self._running_in(leases)
                for key in dropped_before.difference(lease[1] for lease in leases):
                    del self._dropped[key]
                # A result comes a moment after its lease's end, and the job must not seem to wait meanwhile.
                self._running = {id: each for id, each in self._running.items() if id in self._futures} | running
                self._news.set()
                await asyncio.sleep(_POLL)
                self._running = running

    def _running_in(self, leases: list[Any]) -> dict[int, Running]:
        running: dict[int, Running] = {}
        for _, key, started, places, restarts in leases:
            if item := self._by_key.get(key) or self._dropped.get(key):
                running[item.id] = Running(item.id, item.round, started, places, item.earlier_tries + restarts + 1)
        return running

    async def _leases(self, known: list[int], *, at_once: bool = False) -> list[Any]:
        answer = await ask(self._client, Question.RUNNING, client=self._client.id, known=[-1] if at_once else known)
        return list(answer["leases"])

    async def _starts_of(self, items: Sequence[Item]) -> dict[int, Running]:
        """A short job comes and goes between two looks at the leases."""
        starts = dict(self._running)
        if unseen := [item for item in items if item.id not in starts]:
            with suppress(OSError, RuntimeError, ClusterError):  # Their results must still be recorded.
                async with asyncio.timeout(_PARTING_PATIENCE):
                    answers = await ask(self._client, Question.RAN, keys=[item.key for item in unseen])
                for item, ran in zip(unseen, answers, strict=True):
                    if ran:
                        starts[item.id] = Running(item.id, item.round, ran[0], ran[1], item.earlier_tries + 1)
        return starts

    async def _record_finished(self) -> None:
        """On the way out, so the scheduler is asked nothing."""
        await self._record([future for future in self._items if future.status == "finished"], self._running)

    async def _record(self, futures: list[Future[Any]], starts: Mapping[int, Running]) -> None:
        results, lost = {}, None
        for future in futures:
            error = await future.exception() if future.status == "error" else None
            if isinstance(error, ClusterError):
                lost = error  # No fault of this job's
            elif error or future.status in ("finished", "lost"):  # Its result may have left with its worker.
                item = self._items[future]
                results[future] = Result(item, error, starts.get(item.id))
            else:
                lost = ClusterError(_GONE)
        for future in results:
            self._drop(future)
        self._source.record(list(self._running.values()), list(results.values()))
        if lost:
            raise lost

    async def _record_history(self, *, stopping: bool = False) -> None:
        client, self._next_history = self._client, 0
        history = await ask(client, Question.HISTORY, after=self._serial, client=client.id, running=stopping)
        self._serial, tries = history["serial"], [Try(*each) for each in history["tries"]]
        tries = [each._replace(result="stopped") if each.result == "running" else each for each in tries]
        gpus = [gpu for gpu in history["gpus"] if gpu["uuid"] not in self._gpus]
        self._gpus.update(gpu["uuid"] for gpu in gpus)
        await self._source.record_history(gpus, tries)


def history_records(gpus: Sequence[Record], tries: Sequence[Try]) -> list[Record]:
    records: list[Record] = [{"event": "gpu", "gpu": gpu} for gpu in gpus]
    return records + [{"event": "tried", **each.to_record(), "detail": ""} for each in tries]
