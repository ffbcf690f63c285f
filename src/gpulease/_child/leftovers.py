"""What a task leaves behind in its process, and so who may use that process next."""

import os
import signal
import sys
import threading
from contextlib import suppress

import psutil

from gpulease._child import models, tree
from gpulease._model.options import STOP_SIGNALS
from gpulease._model.variables import LEASE_VARIABLE, RESTARTS_VARIABLE, SET_BY_LEASE

# Long-lived helpers of libraries. They never open a GPU, so they may stay with a warm process.
_PYTHON_HELPERS = (  # Where each module keeps its helper's process id
    ("multiprocessing.resource_tracker", "_resource_tracker", "_pid"),
    ("multiprocessing.forkserver", "_forkserver", "_forkserver_pid"),
    ("joblib.externals.loky.backend.resource_tracker", "_resource_tracker", "_pid"),
)
_TORCH_HELPERS = ("bin/torch_shm_manager", "_inductor/compile_worker/__main__.py")
_SET_FOR_EACH_CALL = tuple(map(os.fsencode, (LEASE_VARIABLE, RESTARTS_VARIABLE)))
_SIGNALS = tuple(signal.Signals[f"SIG{name}"] for name in STOP_SIGNALS)


class Leftovers:
    """Make it before the first task."""

    def __init__(self) -> None:
        self._live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Far quicker to compare
        self._environ, self._hooks = dict(self._live), _hooks()

    def bar_other_functions(self) -> bool:
        """These are not undone: the function's next call may rely on them, as it does on its globals."""
        return (
            bool(models.residents)
            or self._changed_environment()
            or threading.active_count() > 1
            or self._hooks != _hooks()
        )

    def bar_all(self) -> bool:
        changed_mask = self._changed_environment() and any(
            self._live.get(name) != self._environ.get(name) for name in map(os.fsencode, SET_BY_LEASE)
        )
        closed = getattr(sys.stdout, "closed", False) or getattr(sys.stderr, "closed", False)
        # A resident's processes, such as an inference engine's, are part of it, and leave with it.
        return changed_mask or closed or (not models.residents and bool(left_processes()))

    def _changed_environment(self) -> bool:
        for name in _SET_FOR_EACH_CALL:
            self._environ[name] = self._live.get(name, b"")
        return self._live != self._environ


def _hooks() -> tuple[object, ...]:
    return sys.stdout, sys.stderr, *map(signal.getsignal, _SIGNALS)


def left_processes() -> list[str]:
    """Their names."""
    names = []
    for process in tree.descendants():
        with suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and not _is_helper(process):
                names.append(process.name())
    return names


def _is_helper(process: psutil.Process) -> bool:
    for module, owner, field in _PYTHON_HELPERS:
        if process.pid == getattr(getattr(sys.modules.get(module), owner, None), field, None):
            return True
    home = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or "")
    return bool(home) and any(os.path.join(home, helper) in process.cmdline()[:2] for helper in _TORCH_HELPERS)
