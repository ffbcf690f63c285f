"""Which requests can never be met."""

from collections.abc import Collection

from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.placement import NO_HOLDS, matching_devices, reserve
from gpulease._ledger.reasons import explain
from gpulease._ledger.records import DemandQueue, Node
from gpulease._ledger.scaling import PlannedWorker


def refusal(
    queue: DemandQueue, nodes: Collection[Node], planned: PlannedWorker | None, *, workers_may_join: bool
) -> str | None:
    """Why its tasks are refused, if they are. This also finds out whether it is `possible`."""
    request = queue.demand.request
    matching = (node for node in nodes if matching_devices(queue, node) is not None)
    if queue.roles:
        queue.possible = queue.possible or bool(plan_group(queue, nodes, When.EVER))
    elif pins_index(queue):
        hosts = sorted({node.offer.host for node in matching})
        queue.possible = bool(hosts)
        if len(hosts) > 1:
            return (
                f"The task asks for {request.describe()}, but {len(hosts)} hosts have that index "
                f"({', '.join(hosts[:8])}). Add host=, or pin by UUID."
            )
    else:
        queue.possible = queue.possible or any(matching)
    if planned and not planned.could_run(queue.demand) and not waits_only_its_turn(queue, nodes):
        return never(queue, nodes, planned.describe())
    return None if queue.possible or workers_may_join or not nodes else never(queue, nodes)


def never(queue: DemandQueue, nodes: Collection[Node], capacity: str = "") -> str:
    capacity = capacity or explain(queue, ((node, NO_HOLDS) for node in nodes)).describe()
    return f"The task asks for {queue.demand.describe()}, which this cluster can never give:\n{capacity}"


def waits_only_its_turn(queue: DemandQueue, nodes: Collection[Node]) -> bool:
    """Whether these tasks would start if enough of our own ended."""
    if queue.roles:
        return bool(plan_group(queue, nodes, When.ONCE_OURS_END))
    return any(reserve(queue, node, NO_HOLDS, in_turn=False) for node in nodes)


def pins_index(queue: DemandQueue) -> bool:
    request = queue.demand.request
    return not request.host and any(isinstance(name, int) for name in request.pin)
