"""What tasks have printed, within a limit for each and one for all."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._host.child.lines import labelled
from gpulease._host.child.log import NEXT_TRY
from gpulease._host.child.shell import TAIL_BYTES, last_lines
from gpulease._ledger.leases import LeaseTable, TaskRecord
from gpulease._model.messages import KEPT_OUTPUT, Printed, Question
from gpulease._model.text import without_colour

_KEPT_IN_ALL = 64 << 20
_OVERHEAD = 1000  # Bytes for each task
_MOST_FORGOTTEN = 1000  # Tasks whose output is kept although Dask no longer knows them
_LONGEST_WAIT = 5
_POLL = 0.05
_MOST_SHOWN = 64
_LINES_SHOWN = 5


@dataclass
class _Output:
    restarts: int  # Of the try that printed last
    end: int  # How many bytes it has printed, with those that are no longer here
    lines: bytearray = field(default_factory=bytearray)
    unfinished: dict[int, bytes] = field(default_factory=dict)  # By lease

    def rest(self) -> bytes:
        return b"\n".join(filter(None, self.unfinished.values()))


class Outputs:
    def __init__(self, dask: DaskScheduler, table: LeaseTable) -> None:
        self._dask = dask
        self._table = table
        # By key, so that what a cancelled task has printed outlives it
        self._kept: LRUCache[Hashable, _Output] = LRUCache(_KEPT_IN_ALL, lambda each: len(each.lines) + _OVERHEAD)
        self._next_pruning = 2 * _MOST_FORGOTTEN
        dask.answer({Question.LOGS: self._read})

    def forget(self, key: Hashable) -> None:
        self._kept.pop(key, None)

    def add(self, printed: Printed) -> None:
        if not (lease := self._table.leases.get(printed.lease)):
            return
        task = lease.task
        if self._table.tasks.get(task.key, task) is not task:  # Its key has been submitted anew.
            return
        output = self._kept.get(task.key) or _Output(lease.restarts, task.printed)
        lines = labelled(printed.lines, printed.label)
        if lease.restarts > output.restarts:
            output.restarts = lease.restarts
            output.unfinished = {}
            lines = NEXT_TRY.lstrip() + lines
        if printed.follows_gap:
            output.lines.clear()
            output.end += 1
        output.lines += lines
        output.end = task.printed = output.end + len(lines)
        del output.lines[:-KEPT_OUTPUT]
        output.unfinished[printed.lease] = labelled(printed.unfinished, printed.label)
        self._kept[task.key] = output
        if len(self._kept) >= self._next_pruning:
            self._prune()

    def _prune(self) -> None:
        wanted = {lease.task.key for lease in self._table.leases.values()}
        forgotten = [key for key in self._kept if key not in self._table.tasks and key not in wanted]
        for key in forgotten[:-_MOST_FORGOTTEN]:
            del self._kept[key]
        self._next_pruning = 2 * max(_MOST_FORGOTTEN, len(self._kept))

    def of_running_tasks(self) -> list[dict[str, Any]]:
        """Return the end of each running task's output."""
        places: dict[TaskRecord, list[str]] = {}
        for lease in self._table.occupants():
            places.setdefault(lease.task, []).extend(lease.places())
        rows = []
        for task in [task for task in places if task.key in self._kept][:_MOST_SHOWN]:
            output = self._kept[task.key]
            text = without_colour((output.lines[-TAIL_BYTES:] + output.rest()).decode(errors="replace"))
            rows.append({"name": task.title, "gpus": places[task], "output": last_lines(text, _LINES_SHOWN)})
        return rows

    async def _read(self, key: Hashable, offset: int, wait: bool) -> dict[str, Any]:
        """Return a task's output from `offset` on. With `wait`, first wait for more, or for the task's end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                while wait and self._output_of(key).end == offset and self._state_of(key) == "unfinished":
                    await asyncio.sleep(_POLL)
        output = self._output_of(key)
        new = output.end - offset
        return {
            "lines": bytes(output.lines[-new:]) if new > 0 else b"",
            "unfinished": output.rest(),
            "offset": output.end,
            "follows_gap": new > len(output.lines),
            "state": self._state_of(key),
        }

    def _output_of(self, key: Hashable) -> _Output:
        task = self._table.tasks.get(key)
        return self._kept.get(key) or _Output(0, task.printed if task else 0)

    def _state_of(self, key: Hashable) -> str:
        if any(lease.task.key == key for lease in self._table.leases.values()):  # Perhaps in its grace
            return "unfinished"
        if key not in self._dask.task_keys():
            return "unknown"
        if key not in self._table.tasks:
            return "ordinary"
        return "ended" if self._dask.task(key).state in ("memory", "erred") else "unfinished"
