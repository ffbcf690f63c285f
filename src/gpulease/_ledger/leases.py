"""The table of tasks and leases: whose each lease is, its state, and why it stops. Times are the ledger's.

    GRANTED ──▶ RUNNING        Either can become LEAVING, with a reason.

A lease keeps its booking in every state. It leaves the table when its agent says that it has ended, or is lost.
Its process may then stay, as one of the ledger's idle copies.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Protocol

from cachetools import FIFOCache

from gpulease._ledger.ledger import Ledger
from gpulease._ledger.models import CallTiming, Model, Models
from gpulease._ledger.placement import matching_devices, queue_of
from gpulease._ledger.quota import Quota
from gpulease._ledger.records import Adopted, Demand, Grant, Node, Order, Ticket
from gpulease._model.errors import GPULeaseError, PickledError
from gpulease._model.events import NO_RESULT, Blame, JobName, Setback
from gpulease._model.lease import Rerun, StopReason, Usage
from gpulease._model.messages import LeaseEnded, Rescued, Submission
from gpulease._model.request import WHOLE, ModelKind, ModelSpec, Request

_MOST_LEARNED = 10_000
_KILL_MS = 500  # From the end of a grace period until the processes are gone
LONGEST_STORY = 20


@dataclass(eq=False, slots=True)
class TaskRecord:
    """A task that needs a lease."""

    key: Hashable
    owner: str  # The client that submitted it
    name: str  # For people
    label: str  # The same for tasks that run one function with one request
    function_id: str
    asked: Demand
    demand: Demand  # Larger than `asked` after running out of memory
    spec: ModelSpec  # What it needs loaded
    model: Model | None = None  # The ledger's record of that, unless its process is never reused
    error: GPULeaseError | PickledError | None = None  # What it fails with instead of running
    submission: int = 0  # Graphs are numbered as they arrive.
    start: Submission | None = None  # What its call starts from
    call_index: int = 0  # In that
    order: Order = ()
    near: frozenset[str] = frozenset()  # The hosts that hold most of its inputs
    queued: float = 0  # In Unix seconds
    not_before: int = 0  # Until then, a try on a lost worker may still be writing its checkpoint
    fresh: bool = False  # It has run out of memory in a warm process
    leases: tuple[int, ...] = ()  # Of its present try. A group has one for each rank.
    restarts: int = 0  # How many of its tries have begun
    job_ends: int = 0  # How many Slurm jobs it has outlasted
    printed: int = 0  # Bytes
    reached: int | None = None  # If it is a batch of calls, as its keeper has said
    rescued: tuple[Rescued, ...] = ()  # Likewise
    call_has_failed: bool = False  # In its latest try, and not in its model's constructor
    usage: Usage | None = None
    setback: Setback | None = None  # Of its latest try
    job: JobName | None = None
    places: tuple[str, ...] = ()  # The GPUs of its latest try, with those of all ranks
    story: tuple[tuple[int, str], ...] = ()  # The latest events, with their times

    @property
    def title(self) -> str:
        return f"{self.job.describe()}: {self.name}" if self.job else self.name

    def note(self, now: int, event: str) -> None:
        if not self.story or self.story[-1][1] != event:  # The ranks of a group all say the same.
            self.story = (*self.story[1 - LONGEST_STORY :], (now, event))


class LeaseState(Enum):
    GRANTED = auto()  # It waits behind another lease of its booking.
    RUNNING = auto()
    LEAVING = auto()  # It has been told to stop.


_COMES_FROM = {LeaseState.RUNNING: (LeaseState.GRANTED,), LeaseState.LEAVING: (LeaseState.GRANTED, LeaseState.RUNNING)}


@dataclass(eq=False, slots=True)
class LeaseRecord:
    grant: Grant
    owner: str
    task: TaskRecord
    restarts: int  # That task's earlier tries
    state: LeaseState = LeaseState.GRANTED
    reason: StopReason | None = None
    began: float = 0  # In Unix seconds, if that was before we knew
    ended: float = 0  # Likewise, once its agent has said

    def become(self, state: LeaseState) -> None:
        assert self.state in _COMES_FROM[state], f"lease {self.grant.lease} cannot go from {self.state} to {state}"
        self.state = state

    def places(self) -> list[str]:
        return [f"{gpu.host}:{gpu.index}" for gpu in self.grant.gpus]


class Observer(Protocol):
    def lease_opened(self, lease: LeaseRecord) -> None: ...

    def lease_started(self, lease: LeaseRecord) -> None: ...

    def lease_closed(self, lease: LeaseRecord) -> None: ...


class LeaseTable:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.tasks: dict[Hashable, TaskRecord] = {}
        self.quotas: dict[str, Quota] = {}  # By client
        self.models = Models()
        self.observer: Observer | None = None
        self.leases: dict[int, LeaseRecord] = {}
        self.resting: dict[Hashable, TaskRecord] = {}  # Those that join the queue at their `not_before`
        self.paused: set[str] = set()  # The clients whose tasks rest until further notice
        # What worked after running out of memory, by function and request
        self._learned: FIFOCache[tuple[str, Demand], Demand] = FIFOCache(_MOST_LEARNED)

    def add(self, task: TaskRecord) -> None:
        self.tasks[task.key] = task
        if quota := self.quotas.get(task.owner):
            task.asked = task.demand = _with_quota(task.asked, quota)
        if not (task.asked.roles or task.asked.request.fresh or task.error):
            task.model = self.models.get(task.spec, task.asked.request)

    def enqueue(self, task: TaskRecord, now: int) -> None:
        """Make the task wait, or queue it anew under what is known now if it waits already."""
        self.withdraw(task)
        if task.not_before > now or task.owner in self.paused:
            self.resting[task.key] = task
            return
        if task.asked.request.takes_fewer:
            task.demand = self.ledger.fitted(task.asked)
        elif task.demand is task.asked and self._learned:
            task.demand = self._learned.get((task.function_id, task.asked), task.asked)
        self.ledger.submit(Ticket(task.order, task.key, task.function_id, task.near, task.model, now), task.demand)

    def fit_to_workers(self, now: int) -> None:
        """Queue anew the tasks that take fewer GPUs, since a worker that has joined may have more."""
        for key in list(self.ledger.waiting.tickets):
            if self.tasks[key].asked.request.takes_fewer:
                self.enqueue(self.tasks[key], now)

    def withdraw(self, task: TaskRecord) -> None:
        self.resting.pop(task.key, None)
        self.ledger.withdraw(task.key)

    def learn_from(self, task: TaskRecord, now: int) -> None:
        """Note a success. If the task had to grow, its function's other calls start from the size that worked."""
        if task.demand is not task.asked and self._learned.get((task.function_id, task.asked)) != task.demand:
            self._learned[task.function_id, task.asked] = task.demand
            queues = filter(None, (self.ledger.waiting.queues.get((task.asked, each)) for each in {None, task.model}))
            for ticket in [each for queue in queues for each in queue.tickets if each.function_id == task.function_id]:
                self.enqueue(self.tasks[ticket.key], now)

    def adopt(self, task: TaskRecord, worker: str, parts: Sequence[Adopted], since: int) -> list[Grant]:
        self.withdraw(task)
        ticket = Ticket(task.order, task.key, task.function_id, task.near, task.model, since)
        return self.ledger.adopt(ticket, task.demand, self.ledger.nodes[worker], parts, since)

    def open(self, grant: Grant, now: int, began: float = 0) -> None:
        task = self.tasks[grant.key]
        task.setback = None
        lease = self.leases[grant.lease] = LeaseRecord(grant, task.owner, task, task.restarts, began=began)
        task.places = (*(task.places if task.leases else ()), *lease.places())
        if self.observer:
            self.observer.lease_opened(lease)
        self._start_if_first(lease)
        where = "a place for each rank" if task.demand.roles else ", ".join(lease.places()) or "no GPU"
        if task.model and task.model.is_worth_keeping and not self.ledger.bookings[grant.lease].copy.is_loaded:
            where += ", where its model has to be loaded"
        if began:
            task.story = ((now, f"taken over on {where}, where it had started before the queue did"),)
        else:
            task.note(now, f"leased {where}" if lease.state is LeaseState.RUNNING else f"next in line on {where}")
        task.leases += (grant.lease,)

    def stop(self, lease: LeaseRecord, reason: StopReason) -> None:
        """Mark the lease as leaving. Its GPUs stay booked until it has ended."""
        lease.become(LeaseState.LEAVING)
        lease.reason = reason
        lease.task.leases = tuple(each for each in lease.task.leases if each != lease.grant.lease)

    def end(self, report: LeaseEnded, now: int) -> LeaseRecord | None:
        lease = self.leases.get(report.lease)
        if lease is None:
            return None
        task = lease.task
        booking = self.ledger.bookings[report.lease]
        lease.reason = lease.reason or report.stop
        lease.ended = report.ended
        if (
            report.usage and lease.state is LeaseState.GRANTED and self.observer
        ):  # It has passed one that waited for files.
            lease.began = report.ended - report.usage.wall_time
            self.observer.lease_started(lease)
        if report.usage or report.has_begun:
            task.restarts = max(task.restarts, lease.restarts + 1)
        task.call_has_failed = report.result == "failed" and not report.load_error
        if report.stop is StopReason.JOB_ENDING:  # Slurm's signal may have cut calls short before the keeper knew.
            task.rescued = ()
        self._close(lease, _setback(report, lease.reason))
        task.note(now, f"{report.result}: {lease.reason}" if lease.reason else report.result)
        if report.lease in task.leases:
            task.leases = tuple(each for each in task.leases if each != report.lease)
            task.usage = report.usage or task.usage
            task.fresh |= report.rerun is Rerun.FRESH
            if report.rerun is Rerun.LARGER and (larger := grown(task.demand, lease.grant, self.ledger.nodes.values())):
                task.demand = task.demand._replace(request=larger)
                task.note(now, f"ran out of GPU memory, and now asks for {larger.describe()}")
        self.ledger.end(report.lease, now, _timing(report, task), report.kept)
        if following := self.leases.get(next(iter(booking.leases), 0)):
            self._start_if_first(following)
        return lease

    def lose_worker(self, worker: str, now: int, runs_on: float = 0) -> None:
        """Close a lost worker's leases. Nobody will report their end, so their tasks rest until their grace is over.

        That is the worker's own grace, and begins only after `runs_on` seconds.
        """
        for lease in [lease for lease in self.leases.values() if lease.grant.worker == worker]:
            task = lease.task
            if self._is_first(lease):
                usual = self.ledger.nodes[worker].offer.grace_ms / 1000
                grace = max(request.grace(usual) for request, _ in task.demand.requests())
                task.restarts = max(task.restarts, lease.restarts + 1)
                task.not_before = now + int((runs_on + grace) * 1000) + _KILL_MS
                if self.tasks.get(task.key) is task and task.key in self.ledger.waiting.tickets:
                    self.enqueue(task, now)
            task.leases = tuple(each for each in task.leases if each != lease.grant.lease)
            task.note(now, f"stopped: {StopReason.WORKER_LOST}")
            self._close(lease, Setback(Blame.CUT_OFF, StopReason.WORKER_LOST) if self._is_first(lease) else None)
        self.ledger.remove_worker(worker)

    def occupants(self) -> list[LeaseRecord]:
        """Return the leases that have their GPUs now, and do not wait behind another."""
        return [lease for lease in self.leases.values() if self._is_first(lease)]

    def validate(self) -> None:
        self.ledger.validate()
        assert self.leases.keys() == self.ledger.bookings.keys(), "the table and the ledger know different leases"
        for number, lease in self.leases.items():
            in_use = lease.state in (LeaseState.GRANTED, LeaseState.RUNNING)
            assert in_use == (number in lease.task.leases), (lease.state, lease.task.story)
            assert (lease.state is LeaseState.LEAVING) == bool(lease.reason), (lease.state, lease.task.story)

    def _is_first(self, lease: LeaseRecord) -> bool:
        return next(iter(self.ledger.bookings[lease.grant.lease].leases)) == lease.grant.lease

    def _start_if_first(self, lease: LeaseRecord) -> None:
        if lease.state is LeaseState.GRANTED and self._is_first(lease):
            lease.become(LeaseState.RUNNING)
            if self.observer:
                self.observer.lease_started(lease)

    def _close(self, lease: LeaseRecord, setback: Setback | None) -> None:
        del self.leases[lease.grant.lease]
        task = lease.task
        task.setback = max(filter(None, [task.setback, setback]), key=lambda each: each.blame, default=None)
        if self.observer:
            self.observer.lease_closed(lease)


