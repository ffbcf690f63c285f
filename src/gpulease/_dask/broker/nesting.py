"""Leased tasks that submit others, and the deadlock when all that hold the GPUs wait for tasks that need one.

A wait for futures, with no timeout, is a deadlock within about 2 s. A wait at a Queue, Variable, Event or Lock counts
as one for the task's children once nothing else has run for 10 s. A task that waits in a loop or thread of its own only
gets a warning. There is no deadlock while another worker may come, or another run may leave a GPU.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field

from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.broker.dispatcher import Dispatcher
from gpulease._ledger.broker.notices import Notices
from gpulease._ledger.broker.scheduler import now_ms
from gpulease._ledger.leases import LeaseTable, TaskRecord
from gpulease._ledger.placement import competes
from gpulease._model.errors import DeadlockError
from gpulease._model.gpu import Cause
from gpulease._model.lease import StopReason
from gpulease._model.messages import Waiting
from gpulease._model.text import plain

_SURE_AFTER_MS = 1000  # Twice the time between a task's reports
_UNSURE_WAIT_MS = 10_000  # Where a task may be waiting for something else
_MAY_PASS = (Cause.OTHER_RUN, Cause.OUTSIDE_USE, Cause.PAUSED, Cause.ENDING)
_REMEDY = (
    "Submit GPU work from a task that holds no GPU: give it gpus=0. "
    "Or call that work directly, and it runs under the caller's lease."
)


@dataclass
class _Parent:
    """A lease whose task has a client."""

    task: TaskRecord
    children: list[Hashable] = field(default_factory=list)  # Those that need a lease
    report: Waiting | None = None
    since: int = field(default_factory=now_ms)


class Nesting:
    def __init__(self, dask: DaskScheduler, table: LeaseTable, dispatcher: Dispatcher, notices: Notices) -> None:
        self._dask = dask
        self._table = table
        self._ledger = table.ledger
        self._dispatcher = dispatcher
        self._notices = notices
        self._parents: dict[int, _Parent] = {}  # By lease
        self._by_client: dict[str, _Parent] = {}
        self._suspect: tuple[object, int] | None = None

    def note_submitter(self, client: str, lease: int) -> None:
        if parent := self._parent(lease):
            self._by_client[client] = parent

    def note_waiting(self, report: Waiting) -> None:
        if parent := self._parent(report.lease):
            parent.report = report
            parent.since = now_ms()

    def remove_client(self, client: str) -> None:
        self._by_client.pop(client, None)

    def adopt(self, task: TaskRecord) -> None:
        """Give a task's child its owner and its place in the queue, because the parent holds a GPU until that ends."""
        if parent := self._by_client.get(task.owner):
            own_priority, *_, serial = task.order
            priority, age, place, _ = parent.task.order
            task.owner = parent.task.owner
            task.order = (own_priority or priority, age, place, serial)
            parent.children.append(task.key)

    def tick(self, expects_workers: Callable[[], bool]) -> None:
        leases = self._table.leases
        self._parents = {n: each for n, each in self._parents.items() if n in leases and not leases[n].reason}
        if not self._parents or expects_workers():
            return
        for parent in self._parents.values():
            parent.children = [key for key in parent.children if key in self._table.tasks and self._is_to_run(key)]
        stuck = self._deadlocked({each.task: self._awaited_by(each) for each in self._parents.values()})
        # The latest to start has the least to lose, and its GPU may be all that the others need.
        victim = next((each.task for _, each in sorted(self._parents.items())[::-1] if stuck.get(each.task)), None)
        suspect = victim, [each.report for each in self._parents.values() if each.task in stuck]
        if not self._suspect or self._suspect[0] != suspect:
            self._suspect = suspect, now_ms()
        if not victim:
            self._warn_of_doubtful_waits()
        elif now_ms() >= self._suspect[1] + _SURE_AFTER_MS:
            victim.error = DeadlockError(plain(f"The task {victim.name} was stopped: {self._why(stuck[victim][0])}"))
            self._dispatcher.stop(victim, StopReason.DEADLOCK)

    def _parent(self, lease: int) -> _Parent | None:
        record = self._table.leases.get(lease)
        return self._parents.setdefault(lease, _Parent(record.task)) if record else None

    def _is_to_run(self, key: Hashable) -> bool:
        return key in self._dask.task_keys() and self._dask.task(key).state not in ("memory", "erred", "released")

    def _awaited_by(self, parent: _Parent) -> Collection[Hashable]:
        if not parent.report:
            return ()
        if parent.report.keys is not None:
            return parent.report.keys
        # At a Queue or an Event, we take it to wait for its children once nothing else has run for long.
        if self._dask.runs_ordinary_tasks() or not self._all_are_blocked():
            parent.since = now_ms()
        return parent.children if now_ms() >= parent.since + _UNSURE_WAIT_MS else ()

    def _all_are_blocked(self) -> bool:
        blocked = {each.task for each in self._parents.values() if each.report and each.report.serial}
        return all(lease.task in blocked for lease in self._table.occupants())

    def _deadlocked(self, awaited: dict[TaskRecord, Collection[Hashable]]) -> dict[TaskRecord, list[Hashable]]:
        """Return the deadlocked tasks, each with the tasks that it waits for and that wait for a lease."""
        needs = {task: self._next_to_run(keys) for task, keys in awaited.items() if keys}
        while free := [task for task, keys in needs.items() if not keys or not self._are_blocked_by(keys, needs)]:
            needs = {task: keys for task, keys in needs.items() if task not in free}
        running = {task.key for task in needs}
        return {task: [key for key in keys if key not in running] for task, keys in needs.items()}

    def _next_to_run(self, keys: Iterable[Hashable]) -> list[Hashable]:
        """Return these tasks, or in their place the inputs that they wait for."""
        found = []
        seen = set()
        left = list(keys)
        while left:
            key = left.pop()
            if key not in seen and self._is_to_run(key):
                seen.add(key)
                inputs = self._dask.task(key).missing_inputs()
                left += inputs
                found += [] if inputs else [key]
        return found

    def _are_blocked_by(self, keys: Collection[Hashable], stuck: Collection[TaskRecord]) -> bool:
        """Return True if none of these tasks can run until one of the `stuck` ends."""
        tickets = self._ledger.waiting.tickets
        occupants = self._table.occupants()
        all_stuck = all(lease.task in stuck for lease in occupants)
        for key in keys:
            is_fed_later = all_stuck and key in self._dask.graph.held
            if not (key in tickets or is_fed_later or self._table.tasks.get(key) in stuck):
                return False
        for queue, key in {tickets[key][1]: key for key in keys if key in tickets}.items():
            obstacles = self._ledger.explain(key, now_ms()).obstacles
            if not queue.possible or any(each.cause in _MAY_PASS for each in obstacles):
                return False  # Another run, say, may leave a GPU.
            rivals = [each.task for each in occupants if competes(queue, self._ledger.bookings[each.grant.lease])]
            if not (all_stuck or (rivals and all(each in stuck for each in rivals))):
                return False
        return True

    def _why(self, key: Hashable) -> str:
        child = self._table.tasks.get(key)
        needs = f"{child.name}, which asks for {child.demand.describe()}" if child else f"a task that {key} feeds"
        return f"it waits for {needs}. All that could be leased for that is held by tasks that wait too. {_REMEDY}"

    def _warn_of_doubtful_waits(self) -> None:
        """Warn of a task that may be waiting in a loop or thread of its own, or for another client's task."""
        heads = self._ledger.waiting.heads
        holders = {each.task for each in self._parents.values()}
        if not heads or any(lease.task not in holders for lease in self._table.occupants()):
            return
        for parent in list(self._parents.values()):
            child = next((key for key in parent.children if key in self._ledger.waiting.tickets), None)
            is_at_event = parent.report and parent.report.keys is None and self._all_are_blocked()
            waiter = self._table.tasks[heads[0][0].key if child is None else child]
            if (child is not None or is_at_event) and now_ms() >= parent.since + _UNSURE_WAIT_MS / 2:
                text = f"holds what {waiter.name} needs. If it waits for that task, it will wait for ever. {_REMEDY}"
                self._notices.remark(parent.task, text, topic="nesting")
