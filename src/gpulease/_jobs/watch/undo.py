"""Taking back what jobs have done to files, so that they can run again as if for the first time.

Appended lines are cut out of their file in place. A Python lists where each of its writes lands; of other programs,
only the file's size at their start and end is known, so all jobs whose lines may lie in that span are undone together.
"""

import json
import math
import os
import shutil
import struct
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._host.child.site.gpulease_audit import WRITE_FORMAT
from gpulease._jobs.watch.index import APPENDS, CREATIONS, FOLDERS, WRITES, Index
from gpulease._jobs.watch.logs import Access, JobLog, remove

_CUTS = "cuts"  # What has been taken out of appended files, which has moved all behind it
_SLACK = 2  # Seconds by which a file system's clock may be ahead
_CHUNK = 1 << 20

Span = tuple[int, int]


class Undo:
    def __init__(self, folder: str, index: Index, logs: Mapping[int, JobLog]) -> None:
        self._index = index
        self._logs = logs
        self._cuts_file = Path(folder, _CUTS)
        self._cuts: list[tuple[float, str, int, int]] = []
        with suppress(OSError, ValueError):
            self._cuts = [tuple(json.loads(line)) for line in self._cuts_file.read_text().splitlines()]

    def entangled(self, jobs: Collection[int]) -> dict[int, str]:
        """Return the other jobs whose lines in a file depend on those of these jobs, each with that file.

        Either the lines cannot be told apart, or the others have seen that the file had its header.
        """
        found: dict[int, str] = {}
        for path in self._appended_by(jobs):
            spans = self._spans(path)
            exact = [span for listed, _ in spans.values() for span in listed]
            doubtful = _without((span for job in jobs if job in spans for span in spans[job][1]), exact)
            starts = (
                start for job in jobs if job in spans for each in spans[job] for start, stop in each if stop > start
            )
            if 0 in starts or any(each.job in jobs and each.detail == "-1" for each in self._index.at(path, APPENDS)):
                found |= {each.job: path for each in self._index.at(path, watch.FOUND) if each.job not in jobs}
            for job, (_, guessed) in spans.items():
                if job not in jobs and _without(doubtful, guessed) != doubtful:
                    found[job] = path
        return found

    def undo(self, jobs: Collection[int], asked_for: Iterable[str]) -> None:
        """Undo the jobs, whose processes are gone. What others have changed since stays, as do their folders."""
        accesses = [each for job in jobs for each in self._logs[job] if not each.is_asked]
        ends = {each.job: each.time for each in accesses}
        changes = [each for each in accesses if each.kind in WRITES + watch.MADE_FOLDER]
        latest: defaultdict[str, float] = defaultdict(float)
        for change in changes:
            latest[change.path] = max(latest[change.path], ends[change.job])
        kept = {path for path, end in latest.items() if _changed_at(path) > end + _SLACK}
        above = {str(folder) for path in asked_for for folder in Path(path).parents}
        kept.update(each.path for each in changes if each.kind == watch.MADE_FOLDER and each.path in above)
        full_folders = []
        for change in sorted(changes, key=lambda each: -each.time):
            if change.path not in kept and not self._is_needed(change, jobs):
                try:
                    self._take_back(change)
                except OSError:
                    full_folders += [change.path] if change.kind == watch.MADE_FOLDER else []
        for path in self._appended_by(jobs):
            with suppress(OSError):
                self._take_out(path, jobs)
        for path in sorted(full_folders, reverse=True):  # They may have held only appended files, such as a log.
            with suppress(OSError):
                os.rmdir(path)

    def _is_needed(self, change: Access, jobs: Collection[int]) -> bool:
        """Return whether a job that goes on counts on the folder, or has changed the file later."""
        if change.kind == watch.MADE_FOLDER:
            kinds = FOLDERS + watch.FOUND + watch.MISSED + WRITES + APPENDS
            users = [*self._index.at(change.path, kinds), *self._index.below(change.path, kinds)]
        else:
            users = [each for each in self._index.at(change.path, WRITES) if each.time > change.time]
        return any(each.job not in jobs for each in users)

    def _take_back(self, change: Access) -> None:
        saved = self._logs[change.job].saved(change.detail)
        if change.kind == watch.MADE_FOLDER:
            os.rmdir(change.path)
        elif change.kind in CREATIONS:
            remove(change.path)
        elif change.detail and os.path.lexists(saved):
            os.makedirs(os.path.dirname(change.path), exist_ok=True)
            if change.kind == watch.REMOVED_TREE and os.path.isdir(change.path):
                _merge(saved, change.path)
            elif saved.endswith(watch.IN_PLACE):
                shutil.copy2(saved, change.path)
            else:
                remove(change.path)
                shutil.move(saved, change.path)

    def _appended_by(self, jobs: Collection[int]) -> set[str]:
        return {each.path for job in jobs for each in self._index.of(job, APPENDS)}

    def _spans(self, path: str) -> dict[int, tuple[list[Span], list[Span]]]:
        """Return, by job, what it is known to have written, and what was added while it may have been writing."""
        spans = {}
        for job in {each.job for each in self._index.at(path, APPENDS)}:
            log = self._logs[job]
            own = [each for each in log if each.path == path]
            lists = [log.saved(each.detail) for each in own if each.kind == watch.TRACKED]
            exact = [(self._now(path, at, a), self._now(path, at, b)) for each in lists for at, a, b in _writes(each)]
            guessed = []
            for place, start in enumerate(own):
                if start.kind == watch.SHELL_APPENDED or (start.kind == watch.APPENDED and not lists):
                    end = next((each for each in own[place:] if each.kind == watch.ENDED), None)
                    stop = self._now(path, end.time, int(end.detail)) if end else _size(path)
                    guessed.append((self._now(path, start.time, max(0, int(start.detail))), stop))
            spans[job] = exact, guessed
        return spans

    def _now(self, path: str, then: float, offset: int) -> int:
        for when, where, start, stop in self._cuts:
            if where == path and when > then:
                offset -= max(0, min(offset, stop) - start)
        return offset

    def _take_out(self, path: str, jobs: Collection[int]) -> None:
        spans = self._spans(path)
        others = [span for job, (exact, _) in spans.items() if job not in jobs for span in exact]
        unwanted = _without((span for job in jobs if job in spans for each in spans[job] for span in each), others)
        if unwanted and unwanted[-1][1] <= _size(path):  # Else somebody has replaced it.
            when = _cut(path, unwanted)
            cuts = [(when, path, *span) for span in reversed(unwanted)]
            self._cuts += cuts
            with self._cuts_file.open("a") as file:
                file.writelines(f"{json.dumps(each)}\n" for each in cuts)
        was_made = any(each.detail == "-1" for each in self._index.at(path, APPENDS))
        if was_made and not _size(path) and spans.keys() <= set(jobs):
            os.unlink(path)


