"""Waiting for the kernels that a function has started. They run on after it returns, and may yet fail."""

import ctypes
import os
import sys
from typing import Any

from gpulease._host.devices.cuda_mask import loaded_cuda

_NOTHING_TO_WAIT_FOR = (0, 3, 4, 201, 709)  # Success; the driver is not started or has ended; no context
_NO_DRIVER = (34, 35, 100, 803)  # The toolkit's stub; too old; no device; not the kernel module's version

_driver: list[Any] = []  # Once a task has loaded it


def wait_for_kernels() -> None:
    """Raises the error of one that has failed."""
    torch = sys.modules.get("torch")
    if hasattr(torch, "cuda") and torch and torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):
                torch.cuda.synchronize(device)
        return
    if not _driver and hasattr(cuda := loaded_cuda(), "cuCtxSynchronize"):
        _driver.append(cuda)
    if _driver and (code := _driver[0].cuCtxSynchronize()) not in _NOTHING_TO_WAIT_FOR + _NO_DRIVER:
        text = ctypes.c_char_p()
        if hasattr(_driver[0], "cuGetErrorString"):
            _driver[0].cuGetErrorString(code, ctypes.byref(text))
        raise RuntimeError(
            f"CUDA error: {os.fsdecode(text.value or b'')} (code {code}), in a kernel that the task started"
        )
