"""What a running task holds, the environment variables that say so, and what it used."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import Enum, StrEnum, auto
from functools import cache, lru_cache
from typing import NamedTuple, TypeVar

from gpulease._model.gpu import GPU, is_host, mismatch
from gpulease._model.request import WHOLE, Request

# In the environment, so that it reaches commands and the processes that a task starts.
LEASE_VARIABLE = "GPULEASE_LEASE"
RESTARTS_VARIABLE = "GPULEASE_RESTARTS"
MAILBOX_VARIABLE = "GPULEASE_MAILBOX"
MASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
SET_BY_LEASE = (*MASK_VARIABLES, "CUDA_DEVICE_ORDER")
DEFAULT_VARIABLE = "GPULEASE_DEFAULT"  # Names one more that the lease has set only for want of the user's value
CAP_VARIABLES = (  # A share sets these, unless the user has.
    "CUPY_GPU_MEMORY_LIMIT",
    "TF_FORCE_GPU_ALLOW_GROWTH",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
ON_END_VARIABLE = "GPULEASE_SUCCEEDED"  # Only the command of --on-end has it.
QUEUE_MAIN = "gpulease._jobs.queue.daemon"  # The module of the queue's processes
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Group:
    """What a rank knows about its group."""

    __module__ = "gpulease"
    rank: int
    size: int
    local_rank: int  # Among the ranks of its host
    role: str
    role_index: int  # Among the ranks of its role
    peers: tuple[str, ...]  # "address:port" for each rank. The port is free for that rank to listen on.


@dataclass(frozen=True, slots=True)
class Lease:
    """One try of one task's hold on its GPUs."""

    __module__ = "gpulease"
    id: int
    gpus: tuple[GPU, ...]  # In the order that CUDA numbers them inside the task
    fraction: float = 1.0  # Of each GPU
    gpu_memory: int | None = None  # The size of a share; None for whole GPUs, or where it is unknown
    group: Group | None = None  # In a rank of a group
    restarts: int = 0  # How many earlier tries the task has had, whatever ended them

    def covers(self, request: Request) -> bool:
        """Return whether a function with this request may run in place, under this lease."""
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


def in_mask_order(items: Sequence[T], number: Callable[[T], int | None]) -> list[T]:
    """Put each number below the count at its own position, so that it means one GPU in the host and in the lease."""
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
    QUEUE_STOPPED = "the queue was stopped"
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
        """Return whether the task fails. If not, it runs again at no cost, if it is still wanted."""
        return self.harms_others or self in (StopReason.TIMEOUT, StopReason.LOAD_TIMEOUT)

    @property
    def harms_others(self) -> bool:
        """Return whether the task endangers others, and so gets no grace."""
        return self in (StopReason.RAM, StopReason.GPU_MEMORY, StopReason.OFF_LEASE)


class Kept(Enum):
    """What stays of a lease's process."""

    NOTHING = auto()
    PROCESS = auto()  # It has not opened its GPUs.
    MEMORY = auto()


class Rerun(Enum):
    """How to try again after running out of GPU memory."""

    FRESH = auto()
    LARGER = auto()


class Usage(NamedTuple):
    """What one try of a task used. Times are in seconds, sizes in bytes."""

    wall_time: float
    cpu_time: float
    peak_memory: int
    peak_gpu_memory: int | None = None  # None where the driver gave no figure


Usage.__module__ = "gpulease"


_gpu_fields = cache(asdict)


def lease_to_json(lease: Lease) -> str:
    gpus = [_gpu_fields(gpu) for gpu in lease.gpus]
    group = lease.group and asdict(lease.group)
    share = {"fraction": lease.fraction, "gpu_memory": lease.gpu_memory}
    return json.dumps({"id": lease.id, "gpus": gpus, **share, "group": group})


def lease_in(environ: Mapping[str, str]) -> Lease | None:
    """Return the lease that a process with this environment runs under."""
    text = environ.get(LEASE_VARIABLE)
    return _from_json(text, int(environ.get(RESTARTS_VARIABLE, 0))) if text else None


@lru_cache(maxsize=1)
def _from_json(text: str, restarts: int) -> Lease:
    fields = json.loads(text)
    if group := fields["group"]:
        fields["group"] = Group(**{**group, "peers": tuple(group["peers"])})
    return Lease(**{**fields, "gpus": tuple(GPU(**gpu) for gpu in fields["gpus"])}, restarts=restarts)
