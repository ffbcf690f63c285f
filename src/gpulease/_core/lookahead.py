"""Putting the next task on its worker while a short one runs, so that no GPU waits for the network."""

from __future__ import annotations

from collections.abc import Iterable

from gpulease._core.book import NEVER, Head, Lane, Shape, Ticket
from gpulease._core.decisions import Recall
from gpulease._core.placement import competes, outside_obstacle

_SHORT_MS = 200  # A task this short gets its successor sent ahead
_ROUND_TRIP_MS = 40  # Shorter tasks get enough successors to bridge this...
_LONGEST_LANE = 24  # ...up to this many
_MOST_KINDS = 10_000


class Lookahead:
    def __init__(self) -> None:
        self.hungry: dict[Shape, dict[Lane, None]] = {}  # The lanes that may take a task ahead of time
        self._durations: dict[str, int] = {}  # By kind
        self._sent: dict[float, dict[int, Lane]] = {}  # By priority and lease

    def note_sent(self, lease: int, lane: Lane, ticket: Ticket) -> None:
        self._sent.setdefault(ticket.order[0], {})[lease] = lane

    def note_end(self, lease: int, lane: Lane, ticket: Ticket, ran_ms: int | None) -> None:
        if (sent := self._sent.get(ticket.order[0])) is not None:
            sent.pop(lease, None)
            if not sent:
                del self._sent[ticket.order[0]]
        if ran_ms is not None:
            # Quick to believe that a kind is long, slow to believe that it is short.
            self._durations[ticket.kind] = max(ran_ms, (self._durations.pop(ticket.kind, 0) + ran_ms) // 2)
            if len(self._durations) > _MOST_KINDS:
                del self._durations[next(iter(self._durations))]
            self.mark_if_short(lane, ticket)

    def mark_if_short(self, lane: Lane, ticket: Ticket) -> None:
        if self._durations.get(ticket.kind, NEVER) <= _SHORT_MS:
            self.hungry.setdefault(lane.shape, {})[lane] = None

    def forget(self, lane: Lane) -> None:
        if lanes := self.hungry.get(lane.shape):
            lanes.pop(lane, None)
            if not lanes:
                del self.hungry[lane.shape]

    def recall_for(self, ticket: Ticket, shape: Shape) -> list[Recall]:
        """Take back what a new task of a higher priority would otherwise wait behind."""
        recalls = []
        for priority, sent in self._sent.items():
            if priority > ticket.order[0]:
                overtaken = [lease for lease, lane in sent.items() if competes(shape, lane)]
                recalls += [Recall(lease, sent.pop(lease).node.offer.worker) for lease in overtaken]
        return recalls

    def may_follow(self, lane: Lane, ticket: Ticket, ahead: Iterable[Head], now: int) -> bool:
        work = sum(self._durations.get(earlier.kind, NEVER) for earlier in lane.leases.values())
        request = lane.shape.demand.request
        return (
            work <= (_SHORT_MS if len(lane.leases) == 1 else _ROUND_TRIP_MS)
            and len(lane.leases) < _LONGEST_LANE
            and now - lane.since <= _SHORT_MS
            and not (lane.node.paused or lane.node.ends_before(request.timeout_ms) or request.exclusive)
            and (not ticket.near or lane.node.offer.host in ticket.near)
            and not any(s.card.fault or s.condition.outside_work or outside_obstacle(request, s) for s in lane.seats)
            and not any(competes(shape, lane) for _, shape in ahead)
        )
