"""What a runner has loaded and keeps between calls, what that came from, and whether it still holds."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from gpulease._host.child.sources import is_library, is_users, users_file
from gpulease._host.child.state.reads import Files, Reads, have_changed
from gpulease._host.child.state.streams import Seeds, Streams
from gpulease._host.child.state.surroundings import Place
from gpulease._host.child.state.variables import SCALARS

_MISSES_APART = 100  # Of one cache. One that has more holds results, not models, and must stay quick.


class Loads:
    """Make only one: it takes over the process's imports and caches."""

    def __init__(self, place: Place, streams: Streams, importing: Callable[[str], Any]) -> None:
        """`importing` gives a context for each import that is not part of another."""
        self._place, self._streams, self._importing = place, streams, importing
        self.reads = Reads()
        self.seeds = Seeds(0, 0, 0)
        self.callers_modules: frozenset[str] = frozenset()
        self.files: Files = {}  # That loads read
        self.caches: dict[int, Any] = {}  # Those of the user's that have content
        self.missed: list[Any] = []  # The same, for the present call
        self.has_unseen_reads = False  # In the present call, a cache was filled with its reads among the call's.
        self._imported_files: Files = {}
        self._marks: dict[Any, object] = {}
        self._take_over_imports()
        self._take_over_caches()

    def suit(self, marks: Mapping[Any, object], *, is_warm: bool) -> bool:
        """Whether all that is loaded would be loaded the same for a submission with these marks."""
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
        """Run a load apart from its call. Gives a set that then has the names of the streams that it drew from."""
        drawn: set[str] = set()
        with self.reads.apart(self.files), self._place.keeping(callers_first=False), self._streams.apart(seeds, drawn):
            self.reads.note_paths(arguments, of_any_kind=True)
            yield drawn

    def _take_over_imports(self) -> None:
        real = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            _set_exec_module(real)  # For the imports inside this one, and their tracebacks
            try:
                with self._importing(module.__name__), self._import_apart(module.__name__):
                    real(loader, module)
            finally:
                _set_exec_module(exec_module)

        _set_exec_module(exec_module)

    @contextmanager
    def _import_apart(self, name: str) -> Iterator[None]:
        """Only a process's first call imports, so it must not get other random numbers for that."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        is_own = bool(users_file(name))
        with (
            self.reads.apart(self._imported_files if is_own else {}),
            self._place.keeping(callers_first=not is_own or name in self.callers_modules),
            self._streams.apart(self.seeds.mixed_with(name), set()),
        ):
            yield

    def _take_over_caches(self) -> None:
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
    """As in `load = functools.cache(torch.load)`, in a module or in a function that was pickled."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in ("functools", __name__):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    return module == "gpulease._host.child.pickling" or not is_library(module, frame.f_code.co_filename)


class _Loader:
    """What one of the user's caches calls when it misses."""

    cache: Any = None

    def __init__(self, loads: Loads, function: Callable[..., Any]) -> None:
        self._loads, self.function, self._misses = loads, function, 0

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        loads = self._loads
        self._misses += 1
        if not loads.missed or loads.missed[-1] is not self.cache:
            loads.caches[id(self.cache)] = self.cache
            loads.missed.append(self.cache)
        if self._misses > _MISSES_APART or threading.current_thread() is not threading.main_thread():
            loads.has_unseen_reads = True
            return self.function(*args, **kwargs)
        arguments = [*args, *kwargs.values()]
        name = getattr(self.function, "__qualname__", "")
        with loads.loading(
            loads.seeds.mixed_with(name, [each for each in arguments if type(each) in SCALARS]), arguments
        ):
            return self.function(*args, **kwargs)
