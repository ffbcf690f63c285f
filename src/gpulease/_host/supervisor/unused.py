"""Noticing that whoever holds a GPU has long given it no work."""

from gpulease._host.devices.inventory import Reading

_LONGEST_GAP = 60  # Seconds between two samples, after which nobody knows what has happened


class UnusedSince:
    """One GPU's samples. A program that works only between two of them is misjudged."""

    def __init__(self, after: float) -> None:
        self._after = after
        self._holders: object = None
        self._quiet_since = self._sampled = 0.0

    def note(self, reading: Reading, holders: frozenset[object], now: float) -> None:
        if reading.utilisation != 0 or not holders or holders != self._holders or now > self._sampled + _LONGEST_GAP:
            self._quiet_since = now
        self._holders = holders
        self._sampled = now

    @property
    def time(self) -> float:
        """When it last had work, or 0 if that is not long ago."""
        return self._quiet_since if self._sampled - self._quiet_since >= self._after else 0
