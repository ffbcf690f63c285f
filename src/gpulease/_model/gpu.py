"""GPUs, what a worker tells the ledger about itself, and why a GPU cannot serve a request."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from gpulease._model.request import Request
from gpulease._model.text import format_size

NVLINK = 0
FAR = 100  # The distance between two GPUs whose connection is unknown


@dataclass(frozen=True, slots=True)
class GPU:
    """One GPU, or one MIG instance."""

    __module__ = "gpulease"
    index: int
    uuid: str
    model: str
    memory: int | None  # Bytes, or None where the driver gives no size
    host: str
    vendor: str = "nvidia"
    exclusive_process: bool = False

    @property
    def simulated(self) -> bool:
        return self.vendor == "simulated"

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    def is_named(self, name: int | str) -> bool:
        """Return whether `name` is this GPU's index, its UUID, or the start of its UUID."""
        return self.index == name if isinstance(name, int) else self.uuid.lower().startswith(name.lower())

    def as_data(self) -> dict[str, object]:
        return {
            name: getattr(self, name) for name in ("index", "uuid", "model", "memory", "host", "vendor", "simulated")
        }

    def describe(self) -> str:
        return f"GPU {self.index} ({self.describe_model()})"

    def describe_model(self) -> str:
        details = [self.model, format_size(self.memory) if self.memory else "", "simulated" if self.simulated else ""]
        return ", ".join(filter(None, details))


class Other(NamedTuple):
    """Another run on the same host."""

    user: str
    pid: int
    since: float = 0  # In Unix seconds
    is_frozen: bool = False
    is_preemptible: bool = False
    unused_since: float = 0  # As in `Use`

    def describe(self) -> str:
        yields = ", preemptible once it has had its least running time" if self.is_preemptible else ""
        return f"{self.user}, pid {self.pid}" + (", frozen" if self.is_frozen else yields)

    def as_data(self, now: float) -> dict[str, object]:
        return {"user": self.user, "pid": self.pid, "seconds": max(0, now - self.since), "frozen": self.is_frozen}


class Waiter(NamedTuple):
    who: Other
    gpus: int  # For each task
    tasks: int

    def as_data(self, now: float) -> dict[str, object]:
        return self.who.as_data(now) | {"gpus": self.gpus, "tasks": self.tasks}


class Standing(NamedTuple):
    """What the other runs of its host mean for a GPU."""

    holder: Other | None = None
    kept_for: Other | None = None  # It is that one's turn, now or when the present tasks end.
    is_lent: bool = False  # Preemptible tasks may use it meanwhile.
    is_lent_briefly: bool = False  # So may short ones. This is also set if it is our own turn.

    def keeps_off(self, request: Request) -> bool:
        may_borrow = (self.is_lent and request.preemptible) or (self.is_lent_briefly and request.is_short)
        return bool(self.kept_for) and not may_borrow


class Outsider(NamedTuple):
    """A process on a GPU that no gpulease run has started."""

    user: str | None  # None if it cannot be seen, as from a container
    pid: int

    def describe(self) -> str:
        return f"{self.user or 'unknown user'}, pid {self.pid}"


class Use(NamedTuple):
    """What a worker last measured on a GPU. It is only shown, and decides nothing."""

    memory: int | None = None
    utilisation: int | None = None
    outsiders: tuple[Outsider, ...] = ()
    unused_since: float = 0  # In Unix seconds, once whoever holds it has long given it no work


class Condition(NamedTuple):
    """What a worker last saw of a GPU, apart from its own tasks."""

    outside_memory: int = 0
    outside_work: bool = False  # More than a desktop's tolerated share
    other_run: bool = False  # Another gpulease run has it
    stuck: str = ""  # Why it is out of service for now: a process cannot be killed, or the driver gives errors
    fault: str = ""  # A hardware fault; only `undrain` clears it
    unanswered: bool = False  # The driver hangs, so the rest is old
    other_idle: bool = False  # Another worker's idle processes would have to leave it
    standing: Standing = Standing()

    def health(self, fault: str, drained: str = "") -> str:
        states = (
            (fault, f"quarantined: {fault}"),
            (self.stuck, f"out of service: {self.stuck}"),
            (self.unanswered, "unchecked: its driver does not answer"),
            (drained, drained),
            (self.other_run, "held by another run"),
            (self.outside_work, "in outside use"),
        )
        return next((text for applies, text in states if applies), "ok")

    @property
    def comes_in_turn(self) -> bool:
        """Return whether the GPU is free of other runs, or held by one that takes turns."""
        holder = self.standing.holder
        return not self.other_run or bool(holder and not holder.is_frozen)


