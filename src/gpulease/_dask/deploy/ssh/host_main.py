"""What ssh starts on a host. It serves until its input ends or its worker loses the scheduler, and then clears up."""

import asyncio
import json
import os
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from dataclasses import replace
from typing import Any

import dask.config
from distributed.comm import get_address_host_port, unparse_host_port

from gpulease._dask.client.connect import ClusterFile
from gpulease._dask.deploy.ssh.connection import MARK, why_unreachable
from gpulease._dask.deploy.worker import LOOPBACK, WorkerProcess, WorkerRecipe
from gpulease._dask.private import handshake
from gpulease._host.child.submitter import added_to_this_host
from gpulease._host.devices.discovery import discover
from gpulease._host.signals import until_interrupted
from gpulease._host.temporary import OwnFolder
from gpulease._model.errors import GPULeaseError
from gpulease._model.settings import load_settings

_SET_UP_PATIENCE = 60  # Seconds between two questions, until there is a worker to notice a cut link
_CONNECT_TIMEOUT = 3
_LONGEST_LINE = 1 << 24


def main() -> None:
    os.environ.pop("SSH_CLIENT", None)  # With it, a job's bash may read ~/.bashrc over the submitter's variables.
    asyncio.run(until_interrupted(_serve()))


async def _serve() -> None:
    async def read() -> None:
        reader = asyncio.StreamReader(_LONGEST_LINE)
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
        with suppress(OSError):
            while line := await reader.readline():
                questions.put_nowait(line)

    async def answer() -> None:
        with suppress(OSError):  # A timeout too
            while True:
                async with asyncio.timeout(None if host.worker.done() else _SET_UP_PATIENCE):
                    line = await questions.get()
                question, arguments = json.loads(line)
                try:
                    reply = "", await getattr(host, question)(**arguments)
                except (GPULeaseError, OSError) as error:
                    reply = str(error), None
                os.write(1, f"{MARK}{json.dumps(reply)}\n".encode())

    async def until_worker_has_ended() -> None:
        await (await host.worker).until_exited()

    questions: asyncio.Queue[bytes] = asyncio.Queue()
    async with Host() as host:
        ends = [asyncio.create_task(each()) for each in (read, answer, until_worker_has_ended)]
        try:
            await next(asyncio.as_completed(ends))
        finally:
            for each in ends:
                each.cancel()
            await asyncio.wait(ends)


class Host(AsyncExitStack):
    """The answers to the other side's questions."""

    def __init__(self) -> None:
        super().__init__()
        self.worker: asyncio.Future[WorkerProcess] = asyncio.get_running_loop().create_future()

    async def identity(self) -> dict[str, str]:
        return handshake.identity()

    async def sees(self, path: str) -> bool:
        return await asyncio.to_thread(os.path.exists, path)

    async def reaches(self, address: str) -> str:
        return await why_unreachable(address)

    async def find_way(self, cluster: Mapping[str, str], host_name: str) -> tuple[str, int]:
        """Return the address at which the scheduler answers, or "" and a free port for a tunnel."""
        found = ClusterFile(**cluster)
        host, port = get_address_host_port(found.address)
        caller = os.environ.get("SSH_CONNECTION", "").split()[:1]
        for each in [host] if host_name == "" else dict.fromkeys([*caller, host_name]):
            address = f"tls://{unparse_host_port(each, port)}"
            if not await asyncio.to_thread(replace(found, address=address).problem, _CONNECT_TIMEOUT):
                return address, 0
        with socket.create_server((LOOPBACK, 0)) as trial:
            return "", trial.getsockname()[1]

    async def start(
        self,
        name: str,
        cluster: Mapping[str, str],
        config: dict[str, Any],
        pool: Mapping[str, Any],
        options: dict[str, Any],
        caller: Mapping[str, Any],
    ) -> None:
        """Start the worker. `caller` has the `environ`, `folder` and `path` for Python tasks."""
        dask.config.update(dask.config.config, config)
        with suppress(OSError):
            os.chdir(caller.get("folder", "."))
        sys.path += _own_folders(caller.get("path", ()))
        settings = load_settings()
        found = ClusterFile(**cluster)
        inventory = discover(settings, **pool)
        environ = added_to_this_host(caller.get("environ", {}))
        os.environ["TMPDIR"] = tempfile.tempdir = self.enter_context(OwnFolder(tempfile.gettempdir()))
        if get_address_host_port(found.address)[0] == LOOPBACK and not options["interface"]:
            options["host"] = _own_address()  # Dask would listen on loopback too, where no other host finds it.
        recipe = WorkerRecipe(inventory, settings, remote=True, environ=environ, **options)
        self.enter_context(closing(recipe))
        worker = await self.enter_async_context(WorkerProcess(found.address, name, recipe, found.security()))
        self.worker.set_result(worker)


def _own_address() -> str:
    return next(iter(os.environ.get("SSH_CONNECTION", "").split()[2:3]), LOOPBACK)


def _own_folders(path: Sequence[str]) -> list[str]:
    return [each for each in path if each not in sys.path and os.path.isdir(each)]
