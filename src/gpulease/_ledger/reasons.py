"""Why a task waits or is refused: the placement rules' own answers, as data and as text."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from gpulease._ledger import placement
from gpulease._ledger.groups import When, plan_group
from gpulease._ledger.placement import NO_HOLDS, Holds, device_obstacle, matching_devices, node_obstacle
from gpulease._ledger.records import DemandQueue, Node, WorkerGpu
from gpulease._ledger.scaling import PlannedWorker
from gpulease._model.gpu import Cause
from gpulease._model.request import WHOLE
from gpulease._model.text import format_size, plural

_MOST_LINES = 12

_PLAIN = {
    Cause.NOT_PINNED: "not the pinned GPU",
    Cause.OTHER_MODEL: "another model",
    Cause.TOO_SMALL: "too small",
    Cause.SIZE_UNKNOWN: "its driver gives no memory size, so ask for whole GPUs or a fraction",
    Cause.MIG_ALONE: "a task can have only one MIG instance",
    Cause.OTHER_VENDOR: "one task's GPUs must be of one vendor",
    Cause.OTHER_HOST: "another host",
    Cause.OTHER_WORKER: "not among the task's workers=",
    Cause.DRAINED: "drained, until `gpulease undrain`",
    Cause.PAUSED: "the worker is paused or closing",
    Cause.ENDING: "its job ends too soon for this task",
    Cause.RESERVED: "reserved for a task that has waited longer",
    Cause.LIMIT: "free, but beyond the limit of its run or queue",
    Cause.EXCLUSIVE: "other tasks run here, and one of the two must run alone",
}


class Obstacle(NamedTuple):
    host: str
    gpu: str  # Empty if it concerns the whole worker
    cause: Cause
    detail: str


class Explanation(NamedTuple):
    obstacles: tuple[Obstacle, ...]

    def describe(self) -> str:
        lines = [
            f"  {', '.join(filter(None, [obstacle.host, obstacle.gpu]))}: {obstacle.detail}"
            for obstacle in dict.fromkeys(self.obstacles)
        ]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
        return "\n".join(lines) or "  no worker has joined"


def explain(queue: DemandQueue, nodes: Iterable[tuple[Node, Holds]]) -> Explanation:
    if queue.roles:
        return _explain_group(queue, list(nodes))
    request = queue.demand.request
    obstacles: list[Obstacle] = []
    for node, holds in nodes:
        host = node.offer.host
        if never := placement.node_mismatch(queue, node):
            obstacles.append(Obstacle(host, "", never[0], _node_detail(node, *never)))
            continue
        mismatches = placement.device_mismatches(request, node) if request.gpu_count else {}
        suitable = sum(cause is None for cause in mismatches.values())
        if suitable < request.gpu_count:
            obstacles.append(Obstacle(host, "", Cause.TOO_FEW_GPUS, _capacity(node, suitable)))
            causes = mismatches
        else:
            causes = {s: cause or device_obstacle(request, s, node, holds) for s, cause in mismatches.items()}
            if now := node_obstacle(queue, node, holds):
                obstacles.append(Obstacle(host, "", now[0], _node_detail(node, *now)))
            free = [device for device, cause in causes.items() if not cause]
            causes |= dict.fromkeys(set(free).difference(placement.within_limit(queue, free, holds)), Cause.LIMIT)
        obstacles += (
            Obstacle(host, device.gpu.describe(), cause, _device_detail(device, cause))
            for device, cause in causes.items()
            if cause
        )
    return Explanation(tuple(obstacles))


def _explain_group(queue: DemandQueue, nodes: list[tuple[Node, Holds]]) -> Explanation:
    sizes = [Obstacle(node.offer.host, "", Cause.TOO_FEW_GPUS, _capacity(node, len(node.devices))) for node, _ in nodes]
    for name in sorted({name for role, _ in queue.roles for name, _ in role.needs}):
        short = Cause.TOO_LITTLE
        sizes += (Obstacle(node.offer.host, "", short, _node_detail(node, short, name)) for node, _ in nodes)
    if any(role.demand.request.exclusive for role, _ in queue.roles):
        sizes += (Obstacle(node.offer.host, "", Cause.EXCLUSIVE, "can run one exclusive rank") for node, _ in nodes)
    by_role = (obstacle for role, _ in queue.roles for obstacle in explain(role, nodes).obstacles)
    return Explanation((*([] if queue.possible else sizes), *by_role))


def _capacity(node: Node, suitable: int) -> str:
    text = f"has {plural(len(node.devices), 'GPU')}"
    if any(device.gpu.simulated for device in node.devices):
        text += " (simulated)"
    if suitable < len(node.devices):
        text += f", {suitable or 'none'} suitable"
    return f"{text}. {node.offer.note}" if node.offer.note else text


def _node_detail(node: Node, cause: Cause, name: str) -> str:
    if cause is Cause.NO_FOLDER:
        return f"does not share the folder {name}. Submit from one that it shares, or use --inputs and --outputs"
    if cause not in (Cause.TOO_LITTLE, Cause.USED_UP):
        return _PLAIN[cause]
    counter = node.counters.get(name)
    total = counter.total if counter else 0
    amount = {
        "cpus": plural(total, "CPU"),
        "memory": f"{format_size(total)} of RAM",
        "slots": f"{plural(total, 'slot')} for tasks without a GPU",
    }.get(name, f"{total / WHOLE:g} of {name}")
    return f"has {amount}" if cause is Cause.TOO_LITTLE else f"too little of its {amount} is free"


def _device_detail(device: WorkerGpu, cause: Cause) -> str:
    state = device.state
    condition = device.condition
    match cause:
        case Cause.QUARANTINED:
            return f"quarantined: {state.fault}"
        case Cause.STUCK:
            return f"out of service: {condition.stuck}"
        case Cause.OTHER_RUN:
            holder, kept_for, *_ = condition.standing
            if kept_for and not condition.other_run:
                return f"kept for another gpulease run ({kept_for.describe()}), whose turn it is"
            return "in use by another gpulease run" + (f" ({holder.describe()})" if holder else "")
        case Cause.OUTSIDE_USE:
            held = f", which hold {format_size(condition.outside_memory)}" if condition.outside_memory else ""
            return f"in use by processes outside this cluster{held} (see the setting gpulease.outside-tolerance)"
        case Cause.LEASED:
            return f"{state.booked / state.capacity:.0%} leased, to {plural(len(state.bookings), 'task')}"
    return _PLAIN[cause]


def refusal(
    queue: DemandQueue, nodes: Collection[Node], planned: PlannedWorker | None, *, workers_may_join: bool
) -> str | None:
    """Return why the queue's tasks are refused, if they are, and set `queue.possible`."""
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
        return refusal_message(queue, nodes, planned.describe())
    return None if queue.possible or workers_may_join or not nodes else refusal_message(queue, nodes)


