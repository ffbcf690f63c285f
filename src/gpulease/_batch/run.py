"""Feeding a file's commands to a cluster, and recording how each ends."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from distributed import Client, Future, as_completed

from gpulease._batch.folder import CLUSTER_FILE, RunFolder
from gpulease._batch.journal import Record
from gpulease._batch.script import Block, Line, Script
from gpulease._child.shell import ShellCommand, last_lines, read_tail
from gpulease._client.cluster_file import ClusterFile
from gpulease._dask.client import ask
from gpulease._files.server import file_server
from gpulease._files.shipment import Shipment
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.records import Demand
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.messages import Question
from gpulease._model.tries import Try
from gpulease._report.advice import advise

# Dask gets a long file piece by piece, so that it starts at once and memory stays small.
_WINDOW, _PIECE = 10_000, 500
_SYNC_INTERVAL = 1
_SHOWN_LINES = 5
_PARTING_PATIENCE = 5


class Failure(NamedTuple):
    line: int
    command: str
    reason: str
    output: str
    log: str


@dataclass
class Tally:
    total: int
    skipped: int
    succeeded: int = 0
    failures: list[Failure] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def finished(self) -> int:
        return self.succeeded + len(self.failures)

    @property
    def left(self) -> int:
        return self.total - self.skipped - self.finished


def refuse_impossible(script: Script, ledger: Ledger) -> None:
    for block in script.blocks:
        if refusal := ledger.refusal(Demand(block.options.task._request, roles=block.options.task._roles)):
            raise InputError(f"{script.name}, line {block.directive or block.lines[0].number}: {refusal}")


class Run:
    def __init__(self, script: Script, folder: RunFolder, *, remote: bool) -> None:
        """`remote`: the workers may not see this disk, so logs must travel."""
        self._script, self._folder, self._remote = script, folder, remote
        lines = [line for block in script.blocks for line in block.lines]
        self.tally = Tally(len(lines), sum(map(folder.has_succeeded, lines)))
        self._lines: dict[Future[Any], Line] = {}
        self.lost_cluster = False  # Then nobody knows which of its commands had started.
        self._id = uuid.uuid4().hex  # In its keys, because other runs may share the cluster
        self._serial = 0  # Of the scheduler's history, as far as it is in the journal
        self._next_sync = 0.0
        self._gpus: set[str] = set()
        self._measured: list[Try] = []

    def begin(self) -> None:
        lines = (line for block in self._script.blocks for line in block.lines if "\n" in line.text)
        continued = [(line.number, line.number + line.text.count("\n")) for line in lines]
        record = {"event": "started", "time": time.time(), "file": self._script.name}
        self._folder.journal.append([record | {"run": self._id, "continued": continued}])

    async def execute(self, client: Client, on_progress: Callable[[list[Failure]], None]) -> None:
        """Cancelling this leaves the commands running: close the client to end them."""
        completed = as_completed(loop=client.loop)
        pieces = self._pieces()
        path = self._folder.path / CLUSTER_FILE
        found = ClusterFile.of(client.scheduler_info()["address"], client.security)
        with suppress(InputError):  # Only `gpulease status` needs it, and the journal reports a full disk.
            found.write(path)
        try:
            while self.tally.left:
                while len(self._lines) < _WINDOW and (piece := next(pieces, None)):
                    completed.update(self._submit(client, *piece))
                    await asyncio.sleep(0)
                batch = [await anext(completed)]
                batch += completed.next_batch(block=False)
                on_progress(await self._record(batch))
                if time.monotonic() >= self._next_sync or not self.tally.left:
                    await self._record_history(client)
        except asyncio.CancelledError:
            await self._record([future for future in self._lines if future.status == "finished"])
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

    def _pieces(self) -> Iterator[tuple[Block, list[Line]]]:
        for block in sorted(self._script.blocks, key=lambda block: -block.options.priority):
            lines = (line for line in block.lines if not self._folder.has_succeeded(line))
            while piece := list(islice(lines, _PIECE)):
                yield block, piece

    def _submit(self, client: Client, block: Block, lines: list[Line]) -> list[Future[Any]]:
        options = block.options
        futures: list[Future[Any]] = client.map(
            options.task,
            [self._command(line, options.shipment) for line in lines],
            key=[f"line-{line.number}-{self._id}" for line in lines],
            retries=options.retries,
            priority=options.priority,
            pure=False,
        )
        self._lines.update(zip(futures, lines, strict=True))
        return futures

    def _command(self, line: Line, shipment: Shipment) -> ShellCommand:
        log = self._folder.log_path(line)
        if self._remote:
            return ShellCommand(
                line.text, caller_cwd=os.getcwd(), shipment=file_server.sign(shipment._replace(log=log))
            )
        signed = file_server.sign(shipment) if shipment.inputs or shipment.outputs else None
        return ShellCommand(line.text, cwd=os.getcwd(), log=log, lock_file=self._folder.lock_file, shipment=signed)

    async def _record(self, futures: list[Future[Any]]) -> list[Failure]:
        records: list[Record] = []
        failures, lost = [], None
        for future in futures:
            line = self._lines[future]
            record = {"line": line.number, "command": line.text, "repeat": line.repeat, "time": time.time()}
            record |= {"event": "succeeded", "log": self._folder.log_name(line)}
            record |= {"env": line.env} if line.env else {}
            if future.status == "error":
                if isinstance(error := await future.exception(), ClusterError):
                    lost = error  # No fault of this line's
                    continue
                failures.append(self._failure(line, error))
                record |= {"event": "failed", "reason": failures[-1].reason}
            elif future.status != "finished":
                lost = ClusterError("The cluster has gone away.")
                continue
            records.append(record)
        self._folder.journal.append(records)
        for future in futures:
            del self._lines[future]
            future.release()
        self.tally.succeeded += len(records) - len(failures)
        self.tally.failures += failures
        if lost:
            raise lost
        return failures

    def _failure(self, line: Line, error: BaseException) -> Failure:
        reason = (error.reason if isinstance(error, GPULeaseError) else "") or str(error) or repr(error)
        output = last_lines(read_tail(self._folder.log_path(line)), _SHOWN_LINES)
        return Failure(line.number, line.text, reason, output, str(self._folder.path / self._folder.log_name(line)))
