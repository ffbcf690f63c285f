"""Marks by which `resume` tells later whether the files that a call has read are still the same."""

import hashlib
import os
import stat
from contextlib import suppress
from functools import lru_cache

from gpulease._host.child.sources import file_state
from gpulease._host.child.state.reads import Files, Reads

_LARGEST_READ = 1 << 20  # Up to this size a file counts by its content. Above it, by its time and by samples.
_SAMPLES = 16
_SAMPLE_SIZE = 1 << 12
_HOME = os.path.expanduser("~/")
_OF_THE_SYSTEM = (
    *("/etc/", "/run/", "/lib/", "/lib64/"),
    *(f"/usr/{each}/" for each in ("bin", "include", "lib", "lib64", "local/bin", "local/lib")),
    *("/usr/local/cuda", "/usr/share/fonts/", "/usr/share/locale/", "/usr/share/zoneinfo/"),
)
_CACHES = (".cache/", ".cupy/", ".local/lib/", ".local/state/", ".nv/", ".triton/")
_CREDENTIALS = (".aws/", ".azure/", ".config/gcloud/", ".docker/", ".kube/", ".netrc", ".ssh/")
_NO_INPUTS = (*_OF_THE_SYSTEM, *(_HOME + each for each in (*_CACHES, *_CREDENTIALS)))  # They change by themselves.
_INPUTS_AMONG_THOSE = ("/run/media/", f"{_HOME}.cache/huggingface/hub/models--", f"{_HOME}.cache/torch/hub/")

Mark = tuple[
    int, int, str
]  # A size, a time, and a digest. With a digest the time is of the inode, else of the content.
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
    if not stat.S_ISREG(state.st_mode):
        return state.st_size, state.st_mtime_ns, ""
    digest = _digest(name, state.st_size, state.st_mtime_ns, state.st_ino, state.st_ctime_ns)
    return state.st_size, state.st_ctime_ns, digest


@lru_cache(maxsize=256)
def _digest(name: str, size: int, modified: int, *_: int) -> str:
    """Return the digest of a file. A large one's time alone would not do, since archives may give all the same."""
    with suppress(OSError), open(name, "rb") as file:
        if size <= _LARGEST_READ:
            parts = [file.read(_LARGEST_READ)]
        else:
            places = ((size - _SAMPLE_SIZE) * number // _SAMPLES for number in range(_SAMPLES + 1))
            parts = [str(modified).encode(), *(os.pread(file.fileno(), _SAMPLE_SIZE, each) for each in places)]
        return hashlib.sha256(b"".join(parts)).hexdigest()[:32]
    return f"unread, of {modified}"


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
    for path in filter(_counts, files):
        then = files[path]
        state = state_of(path)
        if state and then:
            marks[path] = mark_of(path, state) if file_state(path) == then else _UNSURE
        elif not (state or then):
            marks[path] = MISSING
    return marks


def marks_of_call(reads: Reads) -> Marks:
    outputs = {path: OUTPUT for path in reads.made() if _counts(path) and file_state(path)}
    return outputs | marks_of_reads(reads.left_unchanged() | reads.so_far())


def _counts(path: str) -> bool:
    return not path.startswith(_NO_INPUTS) or path.startswith(_INPUTS_AMONG_THOSE)


def short_name(path: str) -> str:
    """Return the path from the current folder if it lies below that, so that a project can be moved."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def changed_files(marks: Marks) -> list[str]:
    return [name for name, mark in marks.items() if (state := state_of(name)) and not still_holds(mark, name, state)]


def visible(marks: Marks) -> Marks:
    """Return the marks under short names, without the files that only a worker's own disk has."""
    return {short_name(path): mark for path, mark in marks.items() if (mark == MISSING) == (not state_of(path))}
