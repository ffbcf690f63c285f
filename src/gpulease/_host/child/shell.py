"""Running one shell command in its submitter's environment, and collecting its output in bounded memory."""

import os
import re
import select
import shutil
import signal
import subprocess
import time
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.current import lease_if_any
from gpulease._host.child.lines import WholeLines, rank_label
from gpulease._host.child.log import Log, LossyLog
from gpulease._host.child.ports import reserve_free_port, wait_for_port
from gpulease._host.child.shell_answers import answering
from gpulease._host.child.shell_files import record_shell_files
from gpulease._host.child.site import gpulease_hook, gpulease_snapshot, gpulease_watch
from gpulease._host.child.submitter import Snapshot, Submitter
from gpulease._host.file_locks import SHARED, hold_lock
from gpulease._model.errors import CommandFailedError, GPULeaseError
from gpulease._model.events import JobName
from gpulease._model.lease import (
    RESTARTS_VARIABLE,
    SET_BY_LEASE,
    Usage,
)
from gpulease._model.text import plural

KEPT_BYTES = 16 << 20  # Of each stream, from its end
TAIL_BYTES = 4000
NOT_STARTED = "was not started, because too many jobs had failed"
COMMANDS_BYTE = 1  # Of a lock file
_LINGER = 0.2  # How long output is still read after the shell exits, as from `cmd > >(tee log)`
BACKGROUND_PATIENCE = 2  # For helpers that end by themselves soon after their program, as loggers do
_POLL_MS = 50
_SHIMS = os.path.join(os.path.dirname(__file__), "bin")
_SRUN = re.compile(r"\bsrun\b")
_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)(( driver)? error:|\]:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|Cuda failure (2 )?'out of memory'"
    r"|CU\w+_STATUS_(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED"
    r"|(cuda|hip)Error(MemoryAllocation|OutOfMemory)|OOM when allocating|Dst tensor is not initialized"
    r"|RESOURCE_EXHAUSTED.*(memory|allocat)|Out of memory allocating|ResourceExhaustedError"
    r"|torch\.(cuda\.)?OutOfMemoryError"
)
# Any error of the CUDA runtime counts: most are sticky, and a new process costs less than a wrong guess.
_CUDA_ERROR = re.compile(
    r"(CUDA|HIP)( driver)? error|Triton Error \[|CUDA_ERROR_|cudaError[A-Z]|hipError[A-Z]|CU\w+_STATUS_"
    r"|AcceleratorError|illegal memory access|device-side assert|unspecified launch failure|misaligned address"
)


@dataclass
class CommandResult:
    """What a command that succeeded gives."""

    __module__ = "gpulease"
    returncode: int
    stdout: str
    stderr: str
    usage: Usage


@dataclass
class Supervision:
    """How a runner takes part in the commands that it runs."""

    is_stopping: Callable[[], bool] = bool  # The command has been told to end, and may be writing a checkpoint
    on_output: Callable[[int, bytes], None] = lambda stream, data: None
    left_processes: Callable[[], list[str]] = list
    peak_memory: int = 0


supervision = Supervision()


class JobIdentity(NamedTuple):
    """Which job of the queue a command is."""

    id: int
    round: int
    submitted: float  # A new list of jobs uses the ids again.


class FailureLimit(NamedTuple):
    """A folder with a file for each failed job, since the next job starts before the engine hears of a failure."""

    path: str  # This job's file
    most: int
    retries: int

    def is_reached(self) -> bool:
        with suppress(OSError):
            return len(set(os.listdir(os.path.dirname(self.path))) - {os.path.basename(self.path)}) >= self.most
        return False

    def count_failure(self) -> None:
        if int(os.environ.get(RESTARTS_VARIABLE, 0)) >= self.retries:
            with suppress(OSError):
                Path(self.path).touch()


class BatchJob(NamedTuple):
    """What a job of `gpulease run` has more than other commands. It fails if it leaves work in the background."""

    text: str | None = None  # To show in place of the command
    script: str | None = None  # Its $0
    set_up: str = ""
    submitter: Submitter | None = None
    earlier_tries: int = 0  # On other clusters
    queued: JobIdentity | None = None
    watch: str = ""  # As `gpulease_watch.Recorder` takes it, but for the time of its start
    ports: tuple[str, ...] = ()  # It must wait for its turn on these, as only its host can tell.
    limit: FailureLimit | None = None
    name: JobName | None = None
    snapshot: Snapshot | None = None
    needs_folder: bool = False  # It has no inputs and outputs that would travel.


