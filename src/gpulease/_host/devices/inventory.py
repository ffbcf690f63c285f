"""What a source of GPUs reports: once about what exists, and again and again about its state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpulease._model.gpu import GPU


@dataclass(frozen=True, order=True)
class LeftOut:
    index: int
    model: str
    reason: str
    masked: bool = False


@dataclass(frozen=True)
class Inventory:
    gpus: tuple[GPU, ...] = ()
    left_out: tuple[LeftOut, ...] = ()
    mask_entries: Mapping[str, str] = field(default_factory=dict)  # By UUID: how its vendor's mask names it
    distances: Mapping[tuple[str, str], int] = field(default_factory=dict)
    vendors: frozenset[str] = frozenset()  # Of all GPUs on the host, those left out too
    note: str = ""  # Why there are no GPUs, or no more
    driver_ignored: bool = False  # It is broken, but no GPU was wanted
    integrated: frozenset[str] = frozenset()  # The UUIDs of those that are part of a CPU
    on_host: tuple[GPU, ...] = ()  # Every real GPU that a process could open, those left out too


class Reading(NamedTuple):
    """A GPU's state. None stands for a figure that the driver does not give."""

    used: int | None = None
    utilisation: int | None = None
    processes: Mapping[int, int | None] | None = None  # Memory, by the id of each process that computes
    fault: str = ""
    graphics: int | None = None  # The memory of processes that only draw
    error: str = ""  # Why there are no figures this time
    keeps_pages: bool = False  # It is a NUMA node, so `used` also counts what ended processes have left


class Probe(Protocol):
    def read(self) -> dict[str, Reading]:
        """The state of each GPU, by UUID."""

    def forget_fault(self, uuid: str) -> None: ...
