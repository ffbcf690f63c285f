"""What a process that uses a gpulease cluster changes in Dask's client, in joblib and in IPython."""

import asyncio
import gc
import logging
import queue
import sys
import traceback
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from distributed import Client

from gpulease._dask.private.gpu_steps import keep_annotations
from gpulease._dask.private.patches import Patches, SharedPatches
from gpulease._dask.private.streams import PromptStreams, scattering, tell_broker, whole_tensors_when_scattering
from gpulease._dask.private.submissions import catch_up, send_callers_state
from gpulease._host.files.server import file_server
from gpulease._model.errors import ClusterError
from gpulease._model.messages import PINGS_PER_TIMEOUT, PLUGIN_NAME, PROTOCOL, Interrupted, Question

_CLOSE_TIMEOUT = 5  # Seconds

_serving: set[asyncio.Task[None]] = set()


@SharedPatches
def client_patches(patches: Patches) -> None:
    scatter = Client._scatter

    async def scatter_tensors_whole(client: Client, *args: Any, **kwargs: Any) -> Any:
        token = scattering.set(_has_gpulease(client))
        try:
            return await scatter(client, *args, **kwargs)
        finally:
            scattering.reset(token)

    patches.enter_context(whole_tensors_when_scattering.held_by(""))
    patches.replace(Client, "_scatter", scatter_tensors_whole)
    patches.on_import("joblib._dask", lambda module: _count_gpus_as_jobs(patches, module.DaskDistributedBackend))
    keep_annotations(patches)
    send_callers_state(patches, _has_gpulease)
    if shell := _shell():
        for action in (_release_interrupted_cell, _warn_in_later_cells):
            shell.events.register("post_run_cell", action)
            patches.callback(shell.events.unregister, "post_run_cell", action)
        patches.filter_logs(logging.getLogger("asyncio"), _is_unexpected)


def open_clients() -> list[Client]:
    """Return this process's clients whose clusters give leases."""
    return [each for each in list(Client._instances) if each.status == "running" and _has_gpulease(each)]


def adopt_plain_clients() -> None:
    """Patch the clients that were opened with no `attach` or `connect`. Call it when pickling a task."""
    for client in list(Client._instances):
        is_ours = client.status == "running" and client._scheduler_identity.get(PLUGIN_NAME) == PROTOCOL
        if is_ours and not _has_gpulease(client):
            _patch_until_closed(client)
            catch_up(client)


def _has_gpulease(client: Client) -> bool:
    return client._scheduler_identity.get("id") in client_patches.clusters


def _count_gpus_as_jobs(patches: Patches, backend: Any) -> None:
    """Count GPUs for joblib, which goes by threads, and with one runs all in place. Leased tasks use none."""
    by_threads = backend.effective_n_jobs

    def effective_n_jobs(self: Any, n_jobs: int | None) -> int:
        threads: int = by_threads(self, n_jobs)
        if _has_gpulease(self.client):
            with suppress(ClusterError):  # Its plugins were removed.
                return max(threads, len(self.client.sync(ask, self.client, Question.STATUS)["gpus"]), n_jobs or 0, 2)
        return threads

    patches.replace(backend, "effective_n_jobs", effective_n_jobs)


def _patch_until_closed(client: Client) -> None:
    """Patch a client whose scheduler is elsewhere, or was not started by gpulease."""
    patches = Patches()
    close = client._close

    async def close_and_undo(*args: Any, **kwargs: Any) -> None:
        try:
            await close(*args, **kwargs)
        finally:
            patches.close()

    patches.enter_context(client_patches.held_by(client._scheduler_identity["id"]))
    patches.replace(client, "_close", close_and_undo)
    PromptStreams(patches).add(client.scheduler_comm)


async def ask(client: Client, question: Question, /, **arguments: Any) -> Any:
    answer = await getattr(client.scheduler, question.value)(**arguments)
    if answer is None:  # What Dask answers when it has no handler, and the broker never does
        raise ClusterError("This cluster gives no leases. Call gpulease.attach(client) first.")
    return answer


def run_on_loop(client: Client, start: Callable[[], Awaitable[Any]]) -> Any:
    """Do as `client.sync`, which an interrupt can leave with a lock held, or with its connection half cancelled."""
    outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    async def run() -> None:
        try:
            outcomes.put((await start(), None))
        except BaseException as error:
            outcomes.put((None, error))

    assert client.loop
    client.loop.add_callback(run)
    result, error = outcomes.get()
    if error:
        raise error
    return result


async def patch_and_serve_files(client: Client) -> None:
    """Patch a client, and answer workers' requests for files, from now until it closes."""

    async def answer_requests() -> None:
        answer = None
        with suppress(OSError, RuntimeError, AttributeError, ClusterError):  # The client or the broker has gone.
            while request := await ask(client, Question.SERVE_FILES, client=client.id, answer=answer):
                answer = await file_server.answer(request)

    _patch_until_closed(client)
    if await ask(client, Question.OFFER_FILES, client=client.id, server_id=file_server.id):
        task = asyncio.create_task(answer_requests())
        _serving.add(task)
        task.add_done_callback(_serving.discard)


