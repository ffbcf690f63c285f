"""Back-pressure: ordinary tasks that feed leased ones run only shortly before those can.

A task is *closed* if it is leased or follows a leased one, and has not been let in yet. An ordinary task is *held*
while all that use it are closed or held. Leased tasks that ask for the same are let in through a *window*, a few at a
time, each once the leased tasks before it are ready to run. So whatever is let in needs nothing that is still closed.
"""

import heapq
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import count

from gpulease._dask.private.scheduled import Graph
from gpulease._ledger.leases import LeaseTable
from gpulease._ledger.records import Order
from gpulease._ledger.waiting import family_of
from gpulease._model.request import ModelKind

_GONE = ("memory", "erred", "released", "forgotten")
_MOST_TRIED = 2000  # In one tick


@dataclass(eq=False)
class _Window:
    outside: list[tuple[Order, int, Hashable]] = field(default_factory=list)  # A heap
    inside: dict[Hashable, float] = field(default_factory=dict)  # With its priority, negated
    tried: int = 0  # How far `tick` has looked through those outside


class Feeder:
    def __init__(self, graph: Graph, table: LeaseTable) -> None:
        self._graph = graph
        self._table = table
        self._held = graph.held
        self._closed: dict[Hashable, set[Hashable]] = {}  # With the inputs that keep each so
        self._blocking: set[Hashable] = set()  # All that keep others closed, or may
        self._windows: dict[Hashable, _Window] = {}
        self._window_of: dict[Hashable, _Window] = {}  # Of those inside
        self._changed: dict[_Window, None] = {}
        self._lifted: list[Hashable] = []
        self._new: list[Hashable] = []
        self._width = 0
        self._serial = count()

    def add_graph(self, keys: Collection[Hashable], leased: Collection[Hashable]) -> None:
        """Take in a graph before Dask starts any of its tasks. `leased` are its new leased tasks."""
        graph = self._graph
        if not self._blocking and not any(graph.inputs(key) or any(True for _ in graph.users(key)) for key in leased):
            return
        new = {key for key in keys if graph.state(key) == "released"}
        inputs = {key: graph.inputs(key) for key in new}
        starts = [key for key in new if key in self._table.tasks or not self._blocking.isdisjoint(inputs[key])]
        closed = self._with_followers(starts, new)
        if any(each not in closed for key in closed for each in inputs[key]):
            self._update_width()
            self._blocking |= closed
            self._closed |= {key: self._blocking.intersection(inputs[key]) for key in closed}
            self._hold([each for key in closed for each in inputs[key]])
            self._new += (key for key in new if key in self._closed or key in self._held)
            for key in closed:
                if not self._closed[key]:
                    self._enqueue(key)
        free = (key for key in new if key not in self._closed and key not in self._held)
        self._lift([each for key in free for each in inputs[key]])
        self._lift([key for key in keys if key in self._held and graph.is_wanted(key)])

    def note_unwanted(self, keys: Iterable[Hashable]) -> None:
        """Hold tasks whose futures were dropped, as the inner ones of `client.map(infer, client.map(read, paths))`."""
        if self._closed:
            self._hold([key for key in keys if self._graph.state(key) in ("waiting", "queued")])

    def note_transition(self, key: Hashable, state: str) -> bool:
        """Follow a task's new state, and return whether there is reason to `advance`."""
        if not (key in self._blocking or key in self._window_of or key in self._held):
            return False
        if state in _GONE:
            if window := self._window_of.pop(key, None):
                del window.inside[key]
                self._changed[window] = None
            self._lift([key])
        if state in _GONE or (state == "no-worker" and key in self._table.tasks):
            self._unblock_users(key)
        return bool(self._changed or self._lifted)

    def advance(self) -> None:
        """Let in the tasks that have room. Never call it within a transition."""
        new, self._new = self._new, []
        for key in new:
            if self._graph.state(key) == "released":  # Dask has found no need for it.
                self.note_transition(key, "released")
        while self._changed:
            window = self._changed.popitem()[0]
            while window.outside and self._has_room(window):
                self._admit(heapq.heappop(window.outside)[2], window)
        lifted, self._lifted = self._lifted, []
        self._graph.resume(lifted)

    def tick(self) -> None:
        """Let in more tasks for idle threads and GPUs, because those inside may be stuck behind something slow."""
        self._windows = {key: each for key, each in self._windows.items() if each.outside or each.inside}
        if not self._windows:
            return
        self._update_width()
        tasks = self._table.tasks
        idle = self._graph.idle_threads()
        for window in self._windows.values():
            self._changed[window] = None
            waiting = {tasks[key].demand for key in window.inside if key in self._table.ledger.waiting.tickets}
            if waiting and not self._table.ledger.has_room():
                continue
            start = window.tried if window.tried < len(window.outside) else 0
            window.tried = start + _MOST_TRIED
            for _, _, key in window.outside[start : window.tried]:
                if idle > 0 and key in self._closed and tasks[key].demand not in waiting and self._needs_only_held(key):
                    self._admit(key, window)
                    idle -= 1

    def count_not_admitted(self, key: Hashable) -> int:
        """Return how many tasks like this leased one are still to be let in."""
        return len(self._window_of[key].outside) if key in self._window_of else 0

    def let_all_run(self) -> None:
        for each in (self._closed, self._blocking, self._windows, self._window_of, self._changed):
            each.clear()
        self._lift(list(self._held))
        self.advance()

    def _update_width(self) -> None:
        """Size the windows: each GPU or share, and each thread, needs one task at work and one to follow."""
        nodes = self._table.ledger.nodes.values()
        self._width = 2 * max(1, self._graph.threads() + sum(max(len(n.devices), len(n.bookings)) for n in nodes))

    def _has_room(self, window: _Window) -> bool:
        if len(window.inside) < self._width:
            return True
        priority = window.outside[0][0][0]
        return sum(each <= priority for each in window.inside.values()) < self._width

    def _with_followers(self, keys: list[Hashable], among: Collection[Hashable]) -> set[Hashable]:
        found = set(keys)
        for key in keys:
            for user in self._graph.users(key):
                if user in among and user not in found:
                    found.add(user)
                    keys.append(user)
        return found

    def _hold(self, keys: list[Hashable]) -> None:
        while keys:
            key = keys.pop()
            if key in self._held or key in self._blocking or key in self._table.tasks:
                continue
            users = self._graph.users(key)
            only_feeds_blocked_tasks = all(user in self._closed or user in self._held for user in users)
            if only_feeds_blocked_tasks and self._graph.can_hold(key) and not self._graph.is_wanted(key):
                self._graph.hold(key)
                keys += self._graph.inputs(key)

    def _lift(self, keys: list[Hashable]) -> None:
        """Let these run, and all that they need."""
        while keys:
            key = keys.pop()
            if key in self._held:
                self._graph.lift(key)
                self._lifted.append(key)
                keys += self._graph.inputs(key)

    def _needs_only_held(self, key: Hashable) -> bool:
        keys = self._graph.inputs(key)
        seen = set()
        while keys:
            each = keys.pop()
            if each not in self._held:
                return False
            if each not in seen:
                seen.add(each)
                keys += self._graph.inputs(each)
        return True

    def _enqueue(self, key: Hashable) -> None:
        task = self._table.tasks[key]
        alike = family_of(task.asked), task.spec.kind is not ModelKind.FUNCTION and task.spec.id
        window = self._windows.setdefault(alike, _Window())
        heapq.heappush(window.outside, (task.order, next(self._serial), key))
        self._changed[window] = None

    def _admit(self, key: Hashable, window: _Window) -> None:
        if self._closed.get(key) == set():
            del self._closed[key]
            window.inside[key] = self._table.tasks[key].order[0]
            self._window_of[key] = window
            self._lift(self._graph.inputs(key))

    def _unblock_users(self, key: Hashable) -> None:
        """Stop a task that is ready or gone from keeping others closed."""
        keys = [key] if key in self._blocking else []
        while keys:
            key = keys.pop()
            self._blocking.discard(key)
            if self._closed.pop(key, None) is not None:
                self._lift(self._graph.inputs(key))
            for user in self._graph.users(key):
                if key not in self._closed.get(user, ()):
                    continue
                self._closed[user].remove(key)
                if self._closed[user]:
                    continue
                if user not in self._table.tasks:
                    keys.append(user)
                elif any(each in self._held for each in self._graph.inputs(user)):
                    self._enqueue(user)
                else:
                    del self._closed[user]  # It has nothing to be fed, so it needs no place in a window.
