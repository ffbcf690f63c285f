"""What the watched jobs of one submission have done, and taking back the work of those that have lost a clash.

    a clash ──▶ its loser is doomed ──▶ stopped ──▶ undone ──▶ run again

With the loser go the jobs that follow it, and those that may have used its files or met its ports.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.store.progress import Progress
from gpulease._jobs.terms import Terms
from gpulease._jobs.watch import clashes
from gpulease._jobs.watch.index import APPENDS, CHANGES, FOLDERS, TESTS, WRITES, Index
from gpulease._jobs.watch.logs import Access, JobLog
from gpulease._jobs.watch.undo import Undo

_MARGIN, _MARGIN_BETWEEN_HOSTS = 0.05, 1  # Seconds by which a record may be ahead of what it records
_UNDOABLE = WRITES + APPENDS + FOLDERS


class Books:
    def __init__(self, folder: str, progress: Progress, *, remote: bool) -> None:
        self.folder = folder
        self.progress = progress
        self.remote = remote
        self.margin = _MARGIN_BETWEEN_HOSTS if remote else _MARGIN
        self.in_pool: dict[int, Terms] = {}
        self.running: dict[int, float] = {}  # Since when
        self.terms: dict[int, Terms] = {}  # Of those that have run, and have a log or may be doomed
        self.logs: dict[int, JobLog] = {}
        self.background: set[int] = set()
        self.doomed: dict[int, str] = {}  # Each with the cause, until it is undone
        self.times_undone: Counter[int] = Counter()
        self.newly_doomed: dict[int, str] = {}  # The feed empties these three.
        self.newly_undone: dict[int, str] = {}
        self.unwanted: set[int] = set()  # To be taken out of the pool
        self._just_gone: set[int] = set()  # Their results may not be in the list of jobs yet.
        self._fronts: dict[int, float] = {}
        self._with_copies: set[int] = set()
        self._pruned = 0

    @cached_property
    def index(self) -> Index:
        return Index()

    def close(self) -> None:
        if "index" in vars(self):
            self.index.close()

    def refresh(self, *, is_stored: bool) -> None:
        """Note that the list of jobs may have changed, and whether it has all results."""
        self._fronts.clear()
        if is_stored:
            self._just_gone.clear()

    def first_unfinished(self, id: int) -> float:
        """Return the first job from this one on that has not ended. Those in the background hold up nothing."""
        if id not in self._fronts:
            self._fronts[id] = self.progress.first_unfinished(id, self.background)
        return self._fronts[id]

    def describe(self, first: Access, second: Access) -> str:
        return clashes.describe(first, second, self.progress.name_of)

    def log_of(self, id: int, terms: Terms) -> JobLog:
        self.terms[id] = terms
        if id not in self.logs:
            self.logs[id] = JobLog(self.folder, terms.key, id)
        return self.logs[id]

    def note_gone(self, id: int) -> None:
        """Note that it has left the pool. Only a job in a lane can still be undone, so only its log is kept."""
        terms = self.in_pool.pop(id)
        self._just_gone.add(id)
        self.running.pop(id, None)
        self.unwanted.discard(id)
        if not (log := self.logs.get(id)) or id in self.doomed:
            return
        if terms.lanes and log.offset:
            self._with_copies.add(id)
            return
        if log.offset:
            self.index.forget(range(id, id + 1))
        if log.offset or self.remote:
            log.delete()
        del self.logs[id], self.terms[id]

    def drop_copies(self) -> None:
        """Free the room of what the jobs have overwritten that no earlier job can doom any more."""
        while self._with_copies:
            id = min(self._with_copies)
            if id in self.logs and id not in self.doomed:
                lane = self.terms[id].lanes[0]
                if self.first_unfinished(lane.first) < lane.stop:
                    return
                self.logs[id].drop_copies()
            self._with_copies.remove(id)

    def prune(self, terms: Terms) -> None:
        """Forget the passes before this job's, so that a long loop in turns compares each pass with none."""
        lane = terms.lanes[0]
        if self.first_unfinished(lane.first) >= lane.start > self._pruned:
            self.index.forget(range(max(lane.first, self._pruned), lane.start), but=APPENDS)
            self._pruned = lane.start

    def doom(self, id: int, cause: str) -> None:
        """Have the job stopped and undone, with its followers and those that may have met their changes."""
        if id in self.doomed:
            return
        jobs = [id, *self.progress.begun_followers(id, {*self.in_pool, *self._just_gone})]
        for each in set(jobs) - self.doomed.keys():
            self.doomed[each] = self.newly_doomed[each] = cause
            self.unwanted.update({each} & self.in_pool.keys())
        for each in jobs:
            self.doom_users_of(self.index.of(each, _UNDOABLE))

    def doom_users_of(self, accesses: Iterable[Access]) -> None:
        for change in (each for each in accesses if each.kind in _UNDOABLE + watch.BOUND):
            for user in self.index.conflicts(change):
                self.doom_if_misled(user, change)

    def doom_if_misled(self, access: Access, undone: Access) -> None:
        """Doom a job that may have met a change that is to be undone."""
        if access.job in self.doomed or not self.terms[access.job].lane_beside(self.terms[undone.job]):
            return
        if undone.is_asked or undone.kind not in CHANGES or undone.kind == watch.TIMED_FOLDER:
            return
        if access.kind in TESTS and undone.kind in FOLDERS:  # Most likely they only share it.
            return
        if access.is_asked and undone.kind != watch.BOUND:  # A port's clients may not be Python, and so cannot ask.
            return
        is_momentary = access.kind in TESTS + watch.LISTED
        end = access.time + self.margin if is_momentary else self.progress.end_of(range(access.job, access.job + 1))
        if end > undone.time:
            self.doom(access.job, self.describe(access, undone))

    def confirm_stops(self) -> None:
        """End the doomed jobs that wait for an answer. The pool knows by now, and will not take that for a failure."""
        for id in self.doomed.keys() & self.logs.keys():
            if id not in self.unwanted and not self.logs[id].is_stopped:
                self.logs[id].answer(watch.STOP)

    @property
    def can_undo(self) -> bool:
        return bool(self.doomed) and self.doomed.keys().isdisjoint(self.in_pool)

    def undo(self, asked_for: Iterable[str]) -> set[int]:
        """Undo the doomed jobs, and return them. It returns none if it finds that more must be stopped first."""
        undo = Undo(self.folder, self.index, self.logs)
        while entangled := undo.entangled(self.doomed.keys() & self.logs.keys()):
            for id, path in entangled.items():
                self.doom(id, f"its lines in {path} go together with those of a job that runs again")
            if not self.can_undo:
                return set()
        undone = set(self.doomed)
        undo.undo(undone & self.logs.keys(), asked_for)
        for id in undone & self.logs.keys():
            self.index.forget(range(id, id + 1))
            self.logs.pop(id).delete()
        self.times_undone.update(undone)
        self.newly_undone |= self.doomed
        self.doomed.clear()
        return undone
