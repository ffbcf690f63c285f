"""A stored list of jobs as the engine takes it: which may start, in what order, and what their ends mean.

The lasting queue and a run differ only in where a job's command comes from, and in what else they record.
"""

import json
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from gpulease._host.child.shell import ShellCommand
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import CHECK, Change, Ending, Jobs, JobState, Running
from gpulease._jobs.store.journal import Record
from gpulease._jobs.store.restarts import MOST_CUT_OFF, Restart, latest_in, used_in
from gpulease._model.errors import GPULeaseError
from gpulease._model.events import NO_RESULT, Try

WINDOW = 1000  # Of each kind of request in the pool, so that many jobs of one kind hide none that fits an idle GPU
_LARGEST_BATCH = 500
_ROOM_NEEDED = 1 << 20
_STALL_POLL = 1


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
    submitted: float


class Item(NamedTuple):
    """One job, as a pool gets it."""

    id: int
    key: str
    command: ShellCommand
    options: CommandOptions
    priority: float
    round: int = 0
    earlier_tries: int = 0
    retries: int = 0  # Those that it has left


class Batch(NamedTuple):
    options: CommandOptions
    priority: float
    retries: int
    items: list[Item]


class Result(NamedTuple):
    item: Item
    error: BaseException | None
    ran: Running | None = None
    runs_again: bool = False  # Its failure was not its own, or it has a retry left that the pool does not know of.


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
        self._restarts: list[Restart] = []  # Likewise
        self._false_starts: list[Running] = []  # Likewise
        self._heard = 0  # The serial of the last change that was acted on, until that is stored
        self._is_stalled = False  # The folder is full, locked or unreadable, so no job starts.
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
        return self._is_stalled

    def longest_sleep(self) -> float | None:
        """Return the seconds after which the engine must come back, even if nothing has happened."""
        return _STALL_POLL if self._is_stalled else None

    def note_changes(self, changes: Sequence[Change], serial: int) -> None:
        """Note that another process has written, and that the engine has acted on these changes."""
        self._heard = serial
        self._may_have_more = True
        self._store()

    def take(self) -> Batch | None:
        """Return some jobs that may start, and have the same options and priority."""
        while self._may_have_more and not (self._batches or self._is_stalled):
            self._batches = self._next_batches()[::-1]
            self._may_have_more = False
            self._store()
        return self._batches.pop() if self._batches else None

    def record(self, running: Sequence[Running], results: Sequence[Result], restarts: Sequence[Restart] = ()) -> None:
        """Store what has happened, and that just those jobs have processes. If that fails, it is done later."""
        self._running = running
        self._restarts += restarts
        self._note_endings([self._ending(result) for result in results])
        self._store()

    def take_back(self, start: Running) -> None:
        """Note that a try which was listed as running never began. It is stored with the next `record`."""
        self._false_starts.append(start)

    def flush(self) -> None:
        """Try once more, and at once, to store what could not be."""
        self._next_trial = 0
        self._store()

    def stall(self, error: GPULeaseError | None = None) -> None:
        """Start no job until the folder can be written to again."""
        self._is_stalled = True
        self._next_trial = time.monotonic() + _STALL_POLL

    def _note_endings(self, endings: Sequence[Ending]) -> None:
        self._endings += endings

    def _note_stored(self, endings: Sequence[Ending], restarts: Sequence[Restart]) -> None:
        self._taken.difference_update(ending.id for ending in endings)

    def _ending(self, result: Result) -> Ending:
        item, error, ran, runs_again = result
        state = JobState.FAILED if error else JobState.SUCCEEDED
        if runs_again or isinstance(error, JobCancelledError):  # Whoever cancelled it has written that.
            state = JobState.WAITING
        tries = ran.tries if ran else item.earlier_tries
        return Ending(item.id, item.round, state, reason_of(error) if error else "", tries, ran)

    def _store(self) -> None:
        if self._is_stalled and time.monotonic() < self._next_trial:
            return
        if (
            self._endings
            or self._restarts
            or self._false_starts
            or self._heard
            or self._running != self._stored_running
        ):
            try:
                self._database.even_if_full(self._write)
            except StorageError as error:
                self.stall(error)
                return
            self._may_have_more |= bool(self._endings)
            self._note_stored(self._endings, self._restarts)
            self._stored_running = self._running
            self._endings = []
            self._restarts = []
            self._false_starts = []
            self._heard = 0
        if self._is_stalled:
            self._is_stalled = not self._has_room()
            self._next_trial = time.monotonic() + _STALL_POLL
            self._may_have_more = True

    def _write(self) -> None:
        self.jobs.uncount((each.id, each.tries) for each in self._false_starts)
        self.jobs.record(self._running, self._endings, self._restarts)
        self.jobs.forget_changes(self._heard)

    def _has_room(self) -> bool:
        """Try to write, because a quota shows in no figure."""
        with suppress(OSError):
            with tempfile.TemporaryFile(dir=self._database.folder) as trial:
                trial.write(bytes(_ROOM_NEEDED))
            return True
        return False

    def _rows(self, ids: Sequence[int]) -> list[Row]:
        among = "id IN (SELECT value FROM json_each(?))"
        query = f"SELECT {', '.join(Row._fields)} FROM jobs WHERE {among} ORDER BY priority DESC, id"
        return [Row(*row) for row in self._database.rows(query, json.dumps(ids))]

    def _ready_rows(self) -> list[Row]:
        database = self._database
        ready: list[int] = []
        kind = ""
        while kind := database.value("SELECT min(kind) FROM jobs WHERE is_ready AND kind > ?", kind):
            query = "SELECT id FROM jobs WHERE is_ready AND kind = ? ORDER BY priority DESC, id LIMIT ?"
            ready += (id for (id,) in database.rows(query, kind, WINDOW) if id not in self._taken)
        return self._rows(ready)

    def _with_retries(self, row: Row) -> Item:
        item = self._item(row)
        used = used_in(json.loads(row.details), row.round).retries if row.tries else 0
        return item._replace(retries=max(0, item.options.retries - used))

    def _next_batches(self) -> list[Batch]:
        """Take the jobs that are ready. If the list cannot be read, none is taken."""
        rows = self._ready_rows()
        items = []
        endings = []
        for row in rows:
            if row.kind == CHECK:
                objection = self._objection(row)
                state = JobState.FAILED if objection else JobState.SUCCEEDED
                endings.append(Ending(row.id, row.round, state, objection))
            elif reason := _why_given_up(row):
                endings.append(Ending(row.id, row.round, JobState.FAILED, reason))
            else:
                try:
                    items.append(self._with_retries(row))
                except StorageError:
                    raise
                except GPULeaseError as error:
                    endings.append(Ending(row.id, row.round, JobState.FAILED, f"could not start: {error}"))
        self._taken.update(row.id for row in rows)
        self._note_endings(endings)
        batches: list[Batch] = []
        for shared, group in groupby(items, lambda item: (item.options, item.priority, item.retries)):
            alike = list(group)
            starts = range(0, len(alike), _LARGEST_BATCH)
            batches += (Batch(*shared, alike[start : start + _LARGEST_BATCH]) for start in starts)
        return batches


def _why_given_up(row: Row) -> str:
    details = json.loads(row.details) if row.tries else {}
    if used_in(details, row.round).cut_off < MOST_CUT_OFF:
        return ""
    return f"{NO_RESULT} in {MOST_CUT_OFF} tries, the last because {latest_in(details)['cause']}."
