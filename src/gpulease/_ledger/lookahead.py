"""Putting the next task on its worker while a short one runs, so that no GPU waits for the network."""

from collections.abc import Iterable

from cachetools import FIFOCache

from gpulease._ledger.affinity import may_pass
from gpulease._ledger.placement import competes, outside_obstacle
from gpulease._ledger.records import NEVER, Booking, DemandQueue, Head, Recall, Ticket

_SHORT_MS = 200  # A task this short gets its successor sent ahead
_ROUND_TRIP_MS = 40  # Shorter tasks get enough successors to bridge this...
_LONGEST_BOOKING = 24  # ...up to this many
_MOST_FUNCTIONS = 10_000


class Lookahead:
    def __init__(self) -> None:
        self.short_bookings: dict[DemandQueue, dict[Booking, None]] = {}  # They may take a task ahead of time.
        self._durations: FIFOCache[str, int] = FIFOCache(_MOST_FUNCTIONS)
        self._sent: dict[float, dict[int, Booking]] = {}  # By priority and lease

    def note_sent(self, lease: int, booking: Booking, ticket: Ticket) -> None:
        self._sent.setdefault(ticket.order[0], {})[lease] = booking

    def note_end(self, lease: int, booking: Booking, ticket: Ticket, ran_ms: int | None) -> None:
        sent = self._sent.get(ticket.order[0])
        if sent is not None:
            sent.pop(lease, None)
            if not sent:
                del self._sent[ticket.order[0]]
        if ran_ms is not None:
            # Quick to believe that a function is long, slow to believe that it is short.
            before = self._durations.get(ticket.function_id, 0)
            self._durations[ticket.function_id] = max(ran_ms, (before + ran_ms) // 2)
            self.mark_if_short(booking, ticket)

    def mark_if_short(self, booking: Booking, ticket: Ticket) -> None:
        if self._durations.get(ticket.function_id, NEVER) <= _SHORT_MS:
            self.short_bookings.setdefault(booking.queue, {})[booking] = None

    def forget(self, booking: Booking) -> None:
        if bookings := self.short_bookings.get(booking.queue):
            bookings.pop(booking, None)
            if not bookings:
                del self.short_bookings[booking.queue]

    def recall_for(self, ticket: Ticket, queue: DemandQueue) -> list[Recall]:
        """Take back what a new task of a higher priority would otherwise wait behind."""
        recalls = []
        for priority, sent in self._sent.items():
            if priority > ticket.order[0]:
                overtaken = [lease for lease, booking in sent.items() if competes(queue, booking)]
                recalls += [Recall(lease, sent.pop(lease).node.offer.worker) for lease in overtaken]
        return recalls

    def may_follow(self, booking: Booking, ticket: Ticket, ahead: Iterable[Head], now: int) -> bool:
        work = sum(self._durations.get(earlier.function_id, NEVER) for earlier in booking.leases.values())
        request = booking.queue.demand.request
        devices = booking.devices
        copy = booking.copy
        model_matters = copy.is_worth_keeping or ticket.model_worth_keeping
        return (
            work <= (_SHORT_MS if len(booking.leases) == 1 else _ROUND_TRIP_MS)
            and len(booking.leases) < _LONGEST_BOOKING
            and now - booking.since <= _SHORT_MS
            and not (booking.node.paused or booking.node.ends_before(request) or request.exclusive)
            and (not ticket.near or booking.node.offer.host in ticket.near)
            and not any(d.state.fault or d.condition.outside_work or outside_obstacle(request, d) for d in devices)
            and (not model_matters or (copy.model is ticket.model and copy.is_loaded))
            and may_pass(ticket, booking, copy, ahead, now)
        )
