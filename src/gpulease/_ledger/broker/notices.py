"""What clients are told unasked: warnings about their tasks, and the events of those that they follow."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

from cachetools import FIFOCache

from gpulease._ledger.broker.scheduler import Scheduler, now_ms
from gpulease._ledger.leases import LeaseRecord, LeaseTable, TaskRecord
from gpulease._ledger.records import Demand
from gpulease._model.events import UNOPENED_REMEDY, Accepted, Event, Finished, Started, Stopped
from gpulease._model.messages import Question
from gpulease._model.request import ALL, fewer_than_wanted
from gpulease._model.text import plain, plural

_MOST_REMEMBERED = 10_000
_MOST_LOOKED_AT = 100


@dataclass
class _Audience:
    untold: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    blocked_since: int | None = None


class Notices:
    """Warns clients, once, that their tasks wait for anything but their turn, or leave their GPUs unused."""

    def __init__(self, scheduler: Scheduler, table: LeaseTable, after_ms: int, refusals: Iterable[str]) -> None:
        self._scheduler = scheduler
        self._tasks = table.tasks
        self._ledger = table.ledger
        self._after_ms = after_ms
        self._refusals = refusals
        self.describe_holders: Callable[[], str] = str  # A last line for a task that could run, were the GPUs free
        self._told: FIFOCache[tuple[str, str, str], None] = FIFOCache(_MOST_REMEMBERED)
        self._audiences: dict[Demand, _Audience] = {}

    def waiting(self, task: TaskRecord) -> None:
        if task.demand.request.gpus < task.asked.request.gpus < ALL and self._ledger.nodes:
            self.remark(task, fewer_than_wanted(task.asked.request, task.demand.request.gpus))
        audience = self._audiences.get(task.demand) or self._audiences.setdefault(task.demand, _Audience())
        if task.owner not in audience.told:
            audience.untold.add(task.owner)

    def forget(self, client: str) -> None:
        for audience in self._audiences.values():
            audience.told.discard(client)
            audience.untold.discard(client)

    def unopened(self, task: TaskRecord, what: str) -> None:
        self.remark(task, f"{what}. {UNOPENED_REMEDY}", topic="unopened")

    def remark(self, task: TaskRecord, text: str, *, topic: str = "") -> None:
        """Warn the task's client, once for all its tasks with that label."""
        task.note(now_ms(), f"it {text}")
        told = (task.owner, task.label, topic or text)
        if told not in self._told:
            self._told[told] = None
            self._scheduler.warn(task.owner, plain(f"The task {task.name} {text}"))

    def tell_the_blocked(self, now: int) -> None:
        waiting = self._ledger.waiting
        demands = {queue.demand for queue in waiting.queues.values() if queue.tickets}
        self._audiences = {demand: each for demand, each in self._audiences.items() if demand in demands}
        for queue in [*(queue for _, queue in waiting.heads), *islice(waiting.set_aside, _MOST_LOOKED_AT)]:
            demand = queue.demand
            audience = self._audiences.get(demand)
            if not audience:
                continue
            if not audience.untold or self._ledger.waits_only_its_turn(queue):
                audience.blocked_since = None
            elif audience.blocked_since is None:
                audience.blocked_since = now
            elif now - audience.blocked_since >= self._after_ms:
                first = queue.tickets[0].key
                others = len(queue.tickets) - 1
                who = self._tasks[first].name + (f", with {plural(others, 'other')} like it," if others else "")
                lines = [self._ledger.explain(first, now).describe(), *([] if queue.possible else self._refusals)]
                reasons = "\n".join(filter(None, [*lines, self.describe_holders() if queue.possible else ""]))
                message = plain(f"The task {who} is waiting. It asks for {demand.describe()}, but:\n{reasons}")
                for client in audience.untold:
                    self._scheduler.warn(client, message)
                audience.told |= audience.untold
                audience.untold.clear()


class EventStreams:
    """The events of each client that follows its tasks. A task's result is kept back until its last lease has ended."""

    def __init__(self, scheduler: Scheduler, table: LeaseTable) -> None:
        self._scheduler = scheduler
        self.followers: set[str] = set()
        self._results: dict[TaskRecord, Finished | None] = {}  # Of the tasks that are followed and not over
        self._lease_counts: Counter[TaskRecord] = Counter()
        self._unsent: dict[str, list[Event]] = {}
        table.observer = self
        scheduler.answer({Question.FOLLOW: self._follow})

    def _follow(self, client: str) -> bool:
        """Send this client its events from now on. Returns whether it got them before."""
        was_following = client in self.followers
        self.followers.add(client)
        return was_following

    def task_added(self, task: TaskRecord) -> None:
        if task.owner in self.followers:
            self._results[task] = None
            self._emit(task, Accepted(task.key))

    def task_finished(self, task: TaskRecord, result: Finished) -> None:
        """Note the task's result. Only its first counts."""
        if task in self._results and not self._results[task]:
            self._results[task] = result
            self._emit_result(task)

    def lease_opened(self, lease: LeaseRecord) -> None:
        if lease.task in self._results:
            self._lease_counts[lease.task] += 1

    def lease_started(self, lease: LeaseRecord) -> None:
        if lease.task in self._results:
            began = lease.began or time.time()
            self._emit(lease.task, Started(lease.task.key, began, lease.task.places, lease.restarts))

    def lease_closed(self, lease: LeaseRecord) -> None:
        task = lease.task
        if task in self._lease_counts:
            self._lease_counts[task] -= 1
            if not self._lease_counts[task]:
                del self._lease_counts[task]
                self._emit(task, Stopped(task.key, lease.ended, task.setback, task.restarts > lease.restarts))
                self._emit_result(task)

    def _emit_result(self, task: TaskRecord) -> None:
        result = self._results[task]
        if result and task not in self._lease_counts:
            del self._results[task]
            self._emit(task, result)

    def _emit(self, task: TaskRecord, event: Event) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        self._unsent.setdefault(task.owner, []).append(event)

    def _send(self) -> None:
        while self._unsent:
            client, events = self._unsent.popitem()
            if client in self.followers:
                self._scheduler.publish(client, events)
