"""Filters for what Dask logs about connections that end."""

import asyncio
import logging
import ssl
import traceback
from collections.abc import Callable
from functools import partial

from distributed.comm import CommClosedError
from tornado.iostream import StreamClosedError

from gpulease._dask.private.patches import Patches

_HANG_UPS = (ssl.SSLZeroReturnError, ssl.SSLEOFError, ConnectionError, StreamClosedError)


def ignore_hang_ups(patches: Patches) -> None:
    """Log no failed TLS handshake if the peer only left, as one that closes does. A refused certificate still shows."""

    def is_worth_logging(record: logging.LogRecord) -> bool:
        has_hung_up = any(isinstance(each, _HANG_UPS) for each in record.args or ())
        return not (has_hung_up and "TLS handshake failed" in str(record.msg))

    patches.filter_logs(logging.getLogger("distributed.comm.tcp"), is_worth_logging)


def shorten_lost_connections(is_closing: Callable[[], bool] = bool) -> Patches:
    """Log lost connections without pages of tracebacks, and not at all while closing. Only for our own processes."""
    patches = Patches()
    ignore_hang_ups(patches)
    for handler in logging.getLogger("distributed").handlers:
        patches.filter_logs(handler, partial(_without_traceback, is_closing))
    return patches


def _without_traceback(is_closing: Callable[[], bool], record: logging.LogRecord) -> bool:
    _, error, trace = record.exc_info or (None, None, None)
    in_comms = any("/distributed/comm/" in frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
    if in_comms or isinstance(error, CommClosedError | asyncio.CancelledError):
        record.exc_info = record.exc_text = None
        return bool(record.getMessage()) and not is_closing()
    return True
