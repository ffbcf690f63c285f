"""Judging the jobs of one submission by their records, as a database does its transactions.

Of two jobs that clash, the loser is the one that bash would run later. A job asks before it touches what another has
changed. The earlier then goes on once the later is undone, and loses too only if it could not ask.

Records are judged before any result counts, and until the passes before it have ended, a success may still be undone.
"""

import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import Running
from gpulease._jobs.store.progress import Progress
from gpulease._jobs.terms import Terms
from gpulease._jobs.watch import clashes, unseen
from gpulease._jobs.watch.aftermath import Aftermath
from gpulease._jobs.watch.books import Books
from gpulease._jobs.watch.index import APPENDS, CHANGES, FOLDERS, TESTS, WRITES
from gpulease._jobs.watch.logs import Access, JobLog, keys_in
from gpulease._jobs.watch.remedies import Remedies
from gpulease._jobs.watch.starts import Starts
from gpulease._jobs.watch.trials import Trials

_MOST_UNDONE = 20  # Tries of one job
_MOST_STAGGERED = 5
_LEAST_WORTH_KEEPING = 2  # Seconds of work. A younger job is stopped, rather than left to wait for its turn.
_DEADLOCK_PATIENCE = 3


class Referee:
    def __init__(self, folder: str, progress: Progress, tell: Callable[[str], object], *, remote: bool) -> None:
        self.books = Books(folder, progress, remote=remote)
        self.starts = Starts(self.books.in_pool, self.books.first_unfinished, progress.command_of)
        self._remedies = Remedies(self.books, self.starts, tell)
        self._trials = Trials(folder, tell)
        self._aftermath = Aftermath(self.books, tell)
        self._asking: dict[int, list[Access]] = {}
        self._held: dict[int, str] = {}  # Those that have waited for their turn in this try, each with the cause
        self._hopeless: dict[int, str] = {}
        self._stuck_since = math.inf
        self._doubts: list[tuple[Access, Access]] = []  # A test, and another job's mkdir or append
        self._in_turn: dict[int, range] = {}  # The jobs that had ended before each one was let go, whatever clocks say
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)

    def load(self, find: Callable[[str], tuple[int, Terms] | None]) -> None:
        """Take up what an earlier engine has left. `find` gives a key's job, if there still is one."""
        books = self.books
        for key in keys_in(books.folder):
            if found := find(key):
                books.log_of(*found)
            else:
                JobLog(books.folder, key, 0).delete()
        for log in list(books.logs.values()):
            if log.is_stopped:
                books.doom(log.job, "it had clashed with another job")
            self._read(log)
        self._asking = {id: asked for id, asked in self._asking.items() if books.progress.is_running(id)}

    def close(self) -> None:
        with suppress(StorageError):
            self.begin_round()
        self.books.close()
        self._trials.close()

    def begin_round(self) -> None:
        self.books.refresh(is_stored=True)
        self.starts.is_timing = False
        self._aftermath.catch_up((), self._read_all)

    def obstacle(self, id: int, terms: Terms) -> str:
        if self.books.doomed:
            return "waits for a clash to be undone"
        if self._trials.keeps_order(id, terms) and not self.starts.is_first(terms.lanes):
            return "takes turns with those before it, as its program is not watched"
        return self.starts.obstacle(id, terms)

    def why_hopeless(self, id: int) -> str:
        """Return why the job must fail instead of running again, or "" if it may run."""
        if self.books.times_undone[id] >= _MOST_UNDONE:
            return "it has clashed with other jobs again and again. Put 'wait' between them."
        return self._hopeless.pop(id, "")

    def take(self, id: int, terms: Terms) -> str:
        """Note that the job goes to the pool, or is adopted. Returns its `BatchJob.watch`."""
        books = self.books
        books.in_pool[id] = terms
        books.unwanted.update({id} & books.doomed.keys())
        books.background.update([id] * terms.is_background)
        self.starts.note_taken(id, terms)
        self._trials.begin(id, terms)
        self._aftermath.note_taken(terms)
        in_turns = [lane for lane in terms.lanes if lane.line in self.starts.in_turns]
        rivals = [f"{lane.first}-{lane.start}" for lane in terms.lanes if lane not in in_turns]
        rivals += (f"{lane.stop}-{lane.end}" for lane in terms.lanes)
        if in_turns:
            self._in_turn[id] = range(in_turns[0].first, in_turns[0].start)
        if in_turns and len(books.in_pool) == 1:
            books.prune(terms)
        if books.remote:
            books.log_of(id, terms).create()
        return f"{id} {','.join(rivals) or '-'} {books.folder}/{terms.key}"

    def review(self, running: Sequence[Running], ended: Mapping[int, str | None], unused: Collection[int]) -> None:
        """Judge all that is new. `ended` has the output of each that failed, and `unused` those that never began."""
        books = self.books
        books.refresh(is_stored=False)
        books.running = {each.id: each.started for each in running if each.id in books.in_pool}
        for id, began in books.running.items():
            self.starts.note_start(id, began)
        asked = sum(map(len, self._asking.values()))
        for id in {*books.running, *ended}:
            self._read(books.log_of(id, books.in_pool[id]), to_its_end=id in ended)
        if asked < sum(map(len, self._asking.values())):  # An answer must count all that came before its question.
            self._read_all()
        for id, output in ended.items():
            self._note_end(id, output)
        for id in [*ended, *unused]:
            self.starts.note_gone(id, books.in_pool[id], has_run=id in ended)
            books.note_gone(id)
            self._remedies.pulled.discard(id)
            self._trials.end(id)
            self._asking.pop(id, None)
            self._held.pop(id, None)
        self._settle_doubts()
        self._answer()
        if books.can_undo:
            self._read_all()
            unseen.doom_unwatched(books)
            self._note_losses()
            self._remedies.tell_of_losses(unseen.losses(books))
        if books.can_undo:  # Unless those have doomed more
            undone = books.undo([each.path for asked in self._asking.values() for each in asked])
            self._doubts = [pair for pair in self._doubts if undone.isdisjoint(each.job for each in pair)]
            self._answer()
        if ended:  # Before they are stored, as whoever waits for them then goes on
            succeeded = [id for id, output in ended.items() if output is None and id not in books.newly_doomed]
            self._aftermath.catch_up(succeeded, self._read_all)
            books.drop_copies()

    def _note_losses(self) -> None:
        """Find the earlier jobs that need a file which cannot be restored. Running them would give a wrong result."""
        books = self.books
        changes = [each for id in books.doomed for each in books.index.of(id, WRITES) if each.detail == watch.UNSAVED]
        for change in changes:
            asked = (each for accesses in self._asking.values() for each in accesses if each.path == change.path)
            for read in [*books.index.at(change.path, watch.READ), *asked]:
                if read.kind == watch.READ and read.job <= change.job:
                    cause = books.describe(read, change)
                    self._hopeless[read.job] = f"{cause}, and there was no room to keep its old content. Restore that."
                    books.doom(read.job, cause)

    def _read_all(self) -> None:
        for id, terms in self.books.in_pool.items():
            self._read(self.books.log_of(id, terms))

    def _read(self, log: JobLog, *, to_its_end: bool = True) -> None:
        books = self.books
        while (chunk := log.read(log.offset))[1] > log.offset:
            accesses, offset = chunk
            for access in accesses:
                self._aftermath.note(access)
                if access.is_asked:
                    self._asking.setdefault(log.job, []).append(access)
                elif log.job not in books.doomed:
                    self._judge(access)
            books.index.add(accesses)
            self._judge_unseen(each for each in accesses if not each.is_asked)
            if log.job in books.doomed:
                books.doom_users_of(accesses)
            log.offset = offset
            if not to_its_end:
                return

    def _judge(self, access: Access, *, may_wait: bool = False) -> None:
        """Act on each clash that the access is part of. With `may_wait`, its job need not lose any."""
        books = self.books
        terms = books.terms[access.job]
        if access.kind == watch.TIMED_FOLDER and not access.is_asked:
            self.starts.note_named(access.job, terms)
        elif access.kind == watch.TIMED_FOLDER and books.times_undone[access.job] < _MOST_STAGGERED:
            self._remedies.keep_order_of_names(access)
        for other in books.index.conflicts(access):
            if access.job in books.doomed:
                return
            if other.job in books.doomed:
                books.doom_if_misled(access, other)
            elif not terms.lane_beside(books.terms[other.job]):
                self._remedies.on_users_word(access, other)
            elif self._is_out_of_order(*sorted([access, other])):
                self._mend(access, other, may_wait=may_wait)

    def _judge_unseen(self, accesses: Iterable[Access]) -> None:
        for write in unseen.writes_behind(self.books, accesses):
            self.books.index.add([write])
            self._judge(write)

    def _is_out_of_order(self, earlier: Access, later: Access) -> bool:
        books = self.books
        lane = books.terms[earlier.job].lane_beside(books.terms[later.job])
        if not lane or (earlier.job in self._in_turn.get(later.job, ()) and earlier.time < later.time + books.margin):
            return False
        end = partial(books.progress.end_of, range(lane.start, lane.stop), books.background)
        later = later._replace(time=time.time()) if later.is_asked else later
        return clashes.is_out_of_order(earlier, later, end, books.margin)

    def _mend(self, access: Access, other: Access, *, may_wait: bool) -> None:
        books = self.books
        earlier, later = sorted([access, other])
        look, change = (other, access) if access.kind in CHANGES else (access, other)
        is_for_header = look.kind in TESTS and change.kind in APPENDS and not self._has_missed(change)
        if is_for_header or (look.kind in TESTS and change.kind == watch.MADE_FOLDER):
            self._doubts.append((look, change))
        elif books.times_undone[access.job] >= _MOST_STAGGERED or not self._remedies.stagger(access, other):
            cause = self._remedies.take_turns(earlier, later)
            if later is access and may_wait:
                self._held[access.job] = cause
            else:
                books.doom(later.job, cause)
                books.doom_if_misled(earlier, later)

    def _has_missed(self, append: Access) -> bool:
        return self.books.index.has_within(append.job, append.path, watch.MISSED)

    def _note_end(self, id: int, output: str | None) -> None:
        books = self.books
        log = books.logs[id]
        if log.offset:
            log.note_end(sorted({each.path for each in books.index.of(id, APPENDS)}))
            self._aftermath.note_end(id)
        if id in self._remedies.pulled:
            books.doom(id, "it had just started, and was to wait")
        elif output is not None and id in self._held:  # Such as by a timeout, its own or its other ranks'
            books.doom(id, self._held[id])
        elif output is not None and id not in books.doomed:
            self._remedies.for_failure(id, output)
        elif books.terms[id].unwatched_in and id not in books.doomed:
            self._trials.judge(id, books.terms[id], books.progress.name_of(id), partial(books.index.explains, id))

    def _settle_doubts(self) -> None:
        """Judge tests for shared folders and appended files, once both jobs have ended.

        A job that goes on to use the thing only shares it, unless both found no header. Another may have gone by it.
        """
        books = self.books
        for look, made in self._doubts[:]:
            if look.job in books.in_pool or made.job in books.in_pool:
                continue
            self._doubts.remove((look, made))
            has = books.index.has_within
            is_shared = has(look.job, look.path, WRITES + APPENDS + FOLDERS)
            is_shared &= made.kind not in APPENDS or not self._has_missed(made)
            if not is_shared and has(made.job, made.path, WRITES + APPENDS):
                cause = self._remedies.take_turns(*sorted([look, made]))
                for job in {look.job, max(look.job, made.job)}:
                    books.doom(job, cause)

    def _answer(self) -> None:
        """Let the jobs that ask go on, unless they lose, wait for their turn, or need something undone first."""
        books = self.books
        asking = sorted((self._asking.keys() & books.running.keys()) - books.doomed.keys())
        is_stuck = asking and len(asking) == len(books.running)
        self._stuck_since = min(self._stuck_since, time.monotonic()) if is_stuck else math.inf
        for id in asking:
            asked = self._asking[id]
            may_wait = self._may_wait(asked[-1], is_last=id == asking[-1])
            self._judge_unseen(asked)
            for each in asked:
                self._judge(each, may_wait=may_wait)
                if each.detail == watch.UNSAVED and id not in books.doomed:
                    self._keep_order_for(each, may_wait=may_wait)
            waits = may_wait and id in self._held and not self.starts.is_its_turn(books.terms[id])
            if not waits and not books.doomed and books.logs[id].answer(str(books.logs[id].offset)):
                del self._asking[id]

    def _keep_order_for(self, change: Access, *, may_wait: bool) -> None:
        """Let a change that cannot be undone happen only in its turn, since an earlier job may yet need the file."""
        books = self.books
        for lane in books.terms[change.job].lanes:
            if not self.starts.is_first([lane]):
                name = books.progress.name_of(change.job)
                cause = f"{name} changes {clashes.shown(change.path)}, and there is no room to keep its old content"
                self._remedies.impose_turns(lane.line, cause, "end their lines in &")
                if may_wait:
                    self._held[change.job] = cause
                else:
                    books.doom(change.job, cause)

    def _may_wait(self, asked: Access, *, is_last: bool) -> bool:
        """A job may wait for its turn as long as it has worked, unless it keeps those before it from their GPUs."""
        if is_last and time.monotonic() > self._stuck_since + _DEADLOCK_PATIENCE:
            self._stuck_since = math.inf
            return False
        return asked.time - self.books.running[asked.job] > max(_LEAST_WORTH_KEEPING, time.time() - asked.time)
