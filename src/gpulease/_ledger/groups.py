"""Placing all ranks of a group at once, on as few workers as will do.

Ranks are booked one by one on copies of the workers, with the ordinary rules, so a failure changes nothing.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from enum import Enum, auto
from itertools import groupby

from gpulease._ledger.placement import NO_HOLDS, Holds, Placement, place, queue_of
from gpulease._ledger.quota import Quota
from gpulease._ledger.records import Booking, Counter, DemandQueue, GpuState, Node, Ticket, WorkerGpu
from gpulease._model.gpu import Condition, Standing
from gpulease._model.lease import in_mask_order

_TICKET = Ticket((), None)


class When(Enum):
    NOW = auto()
    ONCE_OURS_END = auto()
    IN_TURN = auto()  # And those of the runs that take turns with us
    EVER = auto()  # Outsiders may leave too


def plan_group(
    queue: DemandQueue, nodes: Iterable[Node], when: When, holds_on: Callable[[Node], Holds] = lambda _: NO_HOLDS
) -> list[Placement] | None:
    """Return a placement for each rank, in order of rank, or None if they do not all fit."""
    clones = _Clones(when)
    holds = {node: holds_on(node) for node in nodes}
    spare = [clones.of(node, its_holds) for node, its_holds in holds.items()]
    quota = None
    if queue.demand.limit and when is When.NOW:
        kept = max((each.of_limit for each in holds.values()), default=0)
        quota = Quota(queue.demand.limit.most - kept, queue.demand.limit.held.copy())
    # Copies of the roles too, because a queue caches what it learns about each worker.
    roles = [replace(role, demand=role.demand._replace(quota=quota), matches={}) for role, _ in queue.roles]
    ranks = [role for role, (_, count) in zip(roles, queue.roles, strict=True) for _ in range(count)]
    left = sorted(range(len(ranks)), key=lambda rank: _strictness(ranks[rank]), reverse=True)
    placed: dict[int, Booking] = {}

    def score(node: Node) -> tuple[int, ...]:
        bookings = _fill(node, ranks, left).values()
        for booking in bookings:
            booking.unbook()
        free = sum(not device.state.bookings for device in node.devices)
        devices = [clones.devices[device] for booking in bookings for device in booking.devices]
        return len(devices), len(bookings), -sum(len(device.state.bookings) for device in devices), -free

    while left:
        best = max(spare, key=score, default=None)
        bookings = _fill(best, ranks, left) if best else {}
        if not (best and bookings):
            return None
        spare.remove(best)
        placed |= bookings
        left = [rank for rank in left if rank not in bookings]
    return [
        Placement((), clones.nodes[each.node], tuple(clones.devices[device] for device in each.devices), each.sizes)
        for _, each in sorted(placed.items())
    ]


def _strictness(role: DemandQueue) -> tuple[int, ...]:
    request = role.demand.request
    return bool(request.pin or request.host), bool(request.model), request.gpus, request.gpu_memory, request.fraction


def _fill(node: Node, ranks: list[DemandQueue], left: list[int]) -> dict[int, Booking]:
    """Book as many of the ranks that are left as fit on this worker."""
    bookings: dict[int, Booking] = {}
    for role, alike in groupby(left, ranks.__getitem__):
        wanted = list(alike)
        holds = _hold_all_but_the_best(role, len(wanted), node)
        booked: list[Booking] = []
        while len(booked) < len(wanted) and (placement := place(role, _TICKET, node, holds)):
            booked.append(placement.planned_for(role))
            booked[-1].book()
        if role.demand.request.gpus == 1:  # They share a mask, and a rank may narrow it to its LOCAL_RANK.
            booked = in_mask_order(booked, lambda booking: booking.devices[0].gpu.index)
        bookings.update(zip(wanted, booked, strict=False))
    return bookings


def _hold_all_but_the_best(role: DemandQueue, count: int, node: Node) -> Holds:
    """Hold all but the best connected set of GPUs, chosen as if the role's ranks were one wide task."""
    request = role.demand.request
    if request.gpus and 1 < count * request.gpus < len(node.devices):
        demand = role.demand._replace(request=request._replace(gpus=count * request.gpus), quota=None)
        if wide := place(queue_of(demand), _TICKET, node, NO_HOLDS):
            return Holds(gpu_states={device.state for device in node.devices if device not in wide.devices})
    return NO_HOLDS


def _wait_for(device: WorkerGpu) -> tuple[int, ...]:
    is_another_runs = device.condition.other_run or bool(device.condition.standing.kept_for)
    bookings = device.state.bookings
    return is_another_runs, max((each.deadline for each in bookings), default=0), len(bookings)


class _Clones:
    def __init__(self, when: When) -> None:
        self._when = when
        self._gpu_states: dict[GpuState, GpuState] = {}
        self._counters: dict[Counter, Counter] = {}
        self.nodes: dict[Node, Node] = {}  # The originals, by copy
        self.devices: dict[WorkerGpu, WorkerGpu] = {}

    def of(self, node: Node, holds: Holds) -> Node:
        now = self._when is When.NOW
        ever = self._when is When.EVER
        copy = replace(node, bookings=set(node.bookings if now else ()), neighbours=[])
        copy.exclusive = now and (node.exclusive or node in holds.whole_nodes)
        if ever:
            copy.paused = False
            copy.offer = replace(node.offer, ends_at=None)
        copy.counters = {}
        for name, counter in node.counters.items():
            used = counter.used + holds.amounts.get(counter, 0) if now else 0
            copy.counters[name] = self._counters.setdefault(counter, Counter(counter.total, used))
        devices = []
        for device in sorted(node.devices, key=_wait_for):  # Where all count as free, the soonest free come first.
            state = device.state
            blank = GpuState(state.capacity, fault=state.fault, drained=state.drained and not ever)
            if now:
                blank = replace(state, bookings=set(state.bookings))
            condition = Condition() if ever else device.condition
            if self._when is When.IN_TURN and condition.comes_in_turn:
                condition = condition._replace(other_run=False, standing=Standing())
            if state in holds.gpu_states:
                condition = condition._replace(other_run=True)
            devices.append(WorkerGpu(device.gpu, self._gpu_states.setdefault(state, blank), condition, device.context))
            if now and state.user is node:
                devices[-1].state.user = copy
            self.devices[devices[-1]] = device
        copy.devices = tuple(devices)
        self.nodes[copy] = node
        return copy
