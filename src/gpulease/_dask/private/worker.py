"""Dask's worker, as the agent uses it. Leased tasks are taken out of its threads."""

import asyncio
import logging
import operator
import pickle
import sys
import types
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

import distributed.protocol.core
import distributed.protocol.pickle
from dask._task_spec import GraphNode, NestedContainer
from dask._task_spec import Task as DaskTask
from dask.typing import Key
from dask.utils import key_split
from distributed import Reschedule, Status, Worker
from distributed import worker_state_machine as machine
from distributed.comm import CommClosedError, get_address_host
from distributed.diagnostics.plugin import ForwardLoggingPlugin
from distributed.protocol import to_serialize
from distributed.sizeof import safe_sizeof

from gpulease._dask.private import in_lease, records
from gpulease._dask.private.logs import shorten_lost_connections
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.scheduled import is_leased, stimulus
from gpulease._dask.private.streams import PromptStreams, send_scalars_plainly, whole_tensors_always
from gpulease._host.agent.transfer import Returned, RunAgain, TaskFailed
from gpulease._host.child.failures import keep_fields_of_builtin_errors
from gpulease._host.child.pickling import fail_to_unpickle
from gpulease._host.child.runner import call_each
from gpulease._model.errors import InputError
from gpulease._model.messages import PLUGIN_NAME, Forwarded, Question, ToAgent, ToBroker, ToRank

_MOST_FOLDERS = 100
_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})

Call = tuple[Any, tuple[object, ...], dict[str, object]]  # A function with its arguments
Run = Callable[[Key, Callable[[], Call], int], Awaitable[Returned]]


class CallersFolders:
    """The last place in which a worker looks for a module. Results pass through it, so it must find their classes."""

    def __init__(self) -> None:
        self._folders: dict[str, None] = {}

    def add(self, folders: Iterable[str]) -> None:
        self._folders = dict.fromkeys([*folders, *self._folders][:_MOST_FOLDERS])

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return None if path else PathFinder.find_spec(name, list(self._folders))


