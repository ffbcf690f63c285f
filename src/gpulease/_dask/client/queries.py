"""Asking a running cluster what it does and has done, or to stop. With an asynchronous client, await these."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Client, Future

from gpulease._dask.private.client import ask, cancel_leased, open_clients
from gpulease._model.errors import ClusterError
from gpulease._model.lease import Usage
from gpulease._model.messages import Question
from gpulease._model.tries import Try
from gpulease._report import page, tables


class Status(dict[str, Any]):
    """What `gpulease status --json` prints. A notebook shows it as tables."""

    def _repr_html_(self) -> str:
        return tables.to_html(self)


def as_lists(value: Any) -> Any:
    """Dask delivers lists as tuples."""
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    return [as_lists(each) for each in value] if isinstance(value, tuple | list) else value


def status(client: Client) -> Any:
    """Each GPU with its holders and health, and the queue by reason for waiting, as a dict."""

    async def fetch() -> Status:
        return Status(as_lists(await ask(client, Question.STATUS)))

    return client.sync(fetch)


def report(client: Client, path: str | os.PathLike[str] = "gpulease-report.html") -> Any:
    """Write one self-contained HTML page about what the cluster has run, and return its path."""

    async def write() -> Path:
        history = await ask(client, Question.HISTORY, after=0, client=None)
        tries = [Try(*each) for each in history["tries"]]
        data = page.page_data("gpulease report", history["gpus"], tries, history["models"])
        page.write_report(data, Path(path))
        return Path(path)

    return client.sync(write)


def usage(future: Future[Any]) -> Any:
    """What the latest finished try of this future's task used, or None if there has been none.

    It has `wall_time` and `cpu_time` in seconds, and `peak_memory` and `peak_gpu_memory` in bytes.
    """

    async def fetch() -> Usage | None:
        with suppress(ClusterError):  # Where there are no leases, there has been none.
            if used := await ask(future.client, Question.USAGE, key=future.key):
                return Usage(*used)
        return None

    return future.client.sync(fetch)


def cancel_all(client: Client | None = None) -> Any:
    """Cancel this client's unfinished leased tasks, or those of every client in this process. Returns how many."""
    if client is None:
        return sum(cancel_all(each) for each in open_clients() if not each.asynchronous)
    return client.sync(cancel_leased, client)
