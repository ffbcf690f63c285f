"""The process that a `Launcher` starts: a Dask nanny, which restarts its worker when that dies."""

import asyncio
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
from contextlib import suppress

from gpulease._dask.deploy.fork_server import fork_server
from gpulease._dask.deploy.launcher import Exit, Plan, closing_timeout, hang_up_event

_PARENT_POLL = 1
_ANSWER_TIMEOUT = 2


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    parent = int(sys.argv[2])
    folder = sys.argv[3]
    channel.set_inheritable(False)
    try:
        with fork_server(channel):
            if plan := _prepare(channel):
                sys.exit(asyncio.run(_serve(plan, channel, parent)))
    except Exception as error:
        _report(channel, f"{type(error).__name__}: {error}")
        sys.exit(Exit.CANNOT_START)
    finally:
        if os.getppid() != parent:
            shutil.rmtree(folder, ignore_errors=True)


def _report(channel: socket.socket, news: str | float) -> None:
    """Send the launcher the problem of a start ("" for none), or the seconds that closing may take."""
    with suppress(OSError):
        channel.sendall(pickle.dumps(news))


def _prepare(channel: socket.socket) -> Plan | None:
    """Wait for the plan, and configure Dask by it. Return None if no worker is wanted after all."""
    import dask.config

    from gpulease._dask.private.logs import shorten_lost_connections

    try:
        with channel.makefile("rb") as stream:
            plan: Plan = pickle.load(stream)
    except (EOFError, OSError):
        return None
    dask.config.update(dask.config.config, plan.config)
    dask.config.set({"distributed.worker.multiprocessing-method": "forkserver", "distributed.diagnostics.nvml": False})
    logging.getLogger("distributed").setLevel(plan.nanny_options["silence_logs"])
    shorten_lost_connections()
    return plan


async def _serve(plan: Plan, channel: socket.socket, parent: int) -> Exit | None:
    """Run the nanny until it ends or is no longer wanted, and return why it has no worker any more."""
    from gpulease._dask.agent.departure import CONNECTION_BROKEN, FORGOTTEN, LOST_CONTACT, SCHEDULER_CLOSED
    from gpulease._dask.private.clusters import ExplainingNanny, cause_of

    try:
        multiprocessing.Lock()  # The nanny needs some, and their error names no path.
    except OSError as error:
        _report(channel, f"Python cannot make a lock in /dev/shm: {error.strerror}. Mount a writable tmpfs there.")
        return Exit.CANNOT_START
    told_to_go = hang_up_event(channel)

    async def until_unwanted() -> None:
        while os.getppid() == parent and not told_to_go.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(_PARENT_POLL):
                    await told_to_go.wait()

    async def run() -> None:
        try:
            await nanny
        except Exception as error:
            nanny.problem = nanny.problem or cause_of(error)
            return
        _report(channel, "")
        await nanny.finished()

    nanny = ExplainingNanny(plan.scheduler, **plan.nanny_options)
    ends = [asyncio.create_task(each()) for each in (run, until_unwanted, nanny.has_given_up.wait)]
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    problem = nanny.problem
    if problem:
        _report(channel, problem)
    # The worker goes first: if it is closing by itself, it would wait in vain for a nanny that has closed.
    nanny.close_gracefully()
    timeout = plan.timeout
    with suppress(OSError, ValueError):  # It has not started, has gone, or is frozen.
        if nanny.worker_address and nanny.is_alive():
            async with asyncio.timeout(_ANSWER_TIMEOUT):
                grace = await nanny.rpc(nanny.worker_address).gpulease_longest_grace()
            timeout = max(timeout, closing_timeout(grace))
            _report(channel, timeout)
    killing = asyncio.create_task(nanny.kill(timeout=timeout))
    while not (await asyncio.wait([killing], timeout=_PARENT_POLL))[0]:
        # Dask first waits for a starting worker to join, which it never does if the scheduler has gone.
        if nanny.pid and not nanny.worker_address:
            with suppress(ProcessLookupError):
                os.kill(nanny.pid, signal.SIGKILL)
    await killing
    await nanny.close()
    exits = {
        LOST_CONTACT: Exit.LOST_CONTACT,
        CONNECTION_BROKEN: Exit.CONNECTION_BROKEN,
        FORGOTTEN: Exit.FORGOTTEN,
        SCHEDULER_CLOSED: Exit.SCHEDULER_CLOSED,
    }
    return exits.get(nanny.reasons[0], Exit.CANNOT_START if problem else None)
