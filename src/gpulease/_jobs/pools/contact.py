"""How other commands reach the pool of a run or of the queue, through a file in its folder.

A Dask pool leaves a cluster file there. A local one leaves the name of an abstract socket, which answers only its user.
"""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpulease._host.peers import is_own
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.messages import Question

CLUSTER_FILE = "cluster.json"
_ADDRESS_FILE = "address"  # The socket's name and the page's port. It stays, and says nothing once the pool has gone.
_PATIENCE = 30  # Seconds


def publish(folder: Path, port: int) -> str:
    """Return a new address for the local pool to listen on. Its length is fixed, so it also fits on a full disk."""
    name = f"gpulease-pool-{os.urandom(16).hex()}"
    with suppress(OSError), open(os.open(folder / _ADDRESS_FILE, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(f"{name} {port:5}")
    return f"\0{name}"


def earlier_port(folder: Path) -> int:
    with suppress(OSError, ValueError, IndexError):
        return int((folder / _ADDRESS_FILE).read_text().split()[1])
    return 0


def is_open(folder: Path) -> bool:
    """Return whether the folder has a pool that can be reached."""
    with suppress(OSError), _connect(folder):
        return True
    if not (folder / CLUSTER_FILE).exists():
        return False
    from gpulease._dask.client.connect import ClusterFile

    with suppress(InputError):
        return not ClusterFile.read(folder / CLUSTER_FILE).problem()
    return False


def ask(folder: Path, question: Question, /, **arguments: Any) -> Any:
    """Ask the folder's pool. Raises `ConnectionError` if it has none."""
    try:
        with _connect(folder) as connection, connection.makefile("rb") as answer:
            connection.sendall(json.dumps([question, arguments]).encode() + b"\n")
            return json.loads(answer.read())
    except TimeoutError:
        raise ClusterError(f"The process that runs the jobs of {folder} does not answer. Is it suspended?") from None
    except (OSError, ValueError):
        if not (folder / CLUSTER_FILE).exists():
            raise ConnectionError from None
    return ask_cluster(folder / CLUSTER_FILE, question, **arguments)


def ask_cluster(path: Path, question: Question, /, **arguments: Any) -> Any:
    """Ask the scheduler of a cluster file. Raises `ConnectionError`, with the cause, if it cannot be reached."""
    import asyncio

    from gpulease._dask.client.connect import ClusterFile, ask_once
    from gpulease._dask.client.queries import as_lists

    found = ClusterFile.read(path)
    if problem := found.problem():
        raise ConnectionError(problem)
    try:
        return as_lists(asyncio.run(ask_once(found, question, **arguments)))
    except OSError:
        raise ConnectionError("the scheduler has gone away") from None


def _connect(folder: Path) -> socket.socket:
    name = (folder / _ADDRESS_FILE).read_text().partition(" ")[0]
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_PATIENCE)
    if connection.connect_ex(f"\0{name}") or not is_own(connection):
        connection.close()
        raise ConnectionRefusedError
    return connection
