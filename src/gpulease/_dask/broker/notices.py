"""Telling clients, once, that their tasks wait for anything but their turn, or leave their GPUs unused."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from cachetools import FIFOCache

from gpulease._dask.broker.clock import now_ms
from gpulease._dask.broker.forgotten import Interruptions, held_by_earlier_clusters, held_by_own_processes
from gpulease._dask.private.notebooks import in_notebook
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LeaseTable
from gpulease._ledger.records import Demand
from gpulease._ledger.tasks import TaskRecord
from gpulease._model.request import ALL, fewer_than_wanted
from gpulease._model.text import plain
from gpulease._model.tries import UNOPENED_REMEDY
from gpulease._model.units import plural

_MOST_REMEMBERED = 10_000
_MOST_LOOKED_AT = 100


@dataclass
class _Audience:
    untold: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    blocked_since: int | None = None


class Notices:
    def __init__(self, dask: DaskScheduler, table: LeaseTable, after_ms: int, refusals: Iterable[str]) -> None:
        self._dask, self._tasks, self._ledger = dask, table.tasks, table.ledger
        self._table, self._after_ms, self._refusals = table, after_ms, refusals
        self.interruptions = Interruptions(dask, table, after_ms)
        self._told: FIFOCache[tuple[str, str, str], None] = FIFOCache(_MOST_REMEMBERED)
        self._audiences: dict[Demand, _Audience] = {}

    def waiting(self, task: TaskRecord) -> None:
        self.interruptions.waiting(task, now_ms())
        if task.demand.request.gpus < task.asked.request.gpus < ALL and self._ledger.nodes:
            self.remark(task, fewer_than_wanted(task.asked.request, task.demand.request.gpus))
        audience = self._audiences.get(task.demand) or self._audiences.setdefault(task.demand, _Audience())
        if task.owner not in audience.told:
            audience.untold.add(task.owner)

    def unopened(self, task: TaskRecord, what: str) -> None:
        self.remark(task, f"{what}. {UNOPENED_REMEDY}", topic="unopened")

    def remark(self, task: TaskRecord, text: str, *, topic: str = "") -> None:
        """Once for all of a client's tasks with that label."""
        task.note(now_ms(), f"it {text}")
        if (told := (task.owner, task.label, topic or text)) not in self._told:
            self._told[told] = None
            self._dask.warn(task.owner, plain(f"The task {task.name} {text}"))

    def tell_the_blocked(self, now: int) -> None:
        self.interruptions.tick(now)
        waiting = self._ledger.waiting
        demands = {queue.demand for queue in waiting.queues.values() if queue.tickets}
        self._audiences = {demand: each for demand, each in self._audiences.items() if demand in demands}
        for queue in [*(queue for _, queue in waiting.heads), *islice(waiting.set_aside, _MOST_LOOKED_AT)]:
            demand = queue.demand
            if not (audience := self._audiences.get(demand)):
                continue
            if not audience.untold or self._ledger.waits_only_its_turn(queue):
                audience.blocked_since = None
            elif audience.blocked_since is None:
                audience.blocked_since = now
            elif now - audience.blocked_since >= self._after_ms:
                first, others = queue.tickets[0].key, len(queue.tickets) - 1
                who = self._tasks[first].name + (f", with {plural(others, 'other')} like it," if others else "")
                lines = [self._ledger.explain(first, now).describe(), *([] if queue.possible else self._refusals)]
                reasons = "\n".join(filter(None, [*lines, self._own_holders() if queue.possible else ""]))
                message = plain(f"The task {who} is waiting. It asks for {demand.describe()}, but:\n{reasons}")
                for client in audience.untold:
                    self._dask.warn(client, message)
                audience.told |= audience.untold
                audience.untold.clear()

    def _own_holders(self) -> str:
        gpus = {device.gpu.uuid for node in self._ledger.nodes.values() for device in node.devices}
        return held_by_earlier_clusters(gpus, self._table) or (
            held_by_own_processes(self._table) if in_notebook() else ""
        )
