"""The templates that a worker forks its runners from."""

import asyncio
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from cachetools import FIFOCache

from gpulease._model.messages import Launch

_HOME = str(Path(__file__).parents[3])
_START = f"import sys; sys.path.append({_HOME!r}); from gpulease._host.child.template import main; main()"
_MOST_FUNCTIONS = 1000


class Template:
    def __init__(self, environ: Mapping[str, str], lock_fd: int, *, with_torch: bool = False) -> None:
        self.last_used = time.monotonic()
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        arguments = [str(theirs.fileno()), str(lock_fd), *(sys.path if with_torch else ())]
        with theirs:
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
        """It exits once its keepers have."""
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


class Templates:
    """A plain one, and for fresh tasks that are known to import PyTorch, one that has done so."""

    def __init__(self, environ: Mapping[str, str], lock_fd: int) -> None:
        self._environ, self._lock_fd = environ, lock_fd
        self._plain = Template(environ, lock_fd)
        self._with_torch: dict[tuple[tuple[str, str], ...], Template] = {}  # By the variables read at import
        self._closed: list[Template] = []
        self._torch_functions: FIFOCache[str, None] = FIFOCache(_MOST_FUNCTIONS)

    def plain(self) -> Template:
        if self._plain.process.poll() is not None:
            self._plain.close()
            self._plain = Template(self._environ, self._lock_fd)
        return self._plain

    def note_torch(self, function_id: str) -> None:
        self._torch_functions[function_id] = None

    def with_torch(self, function_id: str, env: Mapping[str, str]) -> Template | None:
        """It may still be importing. If it turns out not to be `usable`, it stays so."""
        if function_id not in self._torch_functions:
            return None
        key = tuple(env.items())
        if key not in self._with_torch:
            self._with_torch[key] = Template({**self._environ, **env}, self._lock_fd, with_torch=True)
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
                template.process.kill()  # It is still importing, so it has no keepers.
            template.close()
        for template in [*templates, *self._closed] if wait else ():
            await asyncio.to_thread(template.process.wait)
