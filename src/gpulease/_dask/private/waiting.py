"""What a leased task's main thread waits for with no timeout, so that the scheduler can tell a deadlock."""

import itertools
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from distributed import as_completed
from distributed.client import _wait, futures_of
from distributed.utils import SyncMethodMixin

_WAITS_FOR_FUTURES = ("_result", "_exception", "_traceback", "_gather", "_wait")


class Wait(NamedTuple):
    serial: int
    futures: Any  # Or None, at a Queue, Variable, Event or Lock

    def keys(self) -> tuple[Hashable, ...] | None:
        if self.futures is None:
            return None
        return tuple(future.key for future in futures_of(list(self.futures)) if not future.done())


_serials = itertools.count(1)
_waits: list[Wait] = []


def present() -> Wait | None:
    return next(iter(_waits), None)


@contextmanager
def waiting_for(futures: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # The task may be at work meanwhile.
        yield
        return
    _waits.append(Wait(next(_serials), futures))
    try:
        yield
    finally:
        _waits.pop()


@cache
def watch() -> None:
    """For the rest of this process's life."""
    sync, take_next = SyncMethodMixin.sync, as_completed.__next__

    def watched_sync(owner: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("callback_timeout") is None and kwargs.get("timeout") is None:
            if func is _wait or getattr(func, "__name__", "") in _WAITS_FOR_FUTURES:
                with waiting_for([getattr(func, "__self__", None), args]):
                    return sync(owner, func, *args, **kwargs)
            if "timeout" in kwargs:
                with waiting_for(None):
                    return sync(owner, func, *args, **kwargs)
        return sync(owner, func, *args, **kwargs)

    def watched_next(completed: Any) -> Any:
        with waiting_for(() if completed._deadline.expires else completed.futures):
            return take_next(completed)

    SyncMethodMixin.sync = watched_sync  # type: ignore[method-assign,assignment]
    as_completed.__next__ = watched_next  # type: ignore[method-assign]
