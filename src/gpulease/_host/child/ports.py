"""Keeping ports apart on a host. Each is held through an abstract socket, which all users see and leaves no file."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

_OURS = range(20000, 29400)  # Below those of the launchers, and those that the kernel hands out
_POLL = 0.1


def reserve_free_port() -> tuple[int, socket.socket] | None:
    """Return a port that is free and that no other job has been given, with the socket that keeps it ours."""
    start = int.from_bytes(os.urandom(2))
    for step in range(len(_OURS)):
        port = _OURS[(start + step) % len(_OURS)]
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            return port, _hold(port)
    return None


def free_ports(count: int) -> list[int]:
    """Return ports that are free. The kernel will not hand them to another program before theirs has started."""
    ports = []
    with ExitStack() as stack:
        for _ in range(count):
            if not (reserved := reserve_free_port()):
                raise OSError(f"No port from {_OURS[0]} to {_OURS[-1]} is free on {os.uname().nodename}.")
            ports.append(reserved[0])
            stack.enter_context(reserved[1])
    return ports


def wait_for_port(port: str, tell: Callable[[str], object], is_stopping: Callable[[], bool]) -> socket.socket | None:
    """Hold a port that the job names, once no other job of this host does."""
    has_told = False
    while not is_stopping():
        with suppress(OSError):
            return _hold(int(port))
        if not has_told:
            has_told = True
            tell(f"gpulease: this job waits for another on {os.uname().nodename} that names port {port}.\n")
        time.sleep(_POLL)
    return None


def _hold(port: int) -> socket.socket:
    holder = socket.socket(socket.AF_UNIX)
    try:
        holder.bind(f"\0gpulease-port-{port}")
    except OSError:
        holder.close()
        raise
    return holder
