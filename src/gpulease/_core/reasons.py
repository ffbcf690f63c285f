"""Why a task waits, or can never run: the placement rules' own answers, as data and as text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from gpulease._core.book import Node, Seat, Shape
from gpulease._core.matching import Cause
from gpulease._core.placement import Holds, node_mismatch, node_obstacle, seat_mismatches, seat_obstacle
from gpulease._core.request import WHOLE, Request
from gpulease._core.units import format_size, plural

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
    Cause.OTHER_RUN: "in use by another gpulease run",
    Cause.PAUSED: "the worker is paused or closing",
    Cause.ENDING: "its job ends before the task's timeout would",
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


def explain(shape: Shape, nodes: Iterable[tuple[Node, Holds]]) -> Explanation:
    if shape.roles:
        return _explain_group(shape, list(nodes))
    request = shape.demand.request
    obstacles: list[Obstacle] = []
    possible = False
    for node, holds in nodes:
        host = node.offer.host
        if never := node_mismatch(shape, node):
            obstacles.append(Obstacle(host, "", never[0], _node_detail(node, *never)))
            continue
        mismatches = seat_mismatches(request, node) if request.gpu_count else {}
        suitable = sum(cause is None for cause in mismatches.values())
        if suitable < request.gpu_count:
            obstacles.append(Obstacle(host, "", Cause.TOO_FEW_GPUS, _capacity(node, suitable)))
            causes = mismatches
        else:
            possible = True
            causes = {s: cause or seat_obstacle(request, s, node, holds) for s, cause in mismatches.items()}
            if now := node_obstacle(shape, node, holds):
                obstacles.append(Obstacle(host, "", now[0], _node_detail(node, *now)))
        obstacles += (
            Obstacle(host, seat.gpu.describe(), cause, _seat_detail(seat, cause))
            for seat, cause in causes.items()
            if cause
        )
    return Explanation(request, possible, tuple(obstacles))


def _explain_group(shape: Shape, nodes: list[tuple[Node, Holds]]) -> Explanation:
    sizes = [Obstacle(node.offer.host, "", Cause.TOO_FEW_GPUS, _capacity(node, len(node.seats))) for node, _ in nodes]
    for name in sorted({name for role, _ in shape.roles for name, _ in role.needs}):
        short = Cause.TOO_LITTLE
        sizes += (Obstacle(node.offer.host, "", short, _node_detail(node, short, name)) for node, _ in nodes)
    if any(role.demand.request.exclusive for role, _ in shape.roles):
        sizes += (Obstacle(node.offer.host, "", Cause.EXCLUSIVE, "can run one exclusive rank") for node, _ in nodes)
    by_role = (obstacle for role, _ in shape.roles for obstacle in explain(role, nodes).obstacles)
    return Explanation(shape.demand.request, shape.possible, (*([] if shape.possible else sizes), *by_role))


def _capacity(node: Node, suitable: int) -> str:
    text = f"has {plural(len(node.seats), 'GPU')}"
    if any(seat.gpu.simulated for seat in node.seats):
        text += " (simulated)"
    if suitable < len(node.seats):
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


def _seat_detail(seat: Seat, cause: Cause) -> str:
    card, condition = seat.card, seat.condition
    match cause:
        case Cause.QUARANTINED:
            return f"quarantined: {card.fault}"
        case Cause.STUCK:
            return f"out of service: {condition.stuck}"
        case Cause.OUTSIDE_USE:
            held = f", which hold {format_size(condition.outside_memory)}" if condition.outside_memory else ""
            return f"in use by processes outside this cluster{held} (see the setting gpulease.outside-tolerance)"
        case Cause.LEASED:
            return f"{card.booked / card.capacity:.0%} leased, to {plural(len(card.lanes), 'task')}"
    return _PLAIN[cause]
