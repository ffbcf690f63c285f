"""A run: a private queue with the jobs of one plan, and a journal of how each ends."""

from __future__ import annotations

import asyncio
import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpulease._host.child.shell import ShellCommand, last_lines, read_tail
from gpulease._host.files.server import file_server
from gpulease._jobs.feed import (
    Feed,
    Item,
    JobCancelledError,
    Result,
    Row,
    history_records,
    priority_with_progress,
    reason_of,
)
from gpulease._jobs.plan.plan import Job, Plan, Step, place
from gpulease._jobs.run.folder import RunFolder
from gpulease._jobs.run.resume import Done, to_do, unfinished_tries
from gpulease._jobs.store.jobs import CHECK, Change, Ending, JobState, NewJob, Running
from gpulease._jobs.store.journal import Record
from gpulease._jobs.store.restarts import Restart
from gpulease._model.errors import GPULeaseError, too_many_ends
from gpulease._model.events import Try

_SHOWN_LINES = 5
_LOOK_INTERVAL = 1  # Seconds. No watch sees a `cancel` that is typed on another host.
_ENDED = sys.maxsize  # In place of a count of tries


class Failure(NamedTuple):
    line: int  # Or the id of a job of the queue
    number: int  # Of the job in its plan
    label: str
    command: str
    reason: str
    output: str
    log: str

    @classmethod
    def of(cls, line: int, command: str, reason: str, log: str, number: int = 0, label: str = "") -> Failure:
        return cls(line, number, label, command, reason, last_lines(read_tail(log), _SHOWN_LINES), log)

    @property
    def place(self) -> str:
        return place(self.line, self.label)

    def to_json(self) -> dict[str, object]:
        where = {"line": self.line, "pass": self.label, "command": self.command}
        return where | {"reason": self.reason, "output": self.output, "log": self.log}


@dataclass
class Tally:
    total: int
    skipped: int
    not_run: int = 0
    succeeded: int = 0
    failures: list[Failure] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def finished(self) -> int:
        return self.succeeded + len(self.failures)

    @property
    def unfinished(self) -> int:
        return self.total - self.skipped - self.finished

    @property
    def left(self) -> int:
        return self.unfinished - self.not_run


