"""The one record of who may use which GPU. Tell it what happened, then ask it to `decide`.

Between calls of `decide`, no waiting task can start. So a decision looks only at what has changed: the workers that
gained room, the queues whose first task is new, and those of loaded models. Times are milliseconds on any one clock.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import replace
from itertools import count, islice, product

from gpulease._ledger import affinity, refusals
from gpulease._ledger.checks import check_books, check_copies
from gpulease._ledger.copies import Copies
from gpulease._ledger.decisions import Decision, Grant, GroupGrant, Recall, Refusal
from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.lookahead import Lookahead
from gpulease._ledger.models import Model, Ran
from gpulease._ledger.placement import NO_HOLDS, Holds, Placement, place, queue_of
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
    Head,
    Node,
    Ticket,
    WorkerGpu,
)
from gpulease._ledger.reservations import Passing
from gpulease._ledger.scaling import PlannedWorker
from gpulease._ledger.waiting import Waiting
from gpulease._model.gpu import Condition, Offer
from gpulease._model.lease import Kept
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
        self.copies = Copies()
        self.deferred: set[DemandQueue] = set()  # They wait for busy copies of their models, and want no other GPU.
        self._lingering: set[DemandQueue] = set()  # They wait a moment before they throw out a model.
        self._gpu_states: dict[str, GpuState] = {}
        self._hosts: dict[str, list[Node]] = {}
        self._roomy: dict[Node, None] = {}  # Workers with a GPU that is not fully booked
        self._changed: dict[Node, None] = {}
        # Of those that still have room in this decision: the most of each that `DemandQueue.parts` and `.room` can get
        self._free: dict[Node, tuple[int, int]] = {}
        self._new: set[DemandQueue] = set()
        self._lookahead = Lookahead()
        self._decisions: list[Decision] = []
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
        self._new.update(
            each for each in self.waiting.queues.values() if not each.possible or refusals.pins_index(each)
        )

    def remove_worker(self, worker: str) -> None:
        """Forget a worker and its leases. Its host's lock keeps its GPUs until its processes are gone."""
        node = self.nodes.pop(worker, None)
        if node is None:
            return
        for lease in [lease for booking in node.bookings for lease in booking.leases]:
            self.end(lease, 0)
        for copy in list(node.idle):
            self.copies.forget(copy)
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
        self._decisions += (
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
        self._decisions += self._lookahead.recall_for(ticket, queue)

    def withdraw(self, key: Hashable) -> None:
        """Stop a task from waiting, if it does."""
        if waiting := self.waiting.tickets.get(key):
            ticket, queue = waiting
            if queue.reserved_on and queue.tickets.index(ticket) < len(queue.reserved_on):
                self._dequeue(queue, ticket, None)
            else:
                self.waiting.remove(key)

    def end(self, lease: int, now: int, ran: Ran | None = None, kept: Kept | None = None) -> None:
        """The lease's processes are idle or gone. With no `ran`, its task never started."""
        booking = self.bookings.pop(lease, None)
        if booking is None:
            return
        ticket = booking.leases.pop(lease)
        model, booking.copy.kept = ticket.model, kept or booking.copy.kept
        if ran:
            booking.since = now
            self.copies.note_call(booking.copy, ticket, ran, goes_on=kept is None)
            if model and model.matters and not model.has_queues:
                self._give_queues(model)
        had_to_load = ran and ran.was_first and model and model.matters and not model.is_resident
        self._lookahead.note_end(lease, booking, ticket, ran.ms if ran and not had_to_load else None)
        if not booking.leases:
            self._close(booking, now)

    # Decisions

    def decide(self, now: int) -> list[Decision]:
        self._clock.now = now
        for queue in list(self._new):
            if queue.tickets and (message := self._refusal(queue)):
                keys = tuple(ticket.key for ticket in queue.tickets)
                for key in reversed(keys):
                    self.withdraw(key)
                self._decisions.append(Refusal(keys, message))
            elif queue.tickets:
                self.waiting.note_possible(queue)
        self._new |= self._lingering
        self._lingering.clear()
        self.deferred = {queue for queue in self.deferred if queue.tickets}
        for queue in [queue for _, queue in self.waiting.heads if queue.model]:
            if queue.model and queue.model.matters:
                self._start_on_idle_copies(queue, queue.model, now)
            if queue.tickets:
                self._defer_if_it_waits(queue, now)
        self._settle(now)
        self._send_ahead(now)
        self._settle(now)
        decisions, self._decisions = self._decisions, []
        return decisions

    def has_room(self) -> bool:
        """Whether any GPU is not fully booked."""
        return bool(self._roomy)

    def depends_on_time(self) -> bool:
        """Whether a GPU is free that a waiting task may come to take, with no event to say so."""
        return bool(self._lingering or (self.deferred and self._roomy))

    def refusal(self, demand: Demand) -> str | None:
        """Why a task with this demand would be refused, if it would."""
        return self._refusal(queue_of(demand))

    def explain(self, key: Hashable, now: int) -> Explanation:
        """What stands in the way of a waiting task."""
        ticket, queue = self.waiting.tickets[key]
        ahead = [head for head in self._wanting(self.waiting.ahead_of(ticket)) if head[1] is not queue]
        passing, nodes = Passing(ahead, ticket, queue.demand.request, self.most_passes, now), self.nodes.values()
        return explain(queue, ((node, passing.holds_on(node, nodes, may_reserve=False)) for node in nodes))

    def waits_only_its_turn(self, queue: DemandQueue) -> bool:
        return queue in self.deferred or refusals.waits_only_its_turn(queue, self.nodes.values())

    def validate(self) -> None:
        """Raises AssertionError if the books do not add up."""
        check_books(self.nodes.values(), self._gpu_states.values(), self.bookings, self.waiting)
        check_copies(self.nodes.values(), self._gpu_states.values(), self.copies.by_id)

    def _settle(self, now: int) -> None:
        while self._changed or self._new or self.waiting.newly_shown:
            self._start_what_fits(now)

    def _refusal(self, queue: DemandQueue) -> str | None:
        return refusals.refusal(queue, self.nodes.values(), self.planned, workers_may_join=self.workers_may_join)

    def _wanting(self, heads: list[Head]) -> list[Head]:
        """Those that wait for a busy copy are in nobody's way."""
        return [head for head in heads if head[1] not in self.deferred] if self.deferred else heads

    def _defer_if_it_waits(self, queue: DemandQueue, now: int) -> bool:
        if affinity.waits_for_a_copy(queue, self.nodes.values(), now):
            self.deferred.add(queue)
            self._unreserve(queue)
        elif queue in self.deferred:
            self.deferred.remove(queue)
            self._new.add(queue)
        return queue in self.deferred

    def _start_on_idle_copies(self, queue: DemandQueue, model: Model, now: int) -> None:
        """Before any task that would throw them out."""
        for copy in sorted((each for each in model.copies if not each.booking), key=lambda each: -each.last_used):
            if not queue.tickets:
                return
            ticket = queue.tickets[0]
            others = Holds({device.state for device in copy.node.devices if device not in copy.devices})
            if copy.model is model and (at := place(queue, ticket, copy.node, others)):
                booking = Booking(0, queue, at.node, at.devices, at.sizes, now)
                if affinity.may_pass(ticket, booking, copy, self._wanting(self.waiting.ahead_of(ticket)), now):
                    self._decisions.append(self._grant(self._open(queue, at, ticket, now), ticket, now))

    def _give_queues(self, model: Model) -> None:
        """Only once it is being loaded, so that a thousand models that wait cost a decision no more than one."""
        moving = sorted((self.waiting.tickets[key] for key in model.keys), key=lambda each: each[0], reverse=True)
        model.has_queues, set_aside = True, {queue for _, queue in moving if queue in self.waiting.set_aside}
        for ticket, _ in moving:
            self.withdraw(ticket.key)
        for ticket, earlier in reversed(moving):
            queue = self.waiting.add(ticket, earlier.demand)
            queue.possible = earlier.possible
            self._new.add(queue)
            if earlier in set_aside:
                self.waiting.note_possible(queue)

    def _start_what_fits(self, now: int) -> None:
        new, self._new = self._new, set()
        changed: dict[Node, None] = {}
        free, heads, shown, position = self._free, self.waiting.heads, self.waiting.newly_shown, 0
        free.clear()
        while True:
            changed |= self._changed  # Also within the loop: a reservation that ends frees room for those behind.
            while self._changed:
                self._measure(self._changed.popitem()[0])
            while shown:
                if (queue := shown.pop()).tickets:
                    new.add(queue)
                    position = min(position, self.waiting.position(queue.tickets[0]))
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
            ticket = heads[position][0]
            passing = Passing(self._wanting(heads[:position]), ticket, queue.demand.request, self.most_passes, now)
            is_deferred = queue.model and self._defer_if_it_waits(queue, now)
            if nodes and not is_deferred and (decision := self._start(queue, passing, nodes)):
                self._decisions.append(decision)
                position = self.waiting.position(ticket)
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

    def _start(
        self, queue: DemandQueue, passing: Passing, nodes: Iterable[Node], *, may_yield: bool = True
    ) -> Decision | None:
        if queue.roles:
            return self._start_group(queue, passing)
        ticket = passing.ticket
        if ticket.near or queue.model:
            warm = (copy.node for copy in (queue.model.copies if queue.model else ()) if not copy.booking)
            near = (node for host in ticket.near for node in self._hosts.get(host, ()))
            nodes = dict.fromkeys([*warm, *near, *nodes])
        options = filter(None, (place(queue, ticket, node, NO_HOLDS) for node in nodes))
        while batch := list(islice(options, _MOST_CANDIDATES)):
            if passing.ahead:
                if len(batch) > 1:
                    passing.reserve_best([option.node for option in batch])
                batch = list(filter(None, (self._around_reservations(queue, passing, option) for option in batch)))
            if batch:
                return self._start_at(
                    queue, passing, min(batch, key=lambda placement: placement.cost), may_yield=may_yield
                )
        return None

    def _start_at(
        self, queue: DemandQueue, passing: Passing, placement: Placement, *, may_yield: bool
    ) -> Decision | None:
        ticket, now = passing.ticket, passing.now
        if ticket.model and ticket.model.matters and not placement.is_warm:
            behind = self._wanting(self.waiting.heads[self.waiting.position(ticket) + 1 :])
            for other, rival in affinity.needier(queue, behind, now) if may_yield else ():
                in_its_place = replace(passing, ticket=other, request=rival.demand.request)
                if not self._defer_if_it_waits(rival, now) and (
                    decision := self._start(rival, in_its_place, [placement.node], may_yield=False)
                ):
                    return decision
            if affinity.must_settle(ticket, behind, now) or affinity.must_linger(ticket, placement, now):
                self._lingering.add(queue)
                return None
        if ticket.model and ticket.model.matters and not ticket.model.has_queues:
            self._give_queues(ticket.model)
            queue = self.waiting.tickets[ticket.key][1]
        booking = self._open(queue, placement, ticket, now)
        passing.count([booking])
        return self._grant(booking, ticket, now)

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
        bookings = [self._open(role, place, ticket, now, queue) for role, place in zip(roles, places, strict=True)]
        passing.count(bookings)
        self._dequeue(queue, ticket, None)
        return GroupGrant(ticket.key, tuple(self._grant(booking, ticket, now) for booking in bookings))

    def _send_ahead(self, now: int) -> None:
        short_bookings = self._lookahead.short_bookings
        for queue in sorted((queue for queue in short_bookings if queue.tickets), key=lambda queue: queue.tickets[0]):
            while queue.tickets and queue in short_bookings:
                booking = next(iter(short_bookings[queue]))
                self._lookahead.forget(booking)
                ticket = queue.tickets[0]
                ahead = self.waiting.ahead_of(ticket)
                # One that waits for a copy of the same model is still ahead for this one.
                ahead = [head for head in ahead if head[1] not in self.deferred or head[1].model is queue.model]
                if self._lookahead.may_follow(booking, ticket, ahead, now):
                    grant = self._grant(booking, ticket, now)
                    self._lookahead.note_sent(grant.lease, booking, ticket)
                    self._decisions.append(grant)

    # Bookkeeping

    def _open(
        self, queue: DemandQueue, placement: Placement, ticket: Ticket, now: int, group: DemandQueue | None = None
    ) -> Booking:
        node = placement.node
        booking = Booking(next(self._ids), queue, node, placement.devices, placement.sizes, since=now, group=group)
        booking.book()
        self._decisions += self.copies.assign(booking, ticket.model, now)
        (group or queue).booking_count += 1
        self._measure(node)
        return booking

    def _close(self, booking: Booking, now: int) -> None:
        booking.unbook()
        self.copies.rest(booking, now)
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
                self._unreserve(queue)

    def _unreserve(self, queue: DemandQueue) -> None:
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
        gpus = tuple(device.gpu for device in booking.devices)
        return Grant(ticket.key, lease, booking.id, worker, gpus, *booking.share(), booking.copy.id)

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
        self._new.update(self.waiting.queues.values())
