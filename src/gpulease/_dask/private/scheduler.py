"""Dask's scheduler, as the broker uses it."""

import itertools
import pickle
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic, time
from typing import Any

from gpulease._dask.private import fusion, logs
from gpulease._dask.private.client import client_patches
from gpulease._dask.private.graph import Graph
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.scheduled import ScheduledTask, is_leased, stimulus
from gpulease._dask.private.streams import PromptStreams
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.messages import PLUGIN_NAME, PROTOCOL, PickledError, Question, ToAgent

_CANCELLED_AT_ONCE = 50


class DaskScheduler:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._patches = scheduler, Patches()
        self._prompt = PromptStreams(self._patches)
        self.graph = Graph(scheduler)
        self.validates: bool = scheduler.validate

    def hook_in(
        self,
        from_agent: Callable[..., None],
        from_client: Callable[[str, bytes], None],
        waits_its_turn: Callable[[Hashable], bool],
        removed: Callable[[], None],
    ) -> None:
        """The first two get each message with its sender. `removed` is called if the plugin is."""
        scheduler, patches = self._scheduler, self._patches
        check, cancel = scheduler._check_unrunnable_task_timeouts, scheduler.stimulus_cancel
        remove_plugin, identity = scheduler.remove_plugin, scheduler.handlers["identity"]

        def check_the_others(*args: Any, **kwargs: Any) -> Any:
            """A task that waits its turn for a GPU is not one that no worker can run."""
            for ts in [ts for ts in scheduler.unrunnable if ts.key in self.graph.held or waits_its_turn(ts.key)]:
                del scheduler.unrunnable[ts]  # It is kept in order of age.
                scheduler.unrunnable[ts] = monotonic()
            return check(*args, **kwargs)

        def cancel_in_pieces(keys: Iterable[Hashable], *args: Any, **kwargs: Any) -> None:
            """Dask's work grows with the square of the futures: 100,000 block it for many minutes."""
            left = iter(keys)
            while piece := list(itertools.islice(left, _CANCELLED_AT_ONCE)):
                cancel(piece, *args, **kwargs)

        def receive(message: bytes, client: str = "", **others: Any) -> None:
            return from_client(client, message) if client else from_agent(message=message, **others)

        def remove_and_tell(name: str | None = None) -> None:
            remove_plugin(name)
            if name == PLUGIN_NAME:
                removed()

        # This handler stays, because a message with none would cost a worker its connection.
        scheduler.stream_handlers[PLUGIN_NAME] = lambda **_: None
        patches.update(scheduler.stream_handlers, {PLUGIN_NAME: receive, "cancel-keys": cancel_in_pieces})
        patches.update(scheduler.handlers, {"identity": lambda **asked: identity(**asked) | {PLUGIN_NAME: PROTOCOL}})
        patches.replace(scheduler, "_check_unrunnable_task_timeouts", check_the_others)
        patches.replace(scheduler, "stimulus_cancel", cancel_in_pieces)
        patches.replace(scheduler, "remove_plugin", remove_and_tell)
        patches.enter_context(client_patches.held_by(scheduler.id))  # Its clients may be in this process.
        logs.expect_killed_clients(patches, scheduler)
        fusion.keep_gpu_steps_apart(patches, scheduler)

    def on_release(self, action: Callable[[Iterable[Hashable]], None]) -> None:
        """After a client has dropped its futures of these keys."""
        release = self._scheduler.stream_handlers["client-releases-keys"]

        def release_and_tell(keys: Iterable[Hashable], **kwargs: Any) -> None:
            release(keys=keys, **kwargs)
            action(keys)

        self._patches.update(self._scheduler.stream_handlers, {"client-releases-keys": release_and_tell})

    def answer(self, handlers: Mapping[Question, Callable[..., Any]]) -> None:
        self._patches.update(self._scheduler.handlers, {name.value: each for name, each in handlers.items()})

    def add_pages(self, routes: Sequence[tuple[object, type]], in_menu: str, on_removal: Callable[[], None]) -> None:
        self._patches.callback(on_removal)
        self._scheduler.http_application.add_handlers(".*", routes)
        dashboard = sys.modules.get("distributed.dashboard.scheduler")
        if dashboard and self._scheduler.http_application.applications:  # Only with Bokeh has Dask a menu.
            menu = dashboard.template_variables(self._scheduler)["pages"]
            menu.insert(1, in_menu)
            self._patches.callback(menu.remove, in_menu)

    def close(self) -> None:
        self._patches.close()

    def addresses(self) -> tuple[str, str]:
        """Its own, and its web server's."""
        server = self._scheduler.http_server
        return self._scheduler.address, f"http://{server.address}:{server.port}"

    # Tasks

    def task_keys(self) -> Iterable[Hashable]:
        return self._scheduler.tasks.keys()  # type: ignore[no-any-return]

    def task(self, key: Hashable) -> ScheduledTask:
        return ScheduledTask(self._scheduler, self._scheduler.tasks[key])

    def is_held(self, key: Hashable) -> bool:
        return key in self._scheduler.tasks and self._scheduler.tasks[key].state == "no-worker"

    def tasks_not_running(self) -> list[tuple[Hashable, str]]:
        """In order, each with a client that wants it, if one does. What has started is known from heartbeats."""
        tasks = [
            ts
            for ts in self._scheduler.tasks.values()
            if ts.run_spec and ts.priority and not (ts.processing_on and ts in ts.processing_on.executing)
        ]
        tasks.sort(key=lambda ts: ts.priority)
        return [(ts.key, next((each.client_key for each in ts.who_wants or ()), "")) for ts in tasks]

    def runs_ordinary_tasks(self) -> bool:
        return any(not is_leased(ts) for ws in self._scheduler.workers.values() for ts in ws.processing)

    def cancel(self, keys: Iterable[Hashable], client: str) -> None:
        """Whoever else wants them."""
        self._scheduler.stimulus_cancel(keys, client, force=True, reason="gpulease.cancel_all", msg="")

    def stranded_ordinary_tasks(self) -> list[Hashable]:
        """Those that wait because there is no worker at all."""
        waiting = () if self._scheduler.workers else (*self._scheduler.queued, *self._scheduler.unrunnable)
        return [ts.key for ts in waiting if not is_leased(ts)]

    @contextmanager
    def taken_back(self, key: Hashable) -> Iterator[None]:
        """Meanwhile the task's restrictions may be changed. Dask then places it anew."""
        is_placed, cause = self._scheduler.tasks[key].state in ("no-worker", "queued", "processing"), stimulus()
        next_steps = self._scheduler.transition(key, "released", cause) if is_placed else {}
        yield
        self._scheduler.transitions(next_steps, cause)

    def dispatch(self, key: Hashable, worker: str, resources: dict[str, float]) -> None:
        """Send a held task to a running worker, without taking one of its thread slots."""
        scheduler, ts = self._scheduler, self._scheduler.tasks[key]
        ts.resource_restrictions, ts.worker_restrictions = resources or None, {worker}
        scheduler.transitions({key: "processing"}, stimulus())
        if ws := ts.processing_on:
            if stealing := scheduler.extensions.get("stealing"):
                stealing.remove_key_from_stealable(ts)
            ws.add_to_long_running(ts)
            scheduler.check_idle_saturated(ws)

    def reschedule(self, key: Hashable) -> None:
        self._scheduler._reschedule(key, stimulus_id=stimulus())

    def fail(self, key: Hashable, error: Exception | PickledError) -> None:
        """Fail a task that waits for a worker, and those that depend on it. Any other is left alone."""
        if key in self._scheduler.tasks and self._scheduler.tasks[key].state in ("no-worker", "queued"):
            self._scheduler.tasks[key].actor = False  # Dask expects no actor to fail there.
            if isinstance(error, Exception):
                error = PickledError(pickle.dumps(error), pickle.dumps(None), repr(error))
            details = {"exception": error.exception, "traceback": error.traceback, "exception_text": error.text}
            why = stimulus()
            self._scheduler.transitions(self._scheduler.transition(key, "erred", why, cause=key, **details), why)

    # Workers and clients

    def worker_names(self) -> dict[str, object]:
        return {address: ws.name for address, ws in self._scheduler.workers.items()}

    def welcome_worker(self, worker: str) -> tuple[set[str], Mapping[str, float]] | None:
        """The names by which `workers=` can mean it, and its resources. None if it has gone."""
        self._prompt.add(self._scheduler.stream_comms.get(worker))
        ws = self._scheduler.workers.get(worker)
        return ({worker, str(ws.name), ws.host}, ws.resources) if ws else None

    def welcome_client(self, client: str) -> None:
        self._prompt.add_client(self._scheduler, client)

    def is_running(self, worker: str) -> bool:
        return self._scheduler.workers.get(worker) in self._scheduler.running

    def send(self, worker: str, message: ToAgent) -> None:
        # As bytes, because Dask would otherwise measure each part of each message.
        if worker in self._scheduler.stream_comms:
            self._scheduler.worker_send(worker, {"op": PLUGIN_NAME, "message": pickle.dumps(message)})

    async def drop_worker(self, worker: str) -> None:
        stream = self._scheduler.stream_comms.get(worker)
        await self._scheduler.remove_worker(worker, stimulus_id=stimulus())
        if stream:
            stream.abort()

    def forget_worker_plugin(self, name: str) -> None:
        """Workers that join from now on do not get it."""
        self._scheduler.worker_plugins.pop(name, None)

    def clients(self) -> list[str]:
        """Not those that are still connecting: Dask's client fails if anything comes with its greeting."""
        return [client for client, stream in self._scheduler.client_comms.items() if stream.batch_count]

    def warn(self, client: str, message: str) -> None:
        """What `distributed.warn` does, but for one client."""
        event = {"message": pickle.dumps(message), "category": pickle.dumps(GPULeaseWarning)}
        self.send_event(client, "warn", event)

    def send_event(self, client: str, topic: str, event: object) -> None:
        self._scheduler.client_send(client, {"op": "event", "topic": topic, "event": (time(), event)})
