"""`connect`: a client for a cluster that `gpulease scheduler` started."""

from __future__ import annotations

import asyncio
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Client, rpc

from gpulease._clusters.cluster_file import ClusterFile
from gpulease._core.errors import ClusterError, GPULeaseWarning
from gpulease._core.settings import load_settings
from gpulease._plugins import handshake, messages, relay, streams
from gpulease._plugins.client_side import prepare_client

_PARTING_PATIENCE = 5  # Seconds


async def shake_hands(found: ClusterFile, role: str, name: str | None = None) -> list[str]:
    """Raises if we cannot work with the scheduler. Returns the refusals of workers that it has lately made."""
    async with rpc(found.address, connection_args=found.security().get_connection_args(role)) as scheduler:
        answer = await scheduler.gpulease_handshake(role=role, identity=handshake.identity())
    if problem := handshake.incompatibility(role, handshake.identity(), answer["identity"]):
        raise ClusterError(problem)
    if name in answer["names"]:
        raise ClusterError(f"The cluster already has a worker named {name!r}. Choose another --name.")
    return list(answer["refusals"])


class _ClusterClient(Client):
    """It shakes hands before Dask does anything else, serves its commands' files, and leaves a frozen scheduler."""

    found: ClusterFile
    lost_contact: ClusterError | None = None
    _watching: asyncio.Task[None] | None = None

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        for refusal in await shake_hands(self.found, "client"):
            warnings.warn(refusal, GPULeaseWarning, stacklevel=1)
        started = await super()._start(*args, **kwargs)
        streams.send_promptly(self.scheduler_comm)
        await relay.serve_files(self)
        self._watching = asyncio.create_task(self._stay_in_contact())
        return started

    async def _stay_in_contact(self) -> None:
        """A frozen scheduler's kernel keeps the connection alive, so Dask would wait for ever."""
        step = self._contact_timeout / messages.PINGS_PER_TIMEOUT
        ping, missed = asyncio.create_task(self._ping()), 0
        try:
            while missed < messages.PINGS_PER_TIMEOUT:  # Counted, so that a stall of our own is not held against it
                await asyncio.sleep(step)
                ping, missed = (asyncio.create_task(self._ping()), 0) if ping.done() else (ping, missed + 1)
        finally:
            ping.cancel()
        problem = f"The scheduler at {self.found.address} has not answered for {self._contact_timeout:g} s"
        self.lost_contact = ClusterError(f"{problem} (gpulease.contact-timeout). It is frozen, or cut off.")
        for state in self.futures.values():
            state.cancel(reason="scheduler-connection-lost", msg=str(self.lost_contact))
        self.futures.clear()  # Or closing would cancel them again, with no reason.
        self._watching = None
        self._hang_up()
        await self._close(fast=True)

    async def _ping(self) -> None:
        with suppress(OSError, RuntimeError):  # Dask itself notices a connection that has closed.
            await self.rpc(self.found.address).echo()

    def _hang_up(self) -> None:
        self.status = "closing"  # Or Dask would connect again.
        if self.scheduler_comm:
            self.scheduler_comm.abort()

    async def _close(self, fast: bool = False) -> None:
        if self._watching:
            self._watching.cancel()
        timer = asyncio.get_running_loop().call_later(_PARTING_PATIENCE, self._hang_up)
        try:
            await super()._close(fast)
        finally:
            timer.cancel()

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        try:
            await super()._ensure_connected(timeout)
        except ValueError as error:  # Tornado's, when a closing scheduler hangs up before TLS has begun
            raise ConnectionResetError(str(error)) from None

    def __init__(self, found: ClusterFile, **options: Any) -> None:
        self.found, self._contact_timeout = found, load_settings().contact_timeout
        super().__init__(found.address, security=found.security(), **options)


def connect(cluster_file: str | os.PathLike[str], **client_options: Any) -> Client:
    """A Dask `Client` for the cluster that wrote this file. Options such as `asynchronous` go to `Client`."""
    found = ClusterFile.read(Path(cluster_file).expanduser())
    if problem := found.problem():
        raise ClusterError(f"Cannot use {cluster_file}: {problem}. Start the scheduler, or get its present file.")
    prepare_client()
    return _ClusterClient(found, **client_options)
