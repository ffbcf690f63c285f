"""The bash that runs a script's set-up, and the line to it."""

from __future__ import annotations

import codecs
import fcntl
import os
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from gpulease._model.errors import InputError

MOST_SECONDS = 600
_LONG = 10
_FIRST_DESCRIPTOR = 100  # Scripts use the low ones themselves.
_TOO_OLD = (
    'if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 404)); then echo "A script needs bash 4.4 or newer."; exit 2; fi'
)


class Ended(Exception):
    """Bash has exited, and all that it said has been read."""


class Bash:
    def __init__(self, show: Callable[[str], object]) -> None:
        self._show, self._stack = show, ExitStack()
        self._fields: deque[str] = deque()
        self._partial: list[bytes] = []
        self._names: dict[str, str] = {}  # The user's name for each file of ours
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._began, self._said_long = time.monotonic(), False

    def __enter__(self) -> Bash:
        self._folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="gpulease-")))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def store(self, code: bytes, name: str) -> str:
        path = self._folder / f"{len(self._names)}.sh"
        path.write_bytes(code)
        self._names[str(path)] = name
        return str(path)

    def start(self, code: bytes, name: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        if not (bash := shutil.which("bash")):
            raise InputError("A script needs bash, which is not on the PATH. Install it, or list only commands.")
        (self._events, events), (answers, self._answers), (self._output, output) = os.pipe(), os.pipe(), os.pipe()
        theirs = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR) for fd in (events, answers)]
        for fd in (self._events, self._answers, self._output):
            self._stack.callback(os.close, fd)
        recorder, script = Path(__file__).with_name("recorder.bash"), self.store(code, name)
        lines = [_TOO_OLD, f"__gl_events={theirs[0]} __gl_answers={theirs[1]}", f". {shlex.quote(str(recorder))}"]
        command = [bash, "-c", "\n".join([*lines, "__gl_dump", f". {shlex.quote(script)}"]), name, *arguments]
        try:
            self._process = subprocess.Popen(
                command, env=env, stdout=output, stderr=output, pass_fds=theirs, start_new_session=True
            )
        finally:
            for fd in (events, answers, output, *theirs):
                os.close(fd)
        self._stack.callback(self._kill)
        self._poller = select.poll()
        for fd in (self._events, self._output):
            self._poller.register(fd, select.POLLIN)

    def field(self) -> str:
        while not self._fields:
            self._read()
        return self._fields.popleft()

    def event(self) -> list[str]:
        count = int(self.field())
        while len(self._fields) < count:
            self._read()
        return [self._fields.popleft() for _ in range(count)]

    def answer(self, code: str) -> None:
        with suppress(BrokenPipeError), open(self._answers, "wb", closefd=False) as pipe:
            pipe.write(os.fsencode(code) + b"\0")

    @property
    def status(self) -> int:
        return self._process.wait()

    def _read(self) -> None:
        # Not until the pipes close: a daemon that set-up starts may hold them.
        had_exited = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ready = self._poller.poll(0 if had_exited else 20)
        if had_exited and not ready:
            self._kill()
            raise Ended
        for fd, _ in ready:
            if not (data := os.read(fd, 1 << 16)):
                self._poller.unregister(fd)
            elif fd == self._output:
                self._pass_on(data)
            else:
                whole, end, rest = data.rpartition(b"\0")
                if end:
                    self._fields += os.fsdecode(b"".join([*self._partial, whole])).split("\0")
                    self._partial.clear()
                self._partial.append(rest)
        if (seconds := time.monotonic() - self._began) > MOST_SECONDS:
            raise InputError(
                f"Its set-up has not ended in {MOST_SECONDS // 60} minutes. Move what takes long into a job."
            )
        if seconds > _LONG and not self._said_long:
            self._said_long = True
            self._show("The script's set-up is still running. No job starts before it has ended.\n")

    def _pass_on(self, data: bytes) -> None:
        text = self._decode(data)
        if str(self._folder) in text:
            for path, name in self._names.items():
                text = text.replace(path, name)
        self._show(text)

    def _kill(self) -> None:
        if self._process.returncode is None:  # Until it is reaped, its id is still ours.
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
