"""Keeping calls with their loaded models: when another copy pays, and when a call may pass older ones.

Loads are avoided, but no task waits for ever: a copy keeps its GPU against tasks of equal priority for one turn, and
never against a higher one. `benchmarks/model_grid.py` shows what a change to these rules does.
"""

import math
from collections.abc import Iterable

from gpulease._ledger.copies import copies_to_evict
from gpulease._ledger.models import Model
from gpulease._ledger.placement import Placement, competes, has_own_copy, matching_devices, outside_obstacle
from gpulease._ledger.records import Booking, Copy, DemandQueue, Head, Node, Ticket
from gpulease._model.request import ModelKind

LOADS_PER_TURN = 10  # Of the longer load of the two, so that at most a tenth of a GPU's time goes to taking turns
_LOADS_PER_MOVE = 3  # The backlog for which a model takes another's needed copy, which must then be loaded again
_LEAST_USE = 0.1  # Of its time, for a copy to count as needed
_BUSY_USE = 0.8  # Of their time, for copies to count as unable to catch up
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
        # The first copy loads alone. Its constructor may fail, or download a file that a second would read half of.
        return model.is_resident and bool(busy)
    busy = [booking for booking in busy if _can_use(booking.copy, queue)]
    return bool(busy) and not (_another_copy_pays(queue, model, busy, now) and _has_a_gpu_without_it(queue, nodes))


def _another_copy_pays(queue: DemandQueue, model: Model, busy: list[Booking], now: int) -> bool:
    """Return whether the work that there is for each copy outlasts a load."""
    load = model.load_ms
    call = model.call_ms or 1  # Until one has ended, only the time that it has taken so far is known.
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
        if has_calls_coming and is_full and _copies_in_use(model, now) > _BUSY_USE * len(busy):
            return True
    left = (sum(max(0, call - spent) for spent in working) + call * len(loading)) // len(busy)
    return left + math.ceil(calls / len(busy)) * longest > load


def _copies_in_use(model: Model, now: int) -> float:
    """Return how many copies the calls that are coming would keep busy."""
    return model.calls_per_ms(now) * _call_ms(model)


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
    """Return whether a call may use this copy before an older task: during its turn, and until that has waited one."""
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
    if not queue.model:
        return now - older.since < turn
    if any(each.booking and _can_use(each, queue) for each in queue.model.copies):
        return ticket.since - older.since < turn  # It is moving, so it is only kept from falling far behind.
    # A model that has just given way waits anew. Else it would throw out the next, and so on round all GPUs.
    return now - max(older.since, queue.served_at) < turn


def evicts_a_needed_copy(queue: DemandQueue, placement: Placement, now: int) -> bool:
    """Return whether this load would evict a copy between calls that keep coming."""
    return any(
        _is_needed(copy, queue, now)
        for device, size in zip(placement.devices, placement.sizes, strict=True)
        for copy in copies_to_evict(device, placement.node, size)
    )


def _is_needed(copy: Copy, queue: DemandQueue, now: int) -> bool:
    """Return whether the idle copy is to stay, rather than make way for the queue's model.

    It stays through a gap of a tenth of its load. If its model has work for it, it also stays until the other's
    backlog would outlast the loads that the move costs. Neither keeps a task waiting for more than a turn.
    """
    ticket = queue.tickets[0]
    wanted = ticket.model_worth_keeping
    kept = copy.model
    if not (wanted and kept and kept.is_load_sure) or kept is wanted or ticket.order[0] < copy.priority:
        return False
    turn = kept.load_ms * LOADS_PER_TURN
    has_calls_coming = kept.upcoming or kept.latest_call_came > copy.since + kept.load_ms
    is_in_gap = now - copy.last_used < kept.load_ms // LOADS_PER_TURN
    if has_calls_coming and is_in_gap and now - max(ticket.since, copy.since) < turn:
        return True
    has_work = _copies_in_use(kept, now) > len(kept.copies) - 1 + _LEAST_USE
    move_ms = _LOADS_PER_MOVE * max(wanted.load_ms, kept.load_ms)
    is_keeping_up = len(queue.tickets) * _call_ms(wanted) < move_ms * len(wanted.copies)
    return has_work and is_keeping_up and now - ticket.since < turn


def waits_for_other_models(ticket: Ticket, behind: Iterable[Head], now: int) -> bool:
    """Return whether a model of unknown cost must wait a moment for other models' calls before it takes more GPUs."""
    model = ticket.model
    if not model or model.calls or model.spec.kind is not ModelKind.MIXED or len(model.copies) != 1:
        return False
    if now - next(iter(model.copies)).since >= _SETTLE_MS:
        return False
    return all(other.model_worth_keeping and other.order[0] == ticket.order[0] for other, _ in behind)


def busier_models(queue: DemandQueue, behind: Iterable[Head], now: int) -> list[Head]:
    """Return the younger tasks whose models have more work for each copy, and so deserve the load. Best first.

    Once the queue's first task has waited a turn, there are none.
    """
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
