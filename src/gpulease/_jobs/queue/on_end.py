"""The queue's `--on-end` commands. Each is a hidden row, and gets a process of its own that needs no engine.

That process holds a lock, and counts its try before the command starts. So the command runs at most once, and a row
with a try and no lock was cut off. That is not run again, because such a command often is what has shut the host
down. One whose jobs were cancelled while the queue was stopped runs at its next start.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpulease._host.child.log import open_log
from gpulease._host.file_locks import hold_lock
from gpulease._jobs.queue import home
from gpulease._jobs.store import on_end
from gpulease._jobs.store.database import LOCK_FILE, ON_END_BYTE, StorageError, is_locked
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.lease import QUEUE_MAIN

_POLL = 1
_CUT_OFF = "was cut off, as by a restart of the host, and is not run again"


class EndCommands:
    """The engine's side."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._pending: list[tuple[int, range]] = []
        self._seen_changes = -1
        self.poll: float | None = None  # No write to the list tells of one that is killed.

    def start_due(self) -> None:
        database = self._jobs.database
        self._processes = {id: process for id, process in self._processes.items() if process.poll() is None}
        if (changes := database.others_changes()) != self._seen_changes:  # Only others add any.
            self._pending = on_end.pending(self._jobs)
            self._seen_changes = changes
        due = on_end.due(self._jobs, self._pending) if self._pending else []
        self.poll = _POLL if due or self._processes else None
        for id, has_begun in due:
            if has_begun:
                _fail_if_cut_off(self._jobs, id)
            elif id not in self._processes and not is_locked(database.folder, ON_END_BYTE - id):
                self._start(id)

    def _start(self, id: int) -> None:
        command = [sys.executable, "-P", "-m", QUEUE_MAIN, "on-end", str(self._jobs.database.folder), str(id)]
        environ = {name: value for name, value in os.environ.items() if name != home.MARK}
        with suppress(OSError):
            self._processes[id] = subprocess.Popen(command, env=environ, start_new_session=True)


def fail_those_cut_off(jobs: Jobs) -> None:
    """Do that before the engine says that it is up, so that the very command which has revived it tells the user."""
    for id, has_begun in on_end.due(jobs, on_end.pending(jobs)):
        if has_begun:
            _fail_if_cut_off(jobs, id)


def _fail_if_cut_off(jobs: Jobs, id: int) -> None:
    if not is_locked(jobs.database.folder, ON_END_BYTE - id):
        on_end.finish(jobs, id, _CUT_OFF)


def run(folder: Path, id: int) -> None:
    """Be the process of one command."""
    from gpulease._jobs.on_end import run_on_end
    from gpulease._jobs.results.summary import tally_of

    jobs = home.Queue(folder).jobs
    database = jobs.database
    with suppress(BlockingIOError), hold_lock(folder / LOCK_FILE, ON_END_BYTE - id):
        query = "SELECT details, value, log FROM jobs, contexts AS c ON c.id = context WHERE jobs.id = ? AND NOT tries"
        for details, context, log in database.rows(query, id):
            details = json.loads(details)
            context = json.loads(context)
            tally = tally_of(jobs, "id >= {} AND id < {}".format(*details["ids"]))
            output = subprocess.DEVNULL
            with suppress(OSError):
                output = open_log(str(folder / log))
            database.even_if_full(lambda: database.rows("UPDATE jobs SET tries = 1 WHERE id = ?", id))
            options = {"cwd": context["folder"], "umask": context["umask"], "stdout": output, "stderr": output}
            reason = run_on_end(details["command"], tally, tally.lines("job", folder), context["environ"], **options)
            while not home.was_removed():
                with suppress(StorageError):
                    on_end.finish(jobs, id, reason)
                    return
                time.sleep(_POLL)
