"""Seeing that nothing of an engine that was killed still runs, before its jobs run again."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from gpulease._host.child import tree
from gpulease._host.child.shell import COMMANDS_BYTE
from gpulease._jobs.queue.home import MARK
from gpulease._jobs.store import locks

_POLL = 0.1
_MARGIN = 1  # Seconds, for a worker to notice that its engine has gone


def outlast(folder: Path, grace: float, *, remote: bool) -> None:
    """Keepers that live stop their commands in the usual way. After their grace, whatever is left is killed."""
    kill_at = time.monotonic() + grace + _MARGIN
    while (
        (left := _marked(folder)) or locks.is_locked(folder, COMMANDS_BYTE) or (remote and time.monotonic() < kill_at)
    ):
        if time.monotonic() >= kill_at:
            tree.send(left, signal.SIGKILL)
        time.sleep(_POLL)


def _marked(folder: Path) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = process.pid != os.getpid() and process.uids().real == os.getuid()
            if is_ours and process.environ().get(MARK) == str(folder):
                found.append(process.pid)
    return found