class OutOfService(NamedTuple):
    """A GPU's drain and quarantine, which last until `undrain`."""

    drained: bool
    fault: str


@dataclass(frozen=True)
class Offer:
    """What one worker can run."""

    worker: str
    host: str
    gpus: tuple[GPU, ...] = ()
    distances: Mapping[tuple[str, str], int] = field(default_factory=dict)  # By pair of UUIDs, both ways
    cpus: int = 1
    memory: int = 0
    allocation: str = ""  # Workers of one host with the same value draw on the same cores and RAM
    slots: int = 1  # How many tasks that ask for neither a GPU nor `cpus` run at once
    resources: Mapping[str, int] = field(default_factory=dict)  # Dask's other resources, in parts of WHOLE
    aliases: frozenset[str] = frozenset()  # The names by which Dask's `workers=` can mean this worker
    ends_at: int | None = None  # When it stops its tasks, on the ledger's clock
    grace_ms: int = 0  # What they have from then on
    context_memory: int = 0  # What a process takes of a real GPU before it allocates anything
    is_last: bool = False  # The scheduler ends with it, so no task need wait for a worker with more time.
    note: str = ""  # Why there are no GPUs, or no more


class Cause(StrEnum):
    """What can stand between a task and a GPU or a worker."""

    # These never pass.
    NOT_PINNED = "not-pinned"
    OTHER_MODEL = "other-model"
    TOO_SMALL = "too-small"
    SIZE_UNKNOWN = "size-unknown"
    MIG_ALONE = "mig-alone"
    OTHER_VENDOR = "other-vendor"
    OTHER_HOST = "other-host"
    OTHER_WORKER = "other-worker"
    NO_FOLDER = "no-folder"
    TOO_FEW_GPUS = "too-few-gpus"
    TOO_LITTLE = "too-little"
    QUARANTINED = "quarantined"
    # These pass when someone else acts.
    DRAINED = "drained"
    STUCK = "stuck"
    OTHER_RUN = "other-run"
    OUTSIDE_USE = "outside-use"
    PAUSED = "paused"
    ENDING = "ending"
    # These pass as our own tasks end: the task only waits its turn.
    LEASED = "leased"
    RESERVED = "reserved"
    USED_UP = "used-up"
    EXCLUSIVE = "exclusive"
    LIMIT = "limit"

    @property
    def is_temporary(self) -> bool:
        return list(Cause).index(self) >= list(Cause).index(Cause.DRAINED)


CAUSED_BY_OWN_TASKS = frozenset({Cause.LEASED, Cause.RESERVED, Cause.USED_UP, Cause.EXCLUSIVE, Cause.LIMIT})


def mismatch(request: Request, gpu: GPU) -> Cause | None:
    if request.pin and not any(map(gpu.is_named, request.pin)):
        return Cause.NOT_PINNED
    if request.model and not any(part in gpu.model.lower() for part in request.model):
        return Cause.OTHER_MODEL
    if request.gpu_memory and gpu.memory is None:
        return Cause.SIZE_UNKNOWN
    if request.gpu_memory > (gpu.memory or 0):
        return Cause.TOO_SMALL
    if request.gpus > 1 and gpu.is_mig:
        return Cause.MIG_ALONE
    return None


def is_host(host: str, wanted: str) -> bool:
    """Return whether `wanted` names `host`, either of them with or without its domain."""
    host = host.lower()
    return host == wanted or host.startswith(f"{wanted}.") or wanted.startswith(f"{host}.")
