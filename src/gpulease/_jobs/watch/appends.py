"""Where each job's lines lie in a file that several append to, and cutting them out in place.

A Python lists where each of its writes lands. Of other programs, only the file's size at their start and end is known.
"""

import json
import math
import os
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._host.child.site.gpulease_appends import WRITE_FORMAT
from gpulease._jobs.watch.index import APPENDS, TESTS
from gpulease._jobs.watch.logs import JobLog

CHUNK = 1 << 20
_CUTS = "cuts"  # What has been taken out of appended files, which has moved all behind it

Span = tuple[int, int]


class Appended(NamedTuple):
    """What one job has added to a file."""

    exact: dict[Span, int]  # In the order of its writes, each with its CRC-32
    windows: list[Span]  # What anyone added while it had the file open
    guessed: list[Span]  # Those of the windows in which it wrote without listing that
    tests: set[str]  # Whether it has found the file, or missed it, as kinds of record


class Appends:
    def __init__(self, folder: str) -> None:
        self._cuts_file = Path(folder, _CUTS)
        self._cuts: list[tuple[float, str, int, int]] = []
        with suppress(OSError, ValueError):
            self._cuts = [tuple(json.loads(line)) for line in self._cuts_file.read_text().splitlines()]

    def of(self, log: JobLog, path: str) -> Appended:
        own = [each for each in log if each.path == path]
        tests = {each.kind for each in own if each.kind in TESTS and not each.is_asked}
        writes: list[tuple[float, int, int, int]] = []
        if places := [place for place, each in enumerate(own) if each.kind == watch.SORTED]:
            latest, *own = own[places[-1] :]
            first, last, crc = json.loads(latest.detail)
            writes.append((latest.time, first, last, crc))
        lists = [log.saved(each.detail) for each in own if each.kind == watch.TRACKED]
        writes += (write for each in lists for write in _writes(each))
        exact = {(self._now(path, at, a), self._now(path, at, b)): crc for at, a, b, crc in writes if b > a}
        found = Appended(exact, [], [], tests)
        for place, start in enumerate(own):
            if start.kind in APPENDS:
                end = next((each for each in own[place:] if each.kind == watch.ENDED), None)
                stop = self._now(path, end.time, int(end.detail)) if end else size_of(path)
                found.windows.append((self._now(path, start.time, max(0, int(start.detail))), stop))
                if start.kind == watch.SHELL_APPENDED or not lists:
                    found.guessed.append(found.windows[-1])
        return found

    def cut(self, path: str, unwanted: list[Span]) -> None:
        """Take these parts out of a file in place, as others have it open."""
        with open(path, "r+b", buffering=0) as file:
            target = unwanted[0][0]
            for (_, source), (stop, _) in zip(unwanted, [*unwanted[1:], (math.inf, 0)], strict=True):
                while data := os.pread(file.fileno(), int(min(CHUNK, stop - source)), source):
                    source += len(data)
                    target += os.pwrite(file.fileno(), data, target)
            file.truncate(target)
        now = time.time()
        cuts = [(now, path, *span) for span in reversed(unwanted)]
        self._cuts += cuts
        with self._cuts_file.open("a") as file:
            file.writelines(f"{json.dumps(each)}\n" for each in cuts)

    def _now(self, path: str, then: float, offset: int) -> int:
        for when, where, start, stop in self._cuts:
            if where == path and when > then:
                offset -= max(0, min(offset, stop) - start)
        return offset


def without(spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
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


def size_of(path: str) -> int:
    with suppress(OSError):
        return os.path.getsize(path)
    return 0


def _writes(path: str) -> Iterator[tuple[float, int, int, int]]:
    with suppress(OSError):
        data = Path(path).read_bytes()
        yield from struct.iter_unpack(WRITE_FORMAT, data[: len(data) - len(data) % struct.calcsize(WRITE_FORMAT)])
