"""Listing where each of this Python's writes to an appended file lands, so that its lines can be cut out or moved.

This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import fcntl
import io
import os
import sys
import time
import zlib
from _struct import pack
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
if TYPE_CHECKING or __package__:
    from gpulease._host.child.site import gpulease_watch as watch
else:
    import gpulease_watch as watch

WRITE_FORMAT = "<dqqI"  # Of each write: its time, where it starts and ends, and its CRC-32
_MOST_FILES = 64


class Tracker:
    def __init__(self, recorder: watch.Recorder, report: Any) -> None:
        """`report` calls a function where the watch does not see its files."""
        self._recorder = recorder
        self._report = report
        self._lists: dict[str, int] = {}  # A descriptor for each file that others may add to as well
        self._copies: dict[str, int] = {}  # Likewise, if the job's shell keeps a copy of what it adds there

    def tracking(self, original: Any) -> Any:
        """Return a stand-in for `open`."""

        def call(file: Any, mode: Any = "r", *arguments: Any, **options: Any) -> Any:
            opened = original(file, mode, *arguments, **options)
            if "a" in mode:
                self._report(self.track, opened)
            return opened

        return call

    def track(self, stream: Any) -> None:
        buffer = getattr(stream, "buffer", stream)
        raw = getattr(buffer, "raw", buffer)
        is_binary = stream is buffer
        fd = raw.fileno()
        path = os.readlink(f"/proc/self/fd/{fd}")
        is_appended = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND and os.path.isfile(path)
        if not is_appended or self._recorder.is_shared(path):
            return
        if path not in self._lists:
            if len(self._lists) >= _MOST_FILES:
                return
            self._open_list(path)

        def note(data: Any, count: int) -> None:
            written = bytes(data)[:count]
            end = os.lseek(fd, 0, os.SEEK_CUR)
            os.write(self._lists[path], pack(WRITE_FORMAT, time.time(), end - count, end, zlib.crc32(written)))
            if path in self._copies:
                os.write(self._copies[path], written)

        def write(data: Any) -> int | None:
            count = os.write(fd, data) if reference() is None else io.FileIO.write(reference(), data)
            self._report(note, data, count)
            return count

        def lend() -> int:
            """Native code or another program may now write there, unlisted. Text is mostly just locked or synced."""
            is_for_program = sys._getframe(1).f_globals.get("__name__") == "subprocess"
            if is_for_program and self._recorder.has_rivals:  # Its lines could not be sorted, so it needs its turn.
                self._report(self._recorder.read, path)
            if is_binary or is_for_program:
                self._report(self._recorder.append, path, watch.SHELL_APPENDED)
            if (lent := reference()) is None:
                return int(fd)
            del lent.fileno
            return int(lent.fileno())

        reference: Any = ref(raw)  # A strong one would keep the file open. It is gone if garbage is being collected.
        raw.write = write
        if stream not in (sys.stdout, sys.stderr):
            raw.fileno = lend
        if self._recorder.has_rivals and stream not in (sys.stdout, sys.stderr):
            self._watch_position(stream, path, self._recorder.read if is_binary else self._recorder.test)

    def _open_list(self, path: str) -> None:
        listed = self._recorder.new_file()
        self._lists[path] = watch.open_high(listed, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._recorder.add(watch.TRACKED, path, os.path.basename(listed))
        if os.path.exists(copy := self._recorder.copy_of(path)):
            self._copies[path] = watch.open_high(copy, os.O_WRONLY | os.O_APPEND)

    def _watch_position(self, stream: Any, path: str, record: Any) -> None:
        """Record a `tell`. In text it shows whether a header is due; in bytes it may be kept as an index."""
        reference: Any = ref(stream)

        def tell() -> Any:
            opened = reference()
            del opened.tell
            self._report(record, path)
            opened.seek(0, os.SEEK_END)  # Others may have added lines since it was opened, or lost theirs.
            return opened.tell()

        stream.tell = tell
