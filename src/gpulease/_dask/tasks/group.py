"""`run_group`: processes that start together and find each other."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

from gpulease._dask.tasks.task import Task
from gpulease._host.child.current import current_lease
from gpulease._model.errors import InputError, NoLeaseError
from gpulease._model.options import ABOUT_GPUS, parse_request
from gpulease._model.roles import MOST_RANKS, Role
from gpulease._model.units import parse_count

if TYPE_CHECKING:
    from distributed import Client, Future

_DASK_OPTIONS = ("retries", "priority", "workers", "key")


def run_group(
    client: Client,
    function: Callable[..., Any],
    /,
    *args: Any,
    size: int | None = None,
    roles: Mapping[str, int | Mapping[str, Any]] | None = None,
    **options: Any,
) -> Future[list[Any]]:
    """Call `function(*args)`, or run a `command`, in `size` processes that all start together or not at all.

    Returns one future of the list of results by rank. The options are those of `task`, for each rank, and
    Dask's `retries`, `priority`, `workers` and `key`. In place of `size`, `roles` gives each role its own
    size and options: `{"ps": {"size": 2, "gpus": 0}, "worker": {"size": 4, "gpus": 0.5}}`.
    """
    for_dask = {name: options.pop(name) for name in _DASK_OPTIONS if name in options}
    group = group_task(function, size, roles, options)
    return client.submit(group, *args, pure=False, **for_dask)


def group_task(function: Any, size: object, roles: object, options: Mapping[str, Any]) -> Task[..., Any]:
    if not callable(function):
        raise InputError(f"run_group takes a function or a gpulease.command, not {function!r}.")
    if size is None and roles is None:
        raise InputError("run_group needs size=, or roles=.")
    if not isinstance(roles, Mapping | None) or roles == {}:
        raise InputError("roles must be a dict, such as {'ps': {'size': 2, 'gpus': 0}, 'worker': 4}.")
    if isinstance(function, functools.partial) and isinstance(inner := function.func, Task):
        function = Task(functools.partial(inner._load(), *function.args, **function.keywords), inner._options)
    group = function.options() if isinstance(function, Task) else Task(function, {})
    common = {"visible": None if roles is None else "own", **group._options, **options}
    given = {"worker": size} if roles is None else roles
    group._roles = tuple(_role(name, each, common) for name, each in given.items())
    total = sum(role.size for role in group._roles)
    if size is not None and size != total:
        raise InputError(f"size={size!r}, but the roles add up to {total}. Leave size out.")
    if total > MOST_RANKS:
        raise InputError(f"A group may have {MOST_RANKS:,} ranks, not {total:,}.")
    if all(role.serves for role in group._roles):
        raise InputError("Every role only serves, so the group would never end. Give one serves=False.")
    return group


def _role(name: object, given: object, common: Mapping[str, Any]) -> Role:
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"The role {name!r} needs a plain name, such as 'worker'.")
    own = dict(given) if isinstance(given, Mapping) else {"size": given}
    if own.get("gpus") == 0:  # What is said for all roles about their GPUs cannot apply to this one.
        common = {option: value for option, value in common.items() if option not in ABOUT_GPUS}
    options = {**common, **own}
    size = parse_count(options.pop("size", 1), "size", least=1)
    serves, visible = options.pop("serves", name == "ps"), options.pop("visible")
    if visible not in (None, "own", "host") or not isinstance(serves, bool):
        raise InputError(f"The role {name}: visible must be 'own' or 'host', and serves True or False.")
    if options.get("pin") is not None and options.get("gpus") is None and options.get("gpu_memory") is None:
        options["gpus"] = 1  # The pins are those that the ranks share out among them.
    request = parse_request(options | {"fresh": True})
    if request.grow_on_oom:
        raise InputError("grow_on_oom does not work for a group. Ask for enough memory.")
    return Role(name, size, request, serves, visible or "")


def init_jax() -> None:
    """In a rank of a group, before JAX computes anything: join the ranks into one JAX cluster."""
    group = current_lease().group
    if group is None:
        raise NoLeaseError("init_jax() was called outside a group. Start the function with gpulease.run_group.")
    import_module("jax").distributed.initialize(
        os.environ["JAX_COORDINATOR_ADDRESS"],
        num_processes=group.size,
        process_id=group.rank,
        cluster_detection_method="deactivate",  # Under Slurm, JAX would guess from the job's variables.
    )
