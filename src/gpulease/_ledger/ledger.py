"""The one record of who may use which GPU. Tell it what happened, then ask it to `decide`.

Between calls of `decide`, no waiting task can start. So a decision looks only at what has changed: the
workers that gained room, and the queues whose first task is new. Times are milliseconds on any one clock.
"""

from collections.abc import Collection, Hashable, Iterable
from itertools import count, islice, product

from gpulease._ledger.checks import check_books
from gpulease._ledger.decisions import Decision, Grant, GroupGrant, Recall, Refusal
from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.lookahead import Lookahead
from gpulease._ledger.placement import NO_HOLDS, Placement, matching_devices, place, queue_of, reserve
from gpulease._ledger.reasons import Explanation, explain
from gpulease._ledger.records import (
    NEVER,
    NOMINAL_MEMORY,
    Booking,
    Clock,
    Counter,
    Demand,
    DemandQueue,
    GpuState,
    Node,
    Ticket,
    WorkerGpu,
)
from gpulease._ledger.reservations import Passing
from gpulease._ledger.scaling import PlannedWorker
from gpulease._ledger.waiting import Waiting
from gpulease._model.gpu import Condition, Offer
from gpulease._model.request import WHOLE

_MOST_CANDIDATES = 32  # Workers compared for one task


class Ledger:
    def __init__(
        self, *, most_passes: int = 8, workers_may_join: bool = False, planned: PlannedWorker | None = None
    ) -> None:
        self.most_passes = most_passes
        self.workers_may_join = workers_may_join
        self.planned = planned  # What every worker that may join is like, if that is known
        self._clock = Clock()
        self.nodes: dict[str, Node] = {}
        self.waiting = Waiting()
        self.bookings: dict[int, Booking] = {}  # By lease
        self._gpu_states: dict[str, GpuState] = {}
        self._hosts: dict[str, list[Node]] = {}
        self._roomy: dict[Node, None] = {}  # Workers with a GPU that is not fully booked
        self._changed: dict[Node, None] = {}
        # Of those that still have room in this decision: the most of each that `DemandQueue.parts` and `.room` can get
        self._free: dict[Node, tuple[int, int]] = {}
        self._new: set[DemandQueue] = set()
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
        devices = tuple(
            WorkerGpu(gpu, self._gpu_states.setdefault(gpu.uuid, GpuState(gpu.memory or NOMINAL_MEMORY)))
            for gpu in offer.gpus
        )
        node = self.nodes[offer.worker] = Node(offer, devices, counters, neighbours, self._clock)
        neighbours.append(node)
        self._touch(node)
        self._new.update(queue for _, queue in self.waiting.heads if not queue.possible or _pins_index(queue))

    def remove_worker(self, worker: str) -> None:
        """Forget a worker and its leases. Its host's lock keeps its GPUs until its processes are gone."""
        node = self.nodes.pop(worker, None)
        if node is None:
            return
        for lease in [lease for booking in node.bookings for lease in booking.leases]:
            self.end(lease, 0)
        self._unreserve_groups_on(node)
        node.neighbours.remove(node)
        if not node.neighbours:
            del self._hosts[node.offer.host]
        self._roomy.pop(node, None)
        self._changed.pop(node, None)
        self._free.pop(node, None)
        for queue in self.waiting.queues.values():
            queue.reserved_on.pop(node, None)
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
        device = next(device for device in node.devices if device.gpu.uuid == uuid)
        device.condition, device.outside = condition, condition.outside_memory
        if device.gpu.memory is None:  # Such a GPU shares its host's RAM, and its capacity is only nominal.
            device.outside = device.outside * device.state.capacity // node.offer.memory if node.offer.memory else 0
        self._unreserve_groups_on(node)
        if condition.fault and not device.state.fault:
            device.state.fault = condition.fault
            self._rematch(node.neighbours)
        self._touch(node)

    def set_drained(self, uuid: str, drained: bool) -> None:
        state = self._gpu_states[uuid]
        state.drained = drained
        for node in [node for node in self.nodes.values() if any(device.state is state for device in node.devices)]:
            self._unreserve_groups_on(node)
            self._touch(node)
        self._recalls += (
            Recall(lease, booking.node.offer.worker) for booking in state.bookings for lease in booking.leases
        )

    def clear_fault(self, uuid: str) -> None:
        state = self._gpu_states[uuid]
        state.fault = ""
        nodes = [node for node in self.nodes.values() if any(device.state is state for device in node.devices)]
        self._rematch(nodes)
        for node in nodes:
            self._touch(node)

    def submit(self, ticket: Ticket, demand: Demand) -> None:
        queue = self.waiting.add(ticket, demand)
        if queue.tickets[0] is ticket:
            self._new.add(queue)
        self._recalls += self._lookahead.recall_for(ticket, queue)

    def withdraw(self, key: Hashable) -> None:
        """Stop a task from waiting, if it does."""
        if waiting := self.waiting.tickets.get(key):
            ticket, queue = waiting
            if queue.reserved_on and queue.tickets.index(ticket) < len(queue.reserved_on):
                self._dequeue(queue, ticket, None)
            else:
                self.waiting.remove(key)

    def end(self, lease: int, now: int, ran_ms: int | None = None) -> None:
        """The lease's processes are idle or gone. `ran_ms` is None if its task never started."""
        booking = self.bookings.pop(lease, None)
        if booking is None:
            return
        ticket = booking.leases.pop(lease)
        self._lookahead.note_end(lease, booking, ticket, ran_ms)
        if ran_ms is not None:
            booking.since = now
        if not booking.leases:
            self._close(booking)

    # Decisions

    def decide(self, now: int) -> list[Decision]:
        self._clock.now = now
        decisions, self._recalls = self._recalls, []
        for queue in list(self._new):
            if queue.tickets and (message := self._refusal(queue)):
                keys = tuple(ticket.key for ticket in queue.tickets)
                for key in keys:
                    self.withdraw(key)
                decisions.append(Refusal(keys, message))
        while self._changed or self._new:
            self._start_what_fits(now, decisions)
        self._send_ahead(now, decisions)
        return decisions

    def refusal(self, demand: Demand) -> str | None:
        """Why a task with this demand would be refused, if it would."""
        return self._refusal(queue_of(demand))

    def explain(self, key: Hashable, now: int) -> Explanation:
        """What stands in the way of a waiting task."""
        ticket, queue = self.waiting.tickets[key]
        ahead = [head for head in self.waiting.ahead_of(ticket) if head[1] is not queue]
        passing, nodes = Passing(ahead, ticket, queue.demand.request, self.most_passes, now), self.nodes.values()
        return explain(queue, ((node, passing.holds_on(node, nodes, may_reserve=False)) for node in nodes))

    def waits_only_its_turn(self, queue: DemandQueue) -> bool:
        """Whether these tasks would start if enough of our own ended."""
        if queue.roles:
            return bool(plan_group(queue, self.nodes.values(), When.ONCE_OURS_END))
        return any(reserve(queue, node, NO_HOLDS) for node in self.nodes.values())

    def validate(self) -> None:
        """Raises AssertionError if the books do not add up."""
        check_books(self.nodes.values(), self._gpu_states.values(), self.bookings, self.waiting)

    def _refusal(self, queue: DemandQueue) -> str | None:
        request = queue.demand.request
        matching = (node for node in self.nodes.values() if matching_devices(queue, node) is not None)
        if queue.roles:
            queue.possible = queue.possible or bool(plan_group(queue, self.nodes.values(), When.EVER))
        elif _pins_index(queue):
            hosts = sorted({node.offer.host for node in matching})
            queue.possible = bool(hosts)
            if len(hosts) > 1:
                return (
                    f"The task asks for {request.describe()}, but {len(hosts)} hosts have that index "
                    f"({', '.join(hosts[:8])}). Add host=, or pin by UUID."
                )
        else:
            queue.possible = queue.possible or any(matching)
        if self.planned and not self.planned.could_run(queue.demand) and not self.waits_only_its_turn(queue):
            return self.never(queue, self.planned.describe())
        return None if queue.possible or self.workers_may_join or not self.nodes else self.never(queue)

    def never(self, queue: DemandQueue, capacity: str = "") -> str:
        capacity = capacity or explain(queue, ((node, NO_HOLDS) for node in self.nodes.values())).describe()
        return f"The task asks for {queue.demand.describe()}, which this cluster can never give:\n{capacity}"

    def _start_what_fits(self, now: int, decisions: list[Decision]) -> None:
        new, self._new = self._new, set()
        changed: dict[Node, None] = {}
        free, heads, position = self._free, self.waiting.heads, 0
        free.clear()
        while True:
            changed |= self._changed  # Also within the loop: a reservation that ends frees room for those behind.
            while self._changed:
                self._measure(self._changed.popitem()[0])
            most_parts, most_room = map(max, zip((0, 0), *free.values(), strict=True)) if free else (0, 0)
            for _, queue in heads[position:]:
                if (queue.room <= most_room and queue.parts <= most_parts) or queue in new:
                    break
                position += 1
            else:
                return
            nodes: Collection[Node]
            if not queue.room:
                nodes = self.nodes.values() if queue in new else changed
            elif queue in new:
                nodes = self._roomy
            else:
                nodes = [node for node, (parts, room) in free.items() if queue.parts <= parts and queue.room <= room]
            passing = Passing(heads[:position], heads[position][0], queue.demand.request, self.most_passes, now)
            if nodes and (decision := self._start(queue, passing, nodes)):
                decisions.append(decision)
            else:
                position += 1

    def _measure(self, node: Node) -> None:
        whole = share = room = 0
        for device in node.devices:
            state = device.state
            if unbooked := state.capacity - state.booked:
                whole += not state.booked
                share, room = max(share, unbooked * WHOLE // state.capacity + 1), max(room, unbooked)
        if room:
            self._free[node] = max(whole * WHOLE, share), room
        else:
            self._free.pop(node, None)
            self._roomy.pop(node, None)

    def _start(self, queue: DemandQueue, passing: Passing, nodes: Iterable[Node]) -> Decision | None:
        if queue.roles:
            return self._start_group(queue, passing)
        ticket = passing.ticket
        if ticket.near:
            near = (node for host in ticket.near for node in self._hosts.get(host, ()))
            nodes = dict.fromkeys([*near, *nodes])
        options = filter(None, (place(queue, ticket, node, NO_HOLDS) for node in nodes))
        while batch := list(islice(options, _MOST_CANDIDATES)):
            if passing.ahead:
                if len(batch) > 1:
                    passing.reserve_best([option.node for option in batch])
                batch = list(filter(None, (self._around_reservations(queue, passing, option) for option in batch)))
            if batch:
                booking = self._open(queue, min(batch, key=lambda placement: placement.cost), passing.now)
                passing.count([booking])
                return self._grant(booking, ticket, passing.now)
        return None

    def _around_reservations(self, queue: DemandQueue, passing: Passing, option: Placement) -> Placement | None:
        holds = passing.holds_on(option.node, self.nodes.values())
        if holds.leaves_no_gpu:
            self._free.pop(option.node, None)
            return None
        return place(queue, passing.ticket, option.node, holds) if holds.nodes else option

    def _start_group(self, queue: DemandQueue, passing: Passing) -> Decision | None:
        nodes, ticket, now = list(self.nodes.values()), passing.ticket, passing.now
        places = plan_group(queue, nodes, When.NOW)
        if places and passing.ahead:
            places = plan_group(queue, nodes, When.NOW, lambda node: passing.holds_on(node, nodes))
        if not places:
            return None
        roles = (role for role, size in queue.roles for _ in range(size))
        bookings = [self._open(role, place, now, queue) for role, place in zip(roles, places, strict=True)]
        passing.count(bookings)
        self._dequeue(queue, ticket, None)
        return GroupGrant(ticket.key, tuple(self._grant(booking, ticket, now) for booking in bookings))

    def _send_ahead(self, now: int, decisions: list[Decision]) -> None:
        short_bookings = self._lookahead.short_bookings
        for queue in sorted((queue for queue in short_bookings if queue.tickets), key=lambda queue: queue.tickets[0]):
            while queue.tickets and queue in short_bookings:
                booking = next(iter(short_bookings[queue]))
                self._lookahead.forget(booking)
                ticket = queue.tickets[0]
                if self._lookahead.may_follow(booking, ticket, self.waiting.ahead_of(ticket), now):
                    grant = self._grant(booking, ticket, now)
                    self._lookahead.note_sent(grant.lease, booking, ticket)
                    decisions.append(grant)
        while self._changed:
            self._start_what_fits(now, decisions)

    # Bookkeeping

    def _open(self, queue: DemandQueue, placement: Placement, now: int, group: DemandQueue | None = None) -> Booking:
        node = placement.node
        booking = Booking(next(self._ids), queue, node, placement.devices, placement.sizes, since=now, group=group)
        booking.book()
        (group or queue).booking_count += 1
        self._measure(node)
        return booking

    def _close(self, booking: Booking) -> None:
        booking.unbook()
        queue = booking.group or booking.queue
        queue.booking_count -= 1
        self._lookahead.forget(booking)
        self.waiting.drop_if_unused(queue)
        self._touch(booking.node)

    def _dequeue(self, queue: DemandQueue, ticket: Ticket, node: Node | None) -> None:
        """Take out a task, and with it one reservation: that on `node`, if there is one."""
        for site in queue.reserved_on:  # With a younger task in front, they hold back fewer others.
            self._touch(site)
        if queue.roles:
            queue.reserved_on.clear()
        elif node and node in queue.reserved_on:
            del queue.reserved_on[node]
        elif queue.reserved_on:
            queue.reserved_on.popitem()
        self.waiting.remove(ticket.key)

    def _unreserve_groups_on(self, node: Node) -> None:
        """Their places may have become unusable, so they must choose anew."""
        for _, queue in self.waiting.heads:
            if queue.roles and any(other in queue.reserved_on for other in node.neighbours):
                while queue.reserved_on:
                    self._touch(queue.reserved_on.popitem()[0])

    def _grant(self, booking: Booking, ticket: Ticket, now: int) -> Grant:
        queue, worker = booking.queue, booking.node.offer.worker
        request = queue.demand.request
        if not booking.group:
            self._dequeue(queue, ticket, booking.node)
        lease = next(self._ids)
        self.bookings[lease] = booking
        booking.leases[lease] = ticket
        booking.deadline = max(booking.deadline, now) + request.timeout_ms if request.timeout_ms else NEVER
        self._lookahead.mark_if_short(booking, ticket)
        for device in booking.devices:
            device.state.warm = worker, ticket.function_id
        fraction, size = WHOLE, 0
        if request.is_share and not booking.devices[0].gpu.exclusive_process:
            device = booking.devices[0]
            fraction = max(request.fraction, booking.sizes[0] * WHOLE // device.state.capacity, 1)
            size = booking.sizes[0] if device.gpu.memory else 0
        return Grant(
            ticket.key, lease, booking.id, worker, tuple(device.gpu for device in booking.devices), fraction, size
        )

    def _touch(self, node: Node) -> None:
        """Something on this worker's host may now fit that did not before."""
        for other in node.neighbours:
            self._changed[other] = self._roomy[other] = None

    def _rematch(self, nodes: list[Node]) -> None:
        """These workers have gone, or have lost or regained a GPU."""
        for queue in self.waiting.queues.values():
            queue.possible = False
            for each, node in product([queue, *(role for role, _ in queue.roles)], nodes):
                each.matches.pop(node, None)
        self._new.update(queue for _, queue in self.waiting.heads)


def _pins_index(queue: DemandQueue) -> bool:
    request = queue.demand.request
    return not request.host and any(isinstance(name, int) for name in request.pin)
