"""The table that says which watched job last wrote each file, and which first read it.

It may forget, and its locks may fail: it only lets a job ask before a clash, and the logs decide.

This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import errno
import fcntl
import os
import time
import zlib
from _struct import Struct

_SLOTS = 1 << 18
_SLOT = Struct("<III")  # A fingerprint, the latest writer and the first reader
_PATIENCE = 5  # Seconds. A lock's holder may be frozen, or be saving a large file.
_POLL = 0.001


class Slot:
    """A path's place in the table. It is locked against other processes within `with`."""

    def __init__(self, table: int, path: str) -> None:
        name = path.encode("utf-8", "surrogateescape")
        self._table = table
        self._place = zlib.crc32(name) % _SLOTS * _SLOT.size
        self._fingerprint = zlib.adler32(name)

    def __enter__(self) -> Slot:
        self.lock()
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock()

    def lock(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while self._is_refused(fcntl.LOCK_EX | fcntl.LOCK_NB) and time.monotonic() < deadline:
            time.sleep(_POLL)

    def unlock(self) -> None:
        self._is_refused(fcntl.LOCK_UN)

    def read(self) -> tuple[int, int]:
        """Return the latest writer and the first reader, or 0 for none."""
        found, writer, reader = _SLOT.unpack(os.pread(self._table, _SLOT.size, self._place).ljust(_SLOT.size, b"\0"))
        return (writer, reader) if found == self._fingerprint else (0, 0)

    def write(self, writer: int, reader: int) -> None:
        try:
            os.pwrite(self._table, _SLOT.pack(self._fingerprint, writer, reader), self._place)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise

    def _is_refused(self, operation: int) -> bool:
        """Lock or unlock, and return whether another process is in the way. Some file systems have no locks."""
        try:
            fcntl.lockf(self._table, operation, _SLOT.size, self._place)
        except OSError as error:
            return error.errno in (errno.EAGAIN, errno.EACCES)
        return False
