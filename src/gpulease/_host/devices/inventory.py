"""What a source of GPUs reports about them, and the masks that show a process some of them."""

import ctypes
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from gpulease._model.gpu import GPU
from gpulease._model.lease import in_mask_order

PARTITION_MARK = "-node"  # In the UUID that we make up for a partition of an AMD card
_NAMED = re.compile(r"(GPU|MIG)-[^,]")
_LEADING_INTEGER = re.compile(r"\s*(?:\+|-(?=0+(?!\d)))?(\d+)")

# Run in a process of its own, because CUDA reads its mask once and must not be opened in ours.
_LIST_UUIDS = """
import ctypes, uuid
cuda = ctypes.CDLL("libcuda.so.1")
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), ordinal) and not cuda.cuDeviceGetUuid(raw, device)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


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
        """Return the state of each GPU, by UUID."""

    def forget_fault(self, uuid: str) -> None: ...


def in_lease_order(inventory: Inventory, gpus: Sequence[GPU]) -> tuple[GPU, ...]:
    """Return the GPUs in the order for their mask.

    An index below the lease's size stands at its own place, as in "2,1". So it means the same GPU whether a program
    counts in the host or in the lease.
    """
    if len(gpus) < 2:
        return tuple(gpus)
    entries = inventory.mask_entries
    numbers = {gpu: int(entries[gpu.uuid]) for gpu in gpus if entries[gpu.uuid].isdigit()}
    return tuple(in_mask_order(gpus, numbers.get))


def mask_for(inventory: Inventory, gpus: Sequence[GPU] = (), *, by_uuid: bool = False) -> dict[str, str]:
    """Show `gpus`, which are of one vendor, and hide all others.

    They are named by index where they can be, because some libraries fail on UUIDs. `by_uuid` is for a host that has
    lost a GPU, after which CUDA may count differently.
    """
    by_uuid = by_uuid and all(gpu.uuid.startswith("GPU-") and PARTITION_MARK not in gpu.uuid for gpu in gpus)
    entries = ",".join(gpu.uuid if by_uuid else inventory.mask_entries[gpu.uuid] for gpu in gpus)
    mask = {"CUDA_VISIBLE_DEVICES": entries}
    if gpus and gpus[0].vendor == "amd":
        # HIP's mask counts within what ROCr's leaves.
        within = ",".join(map(str, range(len(gpus))))
        return {
            "ROCR_VISIBLE_DEVICES": entries,
            "HIP_VISIBLE_DEVICES": within,
            "GPU_DEVICE_ORDINAL": within,
            "CUDA_VISIBLE_DEVICES": "-1" if "nvidia" in inventory.vendors else within,
        }
    if gpus:
        mask["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    if "amd" in inventory.vendors:
        mask |= {"ROCR_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "CUDA_VISIBLE_DEVICES": entries or "-1"}
    return mask


def uses_ordinals(mask: str) -> bool:
    return bool(_LEADING_INTEGER.match(mask))


def hides_all(mask: str | None) -> bool:
    """Return whether the mask leaves nothing, whatever GPUs there are."""
    return mask is not None and not uses_ordinals(mask) and not _NAMED.match(mask)


def resolve(mask: str, by_ordinal: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """Return the UUIDs that the mask shows, in its order. `names` gives the UUID for each spelling of one."""
    shown: list[str] = []
    ordinals = uses_ordinals(mask)
    for entry in mask.split(","):
        if ordinals:
            number = _LEADING_INTEGER.match(entry)
            matches = set(by_ordinal[int(number[1]) :][:1]) if number else set()
        else:
            matches = _named_by(entry, names)
        if len(matches) != 1:
            break  # An invalid entry ends the list.
        if matches.issubset(shown):
            return []  # A repeated one voids it.
        shown += matches
    return shown


def _named_by(entry: str, names: Mapping[str, str]) -> set[str]:
    """Return the UUIDs that an entry may mean. CUDA takes the start of one, in any case, and ignores what follows."""
    if not _NAMED.match(entry):
        return set()
    text = entry.lower()
    starting = {uuid for name, uuid in names.items() if name.lower().startswith(text)}
    whole = [name for name in names if text.startswith(name.lower())]
    return {names[max(whole, key=len)]} if entry in names or (whole and not starting) else starting


def loaded_cuda() -> ctypes.CDLL | None:
    """Return CUDA's driver library, if this process has loaded it."""
    try:
        return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None


def is_cuda_open() -> bool:
    """Return whether CUDA has started in this process. A start that found no GPU does not show."""
    count = getattr(loaded_cuda(), "cuDeviceGetCount", None)
    return count is not None and not count(ctypes.byref(ctypes.c_int()))


def order_by_cuda(environ: Mapping[str, str]) -> list[str] | None:
    """Return all UUIDs, as CUDA itself numbers them in this environment. None if it cannot tell us."""
    unmasked = {name: value for name, value in environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-I", "-S", "-c", _LIST_UUIDS]
    try:
        listed = subprocess.run(command, env=unmasked, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return listed.stdout.split()
