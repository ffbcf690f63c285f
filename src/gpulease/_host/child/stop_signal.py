"""Asking a task's main processes to stop, while those that they need for a checkpoint live on.

A process that handles the signal answers for its own children, such as a data loader's workers. The children of
any other process are main processes in turn, and so is whatever loses its parent later. A shell with a trap is
paused while its children save, because the trap often copies or removes their files.
"""

import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import psutil

from gpulease._host.child import tree

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "busybox", "zsh", "ksh", "ksh93", "csh", "tcsh", "fish"})
_RUN_ID = "TORCHELASTIC_RUN_ID"
_ORPHAN_POLL = 0.1

Family = Callable[[], dict[int, list[int]]]  # As `tree.family` gives it, with this process as the root


def own_family() -> dict[int, list[int]]:
    return tree.family(os.getpid()) if tree.has_children() else {}


class StopSignal:
    def __init__(
        self,
        number: int,
        runner: int = 0,
        *,
        spare_runner: bool = False,
        left_out: Container[int | None] = (),
        family: Family = own_family,
    ) -> None:
        """Prepare to send a signal. The processes that are `left_out` get none, nor do their children."""
        self._family = family
        self._number = number
        self._runner = runner
        self._spare_runner = spare_runner
        self._left_out = left_out
        self._is_over = False  # Nobody else gets it.
        self._told: set[int] = set()
        self._handlers: set[int] = set()  # Those told that handle it
        self._paused: set[int] = set()
        self._children: defaultdict[int, list[int]] = defaultdict(list)

    def send(self) -> None:
        """Signal the main processes that have not been told yet. Call this again and again."""
        self._children.clear()
        for parent, children in self._family().items():
            self._children[parent] = [pid for pid in children if pid not in self._left_out and not tree.is_zombie(pid)]
        chosen = [] if self._is_over else list(self._main_processes(os.getpid()))
        self._told.update(chosen)
        self._handlers.update(process for process in chosen if _handles(process, self._number))
        for process in chosen:
            if process in self._handlers and _program(process) in _SHELLS and self.is_being_handled(process):
                self._paused.add(process)
                tree.send([process], signal.SIGSTOP)
            else:
                tree.send([process], self._number)
        for shell in [shell for shell in self._paused if not self.is_being_handled(shell)]:
            self._paused.remove(shell)
            tree.send([shell], self._number, signal.SIGCONT)

    def count_all_as_told(self) -> None:
        """Send no signal any more, because Slurm has sent it to all. A second would cut a save short."""
        own = (process for process in tree.descendants() if process != self._runner or not self._spare_runner)
        self._handlers.update(process for process in own if _handles(process, self._number))
        self._is_over = True

    def is_being_handled(self, ancestor: int) -> bool:
        """Return whether, at the last `send`, a descendant that handles the signal was still running."""
        return any(each in self._handlers or self.is_being_handled(each) for each in self._children[ancestor])

    def _main_processes(self, parent: int) -> Iterator[int]:
        """Yield the processes to signal. A shell comes before its children, so that it starts no further command."""
        for process in self._children[parent]:
            if process in self._told:
                continue  # What it starts from now on is part of its checkpoint.
            if self._is_passed_over(process):
                yield from self._main_processes(process)
            elif _program(process) not in _SHELLS and _handles(process, self._number):
                yield process
            elif not self._is_filter(process):
                yield process
                yield from self._main_processes(process)

    def _is_passed_over(self, process: int) -> bool:
        """Return whether to signal its children in its place. torchrun and timeout would signal whole groups."""
        if process == self._runner:
            return self._spare_runner
        children = self._children[process]
        leaders = [child for child in children if _leads_session(child)]
        if any(_run_id(child) not in (None, _run_id(process)) for child in leaders):
            return True
        return bool(children) and _program(process) == "timeout"

    def _is_filter(self, process: int) -> bool:
        """Return whether it only reads a pipe, as `tee` does. Its writer would die if it went first."""
        if self._children[process] or _program(process) in _SHELLS:
            return False
        try:
            return os.readlink(f"/proc/{process}/fd/0").startswith("pipe:")
        except OSError:
            return False


class Shutdown:
    """Ending a family of processes: first by a stop signal, if there is one, and after the grace by SIGKILL."""

    def __init__(self, stop_signal: StopSignal | None, grace: float = 0, family: Family = own_family) -> None:
        self._stop_signal = stop_signal
        self._family = family
        self.grace_ran_out = False  # On a process that was handling the signal
        if stop_signal:
            self._send_all(signal.SIGCONT)
            stop_signal.send()
        self._kill_at = time.monotonic() + grace

    def go_on(self) -> float:
        """Signal or kill what is left, and return the time until there may be more to do."""
        if (left := self._kill_at - time.monotonic()) > 0 and self._stop_signal:
            self._stop_signal.send()
            return min(left, _ORPHAN_POLL)
        self.grace_ran_out |= bool(self._stop_signal and self._stop_signal.is_being_handled(os.getpid()))
        self._send_all(signal.SIGKILL)
        return min(0.02 - left / 10, 1)  # Again, for any that forked meanwhile

    def _send_all(self, number: int) -> None:
        tree.send(tree.below(os.getpid(), self._family()), number)


def _handles(process: int, number: int) -> bool:
    try:
        caught = re.search(rb"SigCgt:\s*(\w+)", Path(f"/proc/{process}/status").read_bytes())
    except OSError:
        return False
    return not caught or bool(int(caught[1], 16) >> (number - 1) & 1)  # gVisor does not say.


def _program(process: int) -> str:
    try:
        return os.path.basename(psutil.Process(process).exe())
    except psutil.Error:
        return ""


def _leads_session(process: int) -> bool:
    try:
        return os.getsid(process) == process
    except OSError:
        return False


def _run_id(process: int) -> str | None:
    try:
        return psutil.Process(process).environ().get(_RUN_ID)
    except (psutil.Error, OSError):
        return None
