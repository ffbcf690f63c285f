"""Serving the files of this process's commands to workers. See `_dask/broker/relay.py`."""

import asyncio
from contextlib import suppress

from distributed import Client

from gpulease._dask.private.client import ask
from gpulease._host.files.server import file_server
from gpulease._model.errors import ClusterError
from gpulease._model.messages import Question

_serving: set[asyncio.Task[None]] = set()


async def serve_files(client: Client) -> None:
    """From now until the client closes."""

    async def answer_requests() -> None:
        answer = None
        with suppress(OSError, RuntimeError, AttributeError, ClusterError):  # The client or the broker has gone.
            while request := await ask(client, Question.SERVE_FILES, client=client.id, answer=answer):
                answer = await file_server.answer(request)

    if await ask(client, Question.OFFER_FILES, client=client.id, server_id=file_server.id):
        _serving.add(task := asyncio.create_task(answer_requests()))
        task.add_done_callback(_serving.discard)
