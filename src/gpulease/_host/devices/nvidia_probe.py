"""The state of NVIDIA GPUs: memory, processes and faults."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from gpulease._host.devices.inventory import Reading
from gpulease._host.devices.nvml import fact, offered, optional, required
from gpulease._model.gpu import GPU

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


class NvidiaProbe:
    """Use it from one thread."""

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
        """What fails here is tried again at the next reading."""
        if not self._started:
            required("nvmlInit")
            self._started, self._events = True, fact("nvmlEventSetCreate")
        if gpu.uuid not in self._handles:
            handle = optional("nvmlDeviceGetHandleByUUID", gpu.uuid)
            if handle is None and gpu.is_mig:
                handle = offered("nvmlDeviceGetHandleByUUID", gpu.uuid)
            elif handle is None:
                handle = required("nvmlDeviceGetHandleByIndex", gpu.index)
            self._handles[gpu.uuid] = handle
            self._listen(gpu, handle)
            if handle is not None and _is_numa_node(gpu, handle):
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


def _is_numa_node(gpu: GPU, handle: Any) -> bool:
    node = fact("nvmlDeviceGetNumaNodeId", handle)
    return bool(_NUMA_MODELS.search(gpu.model)) if node is None else bool(node >= 0)
