"""The waiting tasks, grouped by demand and kept in the order that they should run."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Hashable

from gpulease._core.book import Demand, Head, Shape, Ticket
from gpulease._core.placement import shape_of


class Queue:
    def __init__(self) -> None:
        self.shapes: dict[Demand, Shape] = {}  # Those with a waiting task or a lane
        self.heads: list[Head] = []  # Sorted
        self.tickets: dict[Hashable, tuple[Ticket, Shape]] = {}

    def add(self, ticket: Ticket, demand: Demand) -> Shape:
        shape = self.shapes.get(demand)
        if shape is None:
            shape = self.shapes[demand] = shape_of(demand)
        head = shape.queue[0] if shape.queue else None
        shape.queue.add(ticket)
        self.tickets[ticket.key] = ticket, shape
        if head is None or ticket < head:
            if head is not None:
                del self.heads[self.position(head)]
            insort(self.heads, (ticket, shape))
        return shape

    def remove(self, key: Hashable) -> None:
        ticket, shape = self.tickets.pop(key)
        if shape.queue[0] is not ticket:
            shape.queue.remove(ticket)
            return
        shape.queue.pop(0)
        shape.passes = 0
        del self.heads[self.position(ticket)]
        if shape.queue:
            insort(self.heads, (shape.queue[0], shape))
        else:
            self.drop_if_unused(shape)

    def position(self, ticket: Ticket) -> int:
        """How many shapes have a task that is ahead of this one."""
        return bisect_left(self.heads, (ticket,))

    def ahead_of(self, ticket: Ticket) -> list[Head]:
        return self.heads[: self.position(ticket)]

    def drop_if_unused(self, shape: Shape) -> None:
        if not shape.queue and not shape.lane_count:
            del self.shapes[shape.demand]
