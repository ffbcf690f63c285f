"""Asking a task's main processes to stop, while those that they need for a checkpoint live on.

A process that handles the signal answers for its own children, such as a data loader's workers. The children of
any other process are main processes in turn, and so is whatever loses its parent later. A shell with a trap is
paused while its children save, because the trap often copies or removes their files.
"""

import os
import re
import signal
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from gpulease._child import tree

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "busybox", "zsh", "ksh", "ksh93", "csh", "tcsh", "fish"})
_RUN_ID = "TORCHELASTIC_RUN_ID"


class StopSignal:
    def __init__(self, number: int, runner: int, *, spare_runner: bool, left_out: Container[int | None] = ()) -> None:
        """The processes that are `left_out` get no signal, nor do their children."""
        self._number, self._runner, self._spare_runner = number, runner, spare_runner
        self._left_out = left_out
        self._is_over = False  # Nobody else gets it.
        self._told: set[psutil.Process] = set()
        self._handlers: set[psutil.Process] = set()  # Those told that handle it
        self._paused: set[psutil.Process] = set()
        self._children: defaultdict[int, list[psutil.Process]] = defaultdict(list)

    def send(self) -> None:
        """Call it again and again. No process is told twice."""
        self._children.clear()
        for process in tree.descendants():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and process.pid not in self._left_out:
                    self._children[process.ppid()].append(process)
        chosen = [] if self._is_over else list(self._main_processes(os.getpid()))
        self._told.update(chosen)
        self._handlers.update(process for process in chosen if _handles(process, self._number))
        for process in chosen:
            if process in self._handlers and _program(process) in _SHELLS and self.is_being_handled(process.pid):
                self._paused.add(process)
                tree.send([process], signal.SIGSTOP)
            else:
                tree.send([process], self._number)
        for shell in [shell for shell in self._paused if not self.is_being_handled(shell.pid)]:
            self._paused.remove(shell)
            tree.send([shell], self._number, signal.SIGCONT)

    def count_all_as_told(self) -> None:
        own = (process for process in tree.descendants() if process.pid != self._runner or not self._spare_runner)
        self._handlers.update(process for process in own if _handles(process, self._number))
        self._is_over = True

    def is_being_handled(self, ancestor: int) -> bool:
        """Whether, at the last `send`, a descendant that handles the signal was still running."""
        return any(each in self._handlers or self.is_being_handled(each.pid) for each in self._children[ancestor])

    def _main_processes(self, parent: int) -> Iterator[psutil.Process]:
        """A shell comes before its children, so that it starts no further command."""
        for process in self._children[parent]:
            if process in self._told:
                continue  # What it starts from now on is part of its checkpoint.
            if self._is_passed_over(process):
                yield from self._main_processes(process.pid)
            elif _program(process) not in _SHELLS and _handles(process, self._number):
                yield process
            elif not self._is_filter(process):
                yield process
                yield from self._main_processes(process.pid)

    def _is_passed_over(self, process: psutil.Process) -> bool:
        """torchrun and timeout would pass the signal on to whole process groups."""
        if process.pid == self._runner:
            return self._spare_runner
        children = self._children[process.pid]
        leaders = [child for child in children if _leads_session(child)]
        if any(_run_id(child) not in (None, _run_id(process)) for child in leaders):
            return True
        return bool(children) and _program(process) == "timeout"

    def _is_filter(self, process: psutil.Process) -> bool:
        """As in `train | tee log`. It ends with its input, and its writer would die of its going first."""
        if self._children[process.pid] or _program(process) in _SHELLS:
            return False
        try:
            return os.readlink(f"/proc/{process.pid}/fd/0").startswith("pipe:")
        except OSError:
            return False


def _handles(process: psutil.Process, number: int) -> bool:
    try:
        caught = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_bytes())
    except OSError:
        return False
    return not caught or bool(int(caught[1], 16) >> (number - 1) & 1)  # gVisor does not say.


def _program(process: psutil.Process) -> str:
    try:
        return os.path.basename(process.exe())
    except psutil.Error:
        return ""


def _leads_session(process: psutil.Process) -> bool:
    try:
        return os.getsid(process.pid) == process.pid
    except OSError:
        return False


def _run_id(process: psutil.Process) -> str | None:
    try:
        return process.environ().get(_RUN_ID)
    except (psutil.Error, OSError):
        return None
