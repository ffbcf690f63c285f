"""The one record of who may use which GPU. Tell it what happened, then ask it to `decide`.

Between calls of `decide`, no waiting task can start. So a decision looks only at what has changed: the
workers that gained room, and the shapes whose first task is new. Times are milliseconds on any one clock.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from itertools import count, islice, product

from gpulease._core.book import NEVER, NOMINAL_MEMORY, Card, Clock, Counter, Demand, Lane, Node, Seat, Shape, Ticket
from gpulease._core.decisions import Decision, Grant, GroupGrant, Recall, Refusal
from gpulease._core.gang import When, plan_group
from gpulease._core.gpu import Condition, Offer
from gpulease._core.lookahead import Lookahead
from gpulease._core.placement import (
    NO_HOLDS,
    Placement,
    matching_seats,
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
        # Of those that still have room in this decision: the most of each that `Shape.parts` and `.room` can get
        self._free: dict[Node, tuple[int, int]] = {}
        self._new: set[Shape] = set()
        self._lookahead = Lookahead()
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
        self._free.pop(node, None)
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
        seat.condition, seat.outside = condition, condition.outside_memory
        if seat.gpu.memory is None:  # Such a GPU shares its host's RAM, and its capacity is only nominal.
            seat.outside = seat.outside * seat.card.capacity // node.offer.memory if node.offer.memory else 0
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

    def clear_fault(self, uuid: str) -> None:
        card = self._cards[uuid]
        card.fault = ""
        nodes = [node for node in self.nodes.values() if any(seat.card is card for seat in node.seats)]
        self._rematch(nodes)
        for node in nodes:
            self._touch(node)

    def submit(self, ticket: Ticket, demand: Demand) -> None:
        shape = self.queue.add(ticket, demand)
        if shape.queue[0] is ticket:
            self._new.add(shape)
        self._recalls += self._lookahead.recall_for(ticket, shape)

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
        self._lookahead.note_end(lease, lane, ticket, ran_ms)
        if ran_ms is not None:
            lane.since = now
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
        ahead = [head for head in self.queue.ahead_of(ticket) if head[1] is not shape]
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
        new, self._new = self._new, set()
        changed: dict[Node, None] = {}
        free, heads, position = self._free, self.queue.heads, 0
        free.clear()
        while True:
            changed |= self._changed  # Also within the loop: a reservation that ends frees room for those behind.
            while self._changed:
                self._measure(self._changed.popitem()[0])
            most_parts, most_room = map(max, zip((0, 0), *free.values(), strict=True)) if free else (0, 0)
            for _, shape in heads[position:]:
                if (shape.room <= most_room and shape.parts <= most_parts) or shape in new:
                    break
                position += 1
            else:
                return
            nodes: Collection[Node]
            if not shape.room:
                nodes = self.nodes.values() if shape in new else changed
            elif shape in new:
                nodes = self._roomy
            else:
                nodes = [node for node, (parts, room) in free.items() if shape.parts <= parts and shape.room <= room]
            passing = Passing(heads[:position], heads[position][0], shape.demand.request, self.most_passes, now)
            if nodes and (decision := self._start(shape, passing, nodes)):
                decisions.append(decision)
            else:
                position += 1

    def _measure(self, node: Node) -> None:
        whole = share = room = 0
        for seat in node.seats:
            card = seat.card
            if unbooked := card.capacity - card.booked:
                whole += not card.booked
                share, room = max(share, unbooked * WHOLE // card.capacity + 1), max(room, unbooked)
        if room:
            self._free[node] = max(whole * WHOLE, share), room
        else:
            self._free.pop(node, None)
            self._roomy.pop(node, None)

    def _start(self, shape: Shape, passing: Passing, nodes: Iterable[Node]) -> Decision | None:
        if shape.roles:
            return self._start_group(shape, passing)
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
            self._free.pop(option.node, None)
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
        hungry = self._lookahead.hungry
        for shape in sorted((shape for shape in hungry if shape.queue), key=lambda shape: shape.queue[0]):
            while shape.queue and shape in hungry:
                lane = next(iter(hungry[shape]))
                self._lookahead.forget(lane)
                ticket = shape.queue[0]
                if self._lookahead.may_follow(lane, ticket, self.queue.ahead_of(ticket), now):
                    grant = self._grant(lane, ticket, now)
                    self._lookahead.note_sent(grant.lease, lane, ticket)
                    decisions.append(grant)
        while self._changed:
            self._start_what_fits(now, decisions)

    # Bookkeeping

    def _open(self, shape: Shape, placement: Placement, now: int, group: Shape | None = None) -> Lane:
        node = placement.node
        lane = Lane(next(self._ids), shape, node, placement.seats, placement.sizes, since=now, group=group)
        lane.book()
        (group or shape).lane_count += 1
        self._measure(node)
        return lane

    def _close(self, lane: Lane) -> None:
        lane.unbook()
        shape = lane.group or lane.shape
        shape.lane_count -= 1
        self._lookahead.forget(lane)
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

    def _unreserve_groups_on(self, node: Node) -> None:
        """Their places may have become unusable, so they must choose anew."""
        for _, shape in self.queue.heads:
            if shape.roles and any(other in shape.sites for other in node.neighbours):
                while shape.sites:
                    self._touch(shape.sites.popitem()[0])

    def _grant(self, lane: Lane, ticket: Ticket, now: int) -> Grant:
        shape, worker = lane.shape, lane.node.offer.worker
        request = shape.demand.request
        if not lane.group:
            self._dequeue(shape, ticket, lane.node)
        lease = next(self._ids)
        self.lanes[lease] = lane
        lane.leases[lease] = ticket
        lane.deadline = max(lane.deadline, now) + request.timeout_ms if request.timeout_ms else NEVER
        self._lookahead.mark_if_short(lane, ticket)
        for seat in lane.seats:
            seat.card.warm = worker, ticket.kind
        fraction, size = WHOLE, 0
        if request.is_share and not lane.seats[0].gpu.exclusive_process:
            seat = lane.seats[0]
            fraction = max(request.fraction, lane.sizes[0] * WHOLE // seat.card.capacity, 1)
            size = lane.sizes[0] if seat.gpu.memory else 0
        return Grant(ticket.key, lease, lane.id, worker, tuple(seat.gpu for seat in lane.seats), fraction, size)

    def _touch(self, node: Node) -> None:
        """Something on this worker's host may now fit that did not before."""
        for other in node.neighbours:
            self._changed[other] = self._roomy[other] = None

    def _rematch(self, nodes: list[Node]) -> None:
        """These workers have gone, or have lost or regained a GPU."""
        for shape in self.queue.shapes.values():
            shape.possible = False
            for each, node in product([shape, *(role for role, _ in shape.roles)], nodes):
                each.matches.pop(node, None)
        self._new.update(shape for _, shape in self.queue.heads)


def _pins_index(shape: Shape) -> bool:
    request = shape.demand.request
    return not request.host and any(isinstance(name, int) for name in request.pin)
