"""What a runner has loaded and keeps between calls, what that came from, and whether it still holds."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any
from weakref import WeakSet

from gpulease._host.child.sources import is_library, is_users, users_file
from gpulease._host.child.state.randomness import Seeds, Streams
from gpulease._host.child.state.reads import Files, Reads, have_changed
from gpulease._host.child.state.surroundings import ProcessState
from gpulease._host.child.state.variables import SCALARS

_MOST_FILES = 100_000  # That loads have read. More come from a cache of items, which would grow for ever.
_MOST_ISOLATED_MISSES = 100  # Of one cache. One that has more holds results, not models, and must stay quick.


class Loads:
    """A runner's loads: imports, constructors of residents, and misses of the user's caches.

    Each has random streams of its own, so that all copies are equal. The runner is outdated once a file that they have
    read or looked for has changed, or a variable that the code names. Make only one: it patches imports and caches.
    """

    def __init__(self, process: ProcessState, streams: Streams, importing: Callable[[str], Any]) -> None:
        """Run each import that is not part of another in the context that `importing` gives."""
        self._process = process
        self._streams = streams
        self._importing = importing
        self.reads = Reads()
        self.seeds = Seeds(0, 0, 0)
        self.callers_modules: frozenset[str] = frozenset()
        self.files: Files = {}  # That loads read
        self.drawn: set[str] = set()  # The random streams that loads drew from
        self.caches: WeakSet[Any] = WeakSet()  # Those of the user's that have content. A call may make its own.
        self.missed: list[Any] = []  # The same, for the present call
        self.has_unseen_reads = False  # In the present call, a cache was filled with its reads among the call's.
        self._imported_files: Files = {}
        self._has_dropped_files = False
        self._marks: dict[Any, object] = {}
        self._patch_imports()
        self._patch_caches()

    def suit(self, marks: Mapping[Any, object], *, is_warm: bool) -> bool:
        """Return True if all that is loaded would be loaded the same for a submission with these marks."""
        if is_warm and any(self._marks.get(key, mark) != mark for key, mark in marks.items()):
            return False
        self._marks = (self._marks if is_warm else {}) | dict(marks)
        return True

    def add_files(self, files: Files) -> None:
        """Note more files of loads. Once there are too many to follow, the loads serve no later submission."""
        if len(self.files) < _MOST_FILES:
            self.files = files | self.files
        elif files:
            self._has_dropped_files = True

    def files_have_changed(self) -> bool:
        return self._has_dropped_files or have_changed(self.files) or have_changed(self._imported_files)

    def forget(self) -> None:
        for cache in self.caches:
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
        self.drawn |= drawn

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
            loads.caches.add(self.cache)
            loads.missed.append(self.cache)
        if self.misses > _MOST_ISOLATED_MISSES or threading.current_thread() is not threading.main_thread():
            loads.has_unseen_reads = True
            return self.function(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        name = getattr(self.function, "__qualname__", "")
        seeds = loads.seeds.mixed_with(name, [each for each in arguments if type(each) in SCALARS])
        with loads.loading(seeds, arguments):
            return self.function(*args, **kwargs)
