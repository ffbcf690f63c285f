"""What importing the user's modules gives, found by importing them in a new process that is set up like the caller's.

A runner cannot tell that itself. Its import may rightly differ, as when a module looks at its GPUs or its rank.
So `RANK = os.environ.get("RANK")` atop a module is the task's own, while `STAMP = time.time()` is the caller's.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gpulease._host.child import forwarding, sources, tree
from gpulease._host.child.pickling import LAZY, Origin, origin
from gpulease._host.child.state.reads import Files, Reads, have_changed
from gpulease._host.child.state.summary import summarise
from gpulease._host.child.state.surroundings import ProcessState, Setting, Surroundings
from gpulease._host.child.state.variables import module_variables, user_modules

_TIMEOUT = 300  # Seconds
_BASELINE_VARIABLE = "GPULEASE_BASELINE"
_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import main; main(*pickle.load(sys.stdin.buffer))"
)


class Baseline(NamedTuple):
    checksums: Mapping[str, Collection[int | Origin]]  # By path. With those from before its file was edited.
    source: int | None  # The checksum of its file
    spec: object  # Of the caller's module, which gets another when it is reloaded

    def is_of(self, name: str) -> bool:
        return self.spec is _spec_of(name)


class Baselines:
    """The baselines of a caller. They hold until its folder, path or modes change, or what the imports have read."""

    def __init__(self) -> None:
        self._known: dict[str, Baseline] = {}
        self._valid: dict[str, Baseline | None] = {}  # None if importing it failed
        self._situation: object = None
        self._settings: set[Setting] = set()
        self._files: Files = {}  # That the imports read
        self._lock = threading.RLock()

    def of(self, modules: Collection[str], surroundings: Surroundings) -> Mapping[str, Baseline | None]:
        """Return the baselines of these modules and of all that they import, and perhaps of others.

        Give only modules that a runner would import too, because importing one may have effects.
        """
        if _BASELINE_VARIABLE in os.environ:
            raise SystemExit  # A module that submits tasks when it is imported must not do so again.
        with self._lock:
            if self._situation != self._situation_in(surroundings) or have_changed(self._files):
                self._valid = {}
                self._files = {}
                self._situation = self._situation_in(surroundings)
            self._valid = {name: each for name, each in self._valid.items() if not each or each.is_of(name)}
            if unknown := [name for name in modules if name not in self._valid and may_import(name)]:
                self._import(sorted(unknown, key=list(sys.modules).index), surroundings)
                self._situation = self._situation_in(surroundings)
            return self._valid

    def _situation_in(self, surroundings: Surroundings) -> object:
        texts = [_text(path, state) for path, state in self._files.items() if path.endswith(".py")]
        named = {name: value for name, value in surroundings.variables.items() if _is_named(name, *texts)}
        # A framework that was not imported then is none of those modules' concern.
        settings = {each: value for each, value in surroundings.for_loads().items() if each in self._settings}
        return settings, surroundings.path, named

    def _import(self, modules: list[str], surroundings: Surroundings) -> None:
        found, files = _in_new_process(modules, surroundings)
        self._files |= files
        self._settings |= surroundings.settings.keys()
        self._valid |= dict.fromkeys(modules)
        for name, checksums in found.items():
            source = sources.checksum(name)
            before = self._known.get(name)
            # An edit of the file must reach later tasks, though the caller still has the old values.
            earlier = before.checksums if before and before.is_of(name) and before.source != source else {}
            merged = {path: {checksum, *earlier.get(path, ())} for path, checksum in checksums.items()}
            self._valid[name] = Baseline(merged, source, _spec_of(name))
            self._known[name] = Baseline(merged, before.source if before and earlier else source, _spec_of(name))


@lru_cache(maxsize=1024)
def _text(path: str, _: object) -> bytes:
    with suppress(OSError):
        return Path(path).read_bytes()
    return b""


@lru_cache(maxsize=1024)
def _is_named(variable: str, *texts: bytes) -> bool:
    return any(os.fsencode(variable) in text for text in texts)


def _spec_of(name: str) -> object:
    return getattr(sys.modules.get(name), "__spec__", None)


def may_import(name: str) -> bool:
    """Return False while the caller is still importing the module, which means that its import submits tasks."""
    return _BASELINE_VARIABLE not in os.environ and not getattr(_spec_of(name), "_initializing", False)


def _in_new_process(modules: list[str], surroundings: Surroundings) -> tuple[dict[str, dict[str, int | Origin]], Files]:
    with tempfile.TemporaryFile() as answer:
        request = modules, surroundings._replace(variables={}), forwarding.present_logging(), answer.fileno()
        process = subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {_BASELINE_VARIABLE: "1"},
            pass_fds=[answer.fileno()],
            start_new_session=True,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(pickle.dumps(sys.path) + pickle.dumps(request), _TIMEOUT)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        answer.seek(0)
        with suppress(EOFError, pickle.UnpicklingError):
            return pickle.load(answer)  # type: ignore[no-any-return]
    return {}, {}


def _note_each_import() -> dict[str, dict[str, int | Origin]]:
    """Record each module's checksums right after its import, so that a registry filled later counts as changed."""
    found = {}
    real = SourceFileLoader.exec_module

    def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
        real(loader, module)
        if sources.users_file(module.__name__):
            variables = module_variables(module.__name__).by_key
            found[module.__name__] = {path: _checksum_or_origin(each.get()) for (_, path), each in variables.items()}

    SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign,assignment]
    return found


def _checksum_or_origin(value: object) -> int | Origin:
    return origin(value) if type(value) is LAZY else summarise(value).checksum


def main(modules: list[str], surroundings: Surroundings, callers_logging: forwarding.Logging, answer_fd: int) -> None:
    tree.die_with_parent(signal.SIGKILL)
    tree.adopt_orphans()
    try:
        ProcessState(os.curdir).enter(surroundings)
        forwarding.LogMirror(lambda *_: None).follow(callers_logging, "")
        reads = Reads()
        found = _note_each_import()
        for name in modules:
            with suppress(BaseException):
                import_module(name)
        files = reads.take()
        for name in user_modules():
            path = sources.users_file(name) or ""
            files[path] = sources.file_state(path)
        with open(answer_fd, "wb") as answer:
            pickle.dump((found, files), answer)
    finally:
        tree.send(tree.descendants(), signal.SIGKILL)
        os._exit(0)  # With no `atexit` of the user's
