"""Finding the gpulease tasks inside a node of a Dask graph."""

import functools
import types
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeGuard, TypeVar

from dask._task_spec import DataNode, GraphNode
from dask._task_spec import Task as DaskTask

from gpulease._host.child.sources import is_library
from gpulease._host.child.state.reach import closure_of, uses_in
from gpulease._model.options import parse_request
from gpulease._model.request import MARK, Leased

_LEAVES = frozenset({int, float, complex, bool, str, bytes, type(None), slice, range})
_LONGEST_SEARCHED = 1000  # A longer container that starts with a number or text is data
_GETS_A_CLIENT = frozenset({"worker_client", "get_client"})
_SMALL = 8
_SHALLOW = 3
_DEEPEST = 40

T = TypeVar("T")
Found = tuple[Leased, ...]


class Annotated(Leased):
    """A plain function that asks for GPUs in Dask's own way."""

    def __init__(self, function: object, gpus: float) -> None:
        self._function = function
        self._request = _request_for(gpus)

    def _function_id(self) -> str:
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None)
        body = zlib.crc32(repr((code.co_code, code.co_names, code.co_firstlineno)).encode()) if code else ""
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return f"{getattr(function, '__module__', '')}.{name}:{body}"


_request_for = functools.lru_cache(maxsize=64)(lambda gpus: parse_request({"gpus": gpus}))


class Finder:
    """A search through partials, closures, methods, containers, and the globals that a function names.

    Use one for each graph: it remembers the functions that it has seen. No code of the user's runs meanwhile,
    so it goes by `type`, where `isinstance` would ask a proxy for its `__class__`.
    """

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, Found]] = {}  # The object is kept, so that its id stays its own.
        self._open: set[int] = set()  # Being searched
        self._since_outermost: list[int] = []
        self._met_cycle = False

    def find(self, value: Any, depth: int = 0) -> Found:
        kind = type(value)
        if kind in _LEAVES or depth > _DEEPEST:
            return ()
        if known := self._seen.get(id(value)):
            self._met_cycle |= id(value) in self._open
            return known[1]
        if issubclass(kind, DaskTask):
            if _is_a(value.func, Leased) and value.func._is_command:
                return (value.func,)
            if _hands_work_to_dask(value.func) and not _calls_an_argument(value.func):
                return self.find(value.func, depth + 1)
            return self._find_in((value.func, *value.args, *value.kwargs.values()), depth)
        if issubclass(kind, Leased):
            return (value,)
        if issubclass(kind, DataNode):
            return self.find(value.value, depth + 1)
        if issubclass(kind, list | tuple | dict):
            base: Any = next(base for base in (list, tuple, dict) if issubclass(kind, base))
            size = base.__len__(value)
            parts = dict.values(value) if base is dict else value
            items = iter if base is dict else base.__iter__
            if size > _LONGEST_SEARCHED and type(next(items(parts))) in _LEAVES:
                return ()
            if size < _SMALL and depth < _SHALLOW:  # Not worth remembering
                return self._find_in(items(parts), depth)
            return self._find_and_remember(value, items(parts), depth)
        if issubclass(kind, GraphNode | type) or not callable(value):
            return ()
        return self._find_and_remember(value, _parts(value), depth)

    def _find_and_remember(self, value: object, parts: Iterable[object], depth: int) -> Found:
        self._seen[id(value)] = value, ()  # Ends any cycle
        self._open.add(id(value))
        try:
            found = self._find_in(parts, depth)
        except Exception:
            self._seen.clear()
            raise
        finally:
            self._open.remove(id(value))
        self._seen[id(value)] = value, found
        if self._open:
            self._since_outermost.append(id(value))
        else:
            if self._met_cycle:  # What lies on a cycle has missed all that the rest of the cycle leads to.
                for each in self._since_outermost:
                    self._seen.pop(each, None)
            self._since_outermost = []
            self._met_cycle = False
        return found

    def _find_in(self, values: Iterable[object], depth: int) -> Found:
        found: Found = ()
        for value in values:
            if type(value) not in _LEAVES and (more := self.find(value, depth + 1)):
                found += tuple(task for task in more if task not in found)
        return found


def _is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    return issubclass(type(value), kind)


def _is_users(function: types.FunctionType) -> bool:
    """Return True for a function whose globals are worth following. A library's would lead through all of it."""
    return (
        not is_library(str(function.__globals__.get("__name__")), function.__code__.co_filename)
        or "gpulease" in function.__globals__
        or any(_is_a(function.__globals__.get(name), Leased) for name in function.__code__.co_names)
    )


