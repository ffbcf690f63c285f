"""`connect`: a client for a cluster that `gpulease scheduler` started."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from distributed import Client, rpc

from gpulease._dask.client.cluster_file import ClusterFile
from gpulease._dask.client.files import serve_files
from gpulease._dask.private import handshake
from gpulease._dask.private.client import WatchfulClient
from gpulease._model.errors import ClusterError, GPULeaseWarning
from gpulease._model.messages import Question
from gpulease._model.settings import load_settings


class Greeting(NamedTuple):
    refusals: Sequence[str]  # Of workers, lately
    names: Sequence[str]  # Of its workers
    may_return: bool  # It is one that people start again on the same file.
    id: str


async def ask_once(found: ClusterFile, question: Question, /, **arguments: Any) -> Any:
    """With no client."""
    async with rpc(found.address, connection_args=found.security().get_connection_args("client")) as scheduler:
        return await getattr(scheduler, question.value)(**arguments)


async def shake_hands(found: ClusterFile, role: str) -> Greeting:
    """Raises if we cannot work with the scheduler."""
    answer = await ask_once(found, Question.HANDSHAKE, role=role, identity=handshake.identity())
    if problem := handshake.incompatibility(role, handshake.identity(), answer["identity"]):
        raise ClusterError(problem)
    return Greeting(*(answer[name] for name in Greeting._fields))


def connect(cluster_file: str | os.PathLike[str], **client_options: Any) -> Client:
    """A Dask `Client` for the cluster that wrote this file. Options such as `asynchronous` go to `Client`."""
    found = ClusterFile.read(Path(cluster_file).expanduser())
    if problem := found.problem():
        raise ClusterError(f"Cannot use {cluster_file}: {problem}. Start the scheduler, or get its present file.")

    async def greet() -> None:
        for refusal in (await shake_hands(found, "client")).refusals:
            warnings.warn(refusal, GPULeaseWarning, stacklevel=1)

    timeout = load_settings().contact_timeout
    return WatchfulClient(found.address, timeout, greet, serve_files, security=found.security(), **client_options)