@dataclass(frozen=True)
class ShellCommand:
    """A command, ready to be called."""

    __module__ = "gpulease"
    command: str | tuple[str, ...]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    caller_cwd: str | None = None  # Used in place of `cwd` on hosts that have it
    log: str | None = None  # Both streams go here instead of into the result
    lock_file: str | None = None  # Locked while the command runs
    shipment: tuple[str, bytes, bytes] | None = None  # Its files, which the worker moves
    batch: BatchJob | None = None

    @property
    def job(self) -> JobName | None:
        return self.batch.name if self.batch else None

    @property
    def needed_folder(self) -> str:
        """The submitter's folder, if a host that does not share it cannot give the right result."""
        return (self.caller_cwd or "") if self.batch and self.batch.needs_folder else ""

    def __call__(self) -> CommandResult:
        if self.shipment and lease_if_any():
            raise GPULeaseError("A command with inputs or outputs must be submitted itself, not called by a task.")
        started = time.monotonic()
        with ExitStack() as stack:
            if self.lock_file:
                with suppress(OSError):  # If the folder is gone, the log says so.
                    stack.enter_context(hold_lock(Path(self.lock_file), COMMANDS_BYTE, SHARED))
            kind = LossyLog if self.batch and self.batch.queued else Log
            log = stack.enter_context(writing(kind(self.log))) if self.log else None
            for port in self.batch.ports if self.batch and log else ():
                if holder := wait_for_port(port, lambda text: log and log(text.encode()), supervision.is_stopping):
                    stack.enter_context(holder)
            process = stack.enter_context(self.start(stack))
            try:
                stdout, stderr = _collect(process, log, BACKGROUND_PATIENCE if self.batch else _LINGER)
                _, status, used = os.wait4(process.pid, 0)
            except BaseException:
                process.kill()
                raise
            code = process.returncode = os.waitstatus_to_exitcode(status)
            hint = hint_for(stdout[-TAIL_BYTES:] + stderr[-TAIL_BYTES:]) if code else ""
            reason = describe_exit(code) if code else _unfinished_background() if self.batch else ""
            if hint and log:
                log(f"{hint}\n".encode())
        supervision.peak_memory = used.ru_maxrss * 1024
        usage = Usage(time.monotonic() - started, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024)
        if not reason:
            return CommandResult(0, "" if log else stdout, stderr, usage)
        if not supervision.is_stopping():
            self.count_failure()
        error = self.failure(reason, code, stdout, stderr, hint)
        error.usage = usage
        raise error

    def failure(self, reason: str, code: int, stdout: str, stderr: str = "", hint: str = "") -> CommandFailedError:
        message = f"The command {reason}: {self.describe()}\n{last_lines(stderr or stdout)}\n{hint}"
        error = CommandFailedError(message.rstrip(), code, stdout, stderr)
        error.reason = reason
        return error

    def count_failure(self) -> None:
        if self.batch and self.batch.limit:
            self.batch.limit.count_failure()

    def describe(self) -> str:
        text = self.command if isinstance(self.command, str) else " ".join(self.command)
        text = (self.batch and self.batch.text) or text
        return text if len(text) <= 300 else f"{text[:300]}..."

    def start(
        self,
        stack: ExitStack,
        stdin: int = subprocess.DEVNULL,
        stdout: int = subprocess.PIPE,
        pass_fds: Sequence[int] = (),
    ) -> subprocess.Popen[bytes]:
        """Start the command. Its $GPULEASE_PORT is its own until `stack` closes."""
        if self.batch and self.batch.limit and self.batch.limit.is_reached():
            raise CommandFailedError.about("The command", NOT_STARTED)
        arguments = [find_shell(), "-c", self.command] if isinstance(self.command, str) else list(self.command)
        leased = lease_if_any() is not None
        env = {name: value for name, value in self.env.items() if not (leased and name in SET_BY_LEASE)}
        if leased and "PYTHONPATH" in env:
            env["PYTHONPATH"] = gpulease_hook.python_path(env["PYTHONPATH"])
        submitter = self.batch.submitter if self.batch else None
        inherited = submitter.environment() if submitter else os.environ
        if leased:
            env |= path_with_srun(" ".join([*arguments, self.batch.set_up if self.batch else ""]), {**inherited, **env})
        if leased and (reserved := reserve_free_port()):
            env[gpulease_hook.PORT_VARIABLE] = str(reserved[0])
            stack.enter_context(reserved[1])
        cwd = self.cwd or (self.caller_cwd if self.caller_cwd and os.path.isdir(self.caller_cwd) else None)
        if self.batch:
            set_up = self.batch.set_up
            if self.batch.watch:
                env[gpulease_hook.WATCH_VARIABLE] = f"{time.time()} {self.batch.watch}"
                terms = gpulease_watch.Terms(env[gpulease_hook.WATCH_VARIABLE])
                if terms.rivals:
                    stack.enter_context(answering(terms))
                text = f"{set_up}\n{self.command}"
                set_up = record_shell_files(terms, text, cwd or os.getcwd(), ChainMap(env, inherited)) + set_up
            if set_up:  # It may hold secrets, and every user can read a process's arguments.
                env["GPULEASE_SET_UP"] = set_up
                arguments[-1] = f'eval "$GPULEASE_SET_UP"; unset GPULEASE_SET_UP; {arguments[-1]}'
            if self.batch.earlier_tries:
                env[RESTARTS_VARIABLE] = str(int(os.environ.get(RESTARTS_VARIABLE, 0)) + self.batch.earlier_tries)
            arguments += filter(None, [self.batch.script])
            env.setdefault("PYTHONUNBUFFERED", inherited.get("PYTHONUNBUFFERED", "1"))  # So that its log keeps up
            if self.batch.snapshot:
                env |= self.batch.snapshot.variables(inherited)
                arguments = [env[gpulease_snapshot.HELPER_VARIABLE], "job", *arguments]
        try:
            return subprocess.Popen(
                arguments,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.STDOUT if self.log else subprocess.PIPE,
                env={**inherited, **env} if env else None,
                umask=submitter.umask if submitter else -1,
                preexec_fn=submitter.limits.prepare() if submitter and submitter.limits else None,
                pass_fds=pass_fds,
                cwd=cwd,
                process_group=0 if leased else None,  # So that `kill 0` in a script spares the runner
            )
        except OSError as error:
            reason = f"could not start ({error.strerror}: {error.filename}): {self.describe()}"
            failure = CommandFailedError.about("The command", reason)
            failure.returncode = 127 if isinstance(error, FileNotFoundError) else 126
            raise failure from None


