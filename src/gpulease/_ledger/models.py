"""What is known of each model: its copies, and how long a load and a call take."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from gpulease._model.request import ModelKind, ModelSpec, Request

if TYPE_CHECKING:
    from gpulease._ledger.records import Copy

_MOST_REMEMBERED = 1000
_LOADS_COMPARED = 3
_WORTH_AVOIDING_MS = 200
_LEAST_WINDOW_MS = 1000
_MOST_MISSING_CALLS = 12  # A silence in which more should have come is no chance: they have stopped.
# A function's load is only inferred, from a first call that may have been long for other reasons.
_LONGEST_INFERRED_MS = {ModelKind.FUNCTION: 10_000, ModelKind.MIXED: 300_000}


class CallTiming(NamedTuple):
    """One call, as its agent timed it."""

    ms: int  # Without a resident's load
    was_first: bool = False  # Of its model in its process
    is_typical: bool = True  # It was not cut short.


@dataclass(eq=False, slots=True, weakref_slot=True)
class Model:
    spec: ModelSpec
    copies: dict[Copy, None] = field(default_factory=dict, repr=False)
    has_queues: bool = False  # Its calls wait apart from those of other models.
    keys: set[Hashable] = field(default_factory=set)  # Until then, those that wait
    upcoming: int = 0  # Calls that wait for their inputs
    latest_call_came: int = 0
    holds_memory: bool = False
    latest_loads: tuple[int, ...] = ()  # For a function, the whole first calls of its processes
    call_ms: int | None = None
    loads: int = 0
    reloads: int = 0  # Those that made up for a copy that was thrown out or had ended
    lost: int = 0  # Such copies that nothing has made up for yet
    calls: int = 0
    total_ms: int = 0  # Loading and at work
    _all_loads_ms: int = 0
    _pace: float = 0  # Calls a millisecond, when the latest came

    @property
    def is_resident(self) -> bool:
        return self.spec.kind is ModelKind.RESIDENT

    @property
    def load_ms(self) -> int:
        """The time of a load. Until a function has been called twice in a process, all its first call may be one."""
        if self.is_resident:
            return min(self.latest_loads, default=0)
        extra = min(self.latest_loads, default=0) - (self.call_ms or 0)
        return max(0, min(extra, _LONGEST_INFERRED_MS[self.spec.kind]))

    @property
    def is_worth_keeping(self) -> bool:
        """True if its loads are worth changing where and when anything runs."""
        return self.spec.kind is not ModelKind.FUNCTION or (self.holds_memory and self.load_ms >= _WORTH_AVOIDING_MS)

    @property
    def is_load_sure(self) -> bool:
        """True if `load_ms` is sure enough to leave a GPU idle for it."""
        if self.is_resident:
            return bool(self.latest_loads)
        enough = len(self.latest_loads) > (self.spec.kind is ModelKind.FUNCTION)
        return enough and self.is_worth_keeping and self.call_ms is not None and self.load_ms >= 4 * self.call_ms

    @property
    def loading_ms(self) -> int:
        """The part of `total_ms` that went to loading."""
        if self.is_resident:
            return self._all_loads_ms
        return 0 if self.call_ms is None else max(0, self._all_loads_ms - self.loads * self.call_ms)

    def calls_per_ms(self, now: int) -> float:
        """Return how fast calls have been coming of late."""
        silence = now - self.latest_call_came
        return 0 if silence * self._pace > _MOST_MISSING_CALLS else self._pace_at(now)

    def _pace_at(self, now: int) -> float:
        return self._pace * math.exp((self.latest_call_came - now) / self._window_ms)

    @property
    def _window_ms(self) -> int:
        return max(self.load_ms // 2, _LEAST_WINDOW_MS)

    def note_arrival(self, now: int) -> None:
        if now >= self.latest_call_came:  # Else it only moves to another queue.
            self._pace = self._pace_at(now) + 1 / self._window_ms
            self.latest_call_came = now

    def note_load(self, ms: int) -> None:
        self.latest_loads = (*self.latest_loads[1 - _LOADS_COMPARED :], ms)
        self.loads += 1
        if self.lost:
            self.lost -= 1
            self.reloads += 1
        self._all_loads_ms += ms
        self.total_ms += ms

    def note_call(self, ran: CallTiming) -> None:
        self.calls += 1
        if ran.is_typical and ran.was_first and not self.is_resident:
            self.note_load(ran.ms)
            return
        self.total_ms += ran.ms
        if ran.is_typical:
            self.call_ms = ran.ms if self.call_ms is None else round((3 * self.call_ms + ran.ms) / 4)


class Models:
    def __init__(self) -> None:
        self._all: WeakValueDictionary[Hashable, Model] = WeakValueDictionary()
        self._latest: LRUCache[Hashable, Model] = LRUCache(_MOST_REMEMBERED)  # These outlive their tasks and copies.

    def get(self, spec: ModelSpec, request: Request) -> Model:
        """Return the model. A process keeps its mask, caps and variables for life, so those tell models apart too."""
        share = request.gpu_memory if request.is_share else 0
        key = (spec.id, request.gpus, request.fraction, share, request.cpus, request.env)
        model = self._latest.get(key) or self._all.get(key) or Model(spec)
        self._latest[key] = self._all[key] = model
        return model

    def all(self) -> list[Model]:
        return list(self._all.values())
