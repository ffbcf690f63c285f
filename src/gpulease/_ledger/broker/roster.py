"""The workers and GPUs that the ledger may use: their joining, their health, and their planned leaving."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from gpulease._ledger.broker.dispatcher import Dispatcher
from gpulease._ledger.broker.scheduler import Scheduler, now_ms
from gpulease._ledger.leases import LeaseRecord, LeaseState, LeaseTable, TaskRecord
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.records import Node
from gpulease._model.errors import InputError, JobEndedError, too_many_ends
from gpulease._model.gpu import OutOfService
from gpulease._model.lease import StopReason
from gpulease._model.messages import ConditionChanged, Depart, Join, WillLeave
from gpulease._model.settings import Settings
from gpulease._model.text import plain, plural

logger = logging.getLogger("gpulease")
_POLL = 0.05


@dataclass
class _Worker:
    ending: WillLeave
    joined: int
    has_stopped_tasks: bool = False
    untold: list[TaskRecord] = field(default_factory=list)  # Stopped, and their clients have not heard why


class Endings:
    """Stops tasks in time, at no cost, on workers that leave as planned, such as at the end of a Slurm job."""

    def __init__(self, scheduler: Scheduler, table: LeaseTable, dispatcher: Dispatcher, settings: Settings) -> None:
        self._scheduler = scheduler
        self._table = table
        self._ledger = table.ledger
        self._dispatcher = dispatcher
        self._settings = settings
        self._workers: dict[str, _Worker] = {}
        self.own_job_ended: JobEndedError | None = None  # Once a worker has left the scheduler's own job at its end

    def note(self, worker: str, ending: WillLeave) -> None:
        self._workers.setdefault(worker, _Worker(ending, now_ms())).ending = ending
        ends_at = None if ending.seconds_left is None else now_ms() + int(ending.seconds_left * 1000)
        self._ledger.set_end(worker, ends_at)
        self.tick()

    @property
    def are_planned(self) -> bool:
        return any(record.ending.seconds_left is not None for record in self._workers.values())

    def is_leaving(self, worker: str) -> bool:
        ends_at = self._ledger.nodes[worker].offer.ends_at
        return ends_at is not None and ends_at <= now_ms()

    def forget(self, worker: str) -> None:
        if not (record := self._workers.pop(worker, None)):
            return
        job, _, cause = record.ending
        if cause and self.is_leaving(worker) and self._ledger.nodes[worker].offer.is_last:
            self.own_job_ended = JobEndedError.of(job, cause)
            self._ledger.workers_may_join = True  # What the remaining workers cannot run is no bad request.

    def tick(self) -> None:
        for worker, record in self._workers.items():
            node = self._ledger.nodes[worker]
            for lease in [self._table.leases[number] for booking in node.bookings for number in booking.leases]:
                stops_at = min(node.stops_at(request) for request, _ in lease.task.demand.requests())
                if not lease.reason and now_ms() >= stops_at:
                    self._stop(lease, record)
            if record.untold and record.ending.cause:
                self._tell(record, is_last=node.offer.is_last)
            if record.has_stopped_tasks and self._is_of_no_more_use(node):
                record.has_stopped_tasks = False
                self._scheduler.send(worker, Depart())

    async def stop_all(self) -> None:
        """Stop all tasks for good, and return once they have had their grace."""
        give_up = time.monotonic() + self.longest_grace() + self._settings.kill_timeout
        for worker in self._ledger.nodes:
            self.note(worker, WillLeave("", 0, None))
        while self._table.leases and time.monotonic() < give_up:
            await asyncio.sleep(_POLL)

    def longest_grace(self) -> float:
        requests = (each for lease in self._table.leases.values() for each, _ in lease.task.demand.requests())
        usual = (node.offer.grace_ms / 1000 for node in self._ledger.nodes.values())
        return max([self._settings.grace, *usual, *(request.grace(0) for request in requests)])

    def _stop(self, lease: LeaseRecord, record: _Worker) -> None:
        task = lease.task
        now = now_ms()
        self._scheduler.task(task.key).clear_suspicion()  # Slurm may kill the worker before the grace is over.
        if record.ending.job and lease.state is LeaseState.RUNNING:
            record.untold.append(task)
            for worker in self._workers.keys() & {self._table.leases[each].grant.worker for each in task.leases}:
                self._workers[worker].has_stopped_tasks = True
            # A try that began late in its job says nothing about the task.
            if now - self._ledger.bookings[lease.grant.lease].since >= (now - record.joined) / 2:
                task.job_ends += 1
            if task.job_ends >= self._settings.max_job_ends:
                task.error = too_many_ends(f"The task {task.name}", task.job_ends)
        self._dispatcher.stop(task, StopReason.JOB_ENDING)

    def _tell(self, record: _Worker, *, is_last: bool) -> None:
        job, _, cause = record.ending
        assert cause
        by_owner: dict[str, dict[Hashable, TaskRecord]] = {}
        for task in record.untold:
            by_owner.setdefault(task.owner, {})[task.key] = task
        record.untold.clear()
        for owner, tasks in by_owner.items():
            first, *others = tasks.values()
            who = first.name + (f", with {plural(len(others), 'other')}," if others else "")
            later = "" if is_last or first.error else " It will run again in another job, and no retry is used."
            message = f"{cause.of(job)}. The task {who} gets its stop signal and grace.{later}"
            self._scheduler.warn(owner, plain(message))

    def _is_of_no_more_use(self, node: Node) -> bool:
        queues = [queue for queue in self._ledger.waiting.queues.values() if queue.tickets]
        are_too_long = (any(node.ends_before(request) for request, _ in each.demand.requests()) for each in queues)
        return bool(queues) and not node.bookings and all(are_too_long)


class OutOfServiceStore(Protocol):
    gpus: dict[str, OutOfService]  # By UUID

    def save(self, gpus: Mapping[str, OutOfService]) -> None: ...


@dataclass(eq=False)
class Roster:
    _scheduler: Scheduler
    _ledger: Ledger
    _endings: Endings
    _store: OutOfServiceStore | None
    _announce: Callable[[str], None]
    _changed: Callable[[], None]
    _own_job: str
    seen: dict[str, dict[str, Any]] = field(default_factory=dict)  # Every GPU that has been offered, for reports

    def join(self, worker: str, join: Join) -> None:
        if found := self._scheduler.welcome_worker(worker):
            aliases, resources = found
            names = frozenset({*aliases, join.offer.host})
            is_last = bool(join.ending and join.ending.job == self._own_job)
            offer = replace(join.offer, worker=worker, aliases=names, resources=resources, is_last=is_last)
            self._ledger.add_worker(offer)
            if join.ending:
                self._endings.note(worker, join.ending)
            self._ledger.set_paused(worker, not self._scheduler.is_running(worker))
            self.seen |= {gpu.uuid: gpu.as_data() for gpu in offer.gpus}
            logger.info("The worker %s on %s has joined, with %s.", worker, offer.host, plural(len(offer.gpus), "GPU"))
            self._changed()

    def note_condition(self, worker: str, news: ConditionChanged) -> None:
        device = next(device for device in self._ledger.nodes[worker].devices if device.gpu.uuid == news.uuid)
        where = f"{device.gpu.describe()} on {device.gpu.host}"
        condition = news.condition
        if condition.fault and not device.state.fault:
            self._announce(f"{where} is quarantined: {condition.fault}. Its tasks will run elsewhere.")
        if condition.stuck and not device.condition.stuck:
            self._announce(f"{where} is out of service: {condition.stuck}.")
        self._ledger.set_condition(worker, news.uuid, condition)
        self.service_changed()

    def service_changed(self) -> None:
        if self._store and (gpus := self._ledger.out_of_service()) != self._store.gpus:
            try:
                self._store.save(gpus)
            except InputError as error:
                self._announce(f"{error} A restart would forget drains and quarantines.")
        self._changed()
