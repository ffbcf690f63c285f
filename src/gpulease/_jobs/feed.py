"""A stored list of jobs as the engine takes it: which may start, in what order, and what their ends mean.

The lasting queue and a run differ only in where a job's command comes from, and in what else they record.
"""

import json
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

from gpulease._host.child.log import add_to_log
from gpulease._host.child.shell import NOT_STARTED, ShellCommand
from gpulease._jobs.code.recorder import VersionRecorder, store_versions
from gpulease._jobs.code.version import Version
from gpulease._jobs.gates import Gates
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.store.database import AMONG, StorageError
from gpulease._jobs.store.jobs import CHECK, REPLACED, Change, Ending, Jobs, JobState, Running
from gpulease._jobs.store.journal import Record
from gpulease._jobs.store.restarts import MOST_CUT_OFF, Restart, latest_in, store_restart, used_in
from gpulease._jobs.terms import Terms
from gpulease._model.errors import GPULeaseError
from gpulease._model.events import NO_RESULT, Blame, JobName, Setback, Try
from gpulease._model.text import plain

WINDOW = 1000  # Of each kind of request in the pool, so that many jobs of one kind hide none that fits an idle GPU
_MOST_PASSED_OVER = 2 * WINDOW  # Jobs that a gate holds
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
    name: str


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
    code: str | Version | None = None  # The folder of its project, or the version in its snapshot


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


@dataclass
class _Unstored:
    """What the list of jobs has yet to be told. It is written in one transaction, and waits here if that fails."""

    endings: list[Ending] = field(default_factory=list)
    restarts: list[Restart] = field(default_factory=list)
    false_starts: list[Running] = field(default_factory=list)
    reopened: dict[int, str] = field(default_factory=dict)  # With the cause, once the job has been undone
    explanations: dict[int, str] = field(default_factory=dict)  # Of the jobs that a gate holds
    heard: int = 0  # The serial of the last change that was acted on


class JobCancelledError(GPULeaseError):
    reason = "was cancelled"


def reason_of(error: BaseException) -> str:
    return (error.reason if isinstance(error, GPULeaseError) else "") or str(error) or repr(error)


def priority_with_progress(priority: int, earlier_in_pass: int) -> float:
    """Raise a priority by less than 1, so that a pass that has begun is finished first, and its files go."""
    return priority + earlier_in_pass / (earlier_in_pass + 1)


