"""Every use of Dask's private parts, but for annotated.py, fusion.py and streams.py.

tests/test_dask_internals.py checks each assumption.
"""

from __future__ import annotations

import itertools
import operator
import pickle
import sys
import types
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic, time
from typing import Any, NamedTuple

import dask.config
import distributed.protocol.core
import distributed.protocol.pickle
import distributed.utils
from dask._task_spec import DataNode, GraphNode, NestedContainer, TaskRef
from dask._task_spec import Task as DaskTask
from dask.sizeof import sizeof
from dask.typing import Key
from distributed import Reschedule, Scheduler, Worker
from distributed.comm import CommClosedError
from distributed.deploy.cluster import Cluster
from distributed.diagnostics import nvml
from distributed.scheduler import TaskState
from distributed.worker_state_machine import (
    Execute,
    ExecuteFailureEvent,
    ExecuteSuccessEvent,
    RescheduleEvent,
    UnpauseEvent,
)

from gpulease._tasks.task import call_each, fail_to_unpickle

__all__ = ["DaskTask", "DataNode", "GraphNode", "NestedContainer", "TaskRef", "TaskState"]

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_CANCELLED_AT_ONCE = 50
_MARK = "gpulease"  # The annotation that routes a task to the agent
_HOLD: dict[str, float] = {"gpulease-lease": 1}  # No worker offers it, so the task rests in `no-worker`.


def _stimulus() -> str:
    return f"gpulease-{time()}"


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
    scheduler.transitions({ts.key: "processing"}, _stimulus())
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
    is_placed, stimulus = ts.state not in ("released", "waiting"), _stimulus()
    next_steps = scheduler.transition(ts.key, "released", stimulus) if is_placed else {}
    yield
    scheduler.transitions(next_steps, stimulus)


def reschedule(scheduler: Scheduler, ts: TaskState) -> None:
    scheduler._reschedule(ts.key, stimulus_id=_stimulus())


def is_running(scheduler: Scheduler, worker: str) -> bool:
    return scheduler.workers.get(worker) in scheduler.running


def fail(scheduler: Scheduler, ts: TaskState, error: Exception) -> None:
    """Fail a held task, and those that depend on it."""
    stimulus = _stimulus()
    details = {"exception": pickle.dumps(error), "exception_text": repr(error), "cause": ts.key}
    scheduler.transitions(scheduler.transition(ts.key, "erred", stimulus, **details), stimulus)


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
    await scheduler.remove_worker(worker, stimulus_id=_stimulus())
    if stream:
        stream.abort()


def stranded_ordinary_tasks(scheduler: Scheduler) -> list[TaskState]:
    """Those that wait because there is no worker at all."""
    return [] if scheduler.workers else [ts for ts in (*scheduler.queued, *scheduler.unrunnable) if not _is_leased(ts)]


def has_ordinary_work(scheduler: Scheduler) -> bool:
    running = (ts for ws in scheduler.workers.values() for ts in ws.processing)
    return bool(scheduler.queued) or not all(map(_is_leased, itertools.chain(running, scheduler.unrunnable)))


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


class Finished(NamedTuple):
    value: object
    start: float  # On the scheduler's clock
    stop: float


Run = Callable[[Key, GraphNode, dict[Key, object], int], Awaitable[Finished]]


def take_over_leased_tasks(worker: Worker, run: Run, may_use_threads: Callable[[], bool]) -> None:
    """Have `run(key, node, inputs, input_bytes)` execute leased tasks, at once and without a thread."""
    _start_without_threads(worker.state, may_use_threads)
    execute = worker.execute

    async def execute_any(key: Key, *, stimulus_id: str) -> Any:
        ts = worker.state.tasks[key]
        if not _is_leased(ts):
            return await execute(key, stimulus_id=stimulus_id)
        try:
            inputs = {dependency.key: worker.data[dependency.key] for dependency in ts.dependencies}
            size = sum(dependency.get_nbytes() for dependency in ts.dependencies)
            assert ts.run_spec is not None
            value, start, stop = await run(key, ts.run_spec, inputs, size)
            return ExecuteSuccessEvent(
                key=key,
                run_id=ts.run_id,
                value=value,
                start=start,
                stop=stop,
                nbytes=sizeof(value),
                type=type(value),
                stimulus_id=_stimulus(),
            )
        except Exception as caught:
            error = caught.error if isinstance(caught, TaskFailed) else caught
        if isinstance(error, Reschedule):
            return RescheduleEvent(key=key, stimulus_id=_stimulus())
        return _failure(error, ts)

    worker.execute = execute_any  # type: ignore[method-assign]


