"""What the unwatched programs that Pythons start may have done, beyond what `gpulease_programs` tells."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.books import Books
from gpulease._jobs.watch.index import CHANGES, WRITES
from gpulease._jobs.watch.logs import Access

_NEEDS = watch.READ + watch.REMOVED + watch.MISSED


def writes_behind(books: Books, accesses: Iterable[Access]) -> Iterator[Access]:
    """Yield a write for each file that a job needs, and that an unwatched program of its pass seems to have made."""
    needs = [each for each in accesses if each.kind in _NEEDS] if books.index.has_unwatched else []
    removed = [each.path for each in needs if each.kind == watch.REMOVED]  # Logs are read in any order.
    for access in needs + [each for path in removed for each in books.index.at(path, watch.READ + watch.MISSED)]:
        ran = _maker_of(books, access) if books.terms[access.job].lanes else None
        if ran and ran.job not in books.doomed and not books.index.has_within(ran.job, access.path, CHANGES):
            yield Access(ran.job, watch.REPLACED, ran.time, watch.UNSEEN, access.path)


def _maker_of(books: Books, access: Access) -> Access | None:
    """Return the program that ran when the file last changed, or that had begun when another pass took it away."""
    terms = books.terms[access.job]
    start = terms.lanes[0].start
    for removal in books.index.at(access.path, watch.REMOVED):
        ran = books.index.unwatched(range(start, access.job + 1), 0, removal.time)
        if ran and terms.lane_beside(books.terms[removal.job]):
            return ran
    if access.kind == watch.MISSED or access.job == start:
        return None
    is_saved = access.kind == watch.REMOVED and access.detail not in ("", watch.UNSAVED, watch.UNSEEN)
    with suppress(OSError):
        modified = os.stat(books.logs[access.job].saved(access.detail) if is_saved else access.path).st_mtime
        return books.index.unwatched(range(start, access.job), modified - books.margin, modified + books.margin)
    return None


def doom_unwatched(books: Books) -> None:
    """Doom the jobs whose programs may have met what is to be undone, which they would show too late or never.

    What an unseen write has replaced is lost, so each pass that was under way must make its own file again.
    """
    checked: set[int] = set()
    while jobs := books.doomed.keys() - checked:
        checked |= jobs
        changes = [each for id in jobs for each in books.index.of(id, WRITES)]
        for change in changes:
            for named in books.index.at(change.path, watch.NAMED):
                books.doom_if_misled(named, change)
        unseen = [each for each in changes if each.detail.endswith(watch.UNSEEN)]
        firsts = {each.job: each for each in sorted(unseen, key=lambda each: -each.time)}
        for ran in {each.job: each for each in books.index.at("", watch.RAN_UNWATCHED)}.values() if unseen else ():
            for change in firsts.values():
                lane = books.terms[ran.job].lane_beside(books.terms[change.job])
                if lane and books.progress.end_of(range(lane.start, lane.stop), books.background) > change.time:
                    books.doom(ran.job, books.describe(ran, change))


def losses(books: Books) -> Iterator[str]:
    """Yield the files that a doomed job's program was given and has changed, and that will not be restored."""
    for id in books.doomed:
        named = {each.path for each in books.index.of(id, watch.NAMED)}
        firsts = {each.path: each for each in sorted(books.index.of(id, WRITES), key=lambda each: -each.time)}
        for path in named & firsts.keys():
            kind, detail = firsts[path].kind, firsts[path].detail
            is_left = detail == watch.UNSEEN or (detail.endswith(watch.UNSEEN) and books.index.is_input(path))
            if kind != watch.CREATED and is_left:
                yield path