async def cancel_leased(client: Client) -> int:
    keys = await ask(client, Question.CANCEL_ALL, client=client.id)
    for state in [client.futures[key] for key in keys if key in client.futures]:
        await state.wait()
    # As `Client.cancel` does. Else the same calls, submitted again, would get these cancelled futures.
    for key in [key for key, state in client.futures.copy().items() if state.status == "cancelled"]:
        client.futures.pop(key, None)
    return len(keys)


class WatchfulClient(Client):
    """A client that leaves a frozen scheduler, whose kernel keeps the connection alive. Dask would wait for ever."""

    lost_contact: ClusterError | None = None
    _watching: asyncio.Task[None] | None = None

    def __init__(self, address: str, patience: float, greet: Callable[[], Awaitable[None]], **options: Any) -> None:
        self._watched = address
        self._contact_timeout = patience
        self._greet = greet
        self._close_lock = asyncio.Lock()  # Older Dasks raise if two overlap while a connection is being made.
        super().__init__(address, **options)

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        await self._greet()
        started = await super()._start(*args, **kwargs)
        await patch_and_serve_files(self)
        self._watching = asyncio.create_task(self._stay_in_contact())
        return started

    async def _stay_in_contact(self) -> None:
        step = self._contact_timeout / PINGS_PER_TIMEOUT
        ping = asyncio.create_task(self._ping())
        missed = 0
        try:
            while missed < PINGS_PER_TIMEOUT:  # Counted, so that a stall of our own is not held against it
                await asyncio.sleep(step)
                missed += 1
                if ping.done():
                    ping = asyncio.create_task(self._ping())
                    missed = 0
        finally:
            ping.cancel()
        problem = f"The scheduler at {self._watched} has not answered for {self._contact_timeout:g} s"
        self.lost_contact = ClusterError(f"{problem} (gpulease.contact-timeout). It is frozen, or cut off.")
        for state in self.futures.values():
            state.cancel(reason="scheduler-connection-lost", msg=str(self.lost_contact))
        self.futures.clear()  # Or closing would cancel them again, with no reason.
        self._watching = None
        self._hang_up()
        await self._close(fast=True)

    async def _ping(self) -> None:
        with suppress(OSError, RuntimeError):  # Dask itself notices a connection that has closed.
            await self.rpc(self._watched).echo()

    def _hang_up(self) -> None:
        self.status = "closing"  # Or Dask would connect again.
        if self.scheduler_comm:
            self.scheduler_comm.abort()

    async def _close(self, fast: bool = False) -> None:
        if self._watching:
            self._watching.cancel()
        timer = asyncio.get_running_loop().call_later(_CLOSE_TIMEOUT, self._hang_up)
        try:
            async with self._close_lock:
                await super()._close(fast)
        finally:
            timer.cancel()

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        try:
            await super()._ensure_connected(timeout)
            if self._watching:  # Dask has connected again, perhaps to a scheduler that was restarted.
                await patch_and_serve_files(self)
        except ValueError as error:  # Tornado's, when a closing scheduler hangs up before TLS has begun
            raise ConnectionResetError(str(error)) from None


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def _release_interrupted_cell(result: Any) -> None:
    """Free the futures of an interrupted cell, which IPython keeps with its traceback, and tell the broker."""
    if not isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
        return
    # From the inside, because Dask leaves its own frames out of the traceback.
    *_, (innermost, _) = traceback.walk_tb(result.error_in_exec.__traceback__)
    for frame, _ in list(traceback.walk_stack(innermost)):
        if frame.f_globals.get("__name__", "").startswith("distributed."):  # The user's own frames stay, for %debug.
            with suppress(RuntimeError):
                frame.clear()
                frame.f_locals  # noqa: B018  # Before Python 3.13 this is a copy, which reading renews.
    clients: list[Any] = open_clients()
    for client in clients:
        tell_broker(client, Interrupted())
        client.loop.add_callback(client.loop.call_later, 0.1, gc.collect)  # After the wait's cancelling


def _warn_in_later_cells(_: object) -> None:
    """Show warnings in the cell that runs. By its context, a client's would go to the cell that made it, or be lost."""
    for client in open_clients():
        handler = client._event_handlers.get("warn")
        if handler and getattr(handler, "func", None) is not _without_context:
            client._event_handlers["warn"] = partial(_without_context, handler)


def _without_context(handler: Callable[[object], object], event: object) -> object:
    return Context().run(handler, event)


def _is_unexpected(record: logging.LogRecord) -> bool:
    """Filter out the traceback that each helper of an interrupted `gather` logs when its future is cancelled."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "AllExit"
