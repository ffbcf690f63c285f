"""Workers that do not exist yet: what one could run, and how many are needed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpulease._core.book import Demand, Node
from gpulease._core.placement import matching_seats
from gpulease._core.request import WHOLE, Request
from gpulease._core.units import format_duration, format_size, plural

if TYPE_CHECKING:
    from gpulease._core.ledger import Ledger


class Prospect(NamedTuple):
    """What each new worker will have. Its GPUs' models and sizes are not known in advance."""

    gpus: int
    cpus: int
    memory: int
    lifetime_ms: int = 0

    def could_run(self, demand: Demand) -> bool:
        return all(
            request.gpu_count <= self.gpus
            and request.cpus <= self.cpus
            and request.memory <= self.memory
            and (not self.lifetime_ms or request.timeout_ms <= self.lifetime_ms)
            for request, _ in demand.requests()
        )

    def at_once(self, request: Request, gpu_memory: int) -> int:
        """How many such tasks one worker runs side by side, if its GPUs have this size."""
        share = max(request.fraction, request.gpu_memory * WHOLE // gpu_memory if gpu_memory else 0) or WHOLE
        by_gpus = self.gpus // request.gpus if request.gpus else self.gpus * (WHOLE // share)
        limits = [by_gpus if request.gpu_count else self.cpus, *([1] if request.exclusive else [])]
        limits += (has // asked for has, asked in ((self.cpus, request.cpus), (self.memory, request.memory)) if asked)
        return max(1, min(limits))

    def describe(self) -> str:
        time = f", and {format_duration(self.lifetime_ms / 1000)} for tasks" if self.lifetime_ms else ""
        parts = plural(self.gpus, "GPU"), plural(self.cpus, "CPU"), f"{format_size(self.memory)} of RAM"
        return f"  each job: has {', '.join(parts)}{time}"


def workers_needed(ledger: Ledger, exempt: Sequence[Node]) -> float:
    """To run all that runs or waits at once. `exempt` are workers that are not of the prospect's kind."""
    prospect = ledger.prospect
    assert prospect
    others = [node for node in ledger.nodes.values() if node not in exempt]
    size = max((seat.gpu.memory or 0 for node in others for seat in node.seats), default=0)
    needed = 0.0
    for shape in ledger.queue.shapes.values():
        request = shape.demand.request
        if prospect.could_run(shape.demand):
            # A group's ranks without GPUs fit in beside the others.
            requests = [each for each in shape.demand.requests() if each[0].gpu_count or each[0].cpus]
            requests = requests or shape.demand.requests()[:1]
            per_task = sum(count / prospect.at_once(asked, size) for asked, count in requests)
            lanes = shape.lane_count - sum(
                (lane.group or lane.shape) is shape for node in exempt for lane in node.lanes
            )
            needed += per_task * (len(shape.queue) + lanes / sum(count for _, count in shape.demand.requests()))
            # Workers that are too near their end for these tasks are no help to them.
            if shape.queue and request.timeout_ms:
                needed += sum(
                    node.ends_before(request.timeout_ms) for node in others if matching_seats(shape, node) is not None
                )
    return round(needed, 6)
