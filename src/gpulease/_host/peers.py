"""Who is at the other end of a Unix socket. Any user can connect to an abstract one, but the kernel says who has."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("iII")


def identity(connection: socket.socket) -> tuple[int, int]:
    """Return the user and the pid."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return user, pid


def is_own(connection: socket.socket) -> bool:
    """Return whether the other end belongs to the same user, or one of the two is root."""
    users = {identity(connection)[0], os.geteuid()}
    return len(users) == 1 or 0 in users
