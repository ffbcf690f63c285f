"""The next request to try after a task ran out of GPU memory."""

from collections.abc import Iterable

from gpulease._ledger.decisions import Grant
from gpulease._ledger.placement import matching_devices, queue_of
from gpulease._ledger.records import Demand, Node
from gpulease._model.request import WHOLE, Request


def grown(demand: Demand, grant: Grant, nodes: Iterable[Node]) -> Request | None:
    """A request for more than `grant` gave, or None if no worker has more."""
    request = demand.request
    had = grant.gpu_memory or min((gpu.memory or 0 for gpu in grant.gpus), default=0)
    if not had:  # The driver gives no sizes, so only a fraction can grow.
        if not request.fraction:
            return None
        doubled = 2 * request.fraction
        return request._replace(fraction=doubled) if doubled < WHOLE else request._replace(gpus=1, fraction=0)
    queue = queue_of(demand)
    larger: set[int] = set()
    for node in nodes:
        sizes = sorted((device.gpu.memory or 0 for device in matching_devices(queue, node) or ()), reverse=True)
        larger.update(size for size in sizes[request.gpu_count - 1 :] if size > had)
    if not larger:
        return None
    if request.gpus:
        return request._replace(gpu_memory=min(larger))
    # A share of nearly a GPU's size might never fit beside a desktop's; the whole GPU always does.
    if 2 * had < max(larger) * 9 // 10:
        return request._replace(fraction=0, gpu_memory=2 * had)
    return request._replace(gpus=1, fraction=0, gpu_memory=max(larger))
