"""The scheduler's side of who may join, and of who is still there."""

import asyncio
import logging
import uuid
from collections import deque
from collections.abc import Mapping

from gpulease._dask.private import handshake
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._model.messages import PINGS_PER_TIMEOUT, Pong, Question
from gpulease._model.settings import Settings

logger = logging.getLogger("gpulease")

_MARGIN = 2  # Seconds
_MOST_CUT_OFF = 10_000


class Membership:
    def __init__(self, dask: DaskScheduler, settings: Settings, *, may_return: bool) -> None:
        self._dask, self._about = dask, {"may_return": may_return, "id": uuid.uuid4().hex}
        # By then a worker that hears nothing from us has begun to stop its tasks, or their keepers have.
        self._patience = settings.contact_timeout * (1 + 1 / PINGS_PER_TIMEOUT) + _MARGIN
        self._silence: dict[str, float] = {}  # Seconds, by worker
        self._removals: set[asyncio.Future[None]] = set()
        self._cut_off: deque[str] = deque(maxlen=_MOST_CUT_OFF)
        self.refusals: deque[str] = deque(maxlen=5)
        self.withdrawn: dict[str, str] = {}  # Why, by name, for the workers that a cluster is waiting for
        dask.answer({Question.HANDSHAKE: self._handshake, Question.WITHDRAW: self._withdraw})
        dask.answer({Question.WAS_CUT_OFF: lambda worker: worker in self._cut_off})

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
        for client in self._dask.clients():
            self._dask.warn(client, message)

    def tick(self, seconds: float) -> None:
        """Silence is counted in ticks, so that a stall of our own is not held against the workers."""
        present = self._dask.worker_names()
        for worker in list(self._silence):
            self._silence[worker] += seconds
            if worker not in present:
                del self._silence[worker]
            elif self._silence[worker] > self._patience:
                del self._silence[worker]
                self._cut_off.append(worker)
                self.announce(f"The worker {worker} has been cut off. Its tasks will run elsewhere.")
                removal = asyncio.ensure_future(self._dask.drop_worker(worker))
                self._removals.add(removal)
                removal.add_done_callback(self._removals.discard)

    def _withdraw(self, message: str, name: str = "") -> None:
        if name:
            self.withdrawn[name] = message
        else:
            self.refuse(message)

    def _handshake(self, role: str, identity: Mapping[str, str]) -> dict[str, object]:
        if role == "worker":
            self.admits(identity)
        names = [str(name) for name in self._dask.worker_names().values()]
        refusals = list(self.refusals)
        return {"identity": handshake.identity(), "refusals": refusals, "names": names, **self._about}

    def answer_ping(self, worker: str) -> None:
        self._silence[worker] = 0
        self._dask.send(worker, Pong())

    def forget(self, worker: str) -> None:
        self._silence.pop(worker, None)
