"""When a task may pass one that does not fit yet, and what is kept for the one that waits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.placement import NO_HOLDS, Holds, Reservation, competes, is_harmless, reservation_of, reserve
from gpulease._ledger.records import NEVER, Booking, DemandQueue, Head, Node, Ticket
from gpulease._model.request import Request


@dataclass(slots=True)
class Passing:
    """One task's attempt to start before the queues that are `ahead` of it."""

    ahead: Sequence[Head]
    ticket: Ticket
    request: Request
    most_passes: int
    now: int
    fillers_wait: bool = False  # Some of the waiting tasks are preemptible.

    def reserve_best(self, nodes: Sequence[Node]) -> None:
        """Let each task that may not be passed reserve the one of these workers that is closest to free."""
        for queue in (queue for queue in self._concerned(None) if not queue.roles and self._is_due(queue)):
            options = filter(None, (reserve(queue, node, NO_HOLDS) for node in nodes if not _site_near(queue, node)))
            for option in sorted(options, key=lambda reservation: (reservation.in_the_way, reservation.start)):
                if self._is_due(queue) and not _site_near(queue, option.node):
                    queue.reserved_on[option.node] = None

    def holds_on(self, node: Node, everywhere: Iterable[Node], *, may_reserve: bool = True) -> Holds:
        """What the tasks ahead keep on this worker's host that this one may not use.

        A task that may not be passed, and has no reservation yet, makes one here.
        """
        taken, binding = Holds(), Holds()
        unreserved = {device.state for device in node.devices if device.state.booked < device.state.capacity}
        for queue in self._concerned(node):
            site = _site_near(queue, node) if queue.reserved_on else None
            if not site and not (may_reserve and self._is_due(queue)):
                continue
            if queue.roles:
                reservations = _group_reservations(queue, node, everywhere)
            else:
                reservations = _task_reservations(queue, site, node, taken)
            for reservation in reservations:
                taken.add(reservation)
                if not (is_harmless(self.request, reservation, self.now) or self._may_fill(queue, reservation)):
                    binding.add(reservation)
                if reservation.start == NEVER:
                    unreserved.difference_update(reservation.gpu_states)
            if not unreserved and self.request.gpu_count and not self.fillers_wait:
                binding.leaves_no_gpu = True
                break
        return binding

    def count(self, bookings: Sequence[Booking]) -> None:
        most = self.most_passes
        for queue in [queue for _, queue in self.ahead if queue.passes < most]:
            for booking in bookings:
                if competes(queue, booking):
                    queue.passes += 1
                    break

    def _may_fill(self, queue: DemandQueue, reservation: Reservation) -> bool:
        """It can be stopped when the rest is free. From then on no more is lent, so that the wait ends."""
        return self.request.preemptible and reservation.waits_long and queue.tickets[0].order[0] < self.ticket.order[0]

    def _concerned(self, node: Node | None) -> list[DemandQueue]:
        """A quick sieve for the queues that may be due, or may have a reservation on this worker's host."""
        most, priority = self.most_passes, self.ticket.order[0]
        if not most or (self.ahead and self.ahead[0][0].order[0] < priority) or (node and len(node.neighbours) > 1):
            return [queue for _, queue in self.ahead]
        return [
            queue
            for _, queue in self.ahead
            if (node in queue.reserved_on if queue.reserved_on else queue.passes >= most)
        ]

    def _is_due(self, queue: DemandQueue) -> bool:
        """Whether the queue's first task that has no reservation may no longer be passed."""
        reserved = len(queue.reserved_on)
        if reserved >= (1 if queue.roles else len(queue.tickets)):
            return False
        order, passer = queue.tickets[reserved].order, self.ticket.order
        passes = 0 if reserved else queue.passes
        return order < passer and (passes >= self.most_passes or order[0] < passer[0])


def _site_near(queue: DemandQueue, node: Node) -> Node | None:
    for other in node.neighbours:
        if other in queue.reserved_on:
            return other
    return None


def _task_reservations(queue: DemandQueue, site: Node | None, node: Node, taken: Holds) -> list[Reservation]:
    for worker in [site] if site else node.neighbours:
        if reservation := reserve(queue, worker, taken):
            queue.reserved_on[worker] = None
            return [reservation]
    if site and not reserve(queue, site, NO_HOLDS):
        del queue.reserved_on[site]  # It cannot run here any more, so it may reserve elsewhere.
    return []


def _group_reservations(queue: DemandQueue, node: Node, everywhere: Iterable[Node]) -> list[Reservation]:
    """A group reserves a fixed place for each rank. It still starts elsewhere if that is free sooner."""
    if not queue.reserved_on:
        places = plan_group(queue, everywhere, When.ONCE_OURS_END) or plan_group(queue, everywhere, When.IN_TURN) or []
        queue.reserved = [at.planned_for(role) for role, at in zip(queue.ranks(), places, strict=False)]
        queue.reserved_on = dict.fromkeys(place.node for place in places)
    parts = [
        reservation_of(rank.queue, rank.node, [device.state for device in rank.devices]) for rank in queue.reserved
    ]
    start = max((part.start for part in parts), default=0)
    waits_long = any(part.waits_long for part in parts)
    return [part._replace(start=start, waits_long=waits_long) for part in parts if part.node in node.neighbours]
