"""Which preemptible tasks must stop for waiting tasks of a higher priority.

Choices are tried out on the real books, with the ordinary rules of placement, and then undone.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.leases import LeaseRecord, LeaseState, LeaseTable, TaskRecord
from gpulease._ledger.placement import place
from gpulease._ledger.records import Booking, DemandQueue, Head, Ticket
from gpulease._ledger.reservations import Passing
from gpulease._model.turns import fewest

_MOST_SERVED = 64  # Of one queue's tasks at one time


def to_preempt(table: LeaseTable, now: int, least_run: int) -> list[TaskRecord]:
    heads = list(table.ledger.waiting.heads)
    running = [lease for lease in table.leases.values() if lease.task.demand.request.preemptible] if heads else []
    stoppable = {lease.task for lease in running if _is_stoppable(table, lease, now - least_run)}
    if not any(heads[0][0].order[0] < task.order[0] for task in stoppable):
        return []
    with ExitStack() as undo:
        return list(_Trial(table, now, undo).run(heads, stoppable))


def _is_stoppable(table: LeaseTable, lease: LeaseRecord, latest_start: int) -> bool:
    booking = table.ledger.bookings[lease.grant.lease]
    return lease.state is LeaseState.RUNNING and len(booking.leases) == 1 and booking.since <= latest_start


class _Trial:
    def __init__(self, table: LeaseTable, now: int, undo: ExitStack) -> None:
        self._leases = table.leases
        self._ledger = table.ledger
        self._now = now
        self._undo = undo
        self._blocked: list[Head] = []  # Nothing can be stopped for them, so what they reserve is of no use to others.

    def run(self, heads: Sequence[Head], stoppable: set[TaskRecord]) -> Iterator[TaskRecord]:
        leaving = {each for each in self._ledger.bookings.values() if all(self._leases[n].reason for n in each.leases)}
        self._undo.enter_context(_unbooked(list(leaving)))
        # The lowest priority first, and of those the one that loses the least work.
        candidates = sorted(stoppable, key=lambda task: (-task.order[0], -self._bookings([task])[0].since))
        waiting = sorted((ticket, queue) for _, queue in heads for ticket in islice(queue.tickets, _MOST_SERVED))
        for ticket, queue in waiting:
            if queue in self._ledger.deferred or any(queue is other for _, other in self._blocked):
                continue
            lower = [task for task in candidates if task.order[0] > ticket.order[0]]
            if not lower:
                return
            victims = fewest(lower, partial(self._fits_without, ticket, queue))
            if victims is None:
                self._blocked.append((ticket, queue))
                continue
            self._undo.enter_context(_unbooked(self._bookings(victims)))
            for booking in self._fit(ticket, queue):
                for device in booking.devices:
                    self._undo.callback(setattr, device.state, "user", device.state.user)
                booking.book()
                self._undo.callback(booking.unbook)
            candidates = [task for task in candidates if task not in victims]
            yield from victims

    def _bookings(self, tasks: Sequence[TaskRecord]) -> list[Booking]:
        return [self._ledger.bookings[lease] for task in tasks for lease in task.leases]

    def _fits_without(self, ticket: Ticket, queue: DemandQueue, victims: Sequence[TaskRecord]) -> bool:
        with _unbooked(self._bookings(victims)):
            return bool(self._fit(ticket, queue))

    def _fit(self, ticket: Ticket, queue: DemandQueue) -> list[Booking]:
        nodes = self._ledger.nodes.values()
        demand = queue.demand
        passing = Passing(
            self._blocked, ticket, demand.request, self._ledger.most_passes, self._now, limit=demand.limit
        )
        if queue.roles:
            places = plan_group(queue, nodes, When.NOW, lambda node: passing.holds_on(node, nodes)) or []
            return [at.planned_for(role) for role, at in zip(queue.ranks(), places, strict=False)]
        for node in nodes:
            if at := place(queue, ticket, node, passing.holds_on(node, nodes)):
                return [at.planned_for(queue)]
        return []


@contextmanager
def _unbooked(bookings: Sequence[Booking]) -> Iterator[None]:
    for booking in bookings:
        booking.unbook()
    try:
        yield
    finally:
        for booking in bookings:
            booking.book()
