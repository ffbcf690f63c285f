"""When a task may pass one that does not fit yet, and what is kept for the one that waits."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable, Sequence

from gpulease._core.book import Lane, Node, Shape, Ticket
from gpulease._core.gang import When, plan_group
from gpulease._core.placement import NO_HOLDS, Holds, competes, is_harmless, reservation_of, reserve
from gpulease._core.request import Request


def reserve_where_due(ahead: Sequence[Shape], passer: Ticket, nodes: Sequence[Node], most_passes: int) -> None:
    """Before `passer` starts on one of `nodes`, let each task that it may not pass reserve one."""
    for shape in ahead:
        if shape.roles or not _is_due(shape, passer, most_passes):
            continue
        hosts = (node for node in nodes if not any(other in shape.sites for other in node.neighbours))
        workers = dict.fromkeys(other for node in hosts for other in node.neighbours)
        options = filter(None, (reserve(shape, worker, NO_HOLDS) for worker in workers))
        for option in sorted(options, key=lambda reservation: (reservation.in_the_way, reservation.start)):
            if not any(other in shape.sites for other in option.node.neighbours):
                shape.sites[option.node] = None
                if not _is_due(shape, passer, most_passes):
                    break


def reserve_for_groups(ahead: Sequence[Shape], passer: Ticket, nodes: Iterable[Node], most_passes: int) -> None:
    """A group reserves a fixed place for each rank. It still starts elsewhere if that is free sooner."""
    for shape in ahead:
        if shape.roles and not shape.sites and _is_due(shape, passer, most_passes):
            places = plan_group(shape, nodes, When.ONCE_OURS_END) or []
            roles = (role for role, size in shape.roles for _ in range(size))
            shape.reserved = [
                Lane(0, role, at.node, at.seats, at.sizes, 0) for role, at in zip(roles, places, strict=False)
            ]
            shape.sites = dict.fromkeys(place.node for place in places)


def _is_due(shape: Shape, passer: Ticket, most_passes: int) -> bool:
    """Whether the shape's first task that has no reservation may no longer be passed."""
    if len(shape.sites) >= len(shape.queue):
        return False
    order = shape.queue[len(shape.sites)].order
    if order > passer.order:
        return False
    passed_enough = len(shape.passers) >= most_passes and (not most_passes or shape.passers[0] > order)
    return passed_enough or order[0] < passer.order[0]


def holds_against(request: Request, ahead: Sequence[Shape], node: Node, now: int) -> Holds:
    """What the tasks ahead have reserved on this worker's host that this request may not use."""
    taken, binding = Holds(), Holds()
    for shape in ahead:
        for site in node.neighbours:
            if site not in shape.sites:
                continue
            if shape.roles:
                parts = [reservation_of(r.shape, r.node, [seat.card for seat in r.seats]) for r in shape.reserved]
                start = max(part.start for part in parts)
                for part in (part._replace(start=start) for part in parts if part.node is site):
                    taken.add(part)
                    if not is_harmless(request, part, now):
                        binding.add(part)
            elif reservation := reserve(shape, site, taken):
                taken.add(reservation)
                if not is_harmless(request, reservation, now):
                    binding.add(reservation)
            elif not reserve(shape, site, NO_HOLDS):
                del shape.sites[site]  # It cannot run here any more, so it may reserve elsewhere.
    return binding


def count_pass(ahead: Sequence[Shape], passer: Ticket, lanes: Sequence[Lane], most_passes: int) -> None:
    # A task has been passed N times exactly when the N youngest passers are all younger than it.
    for shape in ahead:
        passers = shape.passers
        if (
            most_passes
            and (len(passers) < most_passes or passers[0] < passer.order)
            and any(competes(shape, lane) for lane in lanes)
        ):
            insort(passers, passer.order)
            del passers[:-most_passes]
