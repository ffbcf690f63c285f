"""The engine: it gives a feed's jobs to a pool, and records what becomes of them. Runs and the queue share it.

Other commands give it work only by writing to the list of jobs, which it watches. So `submit` needs no running queue.
A queue may run for months, so nothing here or in a feed may be kept for a job that has ended.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from gpulease._host.file_watch import FileWatch
from gpulease._host.parent.record import Record
from gpulease._jobs.feed import Batch, Feed, Item, JobCancelledError, Result
from gpulease._jobs.pools.pool import Pool
from gpulease._jobs.store.database import FILE, StorageError
from gpulease._jobs.store.jobs import JobState, Running
from gpulease._jobs.store.restarts import Restart
from gpulease._model.errors import ClusterError
from gpulease._model.events import Blame, Event, Finished, Setback, Started, Stopped, Try
from gpulease._model.lease import StopReason
from gpulease._model.messages import Question

_PLENTY = 200  # With more jobs in the pool than this, no GPU waits for us.
_GATHERING = 0.05  # Seconds for which results then gather, because they cost less together
_HISTORY_DELAY = 1
_PARTING_PATIENCE = 5
_UNFINISHED = Setback(Blame.STOPPED, "its outputs or its other ranks were not to be had")


class Engine:
    def __init__(self, pool: Pool, feed: Feed) -> None:
        self._pool = pool
        self._feed = feed
        self._inbox: list[Event | ClusterError] = []
        self._woken = asyncio.Event()
        self._items: dict[object, Item] = {}  # Those in the pool, by key
        self._keys: dict[int, str] = {}  # The same, by job
        self._running: dict[int, Running] = {}  # By job
        self._last_tries: dict[int, Running] = {}
        self._setbacks: dict[int, Setback] = {}  # Of those last tries that were noted as restarts
        self._restarts: list[Restart] = []  # Not yet given to the feed
        self._is_following = self._is_stopping = False
        self._seen_changes = -1
        self._is_paused = False
        self._limit: int | None = None
        self._adopted: set[object] = set()  # The keys of tries that began under an earlier engine
        self._history_due: float | None = None
        self._history_serial = 0  # As far as it is recorded
        self._gpus: set[str] = set()
        self._outsiders: set[str] = set()

    async def adopt(self, tries: Sequence[tuple[Item, Sequence[Record]]], unwanted: Sequence[str]) -> None:
        """Take over tries of an earlier engine, in this order, and then cancel the keys that are `unwanted`."""
        await self._follow()
        await self._set_paused(True)
        for item, ranks in tries:
            if item.key not in self._items:
                self._submit(Batch(item.options, item.priority, item.retries, [item]))
            self._adopted.add(item.key)
            await self._pool.adopt(item.key, ranks)
        await self._pool.cancel(unwanted)
        await asyncio.sleep(0)  # The latest events are on their way.
        self._adopted.clear()
        self._record_events()

    async def execute(self) -> None:
        """Go on until the feed is over. The commands that still run then, or if this is cancelled, are left running."""
        await self._follow()
        try:
            with closing(FileWatch(self._feed.jobs.database.folder / FILE)) as watch:
                watch.call_on_change(self._woken.set)
                while await self._step():
                    await self._wait(watch)
            await self._feed.versions.wait_briefly()
            self._feed.flush()
            await self._record_history(stopping=True)
        except asyncio.CancelledError:
            with suppress(ClusterError, TimeoutError):  # The scheduler may be gone or frozen.
                self._record_events()
                async with asyncio.timeout(_PARTING_PATIENCE):
                    await self._record_history(stopping=True)
            raise

    async def stop_all(self) -> None:
        """Return once no command has processes. Their jobs stay unfinished."""
        self._is_stopping = True
        await self._pool.stop_all(list(self._keys.values()))
        while self._items:
            await self._woken.wait()
            self._woken.clear()
            self._record_events()
        if self._pool.keeps_jobs:
            await self._record_history()

    async def _follow(self) -> None:
        if not self._is_following:
            self._is_following = True
            await self._pool.follow(self._hear)
            self._limit = self._feed.limit
            await self._pool.set_limit(self._limit)

    def _hear(self, event: Event | ClusterError) -> None:
        if isinstance(event, Started) and event.key not in self._adopted:
            item = self._items[event.key]
            self._feed.versions.note_start(item.id, item.earlier_tries + event.restarts + 1, item.code)
        self._inbox.append(event)
        self._woken.set()

    async def _step(self) -> bool:
        """Act on all that has happened. Returns False once the feed is over."""
        await self._feed.versions.wait_briefly()
        self._woken.clear()
        self._record_events()
        try:
            if self._feed.is_over(self._pool.last_asked):
                return False
            await self._follow_changes()
            under_way = self._last_tries.keys() - self._setbacks.keys()
            if unwanted := [self._keys[id] for id in self._feed.take_unwanted(under_way) if id in self._keys]:
                await self._pool.cancel(unwanted)
            while batch := self._feed.take():
                self._submit(batch)
                await asyncio.sleep(0)
            if self._feed.is_over(self._pool.last_asked):
                return False
        except StorageError as error:
            self._feed.stall(error)
            await self._set_paused(True)
        if self._history_due and time.monotonic() >= self._history_due:
            await self._record_history()
        return True

    async def _wait(self, watch: FileWatch) -> None:
        if len(self._items) > _PLENTY:
            await asyncio.sleep(_GATHERING)
        pauses = (self._feed.longest_sleep(), watch.longest_sleep, self._history_due and _HISTORY_DELAY)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(filter(None, pauses), default=None)):
                await self._woken.wait()

    def _submit(self, batch: Batch) -> None:
        self._items.update((item.key, item) for item in batch.items)
        self._keys.update((item.id, item.key) for item in batch.items)
        commands = {item.key: item.command for item in batch.items}
        self._pool.submit(commands, batch.options, batch.priority, batch.retries)

    async def _set_paused(self, paused: bool) -> None:
        if paused != self._is_paused:
            self._is_paused = paused
            await self._pool.set_paused(paused)

    async def _follow_changes(self) -> None:
        """Act on what people have cancelled, retried, moved, limited or paused."""
        feed = self._feed
        seen = feed.jobs.database.others_changes()
        has_news = seen != self._seen_changes
        serial, changes = feed.jobs.changes() if has_news else (0, [])
        unwanted = []
        for change in changes:
            key = self._keys.get(change.id)
            if key and (change.state is JobState.CANCELLED or change.round != self._items[key].round):
                unwanted.append(key)
            elif key:
                await self._pool.set_priority(key, change.priority)
        if unwanted:
            await self._pool.cancel(unwanted)
        if has_news and feed.limit != self._limit:
            self._limit = feed.limit
            await self._pool.set_limit(self._limit)
        await self._set_paused(feed.is_paused)
        self._seen_changes = seen
        if has_news:
            feed.note_changes(changes, serial)

    def _record_events(self) -> None:
        events = self._inbox
        self._inbox = []
        results = []
        lost = None
        for event in events:
            match event:
                case ClusterError():
                    lost = lost or event
                case Finished(error=ClusterError() as error):  # No fault of this job's
                    lost = lost or error
                case Started():
                    self._note_start(self._items[event.key], event)
                case Stopped():
                    self._note_stop(self._items[event.key], event)
                case Finished():
                    results.append(self._result_of(self._items.pop(event.key), event))
        restarts = self._restarts
        self._restarts = []
        self._feed.record(list(self._running.values()), results, restarts)
        if lost:
            raise lost

    def _note_start(self, item: Item, event: Started) -> None:
        running = Running(item.id, item.round, event.time, event.places, item.earlier_tries + event.restarts + 1)
        if self._last_tries.get(item.id, running).tries < running.tries:
            self._note_restart(item, _UNFINISHED)
            del self._setbacks[item.id]
        self._running[item.id] = self._last_tries[item.id] = running

    def _note_stop(self, item: Item, event: Stopped) -> None:
        self._history_due = self._history_due or time.monotonic() + _HISTORY_DELAY
        if not (ran := self._running.pop(item.id, None)):
            return
        if not event.has_begun:
            del self._last_tries[item.id]
            self._feed.take_back(ran)
            return
        self._last_tries[item.id] = ran._replace(ended=event.time)
        if event.setback and event.setback.blame is not Blame.FAILED:
            self._note_restart(item, event.setback)
        elif event.setback and item.retries:
            self._items[item.key] = item._replace(retries=item.retries - 1)
            self._note_restart(item, event.setback)

    def _note_restart(self, item: Item, setback: Setback) -> None:
        """Note why the job's last try was in vain, unless that is known."""
        if (last := self._last_tries.get(item.id)) and item.id not in self._setbacks:
            self._setbacks[item.id] = setback
            self._restarts.append(Restart(item.id, item.round, last.tries, last.ended or time.time(), setback))

    def _result_of(self, item: Item, event: Finished) -> Result:
        del self._keys[item.id]
        if event.is_cancelled and self._is_stopping:
            self._note_restart(item, Setback(Blame.STOPPED, StopReason.QUEUE_STOPPED))
        setback = self._setbacks.pop(item.id, None)
        # A failure after a stop of ours has another cause, such as a request that no GPU is left for.
        runs_again = event.has_failed and bool(setback and setback.blame is not Blame.STOPPED)
        failure = JobCancelledError() if event.is_cancelled else event.error
        return Result(item, failure, self._last_tries.pop(item.id, None), runs_again)

    async def _record_history(self, *, stopping: bool = False) -> None:
        self._history_due = None
        since = {"after": self._history_serial, "client": self._pool.client}
        history = await self._pool.ask(Question.HISTORY, running=stopping and not self._pool.keeps_jobs, **since)
        self._history_serial = history["serial"]
        tries = [Try(*each) for each in history["tries"]]
        tries = [each._replace(result="stopped") if each.result == "running" else each for each in tries]
        gpus = [gpu for gpu in history["gpus"] if gpu["uuid"] not in self._gpus]
        self._gpus.update(gpu["uuid"] for gpu in gpus)
        records = [{"event": "gpu", "gpu": gpu} for gpu in gpus]
        new = (each for each in history["outsiders"] if each not in self._outsiders)
        records += ({"event": "outsider", "who": each, "end": time.time()} for each in new)
        self._outsiders = set(history["outsiders"])
        records += ({"event": "tried", **each.to_record(), "detail": ""} for each in tries)
        await self._feed.record_history(records, tries)
