"""The worker's handles on its runners."""

import asyncio
import pickle
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpulease._host.child import wire
from gpulease._host.child.shell import TAIL_BYTES
from gpulease._host.supervisor.process import Template
from gpulease._model import messages
from gpulease._model.messages import Call, Launch, Order, Printed, Reply

_DRIVER_LIBRARIES = (b"/libcuda.so", b"/libamdhip64.so", b"/libhsa-runtime64.so")
_SOCKET_BUFFER = 4 << 20
_STACK_PATIENCE = 2


def size_of(call: Call, arguments: Sequence[wire.Buffer]) -> int:
    return len(call.function) + len(call.submission.state if call.submission else b"") + sum(map(len, arguments))


class Runner(ABC):
    """A process that runs tasks, with all that it starts. The defaults are for one that runs a single command."""

    def __init__(self, launch: Launch, gpus: frozenset[str]) -> None:
        self.launch = launch
        self.gpus = gpus
        self.pids: messages.Started | None = None
        self.own_stop: messages.Stopping | None = None
        self.stopped_loading = False  # That stop came in a resident's constructor.
        self.ended: messages.Ended | None = None
        self.loss = "its process lost the process that watched over it"  # If it is gone, and has not `ended`
        self.ending = False
        self.grace = launch.grace  # The longest that its latest task may take to end
        self.personal = False  # Its function has left a thread or a setting that no other should meet
        self.models: set[str] = set()  # Of the tasks that it has run
        self.peak_memory = 0  # In the latest of them
        self.is_loading = False  # In a resident's constructor
        self.load_time = 0.0  # In all of them so far
        self.on_loaded: Callable[[float], None] = lambda _: None
        self.on_news: Callable[[messages.ToBroker], None] = lambda _: None
        self.on_event: Callable[[bytes], object] = len
        self.tasks_run = 0
        self.cpu_time = 0.0  # Of those tasks
        self._loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self._loop.create_future()

    @abstractmethod
    async def call(self, message: Sequence[wire.Buffer]) -> tuple[Reply, list[wire.Buffer]] | None:
        """Send what the runner does not have yet. Return its answer, or None if it ended without giving one."""

    @abstractmethod
    def end(self, order: Order) -> None:
        """Have the whole tree ended. `gone` says when it has."""

    @abstractmethod
    def hang_up(self) -> None:
        """Make `call` return. What the runner has already sent is still read."""

    @abstractmethod
    def last_output(self, lease: int) -> str: ...

    def end_of_call(self) -> float:
        """Return when the call that has just returned ended, on the monotonic clock."""
        return time.monotonic()

    def post(self, call: Call, arguments: Sequence[wire.Buffer], parcel: IO[bytes] | None) -> bool:
        """Leave a call for the runner to start once its present one succeeds. A large one must be in a parcel."""
        return False

    def unpost(self) -> bool:
        """Take the posted call back. Return False if the runner has taken it already."""
        return True

    def close(self) -> None:
        """Let go of it, once it is gone and nobody awaits an answer that it sent before."""
        return

    def tell_keeper(self, message: Order) -> None:
        return

    def may_hold_gpu_memory(self) -> bool:
        """Return whether it may, while it runs no task."""
        return False

    async def stack(self) -> str:
        """Return the stack of the runner's main thread as faulthandler writes it, or nothing if it gives none."""
        return ""


class KeptRunner(Runner):
    """A runner under a keeper. It takes one call after another, and ends with its worker."""

    def __init__(self, template: Template, launch: Launch, gpus: frozenset[str]) -> None:
        super().__init__(launch, gpus)
        self._events: dict[int, bytes] = {}  # As far as they have come, by sender
        self._output = Printed(0, b"", False, b"", b"")  # The end of it
        self._stack: asyncio.Future[str] | None = None
        self._only_commands = template.only_commands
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
        if parcel:
            return not self.ending and bool(socket.send_fds(self._mailbox, [b"parcel"], [parcel.fileno()]))
        if size_of(call, arguments) > wire.LARGE:
            return False
        letter = pickle.dumps((call, [bytearray(buffer) for buffer in arguments]))
        return len(letter) <= wire.LARGE and not self.ending and bool(self._mailbox.send(letter))

    def unpost(self) -> bool:
        return self.gone.done() or bool(wire.take_from(self._mailbox))

    def close(self) -> None:
        self._channel.close()

    def end(self, order: Order) -> None:
        self.ending = True
        self.tell_keeper(order)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)

    def tell_keeper(self, message: Order) -> None:
        with suppress(OSError):
            self._control.send(message)

    def hang_up(self) -> None:
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def may_hold_gpu_memory(self) -> bool:
        """Return whether the runner has loaded a driver. The driver's list of processes is wrong in containers."""
        if self._only_commands:  # Their memory goes with them.
            return False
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
        if not self._stack or self._stack.done():
            self._stack = self._loop.create_future()
        self.tell_keeper(Order.SHOW_STACK)
        done, _ = await asyncio.wait([self._stack], timeout=_STACK_PATIENCE)
        return done.pop().result() if done else ""

    def _hear_from_keeper(self) -> bool:
        """Take one message from the keeper, and return whether there may be more."""
        try:
            data = self._control.recv(1 << 17)
        except ConnectionResetError:
            return True  # A reset only says that our last order went unread.
        except OSError:  # There is nothing, or it has been closed.
            return False
        if data:
            self._take(pickle.loads(data))
        else:
            self._finish()
        return bool(data)

    def _take(self, message: object) -> None:
        match message:
            case messages.Started():
                self.pids = message
            case messages.Stopping():
                self.own_stop = message
                self.stopped_loading = self.is_loading
            case messages.Loading(began, seconds):
                self.is_loading = began
                if seconds is not None:
                    self.load_time += seconds
                    self.on_loaded(seconds)
            case messages.Ended():
                self.ended = message
            case Printed(lease, lines=lines):
                earlier = self._output.lines if self._output.lease == lease else b""
                self._output = message._replace(lines=(earlier + lines)[-TAIL_BYTES:])
                self.on_news(message)
            case messages.Reached() | messages.Rescued() | messages.Exited():
                self.on_news(message)
            case messages.EventPiece(sender, data, left):
                self._events[sender] = self._events.get(sender, b"") + data
                if len(data) == left:
                    self.on_event(self._events.pop(sender))
            case messages.Stack(text) if self._stack and not self._stack.done():
                self._stack.set_result(text)

    def _finish(self) -> None:
        self.ending = True
        self._loop.remove_reader(self._control)
        self._control.close()
        self._mailbox.close()
        self.hang_up()
        self.gone.set_result(None)
