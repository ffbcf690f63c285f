"""Reading from a function's code where it may keep a model, and whether other functions would load the same one.

A loader is a function that is cached, or that sets or fills a global. Tasks share a model if they call the same loaders
with the same constant arguments.
"""

import dis
import functools
import reprlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpulease._child.pickling import CACHED, is_imported
from gpulease._child.sources import is_library, users_file
from gpulease._dask.bytecode import closure_of
from gpulease._model.leased import Leased
from gpulease._model.text import plain

_CALLS = frozenset({"CALL", "CALL_KW", "CALL_FUNCTION_EX"})
_FILLING_METHODS = frozenset({"setdefault", "update", "append", "add", "extend"})
_CONSTANTS = (str, bytes, int, float, bool, type(None))
_MOST_FUNCTIONS = 200


class Wrapper:
    """What a decorator of ours leaves under the name of a function or class."""

    def _unwrap(self) -> Any:
        raise NotImplementedError

    def _reduce_within_a_task(self) -> tuple[Any, ...]:
        raise NotImplementedError


@dataclass
class Stores:
    loaders: list[str] = field(default_factory=list)  # As people would write their calls
    places: list[tuple[Any, str]] = field(default_factory=list)  # The globals that they fill, each after a user of it
    shared: list[object] = field(default_factory=list)  # What identifies the model. Empty if only the task itself does.


def stores_of(function: object) -> Stores:
    search = _Search()
    search.visit(function, None, None)
    found = sorted(search.found.items(), key=lambda item: item[0])
    places = {(each.__module__, name): (each, name) for each, name in search.places}
    return Stores(
        list(dict.fromkeys(label for (_, label, _), _ in found)),
        [places[key] for key in sorted(places, key=repr)],
        [each for _, each in found] if search.is_shared else [],
    )


_Arguments = tuple[tuple[str, Any], ...] | None  # The instructions that make them. None if they are not known.


class _Code(NamedTuple):
    names: tuple[str, ...]
    assigned: frozenset[str]  # Globals and cells that it rebinds
    filled: frozenset[str]  # ...or sets an item or attribute of
    calls: dict[str, list[_Arguments]]  # By the last name of what is called


@functools.lru_cache(maxsize=4096)
def _read(code: types.CodeType) -> _Code:
    """In every Python, a call or an assignment starts at the same place in the source as the name that it is on."""
    names, assigned, filled = dict.fromkeys((*code.co_names, *code.co_freevars)), set(), set()
    calls: dict[str, list[_Arguments]] = {}
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "PUSH_NULL", "PRECALL")]
    starts = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
    outer: dict[object, str] = {}
    callees: dict[object, int] = {}
    for number, (step, start) in enumerate(zip(steps, starts, strict=True)):
        is_outer = step.opname.endswith("GLOBAL") or (step.opname.endswith("DEREF") and step.argval in code.co_freevars)
        if is_outer and step.opname.startswith("STORE"):
            assigned.add(step.argval)
        elif is_outer or step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            callees[start] = number
            if is_outer:
                outer[start] = step.argval
            elif step.argval in _FILLING_METHODS and start in outer:
                filled.add(outer[start])
        elif step.opname in ("STORE_SUBSCR", "STORE_ATTR") and start in outer:
            filled.add(outer[start])
        elif step.opname in _CALLS and start in callees:
            callee = callees.pop(start)
            making = tuple((each.opname, _value(each, code)) for each in steps[callee + 1 : number])
            calls.setdefault(steps[callee].argval, []).append(making)
    for inner in (_read(each) for each in code.co_consts if isinstance(each, types.CodeType)):
        names |= dict.fromkeys(inner.names)
        assigned |= inner.assigned.difference(code.co_cellvars)
        filled |= inner.filled.difference(code.co_cellvars)
        for name, each in inner.calls.items():
            calls[name] = calls.get(name, []) + each
    return _Code(tuple(names), frozenset(assigned), frozenset(filled), calls)


def _value(step: dis.Instruction, code: types.CodeType) -> Any:
    return code.co_consts[step.arg or 0] if step.opname == "KW_NAMES" else step.argval


