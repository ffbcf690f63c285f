"""Working out how much of a GPU other people use, from what its driver reports."""

from contextlib import suppress

import psutil

from gpulease._host.devices.inventory import Reading
from gpulease._model.gpu import GPU, Outsider
from gpulease._model.lease import Lease

_STEP = 50 * 10**6  # Figures are rounded up to this, so that small changes cause no messages
_WORKING_PERCENT = 50
_MOST_NAMED = 16
_LARGEST_DESKTOP = 2 * 10**9  # Where the driver lists compute processes, but not those that draw


class Outsiders:
    """One GPU's outside use. `strays` are the processes of our own tasks that were leased other GPUs."""

    def __init__(self, tolerance: int, gpu: GPU, within: Lease | None) -> None:
        # The lease that we run under ourselves
        self._within = within if within and any(gpu.uuid == each.uuid for each in within.gpus) else None
        self.memory = 0
        self.working = False
        self.pids: frozenset[int] = frozenset()  # Of those that compute
        self._tolerance = tolerance
        self._gpu = gpu
        # As last seen while we had nothing on the GPU
        self._known: frozenset[int] = frozenset()
        self._unlisted = 0  # What no compute process accounted for
        self._desktop = 0  # The part of that which is for graphics
        self._computing = False

    def update_while_absent(self, reading: Reading, strays: frozenset[int], *, quiet: bool) -> None:
        """Count all use as theirs, since we have no process on the GPU. `quiet`: nor have we had one lately."""
        processes = reading.processes
        self.pids = frozenset(processes or ()) - strays
        listed = sum(size or 0 for size in (processes or {}).values())
        busy = quiet and (reading.utilisation or 0) >= _WORKING_PERCENT
        self._unlisted = _unlisted(reading, may_be_left_over=bool(processes) or not busy)
        if processes is None:
            self._computing &= bool(reading.used)
        else:
            self._known = frozenset(processes)
            self._computing = bool(processes) and (busy or self._gpu.exclusive_process)
            self._desktop = _LARGEST_DESKTOP
        if reading.graphics is not None:  # No desktop fills half a card, but a game or a renderer does.
            self._desktop = min(reading.graphics, (self._gpu.memory or 2 * reading.graphics) // 2)
        self._set(listed, self._unlisted, self._computing or not strays.isdisjoint(processes or ()))

    def update_while_present(self, reading: Reading, strangers: frozenset[int], strays: frozenset[int]) -> None:
        """Count only what is certainly theirs, since we have processes there too."""
        if reading.processes is not None:
            theirs = strangers | strays | self._known
            self.pids = theirs.intersection(reading.processes) - strays
            listed = sum(size or 0 for pid, size in reading.processes.items() if pid in theirs)
            # What is unlisted may be ours by now, so it can only have fallen.
            unlisted = self._unlisted
            if reading.used is not None:
                unlisted = min(unlisted, _unlisted(reading, may_be_left_over=False))
            self._set(listed, unlisted, not strays.isdisjoint(reading.processes))
        elif reading.used is not None and reading.used < self.memory:
            self._set(0, reading.used, False)

    def named(self) -> tuple[Outsider, ...]:
        return tuple(Outsider(_user_of(pid), pid) for pid in sorted(self.pids)[:_MOST_NAMED])

    def _set(self, listed: int, unlisted: int, working: bool) -> None:
        """Set the figures. Others count as working there once they hold more than the tolerance, graphics apart."""
        if self._within:  # What works there is our own caller, or has another share.
            self.pids = frozenset()
            share = self._within.gpu_memory
            self.memory = (self._gpu.memory or share) - share if share else _rounded(listed + unlisted)
            return
        self.working = working or listed + max(0, unlisted - self._desktop) > self._tolerance
        # Falling only by two steps keeps the size of a fraction steady beside a desktop.
        rounded = _rounded(listed + unlisted)
        if rounded > self.memory or rounded < self.memory - _STEP or not rounded:
            self.memory = rounded


def _user_of(pid: int) -> str | None:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).username()
    return None


def _rounded(size: int) -> int:
    return 0 if size < _STEP else -(-size // _STEP) * _STEP  # An idle card shows a few MiB.


def _unlisted(reading: Reading, *, may_be_left_over: bool) -> int:
    """Return the memory in use that no listed process accounts for.

    On a NUMA node that is free to take. But the list may be empty in a container, while others work there.
    """
    sizes = list((reading.processes or {}).values())
    if reading.keeps_pages and may_be_left_over and reading.processes is not None and all(sizes):
        return reading.graphics or 0
    return max(0, (reading.used or 0) - sum(size or 0 for size in sizes))