def refusal_message(queue: DemandQueue, nodes: Collection[Node], capacity: str = "") -> str:
    capacity = capacity or explain(queue, ((node, NO_HOLDS) for node in nodes)).describe()
    return f"The task asks for {queue.demand.describe()}, which this cluster can never give:\n{capacity}"


def waits_only_its_turn(queue: DemandQueue, nodes: Collection[Node]) -> bool:
    """Return whether the queue's tasks would start if enough of our own ended."""
    if queue.roles:
        return bool(plan_group(queue, nodes, When.ONCE_OURS_END))
    return any(placement.reserve(queue, node, NO_HOLDS, in_turn=False) for node in nodes)


def pins_index(queue: DemandQueue) -> bool:
    request = queue.demand.request
    return not request.host and any(isinstance(name, int) for name in request.pin)


def gpus_wanted(queue: DemandQueue, node: Node, nodes: Collection[Node]) -> tuple[tuple[str, ...], int]:
    """Return the UUIDs of this worker's GPUs that the queue's tasks could get in turn, and how many each needs."""
    if queue.roles:
        places = plan_group(queue, [node], When.IN_TURN) or plan_group(queue, nodes, When.IN_TURN) or []
        needs = len({device for place in places if place.node is node for device in place.devices})
    elif matching_devices(queue, node) is None or node_obstacle(queue, node, NO_HOLDS):
        return (), 0
    else:
        needs = queue.demand.request.gpu_count
    usable = {
        device.gpu.uuid: None
        for role, _ in queue.roles or [(queue, 1)]
        for device in matching_devices(role, node) or ()
        if placement.is_obtainable(role.demand.request, device)
    }
    return tuple(usable), needs