class DaskWorker:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._patches = Patches()
        self.address: str = worker.address
        self.scheduler_address: str = worker.scheduler.address
        self.host_address = "127.0.0.1" if self.address.startswith("inproc") else get_address_host(self.address)
        self.threads: int = worker.state.nthreads
        self.callers_folders = CallersFolders()

    def take_over(self, run: Run, may_use_threads: Callable[[], bool], after_upload: Callable[[], None]) -> None:
        upload_file = self._worker.upload_file

        async def upload_and_tell(*args: Any, **kwargs: Any) -> Any:
            try:
                return await upload_file(*args, **kwargs)
            finally:
                after_upload()

        _take_over_leased_tasks(self._patches, self._worker, run, may_use_threads)
        self._patches.replace(self._worker, "upload_file", upload_and_tell)
        self._patches.enter_context(whole_tensors_always.held_by(self.address))
        sys.meta_path.append(self.callers_folders)
        self._patches.callback(sys.meta_path.remove, self.callers_folders)
        PromptStreams(self._patches).add(self._worker.batched_stream)
        records.keep_worker_flat(self._patches, self._worker)

    def take_over_process(self) -> None:
        """Fail a task that cannot be unpickled, where Dask would close the worker for good."""
        real = distributed.protocol.pickle

        def loads(*args: Any, **kwargs: Any) -> Any:
            try:
                return real.loads(*args, **kwargs)
            except Exception as error:
                return DaskTask(None, Unopened(repr(error), partial(real.loads, *args, **kwargs)))

        self._patches.replace(distributed.protocol.core, "pickle", types.SimpleNamespace(dumps=real.dumps, loads=loads))
        send_scalars_plainly(self._patches)
        keep_fields_of_builtin_errors()
        undo = shorten_lost_connections(self.is_closing)
        self._patches.callback(lambda: None if self.is_closing() else undo.close())  # A last heartbeat may yet fail.

    def listen(
        self, receive: Callable[[ToAgent], None], answer: Callable[[ToRank], Awaitable[Any]], grace: Callable[[], float]
    ) -> None:
        """Listen to the broker, to the leaders of groups, and to the nanny, which asks for the longest grace."""

        async def answer_leader(request: bytes) -> Any:
            return to_serialize(pickle.dumps(await answer(pickle.loads(request))))

        streams = self._worker.stream_handlers
        streams[PLUGIN_NAME] = lambda **_: None  # This stays: a message with no handler would close the worker.
        self._patches.update(streams, {PLUGIN_NAME: lambda message: receive(pickle.loads(message))})
        self._patches.update(self._worker.handlers, {"gpulease_rank": answer_leader, "gpulease_longest_grace": grace})

    def pickled_client_installer(self) -> bytes:
        """Return a pickled function that gives a runner Dask's client features."""
        return pickle.dumps(partial(in_lease.install, self.scheduler_address, self._worker.security))

    def log_event(self, event: bytes) -> None:
        with suppress(CommClosedError):
            self._worker.log_event(*pickle.loads(event))

    def forwarded_logging(self) -> tuple[Forwarded, ...]:
        plugins = (each for each in self._worker.plugins.values() if isinstance(each, ForwardLoggingPlugin))
        return tuple(
            Forwarded(each.logger_name, each.level, each.topic, logging.getLogger(each.logger_name).level)
            for each in plugins
        )

    def add_to_call_stacks(self, leased: Callable[[Collection[Any] | None], Awaitable[dict[Any, list[str]]]]) -> None:
        ordinary = self._worker.handlers["call_stack"]

        async def of_all(keys: Collection[Any] | None = None) -> dict[Any, list[str]]:
            return {**ordinary(keys=keys), **await leased(keys)}

        self._patches.update(self._worker.handlers, {"call_stack": of_all})

    def before_closing(self, action: Callable[[str], Awaitable[str]]) -> None:
        """Run `action` at the first close, while tasks can still report. It may correct the reason that it gets."""
        close = self._worker.close
        closing: asyncio.Task[Any] | None = None

        async def act_and_close(*args: Any, reason: str = "worker-close", **options: Any) -> Any:
            try:
                reason = await action(reason)
            finally:
                answer = await close(*args, reason=reason, **options)
            return answer

        async def close_once(*args: Any, **options: Any) -> Any:
            nonlocal closing
            closing = closing or asyncio.create_task(act_and_close(*args, **options))
            return await asyncio.shield(closing)

        self._patches.replace(self._worker, "close", close_once)
        self._patches.update(self._worker.stream_handlers, {"close": close_once})
        self._patches.update(self._worker.handlers, {"terminate": close_once})

    def undo_patches(self) -> None:
        self._patches.close()

    def send(self, message: ToBroker, **plain: Mapping[str, str]) -> None:
        """Send a message in order with Dask's own. Until the worker has registered, it is kept."""
        stream = self._worker.batched_stream
        if stream.comm:
            stream.comm.allow_offload = False  # Dask would measure each message, though all are small.
        with suppress(CommClosedError):  # The worker is closing, and the scheduler forgets its leases.
            stream.send({"op": PLUGIN_NAME, "message": pickle.dumps(message), **plain})

    async def ask_broker(self, question: Question, **arguments: Any) -> Any:
        return await getattr(self._worker.scheduler, question.value)(**arguments)

    async def ask_agent(self, worker: str, request: ToRank) -> Any:
        return pickle.loads(await self._worker.rpc(worker).gpulease_rank(request=to_serialize(pickle.dumps(request))))

    def scratch_folder(self) -> Path:
        return Path(self._worker.local_directory)

    def name_of(self, key: Hashable) -> str:
        return str(key_split(key))

    def scheduler_time(self, local: float) -> float:
        return local + self._worker.scheduler_delay  # type: ignore[no-any-return]

    def has_tasks(self) -> bool:
        return bool(self._worker.state.tasks)

    def is_connected(self) -> bool:
        return not self._worker.batched_stream.closed()

    def is_closing(self) -> bool:
        return self._worker.status in (Status.closing, Status.closed)

    def ordinary_tasks_running(self) -> list[Any]:
        """Return the keys of the running ordinary tasks, without those that have seceded to wait for others."""
        return [ts.key for ts in self._worker.state.executing if not is_leased(ts)]

    def resume_threads(self) -> None:
        """Start the ordinary tasks that `may_use_threads` held back."""
        if self._worker.state.running:
            self._worker.handle_stimulus(machine.UnpauseEvent(stimulus_id=stimulus()))

    async def hand_over_results(self) -> None:
        await self._worker.scheduler.retire_workers(workers=[self.address], close_workers=False, remove=False)

    async def remove_agent(self) -> None:
        if PLUGIN_NAME in self._worker.plugins and not self.is_closing():
            await self._worker.plugin_remove(PLUGIN_NAME)

    async def close(self, reason: str, *, nanny: bool = True) -> None:
        """Close the worker. A nanny that stays starts it again."""
        await self._worker.close(reason=reason, timeout=2, nanny=nanny)


