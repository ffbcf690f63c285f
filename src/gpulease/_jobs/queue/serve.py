"""The queue's engine: a pool as `gpulease run` would open it, fed from the stored jobs.

On its own host it stops jobs only for `queue stop`, or if its folder was removed. Whatever else ends it, it leaves
as if it were killed, and the next engine adopts them.
"""

import asyncio
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from gpulease import __version__
from gpulease._host.files.server import file_server
from gpulease._host.parent.folder import Tries
from gpulease._host.parent.record import boot_id
from gpulease._host.settings import read_settings
from gpulease._host.signals import until_interrupted
from gpulease._jobs.engine import Engine
from gpulease._jobs.pools.choice import choose_pool
from gpulease._jobs.pools.contact import CLUSTER_FILE
from gpulease._jobs.pools.pool import Choice
from gpulease._jobs.queue import home
from gpulease._jobs.queue.build import this_build
from gpulease._jobs.queue.feed import QueueFeed
from gpulease._jobs.queue.on_end import fail_those_cut_off
from gpulease._jobs.queue.recovery import Adoptions, outlast_leftovers, plan_adoptions
from gpulease._jobs.store.database import PATIENCE, StorageError
from gpulease._jobs.store.jobs import JobState
from gpulease._model.errors import ClusterError, GPULeaseError, GPULeaseWarning
from gpulease._model.settings import Settings

_MOST_WARNINGS = 3
_BUSY_PATIENCE = 0.5  # Seconds. Turns, limits and `status` wait as long as we do.


def serve(folder: Path) -> int:
    """Run the queue's jobs until it is stopped or falls asleep. Returns an exit status."""
    queue = home.Queue(folder)
    try:
        return _serve(queue, read_settings())
    except Exception as error:
        return _report(queue, error)


def _serve(queue: home.Queue, settings: Settings) -> int:
    database = queue.database
    flags = database.note(home.POOL)
    keeps_jobs = queue.keeps_jobs
    queue.set_notes({home.BUILD: this_build(), home.DESCRIPTION: None, home.HOSTS: None})
    tries = Tries(queue.folder)
    file_server.draft_prefix = f".{tries.prefix}"
    feed = QueueFeed(queue, tries, remote=home.is_remote(flags))
    (queue.folder / CLUSTER_FILE).unlink(missing_ok=True)
    if (earlier := database.note(home.ENGINE)) and not earlier.get("keeps_jobs"):
        outlast_leftovers(queue.folder, feed.longest_grace(settings.grace), remote=earlier["is_remote"])
    adoptions = plan_adoptions(queue, feed, tries)
    fail_those_cut_off(queue.jobs)
    engine = {"version": __version__, "pid": os.getpid(), "is_remote": home.is_remote(flags)}
    queue.set_notes({home.ENGINE: engine | {"keeps_jobs": keeps_jobs, "boot": boot_id()}})
    logging.disable(logging.ERROR)  # What matters in Dask's logs also arrives as an error or a warning.
    _keep_warnings(queue)
    drains = queue.folder / home.DRAINS

    def note_hosts(problems: Sequence[str]) -> None:
        with suppress(StorageError):
            queue.set_notes({home.HOSTS: problems})

    choice = choose_pool(flags, out_of_service=drains, tries=tries if keeps_jobs else None, on_hosts=note_hosts)
    feed.may_sleep = not choice.job  # Only a shell of that job could wake it, and it ends with the job.
    was_told_to_end = asyncio.run(until_interrupted(_execute(queue, choice, feed, adoptions, settings)))
    if not home.was_removed():
        database.set_patience(PATIENCE)
        feed.flush()
        tries.remove_unused_scratch()
        if not queue.jobs.counts()[JobState.RUNNING]:
            queue.set_notes({home.ENGINE: None, home.DESCRIPTION: None})
    return home.TOLD_TO_END if was_told_to_end else 0


async def _execute(
    queue: home.Queue, choice: Choice, feed: QueueFeed, adoptions: Adoptions, settings: Settings
) -> None:
    async with choice.open(queue.folder) as pool:
        engine = Engine(pool, feed)
        try:
            await engine.adopt(*adoptions)
            queue.set_notes({home.DESCRIPTION: choice.description, home.PROBLEM: None})
            queue.database.set_patience(_BUSY_PATIENCE)
            await engine.execute()
        except BaseException as error:
            if pool.keeps_jobs:
                _leave_jobs_running(queue, error)
            raise
        finally:
            # Another cluster's workers would go on with them, while the next engine starts them again.
            if not pool.is_lost:
                patience = None if pool.keeps_jobs else feed.longest_grace(settings.grace) + settings.kill_timeout
                with suppress(OSError, ClusterError):
                    async with asyncio.timeout(patience):
                        await engine.stop_all()


def _leave_jobs_running(queue: home.Queue, error: BaseException) -> NoReturn:
    """Exit at once, because closing the pool would stop them."""
    status = 1
    try:
        status = home.TOLD_TO_END if isinstance(error, asyncio.CancelledError) else _report(queue, error)
    finally:
        os._exit(status)


def _report(queue: home.Queue, error: BaseException) -> int:
    """Say why the engine gives up, in its log and to whoever looks at the queue. Returns an exit status."""
    is_expected = isinstance(error, GPULeaseError)
    problem = str(error) if is_expected else f"{error!r}. There is more in {queue.folder / home.LOG}."
    if not isinstance(error, StorageError):  # That would be over by the time that anyone could read of it.
        with suppress(StorageError):
            queue.set_notes({home.PROBLEM: problem})
    print(problem if is_expected else "".join(traceback.format_exception(error)), file=sys.stderr, flush=True)
    return 1


def _keep_warnings(queue: home.Queue) -> None:
    """Store warnings for `status` to show, because nobody watches this process."""

    def keep(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is GPULeaseWarning and " is waiting. It asks for " not in str(message):
            with suppress(StorageError):
                if str(message) not in (kept := queue.database.note(home.WARNINGS, [])):
                    queue.database.set_note(home.WARNINGS, [*kept, str(message)][-_MOST_WARNINGS:])

    warnings.simplefilter("always", GPULeaseWarning)  # Or Python would remember each text for ever.
    warnings.showwarning = keep
