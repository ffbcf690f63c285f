"""Which waiting task starts where. Tell its books what happened, then ask it to `decide`.

Between calls of `decide`, no waiting task can start. So a decision looks only at what has changed: the workers that
gained room, the queues whose first task is new, and those of loaded models. Times are milliseconds on any one clock.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import islice

from gpulease._ledger import affinity, reasons
from gpulease._ledger.books import Books
from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.models import Model
from gpulease._ledger.placement import NO_HOLDS, Holds, Placement, matching_devices, place, queue_of
from gpulease._ledger.records import Decision, Demand, DemandQueue, GroupGrant, Head, Node, Refusal, Ticket
from gpulease._ledger.reservations import Passing
from gpulease._ledger.scaling import PlannedWorker
from gpulease._model.turns import Want

_MOST_CANDIDATES = 32  # Workers compared for one task


class Ledger(Books):
    def __init__(
        self, *, most_passes: int = 8, workers_may_join: bool = False, planned: PlannedWorker | None = None
    ) -> None:
        super().__init__()
        self.most_passes = most_passes
        self.workers_may_join = workers_may_join
        self.planned = planned  # What every worker that may join is like, if that is known
        self.deferred: set[DemandQueue] = set()  # They wait for busy copies of their models, and want no other GPU.
        self._delayed: set[DemandQueue] = set()  # They wait a moment before they throw out a model.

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
        self._new |= self._delayed
        self._delayed.clear()
        self.deferred = {queue for queue in self.deferred if queue.tickets}
        for queue in [queue for _, queue in self.waiting.heads if queue.model]:
            if queue.model and queue.model.is_worth_keeping:
                self._start_on_idle_copies(queue, queue.model, now)
            if queue.tickets:
                self._defer_if_it_waits(queue, now)
        self._start_all_that_fit(now)
        self._send_ahead(now)
        self._start_all_that_fit(now)
        decisions = self._decisions
        self._decisions = []
        return decisions

    def depends_on_time(self) -> bool:
        """Return whether a waiting task may come to take a GPU, or to be sent ahead, with no event to say so."""
        may_follow = self._lookahead.ending and self.waiting.tickets
        return bool(self._delayed or (self.deferred and self._with_room) or may_follow)

    def refusal(self, demand: Demand) -> str | None:
        """Return why a task with this demand would be refused, if it would."""
        return self._refusal(queue_of(self.fitted(demand)))

    def fitted(self, demand: Demand) -> Demand:
        """Return the demand with no more GPUs than one worker has, if it takes fewer."""
        if not demand.request.takes_fewer:
            return demand
        of_one = queue_of(demand._replace(request=demand.request._replace(gpus=1)))
        counts = [len(matching_devices(of_one, node) or ()) for node in self.nodes.values()]
        most = max(1, *counts, self.planned.gpus if self.planned else 0)
        if demand.limit:
            most = max(1, min(most, int(demand.limit.most)))
        return demand._replace(request=demand.request._replace(gpus=min(demand.request.gpus, most)))

    def explain(self, key: Hashable, now: int) -> reasons.Explanation:
        ticket, queue = self.waiting.tickets[key]
        ahead = [head for head in self._not_deferred(self.waiting.ahead_of(ticket)) if head[1] is not queue]
        passing = Passing(ahead, ticket, queue.demand.request, self.most_passes, now, limit=queue.demand.limit)
        nodes = self.nodes.values()
        return reasons.explain(queue, ((node, passing.holds_on(node, nodes, may_reserve=False)) for node in nodes))

    def waits_only_its_turn(self, queue: DemandQueue) -> bool:
        if queue.demand.limit and queue.demand.least_gpus > queue.demand.limit.most:
            return False
        return queue in self.deferred or reasons.waits_only_its_turn(queue, self.nodes.values())

    def _start_all_that_fit(self, now: int) -> None:
        while self._changed or self._new or self.waiting.newly_shown:
            self._start_what_fits(now)

    def _refusal(self, queue: DemandQueue) -> str | None:
        return reasons.refusal(queue, self.nodes.values(), self.planned, workers_may_join=self.workers_may_join)

    def _not_deferred(self, heads: list[Head]) -> list[Head]:
        """Leave out the queues that wait for a busy copy, which are in nobody's way."""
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
        """Start calls on the idle copies of their model, before any task that would evict those."""
        for copy in sorted((each for each in model.copies if not each.booking), key=lambda each: -each.last_used):
            if not queue.tickets:
                return
            ticket = queue.tickets[0]
            others = Holds({device.state for device in copy.node.devices if device not in copy.devices})
            if copy.model is model and (at := place(queue, ticket, copy.node, others)):
                ahead = self._not_deferred(self.waiting.ahead_of(ticket))
                if affinity.may_pass(ticket, at.planned_for(queue), copy, ahead, now):
                    self._decisions.append(self._grant(self._open(queue, at, ticket, now), ticket, now))

    def _start_what_fits(self, now: int) -> None:
        new = self._new
        self._new = set()
        changed: dict[Node, None] = {}
        heads = self.waiting.heads
        position = 0
        free = self._free
        free.clear()
        while True:
            changed |= self._changed  # Also within the loop: a reservation that ends frees room for those behind.
            while self._changed:
                self._measure_room(self._changed.popitem()[0])
            while self.waiting.newly_shown:
                queue = self.waiting.newly_shown.pop()
                if queue.tickets:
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
                nodes = self._with_room
            else:
                nodes = [node for node, (parts, room) in free.items() if queue.parts <= parts and queue.room <= room]
            ticket = heads[position][0]
            ahead = self._not_deferred(heads[:position])
            demand = queue.demand
            borrowers_wait = self.waiting.borrowers > 0
            passing = Passing(ahead, ticket, demand.request, self.most_passes, now, borrowers_wait, demand.limit)
            is_deferred = queue.model and self._defer_if_it_waits(queue, now)
            decision = self._start(queue, passing, nodes) if nodes and not is_deferred else None
            if decision:
                self._decisions.append(decision)
                position = self.waiting.position(ticket)
            else:
                position += 1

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
                best = min(batch, key=lambda placement: placement.cost)
                return self._start_at(queue, passing, best, may_yield=may_yield)
        return None

    def _start_at(
        self, queue: DemandQueue, passing: Passing, placement: Placement, *, may_yield: bool
    ) -> Decision | None:
        ticket = passing.ticket
        now = passing.now
        model = ticket.model_worth_keeping
        if model and not placement.is_warm:
            behind = self._not_deferred(self.waiting.heads[self.waiting.position(ticket) + 1 :])
            for other, rival in affinity.busier_models(queue, behind, now) if may_yield else ():
                if self._defer_if_it_waits(rival, now):
                    continue
                in_its_place = replace(passing, ticket=other, request=rival.demand.request)
                if decision := self._start(rival, in_its_place, [placement.node], may_yield=False):
                    return decision
            must_wait = affinity.waits_for_other_models(ticket, behind, now)
            if must_wait or affinity.evicts_a_needed_copy(queue, placement, now):
                self._delayed.add(queue)
                return None
        if model and not model.has_queues:
            self._give_queues(model)
            queue = self.waiting.tickets[ticket.key][1]
        booking = self._open(queue, placement, ticket, now)
        passing.count([booking])
        return self._grant(booking, ticket, now)

    def _around_reservations(self, queue: DemandQueue, passing: Passing, option: Placement) -> Placement | None:
        holds = passing.holds_on(option.node, self.nodes.values())
        if holds.leaves_no_gpu:
            self._free.pop(option.node, None)
            return None
        return place(queue, passing.ticket, option.node, holds) if holds.nodes or holds.of_limit else option

    def _start_group(self, queue: DemandQueue, passing: Passing) -> Decision | None:
        nodes = self.nodes.values()
        ticket = passing.ticket
        now = passing.now
        places = plan_group(queue, nodes, When.NOW)
        if places and passing.ahead:
            places = plan_group(queue, nodes, When.NOW, lambda node: passing.holds_on(node, nodes))
        if not places:
            return None
        bookings = [self._open(role, at, ticket, now, queue) for role, at in zip(queue.ranks(), places, strict=True)]
        passing.count(bookings)
        self._dequeue(queue, ticket, None)
        return GroupGrant(ticket.key, tuple(self._grant(booking, ticket, now) for booking in bookings))

    def _send_ahead(self, now: int) -> None:
        self._lookahead.mark_those_ending(now)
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


def wants_on(ledger: Ledger, node: Node, since: Callable[[Ticket], float]) -> Iterator[Want]:
    """Yield the wants of the tasks that only GPUs keep waiting, since a GPU that is kept for any other would idle."""
    wanted = 0  # Of a quota
    for ticket, queue in ledger.waiting.heads:
        gpus, needs = reasons.gpus_wanted(queue, node, ledger.nodes.values())
        if 0 < needs <= len(gpus) and queue not in ledger.deferred:
            # Those of a lower priority are not shown until these have started.
            tasks = queue.tickets.bisect_left(Ticket((ticket.order[0], float("inf")), None))
            if limit := queue.demand.limit:
                tasks = min(tasks, max(0, int(limit.room) - wanted) // needs)
                wanted += tasks * needs
            if tasks:
                yield Want(gpus, needs, tasks, since(ticket), -ticket.order[0], queue.demand.request.preemptible)
