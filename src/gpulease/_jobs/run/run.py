"""A run: the jobs of one plan, and the record of how each ends."""

from __future__ import annotations

import asyncio
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from distributed import Client

from gpulease._host.child.shell import ShellCommand, last_lines, read_tail
from gpulease._host.files.server import file_server
from gpulease._jobs.plan.feed import Feed
from gpulease._jobs.plan.journal import Record
from gpulease._jobs.plan.plan import Job, Plan, place
from gpulease._jobs.run.engine import (
    Engine,
    Item,
    JobCancelledError,
    Piece,
    Result,
    history_records,
    reason_of,
    with_lead,
)
from gpulease._jobs.run.folder import RunFolder
from gpulease._jobs.run.resume import to_do, unfinished_tries
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import Change, Ending, NewJob, Running, State
from gpulease._model.job_end import too_many_ends
from gpulease._model.tries import Try
from gpulease._report.advice import advise

_SHOWN_LINES = 5
_LISTING_INTERVAL = 0.05
_ENDED = sys.maxsize  # In place of a count of tries


class Failure(NamedTuple):
    line: int
    number: int  # Of the job
    label: str
    command: str
    reason: str
    output: str
    log: str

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


class Run:
    def __init__(self, plan: Plan, feed: Feed, folder: RunFolder, *, remote: bool, in_slurm_job: bool = False) -> None:
        """`remote`: the workers may not see this disk, so logs must travel."""
        self._in_slurm_job, self._earlier_tries = in_slurm_job, unfinished_tries(folder.journal.records)
        self._begun: dict[int, int] = {}  # How many tries, by job
        self._plan, self._feed, self._folder, self._remote = plan, feed, folder, remote
        self.tally = Tally(len(plan.jobs), len(feed.done_earlier), feed.not_run)
        self.engine, self.jobs, self.is_paused = Engine(folder.path), folder.jobs, False
        self._changed: dict[int, Change] = {}  # By people, before Dask had the job
        self._running: Sequence[Running] = ()
        self._endings: list[Ending] = []  # Not yet in `jobs`
        self._next_listing = 0.0
        self._measured: list[Try] = []
        self.jobs.add(list(map(self._listed, plan.jobs)))

    def begin(self) -> None:
        continued = sorted({(job.line, job.last_line) for job in self._plan.jobs if job.last_line > job.line})
        record: Record = {"event": "started", "time": time.time(), "file": self._plan.name}
        if jobs := to_do(self._plan, self._feed):
            record["to_do"] = jobs
        self._folder.journal.append([record | {"run": self.engine.id, "continued": continued}])

    async def execute(
        self, client: Client, on_progress: Callable[[list[Failure]], None], show: Callable[[str], None]
    ) -> None:
        """`show` gets what a script's own progress lines print.

        Cancelling this leaves the commands running: close the client to end them.
        """
        self._on_progress, self._show = on_progress, show
        try:
            await self.engine.execute(client, self)
        finally:
            self.tally.advice = advise(self._measured)
            self._list([])
            self._folder.journal.sync()

    @property
    def has_begun_any(self) -> bool:
        return bool(self._begun)

    def fail_overdue(self, most_ends: int) -> bool:
        """The run's own Slurm job has ended. Returns whether a command has outlasted too many."""
        results = []
        for id in [id for id, tries in self._begun.items() if tries != _ENDED]:
            job = self._plan.jobs[id - 1]
            if (count := len(set(self._earlier_tries.get(job.identity, ()))) + 1) >= most_ends:
                results.append(Result(self._item(job), too_many_ends("The command", count)))
        if results:
            self._note_results(results)
            self._list([])
        return bool(results)

    # For the engine

    @property
    def is_over(self) -> bool:
        return not self.tally.left

    def hear(self, changes: Sequence[Change], serial: int) -> None:
        for change in changes:
            self._changed[change.id] = change
            self._feed.single_out(self._plan.jobs[change.id - 1])
        if serial:
            with suppress(StorageError):
                self.jobs.forget_changes(serial)

    def take(self) -> Piece | None:
        while jobs := self._feed.take():
            items, change = list(map(self._item, jobs)), self._changed.get(jobs[0].number + 1)
            if not change or change.state is not State.CANCELLED:
                priority = change.priority if change else jobs[0].options.priority
                return Piece(jobs[0].options, with_lead(priority, jobs[0].lead), items)
            self._note_results([Result(items[0], JobCancelledError())])
        return None

    def record(self, running: Sequence[Running], results: Sequence[Result]) -> None:
        if self._in_slurm_job:
            self._note_beginnings(running)
        if results:
            self._note_results(results)
        has_news = self._endings or self._feed.passed_over or running != self._running
        if has_news and time.monotonic() >= self._next_listing:
            self._list(running)

    async def record_history(self, gpus: Sequence[Record], tries: Sequence[Try]) -> None:
        self._measured += (each for each in tries if each.peak_gpu_memory is not None or each.remarks)
        self._folder.journal.append(history_records(gpus, tries))
        await asyncio.to_thread(self._folder.journal.sync)

    def _note_beginnings(self, running: Sequence[Running]) -> None:
        """At once, because Slurm may kill this process before it hears of the job's end."""
        new = [each for each in running if each.tries > self._begun.get(each.id, 0)]
        self._begun |= {each.id: each.tries for each in new}
        if identities := [self._plan.jobs[each.id - 1].identity for each in new]:
            self._folder.journal.append({"event": "began", "job": each, "run": self.engine.id} for each in identities)

    def _listed(self, job: Job) -> NewJob:
        name, priority = f"line {place(job.line, job.label)}", job.options.priority
        if job in self._feed.done_earlier:
            return NewJob(job.text, name, priority, log=self._folder.earlier_log_name(job), state=State.SUCCEEDED)
        return NewJob(job.text, name, priority, log=self._folder.log_name(job))

    def _list(self, running: Sequence[Running]) -> None:
        why = "a job before it did not succeed"
        while self._feed.passed_over:
            self._endings.append(Ending(self._feed.passed_over.pop().number + 1, 0, State.SKIPPED, why))
        with suppress(StorageError):  # The journal is the record, and reports a full disk.
            self.jobs.record(running, self._endings)
            self._running, self._endings = running, []
        self._next_listing = time.monotonic() + _LISTING_INTERVAL

    def _item(self, job: Job) -> Item:
        key, tries = f"line-{job.line}-{self.engine.id}{job.suffix}", len(self._earlier_tries.get(job.identity, ()))
        return Item(job.number + 1, key, self._command(job, tries), earlier_tries=tries)

    def _command(self, job: Job, earlier_tries: int) -> ShellCommand:
        command, log, shipment = job.to_run(earlier_tries), self._folder.log_path(job), job.options.shipment
        lock_file = self._folder.lock_file  # On a shared disk, a resumed run then waits for what is left of this one.
        if self._remote:
            with_log = file_server.sign(shipment._replace(log=log))
            return replace(command, caller_cwd=os.getcwd(), lock_file=lock_file, shipment=with_log)
        signed = file_server.sign(shipment) if job.options.moves_files else None
        cwd = command.cwd or os.getcwd()
        return replace(command, cwd=cwd, log=log, lock_file=lock_file, shipment=signed)

    def _note_results(self, results: Sequence[Result]) -> None:
        records: dict[Job, Record] = {}
        failures = []
        for item, error, _ in results:
            job, self._begun[item.id] = self._plan.jobs[item.id - 1], _ENDED
            if self._plan.is_script and job.is_progress and not job.label:
                self._show(read_tail(self._folder.log_path(job)))
            record: Record = {"line": job.line, "command": job.text, "repeat": job.repeat, "time": time.time()}
            record |= {"event": "succeeded", "log": self._folder.log_name(job)}
            record |= {"key": item.key} | {
                name: value for name, value in (("env", job.digest), ("pass", job.label)) if value
            }
            if error:
                failures.append(self._failure(job, error))
                record |= {"event": "failed", "reason": failures[-1].reason}
            records[job] = record
        self._folder.journal.append(records.values())
        for (job, record), result in zip(records.items(), results, strict=True):
            self._feed.ended(job, succeeded=record["event"] == "succeeded")
            reason = record.get("reason", "")
            self._endings.append(Ending(job.number + 1, 0, State(record["event"]), reason, 1, result.ran))
        self.tally.succeeded += len(records) - len(failures)
        self.tally.failures += failures
        self.tally.not_run = self._feed.not_run
        self._on_progress(failures)

    def _failure(self, job: Job, error: BaseException) -> Failure:
        output = last_lines(read_tail(self._folder.log_path(job)), _SHOWN_LINES)
        log = str(self._folder.path / self._folder.log_name(job))
        return Failure(job.line, job.number, job.label, job.text, reason_of(error), output, log)
