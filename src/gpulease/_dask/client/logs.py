"""`logs`: what a task has printed."""

from __future__ import annotations

import asyncio
import codecs
from collections.abc import Iterator
from typing import Any

from distributed import Future

from gpulease._dask.private.client import ask
from gpulease._model.errors import InputError
from gpulease._model.messages import Question

_GAP = "[earlier output dropped]\n"
_ARRIVAL_POLL = 0.05


def logs(future: Future[Any], follow: bool = False) -> Any:
    """What this future's task has printed so far, as text. With `follow`, its lines as they come, until it ends.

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
    offset, rest, has_ended, decoder = 0, "", False, codecs.getincrementaldecoder("utf-8")("replace")
    while not has_ended:
        news = future.client.sync(_read, future, offset, wait=True)
        offset, has_ended = news["offset"], news["state"] != "unfinished"
        data = news["lines"] + news["unfinished"] if has_ended else news["lines"]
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
