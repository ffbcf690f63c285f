"""The scheduler's side of having several hosts: who may join, who is still there, and carrying files between them."""

import asyncio
import logging
import pickle
import uuid
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpulease._dask.private import handshake
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._host.files.server import file_server
from gpulease._host.files.shipment import FileAnswer
from gpulease._model.messages import Ping, Pong, Question
from gpulease._model.text import format_duration

logger = logging.getLogger("gpulease")

_MARGIN = 2  # Seconds
_MOST_CUT_OFF = 10_000
_GONE = (
    "The process that submitted the command does not serve its files. It must stay connected, through "
    "gpulease.connect(), gpulease.attach() or its own cluster."
)
_Answer = asyncio.Future[bytes]


@dataclass
class _Contact:
    """A worker's latest ping. Its own timeout counts, because the settings of two machines may differ."""

    name: str
    ping: Ping
    silence: float = 0  # Seconds

    @property
    def is_overdue(self) -> bool:
        return self.silence > self.ping.interval + _MARGIN

    @property
    def time_left(self) -> float:
        """The seconds until the worker, if it hears nothing, has begun to stop its tasks, or their keepers have."""
        return self.ping.timeout + 1.5 * self.ping.interval + _MARGIN - self.silence


class Membership:
    def __init__(self, dask: DaskScheduler, *, may_return: bool) -> None:
        self._dask = dask
        self._about = {"may_return": may_return, "id": uuid.uuid4().hex}
        self._contacts: dict[str, _Contact] = {}  # By worker
        self._removals: set[asyncio.Future[None]] = set()
        self._cut_off: deque[str] = deque(maxlen=_MOST_CUT_OFF)
        self.refusals: deque[str] = deque(maxlen=5)
        self.withdrawn: dict[str, str] = {}  # Why, by name, for the workers that a cluster is waiting for
        dask.answer({Question.HANDSHAKE: self._handshake, Question.WITHDRAW: self._withdraw})
        dask.answer({Question.WAS_CUT_OFF: self._is_cut_off})
        dask.hide_warnings_of_loss(self._is_cut_off)

    def admits(self, identity: Mapping[str, str]) -> bool:
        if problem := handshake.incompatibility("worker", identity, handshake.identity()):
            self.refuse(problem)
        return not problem

    def refuse(self, message: str) -> None:
        if message not in self.refusals:
            self.refusals.append(message)
        self.announce(message)

    def announce(self, message: str) -> None:
        """Tell the scheduler's log, and every client."""
        logger.info("%s", message)
        for client in self._dask.clients():
            self._dask.warn(client, message)

    def tick(self, seconds: float) -> None:
        """Drop the silent workers. Silence is counted in ticks, so that a stall of our own is not held against them."""
        for worker, contact in list(self._contacts.items()):
            contact.silence += seconds
            if contact.time_left < 0:
                self.lose(worker)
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
        return {"identity": handshake.identity(), "refusals": list(self.refusals), "names": names, **self._about}

    def answer_ping(self, worker: str, ping: Ping) -> None:
        name = self._dask.worker_names().get(worker)
        self._contacts[worker] = _Contact(name if isinstance(name, str) else worker, ping)
        self._dask.send(worker, Pong())

    def lose(self, worker: str) -> float:
        """Forget a worker, and return for how many seconds it may yet run its tasks before it begins to stop them.

        One that has pinged until now has hung up. A silent one may not know that it is lost: TCP and Dask have
        timeouts of their own, which can end its connection sooner here than there.
        """
        contact = self._contacts.pop(worker, None)
        if not (contact and contact.is_overdue):
            return 0
        self._cut_off.append(worker)
        left = max(contact.time_left, 0)
        when = f" in {format_duration(left)}, when it has stopped them" if left else ""
        self.announce(f"The worker {contact.name} has been cut off. Its tasks will run elsewhere{when}.")
        return left

    def _is_cut_off(self, worker: str) -> bool:
        return worker in self._cut_off or (worker in self._contacts and self._contacts[worker].is_overdue)


@dataclass
class _Server:
    id: str
    waiting: deque[tuple[bytes, _Answer]] = field(default_factory=deque)  # The first may be under way.
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    """Carries a worker's requests for files to the client that submitted the command.

    A client takes no connections, so it asks the scheduler for requests, one after the other.
    """

    def __init__(self, dask: DaskScheduler) -> None:
        self._servers: dict[str, _Server] = {}  # By client
        dask.answer({Question.OFFER_FILES: self._offer, Question.SERVE_FILES: self._next_request})
        dask.answer({Question.FILES: self._forward})

    def remove_client(self, client: str) -> None:
        if server := self._servers.pop(client, None):
            while server.waiting:
                _settle(server.waiting.pop()[1], pickle.dumps(FileAnswer(_GONE)))
            server.news.set()

    async def _forward(self, server_id: str, request: bytes) -> bytes:
        if server_id == file_server.id:
            return await file_server.answer(request)
        server = next((server for server in self._servers.values() if server.id == server_id), None)
        if server is None:
            return pickle.dumps(FileAnswer(_GONE))
        answer: _Answer = asyncio.get_running_loop().create_future()
        server.waiting.append((request, answer))
        server.news.set()
        return await answer

    def _offer(self, client: str, server_id: str) -> bool:
        is_new = client not in self._servers and server_id != file_server.id
        if is_new:
            self._servers[client] = _Server(server_id)
        return is_new

    async def _next_request(self, client: str, answer: bytes | None) -> bytes:
        server = self._servers.get(client)
        if server and answer:
            _settle(server.waiting.popleft()[1], answer)
        while server and client in self._servers and not server.waiting:
            server.news.clear()
            await server.news.wait()
        return server.waiting[0][0] if server and server.waiting else b""


def _settle(future: _Answer, answer: bytes) -> None:
    if not future.done():
        future.set_result(answer)
