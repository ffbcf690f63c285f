"""A template that has already imported PyTorch, so that a fresh runner need not spend seconds on that.

TensorFlow and JAX start threads when they are imported, so a fork of them is not safe.
"""

import gc
import os
import sys
import weakref
from collections.abc import Mapping
from importlib import import_module

from gpulease._devices.cuda_mask import is_cuda_open

_READ_AT_IMPORT = ("OMP_", "MKL_", "OPENBLAS_", "PYTORCH_", "TORCH_", "CUDA_VISIBLE", "NCCL_", "CUBLAS_")


def preload(path: list[str]) -> bool:
    """Returns whether this process may be forked afterwards."""
    sys.path[:] = path
    try:
        import_module("torch")
    except Exception:
        return False
    # They are the template's to run. In each fork, unregistering PyTorch's operators would take 50 ms.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    gc.freeze()  # Otherwise each fork's collector would touch, and so copy, every page.
    return not is_cuda_open()


def import_settings() -> Mapping[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


def would_help(settings_at_start: Mapping[str, str]) -> bool:
    """Not if the task changed a variable that PyTorch may read on import: that would then come too late."""
    return "torch" in sys.modules and import_settings() == settings_at_start
