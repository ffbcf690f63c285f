"""NVIDIA GPUs and MIG instances, through NVML: which there are, and their memory, processes and faults."""

import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations, count
from pathlib import Path
from typing import Any

import pynvml

from gpulease._host.devices import inventory, nvml
from gpulease._host.devices.inventory import Inventory, LeftOut, Reading
from gpulease._host.devices.nvml import fact, offered, optional, required
from gpulease._model.errors import DriverError
from gpulease._model.gpu import GPU, NVLINK

_NO_DRIVER = "No NVIDIA driver is installed."
_UNNAMED = "NVIDIA GPU"
_WHOLE_CARD = 0xFFFFFFFF  # In place of a MIG instance's id
# Any other Xid is the application's doing, or harmless.
_HARDWARE_XIDS = {
    48: "double-bit ECC error",
    62: "internal micro-controller halt",
    64: "memory row remapping failed",
    74: "NVLink error",
    79: "fallen off the bus",
    95: "uncontained ECC error",
    119: "GSP timeout",
    120: "GSP error",
    140: "unrecovered ECC error",
}
_FATAL = {pynvml.NVML_ERROR_GPU_IS_LOST: "the driver has lost it", pynvml.NVML_ERROR_RESET_REQUIRED: "it needs a reset"}
_LONGEST_FAILURE = 5  # Seconds. A lost card may answer "unknown error" for good, and send no Xid.
_NUMA_MODELS = re.compile(r"\bG[HB][23]00\b")  # For drivers that cannot be asked
_SANDBOX_PID = 1  # gVisor lists all use under it, ours too.


@dataclass
class _Card:
    index: int
    handle: Any
    uuid: str
    model: str
    problem: str = ""
    has_mig: bool = False
    offered: list[GPU] = field(default_factory=list)  # The card itself, or its MIG instances


def find(environ: Mapping[str, str], host: str, root: Path) -> Inventory:
    """Return the GPUs that CUDA would show to a process with this environment."""
    return nvml.within_patience(lambda: _ask_driver(environ, host, root), host)


def _ask_driver(environ: Mapping[str, str], host: str, root: Path) -> Inventory:
    mask = environ.get("CUDA_VISIBLE_DEVICES")
    try:
        nvml.keep_open()
        return _find(mask, environ, host)
    except pynvml.NVMLError as error:
        if inventory.hides_all(mask):
            return Inventory(note=f"CUDA_VISIBLE_DEVICES={mask!r} hides every GPU.")
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return Inventory(note=_NO_DRIVER)
        # Login nodes often have the library, but neither a GPU nor the kernel module.
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED and not _has_nvidia_hardware(root):
            return Inventory(note="No NVIDIA driver is loaded.")
        if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            problem = f"lacks the function {error.function}. Update the driver."
        else:
            problem = (
                f"is installed but broken: NVML says {str(error)!r} to {error.function}. "
                "Check with nvidia-smi; after a driver update, a reboot usually mends it."
            )
        raise DriverError(f"The NVIDIA driver on {host} {problem} {nvml.WITHOUT_GPUS}") from None


def _has_nvidia_hardware(root: Path) -> bool:
    for device in (root / "sys/bus/pci/devices").glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "class"))
            if vendor == "0x10de" and kind.startswith("0x03"):
                return True
    return False


