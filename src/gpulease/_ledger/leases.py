"""The table of leases: whose each is, what state it is in, and why it stops. Times are the ledger's.

    GRANTED ──▶ RUNNING        Either can become LEAVING, with a reason.

A lease keeps its booking in every state. It leaves the table when its agent says that it has ended, or is lost.
Its process may then stay, as one of the ledger's idle copies.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto

from cachetools import FIFOCache

from gpulease._ledger.decisions import Grant
from gpulease._ledger.growth import grown
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.models import Models, Ran
from gpulease._ledger.records import Demand, Ticket
from gpulease._ledger.tasks import TaskRecord
from gpulease._model.lease import StopReason
from gpulease._model.leased import ModelKind
from gpulease._model.messages import LeaseEnded, Rerun

_MOST_LEARNED = 10_000
_KILL_MS = 500  # From the end of a grace period until the processes are gone


class State(Enum):
    GRANTED = auto()  # It waits behind another lease of its booking.
    RUNNING = auto()
    LEAVING = auto()  # It has been told to stop.


_COMES_FROM = {State.RUNNING: (State.GRANTED,), State.LEAVING: (State.GRANTED, State.RUNNING)}


@dataclass(eq=False, slots=True)
class LeaseRecord:
    grant: Grant
    owner: str
    task: TaskRecord
    restarts: int  # That task's earlier tries
    state: State = State.GRANTED
    reason: StopReason | None = None

    def become(self, state: State) -> None:
        assert self.state in _COMES_FROM[state], f"lease {self.grant.lease} cannot go from {self.state} to {state}"
        self.state = state

    def places(self) -> list[str]:
        return [f"{gpu.host}:{gpu.index}" for gpu in self.grant.gpus]


class LeaseTable:
    def __init__(self, ledger: Ledger, grace: float) -> None:
        self.ledger, self._grace = ledger, grace
        self.tasks: dict[Hashable, TaskRecord] = {}
        self.models = Models()
        self.leases: dict[int, LeaseRecord] = {}
        self.resting: dict[Hashable, TaskRecord] = {}  # Those that join the queue at their `not_before`
        self.paused: set[str] = set()  # The clients whose tasks rest until further notice
        # What worked after running out of memory, by function and request
        self._learned: FIFOCache[tuple[str, Demand], Demand] = FIFOCache(_MOST_LEARNED)

    def add(self, task: TaskRecord) -> None:
        self.tasks[task.key] = task
        if not (task.asked.roles or task.asked.request.fresh or task.error):
            task.model = self.models.get(task.spec, task.asked.request)

    def enqueue(self, task: TaskRecord, now: int) -> None:
        """Also for one that waits already, under what is known now."""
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
        """Once one has joined, which may have more GPUs than the others."""
        for key in list(self.ledger.waiting.tickets):
            if self.tasks[key].asked.request.takes_fewer:
                self.enqueue(self.tasks[key], now)

    def withdraw(self, task: TaskRecord) -> None:
        self.resting.pop(task.key, None)
        self.ledger.withdraw(task.key)

    def learn_from(self, task: TaskRecord, now: int) -> None:
        """It has succeeded. If it had to grow, its function's other calls start from the size that worked."""
        if task.demand is not task.asked and self._learned.get((task.function_id, task.asked)) != task.demand:
            self._learned[task.function_id, task.asked] = task.demand
            queues = filter(None, (self.ledger.waiting.queues.get((task.asked, each)) for each in {None, task.model}))
            for ticket in [each for queue in queues for each in queue.tickets if each.function_id == task.function_id]:
                self.enqueue(self.tasks[ticket.key], now)

    def open(self, grant: Grant, now: int) -> LeaseRecord:
        task = self.tasks[grant.key]
        lease = self.leases[grant.lease] = LeaseRecord(grant, task.owner, task, task.restarts)
        self._start_if_first(lease)
        where = "a place for each rank" if task.demand.roles else ", ".join(lease.places()) or "no GPU"
        if task.model and task.model.matters and not self.ledger.bookings[grant.lease].copy.is_loaded:
            where += ", where its model has to be loaded"
        task.note(now, f"leased {where}" if lease.state is State.RUNNING else f"next in line on {where}")
        task.places = (*(task.places if task.leases else ()), *lease.places())
        task.leases += (grant.lease,)
        return lease

    def stop(self, lease: LeaseRecord, reason: StopReason) -> None:
        """Its GPUs stay booked until it has ended."""
        lease.become(State.LEAVING)
        lease.reason = reason
        lease.task.leases = tuple(each for each in lease.task.leases if each != lease.grant.lease)

    def end(self, report: LeaseEnded, now: int) -> LeaseRecord | None:
        lease = self.leases.pop(report.lease, None)
        if lease is None:
            return None
        task, booking = lease.task, self.ledger.bookings[report.lease]
        lease.reason = lease.reason or report.stop
        task.note(now, f"{report.result}: {lease.reason}" if lease.reason else report.result)
        if report.usage:
            task.restarts = max(task.restarts, lease.restarts + 1)
        if report.lease in task.leases:
            task.leases = tuple(each for each in task.leases if each != report.lease)
            task.usage, task.fresh = report.usage or task.usage, task.fresh or report.rerun is Rerun.FRESH
            if report.rerun is Rerun.LARGER and (larger := grown(task.demand, lease.grant, self.ledger.nodes.values())):
                task.demand = task.demand._replace(request=larger)
                task.note(now, f"ran out of GPU memory, and now asks for {larger.describe()}")
        self.ledger.end(report.lease, now, _ran(report, task), report.kept)
        if following := self.leases.get(next(iter(booking.leases), 0)):
            self._start_if_first(following)
        return lease

    def lose_worker(self, worker: str, now: int) -> None:
        """Nobody will say when its tries are dead. They are by the end of their grace."""
        for lease in [lease for lease in self.leases.values() if lease.grant.worker == worker]:
            task = lease.task
            if self._is_first(lease):
                grace = max(request.grace(self._grace) for request, _ in task.demand.requests())
                task.restarts = max(task.restarts, lease.restarts + 1)
                task.not_before = now + int(grace * 1000) + _KILL_MS
                if self.tasks.get(task.key) is task and task.key in self.ledger.waiting.tickets:
                    self.enqueue(task, now)
            task.leases = tuple(each for each in task.leases if each != lease.grant.lease)
            task.note(now, f"stopped: {StopReason.WORKER_LOST}")
            del self.leases[lease.grant.lease]
        self.ledger.remove_worker(worker)

    def occupants(self) -> list[LeaseRecord]:
        """Those that have their GPUs now, and do not wait behind another."""
        return [lease for lease in self.leases.values() if self._is_first(lease)]

    def validate(self) -> None:
        self.ledger.validate()
        assert self.leases.keys() == self.ledger.bookings.keys(), "the table and the ledger know different leases"
        for number, lease in self.leases.items():
            in_use = lease.state in (State.GRANTED, State.RUNNING)
            assert in_use == (number in lease.task.leases), (lease.state, lease.task.story)
            assert (lease.state is State.LEAVING) == bool(lease.reason), (lease.state, lease.task.story)

    def _is_first(self, lease: LeaseRecord) -> bool:
        return next(iter(self.ledger.bookings[lease.grant.lease].leases)) == lease.grant.lease

    def _start_if_first(self, lease: LeaseRecord) -> None:
        if lease.state is State.GRANTED and self._is_first(lease):
            lease.become(State.RUNNING)


def _ran(report: LeaseEnded, task: TaskRecord) -> Ran | None:
    if not report.usage:
        return None
    seconds = report.usage.wall_time - (report.load_time if task.spec.kind is ModelKind.RESIDENT else 0)
    return Ran(round(seconds * 1000) + 1, report.was_first, is_typical=report.result == "succeeded")
