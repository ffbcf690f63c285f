"""What a runner has loaded and keeps between calls, what that came from, and whether it still holds."""

import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import PurePath
from types import ModuleType
from typing import Any

from gpulease._host.child.sources import FileState, file_state, is_library, is_users, users_file
from gpulease._host.child.state.randomness import Seeds, Streams
from gpulease._host.child.state.surroundings import ProcessState
from gpulease._host.child.state.variables import SCALARS

_MOST_ISOLATED_MISSES = 100  # Of one cache. One that has more holds results, not models, and must stay quick.
_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
_READ_NATIVELY = (  # Python does not see these being opened.
    *(".safetensors", ".gguf", ".onnx", ".engine", ".plan", ".tflite", ".pb", ".bin", ".pt", ".ckpt", ".keras"),
    *(".h5", ".hdf5", ".nc", ".parquet", ".arrow", ".feather", ".index", ".faiss", ".model", ".ubj", ".cbm"),
)
_MOST_ENTRIES = 1000
_LONGEST_PATH = 4096
_MOST_NOTED = 100_000

Files = dict[str, FileState | None]


class Reads:
    """A record of the files that Python reads and the folders that it lists. Make only one: its hook stays."""

    def __init__(self) -> None:
        self.clear()

        def audit(event: str, arguments: tuple[Any, ...]) -> None:  # Python calls a method far more slowly here.
            if event in _EVENTS and isinstance(arguments[0], str | bytes | os.PathLike):
                self._note_event(event, arguments)

        sys.addaudithook(audit)
        self._note_missing_files()

    def clear(self) -> None:
        self._read: Files = {}
        self._named: Files = {}
        self._written: set[str] = set()

    def _note_missing_files(self) -> None:
        """Notice failed checks such as `os.path.exists(path)`, for which Python has no audit event."""
        real = os.stat

        @functools.wraps(real)
        def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
            try:
                return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
            except FileNotFoundError:
                if dir_fd is None and len(self._read) < _MOST_NOTED:
                    with suppress(OSError):
                        name = os.path.abspath(os.fsdecode(path))
                        if _is_data(name):
                            self._read.setdefault(name, None)
                raise

        os.stat = stat
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supporting.add(stat)

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        with suppress(OSError, ValueError):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if len(self._read) + len(self._written) > _MOST_NOTED or not _is_data(path):
                return
            if event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._written.update((path, os.path.dirname(path)))
            elif path not in self._read and not _is_importing(event):
                self._read[path] = file_state(path)

    def note_paths(self, values: Iterable[object], *, of_any_kind: bool = False) -> None:
        """Count the models and tables that these values name as read, because native code may have read them."""
        read, self._read = self._read, {}  # Without our own listings
        self._named = files_named(values, of_any_kind=of_any_kind) | self._named
        self._read = read

    def take(self) -> Files:
        files = self.so_far()
        self.clear()
        return files

    def so_far(self) -> Files:
        """Return what was read since the last `clear`, without what this process writes.

        A named file that lies beside such a one, and is of its kind, is taken for the output of another copy.
        """
        if not (self._read or self._named):
            return {}
        written = self._written | open_for_writing()
        outputs = set(map(_folder_and_kind, written))
        files = {path: state for path, state in self._named.items() if _folder_and_kind(path) not in outputs}
        files |= {path: state for path, state in self._read.items() if path not in written}
        # Without what it has made since, such as folders
        return {path: state for path, state in files.items() if state or not file_state(path)}

    @contextmanager
    def isolated(self, files: Files) -> Iterator[None]:
        """Add what is read meanwhile to `files`."""
        outer = self._read, self._named, self._written
        self.clear()
        try:
            yield
        finally:
            files |= self.take() | files
            self._read, self._named, self._written = outer


def _folder_and_kind(path: str) -> tuple[str, str]:
    suffix = os.path.splitext(path)[1]
    return (os.path.dirname(path), suffix) if suffix in _READ_NATIVELY else (path, "")


def files_named(values: Iterable[object], *, of_any_kind: bool) -> Files:
    """Return the models and tables that these values or their folders name, and other files if `of_any_kind`."""
    return {path: file_state(path) for path in _paths_among(values, of_any_kind)}


def have_changed(files: Files) -> bool:
    return any(file_state(path) != state for path, state in files.items())


def _is_data(path: str) -> bool:
    is_system = path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
    return not (is_system or path.endswith((".py", ".pyc", ".lock")) or "__pycache__" in path or is_library("", path))


def _is_importing(event: str) -> bool:
    """Return True while Python lists the folders of its path, to find modules and the metadata of packages."""
    return event != "open" and "importlib" in sys._getframe(3).f_code.co_filename


def _paths_among(values: Iterable[object], of_any_kind: bool) -> Iterator[str]:
    for value in values:
        name = str(value) if issubclass(type(value), str | PurePath) else ""
        if 0 < len(name) < _LONGEST_PATH and "\n" not in name:
            with suppress(OSError, ValueError):
                path = os.path.abspath(name)
                if os.path.isdir(path):
                    with os.scandir(path) as entries:
                        listed = [each.path for each in itertools.islice(entries, _MOST_ENTRIES)]
                    yield from (each for each in listed if each.endswith(_READ_NATIVELY))
                elif _is_data(path) and (path.endswith(_READ_NATIVELY) or (of_any_kind and os.path.isfile(path))):
                    yield path


def open_for_writing() -> set[str]:
    """Return the paths of this process's writable descriptors, without devices such as GPUs."""
    paths = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.lstat(f"/proc/self/fd/{fd}").st_mode & 0o200:
                paths.add(os.readlink(f"/proc/self/fd/{fd}"))
    return {path for path in paths if not path.startswith(("/dev/nvidia", "/dev/dri", "/dev/kfd", "anon_inode"))}


class Loads:
    """A runner's loads. Make only one: it patches the process's imports and caches."""

    def __init__(self, process: ProcessState, streams: Streams, importing: Callable[[str], Any]) -> None:
        """Run each import that is not part of another in the context that `importing` gives."""
        self._process = process
        self._streams = streams
        self._importing = importing
        self.reads = Reads()
        self.seeds = Seeds(0, 0, 0)
        self.callers_modules: frozenset[str] = frozenset()
        self.files: Files = {}  # That loads read
        self.caches: dict[int, Any] = {}  # Those of the user's that have content
        self.missed: list[Any] = []  # The same, for the present call
        self.has_unseen_reads = False  # In the present call, a cache was filled with its reads among the call's.
        self._imported_files: Files = {}
        self._marks: dict[Any, object] = {}
        self._patch_imports()
        self._patch_caches()

    def suit(self, marks: Mapping[Any, object], *, is_warm: bool) -> bool:
        """Return True if all that is loaded would be loaded the same for a submission with these marks."""
        if is_warm and any(self._marks.get(key, mark) != mark for key, mark in marks.items()):
            return False
        self._marks = (self._marks if is_warm else {}) | dict(marks)
        return True

    def files_have_changed(self) -> bool:
        return have_changed(self.files) or have_changed(self._imported_files)

    def forget(self) -> None:
        for cache in self.caches.values():
            cache.cache_clear()
        self.caches.clear()
        self.files.clear()

    @contextmanager
    def loading(self, seeds: Seeds, arguments: Iterable[object]) -> Iterator[set[str]]:
        """Run a load apart from its call. Yield a set that then has the names of the streams that it drew from."""
        drawn: set[str] = set()
        keeping = self._process.keeping(callers_first=False)
        with self.reads.isolated(self.files), keeping, self._streams.isolated(seeds, drawn):
            self.reads.note_paths(arguments, of_any_kind=True)
            yield drawn

    def _patch_imports(self) -> None:
        real = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            _set_exec_module(real)  # For the imports inside this one, and their tracebacks
            try:
                with self._importing(module.__name__), self._isolated_import(module.__name__):
                    real(loader, module)
            finally:
                _set_exec_module(exec_module)

        _set_exec_module(exec_module)

    @contextmanager
    def _isolated_import(self, name: str) -> Iterator[None]:
        """Isolate an import. Only a process's first call imports, and must not get other random numbers for that."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        is_own = bool(users_file(name))
        with (
            self.reads.isolated(self._imported_files if is_own else {}),
            self._process.keeping(callers_first=not is_own or name in self.callers_modules),
            self._streams.isolated(self.seeds.mixed_with(name), set()),
        ):
            yield

    def _patch_caches(self) -> None:
        real = functools.lru_cache

        def decorate(parameters: tuple[Any, bool], function: Any) -> Any:
            if not (is_users(function) or _is_called_by_users_code()):
                return real(*parameters)(function)
            loader = _Loader(self, function)
            loader.cache = functools.update_wrapper(real(*parameters)(loader.call), function)
            loader.cache.gpulease_loader = loader
            return loader.cache

        @functools.wraps(real)
        def lru_cache(maxsize: Any = 128, typed: bool = False) -> Any:
            if callable(maxsize):
                return decorate((128, typed), maxsize)
            return functools.partial(decorate, (maxsize, typed))

        functools.lru_cache = lru_cache


def _set_exec_module(method: Any) -> None:
    SourceFileLoader.exec_module = method  # type: ignore[method-assign]


def _is_called_by_users_code() -> bool:
    """Return True for `load = functools.cache(torch.load)`, in a module or in a function that was pickled."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in ("functools", __name__):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module == "gpulease._host.child.pickling" or not is_library(module, frame.f_code.co_filename)


@dataclass(eq=False)
class _Loader:
    """What one of the user's caches calls when it misses."""

    loads: Loads
    function: Callable[..., Any]
    cache: Any = None
    misses: int = 0

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        loads = self.loads
        self.misses += 1
        if not loads.missed or loads.missed[-1] is not self.cache:
            loads.caches[id(self.cache)] = self.cache
            loads.missed.append(self.cache)
        if self.misses > _MOST_ISOLATED_MISSES or threading.current_thread() is not threading.main_thread():
            loads.has_unseen_reads = True
            return self.function(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        name = getattr(self.function, "__qualname__", "")
        seeds = loads.seeds.mixed_with(name, [each for each in arguments if type(each) in SCALARS])
        with loads.loading(seeds, arguments):
            return self.function(*args, **kwargs)
