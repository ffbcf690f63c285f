"""Dask logs pages of tracebacks when the other end of a connection goes, as at any shutdown."""

import asyncio
import logging
import traceback

from distributed.comm import CommClosedError

from gpulease._dask.patches import Patches


def shorten_lost_connections(patches: Patches | None = None) -> None:
    """Only for processes that are ours."""
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(_without_traceback)
        if patches:
            patches.callback(handler.removeFilter, _without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    _, error, trace = record.exc_info or (None, None, None)
    in_comms = any("/distributed/comm/" in frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
    if in_comms or isinstance(error, CommClosedError | asyncio.CancelledError):
        record.exc_info = record.exc_text = None
        return bool(record.getMessage())
    return True
