"""The scheduler plugin: it turns what Dask and the agents say into events for the table of leases."""

import asyncio
import pickle
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache
from itertools import count
from typing import Any

from distributed import SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from gpulease._dask.broker import dashboard, forgotten
from gpulease._dask.broker.clock import now_ms
from gpulease._dask.broker.dispatcher import Dispatcher
from gpulease._dask.broker.endings import Endings
from gpulease._dask.broker.feeder import Feeder
from gpulease._dask.broker.history import History, try_of
from gpulease._dask.broker.membership import Membership
from gpulease._dask.broker.nesting import Nesting
from gpulease._dask.broker.notices import Notices
from gpulease._dask.broker.outputs import Outputs
from gpulease._dask.broker.queries import Queries
from gpulease._dask.broker.reader import Callers, TaskReader, hosts_near
from gpulease._dask.broker.relay import Relay
from gpulease._dask.broker.rivalry import Rivalry
from gpulease._dask.broker.roster import Roster
from gpulease._dask.broker.safeguard import Safeguard, fails_closed
from gpulease._dask.broker.steering import Steering
from gpulease._dask.broker.store import GpuStore
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LeaseTable
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.refusals import never
from gpulease._ledger.scaling import PlannedWorker, workers_needed
from gpulease._ledger.tasks import TaskRecord
from gpulease._model import messages
from gpulease._model.errors import UnsatisfiableRequestError
from gpulease._model.lease import StopReason
from gpulease._model.leased import ModelKind
from gpulease._model.messages import (
    ConditionChanged,
    GiveWay,
    Interrupted,
    Join,
    LeaseEnded,
    Leave,
    Loaded,
    Ping,
    Printed,
    Reached,
    Readings,
    Remark,
    Rivals,
    Submitter,
    Unloaded,
    Waiting,
    WillLeave,
)
from gpulease._model.settings import Settings

_TICK_MS = 500
_LOOK_AGAIN = 0.05  # Seconds


