"""Dask's scheduler, as the broker uses it."""

import itertools
import logging
import pickle
import re
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import monotonic, time
from typing import Any

from gpulease._dask.private import gpu_steps, records
from gpulease._dask.private.client import client_patches
from gpulease._dask.private.logs import ignore_hang_ups
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.scheduled import Graph, ScheduledTask, in_parts, is_leased, stimulus
from gpulease._dask.private.streams import PromptStreams, spare_joining_clients
from gpulease._model import events
from gpulease._model.errors import GPULeaseWarning, PickledError
from gpulease._model.messages import PLUGIN_NAME, PROTOCOL, TASKS_CLIENT, Question, ToAgent

_CANCELLED_AT_ONCE = 50
_ABOUT_LOSS = re.compile(r"(?:Removing|Received heartbeat from unregistered) worker '(.+?)'")


class DaskScheduler:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._patches = Patches()
        self._prompt = PromptStreams(self._patches)
        self.graph = Graph(scheduler)
        self.validates: bool = scheduler.validate

    def hook_in(
        self,
        from_agent: Callable[..., None],
        from_client: Callable[[str, bytes], None],
        waits_its_turn: Callable[[Hashable], bool],
        released: Callable[[Iterable[Hashable]], None],
        removed: Callable[[], None],
    ) -> None:
        """Patch the scheduler. `released` gets the keys whose futures were dropped; `removed` is for the plugin."""
        scheduler = self._scheduler
        patches = self._patches
        check = scheduler._check_unrunnable_task_timeouts
        cancel = scheduler.stimulus_cancel
        release = scheduler.stream_handlers["client-releases-keys"]
        remove_plugin = scheduler.remove_plugin
        identity = scheduler.handlers["identity"]

        def check_the_others(*args: Any, **kwargs: Any) -> Any:
            """Look for tasks that no worker can run, but spare those that wait their turn for a GPU."""
            for ts in [ts for ts in scheduler.unrunnable if ts.key in self.graph.held or waits_its_turn(ts.key)]:
                del scheduler.unrunnable[ts]  # It is kept in order of age.
                scheduler.unrunnable[ts] = monotonic()
            return check(*args, **kwargs)

        def cancel_in_pieces(keys: Iterable[Hashable], *args: Any, **kwargs: Any) -> None:
            """Cancel a few keys at a time. Dask's work grows with their square: 100,000 block it for many minutes."""
            left = iter(keys)
            while piece := list(itertools.islice(left, _CANCELLED_AT_ONCE)):
                cancel(piece, *args, **kwargs)

        def receive(message: bytes, client: str = "", **others: Any) -> None:
            return from_client(client, message) if client else from_agent(message=message, **others)

        def release_and_tell(keys: Iterable[Hashable], **kwargs: Any) -> None:
            release(keys=keys, **kwargs)
            released(keys)

        def remove_and_tell(name: str | None = None) -> None:
            remove_plugin(name)
            if name == PLUGIN_NAME:
                removed()

        # This handler stays, because a message with none would cost a worker its connection.
        scheduler.stream_handlers[PLUGIN_NAME] = lambda **_: None
        patches.update(scheduler.stream_handlers, {PLUGIN_NAME: receive, "cancel-keys": cancel_in_pieces})
        patches.update(scheduler.stream_handlers, {"client-releases-keys": release_and_tell})
        patches.update(scheduler.handlers, {"identity": lambda **asked: identity(**asked) | {PLUGIN_NAME: PROTOCOL}})
        patches.replace(scheduler, "_check_unrunnable_task_timeouts", check_the_others)
        patches.replace(scheduler, "stimulus_cancel", cancel_in_pieces)
        patches.replace(scheduler, "remove_plugin", remove_and_tell)
        patches.enter_context(client_patches.held_by(scheduler.id))  # Its clients may be in this process.
        patches.filter_logs(logging.getLogger("distributed.scheduler"), self._is_unexpected)
        ignore_hang_ups(patches)
        spare_joining_clients(patches, scheduler)
        gpu_steps.keep_gpu_steps_apart(patches, scheduler)
        records.keep_scheduler_flat(patches, scheduler)

    def _is_unexpected(self, record: logging.LogRecord) -> bool:
        """Filter out Dask's critical record of a message to a client that has gone, if that was a stopped task's."""
        if not (str(record.msg).startswith("Closed comm") and isinstance(record.args, tuple)):
            return True
        streams = self._scheduler.client_comms.items()
        return not any(TASKS_CLIENT in name and stream in record.args for name, stream in streams)

    def hide_warnings_of_loss(self, is_told: Callable[[str], bool]) -> None:
        """Drop Dask's warnings about the lost workers that users hear of from us. Its errors, as of lost data, stay."""

        def is_news(record: logging.LogRecord) -> bool:
            found = _ABOUT_LOSS.match(str(record.msg))
            return not (found and record.levelno == logging.WARNING and is_told(found[1]))

        self._patches.filter_logs(logging.getLogger("distributed.scheduler"), is_news)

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
        server = self._scheduler.http_server
        return self._scheduler.address, f"http://{server.address}:{server.port}"

    # Tasks

    def task_keys(self) -> Iterable[Hashable]:
        return self._scheduler.tasks.keys()  # type: ignore[no-any-return]

    def task(self, key: Hashable) -> ScheduledTask:
        return ScheduledTask(self._scheduler, self._scheduler.tasks[key])

    def is_held(self, key: Hashable) -> bool:
        return self.graph.state(key) == "no-worker"

    def is_held_back(self, key: Hashable) -> bool:
        return key in self.graph.held

    def tasks_not_running(self) -> list[tuple[Hashable, str]]:
        """Return the keys in order, each with a client that wants it, if any. Heartbeats tell what has started."""
        runnable = (ts for ts in self._scheduler.tasks.values() if ts.run_spec and ts.priority)
        tasks = [ts for ts in runnable if not (ts.processing_on and ts in ts.processing_on.executing)]
        tasks.sort(key=lambda ts: ts.priority)
        return [(ts.key, next((each.client_key for each in ts.who_wants or ()), "")) for ts in tasks]

    def runs_ordinary_tasks(self) -> bool:
        return any(not is_leased(ts) for ws in self._scheduler.workers.values() for ts in ws.processing)

    def cancel(self, keys: Iterable[Hashable], client: str) -> None:
        """Cancel the tasks, even if other clients want them."""
        self._scheduler.stimulus_cancel(keys, client, force=True, reason="gpulease.cancel_all", msg="")

    def stranded_ordinary_tasks(self) -> list[Hashable]:
        """Return the ordinary tasks that wait because there is no worker at all."""
        waiting = () if self._scheduler.workers else (*self._scheduler.queued, *self._scheduler.unrunnable)
        return [ts.key for ts in waiting if not is_leased(ts)]

    @contextmanager
    def taken_back(self, key: Hashable) -> Iterator[None]:
        """Take a task back, so that its restrictions may be changed. Afterwards Dask places it anew."""
        is_placed = self._scheduler.tasks[key].state in ("no-worker", "queued", "processing")
        cause = stimulus()
        next_steps = self._scheduler.transition(key, "released", cause) if is_placed else {}
        yield
        self._scheduler.transitions(next_steps, cause)

    def dispatch(self, key: Hashable, worker: str, resources: dict[str, float]) -> None:
        """Send a held task to a running worker, without taking one of its thread slots."""
        scheduler = self._scheduler
        ts = scheduler.tasks[key]
        ts.resource_restrictions = resources or None
        ts.worker_restrictions = {worker}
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
        if self.graph.state(key) in ("no-worker", "queued"):
            self._scheduler.tasks[key].actor = False  # Dask expects no actor to fail there.
            if isinstance(error, Exception):
                error = PickledError(pickle.dumps(error), pickle.dumps(None), repr(error))
            details = {"exception": error.exception, "traceback": error.traceback, "exception_text": error.text}
            why = stimulus()
            self._scheduler.transitions(self._scheduler.transition(key, "erred", why, cause=key, **details), why)

    # Workers and clients

    def worker_names(self) -> dict[str, object]:
        return {address: ws.name for address, ws in self._scheduler.workers.items()}

    def welcome_worker(self, worker: str) -> tuple[set[str], dict[str, int]] | None:
        """Speed up a worker's stream. Return its names for `workers=` and its resources, or None if it has gone."""
        self._prompt.add(self._scheduler.stream_comms.get(worker))
        ws = self._scheduler.workers.get(worker)
        return ({worker, str(ws.name), ws.host}, in_parts(ws.resources)) if ws else None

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
        """Keep a plugin from the workers that join from now on."""
        self._scheduler.worker_plugins.pop(name, None)

    def clients(self) -> list[str]:
        """Return the clients that have finished connecting. One fails if anything comes with its greeting."""
        return [client for client, stream in self._scheduler.client_comms.items() if stream.batch_count]

    def warn(self, client: str, message: str) -> None:
        """Warn one client, as `distributed.warn` does all."""
        event = {"message": pickle.dumps(message), "category": pickle.dumps(GPULeaseWarning)}
        self.send_event(client, "warn", event)

    def publish(self, client: str, news: Sequence[events.Event]) -> None:
        self.send_event(client, events.TOPIC, pickle.dumps(news))

    def send_event(self, client: str, topic: str, event: object) -> None:
        self._scheduler.client_send(client, {"op": "event", "topic": topic, "event": (time(), event)})
