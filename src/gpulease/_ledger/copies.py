"""The processes that stay between calls: which a booking gets, and which must leave for it."""

from gpulease._ledger.models import CallTiming, Model
from gpulease._ledger.records import Booking, Copy, Eviction, Node, Ticket, WorkerGpu
from gpulease._model.lease import Kept


def copies_to_evict(device: WorkerGpu, node: Node, size: int) -> list[Copy]:
    """Return the idle copies that must leave if `size` more is booked here, the least recently used first.

    Those of other workers always leave, because no two workers have one GPU at once.
    """
    state = device.state
    foreign = [copy for copy in state.idle if copy.node is not node]
    staying = {copy: held for copy, held in state.idle.items() if copy.node is node}
    excess = state.booked + size + sum(staying.values()) + device.outside - state.capacity
    return foreign + _first_that_free(excess, staying) if excess > 0 else foreign


def _first_that_free(excess: int, sizes: dict[Copy, int]) -> list[Copy]:
    leaving = []
    for copy, size in sizes.items():
        if excess > 0:
            leaving.append(copy)
            excess -= size
    return leaving


class Copies:
    """The copies of all workers. An idle one holds its share until it is evicted, so only the ledger allocates."""

    def __init__(self) -> None:
        self.by_id: dict[int, Copy] = {}

    def assign(self, booking: Booking, model: Model | None, now: int) -> list[Eviction]:
        """Give a process to a booking that has just been booked."""
        node = booking.node
        warm = (copy for copy in reversed(node.idle) if copy.model is model and copy.devices == booking.devices)
        copy = next(warm, None) or Copy(booking.id, node, booking.devices, since=now)
        self._remove_from_idle(copy)
        self._set_model(copy, model)
        self.by_id[copy.id] = booking.copy = copy
        copy.booking = booking
        copy.ram = booking.queue.demand.request.memory
        evictions: list[Eviction] = []
        for device in booking.devices:
            if device.state.idle:
                evictions += map(self._evict, copies_to_evict(device, node, 0))
        if copy.ram:
            evictions += map(self._evict, _beyond_ram(node))
        if model and 0 < model.spec.replicas < len(model.copies):  # Then one is idle where it cannot be used.
            evictions.append(self._evict(next(each for each in model.copies if not each.booking)))
        return evictions

    def note_call(self, copy: Copy, ticket: Ticket, ran: CallTiming, *, runs_next_call: bool) -> None:
        """Record a call. If the process `runs_next_call` already, its agent has not said what it holds."""
        copy.priority = ticket.order[0]
        copy.has_run = True
        if runs_next_call and not copy.is_loaded:
            copy.kept = Kept.PROCESS
        self._set_model(copy, ticket.model)
        if ticket.model:
            ticket.model.holds_memory |= copy.kept is Kept.MEMORY
            ticket.model.note_call(ran)

    def note_loaded(self, number: int, now: int, ms: int) -> None:
        """Note that a resident's constructor has returned in this copy. Calls may overtake this news."""
        copy = self.by_id.get(number)
        if copy and copy.model and copy.model.is_resident:
            copy.model.note_load(ms)
            if copy.booking:
                copy.kept = Kept.MEMORY
                copy.since = now - ms
                copy.booking.since = now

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

    def release(self, booking: Booking, now: int) -> None:
        """Make the copy of a booking that has ended idle, or forget it if it keeps nothing."""
        copy = booking.copy
        copy.booking = None
        copy.last_used = now
        if not copy.is_loaded:
            self.forget(copy)
            return
        copy.node.idle[copy] = None
        if copy.kept is Kept.MEMORY:
            for device, size in zip(booking.devices, booking.sizes, strict=True):
                device.state.idle[copy] = size

    def forget(self, copy: Copy) -> None:
        """Forget a copy whose process has gone. If it has a booking, that starts another."""
        copy.kept = Kept.NOTHING
        if not copy.booking:
            self._remove_from_idle(copy)
            if copy.model and copy.has_run:
                copy.model.lost += 1
            self._set_model(copy, None)
            del self.by_id[copy.id]

    def _evict(self, copy: Copy) -> Eviction:
        self.forget(copy)
        return Eviction(copy.id, copy.node.offer.worker)

    def _remove_from_idle(self, copy: Copy) -> None:
        copy.node.idle.pop(copy, None)
        for device in copy.devices:
            device.state.idle.pop(copy, None)


def _beyond_ram(node: Node) -> list[Copy]:
    """Return the idle copies that must leave for the RAM that is booked on this worker's host."""
    counter = node.counters["memory"]
    sharing = (other for other in node.neighbours if other.counters["memory"] is counter)
    idle = sorted((copy for other in sharing for copy in other.idle if copy.ram), key=lambda copy: copy.last_used)
    sizes = {copy: copy.ram for copy in idle}
    return _first_that_free(counter.used + sum(sizes.values()) - counter.total, sizes)
