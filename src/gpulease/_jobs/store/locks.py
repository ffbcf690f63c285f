"""The bytes of a folder's lock file."""

import fcntl
import os
import struct
from pathlib import Path

FILE = "lock"
OWNER_BYTE = 0  # Held by the run or queue that has the folder
_FLOCK = struct.Struct("hhqqi4x")


def try_lock(fd: int, byte: int) -> bool:
    """It lasts while any process has this descriptor."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def is_locked(folder: Path, byte: int = OWNER_BYTE) -> bool:
    try:
        with open(folder / FILE, "rb") as file:
            answer = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    except FileNotFoundError:
        return False
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
