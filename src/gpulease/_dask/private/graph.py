"""The scheduler's graph of tasks, and holding ordinary ones back."""

from collections.abc import Hashable, Iterable
from typing import Any

from gpulease._dask.private.scheduled import HOLD, stimulus

_ENDED = ("memory", "erred")


class Graph:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._tasks = scheduler, scheduler.tasks
        self.held: dict[Hashable, tuple[Any, bool]] = {}  # With their own restrictions

    def state(self, key: Hashable) -> str:
        return self._tasks[key].state if key in self._tasks else "forgotten"

    def inputs(self, key: Hashable) -> list[Hashable]:
        """Those that are still to be made."""
        return (
            [each.key for each in self._tasks[key].dependencies if each.state not in _ENDED]
            if key in self._tasks
            else []
        )

    def users(self, key: Hashable) -> Iterable[Hashable]:
        """The unfinished tasks that take its result."""
        return (
            (each.key for each in self._tasks[key].dependents if each.state not in _ENDED) if key in self._tasks else ()
        )

    def is_wanted(self, key: Hashable) -> bool:
        return bool(self._tasks[key].who_wants)

    def can_hold(self, key: Hashable) -> bool:
        ts = self._tasks[key]
        return ts.state in ("released", "waiting", "queued") and bool(ts.run_spec) and not ts.actor

    def hold(self, key: Hashable) -> None:
        ts, cause = self._tasks[key], stimulus()
        next_steps = self._scheduler.transition(key, "released", cause) if ts.state == "queued" else {}
        self.held[key] = ts.resource_restrictions, ts.loose_restrictions
        ts.resource_restrictions, ts.loose_restrictions = HOLD, False
        self._scheduler.transitions(next_steps, cause)

    def lift(self, key: Hashable) -> None:
        """Safe within a transition. If it was ready, it also needs `resume`."""
        own = self.held.pop(key)
        if ts := self._tasks.get(key):
            ts.resource_restrictions, ts.loose_restrictions = own

    def resume(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if self.state(key) == "no-worker" and key not in self.held:
                self._scheduler.transitions({key: "processing"}, stimulus())

    def threads(self) -> int:
        return self._scheduler.total_nthreads  # type: ignore[no-any-return]

    def idle_threads(self) -> int:
        return sum(max(0, ws.nthreads - len(ws.processing) + len(ws.long_running)) for ws in self._scheduler.running)
