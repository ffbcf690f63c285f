"""How the messages between a supervisor and a runner lie on the socket.

A message is a small pickled head, followed by the raw buffers of any large arrays.
"""

import mmap
import pickle
import socket
import struct
import tempfile
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, Any

Buffer = bytes | bytearray | memoryview | mmap.mmap

_LENGTH = struct.Struct("!Q")
_DESCRIPTOR = struct.Struct("i")
_AT_ONCE = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
LARGE = 1 << 16
HUGE = 1 << 24

_mapped: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()  # The parcels that arguments still lie in


class Unpickled:
    """An object that unpickles as `function(*arguments)`, once however often it occurs."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._parts = function, arguments

    def __reduce__(self) -> Any:
        return self._parts


def load(buffers: Sequence[Buffer]) -> Any:
    return pickle.loads(buffers[0], buffers=buffers[1:])


def encode(head: object, buffers: Sequence[Buffer]) -> list[Buffer]:
    """Return the pieces to send, one after the other. Small buffers travel inside the head."""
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


def _allocate(size: int) -> bytearray | mmap.mmap:
    if size < HUGE:  # The allocator reuses such memory, where each new page would cost a fault.
        return bytearray(size)
    # Unlike a bytearray, this is not zeroed first, and arrays can use it in place.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel without huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def make_mailbox() -> socket.socket:
    """Return a socket that sends to itself, and so hears nobody else. It takes one descriptor, and a pair two."""
    mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    mailbox.bind("")
    mailbox.connect(mailbox.getsockname())
    while take_from(mailbox) is not None:  # What a stranger sent before that
        pass
    return mailbox


def take_from(mailbox: socket.socket) -> bytes | None:
    """Take the one call that may have been sent ahead. Worker and runner can both try, but only one gets it."""
    try:
        return mailbox.recv(LARGE, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return None


def make_parcel(head: object, buffers: Sequence[Buffer]) -> IO[bytes] | None:
    """Write a message too large for the mailbox to a nameless file in memory. Return None if there is no room."""
    try:
        with ExitStack() as stack:
            parcel = stack.enter_context(tempfile.TemporaryFile(dir="/dev/shm"))
            for piece in encode(head, buffers):
                parcel.seek(_aligned(parcel.tell()))
                parcel.write(piece)
            parcel.flush()
            stack.pop_all()
    except OSError:
        return None
    return parcel


def take_call(mailbox: socket.socket) -> Callable[[], tuple[Any, list[Buffer]]] | None:
    """Take the call that is in the mailbox, if any, and return a function that opens it."""
    try:
        letter, parts, _, _ = mailbox.recvmsg(LARGE, socket.CMSG_LEN(_DESCRIPTOR.size), _AT_ONCE)
    except BlockingIOError:
        return None
    return partial(_open_parcel, *_DESCRIPTOR.unpack(parts[0][2])) if parts else partial(pickle.loads, letter)


def _aligned(offset: int) -> int:
    return offset + -offset % mmap.PAGESIZE


def _open_parcel(fd: int) -> tuple[Any, list[Buffer]]:
    """Use its arrays in place, unless a function has kept those of an earlier one. Each map holds a descriptor."""
    with open(fd, "rb", buffering=0) as parcel:
        memory = mmap.mmap(parcel.fileno(), 0, access=mmap.ACCESS_COPY)
    view = memoryview(memory)
    end = _LENGTH.size + _LENGTH.unpack_from(view)[0]
    head, parts = pickle.loads(view[_LENGTH.size : end])
    buffers: list[Buffer] = []
    for part in parts:
        if isinstance(part, int):
            end = _aligned(end) + part
            buffers.append(bytearray(view[end - part : end]) if _mapped else view[end - part : end])
        else:
            buffers.append(part)
    _mapped.add(memory)
    return head, buffers


def send(channel: socket.socket, head: object, buffers: Sequence[Buffer]) -> None:
    for piece in encode(head, buffers):
        channel.sendall(piece)


def receive(channel: socket.socket) -> tuple[Any, list[Buffer]]:
    decoder = decode()
    try:
        while True:
            space = next(decoder)
            while space:
                count = channel.recv_into(space, 0, socket.MSG_WAITALL)
                if not count:
                    raise EOFError
                space = space[count:]
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
