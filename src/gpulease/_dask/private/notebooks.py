"""Dask's client in IPython, which keeps the traceback of an interrupted cell, and with it the cell's futures."""

import gc
import logging
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpulease._dask.private.patches import Patches
from gpulease._dask.private.streams import tell_broker
from gpulease._model.messages import Interrupted


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def in_notebook() -> bool:
    return hasattr(_shell(), "kernel")


def handle_interrupts(patches: Patches, clients: Callable[[], list[Any]]) -> None:
    def after_cell(result: Any) -> None:
        if isinstance(interrupt := getattr(result, "error_in_exec", None), KeyboardInterrupt):
            # From the inside, because Dask leaves its own frames out of the traceback.
            *_, (innermost, _) = traceback.walk_tb(interrupt.__traceback__)
            for frame, _ in list(traceback.walk_stack(innermost)):
                # The user's own frames stay, for %debug.
                if frame.f_globals.get("__name__", "").startswith("distributed."):
                    with suppress(RuntimeError):
                        frame.clear()
                        frame.f_locals  # noqa: B018  # Before Python 3.13 this is a copy, which reading renews.
            for client in clients():
                tell_broker(client, Interrupted())
                client.loop.add_callback(client.loop.call_later, 0.1, gc.collect)  # After the wait's cancelling

    if shell := _shell():
        shell.events.register("post_run_cell", after_cell)
        patches.callback(shell.events.unregister, "post_run_cell", after_cell)
        logging.getLogger("asyncio").addFilter(_is_news)
        patches.callback(logging.getLogger("asyncio").removeFilter, _is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """An interrupted `gather` leaves a helper for each future, which logs a traceback when that is cancelled."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "AllExit"
