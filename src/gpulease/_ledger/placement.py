"""The rules for where a task fits now, and which of those places is best."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from gpulease._ledger.copies import copies_to_evict
from gpulease._ledger.models import Model
from gpulease._ledger.records import NEVER, Booking, Counter, Demand, DemandQueue, GpuState, Node, Ticket, WorkerGpu
from gpulease._model.gpu import FAR, Cause, is_host, mismatch
from gpulease._model.request import WHOLE, Request

_MOST_COMBINATIONS = 100  # Past this, GPU sets are grown from each GPU instead of all being compared


class Placement(NamedTuple):
    cost: tuple[int, ...]  # Lower is better, across workers too
    node: Node
    devices: tuple[WorkerGpu, ...]
    sizes: tuple[int, ...]
    is_warm: bool = False  # An idle copy of a model that matters is there.

    def planned_for(self, queue: DemandQueue) -> Booking:
        """Return a booking that is only tried out, and has no lease."""
        return Booking(0, queue, self.node, self.devices, self.sizes, since=0)


class Reservation(NamedTuple):
    """What a waiting task keeps for itself on one worker."""

    queue: DemandQueue
    node: Node
    gpu_states: tuple[GpuState, ...]
    start: int  # When timeouts guarantee that all of it is free
    in_the_way: int  # How many running tasks it waits for
    firm_until: int = 0  # When those of them that are not preemptible must have ended, or 0 if there are none


@dataclass(slots=True)
class Holds:
    """The sum of several reservations."""

    gpu_states: set[GpuState] = field(default_factory=set)
    amounts: dict[Counter, int] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)  # Those with any reservation
    whole_nodes: set[Node] = field(default_factory=set)
    leaves_no_gpu: bool = False  # For this task, or any that is behind it
    of_limit: int = 0  # GPUs of its quota

    def add(self, reservation: Reservation) -> None:
        node = reservation.node
        self.gpu_states.update(reservation.gpu_states)
        self.nodes.add(node)
        for name, amount in reservation.queue.needs:
            counter = node.counters[name]
            self.amounts[counter] = self.amounts.get(counter, 0) + amount
        if reservation.queue.demand.request.exclusive:
            self.whole_nodes.add(node)


NO_HOLDS = Holds()


def queue_of(demand: Demand, model: Model | None = None, *, is_rank: bool = False) -> DemandQueue:
    request = demand.request
    parts = request.gpus * WHOLE or request.fraction
    room = request.gpu_memory or min(request.gpu_count, 1)
    slots = int(not (request.gpu_count or request.cpus or is_rank))  # A group's size is limit enough.
    needs = [("cpus", request.cpus), ("memory", request.memory), ("slots", slots)]
    needs += ((f"resource {name}", amount) for name, amount in demand.resources)
    queue = DemandQueue(demand, tuple((name, amount) for name, amount in needs if amount), parts, room, model)
    for role in demand.roles:
        queue.roles.append((queue_of(demand._replace(request=role.request, roles=()), is_rank=True), role.size))
    return queue


def node_mismatch(queue: DemandQueue, node: Node) -> tuple[Cause, str] | None:
    """Return why this worker can never run the task, its GPUs aside, with the counter's name if one is short."""
    demand = queue.demand
    host = demand.request.host
    if host and not is_host(node.offer.host, host) and host not in node.offer.aliases:
        return Cause.OTHER_HOST, ""
    if demand.folder and node.folders is not None and demand.folder not in node.folders:
        return Cause.NO_FOLDER, demand.folder
    if demand.workers and demand.workers.isdisjoint(node.offer.aliases):
        return Cause.OTHER_WORKER, ""
    for name, amount in queue.needs:
        if name not in node.counters or node.counters[name].total < amount:
            return Cause.TOO_LITTLE, name
    return None


def device_mismatches(request: Request, node: Node) -> dict[WorkerGpu, Cause | None]:
    """Return each of the worker's GPUs with why it can never serve the request, or with None."""
    causes = {
        device: mismatch(request, device.gpu) or (Cause.QUARANTINED if device.state.fault else None)
        for device in node.devices
    }
    vendors = [device.gpu.vendor for device, cause in causes.items() if not cause]
    if request.gpus > 1 and len(set(vendors)) > 1:
        commonest = max(vendors, key=vendors.count)
        for device, cause in causes.items():
            causes[device] = cause or (None if device.gpu.vendor == commonest else Cause.OTHER_VENDOR)
    return causes


