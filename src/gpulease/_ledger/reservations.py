"""When a task may pass one that does not fit yet, and what is kept for the one that waits.

So that GPUs do not idle, a task may be passed `most_passes` times, but never by a lower priority. Then it reserves the
GPUs that are closest to free. Of equal requests only the first counts its passes, or a long queue would reserve
everything at once. Reserved GPUs still go to a task whose timeout ends it in time, and to those that may borrow them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.placement import NO_HOLDS, Holds, Reservation, competes, is_harmless, reservation_of, reserve
from gpulease._ledger.quota import Quota
from gpulease._ledger.reasons import waits_only_its_turn
from gpulease._ledger.records import NEVER, Booking, DemandQueue, Head, Node, Ticket
from gpulease._model.request import SHORT, Request


@dataclass(slots=True)
class Passing:
    """One task's attempt to start before the queues that are `ahead` of it."""

    ahead: Sequence[Head]
    ticket: Ticket
    request: Request
    most_passes: int
    now: int
    borrowers_wait: bool = False
    limit: Quota | None = None

    def reserve_best(self, nodes: Sequence[Node]) -> None:
        """Let each task that may not be passed reserve the one of these workers that is closest to free."""
        for queue in (queue for queue in self._candidates(None) if not queue.roles and self._is_due(queue)):
            options = (reserve(queue, node, NO_HOLDS) for node in nodes if not _reserved_neighbour(queue, node))
            for option in sorted(filter(None, options), key=lambda each: (each.in_the_way, each.start)):
                if self._is_due(queue) and not _reserved_neighbour(queue, option.node):
                    queue.reserved_on[option.node] = None

    def holds_on(self, node: Node, everywhere: Iterable[Node], *, may_reserve: bool = True) -> Holds:
        """Return what the tasks ahead keep on this worker's host that this one may not use.

        A task that may not be passed, and has no reservation yet, makes one here.
        """
        taken = Holds()
        binding = Holds(of_limit=self._kept_of_limit(everywhere))
        unreserved = {device.state for device in node.devices if device.state.booked < device.state.capacity}
        for queue in self._candidates(node):
            site = _reserved_neighbour(queue, node) if queue.reserved_on else None
            if not site and not (may_reserve and self._is_due(queue)):
                continue
            if queue.roles:
                reservations = _group_reservations(queue, node, everywhere)
            else:
                reservations = _task_reservations(queue, site, node, taken)
            for reservation in reservations:
                taken.add(reservation)
                if not (is_harmless(self.request, reservation, self.now) or self._may_borrow(queue, reservation)):
                    binding.add(reservation)
                if reservation.start == NEVER:
                    unreserved.difference_update(reservation.gpu_states)
            if not unreserved and self.request.gpu_count and not self.borrowers_wait:
                binding.leaves_no_gpu = True
                break
        return binding

    def _kept_of_limit(self, everywhere: Iterable[Node]) -> int:
        """Return what a wide task that may not be passed needs of the quota. Free GPUs alone would not start it."""
        if not self.limit:
            return 0
        for ticket, queue in self.ahead:
            needs = queue.demand.least_gpus if queue.demand.quota is self.limit else 0
            is_due = queue.passes >= self.most_passes or ticket.order[0] < self.ticket.order[0]
            if is_due and 0 < needs <= self.limit.most and waits_only_its_turn(queue, list(everywhere)):
                return needs
        return 0

    def count(self, bookings: Sequence[Booking]) -> None:
        """Count a pass against each task ahead that could have used any of these bookings."""
        most = self.most_passes
        for queue in [queue for _, queue in self.ahead if queue.passes < most]:
            for booking in bookings:
                if competes(queue, booking):
                    queue.passes += 1
                    break

    def _may_borrow(self, queue: DemandQueue, reservation: Reservation) -> bool:
        """Return whether this task may borrow it. No borrower is a reason to lend more, so the wait is bounded.

        A short task may if one in the way can run for longer than `SHORT`, which is thus the most that it delays.
        """
        if self.request.is_short and reservation.firm_until > self.now + SHORT * 1000:
            return True
        is_outranked = queue.tickets[0].order[0] < self.ticket.order[0]  # So it is stopped when the rest is free.
        return self.request.preemptible and bool(reservation.firm_until) and is_outranked

    def _candidates(self, node: Node | None) -> list[DemandQueue]:
        """Return, quickly, the queues that may be due, or may have a reservation on this worker's host."""
        most = self.most_passes
        priority = self.ticket.order[0]
        if not most or (self.ahead and self.ahead[0][0].order[0] < priority) or (node and len(node.neighbours) > 1):
            return [queue for _, queue in self.ahead]
        return [
            queue
            for _, queue in self.ahead
            if (node in queue.reserved_on if queue.reserved_on else queue.passes >= most)
        ]

    def _is_due(self, queue: DemandQueue) -> bool:
        """Return whether the queue's first task that has no reservation may no longer be passed."""
        reserved = len(queue.reserved_on)
        if reserved >= (1 if queue.roles else len(queue.tickets)):
            return False
        order = queue.tickets[reserved].order
        passes = 0 if reserved else queue.passes
        return order < self.ticket.order and (passes >= self.most_passes or order[0] < self.ticket.order[0])


def _reserved_neighbour(queue: DemandQueue, node: Node) -> Node | None:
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
    """Reserve a fixed place for each rank. The group still starts elsewhere if that is free sooner."""
    if not queue.reserved_on:
        places = plan_group(queue, everywhere, When.ONCE_OURS_END) or plan_group(queue, everywhere, When.IN_TURN) or []
        queue.reserved = [at.planned_for(role) for role, at in zip(queue.ranks(), places, strict=False)]
        queue.reserved_on = dict.fromkeys(place.node for place in places)
    parts = [reservation_of(rank.queue, rank.node, [each.state for each in rank.devices]) for rank in queue.reserved]
    start = max((part.start for part in parts), default=0)
    firm_until = max((part.firm_until for part in parts), default=0)
    return [part._replace(start=start, firm_until=firm_until) for part in parts if part.node in node.neighbours]
