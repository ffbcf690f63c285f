"""Judging the jobs of one submission by their records, as a database does its transactions.

    a clash ──▶ its loser is doomed ──▶ stopped ──▶ undone ──▶ run again

The loser is the job that bash would run later, with all that follows it. The earlier job asks before it touches what a
later one has changed, and goes on once that is undone. Only if it could not ask does it lose too.
"""

import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.store.jobs import Jobs, Running
from gpulease._jobs.terms import Terms
from gpulease._jobs.watch import clashes
from gpulease._jobs.watch.index import APPENDS, CHANGES, FOLDERS, TESTS, WRITES, Index
from gpulease._jobs.watch.logs import Access, JobLog, keys_in
from gpulease._jobs.watch.starts import Starts
from gpulease._jobs.watch.undo import Undo

MOST_UNDONE = 20  # Tries of one job
_MARGIN, _MARGIN_BETWEEN_HOSTS = 0.05, 1  # Seconds by which a record may be ahead of what it records
_LEAST_WORTH_KEEPING = 2  # Seconds of work. A younger job is stopped, rather than left to wait for its turn.
_DEADLOCK_PATIENCE = 3
_JUST_BEFORE_FAILING = 10
_PORT_IN_USE = re.compile("address already in use|EADDRINUSE", re.IGNORECASE)
_EXISTS = re.compile("FileExistsError|File exists")
_FOR_SPEED = "To run them side by side, give each its own."


