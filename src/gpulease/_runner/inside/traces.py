"""What a task leaves behind in its process, and so who may use that process next."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress

import psutil

from gpulease._runner.current import LEASE_VARIABLE
from gpulease._runner.inside import tree
from gpulease._runner.shell import LEASE_OWNS

# Long-lived helpers of libraries. They never open a GPU, so they may stay with a warm process.
_HELPERS = ("resource_tracker", "multiprocessing.forkserver", "torch_shm_manager", "_inductor/compile_worker")
_LEASE = os.fsencode(LEASE_VARIABLE)


class Traces:
    """Make it before the first task."""

    def __init__(self) -> None:
        self._live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Far quicker to compare
        self._environ, self._streams, self._home = dict(self._live), (sys.stdout, sys.stderr), os.getcwd()

    def undo(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        with suppress(OSError):
            os.chdir(self._home)

    def bar_other_functions(self) -> bool:
        """These are not undone: the function's next call may rely on them, as it does on its globals."""
        return self._changed_environment() or threading.active_count() > 1 or self._streams != (sys.stdout, sys.stderr)

    def bar_all(self) -> bool:
        changed_mask = self._changed_environment() and any(
            self._live.get(name) != self._environ.get(name) for name in map(os.fsencode, LEASE_OWNS)
        )
        closed = getattr(sys.stdout, "closed", False) or getattr(sys.stderr, "closed", False)
        return changed_mask or closed or _left_processes()

    def _changed_environment(self) -> bool:
        self._environ[_LEASE] = self._live.get(_LEASE, b"")
        return self._live != self._environ


def _left_processes() -> bool:
    for process in tree.descendants():
        with suppress(psutil.Error):
            command_line = " ".join(process.cmdline())
            if process.status() != psutil.STATUS_ZOMBIE and not _is_helper(process, command_line):
                return True
    return False


def _is_helper(process: psutil.Process, command_line: str) -> bool:
    # The fork server's children share its command line, but they do run the user's code.
    forked_worker = "forkserver" in command_line and process.ppid() != os.getpid()
    return any(helper in command_line for helper in _HELPERS) and not forked_worker
