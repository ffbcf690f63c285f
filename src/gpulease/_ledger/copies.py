"""The processes that stay between calls: which a booking gets, and which must leave for it."""

from gpulease._ledger.decisions import Eviction
from gpulease._ledger.models import Model, Ran
from gpulease._ledger.records import Booking, Copy, Node, Ticket, WorkerGpu
from gpulease._model.lease import Kept


def in_the_way(device: WorkerGpu, node: Node, size: int) -> list[Copy]:
    """The idle copies that must leave if `size` more is booked here. No two workers have one GPU at once."""
    state = device.state
    leaving = [copy for copy in state.idle if copy.node is not node]
    staying = {copy: held for copy, held in state.idle.items() if copy.node is node}
    excess = state.booked + size + sum(staying.values()) + device.outside - state.capacity
    for copy, held in staying.items():
        if excess > 0:
            leaving.append(copy)
            excess -= held
    return leaving


class Copies:
    def __init__(self) -> None:
        self.by_id: dict[int, Copy] = {}

    def assign(self, booking: Booking, model: Model | None, now: int) -> list[Eviction]:
        """Give a process to a booking that has just been booked."""
        node = booking.node
        warm = (copy for copy in reversed(node.idle) if copy.model is model and copy.devices == booking.devices)
        copy = next(warm, None) or Copy(booking.id, node, booking.devices, since=now)
        self._wake(copy)
        self._set_model(copy, model)
        self.by_id[copy.id] = booking.copy = copy
        copy.booking, copy.ram = booking, booking.queue.demand.request.memory
        evictions: list[Eviction] = []
        for device in booking.devices:
            if device.state.idle:
                evictions += map(self._evict, in_the_way(device, node, 0))
        if copy.ram:
            evictions += map(self._evict, _beyond_ram(node))
        if model and 0 < model.spec.replicas < len(model.copies):  # Then one is idle where it cannot be used.
            evictions.append(self._evict(next(each for each in model.copies if not each.booking)))
        return evictions

    def note_call(self, copy: Copy, ticket: Ticket, ran: Ran, *, goes_on: bool) -> None:
        """`goes_on`: its process has begun the next call, so its agent has not said what it holds."""
        copy.priority, copy.has_run = ticket.order[0], True
        if goes_on and not copy.is_loaded:
            copy.kept = Kept.PROCESS
        self._set_model(copy, ticket.model)
        if ticket.model:
            ticket.model.holds_memory |= copy.kept is Kept.MEMORY
            ticket.model.note_call(ran)

    def note_loaded(self, number: int, now: int, ms: int) -> None:
        """A resident's constructor has returned in this copy. Its keeper says so, which calls may overtake."""
        copy = self.by_id.get(number)
        if copy and copy.model and copy.model.is_resident:
            copy.model.note_load(ms)
            if copy.booking:
                copy.kept, copy.since, copy.booking.since = Kept.MEMORY, now - ms, now

    def note_unloaded(self, number: int) -> None:
        if copy := self.by_id.get(number):
            self.forget(copy)

    def _set_model(self, copy: Copy, model: Model | None) -> None:
        if copy.model is not model:
            if copy.model:
                del copy.model.copies[copy]
            if model:
                model.copies[copy] = None
            copy.model = model

    def rest(self, booking: Booking, now: int) -> None:
        """The booking has ended."""
        copy = booking.copy
        copy.booking, copy.last_used = None, now
        if not copy.is_loaded:
            self.forget(copy)
            return
        copy.node.idle[copy] = None
        if copy.kept is Kept.MEMORY:
            for device, size in zip(booking.devices, booking.sizes, strict=True):
                device.state.idle[copy] = size

    def forget(self, copy: Copy) -> None:
        """Its process has gone. If it has a booking, that starts another."""
        copy.kept = Kept.NOTHING
        if not copy.booking:
            self._wake(copy)
            if copy.model and copy.has_run:
                copy.model.lost += 1
            self._set_model(copy, None)
            del self.by_id[copy.id]

    def _evict(self, copy: Copy) -> Eviction:
        self.forget(copy)
        return Eviction(copy.id, copy.node.offer.worker)

    def _wake(self, copy: Copy) -> None:
        copy.node.idle.pop(copy, None)
        for device in copy.devices:
            device.state.idle.pop(copy, None)


def _beyond_ram(node: Node) -> list[Copy]:
    counter = node.counters["memory"]
    sharing = (other for other in node.neighbours if other.counters["memory"] is counter)
    idle = sorted((copy for other in sharing for copy in other.idle if copy.ram), key=lambda copy: copy.last_used)
    excess, leaving = counter.used + sum(copy.ram for copy in idle) - counter.total, []
    for copy in idle:
        if excess > 0:
            leaving.append(copy)
            excess -= copy.ram
    return leaving
