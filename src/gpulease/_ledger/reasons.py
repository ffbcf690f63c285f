"""Why a task waits, or can never run: the placement rules' own answers, as data and as text."""

from collections.abc import Iterable
from typing import NamedTuple

from gpulease._ledger.placement import Holds, device_mismatches, device_obstacle, node_mismatch, node_obstacle
from gpulease._ledger.records import DemandQueue, Node, WorkerGpu
from gpulease._model.matching import Cause
from gpulease._model.request import WHOLE, Request
from gpulease._model.units import format_size, plural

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
    Cause.EXCLUSIVE: "other tasks run here, and one of the two must run alone",
}


class Obstacle(NamedTuple):
    host: str
    gpu: str  # Empty if it concerns the whole worker
    cause: Cause
    detail: str


class Explanation(NamedTuple):
    request: Request
    possible: bool  # Some present worker can run it, one day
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
    possible = False
    for node, holds in nodes:
        host = node.offer.host
        if never := node_mismatch(queue, node):
            obstacles.append(Obstacle(host, "", never[0], _node_detail(node, *never)))
            continue
        mismatches = device_mismatches(request, node) if request.gpu_count else {}
        suitable = sum(cause is None for cause in mismatches.values())
        if suitable < request.gpu_count:
            obstacles.append(Obstacle(host, "", Cause.TOO_FEW_GPUS, _capacity(node, suitable)))
            causes = mismatches
        else:
            possible = True
            causes = {s: cause or device_obstacle(request, s, node, holds) for s, cause in mismatches.items()}
            if now := node_obstacle(queue, node, holds):
                obstacles.append(Obstacle(host, "", now[0], _node_detail(node, *now)))
        obstacles += (
            Obstacle(host, device.gpu.describe(), cause, _device_detail(device, cause))
            for device, cause in causes.items()
            if cause
        )
    return Explanation(request, possible, tuple(obstacles))


def _explain_group(queue: DemandQueue, nodes: list[tuple[Node, Holds]]) -> Explanation:
    sizes = [Obstacle(node.offer.host, "", Cause.TOO_FEW_GPUS, _capacity(node, len(node.devices))) for node, _ in nodes]
    for name in sorted({name for role, _ in queue.roles for name, _ in role.needs}):
        short = Cause.TOO_LITTLE
        sizes += (Obstacle(node.offer.host, "", short, _node_detail(node, short, name)) for node, _ in nodes)
    if any(role.demand.request.exclusive for role, _ in queue.roles):
        sizes += (Obstacle(node.offer.host, "", Cause.EXCLUSIVE, "can run one exclusive rank") for node, _ in nodes)
    by_role = (obstacle for role, _ in queue.roles for obstacle in explain(role, nodes).obstacles)
    return Explanation(queue.demand.request, queue.possible, (*([] if queue.possible else sizes), *by_role))


def _capacity(node: Node, suitable: int) -> str:
    text = f"has {plural(len(node.devices), 'GPU')}"
    if any(device.gpu.simulated for device in node.devices):
        text += " (simulated)"
    if suitable < len(node.devices):
        text += f", {suitable or 'none'} suitable"
    return f"{text}. {node.offer.note}" if node.offer.note else text


def _node_detail(node: Node, cause: Cause, name: str) -> str:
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
    state, condition = device.state, device.condition
    match cause:
        case Cause.QUARANTINED:
            return f"quarantined: {state.fault}"
        case Cause.STUCK:
            return f"out of service: {condition.stuck}"
        case Cause.OTHER_RUN:
            holder, kept_for, _ = condition.standing
            if kept_for and not condition.other_run:
                return f"kept for another gpulease run ({kept_for.describe()}), whose turn it is"
            return "in use by another gpulease run" + (f" ({holder.describe()})" if holder else "")
        case Cause.OUTSIDE_USE:
            held = f", which hold {format_size(condition.outside_memory)}" if condition.outside_memory else ""
            return f"in use by processes outside this cluster{held} (see the setting gpulease.outside-tolerance)"
        case Cause.LEASED:
            return f"{state.booked / state.capacity:.0%} leased, to {plural(len(state.bookings), 'task')}"
    return _PLAIN[cause]
