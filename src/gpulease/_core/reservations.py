"""When a task may pass one that does not fit yet, and what is kept for the one that waits."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gpulease._core.book import NEVER, Head, Lane, Node, Shape, Ticket
from gpulease._core.gang import When, plan_group
from gpulease._core.placement import NO_HOLDS, Holds, Reservation, competes, is_harmless, reservation_of, reserve
from gpulease._core.request import Request


@dataclass(slots=True)
class Passing:
    """One task's attempt to start before the shapes that are `ahead` of it."""

    ahead: Sequence[Head]
    ticket: Ticket
    request: Request
    most_passes: int
    now: int

    def reserve_best(self, nodes: Sequence[Node]) -> None:
        """Let each task that may not be passed reserve the one of these workers that is closest to free."""
        for shape in (shape for shape in self._concerned(None) if not shape.roles and self._is_due(shape)):
            options = filter(None, (reserve(shape, node, NO_HOLDS) for node in nodes if not _site_near(shape, node)))
            for option in sorted(options, key=lambda reservation: (reservation.in_the_way, reservation.start)):
                if self._is_due(shape) and not _site_near(shape, option.node):
                    shape.sites[option.node] = None

    def holds_on(self, node: Node, everywhere: Iterable[Node], *, may_reserve: bool = True) -> Holds:
        """What the tasks ahead keep on this worker's host that this one may not use.

        A task that may not be passed, and has no reservation yet, makes one here.
        """
        taken, binding = Holds(), Holds()
        unreserved = {seat.card for seat in node.seats if seat.card.booked < seat.card.capacity}
        for shape in self._concerned(node):
            site = _site_near(shape, node) if shape.sites else None
            if not site and not (may_reserve and self._is_due(shape)):
                continue
            if shape.roles:
                reservations = _group_reservations(shape, node, everywhere)
            else:
                reservations = _task_reservations(shape, site, node, taken)
            for reservation in reservations:
                taken.add(reservation)
                if not is_harmless(self.request, reservation, self.now):
                    binding.add(reservation)
                if reservation.start == NEVER:
                    unreserved.difference_update(reservation.cards)
            if not unreserved and self.request.gpu_count:
                binding.leaves_no_gpu = True
                break
        return binding

    def count(self, lanes: Sequence[Lane]) -> None:
        most = self.most_passes
        for shape in [shape for _, shape in self.ahead if shape.passes < most]:
            for lane in lanes:
                if competes(shape, lane):
                    shape.passes += 1
                    break

    def _concerned(self, node: Node | None) -> list[Shape]:
        """A quick sieve for the shapes that may be due, or may have a reservation on this worker's host."""
        most, priority = self.most_passes, self.ticket.order[0]
        if not most or (self.ahead and self.ahead[0][0].order[0] < priority) or (node and len(node.neighbours) > 1):
            return [shape for _, shape in self.ahead]
        return [shape for _, shape in self.ahead if (node in shape.sites if shape.sites else shape.passes >= most)]

    def _is_due(self, shape: Shape) -> bool:
        """Whether the shape's first task that has no reservation may no longer be passed."""
        reserved = len(shape.sites)
        if reserved >= (1 if shape.roles else len(shape.queue)):
            return False
        order, passer = shape.queue[reserved].order, self.ticket.order
        passes = 0 if reserved else shape.passes
        return order < passer and (passes >= self.most_passes or order[0] < passer[0])


def _site_near(shape: Shape, node: Node) -> Node | None:
    for other in node.neighbours:
        if other in shape.sites:
            return other
    return None


def _task_reservations(shape: Shape, site: Node | None, node: Node, taken: Holds) -> list[Reservation]:
    for worker in [site] if site else node.neighbours:
        if reservation := reserve(shape, worker, taken):
            shape.sites[worker] = None
            return [reservation]
    if site and not reserve(shape, site, NO_HOLDS):
        del shape.sites[site]  # It cannot run here any more, so it may reserve elsewhere.
    return []


def _group_reservations(shape: Shape, node: Node, everywhere: Iterable[Node]) -> list[Reservation]:
    """A group reserves a fixed place for each rank. It still starts elsewhere if that is free sooner."""
    if not shape.sites:
        places = plan_group(shape, everywhere, When.ONCE_OURS_END) or []
        roles = (role for role, size in shape.roles for _ in range(size))
        shape.reserved = [
            Lane(0, role, at.node, at.seats, at.sizes, 0) for role, at in zip(roles, places, strict=False)
        ]
        shape.sites = dict.fromkeys(place.node for place in places)
    parts = [reservation_of(rank.shape, rank.node, [seat.card for seat in rank.seats]) for rank in shape.reserved]
    start = max((part.start for part in parts), default=0)
    return [part._replace(start=start) for part in parts if part.node in node.neighbours]
