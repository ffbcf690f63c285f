"""Every use of Dask's private parts, but for annotated.py, execution.py, fusion.py, streams.py and tensors.py.

tests/test_dask_internals.py checks each assumption.
"""

from __future__ import annotations

import itertools
import operator
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, time
from typing import Any, NamedTuple

import dask.config
import distributed.protocol.core
import distributed.protocol.pickle
import distributed.utils
from dask._task_spec import DataNode, GraphNode, NestedContainer, TaskRef
from dask._task_spec import Task as DaskTask
from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.comm import CommClosedError
from distributed.deploy.cluster import Cluster
from distributed.diagnostics import nvml
from distributed.scheduler import TaskState

__all__ = ["DaskTask", "DataNode", "GraphNode", "NestedContainer", "TaskRef", "TaskState"]

_CANCELLED_AT_ONCE = 50
_MARK = "gpulease"  # The annotation that routes a task to the agent
_HOLD: dict[str, float] = {"gpulease-lease": 1}  # No worker offers it, so the task rests in `no-worker`.


def stimulus() -> str:
    return f"gpulease-{time()}"


def is_leased(ts: Any) -> bool:
    return bool(ts.annotations) and _MARK in ts.annotations


def switch_off_dask_nvml() -> None:
    """Dask's own GPU metrics stop its start-up when the driver is broken or lacks a field."""
    with dask.config.set({"distributed.diagnostics.nvml": False}):
        nvml.init_once()


def keep_forkserver_preload() -> None:
    """Otherwise a nanny imports NumPy and pandas, only to name them to a fork server that already runs."""
    distributed.utils._forkserver_preload_set = True


def track_without_closing(cluster: Cluster, op: str, message: Any) -> None:
    """For `SpecCluster._update_worker_status`, which closes a worker for good if it looks while that restarts."""
    Cluster._update_worker_status(cluster, op, message)


# On the scheduler


class Restrictions(NamedTuple):
    """What the user's own `workers=` and `resources=` ask."""

    workers: frozenset[str]
    resources: Mapping[str, float]


def restrictions_of(scheduler: Scheduler, ts: TaskState) -> Restrictions:
    hosts = map(scheduler.coerce_hostname, ts.host_restrictions or ())
    workers = () if ts.loose_restrictions else (*(ts.worker_restrictions or ()), *map(str, hosts))
    return Restrictions(frozenset(workers), ts.resource_restrictions or {})


def set_resources(ts: TaskState, resources: Mapping[str, float]) -> None:
    ts.resource_restrictions = dict(resources) or None


def hold(ts: TaskState) -> None:
    """Keep Dask from placing the task, and mark it for the agent."""
    ts.resource_restrictions = _HOLD
    ts.worker_restrictions = ts.host_restrictions = None
    ts.loose_restrictions = False
    if not ts.annotations or _MARK not in ts.annotations:
        ts.annotations = {**(ts.annotations or {}), _MARK: True}


def dispatch(scheduler: Scheduler, ts: TaskState, worker: str, resources: Mapping[str, float]) -> None:
    """Send a held task to a running worker, without taking one of its thread slots."""
    set_resources(ts, resources)
    ts.worker_restrictions = {worker}
    scheduler.transitions({ts.key: "processing"}, stimulus())
    if ws := ts.processing_on:
        if stealing := scheduler.extensions.get("stealing"):
            stealing.remove_key_from_stealable(ts)
        ws.add_to_long_running(ts)
        scheduler.check_idle_saturated(ws)


def unstarted_tasks(scheduler: Scheduler) -> list[tuple[TaskState, str]]:
    """In order, each with a client that wants it, if one does. What has started is known from heartbeats."""
    tasks = [
        ts
        for ts in scheduler.tasks.values()
        if ts.run_spec and ts.priority and ts.state in ("released", "waiting", "no-worker", "queued", "processing")
        if not (ts.processing_on and ts in ts.processing_on.executing)
    ]
    tasks.sort(key=operator.attrgetter("priority"))
    return [(ts, next((each.client_key for each in ts.who_wants or ()), "")) for ts in tasks]


