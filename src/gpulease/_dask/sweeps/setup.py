"""What `map`, Optuna and Hydra have in common: which cluster, and which task."""

from __future__ import annotations

import functools
import logging
import os
import pickle
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from distributed import Client, KilledWorker, get_client

from gpulease._dask.deploy.local import LocalCluster
from gpulease._dask.private.client import ask
from gpulease._dask.private.finder import Finder
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.submissions import capture_for
from gpulease._dask.tasks.resident import Resident, ResidentClass
from gpulease._dask.tasks.task import Task, name_of, task
from gpulease._host.child.state.packing import pack
from gpulease._host.child.state.residents import call_packed
from gpulease._model.errors import GPULeaseWarning, InputError, MemoryLimitError, TaskCrashedError, TaskTimeoutError
from gpulease._model.messages import Question, Submission
from gpulease._model.options import merge_requests

KILLED = (TaskCrashedError, TaskTimeoutError, MemoryLimitError, KilledWorker)  # The ends that cost a call its process

_DASK_OPTIONS = ("retries", "priority", "workers")

_own_clusters: dict[object, _SharedCluster] = {}  # By what they simulate
_own_clusters_lock = threading.RLock()


@dataclass
class _SharedCluster:
    stack: ExitStack
    client: Client
    users: int = 0


def current_client() -> Client | None:
    with suppress(ValueError):
        return get_client()
    return None


@contextmanager
def client_for(caller: str, client: Client | None, simulate: int | str | None) -> Iterator[Client]:
    """Yield that client, else the current one, else that of a local cluster that lasts as long."""
    client = client or current_client()
    if client is None:
        with _shared_own_cluster(simulate) as client:
            yield client
        return
    if not isinstance(client, Client):
        raise InputError(f"client= takes a distributed.Client, not {client!r}. For a cluster, pass Client(cluster).")
    if client.asynchronous:
        raise InputError(f"{caller} waits for its results, so it needs a client with asynchronous=False.")
    if client.status != "running":
        raise InputError(f"The client for {caller} is {client.status}. Make a new one.")
    gpus = client.sync(ask, client, Question.STATUS)["gpus"]
    if simulate is not None and simulate != sum(gpu["simulated"] for gpu in gpus):
        message = f"simulate={simulate!r} has no effect: {caller} uses the cluster of the client that is open."
        warnings.warn(message, GPULeaseWarning, stacklevel=1)
    yield client


@contextmanager
def _shared_own_cluster(simulate: int | str | None) -> Iterator[Client]:
    """Yield the client of a cluster that maps share while they overlap, as when one reads another's results."""
    key = os.getpid(), str(simulate)
    with _own_clusters_lock:
        if key not in _own_clusters:
            stack = ExitStack()
            _own_clusters[key] = _SharedCluster(stack, stack.enter_context(own_cluster(simulate=simulate)))
        shared = _own_clusters[key]
        shared.users += 1
    try:
        yield shared.client
    finally:
        with _own_clusters_lock:
            shared.users -= 1
            if not shared.users:
                del _own_clusters[key]
                shared.stack.close()


@contextmanager
def own_cluster(**pool: Any) -> Iterator[Client]:
    with Patches() as stack:
        # Where the program logs at INFO, as Hydra's do, so would the cluster.
        dasks = logging.getLogger("distributed")
        stack.callback(dasks.setLevel, dasks.level)
        dasks.setLevel(max(logging.WARNING, dasks.getEffectiveLevel()))
        stack.filter_logs(logging.getLogger("gpulease"), lambda record: record.levelno >= logging.WARNING)
        cluster = stack.enter_context(LocalCluster(dashboard_address=None, **pool))
        if not (pool.get("simulate") or cluster._inventory.gpus):
            warnings.warn("This machine has no GPU. To try things out, set simulate=4.", GPULeaseWarning, stacklevel=1)
        yield stack.enter_context(Client(cluster, set_as_default=False))


def take_dask_options(options: dict[str, Any]) -> dict[str, Any]:
    taken = {name: options.pop(name, None) for name in _DASK_OPTIONS}
    return {name: value for name, value in taken.items() if value is not None}


def as_task(caller: str, function: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """Return it as a task, with these options on top. A function that calls GPU tasks is left to take their lease."""
    if isinstance(function, ResidentClass):
        raise InputError(
            f"{caller} takes a model, not its class. Write {function._class.__name__}(...) with its arguments."
        )
    if not callable(function):
        raise InputError(f"{caller} takes a function, not {function!r}.")
    if isinstance(function, functools.partial) and isinstance(function.func, Task | Resident):
        function = functools.partial(_with_options(function.func, options), *function.args, **function.keywords)
    elif options or isinstance(function, Task | Resident):
        function = _with_options(function, options)
    else:
        requests = [each._request for each in Finder().find(function)]
        if not any(request.gpu_count for request in requests):
            function = task(function)
            function._request = functools.reduce(merge_requests, requests, function._request)
    return function  # type: ignore[no-any-return]


def _with_options(function: Any, options: Mapping[str, Any]) -> Any:
    return function._with_options(options) if isinstance(function, Resident) else task(function, **options)


def freeze(
    client: Client, function: Callable[..., Any], arguments: object = ()
) -> tuple[Callable[..., Any], Submission]:
    """Pickle it now, and capture the caller's state, so that all its calls start alike. `arguments` are one call's."""
    submission = capture_for(client, (function, arguments))
    if not isinstance(function, Task | Resident):  # It calls tasks, and gets the lease that they ask for.
        function = functools.partial(call_packed, pack(function, name_of(function)), Finder().find(function))
    return pickle.loads(pickle.dumps(function)), submission
