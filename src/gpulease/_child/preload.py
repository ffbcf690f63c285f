"""A template that has already imported PyTorch, so that a fresh runner need not spend seconds on that.

TensorFlow and JAX start threads when they are imported, so a fork of them is not safe.
"""

import gc
import os
import sys
import weakref
from collections.abc import Mapping
from importlib import import_module

from gpulease._child.site.gpulease_caps import when_imported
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


def may_be_read_at_import(variable: str) -> bool:
    return variable.startswith(_READ_AT_IMPORT)


class Advice:
    """Whether a template with PyTorch would have served this process's first task. Make it before that."""

    def __init__(self) -> None:
        self._at_start, self._would_help = _import_settings(), False
        when_imported("torch", self._note_import)

    def _note_import(self, _: object) -> None:
        """Not if the task changed a variable that PyTorch may read on import: that would then come too late."""
        self._would_help = _import_settings() == self._at_start

    def take(self) -> bool:
        """Only the first answer can be True."""
        answer, self._would_help, self._at_start = self._would_help, False, None
        return answer


def _import_settings() -> Mapping[str, str] | None:
    return {name: value for name, value in os.environ.items() if may_be_read_at_import(name)}
