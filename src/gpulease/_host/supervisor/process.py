"""The worker's handles on its runners, and on the templates that they are forked from."""

import asyncio
import gc
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from cachetools import FIFOCache

from gpulease._host.child import tree, wire
from gpulease._host.child.shell import TAIL_BYTES
from gpulease._host.child.template import serve
from gpulease._host.child.terminal import Terminal
from gpulease._model import messages
from gpulease._model.messages import Call, Launch, Order, Printed, Reply

_DRIVER_LIBRARIES = (b"/libcuda.so", b"/libamdhip64.so", b"/libhsa-runtime64.so")
_SOCKET_BUFFER = 4 << 20
_STACK_PATIENCE = 2
_HOME = str(Path(__file__).parents[3])
_START = f"import sys; sys.path.append({_HOME!r}); from gpulease._host.child.template import main; main()"
_MOST_FUNCTIONS = 1000


class Surroundings(NamedTuple):
    """What the supervisor and its runners need to know of their cluster."""

    cluster: str  # Its workers on one host do not take each other for strangers.
    silence: float = math.inf  # If this process is frozen for so many seconds, its tasks are stopped.
    owner: int = 0  # The process that other runs are told of, if not this one
    in_notebook: bool = False
    on_dask_import: bytes = b""  # As in `Launch`
    log_event: Callable[[bytes], object] = len
    only_commands: bool = False  # No functions run, so a smaller runner will do.
    scratch: str = ""  # A folder to remove once all tasks have ended, even after a kill
    terminal: Terminal | None = None  # Of `gpulease exec`, whose one command is all that runs


class Template:
    def __init__(
        self, environ: Mapping[str, str], lock_fd: int, surroundings: Surroundings, *, with_torch: bool = False
    ) -> None:
        self.last_used = time.monotonic()
        self.only_commands = surroundings.only_commands
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        kind = "commands" if self.only_commands else "functions"
        arguments = [str(theirs.fileno()), str(lock_fd), kind, surroundings.scratch, *(sys.path if with_torch else ())]
        self.process: subprocess.Popen[bytes] | _Fork
        with theirs:
            if surroundings.terminal:
                self.process = _Fork(theirs, lock_fd, surroundings.terminal)
            else:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, *arguments],
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), lock_fd),
                    start_new_session=True,  # Ctrl-C is for the user's program to act on.
                )
        loop = asyncio.get_running_loop()
        self.usable: asyncio.Future[bool] = loop.create_future()
        loop.add_reader(self._requests, self._hear_greeting)

    def fork(self, launch: Launch, fds: Sequence[int]) -> None:
        self.last_used = time.monotonic()
        socket.send_fds(self._requests, [pickle.dumps(launch)], fds)

    def close(self) -> None:
        """Send no more requests. The template exits once its keepers have."""
        self._settle(False)
        self._requests.close()

    def _hear_greeting(self) -> None:
        try:
            self._settle(bool(self._requests.recv(16)))
        except OSError:
            self._settle(False)

    def _settle(self, usable: bool) -> None:
        if not self.usable.done():
            asyncio.get_running_loop().remove_reader(self._requests)
            self.usable.set_result(usable)


class _Fork:
    """A template that is a copy of this process, and so has its terminal and descriptors."""

    def __init__(self, requests: socket.socket, lock_fd: int, terminal: Terminal) -> None:
        self.pid = os.fork()
        if not self.pid:
            try:
                gc.freeze()  # The garbage of the parent must not close descriptors whose numbers are in use again.
                tree.close_all_but(requests.fileno(), lock_fd, *terminal.descriptors)
                serve(requests, lock_fd, terminal)
            finally:
                os._exit(0)

    def poll(self) -> None:
        """Never report its end, because no other template could take its place."""

    def wait(self) -> None:
        os.waitpid(self.pid, 0)


class Templates:
    """A plain template, and for fresh tasks that are known to import PyTorch, one that has done so."""

    def __init__(self, environ: Mapping[str, str], lock_fd: int, surroundings: Surroundings) -> None:
        self._environ = environ
        self._start = partial(Template, lock_fd=lock_fd, surroundings=surroundings)
        self._plain = self._start(environ)
        self._with_torch: dict[tuple[tuple[str, str], ...], Template] = {}  # By the variables read at import
        self._closed: list[Template] = []
        self._torch_functions: FIFOCache[str, None] = FIFOCache(_MOST_FUNCTIONS)

    def plain(self) -> Template:
        if self._plain.process.poll() is not None:
            self._plain.close()
            self._plain = self._start(self._environ)
        return self._plain

    def note_torch(self, function_id: str) -> None:
        self._torch_functions[function_id] = None

    def with_torch(self, function_id: str, env: Mapping[str, str]) -> Template | None:
        """Return a template with PyTorch, which may still be importing. One that is not `usable` stays so."""
        if function_id not in self._torch_functions:
            return None
        key = tuple(env.items())
        if key not in self._with_torch:
            self._with_torch[key] = self._start({**self._environ, **env}, with_torch=True)
        return self._with_torch[key]

    def close_unused(self, since: float) -> None:
        for key, template in list(self._with_torch.items()):
            if template.last_used <= since and template.usable.done():
                self._closed.append(self._with_torch.pop(key))
                template.close()
        self._closed = [template for template in self._closed if template.process.poll() is None]

    async def close(self, *, wait: bool) -> None:
        templates = [self._plain, *self._with_torch.values()]
        for template in templates:
            if not template.usable.done() and template is not self._plain:
                tree.send([template.process.pid], signal.SIGKILL)  # It is still importing, so it has no keepers.
            template.close()
        for template in [*templates, *self._closed] if wait else ():
            await asyncio.to_thread(template.process.wait)


def size_of(call: Call, arguments: Sequence[wire.Buffer]) -> int:
    return len(call.function) + len(call.submission.state if call.submission else b"") + sum(map(len, arguments))


class Runner:
    """One runner, with all that it starts."""

    def __init__(self, template: Template, launch: Launch, gpus: frozenset[str]) -> None:
        self.launch = launch
        self.gpus = gpus
        self.pids: messages.Started | None = None
        self.own_stop: messages.Stopping | None = None
        self.stopped_loading = False  # That stop came in a resident's constructor.
        self.ended: messages.Ended | None = None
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
        self._events: dict[int, bytes] = {}  # As far as they have come, by sender
        self._output = Printed(0, b"", False, b"", b"")  # The end of it
        self._stack: asyncio.Future[str] | None = None
        self.tasks_run = 0
        self.cpu_time = 0.0  # Of those tasks
        self._loop = asyncio.get_running_loop()
        self.gone: asyncio.Future[None] = self._loop.create_future()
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
        """Send what the runner does not have yet. Return its answer, or None if it ended without giving one."""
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
        """Leave a call for the runner to start once its present one succeeds. A large one must be in a parcel."""
        if parcel:
            return not self.ending and bool(socket.send_fds(self._mailbox, [b"parcel"], [parcel.fileno()]))
        if size_of(call, arguments) > wire.LARGE:
            return False
        letter = pickle.dumps((call, [bytearray(buffer) for buffer in arguments]))
        return len(letter) <= wire.LARGE and not self.ending and bool(self._mailbox.send(letter))

    def unpost(self) -> bool:
        """Take the posted call back. Return False if the runner has taken it already."""
        return self.gone.done() or bool(wire.take_from(self._mailbox))

    def close(self) -> None:
        """Close the channel, once the runner is gone and nobody awaits an answer that it sent before."""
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
        """Return the stack of the runner's main thread as faulthandler writes it, or nothing if it gives none."""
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
            case messages.Reached() | messages.Exited():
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
