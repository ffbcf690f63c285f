"""Feeding a file's commands to a cluster, and recording how each ends."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from distributed import Client, Future, as_completed

from gpulease._batch.feed import PIECE, Feed
from gpulease._batch.folder import CLUSTER_FILE, RunFolder
from gpulease._batch.journal import Record
from gpulease._batch.plan import Job, Plan, place
from gpulease._batch.resume import to_do
from gpulease._child.shell import ShellCommand, last_lines, read_tail
from gpulease._client.cluster_file import ClusterFile
from gpulease._dask.client import ask
from gpulease._files.server import file_server
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.messages import Question
from gpulease._model.tries import Try
from gpulease._report.advice import advise

_TIME_TO_START = 0.03  # For one piece, before the next keeps the event loop busy
_SYNC_INTERVAL = 1
_SHOWN_LINES = 5
_PARTING_PATIENCE = 5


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


def refuse_impossible(plan: Plan, ledger: Ledger) -> None:
    for options, job in plan.options().items():
        if refusal := ledger.refusal(options.demand):
            raise plan.error(options.line or job.line, refusal)


class Run:
    def __init__(self, plan: Plan, feed: Feed, folder: RunFolder, *, remote: bool) -> None:
        """`remote`: the workers may not see this disk, so logs must travel."""
        self._plan, self._feed, self._folder, self._remote = plan, feed, folder, remote
        self.tally = Tally(len(plan.jobs), len(feed.done_earlier), feed.not_run)
        self._jobs: dict[Future[Any], Job] = {}
        self.lost_cluster = False  # Then nobody knows which of its commands had started.
        self._id = uuid.uuid4().hex  # In its keys, because other runs may share the cluster
        self._serial = 0  # Of the scheduler's history, as far as it is in the journal
        self._next_sync = 0.0
        self._gpus: set[str] = set()
        self._measured: list[Try] = []

    def begin(self) -> None:
        continued = sorted({(job.line, job.last_line) for job in self._plan.jobs if job.last_line > job.line})
        record: Record = {"event": "started", "time": time.time(), "file": self._plan.name}
        if jobs := to_do(self._plan, self._feed):
            record["to_do"] = jobs
        self._folder.journal.append([record | {"run": self._id, "continued": continued}])

    async def execute(
        self, client: Client, on_progress: Callable[[list[Failure]], None], show: Callable[[str], None]
    ) -> None:
        """`show` gets what a script's own progress lines print.

        Cancelling this leaves the commands running: close the client to end them.
        """
        completed = as_completed(loop=client.loop)
        path = self._folder.path / CLUSTER_FILE
        found = ClusterFile.of(client.scheduler_info()["address"], client.security)
        with suppress(InputError):  # Only `gpulease status` needs it, and the journal reports a full disk.
            found.write(path)
        try:
            while self.tally.left:
                while jobs := self._feed.take():
                    completed.update(self._submit(client, jobs))
                    await asyncio.sleep(_TIME_TO_START if len(jobs) == PIECE else 0)
                batch = [await anext(completed)]
                batch += completed.next_batch(block=False)
                for job in map(self._jobs.__getitem__, batch):
                    if self._plan.is_script and job.is_progress and not job.label:
                        show(read_tail(self._folder.log_path(job)))
                on_progress(await self._record(batch))
                if time.monotonic() >= self._next_sync or not self.tally.left:
                    await self._record_history(client)
        except asyncio.CancelledError:
            await self._record([future for future in self._jobs if future.status == "finished"])
            with suppress(OSError):  # A timeout too: the scheduler may be frozen.
                await asyncio.wait_for(self._record_history(client, stopping=True), _PARTING_PATIENCE)
            raise
        except (OSError, RuntimeError, ClusterError):
            self.lost_cluster = client.status != "running"
            if lost := getattr(client, "lost_contact", None):
                raise lost from None
            raise
        finally:
            found.remove(path)
            self.tally.advice = advise(self._measured)
            self._folder.journal.sync()

    async def _record_history(self, client: Client, *, stopping: bool = False) -> None:
        history = await ask(client, Question.HISTORY, after=self._serial, client=client.id, running=stopping)
        self._serial, tries = history["serial"], [Try(*each) for each in history["tries"]]
        tries = [each._replace(result="stopped") if each.result == "running" else each for each in tries]
        gpus = [gpu for gpu in history["gpus"] if gpu["uuid"] not in self._gpus]
        self._gpus.update(gpu["uuid"] for gpu in gpus)
        self._measured += (each for each in tries if each.peak_gpu_memory is not None)
        records: list[Record] = [{"event": "gpu", "gpu": gpu} for gpu in gpus]
        records += ({"event": "tried", **each.to_record(), "detail": ""} for each in tries)
        self._folder.journal.append(records)
        await asyncio.to_thread(self._folder.journal.sync)
        self._next_sync = time.monotonic() + _SYNC_INTERVAL

    def _submit(self, client: Client, jobs: list[Job]) -> list[Future[Any]]:
        options, lead = jobs[0].options, jobs[0].lead
        # A pass that has begun is finished first, so that its results come early and its files go.
        priority: Any = options.priority + lead / (lead + 1) if lead else options.priority
        futures: list[Future[Any]] = client.map(
            options.task,
            list(map(self._command, jobs)),
            key=[f"line-{job.line}-{self._id}{job.suffix}" for job in jobs],
            retries=options.retries,
            priority=priority,
            pure=False,
        )
        self._jobs.update(zip(futures, jobs, strict=True))
        return futures

    def _command(self, job: Job) -> ShellCommand:
        command, log, shipment = job.to_run(), self._folder.log_path(job), job.options.shipment
        if self._remote:
            return replace(command, caller_cwd=os.getcwd(), shipment=file_server.sign(shipment._replace(log=log)))
        signed = file_server.sign(shipment) if job.options.moves_files else None
        cwd = command.cwd or os.getcwd()
        return replace(command, cwd=cwd, log=log, lock_file=self._folder.lock_file, shipment=signed)

    async def _record(self, futures: list[Future[Any]]) -> list[Failure]:
        records: dict[Job, Record] = {}
        failures, lost = [], None
        for future in futures:
            job = self._jobs[future]
            record = {"line": job.line, "command": job.text, "repeat": job.repeat, "time": time.time()}
            record |= {"event": "succeeded", "log": self._folder.log_name(job)}
            record |= {name: value for name, value in (("env", job.digest), ("pass", job.label)) if value}
            if future.status == "error":
                if isinstance(error := await future.exception(), ClusterError):
                    lost = error  # No fault of this job's
                    continue
                failures.append(self._failure(job, error))
                record |= {"event": "failed", "reason": failures[-1].reason}
            elif future.status != "finished":
                lost = ClusterError("The cluster has gone away.")
                continue
            records[job] = record
        self._folder.journal.append(records.values())
        for future in futures:
            del self._jobs[future]
            future.release()
        for job, record in records.items():
            self._feed.ended(job, succeeded=record["event"] == "succeeded")
        self.tally.succeeded += len(records) - len(failures)
        self.tally.failures += failures
        self.tally.not_run = self._feed.not_run
        if lost:
            raise lost
        return failures

    def _failure(self, job: Job, error: BaseException) -> Failure:
        reason = (error.reason if isinstance(error, GPULeaseError) else "") or str(error) or repr(error)
        output = last_lines(read_tail(self._folder.log_path(job)), _SHOWN_LINES)
        log = str(self._folder.path / self._folder.log_name(job))
        return Failure(job.line, job.number, job.label, job.text, reason, output, log)