def path_with_srun(command: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Return a PATH whose `srun` stays on the lease. Not every job gets one: libraries take it for a sign of Slurm."""
    if "SLURM_JOB_ID" in environ or "SLURM_SUBMIT_DIR" in environ or _SRUN.search(command):
        return {"PATH": os.pathsep.join([_SHIMS, environ.get("PATH", os.defpath)])}
    return {}


def left_running(name: str) -> str:
    return f"left {name} running in the background, which was killed. End the job with 'wait'."


def _unfinished_background() -> str:
    began = time.monotonic()
    while names := supervision.left_processes():
        if (waited := time.monotonic() - began) > BACKGROUND_PATIENCE:
            return left_running(names[0])
        time.sleep(min(waited + 0.001, _POLL_MS / 1000))
    return ""


@cache
def find_shell() -> str:
    return shutil.which("bash") or "/bin/sh"


@contextmanager
def writing(log: Log) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that writes this try's output, and close the log afterwards. Ranks share one log."""
    group = lease.group if (lease := lease_if_any()) else None
    lines = WholeLines(rank_label(group.rank)) if group else None

    def write(data: bytes) -> None:
        log.write(lines.feed(data) if lines else data)

    with closing(log):
        if not group:
            log.separate_from_earlier_try()
        write(b"")
        yield write
        write(b"")


def _collect(process: subprocess.Popen[bytes], log: Callable[[bytes], None] | None, linger: float) -> tuple[str, str]:
    """Read until the pipes close, or the shell has exited and only what it left running holds them."""
    kept = {pipe.fileno(): bytearray() for pipe in (process.stdout, process.stderr) if pipe}
    limit = TAIL_BYTES if log else KEPT_BYTES
    poller = select.poll()
    for fd in kept:
        poller.register(fd, select.POLLIN)
    open_pipes = len(kept)
    exited_at = None
    wait_ms: int | None = _POLL_MS
    with ExitStack() as stack:
        while open_pipes:
            ready = [fd for fd, _ in poller.poll(wait_ms)]
            for fd in kept.keys() & ready:
                if not (data := os.read(fd, 1 << 16)):
                    poller.unregister(fd)
                    open_pipes -= 1
                    continue
                if log:
                    log(data)
                kept[fd] += data
                del kept[fd][: -limit - 1]
                supervision.on_output(1 + list(kept).index(fd), data)
            if exited_at is not None:
                if time.monotonic() > exited_at + linger and not supervision.is_stopping():
                    break
            elif open_pipes and os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                exited_at = time.monotonic()
                wait_ms = _POLL_MS
                stack.close()
            elif not ready:
                with suppress(OSError, AttributeError):  # Without pidfd, as before Linux 5.3, this keeps polling.
                    exit_fd = os.pidfd_open(process.pid)
                    stack.callback(os.close, exit_fd)
                    poller.register(exit_fd, select.POLLIN)
                    stack.callback(poller.unregister, exit_fd)
                    wait_ms = None
    texts = [
        "[earlier output dropped]\n" * (len(data) > limit) + data[-limit:].decode(errors="replace")
        for data in kept.values()
    ]
    return texts[0], "".join(texts[1:])


def read_tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
            return log.read(TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""


def last_lines(output: str, count: int = 20) -> str:
    """Return the end of some output, with each progress bar in its final state."""
    lines = output[-TAIL_BYTES:].rstrip().split("\n")[-count:]
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, 'a signal')} (signal {-code})"


def is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def spoils_process(text: str) -> bool:
    return is_out_of_memory(text) or bool(_CUDA_ERROR.search(text))


def hint_for(text: str) -> str:
    """Return what a lease has to do with this failure, if anything."""
    if "invalid device ordinal" not in text or not (lease := lease_if_any()):
        return ""
    count = len(lease.gpus)
    remedy = "Ask for more GPUs, or use a lower number." if count != 1 else "Use cuda or cuda:0, whichever GPU it got."
    return f"gpulease: this task has {plural(count, 'GPU')}, and a lease's GPUs count from 0. {remedy}"
