"""Keeping calls with their loaded models: when another copy pays, and when a call may pass older ones."""

import math
from collections.abc import Iterable

from gpulease._ledger.copies import copies_to_evict
from gpulease._ledger.models import Model
from gpulease._ledger.placement import Placement, competes, has_own_copy, matching_devices, outside_obstacle
from gpulease._ledger.records import Booking, Copy, DemandQueue, Head, Node, Ticket
from gpulease._model.request import ModelKind

LOADS_PER_TURN = 10  # So that at most a tenth of a GPU's time goes to taking turns
_LOADS_PER_MOVE = 3  # The backlog for which a model takes another's needed copy, which must then be loaded again
_LEAST_USE = 0.1  # Of its time, for a copy to count as needed
_GUESSED_CALL_MS = 50
_SLACK_MS = 250
_SETTLE_MS = 100


def _can_use(copy: Copy, queue: DemandQueue) -> bool:
    """Return whether the queue's tasks can use this copy of their model, now or once its call has ended."""
    request = queue.demand.request
    devices = matching_devices(queue, copy.node)
    if devices is None or copy.node.paused or copy.node.ends_before(request):
        return False
    return all(device in devices and not outside_obstacle(request, device) for device in copy.devices)


def waits_for_a_copy(queue: DemandQueue, nodes: Iterable[Node], now: int) -> bool:
    """Return whether the queue's calls are to wait for the busy copies of their model, even if a GPU is free."""
    model = queue.model
    if not model or not model.copies:
        return False
    busy = [copy.booking for copy in model.copies if copy.booking]
    if 0 < model.spec.replicas <= len(busy):
        return True
    if any(not copy.booking and _can_use(copy, queue) for copy in model.copies):
        return False
    if not model.is_load_sure:
        return model.is_resident and bool(busy)  # It loads alone at first, so that it fails only once.
    busy = [booking for booking in busy if _can_use(booking.copy, queue)]
    return bool(busy) and not (_another_copy_pays(queue, model, busy, now) and _has_a_gpu_without_it(queue, nodes))


def _another_copy_pays(queue: DemandQueue, model: Model, busy: list[Booking], now: int) -> bool:
    """Return whether the work that there is for each copy outlasts a load."""
    load = model.load_ms
    call = _call_ms(model)
    working = [now - booking.since for booking in busy if booking.copy.is_loaded]
    loading = [now - booking.since for booking in busy if not booking.copy.is_loaded]
    longest = max([call, *working, *(spent - 2 * load for spent in loading)])
    if not model.is_resident and longest > 4 * call + _SLACK_MS:
        return True  # Its calls are not all alike, so its first may have been no load at all.
    calls = len(queue.tickets)
    if calls > len(busy):
        calls += model.upcoming
        # A client that keeps a few calls in flight shows its backlog only by keeping the queue from emptying.
        has_calls_coming = now - model.latest_call_came <= call + _SLACK_MS
        is_full = now - max(queue.filled_at, *(booking.copy.since + load for booking in busy)) > load
        if has_calls_coming and is_full:
            return True
    left = (sum(max(0, call - spent) for spent in working) + call * len(loading)) // len(busy)
    return left + math.ceil(calls / len(busy)) * longest > load


def _has_a_gpu_without_it(queue: DemandQueue, nodes: Iterable[Node]) -> bool:
    request = queue.demand.request
    devices = (device for node in nodes for device in matching_devices(queue, node) or ())
    return not request.is_share or any(
        not (has_own_copy(queue, device) or outside_obstacle(request, device)) for device in devices
    )


def may_pass(ticket: Ticket, booking: Booking, copy: Copy, ahead: Iterable[Head], now: int) -> bool:
    """Return whether a call may have the booking, with this copy in it, before the tasks that are ahead."""
    return all(_lets_pass(*head, ticket, copy, now) or not competes(head[1], booking) for head in ahead)


