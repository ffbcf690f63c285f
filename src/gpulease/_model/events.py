"""What becomes of a task: its events, in the order in which a client hears of them, and the record of each try.

Accepted ──▶ Started ──▶ Stopped ──▶ Finished       The middle two come once for each try, or not at all.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

TOPIC = "gpulease-events"  # On Dask
_STORED_AS = {"label": "sort"}
UNOPENED_REMEDY = "The framework may have fallen back to the CPU: `gpulease doctor` says why."
NO_RESULT = "gave no result"  # How the reason begins if a process of ours was killed, or a function's crashed
NEVER_OPENED = f"never opened its GPU. {UNOPENED_REMEDY}"


class JobName(NamedTuple):
    """A job of a run or of the queue, as `gpulease jobs` lists it."""

    id: int
    name: str

    def describe(self) -> str:
        return f"job {self.id} {self.name}".strip()


class Accepted(NamedTuple):
    key: Hashable


class Started(NamedTuple):
    """The task has its GPUs. For a group it comes again with each further rank."""

    key: Hashable
    time: float  # In Unix seconds
    places: Sequence[str]
    restarts: int


class Blame(IntEnum):
    """What a try that was in vain costs its task. Among ranks, the highest counts, as the others follow from it."""

    FAILED = 1  # A retry
    STOPPED = 2  # Nothing: we stopped it.
    CUT_OFF = 3  # One of a few chances: a process of ours was lost, which the task itself may have caused.


class Setback(NamedTuple):
    blame: Blame
    cause: str  # In words that can follow "because"


class Stopped(NamedTuple):
    """The last process of the try is gone."""

    key: Hashable
    time: float = 0  # If its worker has said
    setback: Setback | None = None  # None if it succeeded, was cancelled or never began
    has_begun: bool = True  # If not, it only had its GPUs for a moment, and counts as no try.


class Finished(NamedTuple):
    """The task will not run again: it has succeeded, has used up its retries, or was cancelled."""

    key: Hashable
    is_cancelled: bool = False
    has_failed: bool = False
    error: BaseException | None = None  # Dask brings it by another way, and the pool adds it.


Event = Accepted | Started | Stopped | Finished


class Try(NamedTuple):
    """One try of a task. Run journals store these as records, so a new field needs a default."""

    name: str
    gpus: Sequence[str]
    queued: float  # Unix seconds
    start: float
    end: float
    result: str  # "succeeded", "failed", "stopped" or "running"
    detail: str = ""  # The end of its error
    label: str = ""  # The same for tries of one function with one request
    fraction: float = 1
    leased_memory: int | None = None  # Of each GPU
    peak_gpu_memory: int | None = None  # 0: it never opened its GPU. None: the driver did not say.
    asked_ram: int = 0
    peak_ram: int = 0
    load: float = 0  # The seconds of it that went to loading a model
    remarks: Sequence[str] = ()  # What its worker noticed, in words that can follow its name
    key: str = ""  # Its task's
    job: str = ""  # Its id and name, if it is one

    @property
    def title(self) -> str:
        return f"{self.job}: {self.name}" if self.job else self.name

    @property
    def all_remarks(self) -> list[str]:
        return [*self.remarks, *[NEVER_OPENED] * (self.result == "succeeded" and self.peak_gpu_memory == 0)]

    def to_record(self) -> dict[str, Any]:
        return {_STORED_AS.get(name, name): value for name, value in self._asdict().items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Try:
        keys = {name: _STORED_AS.get(name, name) for name in cls._fields}
        return cls(**{name: record[key] for name, key in keys.items() if key in record})
