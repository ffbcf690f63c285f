"""Telling GPU failures apart, by what the frameworks say."""

from __future__ import annotations

import re

_OUT_OF_MEMORY = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|CU\w+_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
    r"|(cuda|hip)Error(MemoryAllocation|OutOfMemory)|OOM when allocating|Dst tensor is not initialized"
    r"|RESOURCE_EXHAUSTED.*(memory|allocat)|Out of memory allocating|ResourceExhaustedError"
    r"|torch\.(cuda\.)?OutOfMemoryError"
)
# Any error of the CUDA runtime counts: most are sticky, and a new process costs less than a wrong guess.
_CUDA_ERROR = re.compile(
    r"(CUDA|HIP) error|CUDA_ERROR_|cudaError[A-Z]|hipError[A-Z]|CU\w+_STATUS_|AcceleratorError"
    r"|illegal memory access|device-side assert|unspecified launch failure|misaligned address"
)


def is_out_of_memory(text: str) -> bool:
    return bool(_OUT_OF_MEMORY.search(text))


def spoils_process(text: str) -> bool:
    return is_out_of_memory(text) or bool(_CUDA_ERROR.search(text))
