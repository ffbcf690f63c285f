"""A queue's folder, and starting the process that runs it.

    any command ──▶ guardian ──▶ engine ──▶ a pool, as `gpulease run` has one

Each user has a private folder for each host, so a home on NFS may be shared. Its file system needs locks.
The guardian starts the engine again whenever that dies. Both hold the folder's lock, so there is only one queue.
Neither is needed by a job that runs on this host, which has a parent of its own (`_host/parent`).
With no job, both end: the queue sleeps, and the next command that needs it starts them again.
"""

import errno
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from gpulease._host.child.current import is_under_lease
from gpulease._host.child.process_limits import ProcessLimits
from gpulease._host.file_locks import set_lock
from gpulease._jobs.pools.flags import REMOTE_KINDS, limit_in
from gpulease._jobs.queue.build import this_build
from gpulease._jobs.store.database import (
    FILE,
    LOCK_FILE,
    OWNER_BYTE,
    RESTARTABLE_BYTE,
    Database,
    StorageError,
    is_locked,
)
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.errors import InputError
from gpulease._model.lease import CAP_VARIABLES, MASK_VARIABLES, ON_END_VARIABLE, QUEUE_MAIN
from gpulease._report.output import notify

MARK = "GPULEASE_QUEUE"  # In the environment of the engine and all that it starts
DRAINS = "gpus"  # The start of the name of the file that keeps its drains while it sleeps
SUSPENDED = (
    "The queue's process is suspended. Running jobs go on, but none starts, and no end is noted. "
    "`gpulease queue restart` replaces it."
)
TOLD_TO_END = 3  # An exit status of the engine
_WAKING_PATIENCE = 30  # Seconds
LOG = "queue.log"

