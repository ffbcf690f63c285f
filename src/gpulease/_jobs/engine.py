"""The engine: it gives a feed's jobs to a pool, and records what becomes of them. Runs and the queue share it."""

import asyncio
import time
from contextlib import closing, suppress

from gpulease._host.file_watch import FileWatch
from gpulease._jobs.feed import Feed, Item, JobCancelledError, Result
from gpulease._jobs.pools.pool import Pool
from gpulease._jobs.store.database import FILE
from gpulease._jobs.store.jobs import JobState, Running
from gpulease._model.errors import ClusterError
from gpulease._model.events import Event, Finished, Started, Stopped, Try
from gpulease._model.messages import Question

_PLENTY = 200  # With more jobs in the pool than this, no GPU waits for us.
_GATHERING = 0.05  # Seconds for which results then gather, because they cost less together
_HISTORY_DELAY = 1
_PARTING_PATIENCE = 5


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
        self._seen_changes = -1
        self._is_paused = False
        self._history_due: float | None = None
        self._history_serial = 0  # As far as it is recorded
        self._gpus: set[str] = set()

    async def execute(self) -> None:
        """Go on until the feed is over. The commands that still run then, or if this is cancelled, are left running."""
        await self._pool.follow(self._hear)
        try:
            with closing(FileWatch(self._feed.jobs.database.folder / FILE)) as watch:
                watch.call_on_change(self._woken.set)
                while await self._step(watch):
                    pass
            await self._record_history(stopping=True)
        except asyncio.CancelledError:
            with suppress(ClusterError, TimeoutError):  # The scheduler may be gone or frozen.
                self._record_events()
                await asyncio.wait_for(self._record_history(stopping=True), _PARTING_PATIENCE)
            raise

    async def stop_all(self) -> None:
        """Return once no command has processes. Their jobs stay unfinished."""
        await self._pool.set_paused(True)
        await self._pool.cancel(list(self._keys.values()))
        while self._items:
            await self._woken.wait()
            self._woken.clear()
            self._record_events()

    def _hear(self, event: Event | ClusterError) -> None:
        self._inbox.append(event)
        self._woken.set()

    async def _step(self, watch: FileWatch) -> bool:
        """Act on all that has happened, then wait for more. Returns False once the feed is over."""
        self._woken.clear()
        self._record_events()
        if self._feed.is_over(self._pool.last_asked):
            return False
        await self._follow_changes()
        while batch := self._feed.take():
            self._items.update((item.key, item) for item in batch.items)
            self._keys.update((item.id, item.key) for item in batch.items)
            self._pool.submit({item.key: item.command for item in batch.items}, batch.options, batch.priority)
            await asyncio.sleep(0)
        if self._feed.is_over(self._pool.last_asked):
            return False
        if self._history_due and time.monotonic() >= self._history_due:
            await self._record_history()
        if len(self._items) > _PLENTY:
            await asyncio.sleep(_GATHERING)
        pauses = (self._feed.longest_sleep(), watch.longest_sleep, self._history_due and _HISTORY_DELAY)
        with suppress(TimeoutError):
            async with asyncio.timeout(min(filter(None, pauses), default=None)):
                await self._woken.wait()
        return True

    async def _follow_changes(self) -> None:
        """Act on what people have cancelled, retried, moved or paused."""
        feed = self._feed
        seen = feed.jobs.database.others_changes()
        has_news = seen != self._seen_changes
        self._seen_changes = seen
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
        if feed.is_paused != self._is_paused:
            self._is_paused = not self._is_paused
            await self._pool.set_paused(self._is_paused)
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
                case Started(key, started, places, restarts):
                    item = self._items[key]
                    running = Running(item.id, item.round, started, places, item.earlier_tries + restarts + 1)
                    self._running[item.id] = self._last_tries[item.id] = running
                case Stopped(key):
                    self._running.pop(self._items[key].id, None)
                    self._history_due = self._history_due or time.monotonic() + _HISTORY_DELAY
                case Finished(key):
                    item = self._items.pop(key)
                    del self._keys[item.id]
                    failure = JobCancelledError() if event.is_cancelled else event.error
                    results.append(Result(item, failure, self._last_tries.pop(item.id, None)))
        self._feed.record(list(self._running.values()), results)
        if lost:
            raise lost

    async def _record_history(self, *, stopping: bool = False) -> None:
        self._history_due = None
        since = {"after": self._history_serial, "client": self._pool.client}
        history = await self._pool.ask(Question.HISTORY, running=stopping, **since)
        self._history_serial = history["serial"]
        tries = [Try(*each) for each in history["tries"]]
        tries = [each._replace(result="stopped") if each.result == "running" else each for each in tries]
        gpus = [gpu for gpu in history["gpus"] if gpu["uuid"] not in self._gpus]
        self._gpus.update(gpu["uuid"] for gpu in gpus)
        await self._feed.record_history(gpus, tries)
