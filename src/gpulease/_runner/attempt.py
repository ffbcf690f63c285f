"""One try of one task on a worker, and how it can turn out."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpulease._core.errors import GPULeaseError, MemoryLimitError, TaskCrashedError, TaskTimeoutError
from gpulease._core.lease import Lease, Usage
from gpulease._core.request import Request
from gpulease._core.units import format_duration, format_size
from gpulease._runner.process import Runner
from gpulease._runner.shell import describe_exit, last_lines
from gpulease._runner.wire import Buffer, Call, Reply


class Stop(Enum):
    """Why an attempt is cut short."""

    ELSEWHERE = auto()  # Cancelled, recalled, or its GPU is not to be had: no fault of the task's
    TIMEOUT = auto()
    RAM = auto()
    GPU_MEMORY = auto()


@dataclass(eq=False)
class Attempt:
    lease: Lease
    lane: int
    request: Request
    kind: str
    name: str
    submission: int = 0
    latest_submission: int = 0
    is_command: bool = False
    call: Call | None = None
    arguments: Sequence[Buffer] = ()
    posted_to: Runner | None = None  # The runner in whose mailbox its call lies, or which has taken it
    follower: Attempt | None = None  # The attempt that lies in its own runner's mailbox
    stop: Stop | None = None
    runner: Runner | None = None  # Set while it runs
    env: dict[str, str] = field(default_factory=dict)  # Of a rank
    peer_gpus: frozenset[str] = frozenset()  # Of the other ranks on its host, which it may open too
    stray_gpus: frozenset[str] = frozenset()  # Those that it has been seen to use, though they are not its own
    started: float = 0
    ended: float = 0
    peak_memory: int = 0
    peak_gpu_memory: int | None = None
    unopened_looks: int = 0  # How often the driver certainly showed none of its processes; -1 after any doubt
    cpu_time: float = 0  # As last sampled, for a task that does not live to report it
    turn: asyncio.Event = field(default_factory=asyncio.Event)
    gpus: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        self.gpus = frozenset(gpu.uuid for gpu in self.lease.gpus)

    @property
    def has_real_gpus(self) -> bool:
        return any(not gpu.simulated for gpu in self.lease.gpus)

    @property
    def needs_new_process(self) -> bool:
        # A command always gets one of its own, but a rank's runner is of no use to anyone else.
        return self.request.fresh and (not self.is_command or bool(self.env))


class Outcome(NamedTuple):
    """With neither `reply` nor `error`, the task should run again under another lease."""

    usage: Usage | None = None  # None if it never started
    reply: Reply | None = None
    buffers: Sequence[Buffer] = ()
    error: GPULeaseError | None = None
    out_of_memory: bool = False
    needs_fresh: bool = False  # It ran out of memory where earlier calls may have left some
    ended: float = 0  # On the scheduler's clock

    @property
    def account(self) -> str:
        """What went wrong, as text."""
        return str(self.error) if self.error else self.reply.failure if self.reply else ""

    @property
    def failed(self) -> bool:
        return bool(self.account)


def checkpoint_trouble(attempt: Attempt, runner: Runner, reply: Reply | None) -> str:
    """Why an attempt that was told to stop may have left no checkpoint."""
    if runner.ended and runner.ended.grace_ran_out:
        grace = format_duration(attempt.request.grace(runner.launch.grace))
        return f"was still running at the end of its grace of {grace}. If it was saving, raise grace."
    if reply and reply.failure and reply.stopped and not attempt.is_command:
        return f"raised an exception after its stop signal:\n{reply.failure.rstrip()[-4000:]}"
    return ""


def error_for(attempt: Attempt, runner: Runner, stop: Stop | None, trouble: str, *, ram_ran_out: bool) -> GPULeaseError:
    """The error for an attempt that was killed, or that crashed."""
    request, name, ended = attempt.request, attempt.name, runner.ended
    if attempt.is_command:
        details = _section("Its last output:", last_lines(ended.command_output if ended else ""))
    else:
        details = _section("It was here:", _stack(ended.stack if ended else ""))
        details += _section("Its last output:", last_lines(runner.output_since(attempt.started)))
    if not runner.gone.done():
        details += "\nIts process cannot be killed, so its GPUs are out of service until that is gone."
    match stop:
        case Stop.TIMEOUT:
            limit = format_duration(request.timeout_ms / 1000)
            details = f" It {trouble}{details}" if trouble else details
            return TaskTimeoutError(f"{name} was killed at its timeout of {limit}.{details}")
        case Stop.RAM:
            return MemoryLimitError(
                f"{name} was killed: it used {format_size(attempt.peak_memory)} of RAM, and asked for "
                f"{format_size(request.memory)}. Raise memory.{details}"
            )
        case Stop.GPU_MEMORY:
            return MemoryLimitError(
                f"{name} was killed: it used {format_size(attempt.peak_gpu_memory or 0)} of GPU memory, and its "
                f"share is {format_size(attempt.lease.gpu_memory or 0)}. Ask for more, or set grow_on_oom.{details}"
            )
    code = ended.code if ended else None
    how = "lost the process that watched over it" if code is None else describe_exit(code)
    killed_for_ram = ram_ran_out and code == -signal.SIGKILL
    hint = " The kernel has killed a process on this host for lack of RAM meanwhile." if killed_for_ram else ""
    return TaskCrashedError(f"{name} gave no result: its process {how}.{hint}{details}")


def _section(title: str, body: str) -> str:
    return f"\n{title}\n{body}" if body else ""


def _stack(trace: str) -> str:
    """faulthandler's dump, without gpulease's own frames."""
    lines = trace.partition("\nExtension modules:")[0].splitlines()
    kept = (line for line in lines if line and "gpulease/_runner/" not in line and '"<string>"' not in line)
    text = "\n".join(kept)
    return text if len(text) <= 4000 else f"{text[:1000]}\n  ...\n{text[-3000:]}"  # The main thread comes last.
