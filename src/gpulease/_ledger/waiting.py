"""The waiting tasks, grouped by demand and kept in the order that they should run.

Demands that differ only in their amounts form a family. However many queues it has, a decision sees only its oldest
few, and the least of each amount: where that one does not fit, no other would. So if those few do not fit, the smallest
goes first, whatever its age or priority.
"""

from bisect import bisect_left, insort
from collections.abc import Hashable
from itertools import count, islice
from typing import Any

from sortedcontainers import SortedList

from gpulease._ledger.models import Model
from gpulease._ledger.placement import queue_of
from gpulease._ledger.records import Demand, DemandQueue, Head, Ticket
from gpulease._model.request import Request

_OLDEST_SHOWN = 4
_AMOUNTS = ("fraction", "gpu_memory", "cpus", "memory", "timeout_ms")


def family_of(demand: Demand) -> Demand:
    """Reduce a demand to what decides where it can run, and which amounts it asks for."""
    request = demand.request
    where = {name: getattr(request, name) for name in ("gpus", "pin", "host", "model", "exclusive", "preemptible")}
    amounts: dict[str, Any] = {name: bool(getattr(request, name)) for name in _AMOUNTS}
    return demand._replace(request=Request(**where, **amounts))


class _Family:
    def __init__(self, key: tuple[Demand, Model | None]) -> None:
        self.key = key
        self.by_age: SortedList[Head] = SortedList()
        self.by_amount: dict[str, SortedList[tuple[int, int, DemandQueue]]] = {
            name: SortedList() for name in _AMOUNTS if getattr(key[0].request, name)
        }
        self.members: dict[DemandQueue, tuple[Ticket, int]] = {}  # With its first task and a serial number
        self.shown: dict[DemandQueue, Ticket] = {}

    def to_show(self) -> dict[DemandQueue, Ticket]:
        queues = [queue for _, queue in islice(self.by_age, _OLDEST_SHOWN)]
        if len(self.members) > _OLDEST_SHOWN:
            queues += (least[0][2] for least in self.by_amount.values())
            queues += (queue for queue in self.shown if queue.reserved_on and queue in self.members)
        return {queue: self.members[queue][0] for queue in queues}


class Waiting:
    def __init__(self) -> None:
        self.queues: dict[tuple[Demand, Model | None], DemandQueue] = {}  # Those with a waiting task or a booking
        self.heads: list[Head] = []  # Of the queues that a decision sees. Sorted.
        self.newly_shown: set[DemandQueue] = set()
        self.set_aside: dict[DemandQueue, None] = {}  # No present worker can run them.
        self.tickets: dict[Hashable, tuple[Ticket, DemandQueue]] = {}
        self.borrowers = 0  # How many of them are preemptible or short
        self._families: dict[tuple[Demand, Model | None], _Family] = {}
        self._family_of: dict[DemandQueue, _Family] = {}
        self._serial = count()

    def add(self, ticket: Ticket, demand: Demand) -> DemandQueue:
        model = ticket.model if ticket.model and ticket.model.has_queues else None
        if ticket.model:
            ticket.model.note_arrival(ticket.since)
            if not model:
                ticket.model.keys.add(ticket.key)
        queue = self.queues.get((demand, model))
        if queue is None:
            queue = self.queues[demand, model] = queue_of(demand, model)
        if not queue.tickets:
            queue.filled_at = ticket.since
        queue.tickets.add(ticket)
        self.tickets[ticket.key] = ticket, queue
        self.borrowers += demand.request.preemptible or demand.request.is_short
        if queue.tickets[0] is ticket:
            self._rank(queue)
        return queue

    def remove(self, key: Hashable) -> None:
        ticket, queue = self.tickets.pop(key)
        self.borrowers -= queue.demand.request.preemptible or queue.demand.request.is_short
        if ticket.model:
            ticket.model.keys.discard(key)
        if queue.tickets[0] is not ticket:
            queue.tickets.remove(ticket)
            return
        queue.tickets.pop(0)
        queue.passes = 0
        if not queue.tickets:
            self.set_aside.pop(queue, None)
        self._rank(queue)
        self.drop_if_unused(queue)

    def note_possible(self, queue: DemandQueue) -> None:
        """Set the queue aside while it cannot run, so that it does not hide those that can."""
        if queue.possible == (queue in self.set_aside):
            if queue.possible:
                del self.set_aside[queue]
            else:
                self.set_aside[queue] = None
            self._rank(queue)

    def position(self, ticket: Ticket) -> int:
        """Return how many of `heads` are ahead of this task."""
        return bisect_left(self.heads, (ticket,))

    def ahead_of(self, ticket: Ticket) -> list[Head]:
        return self.heads[: self.position(ticket)]

    def all_heads(self) -> list[Head]:
        return sorted((queue.tickets[0], queue) for queue in self.queues.values() if queue.tickets)

    def validate(self) -> None:
        runnable = [head for head in self.all_heads() if head[1] not in self.set_aside]
        shown = {queue for _, queue in self.heads}
        assert self.heads == [head for head in runnable if head[1] in shown], "the order is wrong"
        assert self.heads[:1] == runnable[:1], "the first task is not seen"
        assert len(self.tickets) == sum(len(each.tickets) for each in self.queues.values()), "a task is in no queue"

    def drop_if_unused(self, queue: DemandQueue) -> None:
        if not queue.tickets and not queue.booking_count:
            del self.queues[queue.demand, queue.model]

    def _rank(self, queue: DemandQueue) -> None:
        """Put the queue in its place in its family, after its first task has changed."""
        family = self._family_of.get(queue)
        stays = bool(queue.tickets) and queue not in self.set_aside
        if family:
            ticket, serial = family.members.pop(queue)
            family.by_age.remove((ticket, queue))
            if not stays:
                del self._family_of[queue]
                for name, least in family.by_amount.items():
                    least.remove((getattr(queue.demand.request, name), serial, queue))
        elif stays:
            key = family_of(queue.demand), queue.model
            serial = next(self._serial)
            family = self._families.get(key) or self._families.setdefault(key, _Family(key))
            self._family_of[queue] = family
            for name, least in family.by_amount.items():
                least.add((getattr(queue.demand.request, name), serial, queue))
        else:
            return
        if stays:
            family.members[queue] = queue.tickets[0], serial
            family.by_age.add((queue.tickets[0], queue))
        self._show(family)

    def _show(self, family: _Family) -> None:
        before = family.shown
        family.shown = family.to_show()
        for queue, ticket in before.items():
            if family.shown.get(queue) is not ticket:
                del self.heads[self.position(ticket)]
        for queue, ticket in family.shown.items():
            if before.get(queue) is not ticket:
                insort(self.heads, (ticket, queue))
            if queue not in before:
                self.newly_shown.add(queue)
        if not family.members:
            del self._families[family.key]
