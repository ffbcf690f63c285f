"""Carrying out the ledger's decisions: granting and stopping leases, and taking turns with other runs."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gpulease._ledger.broker.scheduler import Scheduler, now_ms
from gpulease._ledger.broker.spared import SparedCalls
from gpulease._ledger.leases import LeaseTable, TaskRecord, grown
from gpulease._ledger.ledger import wants_on
from gpulease._ledger.preemption import to_preempt
from gpulease._ledger.records import Adopted, Eviction, Grant, GroupGrant, Recall, Refusal
from gpulease._model import errors
from gpulease._model.errors import DeadlockError, GroupFailedError, PickledError, TaskTimeoutError
from gpulease._model.gpu import Waiter
from gpulease._model.lease import StopReason
from gpulease._model.messages import Disband, Granted, Lead, Revoke, Unload, Wanted
from gpulease._model.request import WHOLE, Member, Request


class _GroupTry(NamedTuple):
    workers: list[str]  # By rank. The first leads.
    retries: int  # How many the group had left when it began


class Dispatcher:
    def __init__(self, scheduler: Scheduler, table: LeaseTable, keep_warm: float) -> None:
        self.spared = SparedCalls(scheduler, table, keep_warm)
        self._scheduler = scheduler
        self._table = table
        self._ledger = table.ledger
        self.submissions = 0  # How many graphs have arrived
        self.groups: dict[Hashable, _GroupTry] = {}  # The latest try of each that is unfinished
        self._doomed: list[TaskRecord] = []

    def enqueue(self, task: TaskRecord) -> None:
        if task.error:
            self._table.withdraw(task)
            self._doomed.append(task)
        else:
            self._table.enqueue(task, now_ms())

    def decide(self) -> bool:
        """Carry out the ledger's decisions, and return whether there is more to decide."""
        while self._doomed:
            task = self._doomed.pop()
            if task.error and self._table.tasks.get(task.key) is task:
                self._scheduler.fail(task.key, task.error)
                if isinstance(task.error, DeadlockError | GroupFailedError | TaskTimeoutError | PickledError):
                    task.error = None  # `future.retry()` may try again.
                    task.job_ends = 0
        again = False
        for decision in self._ledger.decide(now_ms()):
            match decision:
                case Grant():
                    again |= not self._dispatch(decision.key, [decision])
                case GroupGrant():
                    again |= not self._dispatch(decision.key, decision.ranks)
                case Recall(lease, worker):
                    self._scheduler.send(worker, Revoke(lease, StopReason.RECALLED))
                case Eviction(copy, worker):
                    self._scheduler.send(worker, Unload(copy))
                case Refusal(keys, message):
                    for key in keys:
                        self._scheduler.fail(key, errors.UnsatisfiableRequestError(message))
        return again

    def adopt(self, task: TaskRecord, worker: str, parts: Sequence[Adopted], began: float) -> None:
        """Lease a held task the GPUs on which it has been running since `began`, in Unix seconds."""
        since = now_ms() - round((time.time() - began) * 1000)
        self._dispatch(task.key, self._table.adopt(task, worker, parts, since), began)

    def revoke(self, task: TaskRecord) -> None:
        """Stop a task that the scheduler has let go of. Its GPUs stay booked until the agents have ended it."""
        if group := self.groups.get(task.key):
            self._scheduler.send(group.workers[0], Disband(task.key))
        self.stop(task, StopReason.GROUP_ENDED if group else StopReason.CANCELLED)

    def stop(self, task: TaskRecord, reason: StopReason) -> None:
        """Stop the task's leases. If the scheduler still has it, it runs again once its processes have ended."""
        for lease in [self._table.leases[number] for number in task.leases]:
            self._table.stop(lease, reason)
            is_spared = reason is StopReason.CANCELLED and self.spared.spare(lease, now_ms())
            self._scheduler.send(lease.grant.worker, Revoke(lease.grant.lease, reason, is_spared))

    def fail_groups_on(self, worker: str) -> None:
        """Fail the groups that have lost this worker, which costs each a retry like any other failure."""
        for key, group in [(key, group) for key, group in self.groups.items() if worker in group.workers]:
            task = self._table.tasks[key]
            scheduled = self._scheduler.task(key)
            if scheduled.retries == group.retries:  # Else its leader has reported this already.
                if scheduled.retries:
                    scheduled.use_retry()
                else:
                    rank = group.workers.index(worker)
                    message = f"Rank {rank} of {len(group.workers)} failed first:\nIts worker, {worker}, was lost."
                    task.error = GroupFailedError(message, rank)
                if self._scheduler.is_held(key):
                    self.enqueue(task)
                else:
                    self._scheduler.reschedule(key)
            self.groups.pop(key, None)

    def fail_calls_of(self, failed: TaskRecord, error: PickledError) -> None:
        """Count the failure of a resident's constructor against each of its calls that has not started."""
        for task in self._table.tasks.values():
            if task.model is failed.model and task is not failed and not task.error:
                scheduled = self._scheduler.task(task.key)
                if scheduled.state not in ("waiting", "no-worker"):
                    continue
                task.note(now_ms(), "its model failed to load")
                task.call_has_failed = False
                if scheduled.retries:
                    scheduled.use_retry()
                else:
                    task.error = error
                    if self._scheduler.is_held(task.key):
                        self.enqueue(task)

    def _dispatch(self, key: Hashable, grants: Sequence[Grant], began: float = 0) -> bool:
        is_held = self._scheduler.is_held(key)  # An earlier decision of the same round may have released it.
        stopped = [grant.worker for grant in grants if not self._scheduler.is_running(grant.worker)]
        if stopped or not is_held:
            for grant in grants:
                self._ledger.end(grant.lease, now_ms())
            for worker in stopped:
                self._ledger.set_paused(worker, True)
            if is_held:
                self.enqueue(self._table.tasks[key])
            return False
        task = self._table.tasks[key]
        worker = grants[0].worker
        if task.demand.roles:
            roles = [role for role in task.demand.roles for _ in range(role.size)]
            members = []
            for role, grant in zip(roles, grants, strict=True):
                self._grant(None, grant, task, role.request, began)
                members.append(Member(role, grant.worker, grant.lease, tuple(gpu.uuid for gpu in grant.gpus)))
            self.groups[key] = _GroupTry([grant.worker for grant in grants], self._scheduler.task(key).retries)
            self._scheduler.send(worker, Lead(key, members))
        else:
            request = task.demand.request
            self._grant(key, grants[0], task, request._replace(fresh=True) if task.fresh else request, began)
        self._scheduler.dispatch(key, worker, {name: parts / WHOLE for name, parts in task.demand.resources})
        return True

    def _grant(self, key: Hashable | None, grant: Grant, task: TaskRecord, request: Request, began: float) -> None:
        self._table.open(grant, now_ms(), began)
        may_grow = request.grow_on_oom and bool(grown(task.demand, grant, self._ledger.nodes.values()))
        granted = Granted(
            key,
            grant.lease,
            grant.booking,
            [gpu.uuid for gpu in grant.gpus],
            grant.fraction,
            grant.gpu_memory,
            request,
            task.function_id,
            task.spec,
            grant.copy,
            task.restarts,
            may_grow,
            (task.submission, self.submissions),
            -task.order[0],
            task.demand.request.preemptible,
            task.start,
            task.call_index,
            began,
        )
        self._scheduler.send(grant.worker, granted)


