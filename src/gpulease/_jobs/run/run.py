"""A run: a private queue with the jobs of one plan, and a journal of how each ends."""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import sys
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

from gpulease._host.calls.ports import claimed_ports
from gpulease._host.child.shell import read_tail
from gpulease._jobs.feed import Feed, Item, JobCancelledError, Result, Row, priority_with_progress, reason_of
from gpulease._jobs.plan.looks import first_changed
from gpulease._jobs.plan.plan import Check, Job, Plan, Step, place
from gpulease._jobs.pools.flags import limit_in
from gpulease._jobs.pools.pool import Choice
from gpulease._jobs.results.summary import Failure, Tally
from gpulease._jobs.run.background import BackgroundNotices
from gpulease._jobs.run.commands import RunCommands
from gpulease._jobs.run.earlier import restore
from gpulease._jobs.run.folder import RunFlags, RunFolder
from gpulease._jobs.run.resume import UNDONE, Done, to_do, unfinished_tries
from gpulease._jobs.store.jobs import CHECK, Change, Ending, JobState, NewJob, Running
from gpulease._jobs.store.journal import Record
from gpulease._jobs.store.restarts import Restart
from gpulease._jobs.terms import Terms
from gpulease._jobs.watch.logs import FOLDER, remove
from gpulease._model.errors import GPULeaseError, too_many_ends
from gpulease._model.events import Try

_LOOK_INTERVAL = 1  # Seconds. No watch sees a `cancel` that is typed on another host.
_ENDED = sys.maxsize  # In place of a count of tries


