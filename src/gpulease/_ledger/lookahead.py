"""Putting the next task on its worker shortly before the present one ends, so that no GPU waits for the network.

The next task of the same queue gets a lease on the same booking. Its agent gives that back if it does not start soon,
and it is recalled for a higher priority.
"""

import heapq
from collections.abc import Iterable
from itertools import count

from cachetools import FIFOCache

from gpulease._ledger.affinity import may_pass
from gpulease._ledger.placement import competes, outside_obstacle
from gpulease._ledger.records import NEVER, Booking, DemandQueue, Head, Recall, Ticket

_SHORT_MS = 200  # A task this short gets its successor sent ahead
_ROUND_TRIP_MS = 40  # Shorter tasks get enough successors to bridge this...
_LONGEST_BOOKING = 24  # ...up to this many
_LONGEST_STEADY_MS = 10_000  # So does one of up to this length...
_STEADY_MS = 100  # ...whose last two calls differed by no more than this...
_LEAD_MS = 130  # ...this long before its end.
_MOST_FUNCTIONS = 10_000


class Lookahead:
    def __init__(self) -> None:
        self.short_bookings: dict[DemandQueue, dict[Booking, None]] = {}  # They may take a task ahead of time.
        self._durations: FIFOCache[str, int] = FIFOCache(_MOST_FUNCTIONS)
        self._steady: FIFOCache[str, int] = FIFOCache(_MOST_FUNCTIONS)  # The durations of those that are not short
        self.ending: list[tuple[int, int, Booking]] = []  # A heap of their bookings, by when they count as short
        self._serial = count()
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
            if _SHORT_MS < ran_ms <= _LONGEST_STEADY_MS and abs(ran_ms - before) <= _STEADY_MS:
                self._steady[ticket.function_id] = min(ran_ms, before)
            else:
                self._steady.pop(ticket.function_id, None)
            self.mark_if_short(booking, ticket)

    def mark_if_short(self, booking: Booking, ticket: Ticket) -> None:
        """Let the booking take a next task: now if this one is short, or near its end if its length is steady."""
        if self._durations.get(ticket.function_id, NEVER) <= _SHORT_MS:
            self.short_bookings.setdefault(booking.queue, {})[booking] = None
        elif (end := self._steady_end(booking)) != NEVER:
            heapq.heappush(self.ending, (end - _LEAD_MS, next(self._serial), booking))

    def mark_those_ending(self, now: int) -> None:
        while self.ending and self.ending[0][0] <= now:
            booking = heapq.heappop(self.ending)[2]
            if booking.leases:
                self.short_bookings.setdefault(booking.queue, {})[booking] = None

    def _steady_end(self, booking: Booking) -> int:
        if len(booking.leases) != 1:
            return NEVER
        (ticket,) = booking.leases.values()
        return booking.since + self._steady[ticket.function_id] if ticket.function_id in self._steady else NEVER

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
        """Return whether the task may be sent to wait behind the booking's leases."""
        work = sum(self._durations.get(earlier.function_id, NEVER) for earlier in booking.leases.values())
        request = booking.queue.demand.request
        devices = booking.devices
        copy = booking.copy
        limit = booking.queue.demand.limit
        model_matters = copy.is_worth_keeping or ticket.model_worth_keeping
        is_short = work <= (_SHORT_MS if len(booking.leases) == 1 else _ROUND_TRIP_MS)
        return (
            ((is_short and now - booking.since <= _SHORT_MS) or abs(self._steady_end(booking) - now) <= _LEAD_MS)
            and len(booking.leases) < _LONGEST_BOOKING
            and not (booking.node.paused or booking.node.ends_before(request) or request.exclusive)
            and not (limit and limit.room < 0)
            and (not ticket.near or booking.node.offer.host in ticket.near)
            and not any(d.state.fault or d.condition.outside_work or outside_obstacle(request, d) for d in devices)
            and (not model_matters or (copy.model is ticket.model and copy.is_loaded))
            and may_pass(ticket, booking, copy, ahead, now)
        )
