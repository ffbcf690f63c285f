"""The one record of who may use which GPU. Tell it what happened, then ask it to `decide`.

Between calls of `decide`, no waiting task can start. So a decision looks only at what has changed: the
workers that gained room, and the shapes whose first task is new. Times are milliseconds on any one clock.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from itertools import count, islice, product
from typing import NamedTuple

from gpulease._core.book import NEVER, NOMINAL_MEMORY, Card, Clock, Counter, Demand, Lane, Node, Seat, Shape, Ticket
from gpulease._core.gang import When, plan_group
from gpulease._core.gpu import GPU, Condition, Offer
from gpulease._core.placement import (
    NO_HOLDS,
    Placement,
    competes,
    matching_seats,
    outside_obstacle,
    place,
    reserve,
    shape_of,
)
from gpulease._core.prospect import Prospect
from gpulease._core.queue import Queue
from gpulease._core.reasons import Explanation, explain
from gpulease._core.request import WHOLE
from gpulease._core.reservations import Passing

_MOST_CANDIDATES = 32  # Workers compared for one task
_SHORT_MS = 200  # A task this short gets its successor sent ahead
_ROUND_TRIP_MS = 40  # Shorter tasks get enough successors to bridge this...
_LONGEST_LANE = 24  # ...up to this many
_MOST_KINDS = 10_000


class Grant(NamedTuple):
    """Run this task on these GPUs, once the earlier leases of its lane have ended."""

    key: Hashable
    lease: int
    lane: int
    worker: str
    gpus: tuple[GPU, ...]
    fraction: int  # Of each GPU, in parts of WHOLE
    gpu_memory: int  # The size of a share, if known


class GroupGrant(NamedTuple):
    key: Hashable
    ranks: tuple[Grant, ...]


class Recall(NamedTuple):
    """Give this lease back, unless its task has started."""

    lease: int
    worker: str


class Refusal(NamedTuple):
    """These tasks can never run, and no longer wait."""

    keys: tuple[Hashable, ...]
    message: str


Decision = Grant | GroupGrant | Recall | Refusal


class Ledger:
    def __init__(
        self, *, most_passes: int = 8, workers_may_join: bool = False, prospect: Prospect | None = None
    ) -> None:
        self.most_passes = most_passes
        self.workers_may_join = workers_may_join
        self.prospect = prospect  # What every worker that may join is like, if that is known
        self._clock = Clock()
        self.nodes: dict[str, Node] = {}
        self.queue = Queue()
        self.lanes: dict[int, Lane] = {}  # By lease
        self._cards: dict[str, Card] = {}
        self._hosts: dict[str, list[Node]] = {}
        self._roomy: dict[Node, None] = {}  # Workers with a GPU that is not fully booked
        self._changed: dict[Node, None] = {}
        self._closed: set[Node] = set()  # In this decision, all their room is reserved for tasks further ahead
        self._new: set[Shape] = set()
        self._durations: dict[str, int] = {}
        self._sent_ahead: dict[float, set[int]] = {}  # Leases, by priority
        self._recalls: list[Decision] = []
        self._ids = count(1)

    # Events

    def add_worker(self, offer: Offer) -> None:
        self.remove_worker(offer.worker)
        neighbours = self._hosts.setdefault(offer.host, [])
        counters = {"cpus": Counter(offer.cpus), "memory": Counter(offer.memory)}
        for other in neighbours:
            if other.offer.allocation == offer.allocation:
                counters = {name: other.counters[name] for name in counters}
        counters["slots"] = Counter(offer.slots)
        counters |= {f"resource {name}": Counter(total) for name, total in offer.resources.items()}
        seats = tuple(
            Seat(gpu, self._cards.setdefault(gpu.uuid, Card(gpu.memory or NOMINAL_MEMORY))) for gpu in offer.gpus
        )
        node = self.nodes[offer.worker] = Node(offer, seats, counters, neighbours, self._clock)
        neighbours.append(node)
        self._touch(node)
        self._new.update(shape for _, shape in self.queue.heads if not shape.possible or _pins_index(shape))

    def remove_worker(self, worker: str) -> None:
        """Forget a worker and its leases. Its host's lock keeps its GPUs until its processes are gone."""
        node = self.nodes.pop(worker, None)
        if node is None:
            return
        for lease in [lease for lane in node.lanes for lease in lane.leases]:
            self.end(lease, 0)
        self._unreserve_groups_on(node)
        node.neighbours.remove(node)
        if not node.neighbours:
            del self._hosts[node.offer.host]
        self._roomy.pop(node, None)
        self._changed.pop(node, None)
        for shape in self.queue.shapes.values():
            shape.sites.pop(node, None)
        self._rematch([node])
        for other in node.neighbours:
            self._touch(other)

    def set_paused(self, worker: str, paused: bool) -> None:
        if node := self.nodes.get(worker):
            node.paused = paused
            self._unreserve_groups_on(node)
            self._touch(node)

    def set_condition(self, worker: str, uuid: str, condition: Condition) -> None:
        node = self.nodes[worker]
        seat = next(seat for seat in node.seats if seat.gpu.uuid == uuid)
        seat.condition = condition
        self._unreserve_groups_on(node)
        if condition.fault and not seat.card.fault:
            seat.card.fault = condition.fault
            self._rematch(node.neighbours)
        self._touch(node)

    def set_drained(self, uuid: str, drained: bool) -> None:
        card = self._cards[uuid]
        card.drained = drained
        for node in [node for node in self.nodes.values() if any(seat.card is card for seat in node.seats)]:
            self._unreserve_groups_on(node)
            self._touch(node)
        self._recalls += (Recall(lease, lane.node.offer.worker) for lane in card.lanes for lease in lane.leases)

    def submit(self, ticket: Ticket, demand: Demand) -> None:
        shape = self.queue.add(ticket, demand)
        if shape.queue[0] is ticket:
            self._new.add(shape)
        for priority, leases in self._sent_ahead.items():
            if priority > ticket.order[0]:
                overtaken = [lease for lease in leases if competes(shape, self.lanes[lease])]
                self._recalls += (Recall(lease, self.lanes[lease].node.offer.worker) for lease in overtaken)
                leases.difference_update(overtaken)

    def withdraw(self, key: Hashable) -> None:
        """Stop a task from waiting, if it does."""
        if waiting := self.queue.tickets.get(key):
            ticket, shape = waiting
            if shape.sites and shape.queue.index(ticket) < len(shape.sites):
                self._dequeue(shape, ticket, None)
            else:
                self.queue.remove(key)

    def end(self, lease: int, now: int, ran_ms: int | None = None) -> None:
        """The lease's processes are idle or gone. `ran_ms` is None if its task never started."""
        lane = self.lanes.pop(lease, None)
        if lane is None:
            return
        ticket = lane.leases.pop(lease)
        self._forget_ahead(lease, ticket)
        if ran_ms is not None:
            # Quick to believe that a kind is long, slow to believe that it is short.
            self._durations[ticket.kind] = max(ran_ms, (self._durations.pop(ticket.kind, 0) + ran_ms) // 2)
            if len(self._durations) > _MOST_KINDS:
                del self._durations[next(iter(self._durations))]
            lane.since = now
            self._note_if_short(lane, ticket)
        if not lane.leases:
            self._close(lane)

    # Decisions

    def decide(self, now: int) -> list[Decision]:
        self._clock.now = now
        decisions, self._recalls = self._recalls, []
        for shape in list(self._new):
            if shape.queue and (message := self._refusal(shape)):
                keys = tuple(ticket.key for ticket in shape.queue)
                for key in keys:
                    self.withdraw(key)
                decisions.append(Refusal(keys, message))
        while self._changed or self._new:
            self._start_what_fits(now, decisions)
        self._send_ahead(now, decisions)
        return decisions

    def refusal(self, demand: Demand) -> str | None:
        """Why a task with this demand would be refused, if it would."""
        return self._refusal(shape_of(demand))

    def explain(self, key: Hashable, now: int) -> Explanation:
        """What stands in the way of a waiting task."""
        ticket, shape = self.queue.tickets[key]
        ahead = [other for other in self._ahead_of(ticket) if other is not shape]
        passing, nodes = Passing(ahead, ticket, shape.demand.request, self.most_passes, now), self.nodes.values()
        return explain(shape, ((node, passing.holds_on(node, nodes, may_reserve=False)) for node in nodes))

    def waits_only_its_turn(self, shape: Shape) -> bool:
        """Whether these tasks would start if enough of our own ended."""
        if shape.roles:
            return bool(plan_group(shape, self.nodes.values(), When.ONCE_OURS_END))
        return any(reserve(shape, node, NO_HOLDS) for node in self.nodes.values())

    def _refusal(self, shape: Shape) -> str | None:
        request = shape.demand.request
        matching = (node for node in self.nodes.values() if matching_seats(shape, node) is not None)
        if shape.roles:
            shape.possible = shape.possible or bool(plan_group(shape, self.nodes.values(), When.EVER))
        elif _pins_index(shape):
            hosts = sorted({node.offer.host for node in matching})
            shape.possible = bool(hosts)
            if len(hosts) > 1:
                return (
                    f"The task asks for {request.describe()}, but {len(hosts)} hosts have that index "
                    f"({', '.join(hosts[:8])}). Add host=, or pin by UUID."
                )
        else:
            shape.possible = shape.possible or any(matching)
        if self.prospect and not self.prospect.could_run(shape.demand) and not self.waits_only_its_turn(shape):
            return self.never(shape, self.prospect.describe())
        return None if shape.possible or self.workers_may_join or not self.nodes else self.never(shape)

    def never(self, shape: Shape, capacity: str = "") -> str:
        capacity = capacity or explain(shape, ((node, NO_HOLDS) for node in self.nodes.values())).describe()
        return f"The task asks for {shape.demand.describe()}, which this cluster can never give:\n{capacity}"

    def _start_what_fits(self, now: int, decisions: list[Decision]) -> None:
        changed, self._changed = self._changed, {}
        new, self._new = self._new, set()
        self._closed.clear()
        heads, position = self.queue.heads, 0
        ahead: list[Shape] = []
        whole, room = self._most_free(changed)
        while position < len(heads):
            ticket, shape = heads[position]
            request = shape.demand.request
            nodes: Collection[Node] = ()
            if shape in new:
                nodes = self._roomy if request.gpu_count else self.nodes.values()
            elif request.gpus <= whole and request.gpu_memory <= room and (room or not request.gpu_count):
                nodes = changed
            if nodes:
                passing = Passing(ahead, ticket, request, self.most_passes, now)
                decision = self._start_group(shape, passing) if shape.roles else self._start_task(shape, passing, nodes)
                changed |= self._changed  # A reservation that has ended frees room for the tasks behind.
                if self._changed:
                    self._changed, self._closed = {}, set()
                whole, room = self._most_free(changed)
                if decision:
                    decisions.append(decision)
                    continue
            ahead.append(shape)
            position += 1

    def _most_free(self, nodes: Collection[Node]) -> tuple[int, int]:
        """The most whole GPUs on one of these workers, and the most room on one GPU. They rule out most shapes."""
        if len(nodes) > _MOST_CANDIDATES:
            return NEVER, NEVER
        whole = room = 0
        for node in nodes:
            if node.seats and node not in self._closed:
                cards = [seat.card for seat in node.seats]
                whole = max(whole, [card.booked for card in cards].count(0))
                room = max(room, *[card.capacity - card.booked for card in cards])
        return whole, room

    def _start_task(self, shape: Shape, passing: Passing, nodes: Iterable[Node]) -> Decision | None:
        ticket = passing.ticket
        if ticket.near:
            near = (node for host in ticket.near for node in self._hosts.get(host, ()))
            nodes = dict.fromkeys([*near, *nodes])
        options = filter(None, (place(shape, ticket, node, NO_HOLDS) for node in nodes))
        while batch := list(islice(options, _MOST_CANDIDATES)):
            if passing.ahead:
                if len(batch) > 1:
                    passing.reserve_best([option.node for option in batch])
                batch = list(filter(None, (self._around_reservations(shape, passing, option) for option in batch)))
            if batch:
                lane = self._open(shape, min(batch, key=lambda placement: placement.cost), passing.now)
                passing.count([lane])
                return self._grant(lane, ticket, passing.now)
        return None

    def _around_reservations(self, shape: Shape, passing: Passing, option: Placement) -> Placement | None:
        holds = passing.holds_on(option.node, self.nodes.values())
        if holds.leaves_no_gpu:
            self._closed.add(option.node)
            return None
        return place(shape, passing.ticket, option.node, holds) if holds.nodes else option

    def _start_group(self, shape: Shape, passing: Passing) -> Decision | None:
        nodes, ticket, now = list(self.nodes.values()), passing.ticket, passing.now
        places = plan_group(shape, nodes, When.NOW)
        if places and passing.ahead:
            places = plan_group(shape, nodes, When.NOW, lambda node: passing.holds_on(node, nodes))
        if not places:
            return None
        roles = (role for role, size in shape.roles for _ in range(size))
        lanes = [self._open(role, place, now, shape) for role, place in zip(roles, places, strict=True)]
        passing.count(lanes)
        self._dequeue(shape, ticket, None)
        return GroupGrant(ticket.key, tuple(self._grant(lane, ticket, now) for lane in lanes))

    def _send_ahead(self, now: int, decisions: list[Decision]) -> None:
        """Put the next task on the worker while a short one runs, so that no GPU waits for the network."""
        for shape in [shape for _, shape in self.queue.heads if shape.hungry]:
            while shape.queue and shape.hungry:
                lane = next(iter(shape.hungry))
                del shape.hungry[lane]
                ticket = shape.queue[0]
                if self._may_follow(lane, ticket, now):
                    grant = self._grant(lane, ticket, now)
                    self._sent_ahead.setdefault(ticket.order[0], set()).add(grant.lease)
                    decisions.append(grant)
        while self._changed:
            self._start_what_fits(now, decisions)

    def _may_follow(self, lane: Lane, ticket: Ticket, now: int) -> bool:
        work = sum(self._durations.get(earlier.kind, NEVER) for earlier in lane.leases.values())
        request = lane.shape.demand.request
        return (
            work <= (_SHORT_MS if len(lane.leases) == 1 else _ROUND_TRIP_MS)
            and len(lane.leases) < _LONGEST_LANE
            and now - lane.since <= _SHORT_MS
            and not (lane.node.paused or lane.node.ends_before(request.timeout_ms))
            and not request.exclusive
            and (not ticket.near or lane.node.offer.host in ticket.near)
            and not any(seat.card.fault or outside_obstacle(request, seat) for seat in lane.seats)
            and not any(seat.condition.outside_work for seat in lane.seats)
            and not any(competes(shape, lane) for shape in self._ahead_of(ticket))
        )

    # Bookkeeping

    def _ahead_of(self, ticket: Ticket) -> list[Shape]:
        return [shape for _, shape in self.queue.heads[: self.queue.position(ticket)]]

    def _open(self, shape: Shape, placement: Placement, now: int, group: Shape | None = None) -> Lane:
        node = placement.node
        lane = Lane(next(self._ids), shape, node, placement.seats, placement.sizes, since=now, group=group)
        lane.book()
        (group or shape).lane_count += 1
        if all(seat.card.booked == seat.card.capacity for seat in node.seats):
            self._roomy.pop(node, None)
        return lane

    def _close(self, lane: Lane) -> None:
        lane.unbook()
        shape = lane.group or lane.shape
        shape.lane_count -= 1
        lane.shape.hungry.pop(lane, None)
        self.queue.drop_if_unused(shape)
        self._touch(lane.node)

    def _dequeue(self, shape: Shape, ticket: Ticket, node: Node | None) -> None:
        """Take out a task, and with it one reservation: that on `node`, if there is one."""
        for site in shape.sites:  # With a younger task in front, they hold back fewer others.
            self._touch(site)
        if shape.roles:
            shape.sites.clear()
        elif node and node in shape.sites:
            del shape.sites[node]
        elif shape.sites:
            shape.sites.popitem()
        self.queue.remove(ticket.key)

    def _unreserve(self, group: Shape) -> None:
        while group.sites:
            self._touch(group.sites.popitem()[0])

    def _unreserve_groups_on(self, node: Node) -> None:
        """Their places may have become unusable, so they must choose anew."""
        for _, shape in self.queue.heads:
            if shape.roles and any(other in shape.sites for other in node.neighbours):
                self._unreserve(shape)

    def _grant(self, lane: Lane, ticket: Ticket, now: int) -> Grant:
        shape, worker = lane.shape, lane.node.offer.worker
        request = shape.demand.request
        if not lane.group:
            self._dequeue(shape, ticket, lane.node)
        lease = next(self._ids)
        self.lanes[lease] = lane
        lane.leases[lease] = ticket
        lane.deadline = max(lane.deadline, now) + request.timeout_ms if request.timeout_ms else NEVER
        self._note_if_short(lane, ticket)
        for seat in lane.seats:
            seat.card.warm = worker, ticket.kind
        fraction, size = WHOLE, 0
        if request.is_share and not lane.seats[0].gpu.exclusive_process:
            seat = lane.seats[0]
            fraction = max(request.fraction, lane.sizes[0] * WHOLE // seat.card.capacity, 1)
            size = lane.sizes[0] if seat.gpu.memory else 0
        return Grant(ticket.key, lease, lane.id, worker, tuple(seat.gpu for seat in lane.seats), fraction, size)

    def _note_if_short(self, lane: Lane, ticket: Ticket) -> None:
        if self._durations.get(ticket.kind, NEVER) <= _SHORT_MS:
            lane.shape.hungry[lane] = None

    def _forget_ahead(self, lease: int, ticket: Ticket) -> None:
        if (leases := self._sent_ahead.get(ticket.order[0])) is not None:
            leases.discard(lease)
            if not leases:
                del self._sent_ahead[ticket.order[0]]

    def _touch(self, node: Node) -> None:
        """Something on this worker's host may now fit that did not before."""
        for other in node.neighbours:
            self._changed[other] = self._roomy[other] = None

    def _rematch(self, nodes: list[Node]) -> None:
        """These workers have gone, or have lost a GPU."""
        for shape in self.queue.shapes.values():
            shape.possible = False
            for each, node in product([shape, *(role for role, _ in shape.roles)], nodes):
                each.matches.pop(node, None)
        self._new.update(shape for _, shape in self.queue.heads)


def _pins_index(shape: Shape) -> bool:
    request = shape.demand.request
    return not request.host and any(isinstance(name, int) for name in request.pin)
