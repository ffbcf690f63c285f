"""Running one shell command and collecting its output in bounded memory."""

import errno
import fcntl
import os
import select
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from gpulease._host.child import failures
from gpulease._host.child.current import lease_if_any
from gpulease._host.child.leftovers import left_processes
from gpulease._host.child.lines import WholeLines, rank_label
from gpulease._host.child.site import gpulease_hook
from gpulease._host.child.srun import path_with_srun
from gpulease._host.child.submitter import Submitter
from gpulease._model.errors import CommandFailedError, GPULeaseError
from gpulease._model.lease import Usage
from gpulease._model.variables import RESTARTS_VARIABLE, SET_BY_LEASE

KEPT_BYTES = 16 << 20  # Of each stream, from its end
TAIL_BYTES = 4000
NEXT_TRY = b"\n--- gpulease: next try ---\n"
COMMANDS_BYTE = 1  # Of a lock file
_LINGER = 0.2  # How long output is still read after the shell exits, as from `cmd > >(tee log)`
_BACKGROUND_PATIENCE = 2  # For helpers that end by themselves soon after their program, as loggers do
_POLL_MS = 50


@dataclass
class CommandResult:
    """What a command that succeeded gives."""

    returncode: int
    stdout: str
    stderr: str
    usage: Usage


@dataclass
class Supervision:
    """How a runner takes part in the commands that it runs."""

    is_stopping: Callable[[], bool] = bool  # The command has been told to end, and may be writing a checkpoint
    on_output: Callable[[int, bytes], None] = field(default=lambda stream, data: None)
    peak_memory: int = 0


supervision = Supervision()


class LogFullError(GPULeaseError):
    """The disk has no room for a command's log."""


class BatchJob(NamedTuple):
    """What a job of `gpulease run` has more than other commands. It fails if it leaves work in the background."""

    text: str | None = None  # To show in place of the command
    script: str | None = None  # Its $0
    set_up: str = ""
    submitter: Submitter | None = None
    earlier_tries: int = 0  # On other clusters


