"""Dask logs pages of tracebacks when the other end of a connection goes, as at any shutdown."""

from __future__ import annotations

import asyncio
import logging

from distributed.comm import CommClosedError


def shorten_lost_connections() -> None:
    """Only for processes that are ours."""
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(_without_traceback)


def _without_traceback(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], CommClosedError | asyncio.CancelledError):
        record.exc_info = record.exc_text = None
        return bool(record.getMessage())
    return True
