"""The queue's jobs, as the engine takes them."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import count, groupby
from typing import Any

from distributed import KilledWorker

from gpulease._host.child.shell import BatchJob, LogFullError, ShellCommand
from gpulease._host.child.submitter import Submitter
from gpulease._host.files.server import file_server
from gpulease._jobs.plan.feed import PIECE
from gpulease._jobs.plan.journal import Record
from gpulease._jobs.plan.options import CommandOptions
from gpulease._jobs.queue import home
from gpulease._jobs.queue.environment import for_other_hosts
from gpulease._jobs.run.engine import Item, JobCancelledError, Piece, Result, history_records, reason_of, with_lead
from gpulease._jobs.script.files import Check, Look
from gpulease._jobs.store import locks
from gpulease._jobs.store.database import FILE, StorageError
from gpulease._jobs.store.jobs import CHECK, Change, Ending, Running, State
from gpulease._model.errors import GPULeaseError, TaskCrashedError
from gpulease._model.tries import Try

_WINDOW = 1000  # Of each kind of request, so that many jobs of one kind hide none that fits an idle GPU
_MOST_CUT_OFF = 10  # Tries of one job, after which it is taken to be what kills the queue's processes
_ROOM_NEEDED = 1 << 20
_ROOM_POLL = 1


class Work:
    def __init__(self, queue: home.Queue, engine_id: str, *, remote: bool) -> None:
        self.jobs, self._database, self._folder = queue.jobs, queue.database, queue.folder
        self._engine_id, self._remote, self._serials = engine_id, remote, count()
        self._file = os.stat(queue.folder / FILE)
        self._taken: set[int] = set()  # Until their results are stored
        self._pieces: list[Piece] = []
        self._may_have_more = True
        self._running: Sequence[Running] = ()
        self._stored_running: Sequence[Running] = ()
        self._endings: list[Ending] = []  # These two are not stored yet.
        self._heard = 0
        self._is_full, self._next_look = False, 0.0
        self._cut_off: dict[int, int] = {}
        self._context: Callable[[int], tuple[dict[str, Any], CommandOptions]] = lru_cache(256)(self._read_context)

    def longest_grace(self, default: float) -> float:
        """Of the jobs that ran when the last engine ended."""
        graces = [default]
        for (context,) in self._database.rows("SELECT DISTINCT context FROM jobs WHERE tries AND ended IS NULL"):
            with suppress(GPULeaseError):  # Its job will fail with that.
                graces.append(self._context(context)[1].request.grace(default))
        return max(graces)

    @property
    def is_over(self) -> bool:
        try:
            is_gone = not os.path.samestat(self._file, os.stat(self._folder / FILE))
        except FileNotFoundError:
            is_gone = True
        return is_gone or not self._database.note(home.IS_WANTED)

    @property
    def is_paused(self) -> bool:
        return self._is_full or bool(self._database.note(home.IS_PAUSED))

    def hear(self, changes: Sequence[Change], serial: int) -> None:
        self._heard, self._may_have_more = serial, True

    def take(self) -> Piece | None:
        if self._may_have_more and not (self._pieces or self._is_full):
            self._may_have_more = False
            self._pieces = self._next_pieces()[::-1]
        return self._pieces.pop() if self._pieces else None

    def record(self, running: Sequence[Running], results: Sequence[Result]) -> None:
        self._running = running
        self._endings += map(self._ending, results)
        if self._is_full and not self._has_room():
            return
        if not (self._endings or self._heard or self._is_full or running != self._stored_running):
            return
        try:
            with self._database.transaction():
                self.jobs.record(running, self._endings)
                self.jobs.forget_changes(self._heard)
        except StorageError:
            self._is_full = True
            return
        self._taken.difference_update(ending.id for ending in self._endings)
        self._stored_running, self._endings, self._heard = running, [], 0
        self._is_full, self._may_have_more = False, True

    async def record_history(self, gpus: Sequence[Record], tries: Sequence[Try]) -> None:
        # A GPU's record must outlast `queue clear`, and is the same however often it comes.
        records = history_records(gpus, tries)
        rows = ((record.get("end", float("inf")), json.dumps(record)) for record in records)
        try:
            with self._database.transaction():
                self._database.many("INSERT INTO history VALUES (?, ?)", rows)
        except StorageError:
            self._is_full = True

    def _ending(self, result: Result) -> Ending:
        item, error, ran = result
        state = State.FAILED if error else State.SUCCEEDED
        if isinstance(error, LogFullError):
            state, self._is_full, self._next_look = State.WAITING, True, time.monotonic() + _ROOM_POLL
        elif isinstance(error, JobCancelledError):
            state = State.WAITING  # Whoever cancelled it has written that.
        elif isinstance(error, TaskCrashedError | KilledWorker):  # A process of ours was killed, and not the command.
            self._cut_off[item.id] = times = self._cut_off.get(item.id, 0) + 1
            state = State.WAITING if times < _MOST_CUT_OFF else State.FAILED
        return Ending(item.id, item.round, state, reason_of(error) if error else "", item.earlier_tries + 1, ran)

    def _has_room(self) -> bool:
        """Tried out, because a quota shows in no figure."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look, trial = time.monotonic() + _ROOM_POLL, self._folder / "trial"
        try:
            trial.write_bytes(bytes(_ROOM_NEEDED))
        except OSError:
            return False
        finally:
            trial.unlink(missing_ok=True)
        return True

    def _take_ready(self) -> list[int]:
        database, kind, ready = self._database, "", list[int]()
        busy = self._taken | {each.id for each in self._running}  # A cancelled job's processes may still be there.
        while kind := database.value("SELECT min(kind) FROM jobs WHERE is_ready AND kind > ?", kind):
            query = "SELECT id FROM jobs WHERE is_ready AND kind = ? ORDER BY priority DESC, id LIMIT ?"
            ready += (id for (id,) in database.rows(query, kind, _WINDOW) if id not in busy)
        self._taken.update(ready)
        return ready

    def _next_pieces(self) -> list[Piece]:
        rows = self._database.rows(
            "SELECT id, round, tries, kind, context, priority, log, details FROM jobs "
            "WHERE id IN (SELECT value FROM json_each(?)) ORDER BY priority DESC, id",
            json.dumps(self._take_ready()),
        )
        found = []
        for id, round, tries, kind, context, priority, log, text in rows:
            details = json.loads(text)
            try:
                if kind == CHECK:
                    objection = _objection(details)
                    self._endings.append(Ending(id, round, State.FAILED if objection else State.SUCCEEDED, objection))
                    continue
                submitted, options = self._context(context)
            except GPULeaseError as error:
                self._endings.append(Ending(id, round, State.FAILED, f"could not start: {error}"))
                continue
            command = self._command(id, tries, str(self._folder / log), details, submitted, options)
            item = Item(id, f"job-{id}-{self._engine_id}-{next(self._serials)}", command, round, tries)
            found.append((options, with_lead(priority, details.get("lead", 0)), item))
        pieces: list[Piece] = []
        for (options, priority), alike in groupby(found, lambda each: each[:2]):
            items = [item for _, _, item in alike]
            pieces += (Piece(options, priority, items[at : at + PIECE]) for at in range(0, len(items), PIECE))
        return pieces

    def _read_context(self, id: int) -> tuple[dict[str, Any], CommandOptions]:
        context = json.loads(self._database.value("SELECT value FROM contexts WHERE id = ?", id))
        return context, CommandOptions(context["flags"], folder=context["folder"])

    def _command(
        self, id: int, tries: int, log: str, details: dict[str, Any], context: dict[str, Any], options: CommandOptions
    ) -> ShellCommand:
        environ = for_other_hosts(context["environ"]) if self._remote else context["environ"]
        environ = environ | {home.MARK: str(self._folder), "GPULEASE_JOB_ID": str(id)}
        submitter = Submitter(environ, context["umask"], is_here=not self._remote)
        shipment = options.shipment._replace(log=log if self._remote else None)
        return ShellCommand(
            details["command"],
            details.get("env", {}),
            cwd=details.get("folder") or (None if self._remote else context["folder"]),
            caller_cwd=context["folder"],
            log=None if self._remote else log,
            lock_file=str(self._folder / locks.FILE),
            shipment=file_server.sign(shipment) if self._remote or options.moves_files else None,
            batch=BatchJob(details.get("text"), details.get("script"), details.get("set_up", ""), submitter, tries),
        )


def _objection(details: dict[str, Any]) -> str:
    check = Check(where=details["where"], word=details["word"], path=details["path"], look=Look[details["look"]])
    if json.dumps(check.state()) == json.dumps(details["seen"]):
        return ""
    return f"{check.where} looked at {check.word} when it was submitted, and that has changed since"
