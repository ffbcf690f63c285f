"""The rules for where a task fits now, and which of those places is best."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from gpulease._core.book import NEVER, Card, Counter, Demand, Lane, Node, Seat, Shape, Ticket
from gpulease._core.gpu import FAR
from gpulease._core.matching import Cause, is_host, mismatch
from gpulease._core.request import WHOLE, Request

_MOST_COMBINATIONS = 100  # Past this, GPU sets are grown from each GPU instead of all being compared


class Placement(NamedTuple):
    cost: tuple[int, ...]  # Lower is better, across workers too
    node: Node
    seats: tuple[Seat, ...]
    sizes: tuple[int, ...]


class Reservation(NamedTuple):
    """What a waiting task keeps for itself on one worker."""

    shape: Shape
    node: Node
    cards: tuple[Card, ...]
    start: int  # When timeouts guarantee that all of it is free
    in_the_way: int  # How many running tasks it waits for


@dataclass(slots=True)
class Holds:
    """The sum of several reservations."""

    cards: set[Card] = field(default_factory=set)
    amounts: dict[Counter, int] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)  # Those with any reservation
    whole_nodes: set[Node] = field(default_factory=set)
    leaves_no_gpu: bool = False  # For this task, or any that is behind it

    def add(self, reservation: Reservation) -> None:
        shape, node = reservation.shape, reservation.node
        self.cards.update(reservation.cards)
        self.nodes.add(node)
        for name, amount in shape.needs:
            counter = node.counters[name]
            self.amounts[counter] = self.amounts.get(counter, 0) + amount
        if shape.demand.request.exclusive:
            self.whole_nodes.add(node)


NO_HOLDS = Holds()


def shape_of(demand: Demand, *, is_rank: bool = False) -> Shape:
    request = demand.request
    parts, room = request.gpus * WHOLE or request.fraction, request.gpu_memory or min(request.gpu_count, 1)
    shape = Shape(demand, _needs(demand, is_rank), parts, room)
    shape.roles = [(shape_of(Demand(role.request, demand.workers), is_rank=True), role.size) for role in demand.roles]
    return shape


def _needs(demand: Demand, is_rank: bool) -> tuple[tuple[str, int], ...]:
    request = demand.request
    slots = int(not (request.gpu_count or request.cpus or is_rank))  # A group's size is limit enough.
    own = (("cpus", request.cpus), ("memory", request.memory), ("slots", slots))
    others = ((f"resource {name}", amount) for name, amount in demand.resources)
    return tuple((name, amount) for name, amount in (*own, *others) if amount)


def node_mismatch(shape: Shape, node: Node) -> tuple[Cause, str] | None:
    """Why this worker can never run the task, its GPUs aside; with the counter's name, if one is short."""
    demand, offer = shape.demand, node.offer
    if demand.request.host and not is_host(offer.host, demand.request.host):
        return Cause.OTHER_HOST, ""
    if demand.workers and demand.workers.isdisjoint(offer.aliases):
        return Cause.OTHER_WORKER, ""
    for name, amount in shape.needs:
        if name not in node.counters or node.counters[name].total < amount:
            return Cause.TOO_LITTLE, name
    return None


def seat_mismatches(request: Request, node: Node) -> dict[Seat, Cause | None]:
    """For each of the worker's GPUs, why it can never serve the request."""
    causes = {
        seat: mismatch(request, seat.gpu) or (Cause.QUARANTINED if seat.card.fault else None) for seat in node.seats
    }
    vendors = [seat.gpu.vendor for seat, cause in causes.items() if not cause]
    if request.gpus > 1 and len(set(vendors)) > 1:
        commonest = max(vendors, key=vendors.count)
        for seat, cause in causes.items():
            causes[seat] = cause or (None if seat.gpu.vendor == commonest else Cause.OTHER_VENDOR)
    return causes


def matching_seats(shape: Shape, node: Node) -> tuple[Seat, ...] | None:
    """The GPUs here that could serve the task, or None if it can never run here."""
    if node not in shape.matches:
        request = shape.demand.request
        causes = seat_mismatches(request, node) if request.gpu_count else {}
        seats = tuple(seat for seat, cause in causes.items() if not cause)
        possible = len(seats) >= request.gpu_count and not node_mismatch(shape, node)
        shape.matches[node] = seats if possible else None
    return shape.matches[node]


