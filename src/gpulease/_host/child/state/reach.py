"""Which variables a function may use, going by the names in its code and in all the user's code that it leads to.

A variable that is missed still travels if it is small. It only does not count when deciding what may stay loaded.
"""

import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from gpulease._host.child.bytecode import closure_of, uses_in
from gpulease._host.child.lazy_imports import resolve_imported
from gpulease._host.child.pickling import is_imported
from gpulease._host.child.sources import is_users
from gpulease._host.child.state.summary import Summary, search, summarise
from gpulease._host.child.state.variables import (
    ABSENT,
    SCALARS,
    Key,
    ModuleVariables,
    Variable,
    is_code,
    module_variables,
    user_modules,
)
from gpulease._model.leased import Leased, Wrapper

_MOST_FUNCTIONS = 500  # The nearest. A large library that is installed for editing counts as the user's code.
_MOST_LOOKED_INTO = 100
_ANY_NAME = frozenset({"vars", "globals", "eval", "exec", "__dict__", "getattr", "getmembers"})

_of_constants: WeakKeyDictionary[ModuleVariables, dict[Variable, Summary]] = WeakKeyDictionary()


class Reach:
    def __init__(self, code: Iterable[object], examine: Callable[[object], Summary] = summarise) -> None:
        """Start from these functions, classes, modules, tasks and residents. `examine` summarises a variable."""
        self._examine = examine
        self.names: set[str] = set()
        self.read: set[str] = set()  # Those that are used for more than adding to a collection
        self.functions: list[types.FunctionType] = []
        self.leased: list[Leased] = []
        self.generators: list[Any] = []  # Those that tasks and variables hold
        self.modules: dict[str, None] = {}
        self.variables: dict[Key, tuple[Variable, Summary]] = {}  # Of those modules
        self._users = set(user_modules())
        self._open_to_all: set[str] = set()  # Modules whose variables may be looked up by any name
        self._held: list[object] = []  # By functions that travel with their variables
        self._seen: dict[int, object] = {}
        self._waiting = deque(code)
        while self._waiting and len(self.functions) < _MOST_FUNCTIONS:
            while self._waiting and len(self.functions) < _MOST_FUNCTIONS:
                self._visit(self._waiting.popleft())
            self._look_up_names()
        self.is_whole = not self._waiting

    def values(self) -> Iterator[object]:
        """The constants of its code, the values of its variables, and what those hold directly."""
        values = [variable.get() for variable, _ in self.variables.values()] + self._held
        for value in (*values, *(each for function in self.functions for each in function.__code__.co_consts)):
            yield value
            inside = value
            with suppress(AttributeError):  # With no code of the user's, such as that of a proxy
                inside = () if is_code(value) else object.__getattribute__(value, "__dict__")
            if type(inside) in (dict, list, tuple) and len(inside) <= _MOST_LOOKED_INTO:
                yield from inside.values() if type(inside) is dict else inside

    def _look_up_names(self) -> None:
        for name in list(self.modules):
            resolve_imported(vars(sys.modules[name]), self.names)
            by_name = (module := module_variables(name)).by_name
            for each in list(by_name) if name in self._open_to_all else self.names & by_name.keys():
                for variable in by_name[each]:
                    if variable.key not in self.variables:
                        self.variables[variable.key] = variable, self._add(self._summary_of(variable, module))

    def _summary_of(self, variable: Variable, module: ModuleVariables) -> Summary:
        if variable not in module.constants:
            return self._examine(variable.get())
        known = _of_constants.setdefault(module, {})
        if variable not in known:
            known[variable] = summarise(variable.get())
        return known[variable]

    def _add(self, summary: Summary) -> Summary:
        self._waiting += summary.code
        self.generators += summary.generators
        return summary

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        kind = type(value)
        if issubclass(kind, Wrapper):
            if issubclass(kind, Leased):
                self.leased.append(value)
            self._add(search(value._contents()))
        elif issubclass(kind, types.ModuleType):
            self._touch(value.__name__)
        elif issubclass(kind, type):
            self._touch(value.__module__)
            self._waiting += filter(is_users, value.__mro__[1:])
            self._add(search(list(vars(value).values())))
        else:
            self._visit_function(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        uses, home = uses_in(function.__code__), str(function.__globals__.get("__name__"))
        self.functions.append(function)
        self.names |= uses.names | {function.__name__}
        self.read |= uses.read
        self._touch(home)
        imported = [module for name in uses.imports for module in _candidates(name, home)]
        for module in imported:
            self._touch(module)
        resolve_imported(function.__globals__, uses.names)
        named = [function.__globals__.get(name, ABSENT) for name in uses.names]
        if not uses.names.isdisjoint(_ANY_NAME):
            modules = [each.__name__ for each in named if type(each) is types.ModuleType]
            self._open_to_all.update(modules, imported, [home] if uses.names & {"globals", "eval", "exec"} else [])
        has_own_globals = home not in self._users and not is_imported(function)
        held = [*closure_of(function).values(), function.__defaults__, *(named if has_own_globals else ())]
        self._held += held
        if objects := [each for each in held if type(each) not in SCALARS and each is not ABSENT]:
            self._add(search(objects))

    def _touch(self, module: str) -> None:
        if module in self._users:
            self.modules[module] = None


def _candidates(name: str, importer: str) -> list[str]:
    """The modules that an import of this name may mean, whether it is relative or not."""
    parts = importer.split(".")
    names = (".".join([*parts[:length], name]).strip(".") for length in range(len(parts) + 1))
    return [part for each in names for part in (each, each.partition(".")[0]) if part in sys.modules]
