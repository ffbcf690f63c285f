"""Finding and ending all descendants of this process, however they detached themselves."""

import ctypes
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
TASK_OOM_SCORE = 500  # So that a task goes before the processes that watch it
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none leaves the tree."""
    _prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def die_with_parent(signal_number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, *map(ctypes.c_ulong, (signal_number, 0, 0, 0)))


def set_oom_score(score: int) -> int:
    """Set how readily the kernel kills this process and its later children for lack of RAM. Returns the old score."""
    with suppress(OSError), open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        before = int(file.read())
        os.pwrite(file.fileno(), b"%d" % score, 0)
        return before
    return 0


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def family(*roots: int) -> dict[int, list[int]]:
    """Return the children of the roots and of each of their descendants.

    psutil's own search fails where /proc is mounted with hidepid. That also hides those of our own processes that
    may not be traced, such as ssh-agent and setuid programs, but their parents still list them.
    """
    by_parent = defaultdict(set)
    for pid in psutil.pids():
        if status := _status(pid):
            by_parent[int(status[1])].add(pid)
    found: dict[int, list[int]] = {}
    members = list(roots)
    seen = set(roots)  # One that loses its parent meanwhile may be listed twice.
    for pid in members:
        found[pid] = sorted((by_parent[pid] | _listed_children(pid)) - seen)
        members += found[pid]
        seen.update(found[pid])
    return found


def below(parent: int, members: Mapping[int, list[int]]) -> list[int]:
    """Return the descendants of one of the members of a `family`, parents first."""
    found = list(members.get(parent, ()))
    for pid in found:
        found += members[pid]
    return found


def descendants() -> list[int]:
    return list(family(os.getpid()))[1:] if has_children() else []


def is_zombie(pid: int) -> bool:
    return _status(pid)[:1] == [b"Z"]


def is_stopped(pid: int) -> bool:
    return _status(pid)[:1] == [b"T"]


def exists(pid: int) -> bool:
    """Return whether a process has this id, even one that /proc hides."""
    try:
        os.kill(pid, 0)
    except PermissionError:
        pass
    except (ProcessLookupError, OverflowError):
        return False
    return pid > 0 and (psutil.pid_exists(pid) or not os.path.exists(f"/proc/{pid}"))  # A thread answers too.


def name_of(pid: int) -> str:
    try:
        return psutil.Process(pid).name()
    except psutil.Error:
        return "a process"


def names_of_descendants() -> list[str]:
    return [name_of(pid) for pid in descendants() if not is_zombie(pid)]


def send(pids: Iterable[int], *signal_numbers: int) -> None:
    for pid in pids:
        with suppress(OSError):
            for number in signal_numbers:
                os.kill(pid, number)


def reap() -> dict[int, int]:
    """Collect the children that have ended, and return their exit codes."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def open_descriptors() -> list[int]:
    listed = os.listdir("/proc/self/fd")  # One is the listing's own, which is closed again.
    return [int(name) for name in listed if os.path.lexists(f"/proc/self/fd/{name}")]


def close_all_but(*kept: int) -> None:
    for fd in open_descriptors():
        if fd > 2 and fd not in kept:
            os.close(fd)


def _status(pid: int) -> list[bytes]:
    """Return the process's state and parent, or nothing if it is gone or hidden."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read(512).rpartition(b")")[2].split()[:2]
    except OSError:
        return []


def _listed_children(pid: int) -> set[int]:
    found: set[int] = set()
    if _hides_processes():  # Else it is not worth a read for each thread.
        with suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                with suppress(OSError):
                    found.update(map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split()))
    return found


@cache
def _hides_processes() -> bool:
    return b"hidepid=" in Path("/proc/self/mounts").read_bytes()