class Run(Feed):
    def __init__(self, plan: Plan, done: Done, folder: RunFolder, *, remote: bool, in_slurm_job: bool = False) -> None:
        """With `remote`, the workers may not see this disk, so logs must travel."""
        super().__init__(folder.jobs)
        self.tally = Tally(len(plan.jobs), len(done.jobs))
        self.may_have_started = False  # Its pool was lost, so logs do not tell.
        self.objections: list[str] = []
        self.measured: list[Try] = []  # The tries that may call for advice
        self.on_progress: Callable[[list[Failure]], object] = len
        self.show: Callable[[str], object] = len  # It gets what a script's own progress lines print.
        self.is_suspended: Callable[[], bool] = bool  # By Ctrl-Z
        self._plan = plan
        self._done = done
        self._folder = folder
        self._remote = remote
        self._in_slurm_job = in_slurm_job
        self._id = uuid.uuid4().hex  # For keys, because others may share the cluster
        self._earlier_tries = unfinished_tries(folder.journal.records)
        self._begun: dict[int, int] = {}  # How many tries, by job
        self._submissions: dict[int, int] = {}  # How often each job was given to the pool again
        self._points: list[Step] = []  # Their ids count down from -1.
        self._may_have_skipped = False
        self._unreported: list[Failure] | None = None  # Since `on_progress` was last called, if any job has ended
        self.jobs.add(self._new_jobs())

    def begin(self) -> None:
        continued = sorted({(job.line, job.last_line) for job in self._plan.jobs if job.last_line > job.line})
        record: Record = {"event": "started", "time": time.time(), "file": self._plan.name}
        if jobs := to_do(self._plan, self._done):
            record["to_do"] = jobs
        self._folder.journal.append([record | {"run": self._id, "continued": continued}])

    @property
    def has_begun_any(self) -> bool:
        return bool(self._begun)

    def fail_overdue(self, most_ends: int) -> bool:
        """Fail the commands that have outlasted too many Slurm jobs, now that ours has ended. Returns if any has."""
        endings = []
        for id in [id for id, tries in self._begun.items() if tries != _ENDED]:
            count = len(set(self._earlier_tries.get(self._plan.jobs[id - 1].identity, ()))) + 1
            if count >= most_ends:
                endings.append(Ending(id, 0, JobState.FAILED, reason_of(too_many_ends("The command", count))))
        self._note_endings(endings)
        self._store()
        return bool(endings)

    def is_over(self, last_asked: float) -> bool:
        return not self.tally.left

    @property
    def is_paused(self) -> bool:
        return self._is_stalled or self.is_suspended()

    def longest_sleep(self) -> float:
        return _LOOK_INTERVAL

    def note_changes(self, changes: Sequence[Change], serial: int) -> None:
        cancelled = (each.id for each in changes if each.state is JobState.CANCELLED)
        self._note_endings([Ending(id, 0, JobState.FAILED, JobCancelledError.reason) for id in cancelled])
        super().note_changes(changes, serial)

    def record(self, running: Sequence[Running], results: Sequence[Result], restarts: Sequence[Restart] = ()) -> None:
        if self._in_slurm_job:
            self._note_beginnings(running)
        super().record(running, results, restarts)

    async def record_history(self, gpus: Sequence[Record], tries: Sequence[Try]) -> None:
        self.measured += (each for each in tries if each.peak_gpu_memory is not None or each.remarks)
        self._folder.journal.append(history_records(gpus, tries))
        await asyncio.to_thread(self._folder.journal.sync)

    def _new_jobs(self) -> list[NewJob]:
        """Return the plan as rows. A job that is done leaves a point, so that the order holds around it."""
        new: list[NewJob] = []
        places: dict[Step, int] = {}  # In `new`, of what the followers of each step wait for
        for step in self._plan.steps:
            after = [places[earlier] for earlier in step.after if earlier in places]
            if type(step) is Step and not after:  # It has been reached, and a long loop has one for each pass.
                continue
            is_done = step in self._done.jobs
            if isinstance(step, Job):
                name = f"line {place(step.line, step.label)}"
                log = self._folder.earlier_log_name(step) if is_done else self._folder.log_name(step)
                job = NewJob(step.text, name, step.options.priority, None, None, step.options.resources, step.is_needed)
                new.append(
                    job._replace(log=log, state=JobState.SUCCEEDED) if is_done else job._replace(log=log, after=after)
                )
            if not isinstance(step, Job) or (is_done and after):
                self._points.append(step)
                new.append(NewJob(None, kind="" if type(step) in (Step, Job) else CHECK, after=after))
            if after or not is_done:
                places[step] = len(new) - 1
        return new

    def _objection(self, row: Row) -> str:
        objection = self._points[-row.id - 1].objection()
        if objection:
            self.objections.append(objection)
            self._may_have_skipped = True
        return objection

    def _item(self, row: Row) -> Item:
        job = self._plan.jobs[row.id - 1]
        if row.tries:
            self._submissions[row.id] = self._submissions.get(row.id, 0) + 1
        tries = max(row.tries, len(self._earlier_tries.get(job.identity, ())))
        priority = priority_with_progress(row.priority, job.earlier_in_pass)
        return Item(row.id, self._key(job), self._command(job, tries), job.options, priority, row.round, tries)

    def _key(self, job: Job) -> str:
        again = self._submissions.get(job.number + 1)
        return f"line-{job.line}-{self._id}{job.suffix}{f'~{again}' if again else ''}"

    def _command(self, job: Job, earlier_tries: int) -> ShellCommand:
        command = job.to_run(earlier_tries)
        log = self._folder.log_path(job)
        lock_file = self._folder.lock_file  # On a shared disk, a resumed run then waits for what is left of this one.
        if self._remote:
            with_log = file_server.sign(job.options.shipment._replace(log=log))
            return replace(command, caller_cwd=os.getcwd(), lock_file=lock_file, shipment=with_log)
        signed = file_server.sign(job.options.shipment) if job.options.moves_files else None
        return replace(command, cwd=command.cwd or os.getcwd(), log=log, lock_file=lock_file, shipment=signed)

    def _note_beginnings(self, running: Sequence[Running]) -> None:
        """Journal them at once, because Slurm may kill this process before it hears of the job's end."""
        new = [each for each in running if each.tries > self._begun.get(each.id, 0)]
        self._begun |= {each.id: each.tries for each in new}
        if identities := [self._plan.jobs[each.id - 1].identity for each in new]:
            self._folder.journal.append({"event": "began", "job": each, "run": self._id} for each in identities)

    def _note_endings(self, endings: Sequence[Ending]) -> None:
        """Journal them first, so that no job starts before the success that it follows is safe."""
        final = [
            each for each in endings if each.id > 0 and each.state.has_ended and self._begun.get(each.id) != _ENDED
        ]
        if final:
            self._folder.journal.append(map(self._journal_record, final))
            self._count(final)
        super()._note_endings(endings)

    def _journal_record(self, ending: Ending) -> Record:
        job = self._plan.jobs[ending.id - 1]
        record: Record = {"line": job.line, "command": job.text, "repeat": job.repeat, "time": time.time()}
        record |= {"event": ending.state, "log": self._folder.log_name(job), "key": self._key(job)}
        optional = (("env", job.digest), ("pass", job.label), ("reason", ending.reason))
        return record | {name: value for name, value in optional if value}

    def _count(self, endings: Sequence[Ending]) -> None:
        failures = []
        for ending in endings:
            job = self._plan.jobs[ending.id - 1]
            self._begun[ending.id] = _ENDED
            if self._plan.is_script and job.is_progress and not job.label:
                self.show(read_tail(self._folder.log_path(job)))
            if ending.state is JobState.FAILED:
                log = str(self._folder.path / self._folder.log_name(job))
                failures.append(Failure.of(job.line, job.text, ending.reason, log, job.number, job.label))
        self.tally.succeeded += len(endings) - len(failures)
        self.tally.failures += failures
        self._unreported = (self._unreported or []) + failures
        self._may_have_skipped |= bool(failures)

    def _store(self) -> None:
        super()._store()
        if self._may_have_skipped and not self._endings:
            self._may_have_skipped = False
            self.tally.not_run = self._database.value("SELECT count(*) FROM jobs WHERE state = 'skipped' AND id > 0")
        if self._unreported is not None:
            self.on_progress(self._unreported)
            self._unreported = None

    def stall(self, error: GPULeaseError | None = None) -> None:
        """Wait only for a command that holds the list. On a full disk a run stops, as somebody is there to see it."""
        if error and not self._has_room():
            raise error
        super().stall(error)
