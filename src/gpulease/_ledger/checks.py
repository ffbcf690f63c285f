"""What must hold of the ledger after every event."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from gpulease._ledger.records import Booking, GpuState, Node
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
    assert waiting.heads == sorted((each.tickets[0], each) for each in queues if each.tickets), "the order is wrong"
    assert len(waiting.tickets) == sum(len(each.tickets) for each in queues), "a waiting task is in no queue"
