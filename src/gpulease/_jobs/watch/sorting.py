"""Putting what jobs have appended to one file side by side into bash's order, in place.

The part of the file keeps its length, so others may append meanwhile. Its new content is first written to the folder
of records, from where the next engine finishes the work if this one is killed.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.appends import CHUNK, Appended, Appends, Span, size_of, without
from gpulease._jobs.watch.logs import JobLog, remove

_PENDING = "sorted"
_NUMBER = re.compile(rb"""(^|[\s,;=:|"])-?\d""")
_UNKNOWN_WRITER = "it is not known which wrote each"


class CannotSort(Exception):
    pass


class Piece(NamedTuple):
    file: str
    start: int
    stop: int


def sort_lines(folder: str, path: str, logs: Sequence[JobLog]) -> None:
    """Sort the lines of these jobs, which have ended and are in bash's order. Raises if that would be a guess."""
    appends = Appends(folder)
    appended = {log.job: appends.of(log, path) for log in logs}
    hulls = [_hull(spans) for each in appended.values() if (spans := _all_spans(each))]
    if all(earlier[1] <= later[0] for earlier, later in pairwise(hulls)):
        return
    start, stop = _hull(hulls)
    if stop > size_of(path):
        raise CannotSort("something else has changed it")
    copies = {log.job: log.copy_of(path) for log in logs if size_of(log.copy_of(path))}
    pieces = _pieces(path, appended, copies) or _pieces(path, appended, {})
    if not pieces:
        raise CannotSort(_UNKNOWN_WRITER)
    if not start:
        _keep_header(path, pieces, appended)
    pending = Path(folder, f"{_PENDING}~")
    places = []
    with pending.open("wb") as file:
        file.write(f"{json.dumps([path, start, stop])}\n".encode())
        for log in logs:
            end, crc = start, 0
            for chunk in _chunks(pieces[log.job]):
                end += file.write(chunk)
                crc = zlib.crc32(chunk, crc)
            places.append((start, end, crc))
            start = end
        file.flush()
        os.fsync(file.fileno())
    pending.rename(Path(folder, _PENDING))
    for log, place in zip(logs, places, strict=True):
        log.add(watch.SORTED, path, json.dumps(place))
        remove(log.copy_of(path))
    finish_sorting(folder)


def finish_sorting(folder: str) -> None:
    pending = Path(folder, _PENDING)
    with suppress(FileNotFoundError), pending.open("rb") as source:
        path, start, stop = json.loads(source.readline())
        if stop <= size_of(path):
            with open(path, "r+b") as target:
                target.seek(start)
                shutil.copyfileobj(source, target)
    pending.unlink(missing_ok=True)


def _all_spans(appended: Appended) -> list[Span]:
    return [(start, stop) for start, stop in [*appended.exact, *appended.windows] if stop > start]


def _hull(spans: Sequence[Span]) -> Span:
    return min(start for start, _ in spans), max(stop for _, stop in spans)


def _pieces(path: str, appended: Mapping[int, Appended], copies: Mapping[int, str]) -> dict[int, list[Piece]] | None:
    """Return what each job has written, unless some bytes in between are not accounted for."""
    exact = {span: crc for job, each in appended.items() if job not in copies for span, crc in each.exact.items()}
    with open(path, "rb", buffering=0) as file:
        if any(zlib.crc32(os.pread(file.fileno(), b - a, a)) != crc for (a, b), crc in exact.items() if b - a < CHUNK):
            raise CannotSort("something else has changed it")
    spans = {job: list(each.exact) for job, each in appended.items() if job not in copies}
    rest = without([_hull([span for each in appended.values() for span in _all_spans(each)])], exact)
    if rest:
        for job, own in _written_alone(appended, rest):
            if job not in copies and _is_whole_lines(path, own):
                spans[job] = sorted([*spans[job], own])
        rest = without(rest, (span for own in spans.values() for span in own))
    pieces = {job: [Piece(path, *span) for span in own] for job, own in spans.items()}
    pieces |= {job: [Piece(copy, 0, size_of(copy))] for job, copy in copies.items()}
    is_complete = _tally(Piece(path, *span) for span in rest) == _tally(pieces[job][0] for job in copies)
    return pieces if is_complete else None


def _written_alone(appended: Mapping[int, Appended], rest: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    """Yield the parts of `rest` that were written while only one job had the file open, each with that job."""
    spans = [(job, span) for job, each in appended.items() for span in each.windows] + [(0, span) for span in rest]
    steps = [(edge, job, step) for job, (a, b) in spans if b > a for edge, step in ((a, 1), (b, -1))]
    counts: dict[int, int] = {}
    position = 0
    for edge, job, step in sorted(steps):
        if edge > position and len(counts) == 2 and 0 in counts:
            yield max(counts), (position, edge)
        position = edge
        counts[job] = counts.get(job, 0) + step
        if not counts[job]:
            del counts[job]


def _is_whole_lines(path: str, span: Span) -> bool:
    """No checksum says that the file is as it was, so at least no line may be torn."""
    return all(b"".join(_chunks([Piece(path, edge - 1, edge)])) == b"\n" for edge in span if edge)


def _tally(pieces: Iterable[Piece]) -> tuple[int, int]:
    """Return the length and a sum of the bytes, neither of which depends on their order."""
    length, checksum = 0, 1
    for chunk in _chunks(pieces):
        length += len(chunk)
        checksum = zlib.adler32(chunk, checksum)
    return length, checksum & 0xFFFF


def _keep_header(path: str, pieces: dict[int, list[Piece]], appended: Mapping[int, Appended]) -> None:
    """Give the first job the header that another has written, as that came first and found none."""
    writers = sorted(job for job, own in pieces.items() if own)
    missed = [job for job in writers if watch.MISSED in appended[job].tests]
    at_top = (job for job in writers if pieces[job][0][:2] == (path, 0))
    writer = next(at_top, None) or min(missed, default=0)
    if not missed or writer == writers[0]:
        return
    lines = next(_chunks(pieces[writer])).splitlines(keepends=True)
    if any(b"\0" in line for line in lines):
        raise CannotSort("it may have a header, and is not text")
    peers = (job for job in pieces if job != writer and watch.FOUND in appended[job].tests)
    counts = {_count_lines(pieces[job]) for job in peers}
    count = _count_lines(pieces[writer]) - counts.pop() if len(counts) == 1 else -1
    if count < 0:
        count = max(1, len(list(takewhile(lambda line: not _NUMBER.search(line), lines))))
    left = sum(map(len, lines[:count]))
    header = []
    while left:
        file, start, stop = pieces[writer].pop(0)
        end = min(stop, start + left)
        header.append(Piece(file, start, end))
        pieces[writer][:0] = [Piece(file, end, stop)] * (end < stop)
        left -= end - start
    pieces[writers[0]][:0] = header


def _count_lines(pieces: Iterable[Piece]) -> int:
    return sum(chunk.count(b"\n") for chunk in _chunks(pieces))


def _chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Yield the content. Small pieces are joined."""
    data = bytearray()
    for name, group in groupby(pieces, lambda piece: piece.file):
        with open(name, "rb", buffering=0) as file:
            for _, start, stop in group:
                for offset in range(start, stop, CHUNK):
                    data += os.pread(file.fileno(), min(CHUNK, stop - offset), offset)
                    if len(data) >= CHUNK:
                        yield bytes(data)
                        data.clear()
    yield bytes(data)