def _take_over_leased_tasks(patches: Patches, worker: Worker, run: Run, may_use_threads: Callable[[], bool]) -> None:
    """Have `run(key, make_call, input_bytes)` execute leased tasks, at once and without a thread."""
    patches.change_class(worker.state, _without_threads(type(worker.state), may_use_threads))
    execute = worker.execute
    finish = worker._finish_async_instruction

    async def execute_any(key: Key, *, stimulus_id: str) -> Any:
        ts = worker.state.tasks[key]
        if not is_leased(ts):
            return await execute(key, stimulus_id=stimulus_id)
        # If the key is cancelled and submitted anew meanwhile, Dask changes `ts` and goes on waiting for this call.
        run_id = ts.run_id
        node = ts.run_spec
        error = None
        assert node is not None
        try:
            size = sum(dependency.get_nbytes() for dependency in ts.dependencies)
            value, start, stop = await run(key, partial(call_of, node, _inputs_of(worker, ts)), size)
        except Exception as caught:
            error = caught.error if isinstance(caught, TaskFailed) else caught
        if isinstance(error, Reschedule | RunAgain) or ts.run_id != run_id:
            return machine.RescheduleEvent(key=key, stimulus_id=stimulus())
        if error is not None:
            return _failure(error, ts)
        return machine.ExecuteSuccessEvent(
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


def _failure(error: BaseException, ts: Any) -> Any:
    try:
        raise error  # Dask takes the traceback from the exception being handled.
    except BaseException:
        assert error.__traceback__
        error.__traceback__ = error.__traceback__.tb_next
        return machine.ExecuteFailureEvent.from_exception(error, key=ts.key, run_id=ts.run_id, stimulus_id=stimulus())


def _without_threads(base: Any, may_use_threads: Callable[[], bool]) -> type:
    table = base._TRANSITIONS_TABLE
    constrained: dict[Any, None] = {}  # Leased tasks that also wait for one of Dask's resources

    def start(self: Any, ts: Any, stimulus_id: str) -> Any:
        ts.state = "long-running"
        self.long_running.add(ts)
        return {}, [machine.Execute(key=ts.key, stimulus_id=stimulus_id)]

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
    members = {"__slots__": (), "_TRANSITIONS_TABLE": {**table, **changes}, "_ensure_computing": ensure_computing}
    return type(base.__name__, (base,), members)


@dataclass
class Unopened:
    """A placeholder for a task that could not be unpickled. It may be later: its lease brings its caller's folders."""

    problem: str
    open: Callable[[], GraphNode]

    def __call__(self) -> None:
        fail_to_unpickle(self.problem)


def call_of(node: GraphNode, inputs: dict[Key, object]) -> Call:
    """Return the function and arguments that the node stands for. Only plain data is looked at here."""
    if type(node) is DaskTask and type(node.func) is Unopened:
        try:
            node = node.func.open()
        except Exception as error:
            return fail_to_unpickle, (repr(error),), {}
    if type(node) is DaskTask and not node.kwargs and _SCALARS.issuperset(map(type, node.args)):
        return node.func, node.args, {}
    if type(node) is DaskTask and all(map(_is_data, (*node.args, *node.kwargs.values()))):
        args, kwargs = DaskTask(node.key, lambda *args, **kwargs: (args, kwargs), *node.args, **node.kwargs)(inputs)
        if type(getattr(node.func, "func", node.func)).__module__ == "joblib._dask":
            # Joblib's own loop needs a client, which a runner does not have.
            return call_each, (kwargs["tasks"],), {}
        return node.func, args, kwargs
    return operator.call, (node, inputs), {}


def _is_data(value: object) -> bool:
    if isinstance(value, NestedContainer):
        return all(map(_is_data, value.args))
    return not isinstance(value, DaskTask)
