"""The waiting tasks, grouped by demand and kept in the order that they should run."""

from bisect import bisect_left, insort
from collections.abc import Hashable

from gpulease._ledger.placement import queue_of
from gpulease._ledger.records import Demand, DemandQueue, Head, Ticket


class Waiting:
    def __init__(self) -> None:
        self.queues: dict[Demand, DemandQueue] = {}  # Those with a waiting task or a booking
        self.heads: list[Head] = []  # Sorted
        self.tickets: dict[Hashable, tuple[Ticket, DemandQueue]] = {}

    def add(self, ticket: Ticket, demand: Demand) -> DemandQueue:
        queue = self.queues.get(demand)
        if queue is None:
            queue = self.queues[demand] = queue_of(demand)
        head = queue.tickets[0] if queue.tickets else None
        queue.tickets.add(ticket)
        self.tickets[ticket.key] = ticket, queue
        if head is None or ticket < head:
            if head is not None:
                del self.heads[self.position(head)]
            insort(self.heads, (ticket, queue))
        return queue

    def remove(self, key: Hashable) -> None:
        ticket, queue = self.tickets.pop(key)
        if queue.tickets[0] is not ticket:
            queue.tickets.remove(ticket)
            return
        queue.tickets.pop(0)
        queue.passes = 0
        del self.heads[self.position(ticket)]
        if queue.tickets:
            insort(self.heads, (queue.tickets[0], queue))
        else:
            self.drop_if_unused(queue)

    def position(self, ticket: Ticket) -> int:
        """How many queues have a task that is ahead of this one."""
        return bisect_left(self.heads, (ticket,))

    def ahead_of(self, ticket: Ticket) -> list[Head]:
        return self.heads[: self.position(ticket)]

    def drop_if_unused(self, queue: DemandQueue) -> None:
        if not queue.tickets and not queue.booking_count:
            del self.queues[queue.demand]
