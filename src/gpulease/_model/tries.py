"""The record of one try of one task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_STORED_AS = {"label": "sort"}
UNOPENED_REMEDY = "The framework may have fallen back to the CPU: `gpulease doctor` says why."
NEVER_OPENED = f"never opened its GPU. {UNOPENED_REMEDY}"


class Try(NamedTuple):
    """Run journals store these as records, so a new field needs a default."""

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

    @property
    def noticed(self) -> list[str]:
        return [*self.remarks, *[NEVER_OPENED] * (self.result == "succeeded" and self.peak_gpu_memory == 0)]

    def to_record(self) -> dict[str, Any]:
        return {_STORED_AS.get(name, name): value for name, value in self._asdict().items()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Try:
        return cls(**{name: record[key] for name in cls._fields if (key := _STORED_AS.get(name, name)) in record})
