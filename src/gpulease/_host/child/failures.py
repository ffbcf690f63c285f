"""Telling GPU failures apart, by what the frameworks say."""

import re

from gpulease._host.child.current import lease_if_any
from gpulease._model.units import plural

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)(( driver)? error:|\]:)? out of memory|CUDA_ERROR_OUT_OF_MEMORY|Cuda failure (2 )?'out of memory'"
    r"|CU\w+_STATUS_(ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED"
    r"|(cuda|hip)Error(MemoryAllocation|OutOfMemory)|OOM when allocating|Dst tensor is not initialized"
    r"|RESOURCE_EXHAUSTED.*(memory|allocat)|Out of memory allocating|ResourceExhaustedError"
    r"|torch\.(cuda\.)?OutOfMemoryError"
)
# Any error of the CUDA runtime counts: most are sticky, and a new process costs less than a wrong guess.
_CUDA_ERROR = re.compile(
    r"(CUDA|HIP)( driver)? error|Triton Error \[|CUDA_ERROR_|cudaError[A-Z]|hipError[A-Z]|CU\w+_STATUS_"
    r"|AcceleratorError|illegal memory access|device-side assert|unspecified launch failure|misaligned address"
)


def is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def spoils_process(text: str) -> bool:
    return is_out_of_memory(text) or bool(_CUDA_ERROR.search(text))


def hint_for(text: str) -> str:
    """What a lease has to do with this failure, if anything."""
    if "invalid device ordinal" not in text or not (lease := lease_if_any()):
        return ""
    count = len(lease.gpus)
    remedy = "Ask for more GPUs, or use a lower number." if count != 1 else "Use cuda or cuda:0, whichever GPU it got."
    return f"gpulease: this task has {plural(count, 'GPU')}, and a lease's GPUs count from 0. {remedy}"
