"""Finding and ending all descendants of this process, however they detached themselves."""

import ctypes
import os
from collections.abc import Iterable
from contextlib import suppress

import psutil

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies, so that none leaves the tree."""
    _prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def die_with_parent(signal_number: int) -> None:
    _prctl(_SET_PARENT_DEATH_SIGNAL, *map(ctypes.c_ulong, (signal_number, 0, 0, 0)))


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True) if has_children() else []


def send(processes: Iterable[psutil.Process], *signal_numbers: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            for number in signal_numbers:
                process.send_signal(number)


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes
