"""A caller's folder, path, arguments, changed variables and modes: taking note of them, and setting them up."""

import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from gpulease._host.child.site import gpulease_hook
from gpulease._host.child.site.gpulease_imports import when_imported
from gpulease._host.child.sources import is_library, users_file
from gpulease._host.child.state.modes import IRRELEVANT_TO_LOADS, MODES, modes_of
from gpulease._host.child.state.variables import user_modules
from gpulease._host.child.submitter import is_default, set_by_lease
from gpulease._model.lease import LEASE_VARIABLE, RESTARTS_VARIABLE, SET_BY_LEASE

Environ = dict[bytes, bytes]
Setting = tuple[str, str]  # One of those below, or a framework and one of its modes

FOLDER = ("os", "folder")
ARGUMENTS = ("sys", "argv")
_VARIABLE = "environ"
_NEVER_SENT = (*SET_BY_LEASE, "GPU_DEVICE_ORDINAL", "GPULEASE_", "DASK_INTERNAL_", "PYTHONHASHSEED")
_SET_BY_DASK = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_SET_FOR_EACH_CALL = tuple(map(os.fsencode, (LEASE_VARIABLE, RESTARTS_VARIABLE)))
_READ_BY_NO_IMPORT = ("PYTEST_CURRENT_TEST",)
_live: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]  # Far quicker to compare


class Surroundings(NamedTuple):
    variables: Mapping[str, str | None] = {}
    settings: Mapping[Setting, object] = {}
    path: tuple[str | None, ...] = ()  # The user's own folders. None stands where the libraries begin.
    homes: Mapping[str, str] = {}  # The folder that each of the user's top modules was imported from

    def for_loads(self) -> dict[Setting, object]:
        return {setting: value for setting, value in self.settings.items() if setting[1] not in IRRELEVANT_TO_LOADS}


def present_surroundings(inherited: Environ | None = None) -> Surroundings:
    settings: dict[Setting, object] = {ARGUMENTS: list(sys.argv)}
    if folder := _folder():
        settings[FOLDER] = folder
    for framework in MODES.keys() & sys.modules.keys():
        settings |= modes_of(framework)
    path = _users_path(tuple(map(str, sys.path)), folder or "/")
    return Surroundings(changed_variables(inherited), dict(sorted(settings.items())), path, _homes())


@lru_cache(maxsize=1)
def _users_path(path: tuple[str, ...], folder: str) -> tuple[str | None, ...]:
    entries = (os.path.normpath(os.path.join(folder, entry)) for entry in path)
    ours = os.path.dirname(gpulease_hook.__file__)
    own = (each for each in entries if each != ours and "dask-scratch-space" not in each)
    return tuple(dict.fromkeys(None if _is_interpreters(each) else each for each in own))


def _is_interpreters(folder: str) -> bool:
    """Return True for a folder of the Python installation. Another host's Python has its own."""
    is_installed = folder.startswith((sys.prefix, sys.base_prefix, site.getuserbase()))
    return is_installed and (is_library("", f"{folder}/") or folder.endswith(".zip"))


def _homes() -> dict[str, str]:
    return _homes_of(tuple((name, users_file(name)) for name in user_modules()))


@lru_cache(maxsize=1)
def _homes_of(modules: tuple[tuple[str, str | None], ...]) -> dict[str, str]:
    homes = {}
    for name, path in modules:
        file = Path(path or "").absolute()
        depth = name.count(".") + (file.stem == "__init__")
        if depth < len(file.parents):
            homes[name.partition(".")[0]] = str(file.parents[depth])
    return homes


_latest: list[Any] = [None, None, {}]  # What was compared at the last look, and what differed


def changed_variables(inherited: Environ | None = None) -> Mapping[str, str | None]:
    """Return the variables that differ from what the workers have inherited, or else from this process's start.

    None stands for one that is unset. The others are left to the worker, whose job may have changed them.
    """
    if _live != _latest[0] or inherited is not _latest[1]:
        now = dict(_live)
        names = sorted({os.fsdecode(name) for name, _ in now.items() ^ (inherited or _at_start()).items()})
        _latest[:] = now, inherited, {name: os.environ.get(name) for name in names if _is_users(name)}
    return _latest[2]  # type: ignore[no-any-return]


@cache
def _at_start() -> dict[bytes, bytes]:
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    return dict(entry.partition(b"=")[::2] for entry in entries if b"=" in entry)


def _is_users(name: str) -> bool:
    """Return False for ours, and for the thread limits that Dask's local cluster sets in the process that starts it."""
    if os.environ.get(name, "") == _SET_BY_DASK.get(name) and "MALLOC_TRIM_THRESHOLD_" in os.environ:
        return False
    return not name.startswith(_NEVER_SENT) and name not in set_by_lease


class ProcessState:
    """The surroundings of this process, which are set back after each call to those that it started with."""

    def __init__(self, folder: str) -> None:
        self.start: dict[Setting, object] = {}  # What each call starts with
        self.kept: dict[Setting, object] = {}  # What loads and imports have set, and rely on
        self._given: dict[Setting, object] = {}
        self._defaults: dict[Setting, object] = {FOLDER: folder, ARGUMENTS: list(sys.argv)}
        self._own_environ = dict(os.environ)
        self._own_path = list(sys.path)
        self._environ = dict(_live)
        self._entered = Surroundings()
        self._frameworks: list[str] = []
        self._imported_by_hydra: list[str] = []  # The frameworks that its import has imported
        self._has_hydra = False
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        for framework in MODES:
            when_imported(framework, partial(self._note_import, framework))
        when_imported("hydra", self._note_hydra)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Import a module from where the caller did, whatever the path has become since."""
        home = self._entered.homes.get(name)
        if not home:
            return None
        # OpenCV adds its own folder while it is imported, and imports a native module of the same name from there.
        added = [
            each for each in sys.path if each not in self._entered.path and f"{each}/".startswith(f"{home}/{name}/")
        ]
        return PathFinder.find_spec(name, [*added, home])

    def suits(self, wanted: Surroundings, *, is_warm: bool) -> bool:
        """Return False if what this process has imported or loaded might have been different in those surroundings.

        Any library may have read a variable. The folder, path, arguments and modes matter only to the user's own code.
        """
        now = self._entered
        if wanted is now:
            return True
        names = {*wanted.variables, *now.variables}.difference(_READ_BY_NO_IMPORT)
        if any(self._variable(name, wanted) != self._variable(name, now) for name in names):
            return False
        homes = _homes()
        if not (homes or is_warm):
            return True
        settings = self._defaults | dict(now.settings)
        return (
            wanted.path == now.path
            and all(settings.get(setting, value) == value for setting, value in wanted.for_loads().items())
            and all(wanted.homes.get(name, home) == home for name, home in homes.items())
        )

    def enter(self, wanted: Surroundings) -> bool:
        """Set up the surroundings. Return False if the folder is not there, so that calls start in the worker's."""
        is_new = wanted is not self._entered
        if is_new:
            if wanted.path != self._entered.path:
                self._set_path(wanted.path)
            names = {*wanted.variables, *self._entered.variables}
            self._entered = wanted
            self._given = {**wanted.settings, **{(_VARIABLE, name): self._variable(name, wanted) for name in names}}
            usable = (each for each in self._given if each[0] not in MODES or each in self._defaults)
            self.start = self._defaults | {each: self._given[each] for each in usable} | self.kept
            for (kind, name), value in self.start.items():
                if kind == _VARIABLE:
                    self._set((kind, name), value)
        folder = self.kept.get(FOLDER) or self._given.get(FOLDER, self._defaults[FOLDER])
        is_there = _change_folder(folder)  # By name, because it may have been deleted and made again
        if not is_there:
            _change_folder(self._defaults[FOLDER])
        self.start[FOLDER] = _folder()
        if is_new:
            self.restore()
        return is_there or FOLDER not in self._given

    def changes(self) -> dict[Setting, object]:
        """Return the settings that are not as a call should find them, with their present values."""
        now: dict[Setting, object] = {FOLDER: _folder(), ARGUMENTS: sys.argv[:]}
        for framework in self._frameworks:
            now |= modes_of(framework)
        changes = {each: value for each, value in now.items() if value != self.start.get(each, value)}
        if _live != self._environ:
            for name in _SET_FOR_EACH_CALL:
                self._environ[name] = _live.get(name, b"")
        if _live != self._environ:
            names = {os.fsdecode(name) for name, _ in _live.items() ^ self._environ.items()}
            changes |= {(_VARIABLE, name): os.environ.get(name) for name in names.difference(SET_BY_LEASE)}
        return changes

    def restore(self) -> None:
        for setting in self.changes():
            self._set(setting, self._at_start(setting))

    def keep(self, changes: Mapping[Setting, object]) -> None:
        """Let later calls start with these too."""
        self.kept |= changes
        self.start |= changes
        for setting, value in changes.items():
            self._set(setting, value)

    @contextmanager
    def keeping(self, *, callers_first: bool) -> Iterator[None]:
        """Keep what is set meanwhile. With `callers_first`, undo it where the caller has a value of its own."""
        before = self.changes()
        try:
            yield
        finally:
            for setting, value in self.changes().items():
                if setting in before and before[setting] == value:
                    continue
                if not (callers_first and setting in self._given):
                    self.keep({setting: value})
                elif setting in before:
                    self._set(setting, before[setting], is_start=False)
                else:
                    self._set(setting, self._at_start(setting))

    def _variable(self, name: str, surroundings: Surroundings) -> str | None:
        """Return a variable's value there. The lease wins, except with its defaults, such as the caps of memory."""
        if name not in surroundings.variables:
            return self._own_environ.get(name)
        if name == "PYTHONPATH" and set_by_lease.get(name) == "":
            return gpulease_hook.python_path(surroundings.variables[name])
        if name in set_by_lease and not (is_default(name) and surroundings.variables[name]):
            return self._own_environ.get(name)
        return surroundings.variables[name]

    def _at_start(self, setting: Setting) -> object:
        if setting[0] != _VARIABLE:
            return self.start[setting]
        value = self._environ.get(os.fsencode(setting[1]))
        return None if value is None else os.fsdecode(value)

    def _set(self, setting: Setting, value: Any, *, is_start: bool = True) -> None:
        kind, name = setting
        if setting == FOLDER:
            _change_folder(value)
        elif setting == ARGUMENTS:
            sys.argv = list(value)
        elif kind != _VARIABLE:
            MODES[kind][name].set(sys.modules[kind], value)
        elif value is None:
            os.environ.pop(name, None)
            if is_start:
                self._environ.pop(os.fsencode(name), None)
        else:
            os.environ[name] = value
            if is_start:
                self._environ[os.fsencode(name)] = os.fsencode(value)

    def _set_path(self, path: tuple[str | None, ...]) -> None:
        entries = [each for entry in path or [None] for each in ([entry] if entry else self._own_path)]
        sys.path[:] = dict.fromkeys([*entries, *self._own_path])
        PathFinder.invalidate_caches()

    def _note_import(self, framework: str, _: object) -> None:
        """Put off a framework's modes while Hydra is half imported: setting one may import parts of it, and fail."""
        if "hydra" in sys.modules and not self._has_hydra:
            self._imported_by_hydra.append(framework)
        else:
            self._note_framework(framework)

    def _note_hydra(self, _: object) -> None:
        self._has_hydra = True
        while self._imported_by_hydra:
            self._note_framework(self._imported_by_hydra.pop(0))

    def _note_framework(self, framework: str) -> None:
        self._frameworks.append(framework)
        for setting, default in modes_of(framework).items():
            self._defaults[setting] = default
            self.start[setting] = value = self._given.get(setting, default)
            if value != modes_of(framework).get(setting):  # Setting one may have set another.
                self._set(setting, value)


def _folder() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # It was deleted.
        return None


def _change_folder(folder: Any) -> bool:
    try:
        os.chdir(folder)
    except (OSError, TypeError):
        return False
    return True
