"""Waiting for the kernels that a function has started. They run on after it returns, and may yet fail."""

import ctypes
import os
import sys
from contextlib import suppress
from typing import Any

_NOTHING_TO_WAIT_FOR = (0, 3, 4, 201, 709)  # Success; the driver is not started or has ended; no context

_driver: list[Any] = []  # Once a task has loaded it


def wait_for_kernels() -> None:
    """Raises the error of one that has failed."""
    torch = sys.modules.get("torch")
    if hasattr(torch, "cuda") and torch and torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):
                torch.cuda.synchronize(device)
        return
    if not _driver:
        with suppress(OSError):
            _driver.append(ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD))
    if _driver and (code := _driver[0].cuCtxSynchronize()) not in _NOTHING_TO_WAIT_FOR:
        text = ctypes.c_char_p()
        _driver[0].cuGetErrorString(code, ctypes.byref(text))
        raise RuntimeError(
            f"CUDA error: {os.fsdecode(text.value or b'')} (code {code}), in a kernel that the task started"
        )
