"""Scaling on GPU demand, without cancelling a job that works or losing a result."""

import itertools
import math
from typing import Any

from distributed import Adaptive

from gpulease._dask.private.scheduled import is_leased

LOCAL_WORKER = "local"


class GPUAdaptive(Adaptive):
    cluster: Any

    async def target(self) -> int:
        scheduler = self.cluster.scheduler
        wanted: int = math.ceil(self.cluster.broker.workers_needed(exempt=LOCAL_WORKER))
        running = (ts for ws in scheduler.workers.values() for ts in ws.processing)
        if scheduler.queued or not all(map(is_leased, itertools.chain(running, scheduler.unrunnable))):
            wanted = max(wanted, scheduler.adaptive_target(self.target_duration) - (LOCAL_WORKER in scheduler.aliases))
        return wanted

    async def safe_target(self) -> int:
        target = await super().safe_target()
        return min(target, len(self.plan)) if self.cluster.watch.holds_back() else target

    def _is_idle(self, ws: Any) -> bool:
        return not ws.processing and not self.cluster.broker.is_busy(ws.address)

    async def workers_to_close(self, target: int) -> list[str]:
        workers = [ws for ws in self.cluster.scheduler.workers.values() if ws.name in self.plan]
        idle = sorted(filter(self._is_idle, workers), key=lambda ws: ws.nbytes)
        closing = idle[: max(0, len(workers) - target)]
        if len(closing) == len(self.cluster.scheduler.workers) and closing and closing[-1].has_what:
            closing.pop()  # Its results would have nowhere to go.
        return [ws.name for ws in closing]

    async def scale_down(self, workers: Any) -> None:
        scheduler, names = self.cluster.scheduler, set(workers)
        if idle := [ws.address for ws in scheduler.workers.values() if ws.name in names and self._is_idle(ws)]:
            self.cluster.watch.retiring |= names
            await scheduler.retire_workers(idle, remove=True, close_workers=True)
        # Dask keeps a worker whose results it could not move. Its job must stay too.
        await self.cluster.scale_down(names - {ws.name for ws in scheduler.workers.values()})
        self.cluster.watch.retiring -= names
