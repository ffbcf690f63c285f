"""Dask logs pages of tracebacks when the other end of a connection goes, as at any shutdown."""

import asyncio
import logging
import traceback
from typing import Any

from distributed.comm import CommClosedError

from gpulease._dask.private.patches import Patches
from gpulease._model.messages import TASKS_CLIENT


def shorten_lost_connections(patches: Patches | None = None) -> None:
    """Only for processes that are ours."""
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(_without_traceback)
        if patches:
            patches.callback(handler.removeFilter, _without_traceback)


def expect_killed_clients(patches: Patches, scheduler: Any) -> None:
    """Dask takes a message to a client that has just gone for critical. That of a stopped task goes as planned."""

    def is_news(record: logging.LogRecord) -> bool:
        if not (str(record.msg).startswith("Closed comm") and isinstance(record.args, tuple)):
            return True
        return not any(TASKS_CLIENT in name and comm in record.args for name, comm in scheduler.client_comms.items())

    logger = logging.getLogger("distributed.scheduler")
    logger.addFilter(is_news)
    patches.callback(logger.removeFilter, is_news)


def _without_traceback(record: logging.LogRecord) -> bool:
    _, error, trace = record.exc_info or (None, None, None)
    in_comms = any("/distributed/comm/" in frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
    if in_comms or isinstance(error, CommClosedError | asyncio.CancelledError):
        record.exc_info = record.exc_text = None
        return bool(record.getMessage())
    return True
