"""The worker's handles on the templates that its runners are forked from."""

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
from functools import partial
from pathlib import Path
from typing import NamedTuple

from cachetools import FIFOCache

from gpulease._host.child import tree
from gpulease._host.child.template import serve
from gpulease._host.child.terminal import Terminal

_HOME = str(Path(__file__).parents[3])
_MAIN = "gpulease._host.child.template"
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
    template: str = _MAIN  # The module whose `main` is the template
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
        start = f"import sys; sys.path.append({_HOME!r}); from {surroundings.template} import main; main()"
        self.process: subprocess.Popen[bytes] | _Fork
        with theirs:
            if surroundings.terminal:
                self.process = _Fork(theirs, lock_fd, surroundings.terminal)
            else:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", start, *arguments],
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), lock_fd),
                    start_new_session=True,  # Ctrl-C is for the user's program to act on.
                )
        loop = asyncio.get_running_loop()
        self.usable: asyncio.Future[bool] = loop.create_future()
        loop.add_reader(self._requests, self._hear_greeting)

    def fork(self, launch: object, fds: Sequence[int]) -> None:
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
