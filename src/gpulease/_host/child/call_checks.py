"""Checks at the end of a call: what it has left in its process, kernels that fail late, and a changed Optuna study."""

import ctypes
import os
import signal
import sys
import threading
from _signal import getsignal  # type: ignore[import-not-found]  # That of `signal` is twenty times slower.
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from gpulease._host.child import tree
from gpulease._host.child.state import residents
from gpulease._host.devices.inventory import loaded_cuda
from gpulease._model.lease import SET_BY_LEASE
from gpulease._model.options import STOP_SIGNALS

# Long-lived helpers of libraries. They never open a GPU, so they may stay with a warm process.
_MOST_ZOMBIES = 20
_PYTHON_HELPERS = (  # Where each module keeps its helper's process id
    ("multiprocessing.resource_tracker", "_resource_tracker", "_pid"),
    ("multiprocessing.forkserver", "_forkserver", "_forkserver_pid"),
    ("joblib.externals.loky.backend.resource_tracker", "_resource_tracker", "_pid"),
)
_TORCH_HELPERS = ("bin/torch_shm_manager", "_inductor/compile_worker/__main__.py")
_MASKS = tuple(map(os.fsencode, SET_BY_LEASE))
_SIGNALS = tuple(signal.Signals[f"SIG{name}"] for name in STOP_SIGNALS)
_NOTHING_TO_WAIT_FOR = (0, 3, 4, 201, 709)  # Success; the driver is not started or has ended; no context
_NO_DRIVER = (34, 35, 100, 803)  # The toolkit's stub; too old; no device; not the kernel module's version

_driver: list[Any] = []  # Once a task has loaded it
remarks: list[str] = []  # For the present call's client

_STUDY_COPIED = (
    "changed its own copy of an Optuna study that is kept in memory, so your study has none of the parameters or "
    "trials that it made. Use gpulease.optuna.optimize(study, objective, n_trials)."
)


class Leftovers:
    """The state of a runner before its first task, to compare with after each."""

    def __init__(self, is_own_handler: Callable[[object], bool]) -> None:
        self._live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Far quicker to read
        self._is_own_handler = is_own_handler
        self._masks = self._present_masks()
        self._streams = (sys.stdout, sys.stderr)
        self._handlers = tuple(map(getsignal, _SIGNALS))

    def bar_other_functions(self) -> bool:
        """Return whether a function has left something behind. That is not undone: its next call may rely on it."""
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
        return self._masks != self._present_masks() or closed or (not residents.copies and _has_left_processes())

    def _present_masks(self) -> list[bytes | None]:
        return [self._live.get(name) for name in _MASKS]


def left_processes() -> list[str]:
    """Return the names of the processes that a task has left running."""
    return [tree.name_of(pid) for pid in tree.descendants() if _is_left(pid)]


def _has_left_processes() -> bool:
    """Ended orphans count once they pile up. Collecting them here could take a status that the user's code awaits."""
    found = tree.descendants()
    return sum(map(tree.is_zombie, found)) > _MOST_ZOMBIES or any(map(_is_left, found))


def _is_left(pid: int) -> bool:
    return not tree.is_zombie(pid) and not _is_helper(pid)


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


def wait_for_kernels() -> None:
    """Wait for the kernels that a function has started, which run on after it. Raise if one has failed."""
    torch = sys.modules.get("torch")
    if hasattr(torch, "cuda") and torch and torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):
                torch.cuda.synchronize(device)
        return
    if not _driver:
        cuda = loaded_cuda()
        if not hasattr(cuda, "cuCtxSynchronize"):
            return
        _driver.append(cuda)
    code = _driver[0].cuCtxSynchronize()
    if code not in _NOTHING_TO_WAIT_FOR + _NO_DRIVER:
        text = ctypes.c_char_p()
        if hasattr(_driver[0], "cuGetErrorString"):
            _driver[0].cuGetErrorString(code, ctypes.byref(text))
        problem = os.fsdecode(text.value or b"")
        raise RuntimeError(f"CUDA error: {problem} (code {code}), in a kernel that the task started")


@contextmanager
def watching_studies(arguments: Iterable[Any]) -> Iterator[None]:
    """Remark on a change to an in-memory study. A task that is passed one, or its trial, gets only a copy."""
    optuna = sys.modules["optuna"]
    studies = (each.study if type(each) is optuna.Trial else each for each in arguments)
    in_memory = optuna.storages.InMemoryStorage
    copies = [each for each in studies if type(each) is optuna.Study and type(each._storage) is in_memory]
    before = list(map(_parameter_counts, copies))
    yield
    if list(map(_parameter_counts, copies)) != before:
        remarks.append(_STUDY_COPIED)


def _parameter_counts(study: Any) -> list[int]:
    return [len(trial.params) for trial in study.get_trials(deepcopy=False)]
