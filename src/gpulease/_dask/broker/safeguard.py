"""What happens after an exception in the broker. Dask would only log it, and tasks would wait for ever."""

import asyncio
import functools
import logging
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpulease._model.errors import ClusterError

logger = logging.getLogger("gpulease")

F = TypeVar("F", bound=Callable[..., None])


class Safeguard:
    def __init__(self, announce: Callable[[str], None], fail_all_waiting: Callable[[Exception], None]) -> None:
        self._announce, self._fail_all_waiting = announce, fail_all_waiting
        self._told = ""
        self._will_fail = False

    def trip(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = (
            f"gpulease has met a fault of its own on the scheduler: {error!r}, at {place.filename}:{place.lineno}. "
            "Tasks that wait for a lease fail, and those that run go on. Submit them again, and please report this."
        )
        if message != self._told:
            self._told = message
            logger.error("%s", message, exc_info=error)
            self._announce(message)
        if not self._will_fail:  # Never at once: Dask may be in the middle of a transition.
            self._will_fail = True
            asyncio.get_running_loop().call_soon(self._fail, ClusterError(message))

    def _fail(self, error: Exception) -> None:
        try:
            self._fail_all_waiting(error)
        finally:
            self._will_fail = False


def fails_closed(method: F) -> F:
    """For the methods that Dask or the event loop calls, of an object that has a `safeguard`."""

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            self.safeguard.trip(error)

    return cast(F, guarded)
