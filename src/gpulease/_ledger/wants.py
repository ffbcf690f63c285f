"""What the waiting tasks want of one worker's GPUs, as the other runs of its host are told."""

from collections.abc import Callable, Collection, Iterator

from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.placement import NO_HOLDS, is_obtainable, matching_devices, node_obstacle
from gpulease._ledger.records import DemandQueue, Node, Ticket
from gpulease._model.turns import Want


def wants_on(ledger: Ledger, node: Node, since: Callable[[Ticket], float]) -> Iterator[Want]:
    """Only of tasks that GPUs alone keep waiting, since a GPU that is kept for any other would idle."""
    for ticket, queue in ledger.waiting.heads:
        gpus, needs = _of_group(queue, node, ledger.nodes.values()) if queue.roles else _of_task(queue, node)
        if 0 < needs <= len(gpus) and queue not in ledger.deferred:
            # Those of a lower priority are not shown until these have started.
            tasks = queue.tickets.bisect_left(Ticket((ticket.order[0], float("inf")), None))
            yield Want(gpus, needs, tasks, since(ticket), -ticket.order[0], queue.demand.request.preemptible)


def _of_task(queue: DemandQueue, node: Node) -> tuple[tuple[str, ...], int]:
    request, devices = queue.demand.request, matching_devices(queue, node)
    if devices is None or node_obstacle(queue, node, NO_HOLDS):
        return (), 0
    return tuple(device.gpu.uuid for device in devices if is_obtainable(request, device)), request.gpu_count


def _of_group(queue: DemandQueue, node: Node, nodes: Collection[Node]) -> tuple[tuple[str, ...], int]:
    places = plan_group(queue, [node], When.IN_TURN) or plan_group(queue, nodes, When.IN_TURN) or []
    needs = len({device for place in places if place.node is node for device in place.devices})
    usable = {
        device: None
        for role, _ in queue.roles
        for device in matching_devices(role, node) or ()
        if is_obtainable(role.demand.request, device)
    }
    return tuple(device.gpu.uuid for device in usable), needs
