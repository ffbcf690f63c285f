"""Waking up when another process of this host writes to a file or removes it."""

import ctypes
import os
import select
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_CHANGES = 0x2 | 0x4 | 0x400 | 0x800  # IN_MODIFY, IN_ATTRIB, IN_DELETE_SELF and IN_MOVE_SELF
_POLL = 0.1  # Seconds, for a user who has no inotify watch left


class FileWatch:
    """Our own writes wake it too, and those of other hosts do not."""

    def __init__(self, path: Path) -> None:
        libc = ctypes.CDLL(None)
        self._fd = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._stop_calling: Callable[[], object] = bool
        is_watched = self._fd >= 0 and libc.inotify_add_watch(self._fd, os.fsencode(path), _CHANGES) >= 0
        self.longest_sleep = None if is_watched else _POLL

    def call_on_change(self, action: Callable[[], object]) -> None:
        """Have the running event loop call `action`."""
        import asyncio  # Late, for the sake of `gpulease wait`

        def call() -> None:
            self._drain()
            action()

        if not self.longest_sleep:
            loop = asyncio.get_running_loop()
            loop.add_reader(self._fd, call)
            self._stop_calling = lambda: loop.remove_reader(self._fd)

    def wait(self, seconds: float) -> bool:
        """Return whether a change was seen within this time."""
        changed, _, _ = select.select([] if self.longest_sleep else [self._fd], [], [], self.longest_sleep or seconds)
        self._drain()
        return bool(changed)

    def close(self) -> None:
        self._stop_calling()
        with suppress(OSError):
            os.close(self._fd)

    def _drain(self) -> None:
        with suppress(OSError):
            os.read(self._fd, 1 << 16)
