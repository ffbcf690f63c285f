"""What a running task holds, and what it used."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import Enum, StrEnum, auto
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

from gpulease._model.gpu import GPU
from gpulease._model.matching import is_host, mismatch
from gpulease._model.request import WHOLE, Request
from gpulease._model.roles import Group
from gpulease._model.variables import LEASE_VARIABLE, RESTARTS_VARIABLE

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Lease:
    """One try of one task's hold on its GPUs."""

    id: int
    gpus: tuple[GPU, ...]  # In the order that CUDA numbers them inside the task
    fraction: float = 1.0  # Of each GPU
    gpu_memory: int | None = None  # The size of a share; None for whole GPUs, or where it is unknown
    group: Group | None = None  # In a rank of a group
    restarts: int = 0  # How many earlier tries the task has had, whatever ended them

    def covers(self, request: Request) -> bool:
        """Whether a function with this request may run in place, under this lease."""
        suitable = [
            gpu
            for gpu in self.gpus
            if not mismatch(request, gpu) and (not request.host or is_host(gpu.host, request.host))
        ]
        if len(suitable) < (1 if request.takes_fewer else request.gpu_count):
            return False
        if self.fraction >= 1 or not request.gpu_count:
            return True
        return (
            request.is_share
            and round(self.fraction * WHOLE) >= request.fraction
            and (self.gpu_memory or 0) >= request.gpu_memory
        )


def _restore(lease: Lease, fields: list[Any]) -> None:
    Lease.__init__(lease, *fields)  # One that was pickled by an earlier version has fewer.


# Before Python 3.11.4, @dataclass replaces a method of this name.
Lease.__setstate__ = _restore  # type: ignore[attr-defined]


def in_mask_order(items: Sequence[T], number: Callable[[T], int | None]) -> list[T]:
    """Each number below their count at its own position, so that it means the same GPU in the host and in the lease."""
    placed = {number(each): each for each in reversed(items) if number(each) in range(len(items))}
    others = (each for each in items if placed.get(number(each)) is not each)
    return [placed[position] if position in placed else next(others) for position in range(len(items))]


class StopReason(StrEnum):
    """Why a lease was cut short."""

    CANCELLED = "its task was cancelled"
    RECALLED = "it was taken back before its task started"
    GROUP_ENDED = "its group has ended"
    GPU_TAKEN = "its GPU was not to be had"
    PREEMPTED = "it gave way to a higher priority or to another user's turn"
    GPU_FAULT = "its GPU failed"
    WORKER_CLOSING = "its worker is closing"
    JOB_ENDING = "its Slurm job was ending"
    WORKER_LOST = "its worker was lost"
    DEADLOCK = "it waited for a task that needed what it held"
    TIMEOUT = "it ran past its timeout"
    LOAD_TIMEOUT = "its model took longer than load_timeout to load"
    RAM = "it used more RAM than it asked for"
    GPU_MEMORY = "it outgrew its share"
    OFF_LEASE = "it opened a GPU that is not in its lease"

    @property
    def fails_task(self) -> bool:
        """After any other, the task runs again at no cost, if it is still wanted."""
        return self.harms_others or self in (StopReason.TIMEOUT, StopReason.LOAD_TIMEOUT)

    @property
    def harms_others(self) -> bool:
        """Then the task gets no grace."""
        return self in (StopReason.RAM, StopReason.GPU_MEMORY, StopReason.OFF_LEASE)


class Kept(Enum):
    """What stays of a lease's process."""

    NOTHING = auto()
    PROCESS = auto()  # It has not opened its GPUs.
    MEMORY = auto()


class Usage(NamedTuple):
    """What one try of a task used. Times are in seconds, sizes in bytes."""

    wall_time: float
    cpu_time: float
    peak_memory: int
    peak_gpu_memory: int | None = None  # None where the driver gave no figure


_gpu_fields = cache(asdict)


def lease_to_json(lease: Lease) -> str:
    gpus, group = [_gpu_fields(gpu) for gpu in lease.gpus], lease.group and asdict(lease.group)
    share = {"fraction": lease.fraction, "gpu_memory": lease.gpu_memory}
    return json.dumps({"id": lease.id, "gpus": gpus, **share, "group": group})


def lease_in(environ: Mapping[str, str]) -> Lease | None:
    """The lease that a process with this environment runs under."""
    text = environ.get(LEASE_VARIABLE)
    return _from_json(text, int(environ.get(RESTARTS_VARIABLE, 0))) if text else None


@lru_cache(maxsize=1)
def _from_json(text: str, restarts: int) -> Lease:
    fields = json.loads(text)
    if group := fields["group"]:
        fields["group"] = Group(**{**group, "peers": tuple(group["peers"])})
    return Lease(**{**fields, "gpus": tuple(GPU(**gpu) for gpu in fields["gpus"])}, restarts=restarts)
