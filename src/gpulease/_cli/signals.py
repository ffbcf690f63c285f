"""Stopping tidily on Ctrl-C, SIGTERM or a closed terminal."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


async def until_interrupted(work: Coroutine[Any, Any, None]) -> bool:
    """Cancels `work` at the first signal, and lets it clean up in peace. Returns whether there was one."""
    task, interrupted = asyncio.create_task(work), False

    def interrupt() -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, interrupt)
    try:
        await task
    except asyncio.CancelledError:
        return True
    return interrupted
