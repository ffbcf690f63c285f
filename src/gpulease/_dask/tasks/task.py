"""`task`: a function together with what it asks for."""

from __future__ import annotations

import copy
import functools
import socket
import sys
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from gpulease._dask.private.trial import trial_caller
from gpulease._dask.tasks.guard import check_lease, leaves_for_a_cluster, warn_of_direct_call
from gpulease._dask.tasks.trial import run_trial
from gpulease._host.child.current import lease_if_any
from gpulease._host.child.state import residents
from gpulease._host.child.state.capture import prepare, token_of_state
from gpulease._host.child.state.packing import digest, pack
from gpulease._model.errors import InputError, TransferError
from gpulease._model.leased import Leased, Wrapper
from gpulease._model.options import parse_request
from gpulease._model.roles import Role

P = ParamSpec("P")
R = TypeVar("R")


class Task(Leased, Wrapper, Generic[P, R]):
    """A function that runs under a lease.

    The request travels with the function, because Dask drops annotations when it optimises a graph.
    The function itself travels as bytes, so that only the process that calls it imports what it needs.
    """

    __name__: str
    _roles: tuple[Role, ...] = ()  # If it stands for a group
    _came_from_client = False  # It was pickled by a process that had a cluster open.

    def __init__(self, function: Callable[P, R], options: Mapping[str, object], *, is_command: bool = False):
        self._options = dict(options)
        self._request = parse_request(options)
        self._is_command = is_command
        self._function: Callable[P, R] | None = function
        self._packed = b""  # Only in a copy that was unpickled
        functools.update_wrapper(self, function, updated=())
        self.__name__ = "command" if is_command else name_of(function)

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
        if not lease_if_any():
            code = None if self._packed else getattr(self._function, "__code__", self._function)
            warn_of_direct_call(self.__name__, self._request, code, came_from_client=self._came_from_client)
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
        state["_came_from_client"] = self._came_from_client or leaves_for_a_cluster()
        return _new, (), state | {"_function": None, "_packed": self._packed or _disguise(self._pack())}

    def _unwrap(self) -> Any:
        return self._load()

    def _contents(self) -> object:
        return None if self._is_command else self._function

    def _reduce_within_a_task(self) -> tuple[Any, ...]:
        """Not packed separately, because tasks may refer to each other."""
        return _new, (), self.__dict__

    def __dask_tokenize__(self) -> object:
        # Dask runs tasks with equal tokens once, but equal commands must both run.
        if self._is_command:
            return uuid.uuid4().hex
        return self._function_id(), tuple(self._request), token_of_state(self)

    def _function_id(self) -> str:
        return "command" if self._is_command else digest(self._pack())

    def _pack(self) -> bytes:
        # Not cached: in a notebook, the function's globals change between submissions.
        return _disguise(self._packed) if self._packed else pack(self._function, self.__name__)

    def _load(self) -> Callable[P, R]:
        if self._function is not None:
            return self._function
        try:
            if residents.runner.function:  # It keeps the function's loads, and undoes its changes.
                return residents.runner.function(self._pack())  # type: ignore[no-any-return]
            self._function = function = residents.runner.open(self._pack())
        except Exception as error:
            raise TransferError(
                f"The task {self.__name__} could not be unpickled on {socket.gethostname()}: {error!r}. "
                f"All that it uses must be importable by {sys.executable}."
            ) from error
        return function  # type: ignore[no-any-return]


def _new() -> Task[Any, Any]:
    return object.__new__(Task)


def _disguise(packed: bytes) -> bytes:
    """Its own inverse. Dask pickles a message again, with slow cloudpickle, if it finds "__main__" in it."""
    return packed[::-1]


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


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
    prepare(function)
    return Task(function, options)