@dataclass(frozen=True)
class ShellCommand:
    """A command, ready to be called."""

    command: str | tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    caller_cwd: str | None = None  # Used in place of `cwd` on hosts that have it
    log: str | None = None  # Both streams go here instead of into the result
    lock_file: str | None = None  # Locked while the command runs
    shipment: tuple[str, bytes, bytes] | None = None  # Its files, which the worker moves
    batch: BatchJob | None = None

    def __call__(self) -> CommandResult:
        if self.shipment and lease_if_any():
            raise GPULeaseError("A command with inputs or outputs must be submitted itself, not called by a task.")
        started = time.monotonic()
        with ExitStack() as stack:
            if self.lock_file:
                with suppress(OSError):  # If the folder is gone, the log says so.
                    fcntl.lockf(stack.enter_context(open(self.lock_file, "rb")), fcntl.LOCK_SH, 1, COMMANDS_BYTE)
            log = stack.enter_context(_open_log(self.log)) if self.log else None
            process = stack.enter_context(self._start())
            try:
                stdout, stderr = _collect(process, log, _BACKGROUND_PATIENCE if self.batch else _LINGER)
                _, status, used = os.wait4(process.pid, 0)
            except BaseException:
                process.kill()
                raise
            code = process.returncode = os.waitstatus_to_exitcode(status)
            hint = failures.hint_for(stdout[-TAIL_BYTES:] + stderr[-TAIL_BYTES:]) if code else ""
            reason = describe_exit(code) if code else _unfinished_background() if self.batch else ""
            if hint and log:
                log(f"{hint}\n".encode())
        supervision.peak_memory = used.ru_maxrss * 1024
        usage = Usage(time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
        if not reason:
            return CommandResult(0, "" if log else stdout, stderr, usage)
        output = last_lines(stderr or stdout)
        message = f"The command {reason}: {self.describe()}"
        error = CommandFailedError(f"{message}\n{output}\n{hint}".rstrip(), code, stdout, stderr)
        error.usage, error.reason = usage, reason
        raise error

    def describe(self) -> str:
        text = self.command if isinstance(self.command, str) else " ".join(self.command)
        text = (self.batch and self.batch.text) or text
        return text if len(text) <= 300 else f"{text[:300]}..."

    def _start(self) -> subprocess.Popen[bytes]:
        arguments = [find_shell(), "-c", self.command] if isinstance(self.command, str) else list(self.command)
        leased = lease_if_any() is not None
        env = {name: value for name, value in self.env.items() if not (leased and name in SET_BY_LEASE)}
        if leased and "PYTHONPATH" in env:
            env["PYTHONPATH"] = gpulease_hook.python_path(env["PYTHONPATH"])
        submitter = self.batch.submitter if self.batch else None
        inherited = submitter.environment() if submitter else os.environ
        if leased:
            env |= path_with_srun(" ".join([*arguments, self.batch.set_up if self.batch else ""]), {**inherited, **env})
        if self.batch:
            if self.batch.set_up:  # It may hold secrets, and every user can read a process's arguments.
                env["GPULEASE_SET_UP"] = self.batch.set_up
                arguments[-1] = f'eval "$GPULEASE_SET_UP"; unset GPULEASE_SET_UP; {arguments[-1]}'
            if self.batch.earlier_tries:
                env[RESTARTS_VARIABLE] = str(int(os.environ.get(RESTARTS_VARIABLE, 0)) + self.batch.earlier_tries)
            arguments += filter(None, [self.batch.script])
            env.setdefault("PYTHONUNBUFFERED", inherited.get("PYTHONUNBUFFERED", "1"))  # So that its log keeps up
        cwd = self.cwd or (self.caller_cwd if self.caller_cwd and os.path.isdir(self.caller_cwd) else None)
        try:
            return subprocess.Popen(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if self.log else subprocess.PIPE,
                env={**inherited, **env} if env else None,
                umask=submitter.umask if submitter else -1,
                cwd=cwd,
                process_group=0 if leased else None,  # So that `kill 0` in a script spares the runner
            )
        except OSError as error:
            reason = f"could not start ({error.strerror}: {error.filename}): {self.describe()}"
            failure = CommandFailedError.about("The command", reason)
            failure.returncode = 127 if isinstance(error, FileNotFoundError) else 126
            raise failure from None


def _unfinished_background() -> str:
    give_up = time.monotonic() + _BACKGROUND_PATIENCE
    while names := left_processes():
        if time.monotonic() > give_up:
            return f"left {names[0]} running in the background, which was killed. End the job with 'wait'."
        time.sleep(_POLL_MS / 1000)
    return ""


@cache
def find_shell() -> str:
    return shutil.which("bash") or "/bin/sh"


@contextmanager
def _open_log(path: str) -> Iterator[Callable[[bytes], None]]:
    def failure(error: OSError) -> GPULeaseError:
        kind = LogFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else GPULeaseError
        return kind(f"Cannot write the log {path}: {error.strerror}. The command was stopped.")

    group = lease.group if (lease := lease_if_any()) else None
    lines = WholeLines(rank_label(group.rank)) if group else None

    def write(data: bytes) -> None:
        data = lines.feed(data) if lines else data
        try:
            while data:
                data = data[os.write(fd, data) :]
        except OSError as error:
            raise failure(error) from None

    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    except OSError as error:
        raise failure(error) from None
    try:
        if os.fstat(fd).st_size and not group:  # Ranks share one log.
            write(NEXT_TRY)
        yield write
        write(b"")
    finally:
        os.close(fd)


def _collect(process: subprocess.Popen[bytes], log: Callable[[bytes], None] | None, linger: float) -> tuple[str, str]:
    """Read until the pipes close, or the shell has exited and only what it left running holds them."""
    kept = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr) if pipe}
    limit = TAIL_BYTES if log else KEPT_BYTES
    poller = select.poll()
    for fd in kept:
        poller.register(fd, select.POLLIN)
    open_pipes, exited_at = len(kept), None
    while open_pipes:
        for fd, _ in poller.poll(_POLL_MS):
            if not (data := os.read(fd, 1 << 16)):
                poller.unregister(fd)
                open_pipes -= 1
                continue
            if log:
                log(data)
            kept[fd] += data
            del kept[fd][: -limit - 1]
            supervision.on_output(1 + list(kept).index(fd), data)
        if exited_at is None:
            if open_pipes and os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                exited_at = time.monotonic()
        elif time.monotonic() > exited_at + linger and not supervision.is_stopping():
            break
    texts = [
        "[earlier output dropped]\n" * (len(data) > limit) + data[-limit:].decode(errors="replace")
        for data in kept.values()
    ]
    return texts[0], "".join(texts[1:])


def add_to_log(path: str, line: str) -> None:
    """On a line of its own. A log that is full or gone is reported by its command."""
    with suppress(OSError), open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 1))
        start = "" if log.read(1) in (b"", b"\n") else "\n"
        log.write(f"{start}{line}\n".encode(errors="replace"))


def read_tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
            return log.read(TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""


def last_lines(output: str, count: int = 20) -> str:
    """The end of some output, with each progress bar in its final state."""
    lines = output[-TAIL_BYTES:].rstrip().split("\n")[-count:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"
