"""The messages between a worker and a runner, and how they lie on the socket.

A message is a small pickled head, followed by the raw buffers of any large arrays.
"""

from __future__ import annotations

import mmap
import pickle
import socket
import struct
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

Buffer = bytes | bytearray | memoryview | mmap.mmap

_LENGTH = struct.Struct("!Q")
LARGE = 1 << 16


class Limits(NamedTuple):
    """When and how the keeper stops one call."""

    lease: int
    timeout: float  # Or 0
    grace: float
    signal: int
    is_command: bool


class Call(NamedTuple):
    """The head of a message to a runner. Its buffers are the pickled `(args, kwargs)`."""

    function: bytes
    lease: str  # As JSON
    restarts: int
    is_command: bool
    limits: Limits | None  # None for a function with no timeout, which is stopped in the usual way
    submission: int  # The number of the submission that it was part of
    latest_submission: int  # Of any task, when this one was sent


class Reply(NamedTuple):
    """The head of a runner's answer. Its buffers are the pickled result or exception."""

    failure: str = ""  # The traceback as text, if the task raised
    plain: bool = False  # Unpickling imports nothing
    out_of_memory: bool = False
    spoiled: bool = False  # The process must run no other task
    personal: bool = False  # ...or no other function's
    wall_time: float = 0
    cpu_time: float = 0
    peak_memory: int = 0
    stopped: bool = False  # It had been told to stop, so it is unfinished whatever it gave
    outdated: bool = False  # It did not run, because the process has imported code that was edited since
    edited: tuple[str, ...] = ()  # The function's files that are no longer as they were submitted
    continues: bool = False  # It has taken the next call from its mailbox
    imports_torch: bool = False  # This first task of a process could have used a template with PyTorch


def encode(head: object, buffers: Sequence[Buffer]) -> list[Buffer]:
    """The pieces to send, one after the other. Small buffers travel inside the head."""
    parts = [len(buffer) if len(buffer) >= LARGE else bytearray(buffer) for buffer in buffers]
    packed = pickle.dumps((head, parts), protocol=5)
    return [_LENGTH.pack(len(packed)) + packed, *(buffer for buffer in buffers if len(buffer) >= LARGE)]


def decode() -> Generator[memoryview, None, tuple[Any, list[Buffer]]]:
    """Yield each piece of memory for the caller to fill from the socket, then return the message."""
    length = bytearray(_LENGTH.size)
    yield memoryview(length)
    packed = bytearray(_LENGTH.unpack(length)[0])
    yield memoryview(packed)
    head, parts = pickle.loads(packed)
    buffers: list[Buffer] = []
    for part in parts:
        if isinstance(part, int):
            buffers.append(_allocate(part))
            yield memoryview(buffers[-1])
        else:
            buffers.append(part)
    return head, buffers


def _allocate(size: int) -> mmap.mmap:
    # Unlike a bytearray, this is not zeroed first, and arrays can use it in place.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def make_mailbox() -> socket.socket:
    """A socket that sends to itself, and so hears nobody else. That takes one descriptor, where a pair takes two."""
    mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    mailbox.bind("")
    mailbox.connect(mailbox.getsockname())
    while take_from(mailbox) is not None:  # What a stranger sent before that
        pass
    return mailbox


def take_from(mailbox: socket.socket) -> bytes | None:
    """The mailbox holds at most one call, sent ahead. Worker and runner can both take it, but only one does."""
    try:
        return mailbox.recv(LARGE, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None


def send(channel: socket.socket, head: object, buffers: Sequence[Buffer]) -> None:
    for piece in encode(head, buffers):
        channel.sendall(piece)


def receive(channel: socket.socket) -> tuple[Any, list[Buffer]]:
    decoder = decode()
    try:
        while True:
            space = next(decoder)
            while space:
                if not (count := channel.recv_into(space, 0, socket.MSG_WAITALL)):
                    raise EOFError
                space = space[count:]
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
