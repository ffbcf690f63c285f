"""Placing all ranks of a group at once, on as few workers as will do.

Ranks are booked one by one on copies of the workers, with the ordinary rules, so a failure changes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from itertools import groupby

from gpulease._core.book import Card, Counter, Lane, Node, Seat, Shape, Ticket
from gpulease._core.gpu import Condition
from gpulease._core.placement import NO_HOLDS, Holds, Placement, place, shape_of

_TICKET = Ticket((), None)


class When(Enum):
    NOW = auto()
    ONCE_OURS_END = auto()
    EVER = auto()  # Outsiders may leave too


def plan_group(
    shape: Shape, nodes: Iterable[Node], when: When, holds_on: Callable[[Node], Holds] = lambda _: NO_HOLDS
) -> list[Placement] | None:
    """A placement for each rank, in order of rank."""
    copies = _Copies(when)
    spare = [copies.of(node, holds_on(node)) for node in nodes]
    # Copies of the roles too, because a shape caches what it learns about each worker.
    roles = [replace(role, matches={}) for role, _ in shape.roles]
    ranks = [role for role, (_, count) in zip(roles, shape.roles, strict=True) for _ in range(count)]
    left = sorted(range(len(ranks)), key=lambda rank: _choosiness(ranks[rank]), reverse=True)
    placed: dict[int, Lane] = {}

    def merit(node: Node) -> tuple[int, ...]:
        lanes = _fill(node, ranks, left).values()
        for lane in lanes:
            lane.unbook()
        free = sum(not seat.card.lanes for seat in node.seats)
        in_the_way = sum(len(copies.seats[seat].card.lanes) for lane in lanes for seat in lane.seats)
        return sum(len(lane.seats) for lane in lanes), len(lanes), -in_the_way, -free

    while left:
        best = max(spare, key=merit, default=None)
        if best is None or not (lanes := _fill(best, ranks, left)):
            return None
        spare.remove(best)
        placed |= lanes
        left = [rank for rank in left if rank not in lanes]
    return [
        Placement((), copies.nodes[lane.node], tuple(copies.seats[seat] for seat in lane.seats), lane.sizes)
        for _, lane in sorted(placed.items())
    ]


def _choosiness(role: Shape) -> tuple[int, ...]:
    request = role.demand.request
    return bool(request.pin or request.host), bool(request.model), request.gpus, request.gpu_memory, request.fraction


def _fill(node: Node, ranks: list[Shape], left: list[int]) -> dict[int, Lane]:
    """Book as many of the ranks that are left as fit on this worker."""
    lanes: dict[int, Lane] = {}
    for role, alike in groupby(left, ranks.__getitem__):
        wanted = list(alike)
        holds = _all_but_the_best(role, len(wanted), node)
        for rank in wanted:
            if not (placement := place(role, _TICKET, node, holds)):
                break
            lanes[rank] = Lane(0, role, node, placement.seats, placement.sizes, since=0)
            lanes[rank].book()
    return lanes


def _all_but_the_best(role: Shape, count: int, node: Node) -> Holds:
    """Keeps a role's ranks to the best connected set of GPUs, chosen as if for one wide task."""
    request = role.demand.request
    if request.gpus and 1 < count * request.gpus < len(node.seats):
        demand = role.demand._replace(request=request._replace(gpus=count * request.gpus))
        if wide := place(shape_of(demand), _TICKET, node, NO_HOLDS):
            return Holds(cards={seat.card for seat in node.seats if seat not in wide.seats})
    return NO_HOLDS


class _Copies:
    def __init__(self, when: When) -> None:
        self._when = when
        self._cards: dict[Card, Card] = {}
        self._counters: dict[Counter, Counter] = {}
        self.nodes: dict[Node, Node] = {}  # The originals, by copy
        self.seats: dict[Seat, Seat] = {}

    def of(self, node: Node, holds: Holds) -> Node:
        now, ever = self._when is When.NOW, self._when is When.EVER
        copy = replace(node, lanes=set(node.lanes if now else ()), neighbours=[])
        copy.exclusive = now and (node.exclusive or node in holds.whole_nodes)
        if ever:
            copy.paused, copy.offer = False, replace(node.offer, ends_at=None)
        copy.counters = {
            name: self._counters.setdefault(each, Counter(each.total, now * (each.used + holds.amounts.get(each, 0))))
            for name, each in node.counters.items()
        }
        # Where all count as free, those that will be free soonest come first.
        by_wait = sorted(
            node.seats, key=lambda s: (max((x.deadline for x in s.card.lanes), default=0), len(s.card.lanes))
        )
        seats = []
        for seat in by_wait:
            card = seat.card
            blank = Card(card.capacity, fault=card.fault, drained=card.drained and not ever)
            if now:
                blank = replace(card, lanes=set(card.lanes))
            condition = (
                Condition()
                if ever
                else seat.condition._replace(other_run=card in holds.cards or seat.condition.other_run)
            )
            seats.append(Seat(seat.gpu, self._cards.setdefault(card, blank), condition))
            if now and card.user is node:
                seats[-1].card.user = copy
            self.seats[seats[-1]] = seat
        copy.seats = tuple(seats)
        self.nodes[copy] = node
        return copy
