"""A stored list of jobs as the engine takes it: which may start, in what order, and what their ends mean.

The lasting queue and a run differ only in where a job's command comes from, and in what else they record.
"""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from gpulease._host.child.shell import ShellCommand
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import CHECK, Change, Ending, Jobs, JobState, Running
from gpulease._jobs.store.journal import Record
from gpulease._model.errors import GPULeaseError, TaskCrashedError
from gpulease._model.events import NO_RESULT, Try

WINDOW = 1000  # Of each kind of request in the pool, so that many jobs of one kind hide none that fits an idle GPU
_LARGEST_BATCH = 500
_MOST_CUT_OFF = 10  # Tries of one job, after which it is taken to be what kills our processes
_ROOM_NEEDED = 1 << 20
_ROOM_POLL = 1


class Row(NamedTuple):
    """A job that is ready, as it is stored."""

    id: int
    round: int
    tries: int
    kind: str
    context: int
    priority: int
    log: str
    details: str


class Item(NamedTuple):
    """One job, as a pool gets it."""

    id: int
    key: str
    command: ShellCommand
    options: CommandOptions
    priority: float
    round: int = 0
    earlier_tries: int = 0


class Batch(NamedTuple):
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


def priority_with_progress(priority: int, earlier_in_pass: int) -> float:
    """Raise a priority by less than 1, so that a pass that has begun is finished first, and its files go."""
    return priority + earlier_in_pass / (earlier_in_pass + 1)


def history_records(gpus: Sequence[Record], tries: Sequence[Try]) -> list[Record]:
    records: list[Record] = [{"event": "gpu", "gpu": gpu} for gpu in gpus]
    return records + [{"event": "tried", **each.to_record(), "detail": ""} for each in tries]


class Feed(ABC):
    def __init__(self, jobs: Jobs) -> None:
        self.jobs = jobs
        self._database = jobs.database
        self._taken: set[int] = set()  # Until their results are stored
        self._batches: list[Batch] = []
        self._may_have_more = True
        self._running: Sequence[Running] = ()
        self._stored_running: Sequence[Running] = ()
        self._endings: list[Ending] = []  # Not stored yet
        self._heard = 0  # The serial of the last change that was acted on, until that is stored
        self._cut_off: dict[int, int] = {}  # How often, by job
        self._is_full = False
        self._next_trial = 0.0

    @abstractmethod
    def is_over(self, last_asked: float) -> bool:
        """Return whether the engine is to end. `last_asked` is when somebody last looked at its pool."""

    @abstractmethod
    async def record_history(self, gpus: Sequence[Record], tries: Sequence[Try]) -> None: ...

    @abstractmethod
    def _item(self, row: Row) -> Item: ...

    @abstractmethod
    def _objection(self, row: Row) -> str:
        """Return why the jobs after this point in a script's order must not run, if they must not."""

    @property
    def is_paused(self) -> bool:
        return self._is_full

    def longest_sleep(self) -> float | None:
        """Return the seconds after which the engine must come back, even if nothing has happened."""
        return _ROOM_POLL if self._is_full else None

    def note_changes(self, changes: Sequence[Change], serial: int) -> None:
        """Note that another process has written, and that the engine has acted on these changes."""
        self._heard = serial
        self._may_have_more = True
        self._store()

    def take(self) -> Batch | None:
        """Return some jobs that may start, and have the same options and priority."""
        while self._may_have_more and not (self._batches or self._is_full):
            self._may_have_more = False
            self._batches = self._next_batches()[::-1]
            self._store()
        return self._batches.pop() if self._batches else None

    def record(self, running: Sequence[Running], results: Sequence[Result]) -> None:
        """Store these results, and that just those jobs have processes. On a full disk that is done later."""
        self._running = running
        self._note_endings([self._ending(result) for result in results])
        self._store()

    def _note_endings(self, endings: Sequence[Ending]) -> None:
        self._endings += endings

    def _ending(self, result: Result) -> Ending:
        item, error, ran = result
        state = JobState.FAILED if error else JobState.SUCCEEDED
        if isinstance(error, JobCancelledError):
            state = JobState.WAITING  # Whoever cancelled it has written that.
        elif isinstance(error, TaskCrashedError) and error.reason.startswith(NO_RESULT):
            self._cut_off[item.id] = self._cut_off.get(item.id, 0) + 1
            state = JobState.WAITING if self._cut_off[item.id] < _MOST_CUT_OFF else JobState.FAILED
        tries = ran.tries if ran else item.earlier_tries
        return Ending(item.id, item.round, state, reason_of(error) if error else "", tries, ran)

    def _store(self) -> None:
        if self._is_full and not self._has_room():
            return
        if not (self._endings or self._heard or self._is_full or self._running != self._stored_running):
            return
        try:
            with self._database.transaction():
                self.jobs.record(self._running, self._endings)
                self.jobs.forget_changes(self._heard)
        except StorageError as error:
            self._wait_for_room(error)
            return
        self._may_have_more |= bool(self._endings) or self._is_full
        self._taken.difference_update(ending.id for ending in self._endings)
        self._stored_running = self._running
        self._endings = []
        self._heard = 0
        self._is_full = False

    def _wait_for_room(self, error: GPULeaseError) -> None:
        self._is_full = True
        self._next_trial = time.monotonic() + _ROOM_POLL

    def _has_room(self) -> bool:
        """Try to write, because a quota shows in no figure."""
        if time.monotonic() < self._next_trial:
            return False
        self._next_trial = time.monotonic() + _ROOM_POLL
        trial = self._database.folder / "trial"
        try:
            trial.write_bytes(bytes(_ROOM_NEEDED))
        except OSError:
            return False
        finally:
            trial.unlink(missing_ok=True)
        return True

    def _take_ready(self) -> list[Row]:
        database = self._database
        ready: list[int] = []
        kind = ""
        while kind := database.value("SELECT min(kind) FROM jobs WHERE is_ready AND kind > ?", kind):
            query = "SELECT id FROM jobs WHERE is_ready AND kind = ? ORDER BY priority DESC, id LIMIT ?"
            ready += (id for (id,) in database.rows(query, kind, WINDOW) if id not in self._taken)
        self._taken.update(ready)
        among = "id IN (SELECT value FROM json_each(?))"
        query = f"SELECT {', '.join(Row._fields)} FROM jobs WHERE {among} ORDER BY priority DESC, id"
        return [Row(*row) for row in database.rows(query, json.dumps(ready))]

    def _next_batches(self) -> list[Batch]:
        items = []
        for row in self._take_ready():
            if row.kind == CHECK:
                objection = self._objection(row)
                state = JobState.FAILED if objection else JobState.SUCCEEDED
                self._endings.append(Ending(row.id, row.round, state, objection))
                continue
            try:
                items.append(self._item(row))
            except GPULeaseError as error:
                self._endings.append(Ending(row.id, row.round, JobState.FAILED, f"could not start: {error}"))
        batches: list[Batch] = []
        for (options, priority), group in groupby(items, lambda item: (item.options, item.priority)):
            alike = list(group)
            starts = range(0, len(alike), _LARGEST_BATCH)
            batches += (Batch(options, priority, alike[start : start + _LARGEST_BATCH]) for start in starts)
        return batches