class Broker(SchedulerPlugin):
    name = messages.PLUGIN_NAME
    idempotent = True

    def __init__(
        self,
        settings: Settings,
        *,
        workers_may_join: bool,
        planned: PlannedWorker | None = None,
        store: GpuStore | None = None,
    ) -> None:
        """A scheduler with a `store` may be started again, so its workers wait for that."""
        self._settings, self._workers_may_join, self.planned = settings, workers_may_join, planned
        self._store = store
        self.expects_workers: Callable[[], bool] = bool  # Whether its cluster has asked for more, or would

    async def start(self, scheduler: Any) -> None:
        self.dask = dask = DaskScheduler(scheduler)
        settings = self._settings
        self.ledger = Ledger(
            most_passes=settings.max_passes, workers_may_join=self._workers_may_join, planned=self.planned
        )
        self.table, self.history = LeaseTable(self.ledger, settings.grace), History(settings.history)
        self.membership, self._relay = Membership(dask, settings, may_return=bool(self._store)), Relay(dask)
        self.safeguard = Safeguard(self.membership.announce, self._fail_all_waiting)
        self._dispatcher = Dispatcher(dask, self.table)
        self._feeder = Feeder(dask.graph, self.table)
        self._rivalry = Rivalry(dask, self.table, self._dispatcher, settings)
        self.endings = Endings(dask, self.table, self._dispatcher, settings)
        self._steering = Steering(dask, self.table, self._decide_soon)
        self._roster = Roster(dask, self.ledger, self.endings, self._store, self.membership.announce, self._decide_soon)
        self._queries = Queries(dask, self.table, self.history, self._rivalry.waiters, self._roster)
        self._notices = Notices(dask, self.table, int(settings.warn_after * 1000), self.membership.refusals)
        self._outputs, self._callers = Outputs(dask, self.table), Callers()
        self._nesting = Nesting(dask, self.table, self._dispatcher, self._notices)
        forgotten.tables_here.add(self.table)
        self._serial, self._loop, self._will_decide = count(), asyncio.get_running_loop(), False
        self._next_look: asyncio.TimerHandle | None = None
        dask.hook_in(self._receive, self._hear_client, self._can_run_one_day, self._leave)
        dask.on_release(self._released)
        dashboard.serve(dask, self._queries, self._outputs)
        self._timer = PeriodicCallback(self._tick, _TICK_MS)
        self._timer.start()
        self._loop.call_soon(self._adopt_earlier_tasks)  # By then Dask tells us of transitions.

    async def close(self) -> None:
        self._stop()

    def _stop(self) -> None:
        self._timer.stop()
        if self._next_look:
            self._next_look.cancel()
        dashboard.served.discard(self._queries)
        forgotten.tables_here.discard(self.table)
        self.dask.close()

    def _leave(self) -> None:
        """The plugin was removed from a scheduler that stays. Dask gets its tasks back as they were submitted."""
        self._stop()
        self._feeder.let_all_run()
        self.dask.forget_worker_plugin(messages.BOOTSTRAP_NAME)
        for worker in self.ledger.nodes:
            self.dask.send(worker, messages.Dismiss())
        while self.table.tasks:
            key, task = self.table.tasks.popitem()
            self.table.withdraw(task)
            with self.dask.taken_back(key):
                self.dask.task(key).let_go()

    # What Dask tells us

    @fails_closed
    def update_graph(self, scheduler: Any, *, client: str, tasks: list[Any], **kwargs: Any) -> None:
        reader = TaskReader(client, self._callers.take(client))
        self._dispatcher.submissions += 1
        leased = []
        for key in tasks:
            scheduled = self.dask.task(key)
            if scheduled.state == "released" and key not in self.table.tasks and (task := reader.read(scheduled)):
                self._add(task, self._dispatcher.submissions)
                leased.append(key)
        self._feeder.add_graph(tasks, leased)
        self._decide_soon()
        self.dask.welcome_client(client)

    @fails_closed
    def _released(self, keys: Iterable[Hashable]) -> None:
        self._feeder.note_unwanted(keys)

    def _add(self, task: TaskRecord, age: int) -> None:
        scheduled = self.dask.task(task.key)
        priority = scheduled.priority
        task.submission, task.order = age, (priority[0], age, priority[-1], next(self._serial))
        self._nesting.adopt(task)
        self._outputs.forget(task.key)
        self.table.add(task)
        scheduled.hold()

    @fails_closed
    def _adopt_earlier_tasks(self) -> None:
        """Those from before `attach`, whose workers are about to lose sight of the GPUs. Ended ones may run again."""
        reader = cache(TaskReader)  # One for each client
        for key, client in self.dask.tasks_not_running():
            if key not in self.table.tasks and (task := reader(client).read(self.dask.task(key))):
                with self.dask.taken_back(key):
                    self._add(task, age=0)

    @fails_closed
    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if self._feeder.note_transition(key, finish):
            self._decide_soon()
        task = self.table.tasks.get(key)
        if task is None:
            return
        if task.model:
            task.model.upcoming = max(0, task.model.upcoming + (finish == "waiting") - (start == "waiting"))
        if start == "no-worker":
            self.table.withdraw(task)
            self._decide_soon()
        elif start == "processing":
            self.dask.task(key).hold()
            self._dispatcher.revoke(task)
        if finish in ("memory", "erred", "forgotten"):
            self._dispatcher.groups.pop(key, None)
        if finish == "no-worker":
            task.queued, task.near = time.time(), hosts_near(self.dask.task(key), self.ledger.nodes)
            task.note(now_ms(), "queued")
            self._dispatcher.enqueue(task)
            self._notices.waiting(task)
            self._decide_soon()
        elif finish == "memory":
            self.table.learn_from(task, now_ms())
        elif finish == "forgotten":
            del self.table.tasks[key]

    @fails_closed
    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        is_lost = worker in self.ledger.nodes and not self.endings.is_leaving(worker)
        self.endings.forget(worker)
        self.table.lose_worker(worker, now_ms())
        self._rivalry.note_rivals(worker, None)
        if is_lost:
            self._dispatcher.fail_groups_on(worker)
        self._decide_soon()

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        return [ws for ws in workers if not self.is_busy(ws.address)]

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._relay.remove_client(client)
        self._nesting.remove_client(client)
        self._callers.remove_client(client)
        self.table.paused.discard(client)

    @fails_closed
    def log_event(self, topic: str, msg: Any) -> None:
        if topic == messages.LOG_TOPIC:
            self.dask.send_event(msg[0], topic, msg[1])
        elif topic in self.ledger.nodes and isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            self.ledger.set_paused(topic, msg["status"] != "running")
            self._decide_soon()

    def restart(self, scheduler: Any) -> None:
        for task in self.table.tasks.values():
            self.table.withdraw(task)
            self._dispatcher.revoke(task)
        self.table.tasks.clear()
        self._feeder.let_all_run()
        for model in self.table.models.all():
            model.upcoming = 0
        self._dispatcher.groups.clear()

    # What clients and agents tell us

    @fails_closed
    def _hear_client(self, client: str, message: bytes) -> None:
        match news := pickle.loads(message):
            case Submitter(lease):
                self._nesting.note_submitter(client, lease)
            case messages.Submission():
                self._callers.note(client, news)
            case Waiting():
                self._nesting.note_waiting(news)
            case Interrupted():
                self._notices.interruptions.note(client, self._dispatcher.submissions)

    @fails_closed
    def _receive(self, worker: str, message: bytes, identity: Mapping[str, str] | None = None) -> None:
        """Only a `Join` comes with an identity. What another version has pickled is never opened."""
        if not (self.membership.admits(identity) if identity else worker in self.ledger.nodes):
            self.dask.send(worker, messages.Pong())  # It still runs ordinary tasks, so it must not take us for lost.
            return
        match news := pickle.loads(message):
            case LeaseEnded():
                self._ended(news)
            case Printed():
                self._outputs.add(news)
            case Reached(lease, count) if lease in self.table.leases:
                self.table.leases[lease].task.reached = count
            case Loaded(copy, seconds):
                self.ledger.copies.note_loaded(copy, now_ms(), round(seconds * 1000))
                self._decide_soon()
            case Unloaded(copy):
                self.ledger.copies.note_unloaded(copy)
                self._decide_soon()
            case Join():
                self._roster.join(worker, news)
                self.table.fit_to_workers(now_ms())
            case WillLeave():
                if not news.job:  # No next job will bring it back, and a group would wait for that.
                    self._dispatcher.fail_groups_on(worker)
                self.endings.note(worker, news)
                self._decide_soon()
            case ConditionChanged():
                self._roster.note_condition(worker, news)
            case Readings(gpus, unopened):
                self._queries.readings |= gpus
                for lease in self.table.leases.keys() & unopened:
                    what = f"has not opened its GPU in {messages.UNOPENED_AFTER} s"
                    self._notices.unopened(self.table.leases[lease].task, what)
            case Remark(None, text):
                self.membership.announce(f"The worker {worker} {text}")
            case Remark(lease, text) if lease in self.table.leases:
                self._notices.remark(self.table.leases[lease].task, text)
            case Rivals(waiters):
                self._rivalry.note_rivals(worker, waiters)
                self._decide_soon()
            case GiveWay(lease) if lease in self.table.leases and not self.table.leases[lease].reason:
                self._dispatcher.stop(self.table.leases[lease].task, StopReason.PREEMPTED)
            case Ping():
                self.membership.answer_ping(worker)
            case Leave():
                keys = [each.task.key for each in self.table.leases.values() if each.grant.worker == worker]
                self.membership.forget(worker)
                self.remove_worker(None, worker)
                for key in self.table.tasks.keys() & keys:
                    self.dask.reschedule(key)

    def _ended(self, report: LeaseEnded) -> None:
        if (lease := self.table.end(report, now_ms())) and (used := report.usage):
            inferred = lease.task.model if report.was_first and not report.load_time else None
            made = try_of(lease, report.ended - used.wall_time, report.ended, report.result, used)
            lease.task.began = made.start
            made = made._replace(load=report.load_time, remarks=report.remarks)
            self.history.add(lease.owner, made, report.detail, inferred)
            if report.load_error and lease.task.spec.kind is ModelKind.RESIDENT:
                self._dispatcher.fail_calls_of(lease.task, report.load_error)
            if used.peak_gpu_memory == 0 and report.result == "succeeded":
                self._notices.unopened(lease.task, "never opened its GPU")
        self._decide_soon()

    # Deciding

    def _decide_soon(self) -> None:
        # Never at once: Dask may be in the middle of a transition, and more events may follow.
        if not self._will_decide:
            self._will_decide = True
            self._loop.call_soon(self._decide)

    @fails_closed
    def _decide(self) -> None:
        self._will_decide = False
        self._feeder.advance()
        if self._dispatcher.decide():
            self._decide_soon()
        self._rivalry.tell_wants()
        self._steering.note_decision()
        if self.ledger.depends_on_time() and not self._next_look:
            self._next_look = self._loop.call_later(_LOOK_AGAIN, self._look_again)
        if self.dask.validates:
            self.table.validate()

    def _look_again(self) -> None:
        self._next_look = None
        self._decide_soon()

    @fails_closed
    def _tick(self) -> None:
        for task in list(self.table.resting.values()):
            self._dispatcher.enqueue(task)
            self._notices.waiting(task)
        self._feeder.tick()
        self._rivalry.tick()
        self.endings.tick()
        self._nesting.tick(self.expects_workers)
        self.membership.tick(_TICK_MS / 1000)
        self._decide_soon()  # Time passes: a job's end draws near.
        if not self.endings.own_job_ended:
            self._notices.tell_the_blocked(now_ms())

    def _can_run_one_day(self, key: Hashable) -> bool:
        waiting = self.ledger.waiting.tickets.get(key)
        return key in self.table.resting or bool(waiting and waiting[1].possible)

    def _fail_all_waiting(self, error: Exception) -> None:
        """After a fault of our own. Nothing may wait for a decision that was lost, nor stay booked by one."""
        for key, task in list(self.table.tasks.items()):
            if self.dask.is_held(key):
                self._dispatcher.revoke(task)
                self.dask.fail(key, error)
        for lease in self.ledger.bookings.keys() - self.table.leases.keys():
            self.ledger.end(lease, now_ms())
        self._feeder.let_all_run()

    # For the clusters that start workers

    def limit_workers(self, most: float) -> None:
        """Of the planned kind."""
        assert self.planned
        self.planned = self.planned._replace(most=most)
        if hasattr(self, "ledger"):  # Else it has not started yet.
            self.ledger.planned = self.planned

    def has_worker(self, name: str) -> bool:
        return any(each == name and worker in self.ledger.nodes for worker, each in self.dask.worker_names().items())

    def is_busy(self, worker: str) -> bool:
        """Dask does not know of the ranks that a worker runs for another's group."""
        return worker in self.ledger.nodes and bool(self.ledger.nodes[worker].bookings)

    def workers_needed(self, exempt: str) -> float:
        """Of the planned kind, which the worker named `exempt` is not."""
        assert self.planned
        nodes = self.ledger.nodes.values()
        others = [node for node in nodes if exempt in node.offer.aliases]
        return workers_needed(self.planned, self.ledger.waiting.queues.values(), nodes, others, self._feeder.unfed)

    def fail_stranded(self, error: Exception | None, *, groups: bool) -> bool:
        """Fail the tasks that no present worker can run, as unsatisfiable if there is no `error`."""
        self._decide()
        queues = [each for each in self.ledger.waiting.set_aside if (groups or not each.roles)]
        stranded = dict.fromkeys(self.dask.stranded_ordinary_tasks(), error) if error else {}
        for queue in queues:
            reason = error or UnsatisfiableRequestError(never(queue, self.ledger.nodes.values()))
            stranded |= {ticket.key: reason for ticket in queue.tickets}
        for key, reason in stranded.items():
            self.dask.fail(key, reason)
        return bool(stranded)
