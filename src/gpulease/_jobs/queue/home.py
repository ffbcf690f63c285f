"""A queue's folder, and starting the process that runs it.

    any command ──▶ guardian ──▶ engine ──▶ a cluster, as `gpulease run` has one

The guardian starts the engine again whenever that dies. Both hold the folder's lock, so there is only one queue.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpulease import __version__
from gpulease._jobs.store import locks
from gpulease._jobs.store.database import FILE, Database, StorageError
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.errors import InputError

MARK = "GPULEASE_QUEUE"  # In the environment of the engine and all that it starts
CLUSTER_FILE = "cluster.json"  # As in a run's folder
LOG = "queue.log"
MAIN = "gpulease._cli.queue.daemon"

# The names of the notes in its database
POOL = "pool"  # The flags of `queue start`
ENVIRON = "environ"  # What it was started in, to start it again in the same
IS_WANTED = "is wanted"  # False after `queue stop`
IS_PAUSED = "is paused"
ENGINE = "engine"  # Its version and process, until it ends tidily
DESCRIPTION = "description"  # Of its pool, once that is up
WARNINGS = "warnings"
PROBLEM = "problem"  # Why the engine last gave up
ACCEPTED = "accepted"  # The latest sets of task flags that were found to fit the pool


class Queue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _explaining(folder):
            if not has_queue(folder):
                _make(folder)
            if folder.stat().st_uid != os.geteuid():
                raise InputError(f"The queue in {folder} is another user's. Set gpulease.queue-dir to your own folder.")
        self.database = Database(folder)
        self.jobs = Jobs(self.database)

    @property
    def is_running(self) -> bool:
        return locks.is_locked(self.folder)

    def other_version(self) -> Mapping[str, Any] | None:
        """The engine, if it runs and is not of this gpulease."""
        engine: dict[str, Any] | None = self.database.note(ENGINE)
        return engine if engine and engine["version"] != __version__ and self.is_running else None

    @property
    def may_revive(self) -> bool:
        """Not after `queue stop`, nor outside the Slurm job whose GPUs it had."""
        job = self.database.note(ENVIRON, {}).get("SLURM_JOB_ID")
        return bool(self.database.note(IS_WANTED)) and job in (None, os.environ.get("SLURM_JOB_ID"))

    def start(self) -> bool:
        """Returns False if it runs already. This does not wait for it."""

        lock = os.open(self.folder / locks.FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not locks.try_lock(lock, locks.OWNER_BYTE):
                return False
            import subprocess  # Late, for the sake of `gpulease submit`

            (self.folder / CLUSTER_FILE).unlink(missing_ok=True)
            with open(self.folder / LOG, "ab") as log:
                subprocess.run(
                    [sys.executable, "-P", "-m", MAIN, "guardian", self.folder, str(lock)],
                    env=self.database.note(ENVIRON),
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=(lock,),
                    start_new_session=True,  # So that it outlives the terminal
                )
        finally:
            os.close(lock)
        return True

    def revive(self) -> bool:
        """After a reboot or a kill, if there is work. Returns whether it was needed."""
        if self.is_running or is_under_lease() or not self.may_revive or not self.jobs.any_going_on():
            return False
        with suppress(StorageError), self.database.transaction():
            if not self.is_running:
                self.jobs.record([], [])
        return self.start()


def has_queue(folder: Path) -> bool:
    with _explaining(folder), suppress(FileNotFoundError):
        return bool((folder / FILE).stat())
    return False


def is_remote(pool: Mapping[str, Any]) -> bool:
    return "cluster-file" in pool or "slurm" in pool


def is_under_lease() -> bool:
    return "GPULEASE_LEASE" in os.environ


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot keep a queue in {folder}: {error.strerror}. Set gpulease.queue-dir to a folder of your own."
        ) from None


def _make(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in (folder, folder / "logs"):
        each.mkdir(mode=0o700, exist_ok=True)
    for name in (locks.FILE, LOG, FILE):  # Now, so that it can also start on a full disk
        with suppress(FileExistsError):
            (folder / name).touch(mode=0o600, exist_ok=False)
    for each in (folder, *folder.parents[:3]):  # A job's id is a promise, also against a power cut.
        with suppress(OSError):
            fd = os.open(each, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)
