"""`connect`: a client for a cluster that `gpulease scheduler` started."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

from distributed import Client, rpc

from gpulease._clusters.cluster_file import ClusterFile
from gpulease._core.errors import ClusterError, GPULeaseWarning
from gpulease._plugins import handshake, relay, streams
from gpulease._plugins.annotated import keep_annotations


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
    """It shakes hands before Dask does anything else, and serves its commands' files."""

    found: ClusterFile

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        for refusal in await shake_hands(self.found, "client"):
            warnings.warn(refusal, GPULeaseWarning, stacklevel=1)
        started = await super()._start(*args, **kwargs)
        streams.send_promptly(self.scheduler_comm)
        await relay.serve_files(self)
        return started

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        try:
            await super()._ensure_connected(timeout)
        except ValueError as error:  # Tornado's, when a closing scheduler hangs up before TLS has begun
            raise ConnectionResetError(str(error)) from None

    def __init__(self, found: ClusterFile, **options: Any) -> None:
        self.found = found
        super().__init__(found.address, security=found.security(), **options)


def connect(cluster_file: str | os.PathLike[str], **client_options: Any) -> Client:
    """A Dask `Client` for the cluster that wrote this file. Options such as `asynchronous` go to `Client`."""
    found = ClusterFile.read(Path(cluster_file).expanduser())
    if problem := found.problem():
        raise ClusterError(f"Cannot use {cluster_file}: {problem}. Start the scheduler, or get its present file.")
    keep_annotations()
    return _ClusterClient(found, **client_options)
