"""The lasting queue's jobs, as the engine takes them."""

import json
import math
import os
import time
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

from gpulease._host.calls.ports import claimed_ports
from gpulease._host.child.shell import BatchJob, JobIdentity, ShellCommand
from gpulease._host.child.submitter import Snapshot, Submitter, for_other_hosts
from gpulease._host.files.server import file_server
from gpulease._host.parent.folder import Tries
from gpulease._host.parent.record import Head
from gpulease._jobs.code.version import Version
from gpulease._jobs.feed import Feed, Item, Row, priority_with_progress
from gpulease._jobs.plan.looks import Look, first_changed
from gpulease._jobs.plan.plan import CommandOptions
from gpulease._jobs.queue import home
from gpulease._jobs.queue.on_end import EndCommands
from gpulease._jobs.queue.submission import remove_unused_records
from gpulease._jobs.store.database import FILE, LOCK_FILE, StorageError
from gpulease._jobs.store.jobs import JobState, NewJob
from gpulease._jobs.store.journal import Record
from gpulease._jobs.terms import Lane, Terms
from gpulease._model.errors import GPULeaseError, GPULeaseWarning, InputError
from gpulease._model.events import Try

_LINGER = 5  # Seconds for which a queue with no job stays awake


class QueueFeed(Feed):
    def __init__(self, queue: home.Queue, tries: Tries, *, remote: bool) -> None:
        super().__init__(queue.jobs, remote=remote)
        self.may_sleep = True
        self._folder = queue.folder
        self._tries = tries
        tries.on_trouble = self.stall
        self._history: list[Record] = []  # Not stored yet
        self._id = uuid.uuid4().hex  # For keys, because others may share the cluster
        self._serials = count()
        self._file = os.stat(queue.folder / FILE)
        self._idle_since: float | None = None
        self._queue = queue
        self._pool_flags = queue.database.note(home.POOL, {})
        self._end_commands = EndCommands(queue.jobs)
        self._context: Callable[[int], tuple[dict[str, Any], CommandOptions]] = lru_cache(256)(self._read_context)

    def longest_grace(self, default: float) -> float:
        """Return the longest grace of the jobs that have begun and not ended."""
        graces = [default]
        for (context,) in self._database.rows("SELECT DISTINCT context FROM jobs WHERE tries AND ended IS NULL"):
            with suppress(GPULeaseError):  # Its job will fail with that.
                graces.append(self._context(context)[1].request.grace(default))
        return max(graces)

    def is_over(self, last_asked: float) -> bool:
        """Return whether it was stopped, has lost its folder, or has had no job and no question for a while."""
        if home.was_removed():
            return True
        try:
            is_replaced = not os.path.samestat(self._file, os.stat(self._folder / FILE))
        except OSError as error:
            raise StorageError(f"Cannot use {self._folder}: {error.strerror}.") from None
        if is_replaced:
            raise InputError(f"The folder {self._folder} was replaced.")
        if not self._database.note(home.IS_WANTED):
            return True
        self._end_commands.start_due()
        return self._falls_asleep(last_asked)

    def _falls_asleep(self, last_asked: float) -> bool:
        if self._taken or self._is_stalled or not self.may_sleep or self.jobs.any_going_on():
            self._idle_since = None
            return False
        self._idle_since = max(self._idle_since or time.monotonic(), last_asked)
        if time.monotonic() < self._idle_since + _LINGER:
            return False
        with suppress(StorageError), self._database.transaction():  # A job that comes now must find it asleep.
            if not self.jobs.any_going_on():
                self._database.set_note(home.IS_ASLEEP, True)
                self._database.set_note(home.DESCRIPTION, None)
                remove_unused_records(self.jobs)
        self._idle_since = time.monotonic()
        return bool(self._database.note(home.IS_ASLEEP))

    def longest_sleep(self) -> float | None:
        until_sleep = self._idle_since and max(0.01, self._idle_since + _LINGER - time.monotonic())
        return super().longest_sleep() or self._end_commands.poll or until_sleep

    @property
    def is_paused(self) -> bool:
        return self._is_stalled or bool(self._database.note(home.IS_PAUSED))

    @property
    def limit(self) -> int | None:
        return self._queue.limit_with(self._pool_flags)

    async def record_history(self, records: Sequence[Record], tries: Sequence[Try]) -> None:
        self._history += records
        if not (self._is_stalled or self._store_history()):
            self.stall()

    def item_of(self, id: int, first: Head) -> Item | None:
        """Take a job whose tries from `first` on are to be adopted. Returns None if it is no longer in the list."""
        rows = [row for row in self._rows([id]) if row.submitted == first.submitted]
        if not rows:
            return None
        return self._take(rows[0]._replace(round=first.round, tries=first.number - 1), self._terms(rows[0]))

    def _store_history(self) -> bool:
        # A GPU's record must outlast `queue clear`, and the queue sees the same GPUs each time that it wakes.
        rows = [(record.get("end", math.inf), json.dumps(record)) for record in self._history]
        try:
            with self._database.transaction():
                gpus = [row for row in rows if row[0] == math.inf]
                self._database.many("DELETE FROM history WHERE time = ? AND record = ?", gpus)
                self._database.many("INSERT INTO history VALUES (?, ?)", rows)
                self._database.keep_reserve()
        except StorageError:
            return False
        self._history = []
        return True

    def _has_room(self) -> bool:
        return super()._has_room() and self._store_history() and not file_server.catch_up_logs()

    def _store(self) -> None:
        if self._remote and not self._is_stalled and file_server.catch_up_logs():
            self.stall()
        super()._store()

    def _note_stored(self) -> None:
        """Drop the records of tries only now, so that a result is always in one place or the other."""
        super()._note_stored()
        news = self._unstored
        with suppress(StorageError):
            if news.endings or news.heard:
                self._gates.remove_finished()
        for ending in news.endings:
            self._tries.forget(self._tries.by_job.get(ending.id, ()))
        for restart in news.restarts:
            records = self._tries.by_job.get(restart.id, ())
            self._tries.forget(each for each in records if each.head.number <= restart.number)

    def _read_context(self, id: int) -> tuple[dict[str, Any], CommandOptions]:
        context = json.loads(self._database.value("SELECT value FROM contexts WHERE id = ?", id))
        return context, CommandOptions(context["flags"], folder=context["folder"])

    def _item(self, row: Row) -> Item:
        context, options = self._context(row.context)
        details = json.loads(row.details)
        log = str(self._folder / row.log)
        environ = for_other_hosts(context["environ"]) if self._remote else context["environ"]
        if "module" in self._pool_flags:  # The worker has inherited the others, and its modules have added to them.
            environ = {name: value for name, value in environ.items() if value != os.environ.get(name)}
        environ = environ | {home.MARK: str(self._folder), "GPULEASE_JOB_ID": str(row.id)}
        limits = home.limits_in(context)
        limits = limits.for_other_hosts() if limits and self._remote else limits
        submitter = Submitter(environ, context["umask"], not self._remote, limits)
        shipment = options.shipment._replace(log=log if self._remote else None, is_log_lossy=True)
        queued = JobIdentity(row.id, row.round, row.submitted)
        frozen = context.get("snapshot")
        snapshot = frozen and Snapshot(frozen["folder"], frozen["taken"])
        batch = BatchJob(details.get("text"), details.get("script"), details.get("set_up", ""), submitter, row.tries)
        command = ShellCommand(
            details["command"],
            details.get("env", {}),
            cwd=details.get("folder") or (None if self._remote else context["folder"]),
            caller_cwd=context["folder"],
            log=None if self._remote else log,
            lock_file=str(self._folder / LOCK_FILE),
            shipment=file_server.sign(shipment) if self._remote or options.moves_files else None,
            batch=batch._replace(queued=queued, snapshot=snapshot),
        )
        key = f"job-{row.id}-{self._id}-{next(self._serials)}"
        priority = priority_with_progress(row.priority, details.get("lead", 0))
        code = frozen["version"] and Version(*frozen["version"]) if frozen else context["folder"]
        return Item(row.id, key, command, options, priority, row.round, row.tries, code=code)

    def _terms(self, row: Row) -> Terms:
        context, options = self._context(row.context)
        details = json.loads(row.details)
        text = f"{details.get('set_up', '')}\n{details['command']}"
        variables = {**dict(options.request.env), **details.get("env", {})}
        stored = details.get("terms", {})
        submission = range(*stored.get("submission", (row.id, row.id + 1)))
        return Terms(**stored)._replace(
            submission=submission,
            after=self.jobs.progress.followed_by(row.id, but=submission),
            lanes=tuple(Lane(*each) for each in stored.get("lanes", ())),
            ports=claimed_ports(text, details.get("folder") or context["folder"], variables),
        )

    def _job_of_key(self, key: str) -> tuple[int, Terms] | None:
        rows = self._rows([int(key)]) if key.isdigit() else []
        return (rows[0].id, self._terms(rows[0])) if rows else None

    def _tell(self, text: str) -> None:
        warnings.warn(text, GPULeaseWarning, stacklevel=1)

    def _pass_check(self, row: Row) -> str:
        details = json.loads(row.details)
        if "spare" not in details:  # Stored by version 0.4.0 or earlier, such as the release 0.1.0
            word = first_changed([Look(details["word"], details["path"], details["look"], details["seen"])])
            return word and f"{details['where']} looked at {word} when it was submitted, and that has changed since"
        if word := first_changed(Look(*each) for each in details["looks"]):
            spare = NewJob(*details["spare"])._replace(state=JobState.WAITING)
            id = self.jobs.put_in_place_of_followers(row.id, spare, range(*details["ids"]))
            self._tell(f"{word} has changed since it was submitted, so job {id} does the rest of its script.")
        return ""