@contextmanager
def taken_back(scheduler: Scheduler, ts: TaskState) -> Iterator[None]:
    """Meanwhile the task's restrictions may be changed. Dask then places it anew."""
    is_placed, cause = ts.state not in ("released", "waiting"), stimulus()
    next_steps = scheduler.transition(ts.key, "released", cause) if is_placed else {}
    yield
    scheduler.transitions(next_steps, cause)


def reschedule(scheduler: Scheduler, ts: TaskState) -> None:
    scheduler._reschedule(ts.key, stimulus_id=stimulus())


def is_running(scheduler: Scheduler, worker: str) -> bool:
    return scheduler.workers.get(worker) in scheduler.running


def fail(scheduler: Scheduler, ts: TaskState, error: Exception) -> None:
    """Fail a held task, and those that depend on it."""
    cause = stimulus()
    details = {"exception": pickle.dumps(error), "exception_text": repr(error), "cause": ts.key}
    scheduler.transitions(scheduler.transition(ts.key, "erred", cause, **details), cause)


def exempt_from_no_workers_timeout(scheduler: Scheduler, is_exempt: Callable[[Key], bool]) -> None:
    """A task that waits its turn for a GPU is not one that no worker can run."""
    check = scheduler._check_unrunnable_task_timeouts

    def check_the_others(*args: Any, **kwargs: Any) -> set[Key]:
        for ts in [ts for ts in scheduler.unrunnable if is_exempt(ts.key)]:
            del scheduler.unrunnable[ts]  # It is kept in order of age.
            scheduler.unrunnable[ts] = monotonic()
        return check(*args, **kwargs)

    scheduler._check_unrunnable_task_timeouts = check_the_others  # type: ignore[method-assign]


def cancel_in_linear_time(scheduler: Scheduler) -> None:
    """Dask's work for one `cancel` grows with the square of the futures: 100,000 block it for many minutes."""
    cancel = scheduler.stimulus_cancel

    def cancel_in_pieces(keys: Iterable[Key], *args: Any, **kwargs: Any) -> None:
        left = iter(keys)
        while piece := list(itertools.islice(left, _CANCELLED_AT_ONCE)):
            cancel(piece, *args, **kwargs)

    scheduler.stream_handlers["cancel-keys"] = cancel_in_pieces
    scheduler.stimulus_cancel = cancel_in_pieces  # type: ignore[method-assign]


def send_to_worker(scheduler: Scheduler, worker: str, message: dict[str, Any]) -> None:
    if worker in scheduler.stream_comms:
        scheduler.worker_send(worker, message)


async def drop_worker(scheduler: Scheduler, worker: str) -> None:
    stream = scheduler.stream_comms.get(worker)
    await scheduler.remove_worker(worker, stimulus_id=stimulus())
    if stream:
        stream.abort()


def stranded_ordinary_tasks(scheduler: Scheduler) -> list[TaskState]:
    """Those that wait because there is no worker at all."""
    return [] if scheduler.workers else [ts for ts in (*scheduler.queued, *scheduler.unrunnable) if not is_leased(ts)]


def has_ordinary_work(scheduler: Scheduler) -> bool:
    running = (ts for ws in scheduler.workers.values() for ts in ws.processing)
    return bool(scheduler.queued) or not all(map(is_leased, itertools.chain(running, scheduler.unrunnable)))


def link_from_dashboard(scheduler: Scheduler, page: str) -> None:
    dashboard = sys.modules.get("distributed.dashboard.scheduler")
    if dashboard and scheduler.http_application.applications:  # Only with Bokeh has Dask a menu.
        dashboard.template_variables(scheduler)["pages"].insert(1, page)


def warn_client(scheduler: Scheduler, client: str, message: str, category: type[Warning]) -> None:
    """What `distributed.warn` does, but for one client."""
    event = {"message": pickle.dumps(message), "category": pickle.dumps(category)}
    scheduler.client_send(client, {"op": "event", "topic": "warn", "event": (time(), event)})


# On a worker


def send_to_scheduler(worker: Worker, message: dict[str, Any]) -> None:
    """In order with Dask's own messages. Before the worker has registered, it is kept until then."""
    try:
        worker.batched_stream.send(message)
    except CommClosedError:
        return  # The worker is closing, and the scheduler forgets its leases.
