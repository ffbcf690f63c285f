"""How the messages between a supervisor and a runner lie on the socket.

A message is a small pickled head, followed by the raw buffers of any large arrays.
"""

import mmap
import pickle
import socket
import struct
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any

Buffer = bytes | bytearray | memoryview | mmap.mmap

_LENGTH = struct.Struct("!Q")
LARGE = 1 << 16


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
