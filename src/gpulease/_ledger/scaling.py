"""Workers that do not exist yet: what one could run, and how many are needed."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from gpulease._ledger.placement import matching_devices
from gpulease._ledger.records import Demand, DemandQueue, Node
from gpulease._model.request import WHOLE, Request
from gpulease._model.text import format_duration, format_size, plural


class PlannedWorker(NamedTuple):
    """What each new worker will have. Its GPUs' models and sizes are not known in advance."""

    gpus: int
    cpus: int
    memory: int
    lifetime_ms: int = 0
    grace_ms: int = 0  # What tasks have after that
    most: float = math.inf  # How many there may be at once

    def could_run(self, demand: Demand) -> bool:
        longest = self.lifetime_ms + self.grace_ms
        return self._least_needed(demand) <= self.most and all(
            request.gpu_count <= self.gpus
            and request.cpus <= self.cpus
            and request.memory <= self.memory
            and (not self.lifetime_ms or request.timeout_ms + max(request.grace_ms or 0, self.grace_ms) <= longest)
            for request, _ in demand.requests()
        )

    def _least_needed(self, demand: Demand) -> float:
        """Return the fewest workers that run all ranks of a group at once, however large the GPUs turn out to be."""
        if not demand.roles:
            return 0
        requests = [each for each in demand.requests() if each[0].gpu_count or each[0].cpus]
        by_role = (count / self.at_once(request, request.gpu_memory * WHOLE) for request, count in requests)
        return max([*by_role, sum(request.gpus * count for request, count in requests) / max(self.gpus, 1)])

    def at_once(self, request: Request, gpu_memory: int) -> int:
        """Return how many such tasks one worker runs side by side, if its GPUs have this size."""
        share = max(request.fraction, request.gpu_memory * WHOLE // gpu_memory if gpu_memory else 0) or WHOLE
        by_gpus = self.gpus // request.gpus if request.gpus else self.gpus * (WHOLE // share)
        limits = [by_gpus if request.gpu_count else self.cpus, *([1] if request.exclusive else [])]
        limits += (has // asked for has, asked in ((self.cpus, request.cpus), (self.memory, request.memory)) if asked)
        return max(1, min(limits))

    def describe(self) -> str:
        seconds = (self.lifetime_ms + self.grace_ms) / 1000
        time = f", and {format_duration(seconds)} for a task's timeout and grace" if self.lifetime_ms else ""
        parts = plural(self.gpus, "GPU"), plural(self.cpus, "CPU"), f"{format_size(self.memory)} of RAM"
        most = "" if self.most == math.inf else f"\n  at most {plural(int(self.most), 'job')} at once"
        return f"  each job: has {', '.join(parts)}{time}{most}"


def workers_needed(
    planned: PlannedWorker,
    queues: Iterable[DemandQueue],
    nodes: Iterable[Node],
    exempt: Sequence[Node],
    unfed: Callable[[Hashable], int] = lambda _: 0,
) -> float:
    """Return how many workers would run all that runs or waits at once. `exempt` are not of the planned kind.

    `unfed` says how many more like a task there would be, if their inputs were not held back.
    """
    others = [node for node in nodes if node not in exempt]
    size = max((device.gpu.memory or 0 for node in others for device in node.devices), default=0)
    needed = 0.0
    for queue in queues:
        request = queue.demand.request
        if planned.could_run(queue.demand):
            # A group's ranks without GPUs fit in beside the others.
            requests = [each for each in queue.demand.requests() if each[0].gpu_count or each[0].cpus]
            requests = requests or queue.demand.requests()[:1]
            per_task = sum(count / planned.at_once(asked, size) for asked, count in requests)
            elsewhere = (booking.group or booking.queue for node in exempt for booking in node.bookings)
            bookings = queue.booking_count - sum(each is queue for each in elsewhere)
            tasks = len(queue.tickets) + bookings / sum(count for _, count in queue.demand.requests())
            if queue.tickets:
                tasks += unfed(queue.tickets[0].key)
            if model := queue.model or (queue.tickets[0].model if queue.tickets else None):
                tasks = min(tasks, model.spec.replicas or tasks)
            needed += per_task * tasks
            # Workers that are too near their end for these tasks are no help to them.
            if queue.tickets:
                needed += sum(node.ends_before(request) for node in others if matching_devices(queue, node) is not None)
    return round(needed, 6)
