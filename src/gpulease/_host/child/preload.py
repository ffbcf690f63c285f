"""A template that has already imported PyTorch, so that a fresh runner need not spend seconds on that.

TensorFlow and JAX start threads when they are imported, so a fork of them is not safe.
"""

import gc
import os
import signal
import sys
import weakref
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from gpulease._host.child.site.gpulease_caps import when_imported
from gpulease._host.devices.cuda_mask import loaded_cuda

_READ_AT_IMPORT = ("OMP_", "MKL_", "OPENBLAS_", "PYTORCH_", "TORCH_", "CUDA_VISIBLE", "NCCL_", "CUBLAS_", "KINETO_")
_CUDA_PATIENCE = 60  # Seconds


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
    return "/dev/kfd" not in _open_files() and _can_a_fork_start_cuda()


def _open_files() -> set[str]:
    """AMD's runtime opens /dev/kfd when it starts, and reads its mask then."""
    return {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}


def _can_a_fork_start_cuda() -> bool:
    """Try it, with no context. An import that started CUDA here found no GPU, and that does not show otherwise."""
    if not (cuda := loaded_cuda()):
        return True
    if pid := os.fork():
        return not os.waitpid(pid, 0)[1]
    try:
        signal.alarm(_CUDA_PATIENCE)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        os._exit(bool(cuda.cuInit(0)))
    finally:
        os._exit(1)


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
