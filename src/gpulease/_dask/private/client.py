"""What a process that uses a gpulease cluster changes in Dask's client and in joblib."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from distributed import Client

from gpulease._dask.private import tensors
from gpulease._dask.private.annotated import keep_annotations
from gpulease._dask.private.notebooks import handle_interrupts
from gpulease._dask.private.patches import Patches, SharedPatches
from gpulease._dask.private.streams import PromptStreams
from gpulease._dask.private.submissions import catch_up, send_callers_state
from gpulease._model.errors import ClusterError
from gpulease._model.messages import PINGS_PER_TIMEOUT, PLUGIN_NAME, PROTOCOL, Question

_PARTING_PATIENCE = 5  # Seconds


@SharedPatches
def client_patches(patches: Patches) -> None:
    scatter = Client._scatter

    async def scatter_tensors_whole(client: Client, *args: Any, **kwargs: Any) -> Any:
        token = tensors.scattering.set(_has_gpulease(client))
        try:
            return await scatter(client, *args, **kwargs)
        finally:
            tensors.scattering.reset(token)

    patches.enter_context(tensors.when_scattering.held_by(""))
    patches.replace(Client, "_scatter", scatter_tensors_whole)
    patches.on_import("joblib._dask", lambda module: _count_gpus_as_jobs(patches, module.DaskDistributedBackend))
    keep_annotations(patches)
    send_callers_state(patches, _has_gpulease)
    handle_interrupts(patches, open_clients)


def open_clients() -> list[Client]:
    """Those of this process whose clusters give leases."""
    return [each for each in list(Client._instances) if each.status == "running" and _has_gpulease(each)]


def adopt_plain_clients() -> None:
    """Patch those that were opened on such a cluster with no `attach` or `connect`. Call it when pickling a task."""
    for client in list(Client._instances):
        is_ours = client.status == "running" and client._scheduler_identity.get(PLUGIN_NAME) == PROTOCOL
        if is_ours and not _has_gpulease(client):
            patch_until_closed(client)
            catch_up(client)


def _has_gpulease(client: Client) -> bool:
    return client._scheduler_identity.get("id") in client_patches.clusters


def _count_gpus_as_jobs(patches: Patches, backend: Any) -> None:
    """joblib sends work by the number of threads, which leased tasks do not use. With one, it runs all in place."""
    by_threads = backend.effective_n_jobs

    def effective_n_jobs(self: Any, n_jobs: int | None) -> int:
        threads: int = by_threads(self, n_jobs)
        if _has_gpulease(self.client):
            with suppress(ClusterError):  # Its plugins were removed.
                return max(threads, len(self.client.sync(ask, self.client, Question.STATUS)["gpus"]), n_jobs or 0, 2)
        return threads

    patches.replace(backend, "effective_n_jobs", effective_n_jobs)


def patch_until_closed(client: Client) -> None:
    """For a client whose scheduler is elsewhere, or was not started by gpulease."""
    patches, close = Patches(), client._close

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


async def cancel_leased(client: Client) -> int:
    keys = await ask(client, Question.CANCEL_ALL, client=client.id)
    for state in [client.futures[key] for key in keys if key in client.futures]:
        await state.wait()
    # As `Client.cancel` does. Else the same calls, submitted again, would get these cancelled futures.
    for key in [key for key, state in client.futures.copy().items() if state.status == "cancelled"]:
        client.futures.pop(key, None)
    return len(keys)


class WatchfulClient(Client):
    """It leaves a frozen scheduler. That one's kernel keeps the connection alive, so Dask would wait for ever."""

    lost_contact: ClusterError | None = None
    _watching: asyncio.Task[None] | None = None

    def __init__(
        self,
        address: str,
        contact_timeout: float,
        before_start: Callable[[], Awaitable[None]],
        after_start: Callable[[Client], Awaitable[None]],
        **options: Any,
    ) -> None:
        self._watched, self._contact_timeout = address, contact_timeout
        self._before_start, self._after_start = before_start, after_start
        self._one_close = asyncio.Lock()  # Older Dasks raise if two overlap while a connection is being made.
        super().__init__(address, **options)

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        await self._before_start()
        started = await super()._start(*args, **kwargs)
        patch_until_closed(self)
        await self._after_start(self)
        self._watching = asyncio.create_task(self._stay_in_contact())
        return started

    async def _stay_in_contact(self) -> None:
        step = self._contact_timeout / PINGS_PER_TIMEOUT
        ping, missed = asyncio.create_task(self._ping()), 0
        try:
            while missed < PINGS_PER_TIMEOUT:  # Counted, so that a stall of our own is not held against it
                await asyncio.sleep(step)
                ping, missed = (asyncio.create_task(self._ping()), 0) if ping.done() else (ping, missed + 1)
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
        timer = asyncio.get_running_loop().call_later(_PARTING_PATIENCE, self._hang_up)
        try:
            async with self._one_close:
                await super()._close(fast)
        finally:
            timer.cancel()

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        try:
            await super()._ensure_connected(timeout)
            if self._watching:  # Dask has connected again, perhaps to a scheduler that was restarted.
                patch_until_closed(self)
                await self._after_start(self)
        except ValueError as error:  # Tornado's, when a closing scheduler hangs up before TLS has begun
            raise ConnectionResetError(str(error)) from None