def _setback(report: LeaseEnded, stop: StopReason | None) -> Setback | None:
    if report.result == "succeeded" or stop in (StopReason.CANCELLED, StopReason.GROUP_ENDED):
        return None
    if not report.usage:
        return Setback(Blame.STOPPED, StopReason.WORKER_CLOSING) if report.has_begun else None
    if report.rerun:
        return Setback(Blame.STOPPED, "it ran out of GPU memory")
    if stop and not stop.fails_task:
        return Setback(Blame.CUT_OFF if stop is StopReason.WORKER_LOST else Blame.STOPPED, stop)
    if report.reason.startswith(NO_RESULT):
        return Setback(Blame.CUT_OFF, report.reason.removeprefix(f"{NO_RESULT}: ").rstrip("."))
    return Setback(Blame.FAILED, f"it {report.reason.rstrip('.') or 'failed'}")


def _timing(report: LeaseEnded, task: TaskRecord) -> CallTiming | None:
    if not report.usage:
        return None
    seconds = report.usage.wall_time - (report.load_time if task.spec.kind is ModelKind.RESIDENT else 0)
    return CallTiming(round(seconds * 1000) + 1, report.was_first, is_typical=report.result == "succeeded")


@lru_cache(maxsize=256)
def _with_quota(demand: Demand, quota: Quota) -> Demand:
    """Return one object for all equal demands."""
    return demand._replace(quota=quota)


def grown(demand: Demand, grant: Grant, nodes: Iterable[Node]) -> Request | None:
    """Return a request for more than `grant` gave, or None if no worker has more."""
    request = demand.request
    had = grant.gpu_memory or min((gpu.memory or 0 for gpu in grant.gpus), default=0)
    if not had:  # The driver gives no sizes, so only a fraction can grow.
        if not request.fraction:
            return None
        doubled = 2 * request.fraction
        return request._replace(fraction=doubled) if doubled < WHOLE else request._replace(gpus=1, fraction=0)
    queue = queue_of(demand)
    larger: set[int] = set()
    for node in nodes:
        sizes = sorted((device.gpu.memory or 0 for device in matching_devices(queue, node) or ()), reverse=True)
        larger.update(size for size in sizes[request.gpu_count - 1 :] if size > had)
    if not larger:
        return None
    if request.gpus:
        return request._replace(gpu_memory=min(larger))
    # A share of nearly a GPU's size might never fit beside a desktop's; the whole GPU always does.
    if 2 * had < max(larger) * 9 // 10:
        return request._replace(fraction=0, gpu_memory=2 * had)
    return request._replace(gpus=1, fraction=0, gpu_memory=max(larger))