def _lets_pass(older: Ticket, queue: DemandQueue, ticket: Ticket, copy: Copy, now: int) -> bool:
    model = copy.model
    other = older.model
    if not (model and model.is_worth_keeping) or other is model or older.order[0] < ticket.order[0]:
        return False
    is_untried = other and not (other.is_resident or other.copies or other.calls)
    if is_untried and model.spec.kind is ModelKind.FUNCTION and len(model.copies) > 1:
        return False  # It took its GPUs before its load was known, and the other may need a load too.
    turn = LOADS_PER_TURN * max(model.load_ms, other.load_ms if other and other.is_worth_keeping else 0)
    if now - copy.since < turn:
        return True
    # One whose model is at work elsewhere is moving, so it is only kept from falling far behind.
    is_served = queue.model and any(each.booking and _can_use(each, queue) for each in queue.model.copies)
    return (ticket.since if is_served else now) - older.since < turn


def evicts_a_needed_copy(queue: DemandQueue, placement: Placement, now: int) -> bool:
    """Return whether this load would evict a copy between calls that keep coming."""
    ticket = queue.tickets[0]
    model = ticket.model_worth_keeping
    if not model:
        return False
    is_keeping_up = len(queue.tickets) * _call_ms(model) < _LOADS_PER_MOVE * model.load_ms * len(model.copies)
    for device, size in zip(placement.devices, placement.sizes, strict=True):
        for copy in copies_to_evict(device, placement.node, size):
            other = copy.model
            if other and other is not model and other.is_load_sure and ticket.order[0] >= copy.priority:
                gap = other.load_ms // LOADS_PER_TURN
                turn = other.load_ms * LOADS_PER_TURN
                has_calls_coming = other.upcoming or other.latest_call_came > copy.since + other.load_ms
                is_in_gap = now - copy.last_used < gap and now - max(ticket.since, copy.since) < turn
                is_needed = other.calls_per_ms(now) * _call_ms(other) > len(other.copies) - 1 + _LEAST_USE
                if (has_calls_coming and is_in_gap) or (is_needed and is_keeping_up and now - ticket.since < turn):
                    return True
    return False


def waits_for_other_models(ticket: Ticket, behind: Iterable[Head], now: int) -> bool:
    """Return whether a model of unknown cost must wait a moment for other models' calls before it takes more GPUs."""
    model = ticket.model
    if not model or model.calls or model.spec.kind is not ModelKind.MIXED or len(model.copies) != 1:
        return False
    if now - next(iter(model.copies)).since >= _SETTLE_MS:
        return False
    return all(other.model_worth_keeping and other.order[0] == ticket.order[0] for other, _ in behind)


def busier_models(queue: DemandQueue, behind: Iterable[Head], now: int) -> list[Head]:
    """Return the younger tasks whose models have more work for each copy, and so deserve the load. Best first."""
    ticket = queue.tickets[0]
    model = ticket.model_worth_keeping
    if not (model and (model.copies or model.is_load_sure)):
        return []
    rivals = []
    for other, rival in behind:
        theirs = other.model_worth_keeping
        if theirs and theirs is not model and other.order[0] == ticket.order[0]:
            turn = LOADS_PER_TURN * max(model.load_ms, theirs.load_ms, _SETTLE_MS)
            calls_are_coming = now - max(model.latest_call_came, theirs.latest_call_came) < _SLACK_MS
            need = _need(rival, theirs, calls_are_coming=calls_are_coming)
            waited = (other.since if model.copies else now) - ticket.since
            if need > _need(queue, model, calls_are_coming=calls_are_coming) and waited < turn:
                rivals.append((-need, other, rival))
    return [(other, rival) for _, other, rival in sorted(rivals)]


def _need(queue: DemandQueue, model: Model, *, calls_are_coming: bool) -> float:
    """Return the work for each copy. Once calls stop coming, a model with none is first: it must load anyway."""
    calls = len(queue.tickets) if queue.model else len(model.keys)
    return calls * _call_ms(model) / (len(model.copies) + (0.5 if calls_are_coming else 0.01))


def _call_ms(model: Model) -> int:
    return _GUESSED_CALL_MS if model.call_ms is None else max(model.call_ms, 1)
