"""The list of jobs that a command is about: the queue's, or a run's."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpulease._jobs.queue import control, home
from gpulease._jobs.queue.restart import keep_current
from gpulease._jobs.store.database import FILE, RESTARTABLE_BYTE, Database, StorageError, is_locked
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.errors import InputError
from gpulease._report.output import notify


class Target:
    """The jobs of the run in `run_dir`, or else of the queue."""

    def __init__(self, run_dir: Path | None) -> None:
        self.queue = None if run_dir else control.need_queue()
        self.jobs = self.queue.jobs if self.queue else jobs_of_run(run_dir or Path())
        self._told: set[str] = set()
        self.keep_up()

    def keep_up(self) -> bool:
        """Start a queue that was cut off, and return whether any process is there to run the jobs."""
        if self.queue:
            if not is_locked(self.queue.folder, RESTARTABLE_BYTE):  # An upgrade may have left it unable to go on.
                keep_current(self.queue)
            control.revive(self.queue)
            return self.queue.is_running or (self.queue.may_revive and self.jobs.any_going_on())
        if is_locked(self.jobs.database.folder):
            return True
        if self.jobs.any_going_on():
            with suppress(StorageError, FileNotFoundError):
                last_write = max(os.lstat(each).st_mtime for each in self.jobs.database.folder.iterdir())
                self.jobs.give_up("its run ended first", last_write)
        return False

    def tell_obstacles(self) -> None:
        """Say what keeps the jobs from starting, each thing once."""
        for obstacle in control.hindrances(self.queue) if self.queue else ():
            self._tell_once(obstacle)

    def goes_on(self, ids: Sequence[int], but: Sequence[int] = ()) -> bool:
        """Return whether any of these jobs, or of all, may yet end. A queue that cannot be read just now goes on."""
        try:
            goes_on = self.keep_up() and self.jobs.any_going_on(ids, but)
            if goes_on:
                self.tell_obstacles()
        except (StorageError, OSError) as error:
            if not self.queue or (isinstance(error, FileNotFoundError) and not home.has_queue(self.queue.folder)):
                raise
            self._tell_once(f"Still waiting, though the queue cannot be read: {error}")
            return True
        return goes_on

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            notify(message)

    def wait_until_heard(self) -> None:
        if not self.queue or self.queue.database.note(home.DESCRIPTION):
            control.wait_until_heard(self.jobs)


def jobs_of_run(folder: Path) -> Jobs:
    if not os.path.exists(folder / FILE):
        raise InputError(f"{folder} has no list of jobs. Give the folder that `gpulease run` named, once it has begun.")
    if not os.access(folder / FILE, os.R_OK | os.W_OK):
        raise InputError(f"The jobs in {folder} are another user's, or its disk cannot be written to.")
    return Jobs(Database(folder.absolute(), durable=False))
