"""What a task leaves behind in its process, and so who may use that process next."""

import os
import signal
import sys
import threading
from _signal import getsignal  # type: ignore[import-not-found]  # That of `signal` is twenty times slower.
from collections.abc import Callable
from contextlib import suppress

import psutil

from gpulease._host.child import tree
from gpulease._host.child.state import residents
from gpulease._model.options import STOP_SIGNALS
from gpulease._model.variables import SET_BY_LEASE

# Long-lived helpers of libraries. They never open a GPU, so they may stay with a warm process.
_PYTHON_HELPERS = (  # Where each module keeps its helper's process id
    ("multiprocessing.resource_tracker", "_resource_tracker", "_pid"),
    ("multiprocessing.forkserver", "_forkserver", "_forkserver_pid"),
    ("joblib.externals.loky.backend.resource_tracker", "_resource_tracker", "_pid"),
)
_TORCH_HELPERS = ("bin/torch_shm_manager", "_inductor/compile_worker/__main__.py")
_MASKS = tuple(map(os.fsencode, SET_BY_LEASE))
_SIGNALS = tuple(signal.Signals[f"SIG{name}"] for name in STOP_SIGNALS)


class Leftovers:
    """Make it before the first task."""

    def __init__(self, is_own_handler: Callable[[object], bool]) -> None:
        self._live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Far quicker to read
        self._is_own_handler = is_own_handler
        self._masks, self._streams = self._present_masks(), (sys.stdout, sys.stderr)
        self._handlers = tuple(map(getsignal, _SIGNALS))

    def bar_other_functions(self) -> bool:
        """These are not undone: the function's next call may rely on them."""
        handlers = zip(map(getsignal, _SIGNALS), self._handlers, strict=True)
        return (
            bool(residents.copies)
            or threading.active_count() > 1
            or self._streams != (sys.stdout, sys.stderr)
            or any(now is not before and not self._is_own_handler(now) for now, before in handlers)
        )

    def bar_all(self) -> bool:
        closed = getattr(sys.stdout, "closed", False) or getattr(sys.stderr, "closed", False)
        # A resident's processes, such as an inference engine's, are part of it, and leave with it.
        return self._masks != self._present_masks() or closed or (not residents.copies and bool(left_processes()))

    def _present_masks(self) -> list[bytes | None]:
        return [self._live.get(name) for name in _MASKS]


def left_processes() -> list[str]:
    """Their names."""
    return [tree.name_of(pid) for pid in tree.descendants() if not tree.is_zombie(pid) and not _is_helper(pid)]


def helpers() -> set[int]:
    return set(filter(_is_helper, tree.descendants()))


def _is_helper(pid: int) -> bool:
    for module, owner, field in _PYTHON_HELPERS:
        if pid == getattr(getattr(sys.modules.get(module), owner, None), field, None):
            return True
    home = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or "")
    with suppress(psutil.Error):
        words = psutil.Process(pid).cmdline()[:2] if home else []
        return any(os.path.join(home, helper) in words for helper in _TORCH_HELPERS)
    return False