class _Search:
    def __init__(self) -> None:
        self.found: dict[tuple[str, str, str], object] = {}  # By module, label and arguments
        self.places: list[tuple[Any, str]] = []
        self.is_shared = True
        self._seen: set[int] = set()

    def visit(self, value: Any, caller: types.FunctionType | None, name: str | None) -> None:
        """`caller` knows it by this name."""
        kind = type(value)
        if issubclass(kind, Wrapper) and issubclass(kind, Leased):
            if (function := value._unwrap()) is not None:
                self.visit(function, caller, name)
            elif spec := value._model():  # A resident
                self.found["", spec.name, spec.id] = spec.id
        elif kind is functools.partial or kind is types.MethodType:
            self.visit(value.func if kind is functools.partial else value.__func__, None, None)
        elif kind is CACHED and _is_users(value.__wrapped__):
            self._note_loader(value, caller, name)
            before = len(self.places)
            self.visit(value.__wrapped__, None, None)
            if not is_imported(value):
                # It is handed on as a global. Any that it sets in turn would be another function's.
                self.is_shared &= before == len(self.places) and bool(caller and name in caller.__globals__)
                self.places += [(caller, name)] if caller and name else []
        elif _is_users(value):
            self._visit_function(value, caller, name)

    def _visit_function(
        self, function: types.FunctionType, caller: types.FunctionType | None, name: str | None
    ) -> None:
        code, cells = _read(function.__code__), closure_of(function)
        values = {each: cells.get(each, function.__globals__.get(each)) for each in code.names}
        kept = code.assigned | {each for each in code.filled if not isinstance(values[each], types.ModuleType)}
        if kept:
            self._note_loader(function, caller, name)
            self.places += ((function, each) for each in sorted(kept - cells.keys()))
            self.is_shared &= kept.isdisjoint(cells)
        if id(function) in self._seen or len(self._seen) > _MOST_FUNCTIONS:
            self.is_shared &= id(function) in self._seen
            return
        self._seen.add(id(function))
        for each, value in values.items():
            for owner, member, found in _with_members(function.__module__, each, value, code):
                if member not in kept and _is_model_of_a_module(owner, found):
                    self.found[owner, member, ""] = owner, member
                self.visit(found, function, member)

    def _note_loader(self, loader: Any, caller: types.FunctionType | None, name: str | None) -> None:
        calls = _read(caller.__code__).calls.get(name or "") if caller else None
        for making in calls or [None]:
            arguments = _constants(making, caller) if caller and making is not None else None
            self.is_shared &= arguments is not None
            shown = ", ".join(reprlib.repr(each) for each in arguments or () if type(each) in _CONSTANTS)
            label = plain(f"{loader.__name__}({shown})")
            self.found[loader.__module__, label, repr(arguments)] = loader, repr(arguments)


def _constants(making: tuple[tuple[str, Any], ...], caller: types.FunctionType) -> list[object] | None:
    values = []
    for instruction, value in making:
        if instruction == "LOAD_GLOBAL" and type(caller.__globals__.get(value, caller)) in _CONSTANTS:
            values.append(caller.__globals__[value])
        elif instruction in ("LOAD_CONST", "LOAD_SMALL_INT", "KW_NAMES"):
            values.append(value)
        else:
            return None
    return values


def _with_members(module: str, name: str, value: object, code: _Code) -> Iterator[tuple[str, str, object]]:
    """The value itself, and for one of the user's modules what the code may take from it. Each after its module."""
    yield module, name, value
    if type(value) is types.ModuleType and users_file(value.__name__):
        yield from ((value.__name__, each, vars(value)[each]) for each in code.names if each in vars(value))


def _is_model_of_a_module(module: str, value: object) -> bool:
    """An object that one of the user's modules makes when it is imported."""
    kind = type(value)
    is_plain = kind.__module__.partition(".")[0] in sys.stdlib_module_names or issubclass(kind, type | Wrapper)
    return not is_plain and bool(users_file(module))


def _is_users(function: object) -> bool:
    return type(function) is types.FunctionType and not is_library(
        str(function.__module__), function.__code__.co_filename
    )
