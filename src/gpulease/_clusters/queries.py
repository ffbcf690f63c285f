"""Asking a running cluster about its tasks."""

from __future__ import annotations

from typing import Any

from distributed import Future

from gpulease._core.lease import Usage


def usage(future: Future[Any]) -> Any:
    """What the latest finished try of this future's task used, or None if there has been none.

    It has `wall_time` and `cpu_time` in seconds, and `peak_memory` and `peak_gpu_memory` in bytes.
    With an asynchronous client, await it.
    """

    async def ask() -> Usage | None:
        used = await future.client.scheduler.gpulease_usage(key=future.key)
        return Usage(*used) if used else None

    return future.client.sync(ask)
