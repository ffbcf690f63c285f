"""`task`: a function together with what it asks for. `run_group` runs one in several processes that start together."""

from __future__ import annotations

import copy
import functools
import os
import types
import uuid
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Self, TypeVar, Unpack, overload

from gpulease._dask.tasks import guard, inline
from gpulease._host.child.current import current_lease, lease_if_any
from gpulease._host.child.state import residents
from gpulease._host.child.state.capture import prepare, token_of_state
from gpulease._host.child.state.packing import digest, pack, unpickling_error
from gpulease._model.errors import InputError, NoLeaseError
from gpulease._model.option_types import GroupOptions, TaskOptions
from gpulease._model.options import parse_request, parse_roles
from gpulease._model.request import Leased, Role, Wrapper

if TYPE_CHECKING:
    from distributed import Client, Future

P = ParamSpec("P")
R = TypeVar("R")
_DASK_OPTIONS = ("retries", "priority", "workers", "key")


class Task(Leased, Wrapper, Generic[P, R]):
    """A function that runs under a lease.

    The request travels with the function, because Dask drops annotations when it optimises a graph.
    The function itself travels as bytes, so that only the process that calls it imports what it needs.
    """

    __module__ = "gpulease"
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

    def options(self, **options: Unpack[TaskOptions]) -> Self:
        """Return a copy with these options changed. `None` unsets one."""
        changed = copy.copy(self)
        changed._options = {**self._options, **options}
        changed._request = parse_request(changed._options)
        return changed

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if block := inline.active():
            call = functools.partial(self._load(), *args, **kwargs)
            return block.call_directly(self.__name__, self._request, call)  # type: ignore[no-any-return]
        if caller := guard.trial_caller_of(self._request):
            return guard.run_trial(caller, self.__name__, functools.partial(self, *args, **kwargs))  # type: ignore[no-any-return]
        guard.check_lease(self.__name__, self._request)
        if not lease_if_any():
            code = None if self._packed else getattr(self._function, "__code__", self._function)
            guard.warn_of_direct_call(self.__name__, self._request, code, came_from_client=self._came_from_client)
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
        state["_came_from_client"] = self._came_from_client or guard.leaves_for_a_cluster()
        state |= {"_function": None, "_packed": self._packed or _reverse_bytes(self._pack())}
        return object.__new__, (Task,), state

    def _unwrap(self) -> Any:
        return self._load()

    def _contents(self) -> object:
        return None if self._is_command else self._function

    def _reduce_within_a_task(self) -> tuple[Any, ...]:
        """Reduce it without packing its function separately, because tasks may refer to each other."""
        return object.__new__, (Task,), self.__dict__

    def __dask_tokenize__(self) -> object:
        # Dask runs tasks with equal tokens once, but equal commands must both run.
        if self._is_command:
            return uuid.uuid4().hex
        return self._function_id(), tuple(self._request), token_of_state(self)

    def _function_id(self) -> str:
        return "command" if self._is_command else digest(self._pack())

    def _pack(self) -> bytes:
        # Not cached: in a notebook, the function's globals change between submissions.
        return _reverse_bytes(self._packed) if self._packed else pack(self._function, self.__name__)

    def _load(self) -> Callable[P, R]:
        if self._function is not None:
            return self._function
        try:
            if residents.runner.function:  # It keeps the function's loads, and undoes its changes.
                return residents.runner.function(self._pack())  # type: ignore[no-any-return]
            self._function = function = residents.runner.open(self._pack())
        except Exception as error:
            raise unpickling_error(f"The task {self.__name__}", error) from error
        return function  # type: ignore[no-any-return]


def _reverse_bytes(packed: bytes) -> bytes:
    """Hide "__main__" in a pickle, or undo that. Dask pickles a message again, slowly, if it finds that in it."""
    return packed[::-1]


def name_of(function: object) -> str:
    if isinstance(function, functools.partial):
        return name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


@overload
def task(function: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
@overload
def task(**options: Unpack[TaskOptions]) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(function: Any = None, /, **options: Any) -> Any:
    """Make a function run under a lease when Dask calls it. Called directly, it is the plain function.

    Use it as `@task`, `@task(gpus=2)` or `task(function, gpu_memory="10GB")`. `None` leaves an option unset.

    gpus: whole GPUs on one host (default 1), a fraction of one, "all", "up to 8", or 0.
    gpu_memory: a share of one GPU, such as "10GB". With `gpus`, the least size of each.
    pin: this GPU or these, by index or UUID.
    host: this host.
    model: part of the GPU's name, such as "a100", or a list of alternatives.
    cpus: cores, counted against the host.
    memory: RAM, counted against the host. The task is killed past it.
    exclusive: no other task runs on its worker meanwhile.
    timeout: running time after which it is killed, such as "2h", or seconds.
    grace: time from the stop signal to SIGKILL.
    stop_signal: the signal that asks it to stop (default "TERM").
    preemptible: it gives way to a higher priority or another user's turn, and runs again.
    env: a dict of variables to add.
    keep_warm: how long its idle process stays loaded.
    fresh: a process that has run no other task.
    grow_on_oom: after running out of GPU memory, run again with more.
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


def run_group(
    client: Client,
    function: Callable[..., Any],
    /,
    *args: Any,
    size: int | None = None,
    roles: Mapping[str, int | Mapping[str, Any]] | None = None,
    **options: Unpack[GroupOptions],
) -> Future[list[Any]]:
    """Call `function(*args)`, or run a `command`, in `size` processes that all start together or not at all.

    Returns one future of the list of results by rank. The options are those of `task`, for each rank, and
    Dask's `retries`, `priority`, `workers` and `key`. In place of `size`, `roles` gives each role its own
    size and options: `{"ps": {"size": 2, "gpus": 0}, "worker": {"size": 4, "gpus": 0.5}}`.
    """
    for_ranks: dict[str, Any] = dict(options)
    for_dask = {name: for_ranks.pop(name) for name in _DASK_OPTIONS if name in options}
    if not callable(function):
        raise InputError(f"run_group takes a function or a gpulease.command, not {function!r}.")
    if size is None and roles is None:
        raise InputError("run_group needs size=, or roles=.")
    if not isinstance(roles, Mapping | None) or roles == {}:
        raise InputError("roles must be a dict, such as {'ps': {'size': 2, 'gpus': 0}, 'worker': 4}.")
    if isinstance(function, functools.partial) and isinstance(inner := function.func, Task):
        function = Task(functools.partial(inner._load(), *function.args, **function.keywords), inner._options)
    group = function.options() if isinstance(function, Task) else Task(function, {})
    group._roles = parse_roles(size, roles, {**group._options, **for_ranks})
    return client.submit(group, *args, pure=False, **for_dask)


def init_jax() -> None:
    """Join the ranks of a group into one JAX cluster. Call it in each rank, before JAX computes anything."""
    group = current_lease().group
    if group is None:
        raise NoLeaseError("init_jax() was called outside a group. Start the function with gpulease.run_group.")
    import_module("jax").distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        num_processes=group.size,
        process_id=group.rank,
        cluster_detection_method="deactivate",  # Under Slurm, JAX would guess from the job's variables.
    )
