"""Feeding a file's commands to a cluster, and recording how each ends."""

from __future__ import annotations

import asyncio
import os
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from distributed import Client, Future, as_completed

from gpulease._batch.folder import RunFolder
from gpulease._batch.journal import Record
from gpulease._batch.script import Block, Line, Script
from gpulease._core.book import Demand
from gpulease._core.errors import CommandFailedError, GPULeaseError, InputError
from gpulease._core.ledger import Ledger
from gpulease._runner.shell import TAIL_BYTES, ShellJob, describe_exit, last_lines
from gpulease._tasks.task import Task

# Dask gets a long file piece by piece, so that it starts at once and memory stays small.
_WINDOW, _PIECE = 10_000, 500
_SYNC_INTERVAL = 1
_SHOWN_LINES = 5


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

    @property
    def finished(self) -> int:
        return self.succeeded + len(self.failures)

    @property
    def left(self) -> int:
        return self.total - self.skipped - self.finished


def refuse_impossible(script: Script, ledger: Ledger) -> None:
    for block in script.blocks:
        if refusal := ledger.refusal(Demand(block.options.request)):
            raise InputError(f"{script.name}, line {block.directive or block.lines[0].number}: {refusal}")


class Run:
    def __init__(self, script: Script, folder: RunFolder) -> None:
        self._script, self._folder = script, folder
        lines = [line for block in script.blocks for line in block.lines]
        self.tally = Tally(len(lines), sum(map(folder.has_succeeded, lines)))
        self._lines: dict[Future[Any], Line] = {}
        self._synced = time.monotonic()

    def begin(self) -> None:
        self._folder.journal.append([{"event": "started", "time": time.time(), "file": self._script.name}])

    async def execute(self, client: Client, on_progress: Callable[[list[Failure]], None]) -> None:
        """Cancelling this leaves the commands running: close the client to end them."""
        completed = as_completed(loop=client.loop)
        pieces = self._pieces()
        try:
            while self.tally.left:
                while len(self._lines) < _WINDOW and (piece := next(pieces, None)):
                    completed.update(self._submit(client, *piece))
                    await asyncio.sleep(0)
                batch = [await anext(completed)]
                batch += completed.next_batch(block=False)
                on_progress(await self._record(batch))
        except asyncio.CancelledError:
            await self._record([future for future in self._lines if future.status == "finished"])
            raise
        finally:
            self._folder.journal.sync()

    def _pieces(self) -> Iterator[tuple[Block, list[Line]]]:
        for block in sorted(self._script.blocks, key=lambda block: -block.options.priority):
            lines = (line for line in block.lines if not self._folder.has_succeeded(line))
            while piece := list(islice(lines, _PIECE)):
                yield block, piece

    def _submit(self, client: Client, block: Block, lines: list[Line]) -> list[Future[Any]]:
        folder, options, cwd, token = self._folder, block.options, os.getcwd(), uuid.uuid4().hex
        futures: list[Future[Any]] = client.map(
            Task(ShellJob.__call__, options.task, is_command=True),
            [ShellJob(line.text, cwd=cwd, log=folder.log_path(line), lock_file=folder.lock_file) for line in lines],
            key=[f"line-{line.number}-{token}" for line in lines],
            retries=options.retries,
            priority=options.priority,
            pure=False,
        )
        self._lines.update(zip(futures, lines, strict=True))
        return futures

    async def _record(self, futures: list[Future[Any]]) -> list[Failure]:
        records: list[Record] = []
        failures = []
        for future in futures:
            line = self._lines[future]
            record = {"line": line.number, "command": line.text, "repeat": line.repeat, "time": time.time()}
            record |= {"event": "succeeded", "log": self._folder.log_name(line)}
            if future.status == "error":
                failures.append(self._failure(line, await future.exception()))
                record |= {"event": "failed", "reason": failures[-1].reason}
            elif future.status != "finished":
                raise GPULeaseError("The cluster has gone away.")
            records.append(record)
        self._folder.journal.append(records)
        for future in futures:
            del self._lines[future]
            future.release()
        self.tally.succeeded += len(futures) - len(failures)
        self.tally.failures += failures
        if time.monotonic() - self._synced > _SYNC_INTERVAL:
            await asyncio.to_thread(self._folder.journal.sync)
            self._synced = time.monotonic()
        return failures

    def _failure(self, line: Line, error: BaseException) -> Failure:
        reason = str(error).partition("\nIts last output:")[0].removeprefix("The command ") or repr(error)
        if isinstance(error, CommandFailedError) and "could not start" not in reason[:20]:
            reason = describe_exit(error.returncode)
        output = last_lines(_tail(self._folder.log_path(line)), _SHOWN_LINES)
        return Failure(line.number, line.text, reason, output, str(self._folder.path / self._folder.log_name(line)))


def _tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - TAIL_BYTES))
            return log.read(TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
