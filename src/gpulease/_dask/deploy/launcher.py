"""A worker in a process of its own, started and ended by the process that wants it.

Dask's own way, a nanny in the user's process, changes that process's environment and runs its script again.
"""

import asyncio
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

from gpulease._host.child.shell import describe_exit
from gpulease._model.errors import ClusterError
from gpulease._model.lease import LEASE_VARIABLE

CANNOT_START = "The worker could not start: "
_MARGIN = 5  # Seconds
_POLL = 0.02


class Exit(IntEnum):
    """The statuses by which the process says why it has no worker any more."""

    LOST_CONTACT = 3
    CONNECTION_BROKEN = 4
    SCHEDULER_CLOSED = 5
    FORGOTTEN = 6  # It has removed the worker, or its host has rebooted and another answers in its place.
    CANNOT_START = 7  # It has sent the cause.


def closing_timeout(grace: float) -> float:
    """Return how long a worker may take to close. A nanny kills it at 80% of this."""
    return 1.25 * grace + 3


async def until(condition: Callable[[], object], seconds: float = math.inf) -> bool:
    """Return whether the condition is met in time. It polls: clusters also close at exit, when no thread can start."""
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= give_up:
            return False
        await asyncio.sleep(_POLL)
    return True


def python_command(module: str) -> list[str]:
    """Return a command that calls the module's `main`, and imports from where this process does."""
    code = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!r}; from {module} import main; main()"
    return [sys.executable, "-P", "-c", code]  # -P keeps a user's random.py, say, from breaking multiprocessing.


def hang_up_event(stream: Any) -> asyncio.Event:
    """Return an event that is set at the end of the stream from the starting process, or by SIGTERM."""
    loop = asyncio.get_running_loop()
    event = asyncio.Event()

    def hung_up() -> None:
        loop.remove_reader(stream)
        event.set()

    loop.add_reader(stream, hung_up)
    loop.add_signal_handler(signal.SIGTERM, event.set)
    return event


class Plan(NamedTuple):
    """What the new process needs to know. It holds TLS keys, so it travels on a private socket."""

    scheduler: str
    nanny_options: dict[str, Any]
    config: dict[str, Any]
    timeout: float  # How long the worker may take to close


class Launcher:
    """The process of a worker's nanny. It starts importing at once, to overlap with the scheduler's start."""

    def __init__(self, worker_env: Mapping[str, str], folder: str) -> None:
        """Start the process, which removes `folder` if this one dies."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*python_command("gpulease._dask.deploy.worker_main"), str(theirs.fileno()), str(os.getpid()), folder],
                env={name: value for name, value in os.environ.items() if name != LEASE_VARIABLE} | dict(worker_env),
                stdin=subprocess.DEVNULL,
                pass_fds=(theirs.fileno(),),
                start_new_session=True,  # Ctrl-C is for the user's program to act on.
            )

    def start(self, plan: Plan) -> None:
        """Start the worker, and return when it has joined."""
        with suppress(OSError):  # It has gone, and may have said why.
            self._socket.sendall(pickle.dumps(plan))
        self.raise_problem()

    def raise_problem(self) -> None:
        """Wait for word of a start, and raise `ClusterError` if it has failed."""
        try:
            with self._socket.makefile("rb", buffering=0) as stream:
                problem = pickle.load(stream)
        except (EOFError, OSError):
            problem = f"its process {describe_exit(self.process.wait())}."
        if problem:
            raise ClusterError(f"{CANNOT_START}{problem}")

    async def close(self, timeout: float) -> None:
        """Hang up, at which the worker closes. Kill the process if that takes too long."""
        # Not just close(): a child that the user forked may hold a copy of this socket.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        # Polled, because clusters are also closed at exit, when no thread can be started.
        began = time.monotonic()
        while self.process.poll() is None and time.monotonic() < began + timeout + _MARGIN:
            with suppress(OSError, EOFError):  # It asks for more if a task has a longer grace of its own.
                asked = pickle.loads(self._socket.recv(1 << 16, socket.MSG_DONTWAIT))
                timeout = asked if isinstance(asked, float | int) else timeout
            await asyncio.sleep(0.01)
        self.abandon()

    def abandon(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()
