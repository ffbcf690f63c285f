"""Working out how much of a GPU other people use, from what its driver reports."""

from __future__ import annotations

from gpulease._devices.inventory import Reading

_STEP = 50 * 10**6  # Figures are rounded up to this, so that small changes cause no messages
_WORKING_PERCENT = 50


class Outsiders:
    """One GPU's outside use."""

    def __init__(self, tolerance: int) -> None:
        self.memory = 0
        self.working = False
        self._tolerance = tolerance
        self._known: frozenset[int] = frozenset()  # Listed while we had nothing on the GPU
        self._unlisted = 0  # What no listed process accounted for then

    def update_while_absent(self, reading: Reading, *, exclusive_process: bool, quiet: bool) -> None:
        """We have no process on the GPU, so all use is theirs. `quiet`: nor have we had one lately."""
        processes = reading.processes or {}
        listed = sum(size or 0 for size in processes.values())
        self._known = frozenset(processes)
        self._unlisted = max(0, (reading.used or 0) - listed)
        computing = quiet and bool(processes) and (reading.utilisation or 0) >= _WORKING_PERCENT
        self._set(listed + self._unlisted, computing or (exclusive_process and bool(processes)))

    def update_while_present(self, reading: Reading, strangers: frozenset[int]) -> None:
        """We have processes there too, so count only what is certainly theirs."""
        if reading.processes is not None:
            theirs = strangers | self._known
            listed = sum(size or 0 for pid, size in reading.processes.items() if pid in theirs)
            self._set(listed + self._unlisted, False)

    def _set(self, memory: int, working: bool) -> None:
        self.working = working or memory > self._tolerance
        # Falling only by two steps keeps the size of a fraction steady beside a desktop.
        rounded = -(-memory // _STEP) * _STEP
        if rounded > self.memory or rounded < self.memory - _STEP or not rounded:
            self.memory = rounded
