"""Carrying a worker's requests for files to the process that submitted the command, through the scheduler.

A client takes no connections, so it asks the scheduler for requests, one after the other.
"""

from __future__ import annotations

import asyncio
import pickle
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Scheduler, Worker

from gpulease._core.errors import TransferError
from gpulease._files.depot import Sealed, depot

_GONE = (
    "The process that submitted the command does not serve its files. It must stay connected, through "
    "gpulease.connect(), gpulease.attach() or its own cluster."
)
_Answer = asyncio.Future[bytes]
_serving: set[asyncio.Task[None]] = set()


@dataclass
class _Server:
    depot: str
    waiting: deque[tuple[bytes, _Answer]] = field(default_factory=deque)  # The first may be under way.
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    def __init__(self, scheduler: Scheduler) -> None:
        self._servers: dict[str, _Server] = {}  # By client
        scheduler.handlers |= {
            "gpulease_files": self._forward,
            "gpulease_offer_files": self._offer,
            "gpulease_serve_files": self._next_request,
        }

    def remove_client(self, client: str) -> None:
        if server := self._servers.pop(client, None):
            while server.waiting:
                _settle(server.waiting.pop()[1], pickle.dumps((_GONE, None)))
            server.news.set()

    async def _forward(self, depot_id: str, request: bytes) -> bytes:
        if depot_id == depot.id:
            return await _serve(request)
        server = next((server for server in self._servers.values() if server.depot == depot_id), None)
        if server is None:
            return pickle.dumps((_GONE, None))
        answer: _Answer = asyncio.get_running_loop().create_future()
        server.waiting.append((request, answer))
        server.news.set()
        return await answer

    def _offer(self, client: str, depot_id: str) -> bool:
        is_new = client not in self._servers and depot_id != depot.id
        if is_new:
            self._servers[client] = _Server(depot_id)
        return is_new

    async def _next_request(self, client: str, answer: bytes | None) -> bytes | None:
        server = self._servers.get(client)
        if server and answer:
            _settle(server.waiting.popleft()[1], answer)
        while server and client in self._servers and not server.waiting:
            server.news.clear()
            await server.news.wait()
        return server.waiting[0][0] if server and server.waiting else None


def _settle(future: _Answer, answer: bytes) -> None:
    if not future.done():
        future.set_result(answer)


async def _serve(request: bytes) -> bytes:
    return pickle.dumps(await asyncio.to_thread(depot.serve, *pickle.loads(request)))


async def serve_files(client: Client) -> None:
    """From now until the client closes."""
    scheduler: Any = client.scheduler

    async def answer_requests() -> None:
        answer = None
        with suppress(OSError, RuntimeError):  # The client has closed.
            while request := await scheduler.gpulease_serve_files(client=client.id, answer=answer):
                answer = await _serve(request)

    if await scheduler.gpulease_offer_files(client=client.id, depot_id=depot.id):
        _serving.add(task := asyncio.create_task(answer_requests()))
        task.add_done_callback(_serving.discard)


async def ask_depot(worker: Worker, sealed: Sealed, action: str, arguments: tuple[Any, ...]) -> Any:
    request = pickle.dumps((tuple(sealed), action, arguments))
    problem, answer = pickle.loads(await worker.scheduler.gpulease_files(depot_id=sealed.depot, request=request))
    if problem:
        raise TransferError(problem)
    return answer
