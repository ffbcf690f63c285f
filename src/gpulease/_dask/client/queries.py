"""Asking a running cluster what it does and has done, or to stop. With an asynchronous client, await these."""

from __future__ import annotations

import asyncio
import codecs
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Client, Future

from gpulease._dask.private.client import ask, cancel_leased, open_clients
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.events import Try
from gpulease._model.lease import Usage
from gpulease._model.messages import Question
from gpulease._report import page
from gpulease._report.tables import Status

_GAP = "[earlier output dropped]\n"
_ARRIVAL_POLL = 0.05


def as_lists(value: Any) -> Any:
    """Turn tuples back into lists, because Dask delivers lists as tuples."""
    if isinstance(value, dict):
        return {name: as_lists(each) for name, each in value.items()}
    return [as_lists(each) for each in value] if isinstance(value, tuple | list) else value


def status(client: Client) -> Any:
    """Return a dict of each GPU with its holders and health, and the queue by reason for waiting."""

    async def fetch() -> Status:
        return Status(as_lists(await ask(client, Question.STATUS)))

    return client.sync(fetch)


def report(client: Client, path: str | os.PathLike[str] = "gpulease-report.html") -> Any:
    """Write one self-contained HTML page about what the cluster has run, and return its path."""

    async def write() -> Path:
        history = await ask(client, Question.HISTORY, after=0, client=None)
        tries = [Try(*each) for each in history["tries"]]
        data = page.page_data(
            "gpulease report", history["gpus"], tries, history["models"], outsiders=history["outsiders"]
        )
        page.write_report(data, Path(path))
        return Path(path)

    return client.sync(write)


def usage(future: Future[Any]) -> Any:
    """Return what the latest finished try of this future's task used, or None if there has been none.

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


def logs(future: Future[Any], follow: bool = False) -> Any:
    """Return what this future's task has printed so far. With `follow`, yield its lines as they come, until it ends.

    The last MiB is kept, and of a progress bar only its latest state. With an asynchronous client, await it.
    """
    if not isinstance(future, Future):
        raise InputError(f"logs takes one future, as client.submit gives it, not {future!r:.100}.")
    if follow and future.client.asynchronous:
        raise InputError("follow=True needs a client with asynchronous=False. Await logs(future) again and again.")

    async def so_far() -> str:
        news = await _read(future, 0, wait=False)
        text: str = (news["lines"] + news["unfinished"]).decode(errors="replace")
        return _GAP + text if news["follows_gap"] else text

    return _follow(future) if follow else future.client.sync(so_far)


def _follow(future: Future[Any]) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    news: Any = {"offset": 0, "state": "unfinished"}
    rest = ""
    while news["state"] == "unfinished":
        news = future.client.sync(_read, future, news["offset"], wait=True)
        data = news["lines"] if news["state"] == "unfinished" else news["lines"] + news["unfinished"]
        text = (_GAP if news["follows_gap"] else rest) + decoder.decode(data)
        *lines, rest = text.split("\n")
        yield from lines
    if rest:
        yield rest


async def _read(future: Future[Any], offset: int, *, wait: bool) -> Any:
    while True:
        had_ended = future.done()
        news = await ask(future.client, Question.LOGS, key=future.key, offset=offset, wait=wait)
        if news["state"] == "ordinary":
            raise InputError(f"{future.key} is an ordinary Dask task. Output is kept only for tasks with a lease.")
        if news["state"] != "unknown" or had_ended:
            return news
        await asyncio.sleep(_ARRIVAL_POLL)  # It is still on its way to the scheduler.
