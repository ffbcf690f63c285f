"""The places where the user's code keeps data: globals, cells, attributes of classes and default arguments."""

import enum
import functools
import logging
import operator
import os
import re
import sys
import threading
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence, MutableSet
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import cloudpickle
from cachetools import LRUCache

from gpulease._host.child.pickling import CACHED, LAZY, is_imported, travels_by_value
from gpulease._host.child.sources import users_file
from gpulease._model.request import Wrapper

ABSENT: Any = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

Key = tuple[str, str]  # A module, and the path to a variable in it, such as "Config.lr"

_FROZEN = (logging.Logger, re.Pattern, PurePath, enum.Enum, range)
_CODE = (type, types.ModuleType, types.BuiltinFunctionType, Wrapper)
_COLLECTIONS = (MutableMapping, MutableSequence, MutableSet)
_NOT_THE_USERS = ("__", "@", "_abc_impl", "_is_protocol", "pytestmark")
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_identities: LRUCache[int, tuple[object, str]] = LRUCache(1024)  # Each is kept, so that its id stays its own.
_identities_lock = threading.RLock()
_HELD_ONLY_HERE = 2  # Its entry, and the argument of getrefcount


@dataclass(eq=False, slots=True)
class Variable:
    """A name in a dict of globals, a class or a function; or a cell."""

    owner: Any
    name: str
    key: Key

    @property
    def label(self) -> str:
        return ".".join(filter(None, self.key))

    def get(self) -> Any:
        kind = type(self.owner)
        if kind is dict:
            return self.owner.get(self.name, ABSENT)
        if kind is types.CellType:
            with suppress(ValueError):
                return self.owner.cell_contents
            return ABSENT
        if kind is types.FunctionType:
            return getattr(self.owner, self.name)
        return vars(self.owner).get(self.name, ABSENT)

    def set(self, value: object) -> None:
        kind = type(self.owner)
        if value is self.get():
            return
        if kind is dict:
            self.owner.pop(self.name) if value is ABSENT else self.owner.update({self.name: value})
        elif kind is types.CellType:
            delattr(self.owner, "cell_contents") if value is ABSENT else setattr(self.owner, "cell_contents", value)
        elif kind is types.FunctionType:
            setattr(self.owner, self.name, _as_defaults(value, self.get()))
        elif value is ABSENT:
            type.__delattr__(self.owner, self.name)
        else:
            type.__setattr__(self.owner, self.name, value)


def is_code(value: object) -> bool:
    """Return True for a module, a class, a descriptor, or a function that can be found by its name."""
    kind = type(value)
    if kind is types.FunctionType or kind is CACHED:
        return is_imported(value)
    if kind is LAZY or issubclass(kind, _CODE):
        return True
    return hasattr(kind, "__get__") and kind.__module__ in ("builtins", "_collections")


