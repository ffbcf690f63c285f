"""The record of one try of one task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Try(NamedTuple):
    """Run journals store these by field name, so a new field needs a default."""

    name: str
    gpus: Sequence[str]
    queued: float  # Unix seconds
    start: float
    end: float
    result: str  # "succeeded", "failed", "stopped" or "running"
    detail: str = ""  # The end of its error
    sort: str = ""  # Tries of the same sort ran the same function with the same request
    fraction: float = 1
    leased_memory: int | None = None  # Of each GPU
    peak_gpu_memory: int | None = None  # 0: it never opened its GPU. None: the driver did not say.
    asked_ram: int = 0
    peak_ram: int = 0
