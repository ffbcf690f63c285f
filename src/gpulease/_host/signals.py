"""Stopping tidily on Ctrl-C, SIGTERM or a closed terminal, and going on through Ctrl-Z."""

import asyncio
import os
import signal
from collections.abc import Coroutine
from typing import Any

from gpulease._host.child import tree


def _interrupts() -> list[signal.Signals]:
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if is_nohup else [signal.SIGHUP])]


async def until_interrupted(work: Coroutine[Any, Any, None]) -> bool:
    """Run `work`, and return whether a signal came. The first cancels it, and no other disturbs its cleaning up."""
    task = asyncio.create_task(work)
    interrupted = False

    def interrupt() -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = task.cancel()

    for number in _interrupts():
        asyncio.get_running_loop().add_signal_handler(number, interrupt)
    try:
        await task
    except asyncio.CancelledError:
        return True
    return interrupted


def fork_out_of_shells_job() -> int:
    """Go on in a fork that Ctrl-Z does not reach, and return the pid of the process that it does reach.

    That one only passes interrupts on, and exits as the fork does. Call this before the GPU driver is opened.
    """
    front = os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit codes are lost.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _interrupts())
    if fork := os.fork():
        for number in _interrupts():
            signal.signal(number, lambda number, _: tree.send([fork], number))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        code = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
    tree.die_with_parent(signal.SIGKILL)
    if os.getppid() != front:  # It was killed just now.
        os._exit(1)
    os.setsid()  # It still writes to the terminal.
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return front