class Feed(ABC):
    def __init__(self, jobs: Jobs, *, remote: bool) -> None:
        """With `remote`, the workers may not see this disk, so logs must travel."""
        self.jobs = jobs
        self._remote = remote
        self._gates = Gates(jobs, self._job_of_key, self._tell, remote=remote)
        self._held: dict[int, tuple[Terms, str]] = {}  # Ready, but for a gate; each with what it waits for
        self._unreviewed: list[Result] = []
        self._database = jobs.database
        self._taken: set[int] = set()  # Until their results are stored
        self._batches: list[Batch] = []
        self._may_have_more = True
        self._running: Sequence[Running] = ()
        self._stored_running: Sequence[Running] = ()
        self._unstored = _Unstored()
        self._is_stalled = False  # The folder is full, locked or unreadable, so no job starts.
        self._next_trial = 0.0
        self.versions = VersionRecorder()

    @abstractmethod
    def is_over(self, last_asked: float) -> bool:
        """Return whether the engine is to end. `last_asked` is when somebody last looked at its pool."""

    @abstractmethod
    async def record_history(self, records: Sequence[Record], tries: Sequence[Try]) -> None:
        """Keep the records for reports. They are of GPUs, of outsiders and of these tries."""

    @abstractmethod
    def _item(self, row: Row) -> Item: ...

    @abstractmethod
    def _terms(self, row: Row) -> Terms: ...

    @abstractmethod
    def _job_of_key(self, key: str) -> tuple[int, Terms] | None:
        """Return the watched job that has this name among the records of an earlier engine."""

    @abstractmethod
    def _tell(self, text: str) -> None:
        """Tell the user of a clash."""

    @abstractmethod
    def _pass_check(self, row: Row) -> str:
        """Look at the files that set-up has seen. Returns why the jobs after this point must not run, if so."""

    def _note_doomed(self, ids: Collection[int]) -> None:  # noqa: B027
        """Note that whatever results these jobs have do not count."""

    @property
    def is_paused(self) -> bool:
        return self._is_stalled

    @property
    @abstractmethod
    def limit(self) -> int | None:
        """The most GPUs that its jobs may hold at once."""

    def longest_sleep(self) -> float | None:
        """Return the seconds after which the engine must come back, even if nothing has happened."""
        if self._is_stalled:
            return _STALL_POLL
        return self._gates.longest_sleep() or (_STALL_POLL if self.versions.is_waiting else None)

    def take_unwanted(self, under_way: Collection[int]) -> set[int]:
        """Return the jobs to take out of the pool, which will wait again.

        Those `under_way` run, or have run and their result is yet to come.
        """
        return self._gates.take_unwanted(under_way)

    def note_changes(self, changes: Sequence[Change], serial: int) -> None:
        """Note that another process has written, and that the engine has acted on these changes."""
        self._unstored.heard = serial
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
        self._unstored.restarts += restarts
        self._unreviewed += results
        try:
            self._review()
        except StorageError as error:
            self.stall(error)
        self._may_have_more |= self._gates.is_timing
        self._store()

    def take_back(self, start: Running) -> None:
        """Note that a try which was listed as running never began. It is stored with the next `record`."""
        self._unstored.false_starts.append(start)

    def flush(self) -> None:
        """Try once more, and at once, to store what could not be."""
        self._next_trial = 0
        self._store()

    def stall(self, error: GPULeaseError | None = None) -> None:
        """Start no job until the folder can be written to again."""
        self._is_stalled = True
        self._next_trial = time.monotonic() + _STALL_POLL

    def _review(self) -> None:
        """Have the results judged before any counts."""
        results = self._unreviewed
        ended = {each.item.id: _output_of(each.error) for each in results if each.ran or not each.error}
        ran = [*self._running, *(each.ran for each in results if each.ran)]
        self._gates.review(ran, ended, [each.item.id for each in results if each.item.id not in ended])
        self._unreviewed = []
        self._heed_verdicts()
        self._note_endings([self._ending(result) for result in results])

    def _heed_verdicts(self) -> None:
        doomed, undone = self._gates.take_verdicts()
        self._unstored.reopened = dict.fromkeys(doomed, "") | self._unstored.reopened | undone
        self._note_doomed(doomed)

    def _note_endings(self, endings: Sequence[Ending]) -> None:
        self._unstored.endings += endings

    def _note_stored(self) -> None:
        """Act on `_unstored`, which has just been written."""
        self._taken.difference_update(ending.id for ending in self._unstored.endings)

    def _ending(self, result: Result) -> Ending:
        item, error, ran, runs_again = result
        state = JobState.FAILED if error else JobState.SUCCEEDED
        is_void = item.id in self._unstored.reopened or self._gates.is_doomed(item.id) or _was_not_started(error)
        if runs_again or is_void or isinstance(error, JobCancelledError):  # Whoever cancelled it has written that.
            state = JobState.WAITING
        tries = ran.tries if ran else item.earlier_tries
        return Ending(item.id, item.round, state, reason_of(error) if error else "", tries, ran)

    def _store(self) -> None:
        if self._is_stalled and time.monotonic() < self._next_trial:
            return
        versions = self.versions.answered()
        if versions or self._unstored != _Unstored() or self._running != self._stored_running:
            try:
                self._database.even_if_full(lambda: self._write(versions))
            except StorageError as error:
                self.stall(error)
                return
            self._may_have_more |= bool(self._unstored.endings or self._unstored.reopened)
            self._note_stored()
            self.versions.forget(versions)
            self._stored_running = self._running
            self._unstored = _Unstored()
        if self._is_stalled:
            self._is_stalled = not self._has_room()
            self._next_trial = time.monotonic() + _STALL_POLL
            self._may_have_more = True

    def _write(self, versions: Sequence[tuple[int, int, Version]]) -> None:
        news = self._unstored
        store_versions(self._database, versions)
        self.jobs.uncount((each.id, each.tries) for each in news.false_starts)
        self.jobs.record(self._running, news.endings, news.restarts)
        self.jobs.explain_waiting(news.explanations)
        if news.reopened:
            self.jobs.reopen(list(news.reopened))
            self._list_restarts(news.reopened)
        self.jobs.forget_changes(news.heard)
        has_failures = bool(news.reopened) or any(each.state is not JobState.SUCCEEDED for each in news.endings)
        for ids, reason in self._gates.given_up(has_failures=has_failures):
            self.jobs.skip(ids, reason)

    def _list_restarts(self, causes: Mapping[int, str]) -> None:
        for row in self._rows([id for id, cause in causes.items() if cause]):
            if row.tries:
                cause = causes[row.id]
                restart = Restart(row.id, row.round, row.tries, time.time(), Setback(Blame.STOPPED, cause))
                store_restart(self._database, restart)
                add_to_log(str(self._database.folder / row.log), f"gpulease: this try was undone, because {cause}.")

    def _has_room(self) -> bool:
        """Try to write, because a quota shows in no figure."""
        with suppress(OSError):
            with tempfile.TemporaryFile(dir=self._database.folder) as trial:
                trial.write(bytes(_ROOM_NEEDED))
            return True
        return False

    def _rows(self, ids: Sequence[int]) -> list[Row]:
        query = f"SELECT {', '.join(Row._fields)} FROM jobs WHERE id {AMONG} ORDER BY priority DESC, id"
        return [Row(*row) for row in self._database.rows(query, json.dumps(ids))]

    def _ready_rows(self) -> list[Row]:
        """Return the next jobs of each kind that are not taken: the highest priority first, then the oldest."""
        database = self._database
        ready: list[int] = []
        kind = ""
        while kind := database.value("SELECT min(kind) FROM jobs WHERE is_ready AND kind > ?", kind):
            query = "SELECT id FROM jobs WHERE is_ready AND kind = ? ORDER BY priority DESC, id LIMIT ?"
            most = WINDOW + min(len(self._held), _MOST_PASSED_OVER)
            ready += (id for (id,) in database.rows(query, kind, most) if id not in self._taken)
        return self._rows(ready)

    def _take(self, row: Row, terms: Terms) -> Item:
        item = self._item(row)
        used = used_in(json.loads(row.details), row.round).retries if row.tries else 0
        retries = max(0, item.options.retries - used)
        command = self._gates.take(row.id, terms, item.command, retries, is_retried=bool(row.round))
        assert command.batch
        batch = command.batch._replace(name=JobName(row.id, plain(row.name)), needs_folder=not item.options.moves_files)
        if batch.snapshot:
            span = self.jobs.progress.span_before(row.id, terms.submission)
            batch = batch._replace(snapshot=batch.snapshot._replace(earlier_jobs=span))
        command = replace(command, batch=batch)
        self._taken.add(row.id)
        return item._replace(command=command, retries=retries)

    def _take_if_free(self, row: Row, held: dict[int, tuple[Terms, str]]) -> Item | None:
        terms, earlier = self._held.get(row.id) or (self._terms(row), "")
        obstacle = self._gates.obstacle(row.id, terms, is_retried=bool(row.round))
        if obstacle != earlier:
            self._unstored.explanations[row.id] = obstacle
        if obstacle:
            held[row.id] = terms, obstacle
            return None
        if why := self._gates.why_hopeless(row.id, terms):
            raise GPULeaseError(why)
        return self._take(row, terms)

    def _next_batches(self) -> list[Batch]:
        """Take the jobs that are ready. If the list cannot be read, none is taken."""
        rows = self._ready_rows()
        items: list[Item] = []
        endings = []
        held: dict[int, tuple[Terms, str]] = {}
        self._gates.begin_round()
        for row in rows:
            if row.kind in (CHECK, REPLACED):
                objection = self._pass_check(row) if row.kind == CHECK else ""
                state = JobState.FAILED if objection else JobState.SUCCEEDED
                endings.append(Ending(row.id, row.round, state, objection))
            elif reason := _why_given_up(row):
                endings.append(Ending(row.id, row.round, JobState.FAILED, reason))
            else:
                try:
                    items += filter(None, [self._take_if_free(row, held)])
                except StorageError:
                    raise
                except GPULeaseError as error:
                    endings.append(Ending(row.id, row.round, JobState.FAILED, f"could not start: {error}"))
        self._held = held
        self._heed_verdicts()
        self._taken.update(ending.id for ending in endings)
        self._note_endings(endings)
        batches: list[Batch] = []
        for shared, group in groupby(items, lambda item: (item.options, item.priority, item.retries)):
            alike = list(group)
            starts = range(0, len(alike), _LARGEST_BATCH)
            batches += (Batch(*shared, alike[start : start + _LARGEST_BATCH]) for start in starts)
        return batches


def _output_of(error: BaseException | None) -> str | None:
    """Return the last words of a job that has failed by itself."""
    return None if error is None or isinstance(error, JobCancelledError) else str(error)


def _was_not_started(error: BaseException | None) -> bool:
    return bool(error) and isinstance(error, GPULeaseError) and error.reason == NOT_STARTED


def _why_given_up(row: Row) -> str:
    details = json.loads(row.details) if row.tries else {}
    if used_in(details, row.round).cut_off < MOST_CUT_OFF:
        return ""
    return f"{NO_RESULT} in {MOST_CUT_OFF} tries, the last because {latest_in(details)['cause']}."
