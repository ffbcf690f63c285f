"""One try of one task on a worker, and how it can turn out."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import IO, NamedTuple

from gpulease._host.child.lines import rank_label
from gpulease._host.child.shell import ShellCommand, describe_exit, last_lines
from gpulease._host.child.stacks import format_for_error
from gpulease._host.child.wire import Buffer
from gpulease._host.supervisor.runner import Runner
from gpulease._model.errors import GPULeaseError, MemoryLimitError, TaskCrashedError, TaskTimeoutError
from gpulease._model.events import NO_RESULT
from gpulease._model.lease import Group, Lease, StopReason, Usage, lease_to_json
from gpulease._model.messages import Call, Forwarded, Granted, Limits, Reply
from gpulease._model.request import Member
from gpulease._model.text import format_duration, format_size

_CALLS_FOR_EACH_RANK = 1 << 20  # So that each rank of a group has random streams of its own


class AttemptState(Enum):
    WAITING = auto()  # For its arguments, or behind another attempt of its booking
    STARTING = auto()  # Its turn has come, and it waits for its GPUs and its runner.
    RUNNING = auto()
    ENDED = auto()


@dataclass
class Measured:
    """What the monitor has seen of an attempt. Nobody else writes here."""

    stray_gpus: frozenset[str] = frozenset()  # Those that it has used, though they are not its own
    off_lease: str = "opened a GPU that is not in its lease."  # The same, in words
    peak_memory: int = 0
    peak_gpu_memory: int | None = None
    unopened_looks: int = 0  # How often the driver certainly showed none of its processes; -1 after any doubt
    cpu_time: float = 0  # As last sampled, for a task that does not live to report it


@dataclass(eq=False)
class Attempt:
    # The agent sets these, before it hands the attempt to the supervisor...
    grant: Granted
    lease: Lease
    name: str
    command: ShellCommand | None = None  # Unless it is a function
    scratch: str = ""  # The folder that it runs in, if that is to outlast this process
    label: str = ""  # For its output
    forwarded: tuple[Forwarded, ...] = ()
    members: Sequence[Member] = ()  # Of its group
    # ...which alone changes these.
    state: AttemptState = AttemptState.WAITING
    stop: StopReason | None = None
    call: Call | None = None
    arguments: Sequence[Buffer] = ()
    parcel: IO[bytes] | None = None  # Those two, if they are large and may be sent ahead
    posted_to: Runner | None = None  # The runner in whose mailbox its call lies, or which has taken it
    follower: Attempt | None = None  # The attempt that lies in its own runner's mailbox
    runner: Runner | None = None  # While it is RUNNING
    was_first: bool = False  # Of its model's calls in that runner
    code: int | None = None  # The exit code of a command in a terminal
    started: float = 0
    ended: float = 0

    def __post_init__(self) -> None:
        self.request = self.grant.request
        self.function_id = self.grant.function_id
        self.gpus = frozenset(self.grant.gpus)
        self.priority = self.grant.priority
        self.turn = asyncio.Event()
        self.measured = Measured()

    def become_rank(self, members: Sequence[Member], rank: int) -> None:
        own = members[rank]
        group = Group(
            rank=rank,
            size=len(members),
            local_rank=sum(other.worker == own.worker for other in members[:rank]),
            role=own.role.name,
            role_index=sum(other.role.name == own.role.name for other in members[:rank]),
            peers=tuple(endpoint(member, 0) for member in members),
        )
        self.members = members
        self.lease = replace(self.lease, group=group)

    @property
    def is_command(self) -> bool:
        return self.command is not None

    @property
    def allowed_gpus(self) -> frozenset[str]:
        """Return the GPUs that the task may open. A rank may also open those of the other ranks."""
        return self.gpus.union(*(member.gpus for member in self.members))

    @property
    def has_real_gpus(self) -> bool:
        return any(not gpu.simulated for gpu in self.lease.gpus)

    @property
    def needs_new_process(self) -> bool:
        # A command always gets one of its own, but a rank's runner is of no use to anyone else.
        return self.request.fresh and (not self.is_command or bool(self.members))

    def make_call(self, function: bytes, usual_grace: float) -> Call:
        lease = self.lease
        request = self.request
        limits = None
        if self.is_command or request.timeout_ms or request.stop_signal or request.grace_ms is not None:
            number = signal.Signals[f"SIG{request.stop_signal or 'TERM'}"].value
            limits = Limits(lease.id, request.timeout_ms / 1000, request.grace(usual_grace), number, self.is_command)
        return Call(
            function,
            lease_to_json(lease),
            lease.restarts,
            self.is_command,
            limits,
            self.grant.submissions,
            lease.id,
            rank_label(lease.group.rank) if lease.group else f"[{self.label}] ".encode(),
            self.forwarded,
            self.grant.submission,
            self.grant.call_index + (lease.group.rank * _CALLS_FOR_EACH_RANK if lease.group else 0),
            self.has_real_gpus,
        )

    def checkpoint_trouble(self, runner: Runner, reply: Reply | None) -> str:
        """Return why an attempt that was told to stop may have left no checkpoint."""
        if runner.ended and runner.ended.grace_ran_out:
            grace = format_duration(self.request.grace(runner.launch.grace))
            return f"was still running at the end of its grace of {grace}. If it was saving, raise grace."
        if reply and reply.failure and reply.stopped and not self.is_command:
            return f"raised an exception after its stop signal:\n{reply.failure.rstrip()[-4000:]}"
        return ""

    def describe_excess(self) -> str:
        used = format_size(self.measured.peak_gpu_memory or 0)
        return f"it used {used} of GPU memory, and its share is {format_size(self.lease.gpu_memory or 0)}"


class Outcome(NamedTuple):
    """The end of an attempt. With neither `reply` nor `error`, the task should run again under another lease."""

    usage: Usage | None = None  # None if it never started
    reply: Reply | None = None
    buffers: Sequence[Buffer] = ()
    error: GPULeaseError | None = None
    out_of_memory: bool = False
    needs_fresh: bool = False  # It ran out of memory where earlier calls may have left some
    ended: float = 0  # On the scheduler's clock
    stop: StopReason | None = None
    load_time: float = 0  # In residents' constructors
    load_failed: bool = False

    @property
    def account(self) -> str:
        """Return what went wrong, as text."""
        return str(self.error) if self.error else self.reply.failure if self.reply else ""

    @property
    def reason(self) -> str:
        """Return why a command failed, in words that can follow "It"."""
        return self.error.reason if self.error else self.reply.reason if self.reply else ""

    @property
    def failed(self) -> bool:
        return bool(self.account)


def error_for(
    attempt: Attempt, runner: Runner, stop: StopReason | None, trouble: str, *, ram_ran_out: bool
) -> GPULeaseError:
    """Return the error for an attempt that was killed, or that crashed."""
    request = attempt.request
    ended = runner.ended
    stack = "" if attempt.is_command else _section("It was here:", format_for_error(ended.stack if ended else ""))
    details = stack + _section("Its last output:", last_lines(runner.last_output(attempt.lease.id)))
    if not runner.gone.done():
        details += "\nIts process cannot be killed, so its GPUs are out of service until that is gone."
    match stop:
        case StopReason.TIMEOUT:
            reason = f"was killed at its timeout of {format_duration(request.timeout_ms / 1000)}."
            return TaskTimeoutError.about(attempt.name, f"{reason} It {trouble}" if trouble else reason, details)
        case StopReason.LOAD_TIMEOUT:
            reason = f"was killed: {attempt.grant.model.name} did not load within its load_timeout."
            return TaskTimeoutError.about(attempt.name, reason, details)
        case StopReason.RAM:
            used = format_size(attempt.measured.peak_memory)
            asked = format_size(request.memory)
            reason = f"was killed: it used {used} of RAM, and asked for {asked}. Raise memory."
            return MemoryLimitError.about(attempt.name, reason, details)
        case StopReason.GPU_MEMORY:
            reason = f"was killed: {attempt.describe_excess()}. Ask for more, or set grow_on_oom."
            return MemoryLimitError.about(attempt.name, reason, details)
        case StopReason.OFF_LEASE:
            return TaskCrashedError.about(attempt.name, f"was killed: it {attempt.measured.off_lease}", details)
    code = ended.code if ended else None
    how = runner.loss if code is None else f"its process {describe_exit(code)}"
    killed_for_ram = ram_ran_out and code == -signal.SIGKILL
    hint = " The kernel has killed a process on this host for lack of RAM meanwhile." if killed_for_ram else ""
    when = f" while it loaded {attempt.grant.model.name}" if runner.is_loading else ""
    return TaskCrashedError.about(attempt.name, f"{NO_RESULT}: {how}{when}.{hint}", details)


def endpoint(member: Member, which: int) -> str:
    address = f"[{member.address}]" if ":" in member.address else member.address
    return f"{address}:{member.ports[which]}"


def _section(title: str, body: str) -> str:
    return f"\n{title}\n{body}" if body else ""