# The names of the notes in its database
POOL = "pool"  # The flags of `queue start`
ENVIRON = "environ"  # What it was first started in, and starts again in. `queue restart` adds the present settings.
IS_WANTED = "is wanted"  # False after `queue stop`
IS_ASLEEP = "is asleep"  # It ended for lack of work, and goes on as it was.
IS_PAUSED = "is paused"
LIMIT = "limit"  # From `queue limit`: a number or "none". It wins over the pool's --gpus.
HOSTS = "hosts"  # What is wrong with those of --hosts
SNAPSHOTS = "snapshots"  # The folders that hold some
ENGINE = "engine"  # Its version and process, until it ends tidily
BUILD = "build"  # That of the engine, or of the command that is starting one
LIMITS = "limits"  # What its processes have inherited from `nice` and `ulimit`
DESCRIPTION = "description"  # Of its pool, once that is up
WARNINGS = "warnings"
PROBLEM = "problem"  # Why the engine last gave up
ACCEPTED = "accepted"  # The latest sets of task flags that were found to fit the pool
_OF_THIS_PYTHON = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE")
_OF_THIS_LOGIN = ("XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "SSH_AUTH_SOCK", "KRB5CCNAME")
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Queue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with _explaining(folder):
            if not has_queue(folder):
                _make(folder)
            if folder.stat().st_uid != os.geteuid():
                raise InputError(f"The queue in {folder} is another user's. Set gpulease.queue-dir to your own folder.")
            is_locked(folder)  # SQLite would take a lack of locks for a busy or broken disk.
        self.database = Database(folder)
        self.jobs = Jobs(self.database)

    @property
    def is_running(self) -> bool:
        return is_locked(self.folder)

    @property
    def keeps_jobs(self) -> bool:
        """Whether this version's queue has a parent for each job. On other hosts, a job ends with its engine."""
        return not is_remote(self.database.note(POOL, {}))

    @property
    def is_suspended(self) -> bool:
        with suppress(OSError):
            status = Path(f"/proc/{self.database.note(ENGINE, {}).get('pid')}/stat").read_bytes()
            return status.rpartition(b")")[2].split()[0] == b"T"
        return False

    def limit_with(self, pool: Mapping[str, Any]) -> int | None:
        """Return the most GPUs that its jobs may hold at once, if it has this pool."""
        limit = self.database.note(LIMIT, limit_in(pool))
        return None if limit == "none" else limit

    def set_notes(self, notes: Mapping[str, object]) -> None:
        """Set them all at once, even on a full disk."""

        def change() -> None:
            for name, value in notes.items():
                self.database.set_note(name, value)

        self.database.even_if_full(change)

    @property
    def may_revive(self) -> bool:
        """False after `queue stop`, and outside the Slurm job whose GPUs it had."""
        job = self.database.note(ENVIRON, {}).get("SLURM_JOB_ID")
        return bool(self.database.note(IS_WANTED)) and job in (None, os.environ.get("SLURM_JOB_ID"))

    @property
    def is_asleep(self) -> bool:
        return bool(self.database.note(IS_ASLEEP)) and self.may_revive

    def start(self) -> bool:
        """Start its processes, and do not wait for them. Returns False if it runs already."""
        if is_under_lease():
            return not self.is_running and self._have_it_started()

        lock = os.open(self.folder / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if self.is_running or not set_lock(lock, RESTARTABLE_BYTE):
                return False
            with suppress(StorageError):  # First, so that a queue that runs is never judged by the notes of the last.
                limits = ProcessLimits.of_this_process()
                self.set_notes({BUILD: this_build(), LIMITS: limits, DESCRIPTION: None, PROBLEM: None})
            if not set_lock(lock, OWNER_BYTE):
                return False
            self._start_guardian(lock)
        finally:
            os.close(lock)
        return True

    def _start_guardian(self, lock: int) -> None:
        import subprocess  # Late, for the sake of `gpulease submit`

        from gpulease._jobs.queue import logout

        def start(*prefix: str) -> bool:
            command = [*prefix, sys.executable, "-P", "-m", QUEUE_MAIN, "guardian", str(self.folder), str(lock)]
            with open(self.folder / LOG, "ab") as log:
                files: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "pass_fds": (lock,)}
                # In a session of its own, so that it outlives the terminal
                return not subprocess.call(command, env=environ, cwd=self.folder, start_new_session=True, **files)

        present = (*_OF_THIS_PYTHON, *_OF_THIS_LOGIN)
        environ = _without(self.database.note(ENVIRON, {}), present)
        environ |= {name: os.environ[name] for name in present if name in os.environ}
        prefix, warning = logout.plan_escape()
        has_started = False
        with suppress(FileNotFoundError):
            has_started = bool(prefix) and start(*prefix)
        if not has_started:
            start()
        if warning := logout.NO_SCOPE if prefix and not has_started else warning:
            notify(f"Warning: {warning}", "yellow")

    def _have_it_started(self) -> bool:
        """Ask the holder of our lease to start it, because all that we start would end with our task."""
        from gpulease._host.supervisor.hook import ask_to_wake

        if not ask_to_wake(self.folder):  # Our own engine has gone. The next command from outside starts another.
            return False
        give_up = time.monotonic() + _WAKING_PATIENCE
        while not self.is_running and time.monotonic() < give_up:
            time.sleep(0.02)
        return self.is_running

    def revive(self) -> bool:
        """Start it after a reboot or a kill, if there is work. Returns whether that was needed."""
        if self.is_running or is_under_lease() or not self.may_revive or not self.jobs.any_going_on():
            return False
        return self.start()


def has_queue(folder: Path) -> bool:
    with _explaining(folder), suppress(FileNotFoundError):
        return bool((folder / FILE).stat())
    return False


def was_removed() -> bool:
    """Return whether the list of jobs was deleted, and not just moved or hidden. Only the queue's processes can."""
    try:
        os.stat(FILE)
    except OSError as error:
        return error.errno == errno.ENOENT
    return False


def limits_in(context: Mapping[str, Any]) -> ProcessLimits | None:
    """Return the limits of a job's submitter. The jobs of earlier versions have none."""
    return ProcessLimits(*context["limits"]) if "limits" in context else None


def is_remote(pool: Mapping[str, Any]) -> bool:
    return not pool.keys().isdisjoint(REMOTE_KINDS)


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        problem = f"{error.strerror}. Set gpulease.queue-dir to a folder of your own."
        if error.errno in _NO_LOCKS:
            problem = (
                "its file system has no locks. Set gpulease.queue-dir to a folder on a local disk, as in /var/tmp."
            )
        raise StorageError(f"Cannot keep a queue in {folder}: {problem}") from None


def _make(folder: Path) -> None:
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for each in (folder, folder / "logs"):
        each.mkdir(mode=0o700, exist_ok=True)
    for name in (LOCK_FILE, LOG, FILE):  # Now, so that it can also start on a full disk
        with suppress(FileExistsError):
            (folder / name).touch(mode=0o600, exist_ok=False)
    for each in (folder, *folder.parents[:3]):  # A job's id is a promise, also against a power cut.
        with suppress(OSError):
            fd = os.open(each, os.O_RDONLY)
            os.fsync(fd)
            os.close(fd)


def for_queue(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables for the queue's own processes. One submitter's caps would take the place of all others'."""
    return _without(of_shell(environ), ("GPULEASE_", *CAP_VARIABLES))


def of_shell(environ: Mapping[str, str]) -> dict[str, str]:
    """Leave out the masks that hide all GPUs from a command of --on-end, which may submit more jobs."""
    return _without(environ, MASK_VARIABLES if ON_END_VARIABLE in environ else ())


def _without(environ: Mapping[str, str], starts: tuple[str, ...]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(starts)}
