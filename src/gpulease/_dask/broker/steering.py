"""What a client may do with its tasks beyond what Dask offers: hold them back, reorder or end them, see which run."""

import asyncio
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpulease._dask.broker.clock import now_ms, unix_time
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LeaseTable
from gpulease._model.messages import Question, Reprioritise

_LONGEST_WAIT = 5


class Steering:
    def __init__(self, dask: DaskScheduler, table: LeaseTable, changed: Callable[[], None]) -> None:
        self._dask, self._table, self._changed = dask, table, changed
        self._news = asyncio.Event()
        dask.answer({Question.PAUSE: self._pause, Question.PRIORITY: self._set_priority})
        dask.answer({Question.RUNNING: self._running, Question.RAN: self._ran})
        dask.answer({Question.REACHED: self._reached, Question.CANCEL_ALL: self._cancel_all})

    def note_decision(self) -> None:
        self._news.set()

    def _pause(self, client: str, paused: bool) -> bool:
        """None of its tasks starts meanwhile."""
        table = self._table
        (table.paused.add if paused else table.paused.discard)(client)
        for key in [*table.ledger.waiting.tickets, *table.resting]:
            if table.tasks[key].owner == client:
                table.enqueue(table.tasks[key], now_ms())
        self._changed()
        return paused

    def _set_priority(self, key: Hashable, priority: float) -> bool:
        """False if the task has not arrived yet."""
        if not (task := self._table.tasks.get(key)):
            return False
        task.order = (-priority, *task.order[1:])
        if key in self._table.ledger.waiting.tickets:
            self._table.enqueue(task, now_ms())
        for number in task.leases:
            self._dask.send(self._table.leases[number].grant.worker, Reprioritise(number, priority))
        self._changed()
        return True

    async def _running(self, client: str, known: Sequence[int]) -> Mapping[str, Any]:
        """Its leases, once they differ from those `known`. Each has a key, a start, places and restarts."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT):
                while sorted(self._leases_of(client)) == sorted(known):
                    self._news.clear()
                    await self._news.wait()
        return {"leases": [(number, *each) for number, each in self._leases_of(client).items()]}

    def _ran(self, keys: Sequence[Hashable]) -> list[tuple[float, Sequence[str]] | None]:
        """When and where the last try of each began."""
        tasks = map(self._table.tasks.get, keys)
        return [(task.began, task.places) if task and task.began else None for task in tasks]

    def _reached(self, keys: Sequence[Hashable]) -> dict[str, Any]:
        """How far these batches have got, where that is known, how many of them have a lease, and how many tasks do."""
        tasks = map(self._table.tasks.get, keys)
        leased = {lease.task.key for lease in self._table.leases.values()}.intersection(keys)
        counts = [task and task.reached for task in tasks]
        return {"counts": counts, "leased": len(leased), "running": len(self._table.occupants())}

    def _cancel_all(self, client: str) -> list[Hashable]:
        own = [key for key, task in self._table.tasks.items() if task.owner == client]
        unfinished = [key for key in own if self._dask.task(key).state in ("waiting", "no-worker", "processing")]
        self._dask.cancel(unfinished, client)
        return unfinished

    def _leases_of(self, client: str) -> dict[int, tuple[Hashable, float, Sequence[str], int]]:
        bookings = self._table.ledger.bookings
        leases = ((lease.grant.lease, lease) for lease in self._table.occupants() if lease.owner == client)
        return {n: (each.task.key, unix_time(bookings[n].since), each.task.places, each.restarts) for n, each in leases}
