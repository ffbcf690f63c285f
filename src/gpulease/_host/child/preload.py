"""A template that has already imported PyTorch, so that a fresh runner need not spend seconds on that.

TensorFlow and JAX start threads when they are imported, so a fork of them is not safe.
"""

import gc
import os
import signal
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from gpulease._host.child.site.gpulease_imports import when_imported
from gpulease._host.devices.inventory import loaded_cuda

_READ_AT_IMPORT = ("OMP_", "MKL_", "OPENBLAS_", "PYTORCH_", "TORCH_", "CUDA_VISIBLE", "NCCL_", "CUBLAS_", "KINETO_")
_CUDA_TIMEOUT = 60  # Seconds


def preload(path: list[str]) -> bool:
    """Import PyTorch, and return whether this process may be forked afterwards."""
    sys.path[:] = path
    try:
        import_module("torch")
    except Exception:
        return False
    # They are the template's to run. In each fork, unregistering PyTorch's operators would take 50 ms.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    gc.freeze()  # Otherwise each fork's collector would touch, and so copy, every page.
    open_files = {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    # AMD's runtime opens /dev/kfd when it starts, and reads its mask then.
    return "/dev/kfd" not in open_files and not _has_cuda_thread() and _can_a_fork_start_cuda()


def _has_cuda_thread() -> bool:
    """Return whether the import has tried to start CUDA. That found no GPU, but left a thread, and forks may crash."""
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (thread / "comm").read_bytes().startswith(b"cuda"):
                return True
    return False


def _can_a_fork_start_cuda() -> bool:
    """Try that, with no context. Some drivers refuse a fork of a process that has tried to start them."""
    cuda = loaded_cuda()
    if not cuda:
        return True
    if pid := os.fork():
        return not os.waitpid(pid, 0)[1]
    try:
        signal.alarm(_CUDA_TIMEOUT)
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        os._exit(bool(cuda.cuInit(0)))
    finally:
        os._exit(1)


def may_be_read_at_import(variable: str) -> bool:
    return variable.startswith(_READ_AT_IMPORT)


class Advice:
    """Advice on whether a template with PyTorch would have served the first task. Make it before that task."""

    def __init__(self) -> None:
        self._at_start: Mapping[str, str] | None = _import_settings()
        self._would_help = False
        when_imported("torch", self._note_import)

    def _note_import(self, _: object) -> None:
        """Advise against it if the task changed a variable that PyTorch may read on import, too late for a template."""
        self._would_help = _import_settings() == self._at_start

    def take(self) -> bool:
        """Return the advice. Only the first answer can be True."""
        answer, self._would_help = self._would_help, False
        self._at_start = None
        return answer


def _import_settings() -> Mapping[str, str]:
    return {name: value for name, value in os.environ.items() if may_be_read_at_import(name)}
