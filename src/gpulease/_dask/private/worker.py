"""Dask's worker, as the agent uses it."""

import asyncio
import logging
import pickle
import sys
import types
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import distributed.protocol.core
import distributed.protocol.pickle
from dask._task_spec import Task as DaskTask
from distributed import Status
from distributed.comm import CommClosedError
from distributed.diagnostics.plugin import ForwardLoggingPlugin
from distributed.protocol import to_serialize
from distributed.worker_state_machine import UnpauseEvent

from gpulease._dask.private import in_lease, logs, tensors
from gpulease._dask.private.execution import Run, Unopened, take_over_leased_tasks
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.scheduled import is_leased, stimulus
from gpulease._dask.private.streams import PromptStreams
from gpulease._model.messages import PLUGIN_NAME, Forwarded, Question, ToAgent, ToBroker, ToRank

_MOST_FOLDERS = 100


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
        self._worker, self._patches = worker, Patches()
        self.address: str = worker.address
        self.scheduler_address: str = worker.scheduler.address
        self.folder: str = worker.local_directory
        self.threads: int = worker.state.nthreads
        self.callers_folders = CallersFolders()

    def take_over(self, run: Run, may_use_threads: Callable[[], bool], after_upload: Callable[[], None]) -> None:
        upload_file = self._worker.upload_file

        async def upload_and_tell(*args: Any, **kwargs: Any) -> Any:
            try:
                return await upload_file(*args, **kwargs)
            finally:
                after_upload()

        take_over_leased_tasks(self._patches, self._worker, run, may_use_threads)
        self._patches.replace(self._worker, "upload_file", upload_and_tell)
        self._patches.enter_context(tensors.always.held_by(self.address))
        sys.meta_path.append(self.callers_folders)
        self._patches.callback(sys.meta_path.remove, self.callers_folders)
        PromptStreams(self._patches).add(self._worker.batched_stream)

    def take_over_process(self) -> None:
        """Dask closes a worker for good when a task that it is sent cannot be unpickled. Fail that task instead."""
        real = distributed.protocol.pickle

        def loads(*args: Any, **kwargs: Any) -> Any:
            try:
                return real.loads(*args, **kwargs)
            except Exception as error:
                return DaskTask(None, Unopened(repr(error), partial(real.loads, *args, **kwargs)))

        self._patches.replace(distributed.protocol.core, "pickle", types.SimpleNamespace(dumps=real.dumps, loads=loads))
        logs.shorten_lost_connections(undo := Patches())
        self._patches.callback(lambda: None if self.is_closing() else undo.close())  # A last heartbeat may yet fail.

    def listen(
        self, receive: Callable[[ToAgent], None], answer: Callable[[ToRank], Awaitable[Any]], grace: Callable[[], float]
    ) -> None:
        """To the broker, to the leaders of groups, and to the nanny, which asks for the longest grace."""

        async def answer_leader(request: bytes) -> Any:
            return to_serialize(pickle.dumps(await answer(pickle.loads(request))))

        streams = self._worker.stream_handlers
        streams[PLUGIN_NAME] = lambda **_: None  # This stays: a message with no handler would close the worker.
        self._patches.update(streams, {PLUGIN_NAME: lambda message: receive(pickle.loads(message))})
        self._patches.update(self._worker.handlers, {"gpulease_rank": answer_leader, "gpulease_longest_grace": grace})

    def way_in(self) -> bytes:
        """A pickled function that gives a runner Dask's client features."""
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
        """While tasks can still report, `action` gets the reason and may correct it. Only the first close counts."""
        worker, close = self._worker, self._worker.close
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

        self._patches.replace(worker, "close", close_once)
        self._patches.update(worker.stream_handlers, {"close": close_once})
        self._patches.update(worker.handlers, {"terminate": close_once})

    def let_go(self) -> None:
        self._patches.close()

    def send(self, message: ToBroker, **plain: Mapping[str, str]) -> None:
        """In order with Dask's own messages. Before the worker has registered, it is kept until then."""
        with suppress(CommClosedError):  # The worker is closing, and the scheduler forgets its leases.
            self._worker.batched_stream.send({"op": PLUGIN_NAME, "message": pickle.dumps(message), **plain})

    async def ask_broker(self, question: Question, **arguments: Any) -> Any:
        return await getattr(self._worker.scheduler, question.value)(**arguments)

    async def ask_agent(self, worker: str, request: ToRank) -> Any:
        return pickle.loads(await self._worker.rpc(worker).gpulease_rank(request=to_serialize(pickle.dumps(request))))

    def scheduler_time(self, local: float) -> float:
        return local + self._worker.scheduler_delay  # type: ignore[no-any-return]

    def has_tasks(self) -> bool:
        return bool(self._worker.state.tasks)

    def is_connected(self) -> bool:
        return not self._worker.batched_stream.closed()

    def is_closing(self) -> bool:
        return self._worker.status in (Status.closing, Status.closed)

    def ordinary_tasks_running(self) -> list[Any]:
        """Their keys. Not those that have seceded: they wait for other tasks."""
        return [ts.key for ts in self._worker.state.executing if not is_leased(ts)]

    def resume_threads(self) -> None:
        """Start the ordinary tasks that `may_use_threads` held back."""
        if self._worker.state.running:
            self._worker.handle_stimulus(UnpauseEvent(stimulus_id=stimulus()))

    async def hand_over_results(self) -> None:
        await self._worker.scheduler.retire_workers(workers=[self.address], close_workers=False, remove=False)

    async def remove_agent(self) -> None:
        if PLUGIN_NAME in self._worker.plugins and not self.is_closing():
            await self._worker.plugin_remove(PLUGIN_NAME)

    async def close(self, reason: str, *, nanny: bool = True) -> None:
        """A nanny that stays starts the worker again."""
        await self._worker.close(reason=reason, timeout=2, nanny=nanny)
