"""One ssh connection to a host's gpulease. Each side writes lines of JSON, so no credential is in a command line."""

import asyncio
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from distributed.comm import get_address_host_port

from gpulease import __version__
from gpulease._dask.deploy.launcher import until
from gpulease._model.errors import ClusterError

MARK = "gpulease-ssh "  # Starts each of its lines, among whatever the host's shell prints
_NOT_INSTALLED = 127
_SSH_FAILED = 255
_CONNECT_TIMEOUT = 10  # Seconds
_LINES_KEPT = 3
# For any login shell, so it is one line, with no single quote and no exclamation mark.
_FIND_GPULEASE = (
    'if [ -x "$1" ] && "$1" -P -m gpulease --version 2>/dev/null </dev/null; '
    'then exec "$1" -P -m gpulease _ssh; fi; '
    "PATH=$PATH:$HOME/.local/bin; command -v gpulease >/dev/null || exit 127; "
    "gpulease --version </dev/null; exec gpulease _ssh"
)
_REFUSED = "Permission denied|Too many authentication"
_REMEDIES = {
    "Host key verification failed|IDENTIFICATION HAS CHANGED": "Run `ssh {0}` once yourself, to check its key.",
    _REFUSED: "ssh must need no password: run `ssh-copy-id {0}`, or `ssh-add` if your key has a passphrase.",
    "Could not resolve": "Check its spelling, or name it in ~/.ssh/config.",
}


class LoginRefusedError(ClusterError):
    """Trying again soon is of no use, and may get this machine banned."""


class Tunnel(NamedTuple):
    """A port of the host that ssh leads to the scheduler."""

    port: int
    to: str


def is_this_host(name: str) -> bool:
    return name.lower() in ("localhost", socket.gethostname().lower(), socket.gethostname().lower().partition(".")[0])


