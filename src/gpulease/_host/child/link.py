"""What a runner and its keeper tell each other. The keeper makes it before it forks."""

import mmap
import os
import pickle
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gpulease._host.child import wire
from gpulease._host.child.stacks import Stacks
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.messages import EventPiece, Limits, Loading, Reached, Rescued

_LARGEST_PIECE = 1 << 15
_PRESENT_CALL = struct.Struct("q120p")  # Its lease and its label
_BEGAN, _ITEM, _HAS_OUTPUT, _SAVED = range(4)
_PEEK = int(socket.MSG_DONTWAIT | socket.MSG_PEEK)


class CommandOutput(NamedTuple):
    stream: int  # 1 or 2
    data: bytes


class BatchBegan(NamedTuple):
    lease: int
    closes: float  # From then on, it starts no further call.


class Link:
    ROOM = 2 << 20  # Bytes, for the results of one batch

    def __init__(self) -> None:
        self.keepers_end, self._runners_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.keepers_notes, self._runners_notes = socket.socketpair(type=socket.SOCK_SEQPACKET)  # For `Output`
        self.stacks = Stacks()
        pipes = {target: os.pipe() for target in (1, 2)}
        self.output_sources = {target: source for target, (source, _) in pipes.items()}
        self.output_sinks = {target: sink for target, (_, sink) in pipes.items()}
        self._unread = select.poll()
        for source in self.output_sources.values():
            os.set_blocking(source, False)
            self._unread.register(source, select.POLLIN)
        # What changes with each call lies in memory that both share, so that it wakes nobody.
        self._present = mmap.mmap(-1, _PRESENT_CALL.size)
        self._numbers = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("d")
        self._saved = mmap.mmap(-1, self.ROOM)
        self._began = 0.0
        self.limits: Limits | None = None  # Of the call that runs, as far as the keeper has heard
        self.batch: BatchBegan | None = None  # Until the keeper has reported how far it got
        self._latest_batch = 0  # Its lease
        self.lease = 0
        self.after_call: list[Callable[[], object]] = []

    @property
    def began(self) -> float:
        """Return the time from which the timeout counts."""
        return max(self._began, self._numbers[_BEGAN])

    @property
    def has_output(self) -> bool:
        return bool(self._numbers[_HAS_OUTPUT])

    @has_output.setter
    def has_output(self, value: bool) -> None:
        self._numbers[_HAS_OUTPUT] = value

    # In the runner

    def runners_descriptors(self) -> tuple[int, ...]:
        self.keepers_end.close()
        self.keepers_notes.close()
        return self._runners_end.fileno(), self._runners_notes.fileno(), self.stacks.sink, *self.output_sources.values()

    def set_limits(self, limits: Limits | None, began: float | None = None) -> None:
        self.limits = limits
        self._began = began or time.monotonic()
        self._runners_end.send(pickle.dumps((self.limits, self._began)))

    @contextmanager
    def timeout_paused(self, limits: Limits | None = None) -> Iterator[None]:
        """Apply these limits for a while, or the call's own without their timeout."""
        own = self.limits
        began = self.began
        paused = time.monotonic()
        self.set_limits(limits or (own and own._replace(timeout=0)))
        try:
            yield
        finally:
            self.set_limits(own, began + time.monotonic() - paused)

    @contextmanager
    def loading(self, timeout: float, usual: Limits) -> Iterator[None]:
        began = time.monotonic()
        seconds = None
        self._runners_end.send(pickle.dumps(Loading(began=True)))
        try:
            with self.timeout_paused((self.limits or usual)._replace(timeout=timeout)):
                yield
                seconds = time.monotonic() - began
        finally:
            if seconds is not None or not self.is_stopping():  # A stop that unwinds it still came in the load.
                self._runners_end.send(pickle.dumps(Loading(began=False, seconds=seconds)))

    def begin_batch(self, closes: float) -> None:
        self._numbers[_SAVED] = 0
        self._runners_end.send(pickle.dumps(BatchBegan(self.lease, closes)))
        self._numbers[_ITEM] = 0

    def begin_item(self, position: int) -> None:
        """Start the next call of a batch, which gets the whole timeout."""
        self._numbers[_ITEM] = position + 1
        self._numbers[_BEGAN] = time.monotonic()

    def save_result(self, data: bytes) -> bool:
        """Put a result of the batch where it outlasts this process. Return False if there is no room."""
        start = int(self._numbers[_SAVED])
        if start + len(data) > self.ROOM:
            return False
        self._saved[start : start + len(data)] = data
        self._numbers[_SAVED] = start + len(data)
        return True

    def is_stopping(self) -> bool:
        try:
            return bool(self._runners_end.recv(1, _PEEK))
        except BlockingIOError:
            return False

    def label_output(self, label: bytes) -> None:
        _PRESENT_CALL.pack_into(self._present, 0, self.lease, label)

    def record_output(self, stream: int, data: bytes) -> None:
        """Record a command's output without printing it."""
        self._note(CommandOutput(stream, data))

    def log_event(self, topic: str, message: object) -> None:
        """Log an event, as `Worker.log_event` does. Any thread or forked process may call it."""
        packed = pickle.dumps((topic, message))
        sender = threading.get_native_id()
        for start in range(0, len(packed), _LARGEST_PIECE):
            self._note(EventPiece(sender, packed[start : start + _LARGEST_PIECE], len(packed) - start))

    def tell(self, text: str) -> None:
        """Warn the clients of something that belongs to no call."""
        self.log_event("warn", {"message": pickle.dumps(text), "category": pickle.dumps(GPULeaseWarning)})

    def flush_output(self) -> bool:
        """Wait until the worker has been sent all output, and return whether there was any."""
        if not (any(events & select.POLLIN for _, events in self._unread.poll(0)) or self.has_output):
            return False
        self._runners_notes.send(pickle.dumps(None))
        return bool(self._runners_notes.recv(16))

    def _note(self, note: CommandOutput | EventPiece) -> None:
        self._runners_notes.send(pickle.dumps(note))
        self.has_output = True

    # In the keeper. It keeps the runner's ends open too, so that these never report an end of file.

    def listen(self, pass_on: Callable[[Loading], None]) -> None:
        while data := wire.take_from(self.keepers_end):
            if isinstance(message := pickle.loads(data), Loading):
                pass_on(message)
            elif isinstance(message, BatchBegan):
                self.batch = message
                self._latest_batch = message.lease
            else:
                self.limits, self._began = message

    def close_batch(self, pass_on: Callable[[Loading | Reached], None]) -> None:
        """Report which call of the batch runs, or ran last."""
        batch = self.batch
        count = int(self._numbers[_ITEM])
        self.listen(pass_on)  # After the count, which may be that of the next batch
        if batch and batch is self.batch:
            self.batch = None
            if count:
                pass_on(Reached(batch.lease, count))

    def saved_results(self) -> Iterator[Rescued]:
        """Yield what the runner had saved of its latest batch. Call it once that is gone."""
        size = int(self._numbers[_SAVED])
        for start in range(0, size, _LARGEST_PIECE):
            end = min(size, start + _LARGEST_PIECE)
            yield Rescued(self._latest_batch, self._saved[start:end], end == size)

    def say_stopping(self) -> None:
        self.keepers_end.send(b"!")

    def present_call(self) -> tuple[int, bytes]:
        return _PRESENT_CALL.unpack_from(self._present)