def _cut(path: str, unwanted: list[Span]) -> float:
    """Take these parts out of a file in place, as others have it open. Returns the time of that."""
    with open(path, "r+b", buffering=0) as file:
        target = unwanted[0][0]
        for (_, source), (stop, _) in zip(unwanted, [*unwanted[1:], (math.inf, 0)], strict=True):
            while data := os.pread(file.fileno(), int(min(_CHUNK, stop - source)), source):
                source += len(data)
                target += os.pwrite(file.fileno(), data, target)
        file.truncate(target)
    return time.time()


def _without(spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """Return what lies in some span and in none of the others, in order."""
    steps = [(edge, step, 0) for start, stop in spans for edge, step in ((start, 1), (max(start, stop), -1))]
    steps += ((edge, 0, step) for start, stop in others for edge, step in ((start, 1), (max(start, stop), -1)))
    left: list[Span] = []
    inside = covered = position = 0
    for edge, ours, theirs in sorted(steps):
        if inside and not covered and edge > position:
            left.append((left.pop()[0] if left and left[-1][1] == position else position, edge))
        inside += ours
        covered += theirs
        position = edge
    return left


def _writes(path: str) -> Iterator[tuple[float, int, int]]:
    with suppress(OSError):
        data = Path(path).read_bytes()
        yield from struct.iter_unpack(WRITE_FORMAT, data[: len(data) - len(data) % struct.calcsize(WRITE_FORMAT)])


def _merge(saved: str, folder: str) -> None:
    """Put back what a folder has lost."""
    for name in os.listdir(saved):
        if not os.path.lexists(f"{folder}/{name}"):
            shutil.move(f"{saved}/{name}", f"{folder}/{name}")
        elif os.path.isdir(f"{saved}/{name}") and not os.path.islink(f"{saved}/{name}"):
            _merge(f"{saved}/{name}", f"{folder}/{name}")


def _changed_at(path: str) -> float:
    with suppress(OSError):
        return os.lstat(path).st_mtime
    return 0


def _size(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0
