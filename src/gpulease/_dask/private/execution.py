"""Taking leased tasks out of a Dask worker's threads."""

import asyncio
import operator
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dask._task_spec import GraphNode, NestedContainer
from dask._task_spec import Task as DaskTask
from dask.typing import Key
from distributed import Reschedule, Worker
from distributed.sizeof import safe_sizeof
from distributed.worker_state_machine import Execute, ExecuteFailureEvent, ExecuteSuccessEvent, RescheduleEvent

from gpulease._dask.private.patches import Patches
from gpulease._dask.private.scheduled import is_leased, stimulus
from gpulease._host.child.pickling import fail_to_unpickle
from gpulease._host.child.runner import call_each
from gpulease._model.errors import InputError

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_NO_DASK_HERE = re.compile(
    r"^No (worker|global client|clients) found|object not properly initialized|NoneType.*'(asyncio_loop|semaphore_\w+)'"
    r"|^Missing dependency "
)


class Finished(NamedTuple):
    value: object
    start: float  # On the scheduler's clock
    stop: float


Call = tuple[Any, tuple[object, ...], dict[str, object]]  # A function with its arguments
Run = Callable[[Key, Callable[[], Call], int], Awaitable[Finished]]


def take_over_leased_tasks(patches: Patches, worker: Worker, run: Run, may_use_threads: Callable[[], bool]) -> None:
    """Have `run(key, make_call, input_bytes)` execute leased tasks, at once and without a thread."""
    patches.change_class(worker.state, _without_threads(type(worker.state), may_use_threads))
    execute, finish = worker.execute, worker._finish_async_instruction

    async def execute_any(key: Key, *, stimulus_id: str) -> Any:
        ts = worker.state.tasks[key]
        if not is_leased(ts):
            return await execute(key, stimulus_id=stimulus_id)
        # If the key is cancelled and submitted anew meanwhile, Dask changes `ts` and goes on waiting for this call.
        run_id, node, error = ts.run_id, ts.run_spec, None
        assert node is not None
        try:
            size = sum(dependency.get_nbytes() for dependency in ts.dependencies)
            value, start, stop = await run(key, partial(call_of, node, _inputs_of(worker, ts)), size)
        except Exception as caught:
            error = caught.error if isinstance(caught, TaskFailed) else caught
        if isinstance(error, Reschedule) or ts.run_id != run_id:
            return RescheduleEvent(key=key, stimulus_id=stimulus())
        if error is not None:
            return _failure(error, ts)
        return ExecuteSuccessEvent(
            key=key,
            run_id=run_id,
            value=value,
            start=start,
            stop=stop,
            nbytes=safe_sizeof(value),
            type=type(value),
            stimulus_id=stimulus(),
        )

    def finish_quietly(task: asyncio.Task[Any], **details: Any) -> None:
        if task.cancelled():  # The worker is closing, which Dask would log as a warning for each running task.
            worker._async_instructions.remove(task)
        else:
            finish(task, **details)

    patches.replace(worker, "execute", execute_any)
    patches.replace(worker, "_finish_async_instruction", finish_quietly)


def _inputs_of(worker: Worker, ts: Any) -> dict[Key, object]:
    if any(dependency.key in worker.state.actors for dependency in ts.dependencies):
        raise InputError(
            "An actor cannot be an argument of a leased task, which runs outside its Dask worker. Use the actor in "
            "an ordinary task, and pass on what it gives."
        )
    if any(dependency.key not in worker.data for dependency in ts.dependencies):
        raise Reschedule  # It was submitted anew, with other inputs, before it could start.
    return {dependency.key: worker.data[dependency.key] for dependency in ts.dependencies}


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
        return ExecuteFailureEvent.from_exception(error, key=ts.key, run_id=ts.run_id, stimulus_id=stimulus())


def _without_threads(base: Any, may_use_threads: Callable[[], bool]) -> type:
    table = base._TRANSITIONS_TABLE
    constrained: dict[Any, None] = {}  # Leased tasks that also wait for one of Dask's resources

    def start(self: Any, ts: Any, stimulus_id: str) -> Any:
        ts.state = "long-running"
        self.long_running.add(ts)
        return {}, [Execute(key=ts.key, stimulus_id=stimulus_id)]

    def waiting_to_ready(self: Any, ts: Any, *, stimulus_id: str) -> Any:
        if is_leased(ts) and not ts.resource_restrictions:
            self.waiting.remove(ts)
            return start(self, ts, stimulus_id)
        if is_leased(ts):
            constrained[ts] = None
        return table["waiting", "ready"](self, ts, stimulus_id=stimulus_id)

    def constrained_to_executing(self: Any, ts: Any, *, stimulus_id: str) -> Any:
        if not is_leased(ts):
            return table["constrained", "executing"](self, ts, stimulus_id=stimulus_id)
        self.executing.discard(ts)
        return self._ensure_computing()[0], start(self, ts, stimulus_id)[1]

    def cancelled_to_waiting(self: Any, ts: Any, *, stimulus_id: str) -> Any:
        recommendations, messages = table["cancelled", "waiting"](self, ts, stimulus_id=stimulus_id)
        # The scheduler must not be told a second time that the task takes no thread.
        return recommendations, [] if is_leased(ts) else messages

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
    return type(base.__name__, (base,), members)


def needed_a_worker(error: object) -> bool:
    """Whether a task raised this because it used Dask from its own process. Dask has no class for such errors."""
    return type(error) in (ValueError, RuntimeError, AttributeError) and bool(_NO_DASK_HERE.search(str(error)))


@dataclass
class Unopened:
    """In place of a task that could not be unpickled. Its lease comes with its caller's folders, so it may yet be."""

    problem: str
    open: Callable[[], GraphNode]

    def __call__(self) -> None:
        fail_to_unpickle(self.problem)


def call_of(node: GraphNode, inputs: dict[Key, object]) -> Call:
    """The function and arguments that the node stands for. Only plain data is looked at here."""
    if type(node) is DaskTask and type(node.func) is Unopened:
        try:
            node = node.func.open()
        except Exception as error:
            return fail_to_unpickle, (repr(error),), {}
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
