"""Which preemptible tasks must stop for waiting tasks of a higher priority.

It tries things out on the real books, with the ordinary rules of placement, and leaves them as it found them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice

from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.leases import LeaseRecord, LeaseTable, State
from gpulease._ledger.placement import place
from gpulease._ledger.records import Booking, DemandQueue, Head, Ticket
from gpulease._ledger.reservations import Passing
from gpulease._ledger.tasks import TaskRecord
from gpulease._model.victims import fewest

_MOST_SERVED = 64  # Of one queue's tasks at one time


def to_preempt(table: LeaseTable, now: int, least_run: int) -> list[TaskRecord]:
    heads = list(table.ledger.waiting.heads)
    running = [lease for lease in table.leases.values() if lease.task.demand.request.preemptible] if heads else []
    ripe = {lease.task for lease in running if _is_ripe(table, lease, now - least_run)}
    if not any(heads[0][0].order[0] < task.order[0] for task in ripe):
        return []
    with ExitStack() as undo:
        return list(_Trial(table, now, undo).run(heads, ripe))


def _is_ripe(table: LeaseTable, lease: LeaseRecord, latest_start: int) -> bool:
    booking = table.ledger.bookings[lease.grant.lease]
    return lease.state is State.RUNNING and len(booking.leases) == 1 and booking.since <= latest_start


class _Trial:
    def __init__(self, table: LeaseTable, now: int, undo: ExitStack) -> None:
        self._table, self._ledger, self._now, self._undo = table, table.ledger, now, undo
        self._blocked: list[Head] = []  # Nothing can be stopped for them, so what they reserve is of no use to others.

    def run(self, heads: Sequence[Head], ripe: set[TaskRecord]) -> Iterator[TaskRecord]:
        leases = self._table.leases
        leaving = {each for each in self._ledger.bookings.values() if all(leases[n].reason for n in each.leases)}
        self._undo.enter_context(_lifted(list(leaving)))
        # The lowest priority first, and of those the one that loses the least work.
        candidates = sorted(ripe, key=lambda task: (-task.order[0], -self._bookings([task])[0].since))
        waiting = sorted((ticket, queue) for _, queue in heads for ticket in islice(queue.tickets, _MOST_SERVED))
        for ticket, queue in waiting:
            if queue in self._ledger.deferred or any(queue is other for _, other in self._blocked):
                continue
            lower = [task for task in candidates if task.order[0] > ticket.order[0]]
            if not lower:
                return
            victims = fewest(lower, partial(self._make_room, ticket, queue))
            if victims is None:
                self._blocked.append((ticket, queue))
                continue
            self._undo.enter_context(_lifted(self._bookings(victims)))
            for booking in self._fit(ticket, queue):
                self._undo.enter_context(_booked(booking))
            candidates = [task for task in candidates if task not in victims]
            yield from victims

    def _bookings(self, tasks: Sequence[TaskRecord]) -> list[Booking]:
        return [self._ledger.bookings[lease] for task in tasks for lease in task.leases]

    def _make_room(self, ticket: Ticket, queue: DemandQueue, victims: Sequence[TaskRecord]) -> bool:
        with _lifted(self._bookings(victims)):
            return bool(self._fit(ticket, queue))

    def _fit(self, ticket: Ticket, queue: DemandQueue) -> list[Booking]:
        nodes = self._ledger.nodes.values()
        passing = Passing(self._blocked, ticket, queue.demand.request, self._ledger.most_passes, self._now)
        if queue.roles:
            places = plan_group(queue, nodes, When.NOW, lambda node: passing.holds_on(node, nodes)) or []
            roles = queue.ranks()
        else:
            options = (place(queue, ticket, node, passing.holds_on(node, nodes)) for node in nodes)
            places, roles = list(islice(filter(None, options), 1)), [queue]
        return [at.planned_for(role) for role, at in zip(roles, places, strict=False)]


@contextmanager
def _lifted(bookings: Sequence[Booking]) -> Iterator[None]:
    for booking in bookings:
        booking.unbook()
    try:
        yield
    finally:
        for booking in bookings:
            booking.book()


@contextmanager
def _booked(booking: Booking) -> Iterator[None]:
    users = [(device.state, device.state.user) for device in booking.devices]
    booking.book()
    try:
        yield
    finally:
        booking.unbook()
        for state, user in users:
            state.user = user