def is_constant(value: Any) -> bool:
    """Return True if nothing in this value can change, so that its identity says all."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    return kind in SCALARS or issubclass(kind, _FROZEN) or kind.__module__ in ("typing", "__future__") or is_code(value)


def is_empty(value: Any) -> bool:
    """Return True if a variable with this value may be waiting for something that is loaded lazily."""
    if value is None or value is ABSENT:
        return True
    with suppress(Exception):
        return issubclass(type(value), MutableMapping | MutableSequence | MutableSet | str | tuple) and not len(value)
    return False


def length_of(value: Any) -> int:
    return len(value) if issubclass(type(value), _COLLECTIONS) else 0


def namespace_of(owner: Any) -> Mapping[str, Any]:
    return owner if type(owner) is dict else vars(owner)


def variables_in(owner: Any, module: str, prefix: str = "") -> Iterator[Variable]:
    """Yield the variables of a dict of globals or a class, without those that Python and pytest keep there."""
    for name in list(namespace_of(owner)):
        if type(name) is str and not name.startswith(_NOT_THE_USERS):
            yield Variable(owner, name, (module, prefix + name))


class ModuleVariables:
    """The variables of one of the user's modules, and of the classes and functions that it defines."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.owners: list[tuple[Any, str]] = []  # Its globals and classes, each with the start of its paths
        self.constants: dict[Variable, None] = {}
        self.data: list[Variable] = []
        self.by_name: defaultdict[str, list[Variable]] = defaultdict(list)
        self._seen: list[tuple[Mapping[str, Any], list[str], list[str], list[object]]] = []
        self._add_all(vars(sys.modules[name]), "")
        self.by_key = {variable.key: variable for variable in (*self.constants, *self.data)}

    def is_current(self) -> bool:
        """Return False once a name was added or removed, or a constant replaced."""
        return vars(sys.modules[self.name]) is self.owners[0][0] and all(
            list(namespace) == names and all(map(operator.is_, map(namespace.get, constant), values))
            for namespace, names, constant, values in self._seen
        )

    def _add_all(self, owner: Any, prefix: str) -> None:
        self.owners.append((owner, prefix))
        namespace = namespace_of(owner)
        constant = []
        for variable in variables_in(owner, self.name, prefix):
            value = variable.get()
            self.by_name[variable.name].append(variable)
            if not (is_constant(value) or self._defines(value)):
                self.data.append(variable)
                continue
            constant.append(variable.name)
            if not is_submodule(variable):
                self.constants[variable] = None
            self._add_members(_definition(value), variable)
        self._seen.append((namespace, list(namespace), constant, [namespace[name] for name in constant]))

    def _defines(self, value: Any) -> bool:
        return type(value) is types.FunctionType and value.__globals__ is self.owners[0][0]

    def _add_members(self, value: Any, holder: Variable) -> None:
        if not issubclass(type(value), type | types.FunctionType):
            return
        if not (self._defines(value) or (value.__module__, value.__qualname__) == holder.key):
            return
        if type(value) is types.FunctionType:
            self._add_parts_of_function(value, holder)
        elif not issubclass(value, enum.Enum):
            self._add_all(value, f"{holder.key[1]}.")

    def _add_parts_of_function(self, function: Any, holder: Variable) -> None:
        """Add cells and defaults. A library's wrapper gives only an empty cache, or a `singledispatch` registry."""
        path = holder.key[1]
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        found = [Variable(cell, name, (self.name, f"{path}.{name}")) for cell, name in cells]
        if users_file(function.__globals__.get("__name__", "")):
            if vars(function).keys() - {"__wrapped__", "pytestmark"}:
                self._add_all(vars(function), f"{path}.")
            found = [each for each in found if not (type(each.get()) is types.FunctionType or is_code(each.get()))]
            for name in _DEFAULTS:
                defaults = getattr(function, name) or ()
                if not all(map(is_constant, defaults.values() if type(defaults) is dict else defaults)):
                    found.append(Variable(function, name, (self.name, f"{path}.{name}")))
        elif function.__globals__ is vars(functools) and hasattr(function, "registry"):
            found = [_Dispatch(function, "registry", (self.name, f"{path}.registry"))]
        else:
            found = [each for each in found if issubclass(type(each.get()), MutableMapping) and is_empty(each.get())]
        self.data += found
        self.by_name[holder.name] += found


class _Dispatch(Variable):
    """The implementations of a `functools.singledispatch` function."""

    def get(self) -> Any:
        return self._cell().cell_contents

    def set(self, value: object) -> None:
        self._cell().cell_contents = value
        self.owner._clear_cache()

    def _cell(self) -> types.CellType:
        dispatch = self.owner.dispatch
        return dispatch.__closure__[dispatch.__code__.co_freevars.index("registry")]  # type: ignore[no-any-return]


def is_submodule(variable: Variable) -> bool:
    return variable.get() is sys.modules.get(variable.label, ABSENT)


def _as_defaults(value: object, present: Any) -> object:
    """Return valid defaults. A placeholder for defaults that could not travel takes the place of each."""
    if type(value) in (tuple, dict, type(None)):
        return value
    if type(present) is dict:
        return {name: each if is_constant(each) else value for name, each in present.items()}
    return present and tuple(each if is_constant(each) else value for each in present)


def _definition(value: Any) -> Any:
    if issubclass(type(value), Wrapper):
        return value._unwrap()
    return value.__func__ if type(value) in (staticmethod, classmethod) else value


_modules: dict[str, ModuleVariables] = {}


def module_variables(name: str) -> ModuleVariables:
    if name not in _modules or not _modules[name].is_current():
        _modules[name] = ModuleVariables(name)
    return _modules[name]


def user_modules() -> list[str]:
    """Return the user's own modules that this process has imported, and that a runner would import too."""
    latest = None
    with suppress(RuntimeError):  # Another thread is importing.
        latest = next(reversed(sys.modules.keys()))
    # Any import changes one of the first two.
    names = _user_modules(len(sys.modules), latest, *cloudpickle.list_registry_pickle_by_value())
    return [name for name in names if name in sys.modules]


@functools.lru_cache(maxsize=1)
def _user_modules(*_: object) -> list[str]:
    own = (name for name, module in sys.modules.copy().items() if users_file(name) and module.__name__ == name)
    return [name for name in own if not travels_by_value(name)]


def identity(value: object) -> str:
    """Return a name for an object of the caller, so that two equal ones stay two after pickling."""
    with _identities_lock:
        if id(value) not in _identities:
            _identities[id(value)] = value, os.urandom(8).hex()
        return _identities[id(value)][1]


def forget_unused() -> None:
    """Drop the identities of objects that nothing else holds. Dicts, lists and cells take no weak references."""
    with _identities_lock:
        for address in [key for key, entry in _identities.items() if sys.getrefcount(entry[0]) <= _HELD_ONLY_HERE]:
            del _identities[address]
