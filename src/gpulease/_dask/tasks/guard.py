"""Making sure that a GPU function never just runs where it has no lease."""

import os
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from gpulease._dask.private.trial import OPTIONAL, trial_caller
from gpulease._host.child.current import lease_if_any
from gpulease._model.errors import GPULeaseWarning, NoLeaseError
from gpulease._model.request import Request
from gpulease._model.text import plural

agents: dict[object, bool] = {}  # Those in this process, and whether it is a worker and nothing else
_warned_of: set[tuple[str, int]] = set()
_TRIAL_TIMEOUT = 60
_TRIAL_PRIORITY = 2**40


def check_lease(name: str, request: Request) -> None:
    """Raise unless a task may run in place: under a lease that covers it, or in a process that is no worker."""
    if lease := lease_if_any():
        if not lease.covers(request):
            held = plural(len(lease.gpus), "GPU") if lease.fraction >= 1 else f"{lease.fraction:g} of a GPU"
            raise NoLeaseError(
                f"{name} asks for {request.describe()}, but was called from a task whose lease ({held}) does "
                "not cover that. Give the calling task at least the same options."
            )
        if unset := [variable for variable, value in request.env if os.environ.get(variable) != value]:
            raise NoLeaseError(
                f"{name} asks for a value of {unset[0]}, but was called from a task that does not have it. "
                "Submit it itself, or give the calling task the same env."
            )
    elif _in_dask_task():
        remedy = (
            "It was called from an ordinary task in which gpulease could not see it. Submit it itself, "
            "or wrap the function that calls it in gpulease.task."
            if agents
            else "This cluster gives no leases: use gpulease.LocalCluster, or call gpulease.attach(client)."
        )
        raise NoLeaseError(f"{name} asks for {request.describe()}, but reached a worker without a lease. {remedy}")


def leaves_for_a_cluster() -> bool:
    """Return True if a task that is pickled now may be on its way to a cluster, and patch any client of one."""
    if "distributed" in sys.modules and not agents and not lease_if_any():
        import_module("gpulease._dask.private.client").adopt_plain_clients()
    return has_open_client()


def has_open_client() -> bool:
    clients = sys.modules.get("gpulease._dask.private.client")
    return bool(clients and clients.open_clients())


def warn_of_direct_call(name: str, request: Request, code: object, *, came_from_client: bool) -> None:
    """Warn if a cluster is at hand, or was in the client that started this pool. Then it is likely a slip."""
    if request.gpu_count and (name, id(code)) not in _warned_of and (came_from_client or has_open_client()):
        _warned_of.add((name, id(code)))
        warnings.warn(
            f"{name} was called directly, so it runs in this process with no lease, and may use a GPU that a task "
            "holds. For a lease, use client.submit or gpulease.map; for Optuna, gpulease.optuna.optimize.",
            GPULeaseWarning,
            stacklevel=3,
        )


def _in_dask_task() -> bool:
    if any(agents.values()) and threading.current_thread() is not threading.main_thread():
        return True  # Perhaps a thread that an ordinary task started
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            distributed.get_worker()
            return True
    return False


def trial_caller_of(request: Request) -> tuple[str, str] | None:
    return trial_caller() if request.gpu_count and not lease_if_any() else None


def run_trial(caller: tuple[str, str], name: str, call: Callable[[], Any]) -> Any:
    """Run on the cluster the call by which Dask learns a result's type. Dask makes it here, on tiny made-up data."""
    client = None
    with suppress(KeyError, ValueError):
        client = None if caller == OPTIONAL else sys.modules["distributed"].default_client()
    if client and not client.asynchronous:
        future = client.submit(call, pure=False, priority=_TRIAL_PRIORITY)
        try:
            sys.modules["distributed"].wait(future, timeout=_TRIAL_TIMEOUT)
        except TimeoutError:
            future.cancel()
        else:
            return future.result()
    raise NoLeaseError(
        f"Dask tried to call {name} here to learn the type of its result, and no GPU could be leased for that. "
        "Tell Dask the type, with dtype= or meta= (in xarray, template=)."
    )
