"""Marks by which `resume` tells later whether the files that a call has read are still the same."""

import hashlib
import os
import stat
from contextlib import suppress
from functools import lru_cache

from gpulease._host.child.sources import file_state
from gpulease._host.child.state.reads import Files, Reads

_LARGEST_READ = 1 << 20  # Up to this size a file counts by its content, and above it by its time.
_OF_THE_SYSTEM = ("/etc/", "/usr/", "/lib", "/run/", os.path.expanduser("~/."))  # With the caches of libraries

Mark = tuple[int, int, str]  # A size, a time, and the digest of a small file
Marks = dict[str, Mark]

MISSING: Mark = (-1, 0, "")
OUTPUT: Mark = (-3, 0, "")  # Any file matches it, for other calls may add to it.
_UNSURE: Mark = (-2, 0, "")  # No file matches it.


def state_of(name: str) -> os.stat_result | None:
    try:
        return os.stat(name)
    except (OSError, ValueError):
        return None


def mark_of(name: str, state: os.stat_result) -> Mark:
    if state.st_size > _LARGEST_READ or not stat.S_ISREG(state.st_mode):
        return state.st_size, state.st_mtime_ns, ""
    return state.st_size, state.st_ctime_ns, _digest(name, state.st_ino, state.st_ctime_ns)


@lru_cache(maxsize=256)
def _digest(name: str, *_: int) -> str:
    with suppress(OSError), open(name, "rb") as file:
        return hashlib.sha256(file.read(_LARGEST_READ)).hexdigest()[:32]
    return ""


def still_holds(mark: Mark, name: str, state: os.stat_result) -> bool:
    size, time, digest = mark
    if size != state.st_size:
        return size == OUTPUT[0]
    if digest:
        return time == state.st_ctime_ns or digest == mark_of(name, state)[2]
    return time == state.st_mtime_ns


def marks_of_reads(files: Files) -> Marks:
    """Return the marks of what was read or looked for in vain. A file that has changed since matches none."""
    marks = {}
    for path, then in files.items():
        state = None if path.startswith(_OF_THE_SYSTEM) else state_of(path)
        if state and then:
            marks[path] = mark_of(path, state) if file_state(path) == then else _UNSURE
        elif not (state or then or path.startswith(_OF_THE_SYSTEM)):
            marks[path] = MISSING
    return marks


def marks_of_call(reads: Reads) -> Marks:
    outputs = {path: OUTPUT for path in reads.made() if not path.startswith(_OF_THE_SYSTEM) and file_state(path)}
    return outputs | marks_of_reads(reads.left_unchanged() | reads.so_far())


def short_name(path: str) -> str:
    """Return the path from the current folder if it lies below that, so that a project can be moved."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def changed_files(marks: Marks) -> list[str]:
    return [name for name, mark in marks.items() if (state := state_of(name)) and not still_holds(mark, name, state)]


def visible(marks: Marks) -> Marks:
    """Return the marks under short names, without the files that only a worker's own disk has."""
    return {short_name(path): mark for path, mark in marks.items() if (mark == MISSING) == (not state_of(path))}
