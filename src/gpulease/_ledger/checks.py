"""What must hold of the ledger after every event."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from gpulease._ledger.records import Booking, Copy, GpuState, Node
from gpulease._ledger.waiting import Waiting


def check_books(
    nodes: Collection[Node], gpus: Iterable[GpuState], by_lease: Mapping[int, Booking], waiting: Waiting
) -> None:
    bookings = {booking for node in nodes for booking in node.bookings}
    assert by_lease == {lease: each for each in bookings for lease in each.leases}, "a lease has lost its booking"
    taken: Counter[object] = Counter()
    for booking in bookings:
        assert booking.leases, f"booking {booking.id} has no lease"
        for device, size in zip(booking.devices, booking.sizes, strict=True):
            assert booking in device.state.bookings and device.state.user is booking.node, "two workers have one GPU"
            taken[device.state] += size
        taken.update({booking.node.counters[name]: amount for name, amount in booking.queue.needs})
        taken[booking.group or booking.queue] += 1
    for gpu in gpus:
        assert gpu.bookings <= bookings and taken[gpu] == gpu.booked <= gpu.capacity, "a GPU is booked wrongly"
    for node in nodes:
        assert all(taken[each] == each.used <= each.total for each in node.counters.values()), "a counter is wrong"
        is_exclusive = any(each.queue.demand.request.exclusive for each in node.bookings)
        assert node.exclusive == is_exclusive and not (is_exclusive and len(node.bookings) > 1), "one is not alone"
    queues = waiting.queues.values()
    assert all(taken[each] == each.booking_count and (each.tickets or taken[each]) for each in queues), "a queue leaks"
    runnable = [head for head in waiting.all_heads() if head[1] not in waiting.set_aside]
    shown = {queue for _, queue in waiting.heads}
    assert waiting.heads == [head for head in runnable if head[1] in shown], "the order is wrong"
    assert waiting.heads[:1] == runnable[:1], "the first task is not seen"
    assert len(waiting.tickets) == sum(len(each.tickets) for each in queues), "a waiting task is in no queue"


def check_copies(nodes: Collection[Node], gpus: Iterable[GpuState], by_id: Mapping[int, Copy]) -> None:
    idle = {copy for node in nodes for copy in node.idle}
    busy = {booking.copy: booking for node in nodes for booking in node.bookings}
    assert set(by_id.values()) == idle | busy.keys(), "a copy is on no worker"
    for copy in by_id.values():
        assert copy.booking is busy.get(copy) and (copy in idle) != (copy in busy), "a copy is both idle and busy"
        if model := copy.model:
            assert copy in model.copies, "a model has lost a copy"
            assert not 0 < model.spec.replicas < len(model.copies), "a model has too many copies"
    for gpu in gpus:
        assert gpu.idle.keys() <= idle and gpu.booked + sum(gpu.idle.values()) <= gpu.capacity, "a GPU is overfull"