def _hands_work_to_dask(function: object, seen: set[object] | None = None) -> bool:
    """Return True if it or a callee submits work. The tasks that it passes around then get leases of their own."""
    if type(function) is not types.FunctionType:
        return False
    if not _is_users(function):
        return _gets_a_client(function)
    uses = uses_in(function.__code__)
    if _gets_a_client(function) or uses.runs_a_graph:
        return True
    seen = seen or set()
    seen.add(function)
    callees = (each for each in _named_by(function, uses.called) if type(each) is types.FunctionType)
    return any(each not in seen and _hands_work_to_dask(each, seen) for each in callees)


def _gets_a_client(function: types.FunctionType) -> bool:
    """Return True if it gets Dask's own client. Many other things have a `get_client`."""
    uses = uses_in(function.__code__)
    if uses.starts_a_sweep:
        return True
    if _GETS_A_CLIENT.isdisjoint(function.__code__.co_names):
        return False
    cells = closure_of(function)
    values = [cells.get(name, function.__globals__.get(name)) for name in uses.names]
    modules = [*uses.imports, *(each.__name__ for each in values if type(each) is types.ModuleType)]
    functions = (each for each in values if type(each) is types.FunctionType and each.__name__ in _GETS_A_CLIENT)
    homes = [*modules, *(str(each.__module__) for each in functions)]
    return any(home.partition(".")[0] in ("dask", "distributed") for home in homes)


def _calls_an_argument(function: types.FunctionType) -> bool:
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return not _gets_a_client(function) and not uses_in(code).called.isdisjoint(parameters)


def _parts(function: object) -> Iterator[object]:
    """Yield what a callable might call in turn."""
    if _is_a(function, functools.partial):
        if type(function) is functools.partial and (gpus := getattr(function, MARK, 0)):
            yield Annotated(function.func, gpus)
        if _hands_work_to_dask(function.func):
            yield function.func
        else:
            yield from (function.func, function.args, function.keywords)
    elif type(function) is types.MethodType:
        yield from _method_parts(function.__func__, function.__self__, set())
    elif type(function) is types.FunctionType:
        yield from _function_parts(function)
    else:
        call = _attribute(function, "__call__")
        if _is_a(call, Leased) or type(call) is types.FunctionType:
            yield from _method_parts(call, function, set())


def _function_parts(function: types.FunctionType) -> Iterator[object]:
    hands_over = _hands_work_to_dask(function)
    if not _is_users(function):
        if not hands_over:
            yield from (function.__defaults__, function.__kwdefaults__, *closure_of(function).values())
    elif not hands_over:
        yield from (function.__defaults__, function.__kwdefaults__)
        yield from _named_by(function, uses_in(function.__code__).used, members=Leased)
    elif not _gets_a_client(function):  # Else it would hold a GPU while it waits for the tasks that it names.
        yield from _named_by(function, uses_in(function.__code__).called, members=Leased)


def _named_by(
    function: types.FunctionType, names: frozenset[str], members: type = types.FunctionType
) -> Iterator[object]:
    """Yield its globals and cells of these names, and their `members`, as in `module.train` or `model.predict`."""
    cells = closure_of(function)
    for name in names:
        value = cells.get(name, function.__globals__.get(name))
        if type(value) not in _LEAVES:
            yield value
            if type(value) is not types.FunctionType:
                parts = (_attribute(value, each) for each in names)
                yield from (part for part in parts if _is_a(part, members))


def _method_parts(function: object, instance: object, seen: set[str]) -> Iterator[object]:
    yield function
    if type(function) is types.FunctionType:
        uses = uses_in(function.__code__)
        for name in (uses.called if _hands_work_to_dask(function) else uses.used) - seen:
            seen.add(name)
            yield from _method_parts(_attribute(instance, name), instance, seen)


def _attribute(owner: Any, name: str) -> object:
    """Get an attribute without running a property or `__getattr__` of the user's on the scheduler."""
    is_class = _is_a(owner, type)
    kind = owner if is_class else type(owner)
    members = [vars(base) for base in kind.__mro__]
    own_dict = next((each["__dict__"] for each in members if "__dict__" in each), None)
    if not is_class and type(own_dict) in (types.GetSetDescriptorType, types.MemberDescriptorType):
        with suppress(AttributeError, KeyError):
            return object.__getattribute__(owner, "__dict__")[name]
    found = next((each[name] for each in members if name in each), None)
    if type(found) is types.MemberDescriptorType and not is_class:
        with suppress(AttributeError):
            return found.__get__(owner)
    return found.__func__ if type(found) is staticmethod or type(found) is classmethod else found
