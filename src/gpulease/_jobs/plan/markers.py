"""Folders that a script's set-up has looked for, and then made. If left empty, its next run would skip their jobs."""

import os
import subprocess
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress

# It gets each folder and a 0, and then a last word unless we are killed.
_GUARD = """
import contextlib, os, sys
*folders, last_word = sys.stdin.buffer.read().split(bytes(1))
for folder in () if last_word else sorted(folders, reverse=True):
    with contextlib.suppress(OSError):
        os.rmdir(folder)
"""


def remove_if_empty(folders: Iterable[str]) -> None:
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            os.rmdir(folder)


class Markers:
    def __init__(self) -> None:
        self._folders: set[str] = set()
        self._guard: subprocess.Popen[bytes] | None = None

    def add(self, folders: Iterable[str]) -> None:
        """Note them, also with a process that removes the empty ones if this one is killed."""
        for folder in set(folders) - self._folders:
            self._folders.add(folder)
            self._guard = self._guard or self._start_guard()
            assert self._guard.stdin
            with suppress(BrokenPipeError):
                self._guard.stdin.write(os.fsencode(folder) + b"\0")

    def remove(self) -> None:
        remove_if_empty(self._folders)

    def _start_guard(self) -> subprocess.Popen[bytes]:
        guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        weakref.finalize(self, _dismiss, guard)  # At the latest when Python exits
        return guard


def _dismiss(guard: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):  # A fork of ours may keep its input open.
        guard.communicate(b"stay", timeout=1)
