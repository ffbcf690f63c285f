"""Giving files the order in time that bash would have, for what goes by the latest file, as `ls -t` does."""

import glob
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.index import APPENDS, WRITES, Index
from gpulease._jobs.watch.logs import Access

CLOCK_SLACK = 2  # Seconds by which a file system's clock may differ
_MOST_SEARCHED = 10_000  # Files below one name
_STEP_NS = 1000
_TICK = 0.01  # Of the kernel's clock for files
_MOST_TOLD_APART = 20  # Jobs, from the last
_CHANGES = WRITES + APPENDS + watch.MADE_FOLDER


def order_times(index: Index, jobs: range, end_of: Callable[[range], float]) -> set[int]:
    """Make each job's files newer than those of the jobs before it. Times only rise, and no more than they must.

    That also sets the time of a file's last change of status, so all files after such a one are touched too.
    Returns the jobs whose files are.
    """
    seen: set[str] = set()
    searched: set[str] = set()
    owned = []  # The files that each job was the last to change, from the last job to the first
    for id in reversed(jobs):
        changes = index.of(id, _CHANGES)
        paths = {*(each.path for each in changes), *map(_folder_changed_by, changes)} - {""}
        names = [each for each in index.of(id, watch.NAMED) if not each.detail and each.path not in searched]
        searched.update(each.path for each in names)
        if names:
            paths.update(_written_unseen(index, names, end_of(range(id, id + 1))))
        if paths := paths - seen:
            seen |= paths
            owned.append((id, min(each.time for each in changes + names), paths))
    latest = 0
    touched: set[int] = set()
    while owned:
        id, began, paths = owned.pop()
        if touched and len(owned) < _MOST_TOLD_APART:
            time.sleep(_TICK)
        previous = 0
        for modified, accessed, path in sorted(_times_since(began, paths)):
            latest = latest if modified == previous else max(latest + _STEP_NS, modified)
            previous = modified
            if touched or latest != modified:
                touched.add(id)
                with suppress(OSError):
                    os.utime(path, ns=(accessed, latest), follow_symlinks=False)
    return touched


def tell_times_apart(paths: Iterable[str]) -> None:
    """Make each newer than the one before. Set-up makes in one tick of the clock what bash makes jobs apart."""
    latest = 0
    for modified, accessed, path in _times_since(0, paths):
        latest = max(latest + _STEP_NS, modified)
        if latest != modified:
            with suppress(OSError):
                os.utime(path, ns=(accessed, latest))


def restore_folder_times(index: Index, undone: Collection[int]) -> None:
    """Give the folders that these jobs have changed the times that they would have without them."""
    records = sorted((each for id in undone for each in index.of(id, watch.FOLDER_TIME)), key=lambda each: -each.time)
    for folder, first in {each.path: each for each in records}.items():
        others = {each.job for each in index.at(folder, watch.FOLDER_TIME)}.difference(undone)
        changes = (each for id in others for each in index.of(id, _CHANGES) if _folder_changed_by(each) == folder)
        modified = max([int(first.detail), *(int(each.time * 1e9) for each in changes if each.time > first.time)])
        with suppress(OSError):
            os.utime(folder, ns=(os.stat(folder).st_atime_ns, modified))


def _written_unseen(index: Index, names: Iterable[Access], ended: float) -> Iterator[str]:
    """Yield what has changed during a job, with no record, at or below these names. `a` also stands for `a.gz`."""
    for name in names:
        patterns = (glob.escape(name.path) + ending for ending in ("", ".*", "/**"))
        paths = (os.path.normpath(path) for each in patterns for path in glob.iglob(each, recursive=True))
        for modified, _, path in _times_since(name.time, islice(paths, _MOST_SEARCHED)):
            if modified / 1e9 < ended + CLOCK_SLACK and not index.at(path, _CHANGES):
                yield path


def _folder_changed_by(change: Access) -> str:
    keeps_entries = change.kind == watch.REPLACED or (change.kind in APPENDS and change.detail != "-1")
    return "" if keeps_entries else os.path.dirname(change.path)


def _times_since(began: float, paths: Iterable[str]) -> Iterator[tuple[int, int, str]]:
    """Yield when each was modified and accessed. A time that the job has set itself, as `cp -p` does, is left out."""
    for path in paths:
        with suppress(OSError):
            status = os.lstat(path)
            if began - CLOCK_SLACK < status.st_mtime < time.time() + CLOCK_SLACK:
                yield status.st_mtime_ns, status.st_atime_ns, path
