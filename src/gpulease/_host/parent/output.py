"""Copying a job's output to its log. It has a thread to itself, because a disk that hangs must not delay a kill."""

import fcntl
import math
import os
import threading
from contextlib import suppress

from gpulease._host.child.keeper import readable
from gpulease._host.child.log import LossyLog
from gpulease._host.child.shell import TAIL_BYTES, writing

_LARGEST_READ = 1 << 16
_RETRY = 1  # Seconds


class OutputCopier:
    def __init__(self, pipe: int, log: LossyLog) -> None:
        self._pipe = pipe
        self._log = log
        self._tail = b""
        self._is_over = os.eventfd(0)
        os.set_blocking(pipe, False)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> str:
        """Copy the rest, close the log, and return the end of the output. Call it once all processes are gone."""
        os.eventfd_write(self._is_over, 1)
        self._thread.join()
        return self._tail.decode(errors="replace")

    def _copy(self) -> None:
        sources = [self._pipe, self._is_over]
        with writing(self._log) as write:
            is_over = False
            while not is_over:
                # A stranger may have been handed the pipe, so its end of file is not waited for.
                is_over = self._is_over in readable(sources, _RETRY if self._log.is_behind else math.inf)
                size = fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ) if is_over else _LARGEST_READ
                with suppress(BlockingIOError):
                    if data := os.read(self._pipe, size):
                        self._tail = (self._tail + data[-TAIL_BYTES:])[-TAIL_BYTES:]
                        write(data)
                        continue
                    sources = [self._is_over]
                self._log.write(b"")
