"""Carrying out the ledger's decisions: telling the agents, and letting Dask send the tasks."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpulease._dask.broker.clock import now_ms
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.decisions import Eviction, Grant, GroupGrant, Recall, Refusal
from gpulease._ledger.growth import grown
from gpulease._ledger.leases import LeaseTable
from gpulease._ledger.tasks import TaskRecord
from gpulease._model.errors import DeadlockError, GroupFailedError, TaskTimeoutError, UnsatisfiableRequestError
from gpulease._model.lease import StopReason
from gpulease._model.messages import Disband, Granted, Lead, PickledError, Revoke, Unload
from gpulease._model.request import WHOLE, Request
from gpulease._model.roles import Member


class _GroupTry(NamedTuple):
    workers: list[str]  # By rank. The first leads.
    retries: int  # How many the group had left when it began


class Dispatcher:
    def __init__(self, dask: DaskScheduler, table: LeaseTable) -> None:
        self._dask, self._table, self._ledger = dask, table, table.ledger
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
        """Returns whether there is more to decide."""
        while self._doomed:
            task = self._doomed.pop()
            if task.error and self._table.tasks.get(task.key) is task:
                self._dask.fail(task.key, task.error)
                if isinstance(task.error, DeadlockError | GroupFailedError | TaskTimeoutError | PickledError):
                    task.error, task.job_ends = None, 0  # `future.retry()` may try again.
        again = False
        for decision in self._ledger.decide(now_ms()):
            match decision:
                case Grant():
                    again |= not self._dispatch(decision.key, [decision])
                case GroupGrant():
                    again |= not self._dispatch(decision.key, decision.ranks)
                case Recall(lease, worker):
                    self._dask.send(worker, Revoke(lease, StopReason.RECALLED))
                case Eviction(copy, worker):
                    self._dask.send(worker, Unload(copy))
                case Refusal(keys, message):
                    for key in keys:
                        self._dask.fail(key, UnsatisfiableRequestError(message))
        return again

    def revoke(self, task: TaskRecord) -> None:
        """Dask has let go of the task, but its GPUs stay booked until the agents have ended it."""
        if group := self.groups.get(task.key):
            self._dask.send(group.workers[0], Disband(task.key))
        self.stop(task, StopReason.GROUP_ENDED if group else StopReason.CANCELLED)

    def stop(self, task: TaskRecord, reason: StopReason) -> None:
        """If Dask still has the task, it hears that it must run again once its processes have ended."""
        for lease in [self._table.leases[number] for number in task.leases]:
            self._table.stop(lease, reason)
            self._dask.send(lease.grant.worker, Revoke(lease.grant.lease, reason))

    def fail_groups_on(self, worker: str) -> None:
        """A group that loses a worker has failed, which costs it a retry like any other failure."""
        for key, group in [(key, group) for key, group in self.groups.items() if worker in group.workers]:
            task, scheduled, rank = self._table.tasks[key], self._dask.task(key), group.workers.index(worker)
            if scheduled.retries == group.retries:  # Else its leader has reported this already.
                if scheduled.retries:
                    scheduled.use_retry()
                else:
                    message = f"Rank {rank} of {len(group.workers)} failed first:\nIts worker, {worker}, was lost."
                    task.error = GroupFailedError(message, rank)
                if self._dask.is_held(key):
                    self.enqueue(task)
                else:
                    self._dask.reschedule(key)
            self.groups.pop(key, None)

    def fail_calls_of(self, failed: TaskRecord, error: PickledError) -> None:
        """Its resident's constructor has failed. Each call that has not started counts that as a failure of its own."""
        for task in self._table.tasks.values():
            if task.model is failed.model and task is not failed and not task.error:
                scheduled = self._dask.task(task.key)
                if scheduled.state not in ("waiting", "no-worker"):
                    continue
                task.note(now_ms(), "its model failed to load")
                if scheduled.retries:
                    scheduled.use_retry()
                else:
                    task.error = error
                    if self._dask.is_held(task.key):
                        self.enqueue(task)

    def _dispatch(self, key: Hashable, grants: Sequence[Grant]) -> bool:
        is_held = self._dask.is_held(key)  # An earlier decision of the same round may have released it.
        stopped = [grant.worker for grant in grants if not self._dask.is_running(grant.worker)]
        if stopped or not is_held:
            for grant in grants:
                self._ledger.end(grant.lease, now_ms())
            for worker in stopped:
                self._ledger.set_paused(worker, True)
            if is_held:
                self.enqueue(self._table.tasks[key])
            return False
        task, worker = self._table.tasks[key], grants[0].worker
        if task.demand.roles:
            roles = [role for role in task.demand.roles for _ in range(role.size)]
            members = []
            for role, grant in zip(roles, grants, strict=True):
                self._grant(None, grant, task, role.request)
                members.append(Member(role, grant.worker, grant.lease, tuple(gpu.uuid for gpu in grant.gpus)))
            self.groups[key] = _GroupTry([grant.worker for grant in grants], self._dask.task(key).retries)
            self._dask.send(worker, Lead(key, members))
        else:
            request = task.demand.request
            self._grant(key, grants[0], task, request._replace(fresh=True) if task.fresh else request)
        self._dask.dispatch(key, worker, {name: parts / WHOLE for name, parts in task.demand.resources})
        return True

    def _grant(self, key: Hashable | None, grant: Grant, task: TaskRecord, request: Request) -> None:
        self._table.open(grant, now_ms())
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
        )
        self._dask.send(grant.worker, granted)
