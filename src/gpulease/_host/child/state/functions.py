"""A function in a runner. It is unpickled anew after a call has changed it, and keeps only what it loaded lazily."""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpulease._host.child import pickling
from gpulease._host.child.pickling import is_imported
from gpulease._host.child.sources import is_users
from gpulease._host.child.state.modules import LazyWatch, ModuleData, Namespaces, Watch
from gpulease._host.child.state.packing import Unpacked, unpack
from gpulease._host.child.state.variables import ABSENT, Key, Variable, is_constant, is_empty, variables_in

OWN_OBJECTS = "its own objects"  # Such as the arguments of a partial, or the instance of a method

Position = tuple[int, Key]  # The same for a variable in each copy of a function


class Function:
    """A packed function, and its present copy with a watch on each variable and object that came with it."""

    def __init__(self, packed: bytes, modules: ModuleData) -> None:
        self._packed = packed
        self._modules = modules
        self._loaded: dict[Position, tuple[LazyWatch, object]] = {}
        self._caches: list[Any] = []
        self._forget_copy()

    def _forget_copy(self) -> None:
        self.value: Any = ABSENT
        self.watches: list[Watch] = []
        self.lazy: dict[Position, LazyWatch] = {}
        self._namespaces = Namespaces()
        self._numbers: dict[int, int] = {}  # Of the owners of its variables, by id
        self._to_share: dict[Key, object] = {}
        self._shared: list[Key] = []

    def open(self) -> None:
        earlier_caches = iter(list(self._caches))
        with self._modules.deferring_updates():
            unpacked = unpack(self._packed, functools.partial(self._make_cache, earlier_caches))
        self.value = unpacked.value
        self._to_share = unpacked.shared
        for number, (owner, prefix) in enumerate(_owners(unpacked)):
            self._watch_owner(number, owner, prefix)
        if own := list(_own_objects(unpacked)):
            self.watches.append(Watch(Variable({"": own}, "", ("", OWN_OBJECTS)), with_cells=False))
        self.share()

    def share(self) -> None:
        """Make its objects the variables of the modules that had them in the caller, as far as those are imported."""
        for key in list(self._to_share):
            if variable := self._modules.lend(key):
                variable.set(self._to_share.pop(key))
                self._shared.append(key)
                self._watch(variable)

    def note_new_names(self) -> None:
        for variable in self._namespaces.new_variables():
            self.lazy.setdefault(self._position(variable), LazyWatch(variable, ABSENT))

    def close(self) -> None:
        """Drop its copy, but for what that has loaded."""
        if self.value is not ABSENT:
            self._loaded = {place: (each, each.variable.get()) for place, each in self.lazy.items() if each.is_filled}
            for each in self.lazy.values():
                if isinstance(each.variable.owner, type):  # cloudpickle gives the next copy the same class.
                    each.variable.set(ABSENT if each.is_added else None)
            self._modules.take_back(self._shared)
            self._forget_copy()

    def forget_loads(self) -> None:
        for each in self.lazy.values():
            each.empty()
        self._loaded = {}

    def _position(self, variable: Variable) -> Position:
        return self._numbers.get(id(variable.owner), -1), variable.key

    def _watch(self, variable: Variable) -> None:
        if not is_empty(variable.get()):
            self.watches.append(Watch(variable))
            return
        position = self._position(variable)
        self.lazy[position] = watch = LazyWatch(variable, variable.get())
        if position in self._loaded:
            watch.adopt(*self._loaded.pop(position))

    def _watch_owner(self, number: int, owner: Any, prefix: str) -> None:
        self._numbers[id(owner)] = number
        if type(owner) is types.CellType:
            self._watch(Variable(owner, prefix, ("", prefix)))
            return
        added = [each.variable for (place, _), (each, _) in self._loaded.items() if place == number and each.is_added]
        for variable in (*variables_in(owner, "", prefix), *(Variable(owner, each.name, each.key) for each in added)):
            self._watch(variable)
        self._namespaces.add(owner, "", prefix)

    def _make_cache(self, earlier: Iterator[Any], function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
        if (cache := next(earlier, None)) is None:
            cache = pickling.cached(function, parameters)
            self._caches.append(cache)
        cache.__wrapped__ = cache.gpulease_loader.function = function
        return cache


def _by_value(unpacked: Unpacked, kind: type) -> Iterator[Any]:
    found = (each for each in unpacked.objects if issubclass(type(each), kind))
    return (each for each in found if not is_imported(each) and is_users(each))


def _owners(unpacked: Unpacked) -> Iterable[tuple[Any, str]]:
    """Return its globals, cells, classes and function attributes, each with a name or the start of one."""
    owners: dict[int, tuple[Any, str]] = {}
    for function in _by_value(unpacked, types.FunctionType):
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        for owner, name in ((function.__globals__, ""), (vars(function), f"{function.__name__}."), *cells):
            owners.setdefault(id(owner), (owner, name))
    owners |= {id(kind): (kind, f"{kind.__name__}.") for kind in _by_value(unpacked, type)}
    return owners.values()


def _own_objects(unpacked: Unpacked) -> Iterator[object]:
    value = unpacked.value
    parts = [value.func, *value.args, *value.keywords.values()] if type(value) is functools.partial else [value]
    for function in _by_value(unpacked, types.FunctionType):
        parts += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    # The user's functions have watches of their own.
    return (each for each in parts if not (is_constant(each) or (type(each) is types.FunctionType and is_users(each))))