class TaskFailed(Exception):
    """Carries a task's own exception, which may be one that must not pass through a coroutine."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _failure(error: BaseException, ts: Any) -> Any:
    try:
        raise error  # Dask takes the traceback from the exception being handled.
    except BaseException:
        assert error.__traceback__
        error.__traceback__ = error.__traceback__.tb_next
        return ExecuteFailureEvent.from_exception(error, key=ts.key, run_id=ts.run_id, stimulus_id=_stimulus())


def _is_leased(ts: Any) -> bool:
    return bool(ts.annotations) and _MARK in ts.annotations


def _start_without_threads(state: Any, may_use_threads: Callable[[], bool]) -> None:
    base: Any = type(state)
    table = base._TRANSITIONS_TABLE
    constrained: dict[Any, None] = {}  # Leased tasks that also wait for one of Dask's resources

    def start(self: Any, ts: Any, stimulus_id: str) -> Any:
        ts.state = "long-running"
        self.long_running.add(ts)
        return {}, [Execute(key=ts.key, stimulus_id=stimulus_id)]

    def waiting_to_ready(self: Any, ts: Any, *, stimulus_id: str) -> Any:
        if _is_leased(ts) and not ts.resource_restrictions:
            self.waiting.remove(ts)
            return start(self, ts, stimulus_id)
        if _is_leased(ts):
            constrained[ts] = None
        return table["waiting", "ready"](self, ts, stimulus_id=stimulus_id)

    def constrained_to_executing(self: Any, ts: Any, *, stimulus_id: str) -> Any:
        if not _is_leased(ts):
            return table["constrained", "executing"](self, ts, stimulus_id=stimulus_id)
        self.executing.discard(ts)
        return self._ensure_computing()[0], start(self, ts, stimulus_id)[1]

    def cancelled_to_waiting(self: Any, ts: Any, *, stimulus_id: str) -> Any:
        recommendations, messages = table["cancelled", "waiting"](self, ts, stimulus_id=stimulus_id)
        # The scheduler must not be told a second time that the task takes no thread.
        return recommendations, [] if _is_leased(ts) else messages

    def ensure_computing(self: Any) -> Any:
        recommendations = {}
        for ts in list(constrained):
            if ts in self.constrained and self._resource_restrictions_satisfied(ts):
                self.constrained.discard(ts)
                self._acquire_resources(ts)
                recommendations[ts] = "executing"
            elif ts.state not in ("waiting", "constrained"):
                del constrained[ts]
        if may_use_threads():
            recommendations |= base._ensure_computing(self)[0]
        return recommendations, []

    changes = {
        ("waiting", "ready"): waiting_to_ready,
        ("cancelled", "waiting"): cancelled_to_waiting,
        ("constrained", "executing"): constrained_to_executing,
    }
    members = {
        "__slots__": (),
        "_TRANSITIONS_TABLE": {**table, **changes},
        "_ensure_computing": ensure_computing,
    }
    state.__class__ = type(base.__name__, (base,), members)


def survive_unpicklable_tasks() -> None:
    """Dask closes a worker for good when a task that it is sent cannot be unpickled. Fail that task instead."""
    real = distributed.protocol.pickle

    def loads(*args: Any, **kwargs: Any) -> Any:
        try:
            return real.loads(*args, **kwargs)
        except Exception as error:
            return DaskTask(None, fail_to_unpickle, repr(error))

    distributed.protocol.core.pickle = types.SimpleNamespace(dumps=real.dumps, loads=loads)  # type: ignore[assignment]


def after_upload(worker: Worker, callback: Callable[[], None]) -> None:
    upload_file = worker.upload_file

    async def upload_and_tell(*args: Any, **kwargs: Any) -> Any:
        try:
            return await upload_file(*args, **kwargs)
        finally:
            callback()

    worker.upload_file = upload_and_tell  # type: ignore[method-assign]


def ordinary_tasks_running(worker: Worker) -> bool:
    return any(not _is_leased(ts) for ts in (*worker.state.executing, *worker.state.long_running))


def resume_threads(worker: Worker) -> None:
    """Start the ordinary tasks that `may_use_threads` held back."""
    if worker.state.running:
        worker.handle_stimulus(UnpauseEvent(stimulus_id=_stimulus()))


def call_of(node: GraphNode, inputs: dict[Key, object]) -> tuple[Any, tuple[object, ...], dict[str, object]]:
    """The function and arguments that the node stands for. Only plain data is looked at here."""
    if type(node) is DaskTask and not node.kwargs and _SCALARS.issuperset(map(type, node.args)):
        return node.func, node.args, {}
    if type(node) is DaskTask and all(map(_is_data, (*node.args, *node.kwargs.values()))):
        args, kwargs = DaskTask(node.key, _arguments, *node.args, **node.kwargs)(inputs)
        if type(getattr(node.func, "func", node.func)).__module__ == "joblib._dask":
            # Joblib's own loop needs a client, which a runner does not have.
            return call_each, (kwargs["tasks"],), {}
        return node.func, args, kwargs
    return operator.call, (node, inputs), {}


def _arguments(*args: object, **kwargs: object) -> tuple[object, object]:
    return args, kwargs


def _is_data(value: object) -> bool:
    if isinstance(value, NestedContainer):
        return all(map(_is_data, value.args))
    return not isinstance(value, DaskTask)