def _find(mask: str | None, environ: Mapping[str, str], host: str) -> Inventory:
    mps = os.path.exists(os.path.join(environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
    cards, forbidden, names = _read_cards(host, mps=mps)
    usable = [card for card in cards if card.handle is not None]
    by_ordinal = [card.uuid for card in cards]
    # By default CUDA puts the fastest first, and it may skip a card that does not answer.
    models = {card.uuid if card.model == _UNNAMED else card.model for card in usable}
    mixed = len(models) > 1 and environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if mask and inventory.uses_ordinals(mask) and (mixed or len(usable) < len(cards)):
        by_cuda = inventory.order_by_cuda(environ)
        if mixed and not by_cuda:  # A guess could take somebody else's card.
            raise DriverError(
                f"The NVIDIA driver on {host} does not say which of its different GPUs CUDA_VISIBLE_DEVICES={mask!r} "
                "means. Set CUDA_DEVICE_ORDER=PCI_BUS_ID to count them as nvidia-smi does."
            )
        by_ordinal = by_cuda or by_ordinal
    shown = [card.uuid for card in cards] if mask is None else inventory.resolve(mask, by_ordinal, names)

    by_name = {card.uuid: card.offered for card in cards}
    by_name |= {gpu.uuid: [gpu] for card in cards for gpu in card.offered}
    gpus = tuple(dict.fromkeys(gpu for uuid in shown for gpu in by_name.get(uuid, ())))
    hidden = f"hidden by CUDA_VISIBLE_DEVICES={mask!r}"
    left_out = forbidden + [LeftOut(card.index, card.model, card.problem) for card in cards if card.problem]
    left_out += (LeftOut(g.index, g.model, hidden, True) for card in cards for g in card.offered if g not in gpus)

    # Integers suit most libraries, but they are only safe where CUDA is sure to count as NVML does.
    by_uuid = mps or any(card.has_mig or card.problem for card in cards)
    entries = {gpu.uuid: gpu.uuid for gpu in gpus}
    for ordinal, card in enumerate(cards):
        if card.uuid in entries and not (by_uuid and card.uuid.startswith("GPU-")):
            entries[card.uuid] = str(ordinal)
    note = "" if cards or forbidden else "The NVIDIA driver reports no GPU."
    if any(entry.masked for entry in left_out):
        note = f"CUDA_VISIBLE_DEVICES={mask!r} hides {'the others' if gpus else 'every GPU'}."
    vendors = frozenset(["nvidia"] if cards else [])
    distances = _distances([card for card in usable if card.uuid in entries])
    on_host = tuple(gpu for card in cards for gpu in card.offered)
    return Inventory(gpus, tuple(sorted(left_out)), entries, distances, vendors, note, on_host=on_host)


def _read_cards(host: str, *, mps: bool) -> tuple[list[_Card], list[LeftOut], dict[str, str]]:
    """Return the cards that CUDA counts, those that it does not, and the UUID for each name a mask may use."""
    total = required("nvmlDeviceGetCount")
    cards: list[_Card] = []
    forbidden: list[LeftOut] = []
    names: dict[str, str] = {}
    spare_indices = count(total)
    failure = None
    for index in range(total):
        try:
            handle = required("nvmlDeviceGetHandleByIndex", index)
            # Not optional: runs that knew a card by different names would both lease it.
            uuid = offered("nvmlDeviceGetUUID", handle) or f"{host}-{index}"
        except pynvml.NVMLError_NoPermission:
            forbidden.append(LeftOut(index, "unknown", "this process has no permission to use it"))
            continue
        except pynvml.NVMLError as error:
            failure = error
            cards.append(_Card(index, None, f"{host}-{index}", "unknown", f"does not answer: {error}"))
            continue
        card = _Card(index, handle, uuid, fact("nvmlDeviceGetName", handle) or _UNNAMED)
        cards.append(card)
        names[uuid] = uuid
        mode = fact("nvmlDeviceGetComputeMode", handle)
        card.has_mig = (fact("nvmlDeviceGetMigMode", handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            card.problem = "its compute mode is 'prohibited'"
        elif not card.has_mig:
            # Under MPS, the one process is its server.
            exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and not mps
            card.offered = [GPU(index, uuid, card.model, _total_memory(handle), host, exclusive_process=exclusive)]
        else:
            for instance, instance_uuid, old_name in _mig_instances(card):
                model = fact("nvmlDeviceGetName", instance) or f"{card.model} MIG"
                # Whole cards keep the index that nvidia-smi shows.
                number = next(spare_indices) if card.offered else index
                card.offered.append(GPU(number, instance_uuid, model, _total_memory(instance), host))
                names[instance_uuid] = names[old_name] = instance_uuid
            card.problem = "" if card.offered else "in MIG mode, with no instance that we may use"
    if failure and all(card.handle is None for card in cards):
        raise failure
    return cards, forbidden, names


def _mig_instances(card: _Card) -> list[tuple[Any, str, str]]:
    """Return each instance's handle, UUID and the name that drivers before R470 use."""
    instances = []
    for slot in range(fact("nvmlDeviceGetMaxMigDeviceCount", card.handle) or 0):
        handle = fact("nvmlDeviceGetMigDeviceHandleByIndex", card.handle, slot)
        if handle is not None:
            part = fact("nvmlDeviceGetGpuInstanceId", handle)
            compute = fact("nvmlDeviceGetComputeInstanceId", handle)
            old_name = f"MIG-{card.uuid}/{part}/{compute}"
            instances.append((handle, offered("nvmlDeviceGetUUID", handle) or old_name, old_name))
    return instances


def _total_memory(handle: Any) -> int | None:
    name = "nvmlDeviceGetMemoryInfo"
    memory = fact(name, handle, pynvml.nvmlMemory_v2) or fact(name, handle)
    return (memory.total or None) if memory else None


def _distances(cards: Sequence[_Card]) -> dict[tuple[str, str], int]:
    distances = {}
    for a, b in combinations(cards, 2):
        link = optional("nvmlDeviceGetP2PStatus", a.handle, b.handle, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if link == pynvml.NVML_P2P_STATUS_OK:
            distances[a.uuid, b.uuid] = distances[b.uuid, a.uuid] = NVLINK
            continue
        level = optional("nvmlDeviceGetTopologyCommonAncestor", a.handle, b.handle)
        if level is not None:
            distances[a.uuid, b.uuid] = distances[b.uuid, a.uuid] = NVLINK + 10 + level
    return distances


class NvidiaProbe:
    """Reads the memory, processes and faults of NVIDIA GPUs. Use it from one thread."""

    def __init__(self, gpus: Sequence[GPU]) -> None:
        self._gpus = gpus
        self._started = False
        self._events: Any = None
        self._handles: dict[str, Any] = {}
        self._members: dict[str, list[str]] = {}  # Our GPUs, by the UUID of the card that reports for them
        self._numa_nodes: set[str] = set()
        self._faults: dict[str, str] = {}
        self._failing_since: dict[str, float] = {}

    def read(self) -> dict[str, Reading]:
        self._collect_events()
        return {gpu.uuid: self._read_or_explain(gpu) for gpu in self._gpus}

    def forget_fault(self, uuid: str) -> None:
        self._faults.pop(uuid, None)
        self._failing_since.pop(uuid, None)

    def _read_or_explain(self, gpu: GPU) -> Reading:
        if gpu.uuid in self._faults:
            return Reading(fault=self._faults[gpu.uuid])
        try:
            reading = _read(self._handle(gpu))
        except pynvml.NVMLError as error:
            fault = _FATAL.get(error.value)
            failing_for = time.monotonic() - self._failing_since.setdefault(gpu.uuid, time.monotonic())
            if error.value == pynvml.NVML_ERROR_UNKNOWN and failing_for > _LONGEST_FAILURE:
                fault = f"its driver has answered {str(error)!r} for {_LONGEST_FAILURE} s"
            return Reading(fault=self._faults.setdefault(gpu.uuid, fault)) if fault else Reading(error=str(error))
        self._failing_since.pop(gpu.uuid, None)
        return reading._replace(keeps_pages=gpu.uuid in self._numa_nodes)

    def _handle(self, gpu: GPU) -> Any:
        """Return the GPU's handle. What fails here is tried again at the next reading."""
        if not self._started:
            required("nvmlInit")
            self._events = fact("nvmlEventSetCreate")
            self._started = True
        if gpu.uuid not in self._handles:
            handle = optional("nvmlDeviceGetHandleByUUID", gpu.uuid)
            if handle is None and gpu.is_mig:
                handle = offered("nvmlDeviceGetHandleByUUID", gpu.uuid)
            elif handle is None:
                handle = required("nvmlDeviceGetHandleByIndex", gpu.index)
            self._handles[gpu.uuid] = handle
            self._listen(gpu, handle)
            if handle is not None:
                node = fact("nvmlDeviceGetNumaNodeId", handle)
                if _NUMA_MODELS.search(gpu.model) if node is None else node >= 0:
                    self._numa_nodes.add(gpu.uuid)
        return self._handles[gpu.uuid]

    def _listen(self, gpu: GPU, card: Any) -> None:
        if card is not None and gpu.is_mig:
            card = optional("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", card)
        if card is not None and self._events is not None:
            self._members.setdefault(optional("nvmlDeviceGetUUID", card), []).append(gpu.uuid)
            for kind in (pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeDoubleBitEccError):
                fact("nvmlDeviceRegisterEvents", card, kind, self._events)  # One by one: a card may lack ECC.

    def _collect_events(self) -> None:
        while self._members and (event := optional("nvmlEventSetWait_v2", self._events, 0)):
            if event.eventType == pynvml.nvmlEventTypeDoubleBitEccError:
                fault = "double-bit ECC error"
            elif event.eventData in _HARDWARE_XIDS:
                fault = f"Xid {event.eventData} ({_HARDWARE_XIDS[event.eventData]})"
            else:
                continue
            for uuid in self._members.get(optional("nvmlDeviceGetUUID", event.device), []):
                instance = optional("nvmlDeviceGetGpuInstanceId", self._handles[uuid])
                if instance is None or event.gpuInstanceId in (instance, _WHOLE_CARD):
                    self._faults.setdefault(uuid, fault)


def _read(handle: Any) -> Reading:
    if handle is None:
        return Reading()
    before = _memory_used(handle)
    # A card that gives no figure for its memory has only this list to show that it is in use.
    processes = _sizes("nvmlDeviceGetComputeRunningProcesses", handle, offered if before is None else optional)
    drawing = _sizes("nvmlDeviceGetGraphicsRunningProcesses", handle, optional)
    rates = optional("nvmlDeviceGetUtilizationRates", handle)
    only_drawing = [size or 0 for pid, size in (drawing or {}).items() if pid not in (processes or ())]
    return Reading(
        # Read twice, so that what a process allocates in between does not seem to be freed by others.
        used=None if before is None else max(before, _memory_used(handle) or 0),
        utilisation=rates.gpu if rates else None,
        processes=None if _SANDBOX_PID in (processes or ()) else processes,
        graphics=None if drawing is None else sum(only_drawing),
    )


def _memory_used(handle: Any) -> int | None:
    # The newer call leaves out what the driver keeps for itself.
    name = "nvmlDeviceGetMemoryInfo"
    memory = optional(name, handle, pynvml.nvmlMemory_v2) or offered(name, handle)
    return memory.used if memory else None


def _sizes(function: str, handle: Any, ask: Callable[[str, Any], Any]) -> dict[int, int | None] | None:
    """Return the memory of each process, from the newest version of the list that answers."""
    for version in ("_v3", "_v2"):
        if (processes := ask(function + version, handle)) is not None:
            return {each.pid: each.usedGpuMemory for each in processes}
    return None
