"""What a task asks for, the roles and ranks of a group, and the objects that carry a request in a graph."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

from gpulease._model.text import format_duration, format_size, plural

WHOLE = 10_000  # Fractions are counted in parts of this, so that they add up exactly.
ALL = 1_000_000  # More GPUs than any host has
MOST_RANKS = 4096
SHORT = 15 * 60  # Seconds. A task that must end within these may borrow the GPUs that a wide one is collecting.
MARK = "gpulease_gpus"  # The attribute by which a `partial` asks for GPUs


class Request(NamedTuple):
    """Checked options. Zero or empty means "not asked for"."""

    gpus: int = 0  # Whole GPUs
    fraction: int = 0  # Of one GPU, in parts of WHOLE
    gpu_memory: int = 0
    pin: tuple[int | str, ...] = ()
    host: str = ""
    model: tuple[str, ...] = ()
    cpus: int = 0
    memory: int = 0
    exclusive: bool = False
    timeout_ms: int = 0
    fresh: bool = False
    grow_on_oom: bool = False
    grace_ms: int | None = None  # None: the setting
    stop_signal: str = ""  # Such as "USR1"
    env: tuple[tuple[str, str], ...] = ()
    keep_warm_ms: int | None = None  # None: the setting
    preemptible: bool = False
    takes_fewer: bool = False  # If no worker has `gpus`, it takes all of the one that has most.

    @property
    def is_share(self) -> bool:
        return not self.gpus and bool(self.fraction or self.gpu_memory)

    @property
    def gpu_count(self) -> int:
        """The number of GPUs that the task sees."""
        return self.gpus or int(self.is_share)

    @property
    def is_short(self) -> bool:
        return bool(self.timeout_ms) and self.timeout_ms + (self.grace_ms or 0) <= SHORT * 1000

    def grace(self, default: float) -> float:
        return default if self.grace_ms is None else self.grace_ms / 1000

    def keep_warm(self, default: float) -> float:
        return default if self.keep_warm_ms is None else self.keep_warm_ms / 1000

    def describe(self) -> str:
        size = format_size(self.gpu_memory)
        if self.gpus:
            count = "all GPUs of one host" if self.takes_fewer and self.gpus >= ALL else plural(self.gpus, "GPU")
            parts = [count + (f" of at least {size}" if self.gpu_memory else "")]
        elif self.fraction:
            parts = [f"{self.fraction / WHOLE:g} of a GPU" + (f", at least {size}" if self.gpu_memory else "")]
        else:
            parts = [f"{size} of one GPU" if self.gpu_memory else "no GPU"]
        optional = (
            (self.pin, f"pinned to {', '.join(map(str, self.pin))}"),
            (self.model, f"model {' or '.join(self.model)}"),
            (self.host, f"on host {self.host}"),
            (self.cpus, plural(self.cpus, "CPU")),
            (self.memory, f"{format_size(self.memory)} of RAM"),
            (self.exclusive, "a worker to itself"),
            (self.preemptible, "preemptible"),
            (self.timeout_ms, f"for up to {format_duration(self.timeout_ms / 1000)}"),
        )
        return ", ".join(parts + [text for asked, text in optional if asked])


Request.__module__ = "gpulease"


def fewer_than_wanted(request: Request, count: int) -> str:
    """Say that a task gets fewer GPUs than it asks for, in words that can follow its name."""
    return f"would use {request.gpus} GPUs, but gets {count}, which is all that one host has."


class Role(NamedTuple):
    name: str
    size: int
    request: Request  # Of each rank
    serves: bool = False  # Its ranks are stopped when the others have returned
    visible: str = ""  # "own" or "host". Empty: the host's part of the group, but for TensorFlow.


Role.__module__ = "gpulease"


class Member(NamedTuple):
    """One rank, as the group's leader knows it."""

    role: Role
    worker: str
    lease: int
    gpus: tuple[str, ...]
    address: str = ""  # Of its host
    ports: tuple[int, ...] = ()  # Its own. Rank 0 also has PyTorch's and JAX's.


def describe_roles(roles: Sequence[Role]) -> str:
    parts = (f"{plural(role.size, 'rank')} with {role.request.describe()}" for role in roles)
    return f"a group of {'; '.join(parts)}"


class ModelKind(IntEnum):
    """How much is known of what a task keeps in its process."""

    FUNCTION = auto()  # Nothing, but a slow first call may be a load.
    MIXED = auto()  # A task's steps have a resident among them.
    RESIDENT = auto()  # Its constructor is timed, and its calls are not.


class ModelSpec(NamedTuple):
    """What a task needs loaded. Tasks with the same id can use each other's processes."""

    id: str
    name: str = ""
    kind: ModelKind = ModelKind.FUNCTION
    replicas: int = 0  # Or no limit


class Leased:
    """Something that runs only under a lease. Its members are private, because users hold such objects."""

    _request: Request
    _is_command = False

    def _function_id(self) -> str:
        """Return an id that is the same for all that run the same function."""
        raise NotImplementedError

    def _model(self) -> ModelSpec | None:
        """Return the model that it needs loaded, or None if it is a function."""
        return None


class Wrapper:
    """What a decorator of ours leaves under the name of a function or class."""

    def _unwrap(self) -> Any:
        raise NotImplementedError

    def _contents(self) -> object:
        """Return all that it may run, as far as this process has that."""
        return self._unwrap()

    def _reduce_within_a_task(self) -> tuple[Any, ...]:
        raise NotImplementedError