class Run(Feed):
    def __init__(self, plan: Plan, done: Done, folder: RunFolder, pool: Choice, flags: RunFlags) -> None:
        super().__init__(folder.jobs, remote=pool.remote)
        self.tally = Tally(len(plan.jobs) - len(done.left_out), len(done.jobs))
        self.may_have_started = False  # Its pool was lost, so logs do not tell.
        self.notify: Callable[[str], object] = len
        self.measured: list[Try] = []  # The tries that may call for advice
        self.on_progress: Callable[[list[Failure]], object] = len
        self.show: Callable[[str], object] = len  # It gets what a script's own progress lines print.
        self.is_suspended: Callable[[], bool] = bool  # By Ctrl-Z
        self._plan = plan
        self._done = done
        self._folder = folder
        self._limit = limit_in(flags.pool)
        self._watch_folder = str(folder.place_for(FOLDER, remote=pool.remote))
        self._in_slurm_job = bool(pool.job)
        self._commands = RunCommands(folder, pool)
        if flags.snapshot and self.tally.left:
            self._commands.take_snapshot(plan)
        self._context = self.jobs.context_id({"folder": os.getcwd()})
        self._id = uuid.uuid4().hex  # For keys, because others may share the cluster
        self._earlier_tries = unfinished_tries(folder.journal.records)
        self._begun: dict[int, int] = {}  # How many tries, by job
        self._submissions: dict[int, int] = {}  # How often each job was given to the pool again
        self._points: list[Step] = []  # Their ids count down from -1.
        self._may_have_skipped = bool(done.left_out)
        self._background = BackgroundNotices(plan)
        self._unreported: list[Failure] | None = None  # Since `on_progress` was last called, if any job has ended
        self.jobs.add(self._new_jobs())
        kept = (
            (job.number + 1, folder.earlier_jobs.get(folder.earlier_log_name(job)))
            for job in (*done.jobs, *done.left_out)
        )
        restore(self._database, ((id, each) for id, each in kept if each))
        folder.earlier_jobs.clear()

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

    @property
    def limit(self) -> int | None:
        return self._limit

    def longest_sleep(self) -> float:
        return super().longest_sleep() or _LOOK_INTERVAL

    def note_changes(self, changes: Sequence[Change], serial: int) -> None:
        cancelled = (each.id for each in changes if each.state is JobState.CANCELLED)
        self._note_endings([Ending(id, 0, JobState.FAILED, JobCancelledError.reason) for id in cancelled])
        self._uncount([each.id for each in changes if each.state is JobState.WAITING and each.round])
        super().note_changes(changes, serial)

    def record(self, running: Sequence[Running], results: Sequence[Result], restarts: Sequence[Restart] = ()) -> None:
        if self._in_slurm_job:
            self._note_beginnings(running)
        super().record(running, results, restarts)
        if notice := self._background.notice({each.id for each in running}, self._taken):
            self.notify(notice)

    def close(self) -> None:
        """Remove the records of watched jobs, unless a resumed run will need them."""
        self._gates.close()
        self._commands.close()
        if not (
            (self.tally.unfinished or self.tally.failures or self._done.left_out)
            and any(job.lanes for job in self._plan.jobs)
        ):
            remove(self._watch_folder)

    async def record_history(self, records: Sequence[Record], tries: Sequence[Try]) -> None:
        self.measured += (each for each in tries if each.peak_gpu_memory is not None or each.remarks)
        self._folder.journal.append(records)
        await asyncio.to_thread(self._folder.journal.sync)

    def _new_jobs(self) -> list[NewJob]:
        """Return the plan as rows. A job that is done keeps its place in the order, as a clash may yet undo it."""
        new: list[NewJob] = []
        places: dict[Step, int] = {}  # In `new`
        for step in self._plan.steps:
            after = [places[earlier] for earlier in step.after if earlier in places]
            if type(step) is Step and not after:  # It has been reached, and a long loop has one for each pass.
                continue
            places[step] = len(new)
            if not isinstance(step, Job):
                self._points.append(step)
                new.append(NewJob(None, kind=CHECK if isinstance(step, Check) else "", after=after))
            elif step in self._done.jobs:
                log = self._folder.earlier_log_name(step)
                new.append(self._new_job(step)._replace(log=log, state=JobState.SUCCEEDED, after=after))
                if after:  # So that the order holds around it
                    places[step] = len(new)
                    self._points.append(Step())
                    new.append(NewJob(None, after=[*after, len(new) - 1]))
            elif step in self._done.left_out:
                state = JobState.FAILED if self._done.left_out[step] else JobState.CANCELLED
                log = self._folder.earlier_log_name(step) or self._folder.log_name(step)
                new.append(self._new_job(step)._replace(log=log, state=state))
            else:
                new.append(self._new_job(step)._replace(after=after))
        return new

    def _new_job(self, job: Job) -> NewJob:
        name = f"line {place(job.line, job.label)}"
        options = job.options
        details = {key: value for key, value in (("params", dict(job.params)), ("folder", job.shell.folder)) if value}
        log = self._folder.log_name(job)
        return NewJob(
            job.text, name, options.priority, self._context, details, options.resources, job.is_needed, log=log
        )

    def _pass_check(self, row: Row) -> str:
        check = self._points[-row.id - 1]
        assert isinstance(check, Check)
        if not (word := first_changed(check.looks)):
            return ""
        self._plan.spares += 1
        self._plan.add(check.spare)
        self.jobs.put_in_place_of_followers(row.id, self._new_job(check.spare), range(1, self._plan.size + 1))
        self.tally.total += 1
        self._tell(check.describe_change(word))
        return ""

    def _terms(self, row: Row) -> Terms:
        return self._terms_of(self._plan.jobs[row.id - 1])

    def _terms_of(self, job: Job) -> Terms:
        terms = job.terms(self._plan, self._watch_folder, _watch_key(job))
        variables = {**dict(job.options.request.env), **job.shell.env}
        return terms._replace(ports=claimed_ports(f"{job.set_up}\n{job.command}", job.shell.folder or ".", variables))

    def _job_of_key(self, key: str) -> tuple[int, Terms] | None:
        job = self._watched.get(key)
        return (job.number + 1, self._terms_of(job)) if job else None

    @cached_property
    def _watched(self) -> dict[str, Job]:
        return {_watch_key(job): job for job in self._plan.jobs if job.lanes}

    def _tell(self, text: str) -> None:
        self.tally.advice.append(text[0].upper() + text[1:] if text.startswith("line ") else text)
        self.notify(text)

    def _note_doomed(self, ids: Collection[int]) -> None:
        states = self.jobs.states(list(ids)) if ids else {}
        self._uncount([id for id in ids if states[id] is not JobState.CANCELLED])

    def _uncount(self, ids: Sequence[int]) -> None:
        """Take back the results of these jobs, which are to run again."""
        undone = []
        for id in ids:
            job = self._plan.jobs[id - 1]
            if job in self._done.left_out:
                del self._done.left_out[job]
                self.tally.total += 1
            if not (self._begun.get(id) == _ENDED or job in self._done.jobs):
                continue
            undone.append(job)
            failures = [each for each in self.tally.failures if each.number != job.number]
            if self._begun.pop(id, None) != _ENDED:
                self._done.jobs.remove(job)
                self.tally.skipped -= 1
            elif len(failures) == len(self.tally.failures):
                self.tally.succeeded -= 1
            self.tally.failures = failures
        self._may_have_skipped |= bool(ids)
        if undone:
            self._folder.journal.append({"event": UNDONE, "job": job.identity} for job in undone)

    def _item(self, row: Row) -> Item:
        job = self._plan.jobs[row.id - 1]
        self._submissions[row.id] = self._submissions.get(row.id, -1) + 1
        tries = max(row.tries, len(self._earlier_tries.get(job.identity, ())))
        priority = priority_with_progress(row.priority, job.earlier_in_pass)
        options = job.options.with_flags(json.loads(row.details).get("flags", {})) if row.round else job.options
        command = self._commands.of(job, options, tries)
        return Item(row.id, self._key(job), command, options, priority, row.round, tries, code=self._commands.code)

    def _key(self, job: Job) -> str:
        again = self._submissions.get(job.number + 1)
        return f"line-{job.line}-{self._id}{job.suffix}{f'~{again}' if again else ''}"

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
        is_stored = not (self._unstored.endings or self._unstored.reopened)
        if (self._may_have_skipped or self._plan.max_failures) and is_stored:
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


def _watch_key(job: Job) -> str:
    """Return a name that the job keeps in a resumed run, where it may have another number."""
    return hashlib.sha256(ascii(job.identity).encode()).hexdigest()[:20] if job.lanes else str(job.number + 1)
