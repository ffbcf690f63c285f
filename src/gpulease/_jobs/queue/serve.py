"""The queue's engine: a pool as `gpulease run` would open it, fed from the stored jobs."""

import asyncio
import logging
import os
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import psutil

from gpulease import __version__
from gpulease._host.child import tree
from gpulease._host.child.shell import COMMANDS_BYTE
from gpulease._host.settings import read_settings
from gpulease._host.signals import until_interrupted
from gpulease._jobs.engine import Engine
from gpulease._jobs.pools.choice import choose_pool
from gpulease._jobs.pools.contact import CLUSTER_FILE
from gpulease._jobs.pools.pool import Choice
from gpulease._jobs.queue import home
from gpulease._jobs.queue.feed import QueueFeed
from gpulease._jobs.queue.home import MARK
from gpulease._jobs.store.database import StorageError, is_locked
from gpulease._model.errors import ClusterError, GPULeaseError, GPULeaseWarning
from gpulease._model.settings import Settings

_MOST_WARNINGS = 3
_POLL = 0.1
_MARGIN = 1  # Seconds, for a worker to notice that its engine has gone


def serve(folder: Path) -> bool:
    """Run the queue's jobs until it is stopped or falls asleep. Returns whether a signal ended it."""
    queue = home.Queue(folder)
    database = queue.database
    try:
        return _serve(queue, read_settings())
    except GPULeaseError as error:
        with suppress(StorageError):
            database.set_note(home.PROBLEM, str(error))
        sys.exit(str(error))
    except Exception as error:
        with suppress(StorageError):
            database.set_note(home.PROBLEM, f"{error!r}. There is more in {folder / home.LOG}.")
        raise


def _serve(queue: home.Queue, settings: Settings) -> bool:
    database = queue.database
    flags = database.note(home.POOL)
    feed = QueueFeed(queue, remote=home.is_remote(flags))
    (queue.folder / CLUSTER_FILE).unlink(missing_ok=True)
    if earlier := database.note(home.ENGINE):
        outlast_leftovers(queue.folder, feed.longest_grace(settings.grace), remote=earlier["is_remote"])
    with database.transaction():
        database.set_note(home.ENGINE, {"version": __version__, "pid": os.getpid(), "is_remote": home.is_remote(flags)})
        database.set_note(home.DESCRIPTION, None)
        queue.jobs.record([], [])
    logging.disable(logging.ERROR)  # What matters in Dask's logs also arrives as an error or a warning.
    _keep_warnings(queue)
    with choose_pool(flags, out_of_service=queue.folder / home.DRAINS) as choice:
        feed.may_sleep = not choice.job  # Only a shell of that job could wake it, and it ends with the job.
        was_told_to_end = asyncio.run(until_interrupted(_execute(queue, choice, feed, settings)))
    if (queue.folder / home.LOG).exists():
        feed.record([], [])
        with database.transaction():
            database.set_note(home.ENGINE, None)
            database.set_note(home.DESCRIPTION, None)
    return was_told_to_end


async def _execute(queue: home.Queue, choice: Choice, feed: QueueFeed, settings: Settings) -> None:
    async with choice.open(queue.folder) as pool:
        with queue.database.transaction():
            queue.database.set_note(home.DESCRIPTION, choice.description)
            queue.database.set_note(home.PROBLEM, None)
        engine = Engine(pool, feed)
        try:
            await engine.execute()
        finally:
            # Another cluster's workers would go on with them, while the next engine starts them again.
            if choice.remote and not pool.is_lost:
                patience = feed.longest_grace(settings.grace) + settings.kill_timeout
                with suppress(OSError, ClusterError):
                    await asyncio.wait_for(engine.stop_all(), patience)


def _keep_warnings(queue: home.Queue) -> None:
    """Store warnings for `status` to show, because nobody watches this process."""

    def keep(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is GPULeaseWarning and " is waiting. It asks for " not in str(message):
            with suppress(StorageError):
                kept = [*queue.database.note(home.WARNINGS, []), str(message)]
                queue.database.set_note(home.WARNINGS, kept[-_MOST_WARNINGS:])

    warnings.showwarning = keep


def outlast_leftovers(folder: Path, grace: float, *, remote: bool) -> None:
    """Wait until nothing of a killed engine runs. Keepers stop their commands, and after the grace we kill the rest."""
    kill_at = time.monotonic() + grace + _MARGIN
    while True:
        left = _marked(folder)
        if not (left or is_locked(folder, COMMANDS_BYTE) or (remote and time.monotonic() < kill_at)):
            return
        if time.monotonic() >= kill_at:
            tree.send(left, signal.SIGKILL)
        time.sleep(_POLL)


def _marked(folder: Path) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = process.pid != os.getpid() and process.uids().real == os.getuid()
            if is_ours and process.environ().get(MARK) == str(folder):
                found.append(process.pid)
    return found
