"""What a runner and its keeper tell each other. The keeper makes it before it forks."""

import mmap
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gpulease._child import wire
from gpulease._child.shell import TAIL_BYTES
from gpulease._model.messages import Limits, Loading

_MOST_STACK_BYTES = 30_000


class Link:
    def __init__(self) -> None:
        self.keepers_end, self._runners_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.stack_source, self.stack_sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._tail = mmap.mmap(-1, TAIL_BYTES)
        self._stack = b""
        self.limits: Limits | None = None  # Of the call that runs, as far as the keeper has heard
        self.began = 0.0

    # In the runner

    def runners_descriptors(self) -> tuple[int, int]:
        self.keepers_end.close()
        return self._runners_end.fileno(), self.stack_sink

    def set_limits(self, limits: Limits | None, began: float | None = None) -> None:
        self.limits, self.began = limits, began or time.monotonic()
        self._runners_end.send(pickle.dumps((self.limits, self.began)))

    @contextmanager
    def loading(self, timeout: float, usual: Limits) -> Iterator[None]:
        """Meanwhile this timeout holds, and the call's own stands still."""
        limits, began, paused = self.limits, self.began, time.monotonic()
        self._runners_end.send(pickle.dumps(Loading(began=True)))
        self.set_limits((limits or usual)._replace(timeout=timeout))
        seconds = None
        try:
            yield
            seconds = time.monotonic() - paused
        finally:
            self.set_limits(limits, began + time.monotonic() - paused)
            self._runners_end.send(pickle.dumps(Loading(began=False, seconds=seconds)))

    def is_stopping(self) -> bool:
        try:
            return bool(self._runners_end.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
        except BlockingIOError:
            return False

    def keep_tail(self, output: bytes) -> None:
        """A command's latest output, in case the runner does not live to report it."""
        self._tail[:] = output[-TAIL_BYTES:].ljust(TAIL_BYTES, b"\0")

    # In the keeper. It keeps the runner's ends open too, so that these never report an end of file.

    def listen(self, pass_on: Callable[[Loading], None]) -> None:
        while data := wire.take_from(self.keepers_end):
            if isinstance(message := pickle.loads(data), Loading):
                pass_on(message)
            else:
                self.limits, self.began = message

    def say_stopping(self) -> None:
        self.keepers_end.send(b"!")

    def stack(self) -> str:
        """All that faulthandler has written so far."""
        with suppress(BlockingIOError):
            self._stack += os.read(self.stack_source, 1 << 16)
        half = _MOST_STACK_BYTES // 2
        return (self._stack[:half] + self._stack[half:][-half:]).decode(errors="replace")

    def tail(self) -> str:
        return self._tail[:].rstrip(b"\0").decode(errors="replace")
