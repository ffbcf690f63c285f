"""The queue's engine: a pool as `gpulease run` would open it, fed from the stored jobs."""

import asyncio
import logging
import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from gpulease import __version__
from gpulease._cli.pools import Pool, choose_pool
from gpulease._cli.signals import until_interrupted
from gpulease._jobs.queue import home, leftovers
from gpulease._jobs.queue.work import Work
from gpulease._jobs.run.engine import Engine
from gpulease._jobs.store.database import StorageError
from gpulease._model.errors import GPULeaseError, GPULeaseWarning
from gpulease._model.settings import Settings, load_settings

_MOST_WARNINGS = 3


def serve(folder: Path) -> bool:
    """Returns whether a signal ended it."""
    queue = home.Queue(folder)
    database = queue.database
    try:
        return _serve(queue, load_settings())
    except GPULeaseError as error:
        with suppress(StorageError):
            database.set_note(home.PROBLEM, str(error))
        sys.exit(str(error))
    except Exception as error:
        with suppress(StorageError):
            database.set_note(home.PROBLEM, f"{error!r}. There is more in {folder / home.LOG}.")
        raise


def _serve(queue: home.Queue, settings: Settings) -> bool:
    database, engine = queue.database, Engine(queue.folder)
    flags, earlier = database.note(home.POOL), database.note(home.ENGINE)
    work = Work(queue, engine.id, remote=home.is_remote(flags))
    (queue.folder / home.CLUSTER_FILE).unlink(missing_ok=True)
    if earlier:
        grace = work.longest_grace(settings.grace)
        leftovers.outlast(queue.folder, grace, remote=earlier["is_remote"])
    with database.transaction():
        database.set_note(home.ENGINE, {"version": __version__, "pid": os.getpid(), "is_remote": home.is_remote(flags)})
        database.set_note(home.DESCRIPTION, None)
        queue.jobs.record([], [])
    logging.disable(logging.ERROR)  # What matters in Dask's logs also arrives as an error or a warning.
    _keep_warnings(queue)
    with choose_pool(flags, ()) as pool:
        was_told_to_end = asyncio.run(until_interrupted(_execute(queue, pool, engine, work, settings)))
    if (queue.folder / home.LOG).exists():
        work.record([], [])
        database.set_note(home.ENGINE, None)
    return was_told_to_end


async def _execute(queue: home.Queue, pool: Pool, engine: Engine, work: Work, settings: Settings) -> None:
    async with pool.open() as client:
        with queue.database.transaction():
            queue.database.set_note(home.DESCRIPTION, pool.description)
            queue.database.set_note(home.PROBLEM, None)
        try:
            await engine.execute(client, work)
        finally:
            # Another cluster's workers would go on with them, while the next engine starts them again.
            if pool.remote and client.status == "running":
                patience = work.longest_grace(settings.grace) + settings.kill_timeout
                with suppress(OSError):
                    await asyncio.wait_for(engine.stop_all(), patience)


def _keep_warnings(queue: home.Queue) -> None:
    """Nobody watches this process, so `status` shows them."""

    def keep(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if category is GPULeaseWarning and " is waiting. It asks for " not in str(message):
            with suppress(StorageError):
                kept = [*queue.database.note(home.WARNINGS, []), str(message)]
                queue.database.set_note(home.WARNINGS, kept[-_MOST_WARNINGS:])

    warnings.showwarning = keep
