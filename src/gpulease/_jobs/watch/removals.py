"""Hearing of the files that any program of this host removes or moves away, which no later look would show."""

import ctypes
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from struct import Struct

_REMOVALS = 0x40 | 0x200  # IN_MOVED_FROM and IN_DELETE
_OVERFLOW = 0x4000
_EVENT = Struct("iIII")  # Its watch, mask, cookie, and the length of the name that follows


class Removals:
    def __init__(self, folders: Iterable[str]) -> None:
        libc = ctypes.CDLL(None)
        self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders = {libc.inotify_add_watch(self._fd, os.fsencode(each), _REMOVALS): each for each in folders}

    def paths(self) -> set[str] | None:
        """Return those that have gone since the last call, or None if inotify's limits may have hidden some."""
        events = list(self._events())
        if -1 in self._folders or any(mask & _OVERFLOW for _, mask, _ in events):
            return None
        return {os.path.join(self._folders[watch], name) for watch, mask, name in events if mask & _REMOVALS}

    def close(self) -> None:
        with suppress(OSError):
            os.close(self._fd)

    def _events(self) -> Iterator[tuple[int, int, str]]:
        with suppress(OSError):  # Once there is no more
            while data := os.read(self._fd, 1 << 16):
                end = 0
                while end < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, end)
                    end += _EVENT.size + length
                    yield watch, mask, os.fsdecode(data[end - length : end].rstrip(b"\0"))