def matching_devices(queue: DemandQueue, node: Node) -> tuple[WorkerGpu, ...] | None:
    """Return the GPUs here that could serve the task, or None if it can never run here."""
    if node not in queue.matches:
        request = queue.demand.request
        causes = device_mismatches(request, node) if request.gpu_count else {}
        devices = tuple(device for device, cause in causes.items() if not cause)
        possible = len(devices) >= request.gpu_count and not node_mismatch(queue, node)
        queue.matches[node] = devices if possible else None
    return queue.matches[node]


def size_on(request: Request, device: WorkerGpu) -> int:
    """Return how much of this GPU the task books."""
    capacity = device.state.capacity
    if request.gpus or device.gpu.exclusive_process:
        return capacity
    # A desktop's tolerated share comes off the top, so that two halves still fit beside it.
    base = capacity if device.condition.outside_work else capacity - device.outside
    asked = max(request.gpu_memory, base * request.fraction // WHOLE, 1)
    # A tiny share keeps half of itself for its own allocations, and its context still has to fit.
    return max(asked, min(base, asked // 2 + device.context))


def outside_obstacle(request: Request, device: WorkerGpu) -> Cause | None:
    """Return what would keep the task off this GPU even if all our own tasks ended."""
    if device.state.drained:
        return Cause.DRAINED
    if device.condition.stuck:
        return Cause.STUCK
    if device.condition.other_run or device.condition.standing.keeps_off(request):
        return Cause.OTHER_RUN
    return Cause.OUTSIDE_USE if _is_used_outside(request, device) else None


def is_obtainable(request: Request, device: WorkerGpu) -> bool:
    """Return whether only tasks are in the way: our own, or another run's."""
    return not (device.state.drained or device.condition.stuck or _is_used_outside(request, device))


def _is_used_outside(request: Request, device: WorkerGpu) -> bool:
    if request.gpus or device.gpu.exclusive_process:
        return device.condition.outside_work
    return size_on(request, device) > device.state.capacity - device.outside


def has_own_copy(queue: DemandQueue, device: WorkerGpu) -> bool:
    """Return whether the resident runs on this GPU. Two copies would share its time, so that needs `replicas`."""
    model = queue.model
    if not (model and model.is_resident and queue.demand.request.is_share) or model.spec.replicas:
        return False
    return any(booking.queue.model is model for booking in device.state.bookings)


def device_obstacle(request: Request, device: WorkerGpu, node: Node, holds: Holds) -> Cause | None:
    """Return what keeps the task off this GPU now. Memory that other programs hold is never handed out."""
    if cause := outside_obstacle(request, device):
        return cause
    state = device.state
    room = state.capacity - device.outside - state.booked
    if state.bookings and (state.user is not node or size_on(request, device) > room):
        return Cause.LEASED
    return Cause.RESERVED if state in holds.gpu_states else None


def node_obstacle(queue: DemandQueue, node: Node, holds: Holds) -> tuple[Cause, str] | None:
    """Return what keeps the task off this worker now, its GPUs aside, with the counter's name if one is short."""
    exclusive = queue.demand.request.exclusive
    if node.paused:
        return Cause.PAUSED, ""
    if node.ends_before(queue.demand.request):
        return Cause.ENDING, ""
    if node.exclusive or (exclusive and node.bookings):
        return Cause.EXCLUSIVE, ""
    if node in (holds.nodes if exclusive else holds.whole_nodes):
        return Cause.RESERVED, ""
    for name, amount in queue.needs:
        counter = node.counters[name]
        if counter.used + amount > counter.total:
            return Cause.USED_UP, name
        if counter.used + amount + holds.amounts.get(counter, 0) > counter.total:
            return Cause.RESERVED, name
    return None


def within_limit(queue: DemandQueue, devices: list[WorkerGpu], holds: Holds) -> list[WorkerGpu]:
    """Return those of these GPUs that the task's quota allows it. A share may join one that is held already."""
    limit = queue.demand.limit
    if not limit or limit.room - holds.of_limit >= queue.demand.request.gpu_count:
        return devices
    may_join = limit.room >= 0 and not holds.of_limit
    return [device for device in devices if may_join and device.gpu.uuid in limit.held]


def place(queue: DemandQueue, ticket: Ticket, node: Node, holds: Holds) -> Placement | None:
    """Return the best way to start the task on this worker now.

    An idle copy of its model is best. Then come the fit of the GPUs, the host with its inputs, and a warm process.
    """
    devices = matching_devices(queue, node)
    if devices is None:
        return None
    request = queue.demand.request
    if request.gpus:  # Most GPUs are busy most of the time; this spares them the full check.
        with_room = [device for device in devices if not device.state.bookings]
    else:
        size = request.gpu_memory or 1
        with_room = [device for device in devices if device.state.booked + size <= device.state.capacity]
    if len(with_room) < request.gpu_count or node_obstacle(queue, node, holds):
        return None
    free = [device for device in with_room if not device_obstacle(request, device, node, holds)]
    free = within_limit(queue, free, holds)
    if queue.model:
        free = [device for device in free if not has_own_copy(queue, device)]
    if len(free) < request.gpu_count:
        return None
    far = node.offer.host not in ticket.near
    warm = [copy for copy in node.idle if copy.model is ticket.model and all(each in free for each in copy.devices)]
    if warm and warm[-1].is_worth_keeping:
        chosen = warm[-1].devices
        sizes = tuple(size_on(request, device) for device in chosen)
        return Placement((-1, far, -warm[-1].last_used), node, chosen, sizes, is_warm=True)
    if not request.gpu_count:
        return Placement((far, len(node.bookings)), node, (), ())
    losses = {device: _loss(request, device, node) for device in free}
    losses |= {device: _Loss(0, 0) for copy in warm for device in copy.devices}
    if request.gpus:
        fit, cold, chosen = _best_whole(free, request.gpus, node, losses)
    else:
        fit, cold, chosen = _best_share(free, losses)
    # Last of all, fill busy workers first, so that others stay free for wide tasks.
    return Placement((*fit, far, cold, len(free)), node, chosen, tuple(size_on(request, s) for s in chosen))


class _Loss(NamedTuple):
    """What taking a GPU would cost. Each is the higher, the more recently the copies that must leave were used."""

    of_models: int  # And the longer they take to load
    of_processes: int  # 0 if the task's own is there


_NO_LOSS = _Loss(0, 1)
_Choice = tuple[tuple[int, ...], int, tuple[WorkerGpu, ...]]


def _loss(request: Request, device: WorkerGpu, node: Node) -> _Loss:
    if not device.state.idle:
        return _Loss(1, 1) if device.condition.other_idle else _NO_LOSS
    leaving = copies_to_evict(device, node, size_on(request, device))
    return _Loss(
        max((copy.worth + 2 for copy in leaving if copy.is_worth_keeping), default=0),
        max((copy.last_used + 2 for copy in leaving), default=1),
    )


def _best_share(free: Sequence[WorkerGpu], losses: Mapping[WorkerGpu, _Loss]) -> _Choice:
    """Choose where no model must leave, then the fullest GPU that is no longer whole, then the smallest empty one."""

    def rate(device: WorkerGpu) -> _Choice:
        state = device.state
        loss = losses[device]
        whole = not state.bookings and not device.condition.outside_work
        room = state.capacity - (0 if whole else state.booked + device.outside)
        beside_others = whole and device.outside > 0
        return (loss.of_models, whole, device.gpu.exclusive_process, beside_others, room), loss.of_processes, (device,)

    return min(map(rate, free), key=lambda choice: choice[:2])


def _best_whole(free: Sequence[WorkerGpu], count: int, node: Node, losses: Mapping[WorkerGpu, _Loss]) -> _Choice:
    """Choose one make, then the closest connected, then where no model must leave, then empty, then the smallest."""
    distances = node.offer.distances

    def spread(devices: Sequence[WorkerGpu]) -> tuple[int, int, int]:
        if len(devices) == 1:
            return 1, 0, 0
        pairs = combinations(devices, 2)
        links = [distances.get((a.gpu.uuid, b.gpu.uuid), FAR) for a, b in pairs] if distances else [FAR]
        return len({device.gpu.model for device in devices}), max(links), sum(links)

    def grown_from(first: WorkerGpu) -> tuple[WorkerGpu, ...]:
        chosen = [first]
        while len(chosen) < count:
            rest = (device for device in free if device not in chosen)
            chosen.append(min(rest, key=lambda device: (spread([*chosen, device]), device.state.capacity)))
        return tuple(sorted(chosen, key=free.index))

    def rate(devices: tuple[WorkerGpu, ...]) -> _Choice:
        size = sum(device.state.capacity for device in devices)
        of_models, of_processes = map(sum, zip(*(losses[device] for device in devices), strict=True))
        return (*spread(devices), of_models, sum(device.outside > 0 for device in devices), size), of_processes, devices

    if len(free) == count:
        return rate(tuple(free))
    if count == 1 or (not distances and len({device.gpu.model for device in free}) == 1):
        best = sorted(
            free, key=lambda s: (losses[s].of_models, s.outside > 0, s.state.capacity, losses[s].of_processes)
        )
        return rate(tuple(sorted(best[:count], key=free.index)))
    few = math.comb(len(free), count) <= _MOST_COMBINATIONS
    options = combinations(free, count) if few else map(grown_from, free)
    return min(map(rate, options), key=lambda choice: choice[:2])


def reserve(queue: DemandQueue, node: Node, holds: Holds, *, in_turn: bool = True) -> Reservation | None:
    """Return the part of this worker that is closest to being free for the task.

    It is None where waiting for our own tasks is no help: no GPU idles for a task that waits on outsiders. With
    `in_turn`, a wide task counts on other runs' GPUs too, or our own narrow tasks would use up each of its turns.
    """
    devices = matching_devices(queue, node)
    if devices is None or node.paused or node.ends_before(queue.demand.request):
        return None
    request = queue.demand.request
    count = request.gpu_count
    if queue.model:
        devices = tuple(device for device in devices if not has_own_copy(queue, device))
    gpu_states = [s.state for s in devices if s.state not in holds.gpu_states and not outside_obstacle(request, s)]
    if len(gpu_states) < count:
        later = [s for s in devices if in_turn and count > 1 and s.state not in holds.gpu_states]
        if sum(is_obtainable(request, s) and s.condition.comes_in_turn for s in later) < count:
            return None
        own = reservation_of(queue, node, gpu_states)
        others_until = NEVER if any(device.condition.standing.is_lent_briefly for device in later) else 1
        return own._replace(start=NEVER, in_the_way=NEVER, firm_until=max(own.firm_until, others_until))
    # This order only ever swaps a reserved GPU for one that is free sooner, so the wait is bounded.
    if len(gpu_states) > count:
        gpu_states.sort(key=lambda state: (_free_at(state.bookings), len(state.bookings)))
        del gpu_states[count:]
    return reservation_of(queue, node, gpu_states)


def reservation_of(queue: DemandQueue, node: Node, gpu_states: Sequence[GpuState]) -> Reservation:
    bookings = {booking for state in gpu_states for booking in state.bookings}
    if queue.demand.request.exclusive or node.exclusive:
        bookings |= node.bookings
    for name, amount in queue.needs:
        counter = node.counters[name]
        if counter.used + amount > counter.total:
            users = (other for other in node.neighbours if other.counters.get(name) is counter)
            bookings.update(booking for user in users for booking in user.bookings if name in dict(booking.queue.needs))
    firm = {booking for booking in bookings if not booking.queue.demand.request.preemptible}
    return Reservation(queue, node, tuple(gpu_states), _free_at(bookings), len(bookings), _free_at(firm))


def is_harmless(request: Request, reservation: Reservation, now: int) -> bool:
    """Return whether the task's timeout ends it before the reservation's guaranteed start."""
    return bool(request.timeout_ms) and now + request.timeout_ms <= reservation.start < NEVER


def competes(queue: DemandQueue, booking: Booking) -> bool:
    """Return whether the booking holds anything that a task of this queue could use."""
    if booking.devices and queue.demand.limit and queue.demand.quota is booking.queue.demand.quota:
        return True
    if queue.roles:
        return any(competes(role, booking) for role, _ in queue.roles)
    if booking.devices and len(queue.matches.get(booking.node) or ()) == len(booking.node.devices):
        return True  # The usual case: any of the worker's GPUs would do.
    gpu_states = [device.state for device in booking.devices]
    exclusive = queue.demand.request.exclusive or booking.queue.demand.request.exclusive
    for node in booking.node.neighbours:
        devices = matching_devices(queue, node)
        if devices is not None and (
            (exclusive and node is booking.node)
            or any(device.state in gpu_states for device in devices)
            or not dict(queue.needs).keys().isdisjoint(dict(booking.queue.needs))
        ):
            return True
    return False


def _free_at(bookings: set[Booking]) -> int:
    latest = 0
    for booking in bookings:  # Three times as fast as max() for the usual one or two
        if booking.deadline > latest:
            latest = booking.deadline
    return latest
