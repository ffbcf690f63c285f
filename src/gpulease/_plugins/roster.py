"""The scheduler's side of who may join, and of who is still there."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Mapping

from distributed import Scheduler

from gpulease._core.errors import GPULeaseWarning
from gpulease._core.settings import Settings
from gpulease._plugins import handshake, internals, messages

logger = logging.getLogger("gpulease")

_MARGIN = 2  # Seconds


class Roster:
    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler = scheduler
        # By then a worker that hears nothing from us has begun to stop its tasks, or their keepers have.
        self._patience = settings.contact_timeout * (1 + 1 / messages.PINGS_PER_TIMEOUT) + _MARGIN
        self._silence: dict[str, float] = {}  # Seconds, by worker
        self._removals: set[asyncio.Future[None]] = set()
        self.refusals: deque[str] = deque(maxlen=5)
        scheduler.handlers |= {"gpulease_handshake": self._handshake, "gpulease_withdraw": self.refuse}
        scheduler.stream_handlers[messages.PING] = self._ping

    def admits(self, identity: Mapping[str, str]) -> bool:
        if problem := handshake.incompatibility("worker", identity, handshake.identity()):
            self.refuse(problem)
        return not problem

    def refuse(self, message: str) -> None:
        if message not in self.refusals:
            self.refusals.append(message)
        self.announce(message)

    def announce(self, message: str) -> None:
        """To the scheduler's log, and to every client."""
        logger.info("%s", message)
        for client in list(self._scheduler.client_comms):
            internals.warn_client(self._scheduler, client, message, GPULeaseWarning)

    def tick(self, seconds: float) -> None:
        """Silence is counted in ticks, so that a stall of our own is not held against the workers."""
        for worker in list(self._silence):
            self._silence[worker] += seconds
            if worker not in self._scheduler.workers:
                del self._silence[worker]
            elif self._silence[worker] > self._patience:
                del self._silence[worker]
                self.announce(f"The worker {worker} has been cut off. Its tasks will run elsewhere.")
                removal = asyncio.ensure_future(internals.drop_worker(self._scheduler, worker))
                self._removals.add(removal)
                removal.add_done_callback(self._removals.discard)

    def _handshake(self, role: str, identity: Mapping[str, str]) -> dict[str, object]:
        if role == "worker":
            self.admits(identity)
        names = [str(ws.name) for ws in self._scheduler.workers.values()]
        return {"identity": handshake.identity(), "refusals": list(self.refusals), "names": names}

    def _ping(self, worker: str) -> None:
        self._silence[worker] = 0
        internals.send_to_worker(self._scheduler, worker, {"op": messages.PONG})
