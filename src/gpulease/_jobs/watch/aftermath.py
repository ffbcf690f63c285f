"""When what jobs have left side by side is put into bash's order: their appended lines, and their files' times."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

from gpulease._jobs.terms import Lane, Terms
from gpulease._jobs.watch.appends import size_of
from gpulease._jobs.watch.books import Books
from gpulease._jobs.watch.clashes import shown
from gpulease._jobs.watch.index import APPENDS
from gpulease._jobs.watch.logs import Access, remove
from gpulease._jobs.watch.sorting import CannotSort, finish_sorting, sort_lines
from gpulease._jobs.watch.times import order_times

_LARGEST_SPARE_COPY = 1 << 20


@dataclass
class _Appenders:
    """The jobs whose lines in one file are yet to be sorted."""

    jobs: set[int]
    first: int
    last: int
    lanes: tuple[Lane, ...]  # Of the last

    def add(self, id: int, lanes: tuple[Lane, ...]) -> None:
        self.jobs.add(id)
        self.first = min(self.first, id)
        if id > self.last:
            self.last, self.lanes = id, lanes

    @property
    def awaited(self) -> range:
        """The jobs that must end first: those up to the last, of the innermost loop that has them all."""
        starts = (lane.first for lane in self.lanes if lane.first <= self.first)
        return range(max(starts, default=self.first), self.last + 1)


class Aftermath:
    def __init__(self, books: Books, tell: Callable[[str], object]) -> None:
        self._books = books
        self._tell = tell
        self._appenders: dict[str, _Appenders] = {}  # By file
        self._unsorted: set[str] = set()  # The files that have several, and news
        self._untimed: set[range] = set()  # The jobs of each outermost loop, and of inner ones that a job follows
        self._told: set[str] = set()
        with suppress(OSError):
            finish_sorting(books.folder)

    def note_taken(self, terms: Terms) -> None:
        followed = (inner for outer, inner in pairwise(terms.lanes) if inner.end < outer.stop)
        self._untimed.update(range(lane.first, lane.end) for lane in (*terms.lanes[:1], *followed))

    def note_end(self, id: int) -> None:
        """Free the room of the job's large copies, where no other job has appended."""
        for access in self._books.index.of(id, APPENDS) if self._appenders else ():
            copy = self._books.logs[id].copy_of(access.path)
            if access.path not in self._unsorted and size_of(copy) > _LARGEST_SPARE_COPY:
                remove(copy)

    def note(self, access: Access) -> None:
        if access.kind in APPENDS and (lanes := self._books.terms[access.job].lanes):
            appenders = self._appenders.setdefault(access.path, _Appenders(set(), access.job, access.job, lanes))
            appenders.add(access.job, lanes)
            if len(appenders.jobs) > 1:
                self._unsorted.add(access.path)

    def catch_up(self, succeeded: Collection[int], read_all: Callable[[], None]) -> None:
        """Order what no job will add to before another may look. `succeeded` are not yet stored as that."""
        books = self._books
        if books.doomed or not (self._unsorted or self._untimed):
            return
        fronts: dict[int, float] = {}

        def have_ended(jobs: range) -> bool:
            if jobs.start not in fronts:
                fronts[jobs.start] = books.progress.first_unfinished(jobs.start, {*books.background, *succeeded})
            return fronts[jobs.start] >= jobs.stop

        if due := [path for path in self._unsorted if have_ended(self._appenders[path].awaited)]:
            read_all()  # One in the pool may just have begun to append.
        for path in due if not books.doomed else ():
            appenders = self._appenders[path]
            if appenders.jobs.isdisjoint(books.in_pool) and have_ended(appenders.awaited):
                self._unsorted.remove(path)
                self._sort(path, sorted(appenders.jobs & books.logs.keys()))
                if have_ended(range(appenders.lanes[0].first, appenders.last)):  # No lines can come between these.
                    del self._appenders[path]
        for jobs in sorted(filter(have_ended, self._untimed), key=len):
            self._untimed.remove(jobs)
            for id in order_times(books.index, jobs, books.progress.end_of) & books.logs.keys():
                books.logs[id].note_end([])  # Or undoing it would take the new times for somebody's edits.

    def _sort(self, path: str, ids: list[int]) -> None:
        books = self._books
        try:
            sort_lines(books.folder, path, [books.logs[id] for id in ids])
        except (CannotSort, OSError) as error:
            if path not in self._told:
                self._told.add(path)
                cause = getattr(error, "strerror", None) or error
                self._tell(
                    f"The lines of {shown(path)} are in the order in which they came, not that of the passes: {cause}. "
                    "Give each pass a file of its own, or put 'wait' at the end of the loop's body."
                )
