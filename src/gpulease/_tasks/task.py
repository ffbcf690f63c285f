"""`task`: a function together with what it asks for."""

from __future__ import annotations

import copy
import functools
import hashlib
import io
import pickle
import socket
import sys
import types
import uuid
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import cloudpickle

from gpulease._child import sources
from gpulease._child.current import lease_if_any
from gpulease._child.pickling import Pickler
from gpulease._dask.trial import trial_caller
from gpulease._model.errors import InputError, TransferError
from gpulease._model.leased import Leased
from gpulease._model.options import parse_request
from gpulease._model.roles import Role
from gpulease._tasks.guard import check_lease
from gpulease._tasks.trial import run_trial

P = ParamSpec("P")
R = TypeVar("R")

_imports = sources.Imports()


class Task(Leased, Generic[P, R]):
    """A function that runs under a lease.

    The request travels with the function, because Dask drops annotations when it optimises a graph.
    The function itself travels as bytes, so that only the process that calls it imports what it needs.
    """

    __name__: str
    _roles: tuple[Role, ...] = ()  # If it stands for a group

    def __init__(self, function: Callable[P, R], options: Mapping[str, object], *, is_command: bool = False):
        self._options = dict(options)
        self._request = parse_request(options)
        self._is_command = is_command
        self._function: Callable[P, R] | None = function
        self._packed = b""  # Only in a copy that was unpickled
        functools.update_wrapper(self, function, updated=())
        self.__name__ = "command" if is_command else _name_of(function)

    def options(self, **options: Any) -> Self:
        """A copy with these options changed. `None` unsets one."""
        changed = copy.copy(self)
        changed._options = self._options | options
        changed._request = parse_request(changed._options)
        return changed

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._request.gpu_count and not lease_if_any() and (caller := trial_caller()):
            return run_trial(caller, self.__name__, functools.partial(self, *args, **kwargs))  # type: ignore[no-any-return]
        check_lease(self.__name__, self._request)
        return self._load()(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Task[..., R]:
        return self if instance is None else Task(types.MethodType(self._load(), instance), self._options)

    def __repr__(self) -> str:
        return f"<gpulease task {self.__name__}: {self._request.describe()}>"

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in ("__name__", "_options", "_request", "_is_command", "_roles")}
        return _new, (), state | {"_function": None, "_packed": self._packed or _disguise(self._pack())}

    def __dask_tokenize__(self) -> object:
        # Dask runs tasks with equal tokens once, but equal commands must both run.
        if self._is_command:
            return uuid.uuid4().hex
        return self._function_id(), tuple(self._request), _imports.edits()  # It may call any of the user's modules.

    def _function_id(self) -> str:
        return "command" if self._is_command else hashlib.blake2b(self._pack(), digest_size=12).hexdigest()

    def _pack(self) -> bytes:
        # Not cached where the function is at hand: in a notebook, its globals change between submissions.
        if self._packed:
            return _disguise(self._packed)
        stream = io.BytesIO()
        pickler = _FunctionPickler(stream)
        try:
            pickler.dump(self._function)
        except Exception as error:
            raise TransferError(
                f"The task {self.__name__} cannot be pickled: {error!r}. "
                "Create that object inside the function, not in its globals or closure."
            ) from error
        packed = stream.getvalue()
        return pickle.dumps(_Checked(packed, pickler.checksums)) if pickler.checksums else packed

    def _load(self) -> Callable[P, R]:
        if self._function is None:
            try:
                self._function = pickle.loads(self._pack())
            except Exception as error:
                raise TransferError(
                    f"The task {self.__name__} could not be unpickled on {socket.gethostname()}: {error!r}. "
                    f"All that it uses must be importable by {sys.executable}."
                ) from error
        assert self._function is not None
        return self._function


def _new() -> Task[Any, Any]:
    return object.__new__(Task)


def _disguise(packed: bytes) -> bytes:
    """Its own inverse. Dask pickles a message again, with slow cloudpickle, if it finds "__main__" in it."""
    return packed[::-1]


def _name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


class _Checked:
    """A pickle that refers to the user's modules by name. Their checksums make an edited function another one."""

    def __init__(self, packed: bytes, checksums: dict[str, int]) -> None:
        self._parts = packed, checksums

    def __reduce__(self) -> tuple[Any, ...]:
        return sources.load_checked, self._parts


class _FunctionPickler(Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.checksums: dict[str, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType | type) and _is_imported(value):
            module = value.__module__
            if module not in self.checksums and (checksum := sources.checksum(module)) is not None:
                self.checksums[module] = checksum
        if isinstance(value, Task):  # Not packed separately, because tasks may refer to each other.
            return _new, (), value.__dict__
        if isinstance(value, types.FunctionType) and _is_decorated_in_a_module(value):
            return _import_decorated, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


def _is_imported(value: types.FunctionType | type) -> bool:
    """Whether it travels as its name, and not as its code."""
    module = value.__module__ or ""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return "<" not in value.__qualname__ and not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def _is_decorated_in_a_module(function: types.FunctionType) -> bool:
    """Its name now means the task. Pickled by value, it would lose touch with its module's globals."""
    if not _is_imported(function):
        return False
    found: object = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    return isinstance(found, Task) and found._function is function


def _import_decorated(module: str, qualname: str) -> object:
    found: Any = functools.reduce(getattr, qualname.split("."), import_module(module))
    return found._load() if isinstance(found, Task) else found


@overload
def task(function: Callable[P, R], /, **options: Any) -> Task[P, R]: ...
@overload
def task(**options: Any) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Make a function run under a lease when Dask calls it. Called directly, it is the plain function.

    Use it as `@task`, `@task(gpus=2)` or `task(function, gpu_memory="10GB")`. The options are listed in
    docs/reference.md.
    """
    if function is None:
        parse_request(options)
        return functools.partial(task, **options)
    if isinstance(function, Task):
        return function.options(**options)
    if not callable(function):
        raise InputError(f"task() takes a function, not {function!r}. Name the options, as in task(gpus=2).")
    return Task(function, options)