class Referee:
    def __init__(self, folder: str, jobs: Jobs, tell: Callable[[str], object], *, remote: bool) -> None:
        self.folder = folder
        self.in_pool: dict[int, Terms] = {}
        self.doomed: dict[int, str] = {}  # Each with the cause, until it is undone
        self.newly_doomed: dict[int, str] = {}  # The feed empties these three.
        self.newly_undone: dict[int, str] = {}
        self.unwanted: set[int] = set()
        self.starts = Starts(self.in_pool, self._first_unfinished)
        self._jobs = jobs
        self._tell = tell
        self._remote = remote
        self._terms: dict[int, Terms] = {}  # Of those in the pool, and those with a log
        self._logs: dict[int, JobLog] = {}
        self._just_gone: set[int] = set()  # Their results may not be in the list of jobs yet.
        self._background: set[int] = set()
        self._running: dict[int, float] = {}  # Since when
        self._asking: dict[int, list[Access]] = {}
        self._held: dict[int, str] = {}  # Those that have waited for their turn in this try, each with the cause
        self._stuck_since = math.inf
        self._doubts: list[tuple[Access, Access]] = []  # A test for a folder, and its making by another job
        self._mended: dict[str, float] = {}  # When jobs were first started again for each path, on the user's word
        self._undone: Counter[int] = Counter()
        self._in_turn: dict[int, range] = {}  # The jobs that had ended before each one was let go
        self._fronts: dict[int, float] = {}
        self._with_copies: set[int] = set()
        self._pruned = 0
        self._told: set[object] = set()
        with suppress(OSError):
            os.makedirs(folder, 0o700, exist_ok=True)

    @cached_property
    def _index(self) -> Index:
        return Index()

    def close(self) -> None:
        if "_index" in vars(self):
            self._index.close()

    def load(self, find: Callable[[str], tuple[int, Terms] | None]) -> None:
        """Take up what an earlier engine has left. `find` gives a key's job, if there still is one."""
        logs = []
        for key in keys_in(self.folder):
            if found := find(key):
                logs.append(self._log_of(*found))
            else:
                JobLog(self.folder, key, 0).delete()
        for log in logs:
            if log.is_stopped:
                self._doom(log.job, "it had clashed with another job")
            self._read(log)
        self._with_copies.update(self._logs)

    # Starts

    def begin_round(self) -> None:
        """Note that the list of jobs is up to date."""
        self._just_gone.clear()
        self._fronts.clear()
        self.starts.is_timing = False

    def obstacle(self, id: int, terms: Terms) -> str:
        return "waits for a clash to be undone" if self.doomed else self.starts.obstacle(id, terms)

    def is_hopeless(self, id: int) -> bool:
        return self._undone[id] >= MOST_UNDONE

    def take(self, id: int, terms: Terms) -> str:
        """Note that the job goes to the pool, and return its `BatchJob.watch`."""
        self.in_pool[id] = terms
        self.starts.note_taken(id, terms)
        if terms.is_background:
            self._background.add(id)
        rivals = []
        for lane in terms.lanes:
            if lane.line in self.starts.in_turns:
                self._in_turn[id] = range(min(lane.first, self._in_turn.get(id, range(id, id)).start), lane.start)
            else:
                rivals.append(f"{lane.first}-{lane.start}")
            rivals.append(f"{lane.stop}-{lane.end}")
        if id in self._in_turn and len(self.in_pool) == 1:
            self._prune(terms)
        if self._remote:
            self._log_of(id, terms).create()
        return f"{id} {','.join(rivals) or '-'} {self.folder}/{terms.key}"

    # Judging

    def review(self, running: Sequence[Running], ended: Mapping[int, str | None], unused: Collection[int]) -> None:
        """Judge all that is new. `ended` has the output of each that failed, and `unused` those that never began."""
        self._fronts.clear()
        self._running = {each.id: each.started for each in running if each.id in self.in_pool}
        for id, began in self._running.items():
            self.starts.note_start(id, began)
        asked = sum(map(len, self._asking.values()))
        for id in [*self._running, *ended]:
            self._read(self._log_of(id, self.in_pool[id]), to_its_end=id in ended)
        if asked < sum(map(len, self._asking.values())):  # An answer must count all that came before its question.
            self._read_all()
        for id, output in ended.items():
            self._note_end(id, output)
        for id in [*ended, *unused]:
            self._note_gone(id, has_run=id in ended)
        self._settle_doubts()
        self._answer()
        self._undo_if_stopped()
        if ended:
            self._drop_copies()

    def _read_all(self) -> None:
        for id, terms in self.in_pool.items():
            self._read(self._log_of(id, terms))

    def _read(self, log: JobLog, *, to_its_end: bool = True) -> None:
        while (chunk := log.read(log.offset))[1] > log.offset:
            accesses, offset = chunk
            for access in accesses:
                if access.is_asked:
                    self._asking.setdefault(log.job, []).append(access)
                elif log.job not in self.doomed:
                    self._judge(access)
            self._index.add(accesses)
            for change in accesses if log.job in self.doomed else ():
                self._doom_users_of(change)
            log.offset = offset
            if not to_its_end:
                return

    def _judge(self, access: Access) -> bool:
        """Act on each clash that the access is part of. Returns whether its job should wait for its turn."""
        terms = self._terms[access.job]
        if access.kind == watch.TIMED_FOLDER and not access.is_asked:
            self.starts.note_named(access.job, terms)
        must_wait = False
        for other in self._index.conflicts(access):
            if access.job in self.doomed:
                break
            if other.job in self.doomed:
                self._doom_if_misled(access, other)
            elif not terms.lane_beside(self._terms[other.job]):
                self._mend_on_users_word(access, other)
            elif self._is_out_of_order(*sorted([access, other])):
                must_wait |= self._mend(access, other)
        return must_wait

    def _is_out_of_order(self, earlier: Access, later: Access) -> bool:
        lane = self._terms[earlier.job].lane_beside(self._terms[later.job])
        if not lane or (earlier.job in self._in_turn.get(later.job, ()) and earlier.job not in self.in_pool):
            return False
        end = partial(self._jobs.end_of, range(lane.start, lane.stop), self._background)
        return clashes.is_out_of_order(earlier, later, end, _MARGIN_BETWEEN_HOSTS if self._remote else _MARGIN)

    def _mend(self, access: Access, other: Access) -> bool:
        earlier, later = sorted([access, other])
        look, change = (other, access) if access.kind in CHANGES else (access, other)
        if look.kind in TESTS and change.kind == watch.MADE_FOLDER:
            self._doubts.append((look, change))
            return False
        if self._undone[access.job] < MOST_UNDONE // 4 and self._stagger(access, other):
            return False
        cause = self._take_turns(earlier, later)
        if later is access and access.is_asked and self._is_worth_keeping(access):
            self._held[access.job] = cause
            return True
        self._doom(later.job, cause)
        self._doom_if_misled(earlier, later)
        return False

    def _doom_if_misled(self, access: Access, undone: Access) -> None:
        """Doom a job that may have met a change that is to be undone."""
        if undone.is_asked or undone.kind not in CHANGES or undone.kind == watch.TIMED_FOLDER:
            return
        if not self._terms[access.job].lane_beside(self._terms[undone.job]):
            return
        if access.kind in TESTS and undone.kind in FOLDERS:  # That is a doubt.
            return
        if access.is_asked and undone.kind != watch.BOUND:  # Its clients may not be Python, and so cannot ask.
            return
        is_momentary = access.kind in TESTS + watch.LISTED
        last_use = access.time + _MARGIN if is_momentary else self._jobs.end_of(range(access.job, access.job + 1), ())
        if last_use > undone.time:
            self._doom(access.job, self._describe(access, undone))

    def _take_turns(self, earlier: Access, later: Access) -> str:
        lane = self._terms[later.job].lane_beside(self._terms[earlier.job])
        assert lane
        cause = self._describe(later, earlier)
        self._impose_turns(lane.line, cause)
        return cause

    def _impose_turns(self, line: int, cause: str) -> None:
        if line in self.starts.in_turns:
            return
        self.starts.in_turns.add(line)
        self._tell(
            f"{cause}. So they keep bash's order: what has gone ahead is undone and runs again, and the rest of the "
            f"passes or calls from line {line} take turns. {_FOR_SPEED}"
        )
        waiting = (id for id in self.in_pool if id not in self._running)
        self.unwanted.update(id for id in waiting if not self.starts.is_its_turn(self.in_pool[id]))

    def _is_worth_keeping(self, asked: Access) -> bool:
        """A job may wait for its turn for as long as it has worked, unless it keeps those before it from their GPUs."""
        worked = asked.time - self._running.get(asked.job, math.inf)
        is_stuck = time.monotonic() > self._stuck_since + _DEADLOCK_PATIENCE and asked.job == max(self._asking)
        if is_stuck:
            self._stuck_since = math.inf
        return worked > max(_LEAST_WORTH_KEEPING, time.time() - asked.time) and not is_stuck

    def _stagger(self, second: Access, first: Access) -> bool:
        """Start a job again later, if the two have only named a file by the same second. Returns whether they have."""
        began = self._running.get(second.job, math.inf)
        if began > second.time or not (second.kind in CHANGES and first.kind in CHANGES):
            return False
        if not watch.timed_part(second.path, began - 1, second.time):
            return False
        cause = self._describe(second, first)
        program = self._terms[second.job].program
        if program not in self.starts.staggered:
            self._tell(f"{cause}: its name is the time. So one starts again, and such jobs start a second apart.")
            self.unwanted.update(
                id for id in self.in_pool.keys() - self._running if self.in_pool[id].program == program
            )
        self.starts.stagger(program, 2 * (second.time - began) + 2)
        for job in [second.job] if second.is_asked else [second.job, first.job]:
            self._start_again(job, cause)
        return True

    def _mend_on_users_word(self, second: Access, first: Access) -> None:
        """Mend a clash between jobs that the user has put side by side: only in its first seconds, and only once."""
        kinds = WRITES + watch.TIMED_FOLDER + watch.BOUND
        began = self._running.get(second.job, 0)
        if first.job not in self._running or not (second.kind in kinds and first.kind in kinds):
            return
        if second.job in self.starts.restarted:
            if second.is_asked:
                self._tell_once("shared", f"{self._describe(second, first)}. They still run side by side, as asked.")
            return
        if second.time > began + watch.FIRST_SECONDS_OF_NAMES or self._stagger(second, first) or not second.is_asked:
            return
        cause = self._describe(second, first)
        if second.kind == watch.BOUND:
            self._wait_for_port(second.job, [first.job], cause)
        elif second.time < began + watch.FIRST_SECONDS and began < self._mended.setdefault(second.path, time.time()):
            self._tell_once("again", f"{cause}. So it starts again, once.")
            self.starts.not_before[second.job] = time.time() + 1
            self._start_again(second.job, cause)

    def _wait_for_port(self, id: int, holders: Sequence[int], cause: str) -> None:
        terms = self._terms[id]
        if holders := [each for each in holders if terms.is_background or each not in self._background]:
            self._tell_once("port", f"{cause}. So it starts again once that port is free. Use $GPULEASE_PORT instead.")
            self.starts.alone[id] = {terms.program, *(self._terms[each].program for each in holders)}
            self._start_again(id, cause)

    def _start_again(self, id: int, cause: str) -> None:
        self.starts.restarted.add(id)
        self._doom(id, cause)

    def _note_end(self, id: int, output: str | None) -> None:
        log = self._logs[id]
        if log.offset:
            log.note_end(sorted({each.path for each in self._index.of(id, APPENDS)}))
        if output is None or id in self.doomed:
            return
        if id in self._held:  # Such as by a timeout, its own or its other ranks'
            self._doom(id, self._held[id])
        elif id not in self.starts.restarted and _PORT_IN_USE.search(output):
            self._note_port_in_use(id)
        elif id not in self.starts.restarted and _EXISTS.search(output):
            self._note_folder_in_the_way(id)

    def _note_port_in_use(self, id: int) -> None:
        """Mend a clash over a port that native code has opened."""
        terms = self._terms[id]
        others = [each for each in self._running if each != id and self._terms[each].program == terms.program]
        cause = f"{self._jobs.name_of(id)} found its port in use"
        lanes = (terms.lane_beside(self._terms[each]) for each in self._running)
        if lane := next(filter(None, lanes), None):
            self._impose_turns(lane.line, cause)
            others = [each for each in self._running if each != id]
        if lane or time.time() < self._running.get(id, 0) + watch.FIRST_SECONDS_OF_NAMES:
            self._wait_for_port(id, others, cause)

    def _note_folder_in_the_way(self, id: int) -> None:
        """Mend a failure to make a folder that another job has just made."""
        for ours in self._index.of(id, FOLDERS)[-1:]:
            for theirs in self._index.at(ours.path, watch.MADE_FOLDER, but=id):
                has_raced = self._index.has_within(id, ours.path, watch.MISSED)
                if time.time() > ours.time + _JUST_BEFORE_FAILING:
                    return
                if has_raced:
                    self._start_again(id, self._describe(ours, theirs))
                elif theirs.job > id and self._terms[id].lane_beside(self._terms[theirs.job]):
                    self._doom(theirs.job, self._take_turns(ours, theirs))
                    self._start_again(id, self._describe(ours, theirs))

    def _settle_doubts(self) -> None:
        """A job that looks for a folder and then uses it shares it. One that does not may have gone by what it saw."""
        for look, made in self._doubts[:]:
            if look.job in self.in_pool or made.job in self.in_pool:
                continue
            self._doubts.remove((look, made))
            has = self._index.has_within
            if not has(look.job, look.path, WRITES + APPENDS + FOLDERS) and has(made.job, made.path, WRITES + APPENDS):
                cause = self._take_turns(*sorted([look, made]))
                for job in {look.job, max(look.job, made.job)}:
                    self._doom(job, cause)

    def _answer(self) -> None:
        is_stuck = self._asking and self._asking.keys() >= self._running.keys()
        self._stuck_since = min(self._stuck_since, time.monotonic()) if is_stuck else math.inf
        for id in sorted(self._asking):
            if id in self.doomed or id not in self._running:
                continue
            asked = self._asking[id]
            if id in self._held and self.starts.is_its_turn(self._terms[id]):
                asked = [each._replace(time=time.time()) for each in asked]
            waits = [self._judge(each) for each in asked]
            if not any(waits) and not self.doomed and self._logs[id].answer(str(self._logs[id].offset)):
                del self._asking[id]

    # Undoing

    def _doom(self, id: int, cause: str) -> None:
        """Doom a job, all that follows it and has begun, and those that have used its files."""
        if id in self.doomed:
            return
        followers = self._jobs.begun_followers(id, {*self.in_pool, *self._just_gone})
        for each in [id, *followers]:
            if each not in self.doomed:
                self.doomed[each] = self.newly_doomed[each] = cause
                self.unwanted.update({each} & self.in_pool.keys())
        for each in [id, *followers]:
            for change in self._index.of(each, WRITES + APPENDS + FOLDERS):
                self._doom_users_of(change)

    def _doom_users_of(self, change: Access) -> None:
        for user in self._index.conflicts(change) if change.kind in WRITES + APPENDS + FOLDERS else ():
            if user.job not in self.doomed:
                self._doom_if_misled(user, change)

    def confirm_stops(self) -> None:
        """End the doomed jobs that wait for an answer. The pool knows by now, and will not take that for a failure."""
        for id in self.doomed.keys() & self._logs.keys():
            if id not in self.unwanted and not self._logs[id].is_stopped:
                self._logs[id].answer(watch.STOP)

    def _undo_if_stopped(self) -> None:
        if self.doomed and self.doomed.keys().isdisjoint(self.in_pool):
            self._read_all()
        while self.doomed and self.doomed.keys().isdisjoint(self.in_pool):
            undo = Undo(self.folder, self._index, self._logs)
            logged = self.doomed.keys() & self._logs.keys()
            entangled = undo.entangled(logged)
            for id, path in entangled.items():
                self._doom(id, f"its lines in {path} cannot be told from those of a job that runs again")
            if entangled:
                continue
            undo.undo(logged, [each.path for asked in self._asking.values() for each in asked])
            for id in logged:
                self._index.forget(range(id, id + 1))
                self._logs.pop(id).delete()
            self._doubts = [pair for pair in self._doubts if logged.isdisjoint(each.job for each in pair)]
            self._undone.update(self.doomed.keys())
            self.newly_undone |= self.doomed
            self.doomed.clear()
            self._answer()
            return

    # Keeping track

    def _log_of(self, id: int, terms: Terms) -> JobLog:
        self._terms[id] = terms
        if id not in self._logs:
            self._logs[id] = JobLog(self.folder, terms.key, id)
        return self._logs[id]

    def _note_gone(self, id: int, *, has_run: bool) -> None:
        terms = self.in_pool.pop(id)
        self._just_gone.add(id)
        self._running.pop(id, None)
        self.starts.note_gone(id, terms, has_run=has_run)
        self._asking.pop(id, None)
        self._held.pop(id, None)
        self.unwanted.discard(id)
        log = self._logs.get(id)
        if log and id not in self.doomed and not (terms.lanes and log.offset):  # Nothing can doom it any more.
            if log.offset:
                self._index.forget(range(id, id + 1))
            if log.offset or self._remote:
                log.delete()
            del self._logs[id], self._terms[id]
            self._in_turn.pop(id, None)
        elif log:
            self._with_copies.add(id)

    def _drop_copies(self) -> None:
        """Free the room of what the jobs have overwritten that no earlier job can doom any more."""
        for id in sorted(self._with_copies):
            lanes = self._terms[id].lanes
            if id in self._logs and lanes and self._first_unfinished(lanes[0].first) < lanes[0].stop:
                return
            self._with_copies.remove(id)
            if id in self._logs and id not in self.doomed:
                self._logs[id].drop_copies()

    def _prune(self, terms: Terms) -> None:
        """Forget the passes before this job's, so that a long loop in turns compares each pass with none."""
        lane = terms.lanes[0]
        if self._first_unfinished(lane.first) >= lane.start > self._pruned:
            self._index.forget(range(max(lane.first, self._pruned), lane.start), but=APPENDS)
            self._pruned = lane.start

    def _first_unfinished(self, id: int) -> float:
        if id not in self._fronts:
            self._fronts[id] = self._jobs.first_unfinished(id, self._background)
        return self._fronts[id]

    def _describe(self, first: Access, second: Access) -> str:
        return clashes.describe(first, second, self._jobs.name_of)

    def _tell_once(self, topic: object, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._tell(text)