@dataclass(eq=False)
class TurnTaking:
    """The scheduler's part in turns and pre-emption."""

    _scheduler: Scheduler
    _table: LeaseTable
    _dispatcher: Dispatcher
    _least_run: float
    waiters: dict[str, tuple[Waiter, ...]] = field(default_factory=dict)  # By worker, where other runs use its GPUs
    _told: dict[str, Wanted] = field(default_factory=dict)

    def note_rivals(self, worker: str, waiters: tuple[Waiter, ...] | None) -> None:
        if waiters is None:
            self.waiters.pop(worker, None)
            self._told.pop(worker, None)
        else:
            self.waiters[worker] = waiters

    def tell_wants(self) -> None:
        ledger = self._table.ledger
        tasks = self._table.tasks
        for worker in self.waiters:
            wanted = Wanted(tuple(wants_on(ledger, ledger.nodes[worker], lambda ticket: tasks[ticket.key].queued)))
            if wanted != self._told.get(worker):
                self._told[worker] = wanted
                self._scheduler.send(worker, wanted)

    def tick(self) -> None:
        self._told.clear()  # Wants lapse unless they are said again.
        for task in to_preempt(self._table, now_ms(), int(self._least_run * 1000)):
            self._dispatcher.stop(task, StopReason.PREEMPTED)
