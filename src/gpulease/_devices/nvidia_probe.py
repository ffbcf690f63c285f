"""The state of NVIDIA GPUs: memory, processes and faults."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import pynvml

from gpulease._devices.inventory import Reading
from gpulease._devices.nvidia import optional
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
_NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_LONGEST_FAILURE = 5  # Seconds. A lost card may answer "unknown error" for good, and send no Xid.
_SANDBOX_PID = 1  # gVisor lists all use under it, ours too.


class NvidiaProbe:
    """Use it from one thread."""

    def __init__(self, gpus: Sequence[GPU]) -> None:
        self._gpus = gpus
        self._started = False
        self._events: Any = None
        self._handles: dict[str, Any] = {}
        self._members: dict[str, list[str]] = {}  # Our GPUs, by the UUID of the card that reports for them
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
        return reading

    def _handle(self, gpu: GPU) -> Any:
        """What fails here is tried again at the next reading."""
        if not self._started:
            pynvml.nvmlInit()
            self._started, self._events = True, optional(pynvml.nvmlEventSetCreate)
        if gpu.uuid not in self._handles:
            handle = optional(pynvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
            if handle is None and gpu.is_mig:
                handle = _offered(pynvml.nvmlDeviceGetHandleByUUID, gpu.uuid)
            elif handle is None:
                handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
            self._handles[gpu.uuid] = handle
            self._listen(gpu, handle)
        return self._handles[gpu.uuid]

    def _listen(self, gpu: GPU, card: Any) -> None:
        if card is not None and gpu.is_mig:
            card = optional(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, card)
        if card is not None and self._events is not None:
            self._members.setdefault(optional(pynvml.nvmlDeviceGetUUID, card), []).append(gpu.uuid)
            for kind in (pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeDoubleBitEccError):
                optional(pynvml.nvmlDeviceRegisterEvents, card, kind, self._events)  # One by one: a card may lack ECC.

    def _collect_events(self) -> None:
        while self._members and (event := optional(pynvml.nvmlEventSetWait_v2, self._events, 0)):
            if event.eventType == pynvml.nvmlEventTypeDoubleBitEccError:
                fault = "double-bit ECC error"
            elif event.eventData in _HARDWARE_XIDS:
                fault = f"Xid {event.eventData} ({_HARDWARE_XIDS[event.eventData]})"
            else:
                continue
            for uuid in self._members.get(optional(pynvml.nvmlDeviceGetUUID, event.device), []):
                instance = optional(pynvml.nvmlDeviceGetGpuInstanceId, self._handles[uuid])
                if instance is None or event.gpuInstanceId in (instance, _WHOLE_CARD):
                    self._faults.setdefault(uuid, fault)


def _read(handle: Any) -> Reading:
    if handle is None:
        return Reading()
    before = _memory_used(handle)
    # A card that gives no figure for its memory has only this list to show that it is in use.
    ask = _offered if before is None else _extra
    processes = _sizes(ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle))
    drawing = _sizes(_extra(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle))
    rates = _extra(pynvml.nvmlDeviceGetUtilizationRates, handle)
    only_drawing = [size or 0 for pid, size in (drawing or {}).items() if pid not in (processes or ())]
    return Reading(
        # Read twice, so that what a process allocates in between does not seem to be freed by others.
        used=None if before is None else max(before, _memory_used(handle) or 0),
        utilisation=rates.gpu if rates else None,
        processes=None if _SANDBOX_PID in (processes or ()) else processes,
        graphics=None if drawing is None else sum(only_drawing),
    )


def _memory_used(handle: Any) -> int | None:
    older = _offered(pynvml.nvmlDeviceGetMemoryInfo, handle)
    # The newer call leaves out what the driver keeps for itself.
    memory = _extra(pynvml.nvmlDeviceGetMemoryInfo, handle, version=pynvml.nvmlMemory_v2) or older
    return memory.used if memory else None


def _sizes(processes: Any) -> dict[int, int | None] | None:
    return None if processes is None else {each.pid: each.usedGpuMemory for each in processes}


def _offered(call: Callable[..., Any], *args: Any) -> Any:
    """None if this card or driver has no such figure. Any other failure is raised."""
    try:
        return call(*args)
    except pynvml.NVMLError as error:
        if error.value not in _NOT_OFFERED:
            raise
        return None


def _extra(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a figure that we can do without. Under WSL2, healthy cards answer such calls with "unknown error"."""
    try:
        return call(*args, **kwargs)
    except pynvml.NVMLError as error:
        if error.value in _FATAL:
            raise
        return None
