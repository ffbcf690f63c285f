"""Finding the gpulease tasks inside a node of a Dask graph."""

from __future__ import annotations

import functools
import sysconfig
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from gpulease._plugins.internals import DaskTask, DataNode, GraphNode
from gpulease._tasks.task import Task

_LEAVES = frozenset({int, float, complex, bool, str, bytes, type(None), slice, range})
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LONGEST_SEARCHED = 1000  # A longer container that starts with a number or text is data
_SMALL, _SHALLOW, _DEEPEST = 8, 3, 40

Found = tuple[Task[Any, Any], ...]


class Finder:
    """Looks through partials, closures, methods, containers, and the globals that a function names.

    Use one for each graph: it remembers the functions that it has seen.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, Found]] = {}  # The object is kept, so that its id stays its own.

    def find(self, value: object, depth: int = 0) -> Found:
        kind = type(value)
        if kind in _LEAVES or depth > _DEEPEST:
            return ()
        if known := self._seen.get(id(value)):
            return known[1]
        if isinstance(value, DaskTask):
            if self._submits_tasks(value.func):
                return ()
            if isinstance(value.func, Task) and value.func._is_command:
                return (value.func,)
            return self._find_in((value.func, *value.args, *value.kwargs.values()), depth)
        if isinstance(value, Task):
            return (value,)
        if isinstance(value, DataNode):
            return self.find(value.value, depth + 1)
        if isinstance(value, list | tuple | dict):
            parts: Iterable[object] = value.values() if isinstance(value, dict) else value
            if len(value) > _LONGEST_SEARCHED and type(next(iter(parts))) in _LEAVES:
                return ()
            if len(value) < _SMALL and depth < _SHALLOW:  # Not worth remembering
                return self._find_in(parts, depth)
        elif isinstance(value, GraphNode | type) or not callable(value) or self._submits_tasks(value):
            return ()
        else:
            parts = _parts(value)
        self._seen[id(value)] = value, ()  # Ends any cycle
        found = self._find_in(parts, depth)
        self._seen[id(value)] = value, found
        return found

    def _find_in(self, values: Iterable[object], depth: int) -> Found:
        found: Found = ()
        for value in values:
            if type(value) not in _LEAVES and (more := self.find(value, depth + 1)):
                found += tuple(task for task in more if task not in found)
        return found

    @staticmethod
    def _submits_tasks(function: object) -> bool:
        """Such a function hands its tasks to Dask, and needs no lease itself."""
        names = function.__code__.co_names if isinstance(function, types.FunctionType) else ()
        return "worker_client" in names or "get_client" in names


def _parts(function: object) -> Iterator[object]:
    """What a callable might call in turn."""
    if isinstance(function, functools.partial):
        yield from (function.func, function.args, function.keywords)
    elif isinstance(function, types.MethodType):
        yield from _method_parts(function.__func__, function.__self__, set())
    elif isinstance(function, types.FunctionType):
        yield from _function_parts(function)
    elif isinstance(call := _attribute(function, "__call__"), types.FunctionType | Task):
        yield from _method_parts(call, function, set())


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    named: list[object] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # Empty
            named.append(cell.cell_contents)
    names: frozenset[str] = frozenset()
    # Following a library's globals would lead through the whole library.
    if not function.__code__.co_filename.startswith(_LIBRARIES) or _uses_gpulease(function):
        names = _names_in(function.__code__)
        named += (function.__globals__[name] for name in names if name in function.__globals__)
    for value in named:
        yield value
        if not isinstance(value, types.FunctionType):  # As in `module.train(x)` or `model.predict(x)`
            yield from filter(lambda part: isinstance(part, Task), (_attribute(value, name) for name in names))


def _uses_gpulease(function: types.FunctionType) -> bool:
    return "gpulease" in function.__globals__ or any(
        isinstance(function.__globals__.get(name), Task) for name in function.__code__.co_names
    )


def _method_parts(function: object, instance: object, seen: set[str]) -> Iterator[object]:
    yield function
    if isinstance(function, types.FunctionType):
        for name in _names_in(function.__code__) - seen:
            seen.add(name)
            yield from _method_parts(_attribute(instance, name), instance, seen)


def _attribute(owner: object, name: str) -> object:
    """As `getattr`, but no property or `__getattr__` of the user's runs on the scheduler."""
    with suppress(AttributeError, KeyError):
        if not isinstance(owner, type):
            return object.__getattribute__(owner, "__dict__")[name]
    kind = owner if isinstance(owner, type) else type(owner)
    found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if isinstance(found, types.MemberDescriptorType) and not isinstance(owner, type):
        return getattr(owner, name, None)
    return found.__func__ if isinstance(found, staticmethod | classmethod) else found


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return frozenset(code.co_names).union(*inner)
