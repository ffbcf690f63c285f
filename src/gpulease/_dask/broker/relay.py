"""Carrying a worker's requests for files to the process that submitted the command, through the scheduler.

A client takes no connections, so it asks the scheduler for requests, one after the other.
"""

import asyncio
import pickle
from collections import deque
from dataclasses import dataclass, field

from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._host.files.server import file_server
from gpulease._model.messages import FileAnswer, Question

_GONE = (
    "The process that submitted the command does not serve its files. It must stay connected, through "
    "gpulease.connect(), gpulease.attach() or its own cluster."
)
_Answer = asyncio.Future[bytes]


@dataclass
class _Server:
    id: str
    waiting: deque[tuple[bytes, _Answer]] = field(default_factory=deque)  # The first may be under way.
    news: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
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
