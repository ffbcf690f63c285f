"""The worker's handle on one runner."""

import asyncio
import pickle
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpulease._host.child import wire
from gpulease._host.child.shell import TAIL_BYTES
from gpulease._host.supervisor.templates import Template
from gpulease._model.messages import (
    Call,
    Ended,
    EventPiece,
    Launch,
    Loading,
    Order,
    Printed,
    Reached,
    Reply,
    Stack,
    Started,
    Stopping,
)

_DRIVER_LIBRARIES = (b"/libcuda.so", b"/libamdhip64.so", b"/libhsa-runtime64.so")
_SOCKET_BUFFER = 4 << 20
_STACK_PATIENCE = 2


def size_of(call: Call, arguments: Sequence[wire.Buffer]) -> int:
    return len(call.function) + len(call.submission.state if call.submission else b"") + sum(map(len, arguments))


class Runner:
    """One runner, with all that it starts."""

    def __init__(self, template: Template, launch: Launch, gpus: frozenset[str]) -> None:
        self.launch, self.gpus = launch, gpus
        self.pids: Started | None = None
        self.own_stop: Stopping | None = None
        self.stopped_loading = False  # That stop came in a resident's constructor.
        self.ended: Ended | None = None
        self.ending = False
        self.grace = launch.grace  # The longest that its latest task may take to end
        self.personal = False  # Its function has left a thread or a setting that no other should meet
        self.models: set[str] = set()  # Of the tasks that it has run
        self.peak_memory = 0  # In the latest of them
        self.is_loading = False  # In a resident's constructor
        self.load_time = 0.0  # In all of them so far
        self.on_loaded: Callable[[float], None] = lambda _: None
        self.on_news: Callable[[Printed | Reached], None] = lambda _: None
        self.on_event: Callable[[bytes], object] = len
        self._events: dict[int, bytes] = {}  # As far as they have come, by sender
        self._output = Printed(0, b"", False, b"", b"")  # The end of it
        self._stack: asyncio.Future[str] | None = None
        self.tasks_run = 0
        self.cpu_time = 0.0  # Of those tasks
        self._loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self._loop.create_future()
        self._opened_gpu = False
        self._looked_after = -1  # How many tasks it had run then
        # Three descriptors, so that 256 runners fit the usual limit of 1,024.
        self._control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel, their_channel = socket.socketpair()
        self._mailbox = wire.make_mailbox()
        for channel in (self._channel, their_channel):
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        # If the template has died, closing these is what tells us so.
        with their_control, their_channel, suppress(OSError):
            template.fork(launch, [each.fileno() for each in (their_control, their_channel, self._mailbox)])
        self._control.setblocking(False)
        self._channel.setblocking(False)
        self._loop.add_reader(self._control, self._hear_from_keeper)

    async def call(self, message: Sequence[wire.Buffer]) -> tuple[Reply, list[wire.Buffer]] | None:
        """Send what it does not have yet. Returns its answer, or None if it ended without giving one."""
        decoder = wire.decode()
        try:
            for piece in message:
                await self._loop.sock_sendall(self._channel, piece)
            while True:
                space = next(decoder)
                while space:
                    if not (count := await self._loop.sock_recv_into(self._channel, space)):
                        return None
                    if space := space[count:]:
                        await asyncio.sleep(0)  # A large result must not stall the worker.
        except StopIteration as done:
            while done.value[0].printed and self._hear_from_keeper():
                pass
            return done.value  # type: ignore[no-any-return]
        except OSError:
            return None

    def post(self, call: Call, arguments: Sequence[wire.Buffer], parcel: IO[bytes] | None) -> bool:
        """Leave a call for it to start as soon as its present one succeeds. A large one needs to be in a parcel."""
        if parcel:
            return not self.ending and bool(socket.send_fds(self._mailbox, [b"parcel"], [parcel.fileno()]))
        if size_of(call, arguments) > wire.LARGE:
            return False
        letter = pickle.dumps((call, [bytearray(buffer) for buffer in arguments]))
        return len(letter) <= wire.LARGE and not self.ending and bool(self._mailbox.send(letter))

    def unpost(self) -> bool:
        """False if it has already taken the call."""
        return self.gone.done() or bool(wire.take_from(self._mailbox))

    def close(self) -> None:
        """Once it is gone, and nobody awaits an answer that it sent before."""
        self._channel.close()

    def end(self, order: Order) -> None:
        """Have the keeper end the whole tree. `gone` says when it has."""
        self.ending = True
        self.tell_keeper(order)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def tell_keeper(self, message: bytes) -> None:
        with suppress(OSError):
            self._control.send(message)

    def hang_up(self) -> None:
        """Make `call` return. What the runner has already sent is still read."""
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def may_hold_gpu_memory(self) -> bool:
        """Judged by the libraries that it has loaded: a driver's process list is wrong in containers."""
        # A thread may open the GPU at any time. And a quick task can end before its keeper has said where to look.
        if self.personal or not self.pids:
            return True
        if not self._opened_gpu and self._looked_after != self.tasks_run:
            try:
                mapped = Path(f"/proc/{self.pids.runner}/maps").read_bytes()
            except OSError:
                return True
            self._looked_after = self.tasks_run
            self._opened_gpu = any(library in mapped for library in _DRIVER_LIBRARIES)
        return self._opened_gpu

    def last_output(self, lease: int) -> str:
        output = self._output
        return (output.lines + output.unfinished).decode(errors="replace") if output.lease == lease else ""

    async def stack(self) -> str:
        """Of its main thread, as faulthandler writes it. Empty if it gives none."""
        if not self._stack or self._stack.done():
            self._stack = self._loop.create_future()
        self.tell_keeper(Order.SHOW_STACK)
        done, _ = await asyncio.wait([self._stack], timeout=_STACK_PATIENCE)
        return done.pop().result() if done else ""

    def _hear_from_keeper(self) -> bool:
        """Returns whether there may be more."""
        try:
            data = self._control.recv(1 << 17)
        except ConnectionResetError:
            return True  # A reset only says that our last order went unread.
        except OSError:  # There is nothing, or it has been closed.
            return False
        if not data:
            self._finish()
        elif isinstance(message := pickle.loads(data), Started):
            self.pids = message
        elif isinstance(message, Stopping):
            self.own_stop, self.stopped_loading = message, self.is_loading
        elif isinstance(message, Loading):
            self.is_loading = message.began
            if message.seconds is not None:
                self.load_time += message.seconds
                self.on_loaded(message.seconds)
        elif isinstance(message, Ended):
            self.ended = message
        else:
            self._pass_on(message)
        return bool(data)

    def _pass_on(self, message: Printed | Reached | EventPiece | Stack) -> None:
        match message:
            case Printed(lease, lines=lines):
                earlier = self._output.lines if self._output.lease == lease else b""
                self._output = message._replace(lines=(earlier + lines)[-TAIL_BYTES:])
                self.on_news(message)
            case Reached():
                self.on_news(message)
            case EventPiece(sender, data, left):
                self._events[sender] = self._events.get(sender, b"") + data
                if len(data) == left:
                    self.on_event(self._events.pop(sender))
            case Stack(text) if self._stack and not self._stack.done():
                self._stack.set_result(text)

    def _finish(self) -> None:
        self.ending = True
        self._loop.remove_reader(self._control)
        self._control.close()
        self._mailbox.close()
        self.hang_up()
        self.gone.set_result(None)
