"""Who holds which GPU and who waits, kept up to date by events. It notes what changed, and starts nothing."""

import collections
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import count, product

from gpulease._ledger import reasons, records
from gpulease._ledger.copies import Copies
from gpulease._ledger.lookahead import Lookahead
from gpulease._ledger.models import CallTiming, Model
from gpulease._ledger.placement import Placement
from gpulease._ledger.quota import Quota
from gpulease._ledger.records import NEVER, Booking, Counter, DemandQueue, GpuState, Grant, Node, Ticket
from gpulease._ledger.waiting import Waiting
from gpulease._model.gpu import Condition, Offer, OutOfService
from gpulease._model.lease import Kept
from gpulease._model.request import WHOLE


class Books:
    def __init__(self) -> None:
        self._clock = records.Clock()
        self.nodes: dict[str, Node] = {}
        self.waiting = Waiting()
        self.bookings: dict[int, Booking] = {}  # By lease
        self.copies = Copies()
        self.checks_folders = False  # If so, a worker shares no folder until `set_folders` says that it does.
        self._gpu_states: dict[str, GpuState] = {}
        self._unclaimed: dict[str, OutOfService] = {}  # Of GPUs that are not back yet
        self._hosts: dict[str, list[Node]] = {}
        self._with_room: dict[Node, None] = {}  # Workers with a GPU that is not fully booked
        self._changed: dict[Node, None] = {}
        # Of those that still have room in this decision: the most of each that `DemandQueue.parts` and `.room` can get
        self._free: dict[Node, tuple[int, int]] = {}
        self._new: set[DemandQueue] = set()
        self._lookahead = Lookahead()
        self._decisions: list[records.Decision] = []
        self._ids = count(1)

    def has_room(self) -> bool:
        """Return whether any GPU is not fully booked."""
        return bool(self._with_room)

    def nodes_with(self, uuid: str) -> list[Node]:
        return [node for node in self.nodes.values() if any(device.gpu.uuid == uuid for device in node.devices)]

    def out_of_service(self) -> dict[str, OutOfService]:
        """Return the drained and quarantined GPUs, by UUID."""
        states = ((uuid, OutOfService(state.drained, state.fault)) for uuid, state in self._gpu_states.items())
        return self._unclaimed | {uuid: state for uuid, state in states if any(state)}

    def keep_out_of_service(self, gpus: Mapping[str, OutOfService]) -> None:
        """Restore what `out_of_service` returned. Call it before any worker joins."""
        self._unclaimed = dict(gpus)

    def validate(self) -> None:
        """Raise AssertionError if the books do not add up."""
        self._check_bookings()
        self._check_copies()
        self.waiting.validate()

    def _check_bookings(self) -> None:
        bookings = {booking for node in self.nodes.values() for booking in node.bookings}
        by_lease = {lease: booking for booking in bookings for lease in booking.leases}
        assert self.bookings == by_lease, "a lease has lost its booking"
        taken: collections.Counter[object] = collections.Counter()
        for booking in bookings:
            assert booking.leases, f"booking {booking.id} has no lease"
            for device, size in zip(booking.devices, booking.sizes, strict=True):
                assert booking in device.state.bookings, "a GPU has lost a booking"
                assert device.state.user is booking.node, "two workers have one GPU"
                taken[device.state] += size
            taken.update({booking.node.counters[name]: amount for name, amount in booking.queue.needs})
            taken[booking.group or booking.queue] += 1
        for gpu in self._gpu_states.values():
            assert gpu.bookings <= bookings and taken[gpu] == gpu.booked <= gpu.capacity, "a GPU is booked wrongly"
        for node in self.nodes.values():
            assert all(taken[each] == each.used <= each.total for each in node.counters.values()), "a counter is wrong"
            is_exclusive = any(each.queue.demand.request.exclusive for each in node.bookings)
            assert node.exclusive == is_exclusive and not (is_exclusive and len(node.bookings) > 1), "one is not alone"
        for queue in self.waiting.queues.values():
            assert taken[queue] == queue.booking_count and (queue.tickets or taken[queue]), "a queue leaks"

    def _check_copies(self) -> None:
        idle = {copy for node in self.nodes.values() for copy in node.idle}
        busy = {booking.copy: booking for node in self.nodes.values() for booking in node.bookings}
        assert set(self.copies.by_id.values()) == idle | busy.keys(), "a copy is on no worker"
        for copy in self.copies.by_id.values():
            assert copy.booking is busy.get(copy) and (copy in idle) != (copy in busy), "a copy is both idle and busy"
            if model := copy.model:
                assert copy in model.copies, "a model has lost a copy"
                assert not 0 < model.spec.replicas < len(model.copies), "a model has too many copies"
        for gpu in self._gpu_states.values():
            assert gpu.idle.keys() <= idle and gpu.booked + sum(gpu.idle.values()) <= gpu.capacity, "a GPU is overfull"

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
        devices = []
        for gpu in offer.gpus:
            state = self._gpu_states.setdefault(gpu.uuid, GpuState(gpu.memory or records.NOMINAL_MEMORY))
            if earlier := self._unclaimed.pop(gpu.uuid, None):
                state.drained, state.fault = earlier
            context = offer.context_memory if gpu.memory and not gpu.simulated else 0
            devices.append(records.WorkerGpu(gpu, state, context=context))
        node = self.nodes[offer.worker] = Node(offer, tuple(devices), counters, neighbours, self._clock)
        node.folders = set() if self.checks_folders else None
        neighbours.append(node)
        self._mark_changed(node)
        queues = self.waiting.queues.values()
        self._new.update(queue for queue in queues if not queue.possible or reasons.pins_index(queue))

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
        self._with_room.pop(node, None)
        self._changed.pop(node, None)
        self._free.pop(node, None)
        for queue in self.waiting.queues.values():
            queue.reserved_on.pop(node, None)
        self._rematch([node])
        self._forget_gpus_of(node)
        for other in node.neighbours:
            self._mark_changed(other)

    def set_paused(self, worker: str, paused: bool) -> None:
        if node := self.nodes.get(worker):
            node.paused = paused
            self._unreserve_groups_on(node)
            self._mark_changed(node)

    def set_end(self, worker: str, ends_at: int | None) -> None:
        node = self.nodes[worker]
        node.offer = replace(node.offer, ends_at=ends_at)
        self._unreserve_groups_on(node)
        self._mark_changed(node)

    def set_folders(self, worker: str, folders: set[str]) -> None:
        """Let the worker run only the tasks that need one of these folders, or none."""
        node = self.nodes[worker]
        node.folders = folders
        self._rematch([node])
        self._mark_changed(node)

    def set_limit(self, quota: Quota, most: float) -> None:
        quota.most = most
        self._mark_all_changed()

    def set_condition(self, worker: str, uuid: str, condition: Condition) -> None:
        node = self.nodes[worker]
        device = next(device for device in node.devices if device.gpu.uuid == uuid)
        device.condition = condition
        device.outside = condition.outside_memory
        if device.gpu.memory is None:  # Such a GPU shares its host's RAM, and its capacity is only nominal.
            device.outside = device.outside * device.state.capacity // node.offer.memory if node.offer.memory else 0
        self._unreserve_groups_on(node)
        if condition.fault and not device.state.fault:
            device.state.fault = condition.fault
            self._rematch(node.neighbours)
        self._mark_changed(node)

    def set_drained(self, uuid: str, drained: bool) -> None:
        state = self._gpu_states[uuid]
        state.drained = drained
        for node in self.nodes_with(uuid):
            self._unreserve_groups_on(node)
            self._mark_changed(node)
        for booking in state.bookings:
            self._decisions += (records.Recall(lease, booking.node.offer.worker) for lease in booking.leases)

    def clear_fault(self, uuid: str) -> None:
        self._gpu_states[uuid].fault = ""
        nodes = self.nodes_with(uuid)
        self._rematch(nodes)
        for node in nodes:
            self._mark_changed(node)

    def submit(self, ticket: Ticket, demand: records.Demand) -> None:
        queue = self.waiting.add(ticket, demand)
        if queue.tickets[0] is ticket:
            self._new.add(queue)
        self._decisions += self._lookahead.recall_for(ticket, queue)

    def adopt(
        self, ticket: Ticket, demand: records.Demand, node: Node, parts: Sequence[records.Adopted], since: int
    ) -> list[Grant]:
        """Book a task that runs already, and return a grant for each rank. What the worker lacks now is left out."""
        queue = self.waiting.add(ticket, demand)
        grants = []
        for role, part in zip(queue.ranks() or [queue], parts, strict=True):
            devices = tuple(device for device in node.devices if device.gpu.uuid in part.gpus)
            sizes = tuple(_size_held(part, device.state) for device in devices)
            free = {name: counter.total - counter.used for name, counter in node.counters.items()}
            needs = tuple((name, min(amount, free[name])) for name, amount in role.needs if not part.has_ended)
            trimmed = DemandQueue(role.demand, needs, role.parts, role.room)
            booking = self._open(trimmed, Placement((), node, devices, sizes), ticket, since, queue)
            grant = self._grant(booking, ticket, since)
            grants.append(grant._replace(fraction=part.fraction, gpu_memory=part.gpu_memory))
        self._dequeue(queue, ticket, None)
        return grants

    def withdraw(self, key: Hashable) -> None:
        """Stop a task from waiting, if it does."""
        if waiting := self.waiting.tickets.get(key):
            ticket, queue = waiting
            if queue.demand.limit and queue.tickets[0] is ticket:  # It may have kept part of that.
                self._mark_all_changed()
            if queue.reserved_on and queue.tickets.index(ticket) < len(queue.reserved_on):
                self._dequeue(queue, ticket, None)
            else:
                self.waiting.remove(key)

    def end(self, lease: int, now: int, ran: CallTiming | None = None, kept: Kept | None = None) -> None:
        """End a lease whose processes are idle or gone. With no `ran`, its task never started."""
        booking = self.bookings.pop(lease, None)
        if booking is None:
            return
        ticket = booking.leases.pop(lease)
        model = ticket.model
        booking.copy.kept = kept or booking.copy.kept
        if ran:
            booking.since = now
            self.copies.note_call(booking.copy, ticket, ran, runs_next_call=kept is None)
            if model and model.is_worth_keeping and not model.has_queues:
                self._give_queues(model)
        had_to_load = ran and ran.was_first and model and model.is_worth_keeping and not model.is_resident
        self._lookahead.note_end(lease, booking, ticket, ran.ms if ran and not had_to_load else None)
        if not booking.leases:
            self._close(booking, now)

    # Bookkeeping

    def _open(
        self, queue: DemandQueue, placement: Placement, ticket: Ticket, now: int, group: DemandQueue | None = None
    ) -> Booking:
        node = placement.node
        booking = Booking(next(self._ids), queue, node, placement.devices, placement.sizes, since=now, group=group)
        booking.book()
        self._decisions += self.copies.assign(booking, ticket.model, now)
        (group or queue).booking_count += 1
        self._measure_room(node)
        return booking

    def _close(self, booking: Booking, now: int) -> None:
        booking.unbook()
        self.copies.release(booking, now)
        queue = booking.group or booking.queue
        queue.booking_count -= 1
        self._lookahead.forget(booking)
        self.waiting.drop_if_unused(queue)
        self._mark_changed(booking.node)
        if queue.demand.limit:
            self._mark_all_changed()

    def _dequeue(self, queue: DemandQueue, ticket: Ticket, node: Node | None) -> None:
        """Take out a task, and with it one reservation: that on `node`, if there is one."""
        if queue.demand.limit and queue.passes:
            self._mark_all_changed()
        for site in queue.reserved_on:  # With a younger task in front, they hold back fewer others.
            self._mark_changed(site)
        if queue.roles:
            queue.reserved_on.clear()
        elif node and node in queue.reserved_on:
            del queue.reserved_on[node]
        elif queue.reserved_on:
            queue.reserved_on.popitem()
        self.waiting.remove(ticket.key)

    def _unreserve_groups_on(self, node: Node) -> None:
        """Make the groups that have reservations on this host choose anew, since those may have become unusable."""
        for _, queue in self.waiting.heads:
            if queue.roles and any(other in queue.reserved_on for other in node.neighbours):
                self._unreserve(queue)

    def _unreserve(self, queue: DemandQueue) -> None:
        while queue.reserved_on:
            self._mark_changed(queue.reserved_on.popitem()[0])

    def _grant(self, booking: Booking, ticket: Ticket, now: int) -> Grant:
        request = booking.queue.demand.request
        if not booking.group:
            self._dequeue(booking.queue, ticket, booking.node)
        booking.queue.served_at = now
        lease = next(self._ids)
        self.bookings[lease] = booking
        booking.leases[lease] = ticket
        booking.deadline = max(booking.deadline, now) + request.timeout_ms if request.timeout_ms else NEVER
        self._lookahead.mark_if_short(booking, ticket)
        gpus = tuple(device.gpu for device in booking.devices)
        return Grant(ticket.key, lease, booking.id, booking.node.offer.worker, gpus, *booking.share(), booking.copy.id)

    def _mark_changed(self, node: Node) -> None:
        """Note that something on this worker's host may now fit that did not before."""
        for other in node.neighbours:
            self._changed[other] = self._with_room[other] = None

    def _mark_all_changed(self) -> None:
        for node in self.nodes.values():
            self._changed[node] = self._with_room[node] = None

    def _rematch(self, nodes: list[Node]) -> None:
        """Forget what is known to fit these workers, which have gone, or have lost or regained a GPU."""
        for queue in self.waiting.queues.values():
            queue.possible = False
            for each, node in product([queue, *(role for role, _ in queue.roles)], nodes):
                each.matches.pop(node, None)
        self._new.update(self.waiting.queues.values())

    def _forget_gpus_of(self, gone: Node) -> None:
        """Forget the GPUs that no worker has any more, but for whether they are out of service."""
        remaining = {device.state for node in self.nodes.values() for device in node.devices}
        for uuid in {device.gpu.uuid for device in gone.devices if device.state not in remaining}:
            state = self._gpu_states.pop(uuid)
            if state.drained or state.fault:
                self._unclaimed[uuid] = OutOfService(state.drained, state.fault)

    def _give_queues(self, model: Model) -> None:
        """Give a model its own queues. This waits for its load, so that a thousand models cost a decision as one."""
        moving = sorted((self.waiting.tickets[key] for key in model.keys), key=lambda each: each[0], reverse=True)
        model.has_queues = True
        set_aside = {queue for _, queue in moving if queue in self.waiting.set_aside}
        for ticket, _ in moving:
            self.withdraw(ticket.key)
        for ticket, earlier in reversed(moving):
            queue = self.waiting.add(ticket, earlier.demand)
            queue.possible = earlier.possible
            self._new.add(queue)
            if earlier in set_aside:
                self.waiting.note_possible(queue)

    def _measure_room(self, node: Node) -> None:
        whole = share = room = 0
        for device in node.devices:
            state = device.state
            if unbooked := state.capacity - state.booked:
                whole += not state.booked
                share = max(share, unbooked * WHOLE // state.capacity + 1)
                room = max(room, unbooked)
        if room:
            self._free[node] = max(whole * WHOLE, share), room
        else:
            self._free.pop(node, None)
            self._with_room.pop(node, None)


def _size_held(part: records.Adopted, state: GpuState) -> int:
    size = part.gpu_memory or state.capacity * part.fraction // WHOLE
    return 0 if part.has_ended else min(size, state.capacity - state.booked)