def size_on(request: Request, seat: Seat) -> int:
    """How much of this card the request books."""
    capacity, condition = seat.card.capacity, seat.condition
    if request.gpus or seat.gpu.exclusive_process:
        return capacity
    # A desktop's tolerated share comes off the top, so that two halves still fit beside it.
    base = capacity if condition.outside_work else capacity - seat.outside
    return max(request.gpu_memory, base * request.fraction // WHOLE, 1)


def outside_obstacle(request: Request, seat: Seat) -> Cause | None:
    """What would keep the task off this GPU even if all our own tasks ended."""
    condition, capacity = seat.condition, seat.card.capacity
    if seat.card.drained:
        return Cause.DRAINED
    if condition.stuck:
        return Cause.STUCK
    if condition.other_run:
        return Cause.OTHER_RUN
    if request.gpus or seat.gpu.exclusive_process:
        taken = condition.outside_work
    else:
        taken = size_on(request, seat) > capacity - seat.outside
    return Cause.OUTSIDE_USE if taken else None


def seat_obstacle(request: Request, seat: Seat, node: Node, holds: Holds) -> Cause | None:
    if cause := outside_obstacle(request, seat):
        return cause
    card = seat.card
    if card.lanes and (card.user is not node or card.booked + size_on(request, seat) > card.capacity - seat.outside):
        return Cause.LEASED
    return Cause.RESERVED if card in holds.cards else None


def node_obstacle(shape: Shape, node: Node, holds: Holds) -> tuple[Cause, str] | None:
    exclusive = shape.demand.request.exclusive
    if node.paused:
        return Cause.PAUSED, ""
    if node.ends_before(shape.demand.request.timeout_ms):
        return Cause.ENDING, ""
    if node.exclusive or (exclusive and node.lanes):
        return Cause.EXCLUSIVE, ""
    if node in (holds.nodes if exclusive else holds.whole_nodes):
        return Cause.RESERVED, ""
    for name, amount in shape.needs:
        counter = node.counters[name]
        if counter.used + amount > counter.total:
            return Cause.USED_UP, name
        if counter.used + amount + holds.amounts.get(counter, 0) > counter.total:
            return Cause.RESERVED, name
    return None


def place(shape: Shape, ticket: Ticket, node: Node, holds: Holds) -> Placement | None:
    """The best way to start the task on this worker now."""
    seats = matching_seats(shape, node)
    if seats is None:
        return None
    request = shape.demand.request
    if request.gpus:  # Most GPUs are busy most of the time; this spares them the full check.
        seats = tuple([seat for seat in seats if not seat.card.lanes])
    else:
        seats = tuple(
            [seat for seat in seats if seat.card.booked + request.gpu_memory <= seat.card.capacity > seat.card.booked]
        )
    if len(seats) < request.gpu_count or node_obstacle(shape, node, holds):
        return None
    free = [seat for seat in seats if not seat_obstacle(request, seat, node, holds)]
    if len(free) < request.gpu_count:
        return None
    far = node.offer.host not in ticket.near
    if not request.gpu_count:
        return Placement((far, len(node.lanes)), node, (), ())
    warm = (node.offer.worker, ticket.kind)
    if request.gpus:
        fit, cold, chosen = _best_whole(free, request.gpus, node, warm)
    else:
        fit, cold, chosen = _best_share(free, request, warm)
    # Last of all, fill busy workers first, so that others stay free for wide tasks.
    return Placement((*fit, far, cold, len(free)), node, chosen, tuple(size_on(request, s) for s in chosen))


_Choice = tuple[tuple[int, ...], int, tuple[Seat, ...]]


def _best_share(free: Sequence[Seat], request: Request, warm: tuple[str, str]) -> _Choice:
    """The fullest card that is no longer whole; failing that, the smallest."""

    def rate(seat: Seat) -> _Choice:
        card, condition = seat.card, seat.condition
        whole = not card.lanes and not condition.outside_work
        room = card.capacity - (0 if whole else card.booked + seat.outside)
        return (whole, seat.gpu.exclusive_process, room), card.warm != warm, (seat,)

    return min(map(rate, free), key=lambda choice: choice[:2])


def _best_whole(free: Sequence[Seat], count: int, node: Node, warm: tuple[str, str]) -> _Choice:
    """One model, then the closest connected, then the smallest."""
    distances = node.offer.distances

    def spread(seats: Sequence[Seat]) -> tuple[int, int, int]:
        if len(seats) == 1:
            return 1, 0, 0
        links = (
            [distances.get((a.gpu.uuid, b.gpu.uuid), FAR) for a, b in combinations(seats, 2)] if distances else [FAR]
        )
        return len({seat.gpu.model for seat in seats}), max(links), sum(links)

    def grown_from(first: Seat) -> tuple[Seat, ...]:
        chosen = [first]
        while len(chosen) < count:
            rest = (seat for seat in free if seat not in chosen)
            chosen.append(min(rest, key=lambda seat: (spread([*chosen, seat]), seat.card.capacity)))
        return tuple(sorted(chosen, key=free.index))

    def rate(seats: tuple[Seat, ...]) -> _Choice:
        size = sum(seat.card.capacity for seat in seats)
        return (*spread(seats), size), sum(seat.card.warm != warm for seat in seats), seats

    if len(free) == count:
        return rate(tuple(free))
    if count == 1 or (not distances and len({seat.gpu.model for seat in free}) == 1):
        return rate(tuple(sorted(free, key=lambda seat: (seat.card.capacity, seat.card.warm != warm))[:count]))
    few = math.comb(len(free), count) <= _MOST_COMBINATIONS
    options = combinations(free, count) if few else map(grown_from, free)
    return min(map(rate, options), key=lambda choice: choice[:2])


def reserve(shape: Shape, node: Node, holds: Holds) -> Reservation | None:
    """The part of this worker that is closest to being free for the task.

    None where waiting for our own tasks would not help: no GPU idles for a task that waits on outsiders.
    """
    seats = matching_seats(shape, node)
    if seats is None or node.paused or node.ends_before(shape.demand.request.timeout_ms):
        return None
    request = shape.demand.request
    count = request.gpu_count
    cards = [s.card for s in seats if s.card not in holds.cards and not outside_obstacle(request, s)]
    if len(cards) < count:
        return None
    # This order only ever swaps a reserved card for one that is free sooner, so the wait is bounded.
    if len(cards) > count:
        cards.sort(key=lambda card: (_free_at(card.lanes), len(card.lanes)))
        del cards[count:]
    return reservation_of(shape, node, cards)


def reservation_of(shape: Shape, node: Node, cards: Sequence[Card]) -> Reservation:
    lanes = {lane for card in cards for lane in card.lanes}
    if shape.demand.request.exclusive or node.exclusive:
        lanes |= node.lanes
    for name, amount in shape.needs:
        counter = node.counters[name]
        if counter.used + amount > counter.total:
            users = (other for other in node.neighbours if other.counters.get(name) is counter)
            lanes.update(lane for user in users for lane in user.lanes if name in dict(lane.shape.needs))
    return Reservation(shape, node, tuple(cards), _free_at(lanes), len(lanes))


def is_harmless(request: Request, reservation: Reservation, now: int) -> bool:
    """Whether the task's timeout ends it before the reservation's guaranteed start."""
    return bool(request.timeout_ms) and now + request.timeout_ms <= reservation.start < NEVER


def competes(shape: Shape, lane: Lane) -> bool:
    """Whether the lane holds anything that a task of this shape could use."""
    if shape.roles:
        return any(competes(role, lane) for role, _ in shape.roles)
    if lane.seats and len(shape.matches.get(lane.node) or ()) == len(lane.node.seats):
        return True  # The usual case: any of the worker's GPUs would do.
    cards = [seat.card for seat in lane.seats]
    exclusive = shape.demand.request.exclusive or lane.shape.demand.request.exclusive
    for node in lane.node.neighbours:
        seats = matching_seats(shape, node)
        if seats is not None and (
            (exclusive and node is lane.node)
            or any(seat.card in cards for seat in seats)
            or not dict(shape.needs).keys().isdisjoint(dict(lane.shape.needs))
        ):
            return True
    return False


def _free_at(lanes: set[Lane]) -> int:
    latest = 0
    for lane in lanes:  # Three times as fast as max() for the usual one or two
        if lane.deadline > latest:
            latest = lane.deadline
    return latest