async def why_unreachable(address: str) -> str:
    """Return why no connection to a worker's address can be made, or ""."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(*get_address_host_port(address))
    except OSError as error:
        return os.strerror(error.errno) if error.errno else "no answer"
    writer.close()
    return ""


def _command(name: str, silence: float, tunnel: Tunnel | None) -> list[str]:
    if is_this_host(name):  # Few have a key for their own machine.
        return [sys.executable, "-P", "-m", "gpulease", "_ssh"]
    options = ["BatchMode=yes", f"ConnectTimeout={_CONNECT_TIMEOUT}", "RemoteCommand=none", "PermitLocalCommand=no"]
    options += [f"ServerAliveInterval={max(1, round(silence / 4))}", "ServerAliveCountMax=4"]
    options += ["ControlMaster=no"]  # The user's other sessions must not hang on ours.
    forwarding = ["-R", f"127.0.0.1:{tunnel.port}:{tunnel.to}"] if tunnel else ["-o", "ClearAllForwardings=yes"]
    remote = shlex.join(["sh", "-c", _FIND_GPULEASE, "sh", sys.executable])
    return ["ssh", "-T", "-x", *(f"-o{each}" for each in options), *forwarding, "--", name, remote]


class Connection:
    """It needs no thread, because clusters are also closed at exit, when none can be started."""

    def __init__(self, name: str, silence: float, tunnel: Tunnel | None = None) -> None:
        """Connect. After `silence` seconds with no answer, ssh gives up."""
        self.shows_output = False  # What its tasks print is printed here.
        self._name = name
        self._is_asking = False
        self._answers: deque[Any] = deque()
        self._unfinished: dict[int, bytes] = {}  # A line, by descriptor
        self._errors: deque[str] = deque(maxlen=_LINES_KEPT)
        self._version = ""
        self._has_answered = False
        self._one_at_a_time = asyncio.Lock()
        self._input, theirs = socket.socketpair()
        self._input.setblocking(False)
        try:
            with theirs:
                # In a session of its own, so that it has no terminal to ask on, and Ctrl-C leaves it to us.
                self._process = subprocess.Popen(
                    _command(name, silence, tunnel),
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env={name: value for name, value in os.environ.items() if name != "SSH_CONNECTION"},
                    start_new_session=True,
                )
        except OSError as error:
            self._input.close()
            raise ClusterError(f"ssh cannot be run here ({error.strerror}). Install OpenSSH's client.") from None
        self._pipes = [pipe for pipe in (self._process.stdout, self._process.stderr) if pipe]
        for pipe in self._pipes:
            os.set_blocking(pipe.fileno(), False)
            asyncio.get_running_loop().add_reader(pipe, self._read, pipe.fileno())

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    async def ask(self, patience: float, question: str, **arguments: Any) -> Any:
        """Return the host's answer. Raise `ClusterError` with the cause and the remedy if it gives none."""
        async with self._one_at_a_time:
            self._is_asking = True
            with suppress(OSError):
                line = json.dumps([question, arguments]).encode() + b"\n"
                async with asyncio.timeout(patience):
                    await asyncio.get_running_loop().sock_sendall(self._input, line)
            if not await until(lambda: self._answers or self.has_ended, patience):
                raise ClusterError(f"it has not answered in {patience:g} s. See whether `ssh {self._name}` works.")
            for pipe in self._pipes:
                while not self._answers and self._read(pipe.fileno()):  # Its last words
                    pass
            if not self._answers:
                raise self.why_ended()
            self._is_asking = False
            problem, answer = self._answers.popleft()
        if problem:
            raise ClusterError(problem)
        return answer

    def why_ended(self) -> ClusterError:
        code = self._process.returncode
        said = " ".join(self._errors).rstrip(".") or f"exit status {code}"
        if self._has_answered:
            return ClusterError(f"the connection has ended ({said}).")
        if code == _SSH_FAILED:
            found = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, said))
            remedy = next(found, "See whether it is up, and whether `ssh {0}` works.").format(self._name)
            kind = LoginRefusedError if re.search(_REFUSED, said) else ClusterError
            return kind(f"it cannot be reached ({said}). {remedy}")
        if code == _NOT_INSTALLED:
            return ClusterError(f"it has no gpulease. Install it there in {sys.prefix}, or on the PATH that ssh gives.")
        if self._version and self._version != __version__:
            return ClusterError(f"it has gpulease {self._version}, and this is {__version__}. Install the same there.")
        return ClusterError(f"gpulease could not start there ({said}). Try `ssh {self._name} gpulease doctor`.")

    async def close(self, patience: float) -> None:
        """Hang up, at which the host stops its tasks and clears up."""
        with suppress(OSError):
            self._input.shutdown(socket.SHUT_WR)  # Not just close(): a child that the user forked may hold a copy.
        try:
            await until(lambda: self.has_ended, patience)
        finally:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.1)
            self._input.close()
            while self._pipes:
                pipe = self._pipes.pop()
                asyncio.get_running_loop().remove_reader(pipe)
                pipe.close()

    def _read(self, fd: int) -> bool:
        try:
            data = os.read(fd, 1 << 16)
        except BlockingIOError:
            return False
        if not data:
            asyncio.get_running_loop().remove_reader(fd)
        *lines, rest = (self._unfinished.get(fd, b"") + data).split(b"\n")
        self._unfinished[fd] = rest[-(1 << 16) :]
        for line in lines:
            self._hear(line.decode(errors="replace"), is_error=fd != self._pipes[0].fileno())
        return bool(data)

    def _hear(self, line: str, *, is_error: bool) -> None:
        if self._is_asking and MARK in line:
            with suppress(ValueError):
                self._answers.append(json.loads(line.partition(MARK)[2]))
                self._has_answered = True
                self._errors.clear()
                return
        if is_error and line.strip():
            self._errors.append(line.strip()[:300])
        elif not self._has_answered and (found := re.search(r"gpulease (\d\S*)$", line)):
            self._version = found[1]
        if self.shows_output and self._has_answered:
            with suppress(OSError, ValueError):
                print(line, file=sys.stderr if is_error else sys.stdout, flush=True)
