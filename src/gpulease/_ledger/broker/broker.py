"""The broker: it turns what a scheduler and its agents say into events for the table of leases, and acts on them."""

import asyncio
import functools
import logging
import time
import traceback
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, TypeVar, cast

from gpulease._ledger.broker.dispatcher import Dispatcher, TurnTaking
from gpulease._ledger.broker.history import History
from gpulease._ledger.broker.notices import EventStreams, Notices
from gpulease._ledger.broker.queries import Queries, try_of
from gpulease._ledger.broker.roster import Endings, OutOfServiceStore, Roster
from gpulease._ledger.broker.scheduler import Scheduler, now_ms
from gpulease._ledger.leases import LeaseTable, TaskRecord
from gpulease._ledger.ledger import Ledger
from gpulease._model import messages
from gpulease._model.errors import ClusterError
from gpulease._model.events import Finished
from gpulease._model.lease import StopReason
from gpulease._model.request import ModelKind
from gpulease._model.settings import Settings

TICK = 0.5  # Seconds
_LOOK_AGAIN = 0.05
logger = logging.getLogger("gpulease")

F = TypeVar("F", bound=Callable[..., None])


def fails_closed(method: F) -> F:
    """Catch the exceptions of a broker's method. Dask would only log them, and tasks would wait for ever."""

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> None:
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            self._note_fault(error)

    return cast(F, guarded)


class LeaseBroker:
    def open(
        self,
        scheduler: Scheduler,
        ledger: Ledger,
        settings: Settings,
        announce: Callable[[str], None],
        store: OutOfServiceStore | None = None,
        refusals: Iterable[str] = (),
        own_job: str = "",
    ) -> None:
        """Begin, in the scheduler's event loop. `announce` tells all clients, and `own_job` is its Slurm job."""
        self._scheduler = scheduler
        self._announce = announce
        self.ledger = ledger
        ledger.keep_out_of_service(store.gpus if store else {})
        self.table = LeaseTable(ledger)
        self.history = History(settings.history)
        self.events = EventStreams(scheduler, self.table)
        self.dispatcher = Dispatcher(scheduler, self.table, settings.idle_timeout)
        self.endings = Endings(scheduler, self.table, self.dispatcher, settings)
        self._turns = TurnTaking(scheduler, self.table, self.dispatcher, settings.least_run)
        self._roster = Roster(scheduler, ledger, self.endings, store, announce, self.decide_soon, own_job)
        self.queries = Queries(scheduler, self.table, self.history, self._turns.waiters, self._roster, self.decide_soon)
        self._notices = Notices(scheduler, self.table, int(settings.warn_after * 1000), refusals)
        self._serial = count()
        self._loop = asyncio.get_running_loop()
        self._will_decide = self._will_fail = self._is_closed = False
        self._latest_fault = ""
        self._timers: dict[float, asyncio.TimerHandle] = {}  # By delay

    def stop(self) -> None:
        self._is_closed = True
        for timer in self._timers.values():
            timer.cancel()

    # What the scheduler says of a task

    def add(self, task: TaskRecord, priority: float, age: int, place: float = 0) -> None:
        """Take on a task. `age` is the number of its submission, and `place` its place in that."""
        task.submission = age
        task.order = (-priority, age, place, next(self._serial))
        self.table.add(task)
        self.events.task_added(task)

    def enqueue(self, task: TaskRecord) -> None:
        task.queued = time.time()
        task.note(now_ms(), "queued")
        self.dispatcher.enqueue(task)
        self._note_waiting(task)
        self.decide_soon()

    def finish(self, task: TaskRecord, result: Finished) -> None:
        self.dispatcher.groups.pop(task.key, None)
        self.events.task_finished(task, result)

    def note_success(self, task: TaskRecord) -> None:
        self.table.learn_from(task, now_ms())

    # What agents say

    @fails_closed
    def hear(self, worker: str, news: messages.ToBroker) -> None:
        leases = self.table.leases
        match news:
            case messages.LeaseEnded():
                self._note_end(news)
            case messages.Loaded(copy, seconds):
                self.ledger.copies.note_loaded(copy, now_ms(), round(seconds * 1000))
                self.decide_soon()
            case messages.Unloaded(copy):
                self.ledger.copies.note_unloaded(copy)
                self.decide_soon()
            case messages.Join():
                self._roster.join(worker, news)
                self.table.fit_to_workers(now_ms())
            case messages.WillLeave():
                if not news.job:  # No next job will bring it back, and a group would wait for that.
                    self.dispatcher.fail_groups_on(worker)
                self.endings.note(worker, news)
                self.decide_soon()
            case messages.ConditionChanged():
                self._roster.note_condition(worker, news)
            case messages.Readings(gpus, unopened):
                self.queries.note_readings(gpus)
                for lease in leases.keys() & unopened:
                    self._notices.unopened(leases[lease].task, f"has not opened its GPU in {messages.UNOPENED_AFTER} s")
            case messages.Remark(None, text):
                self._announce(f"The worker {worker} {text}")
            case messages.Remark(lease, text) if lease in leases:
                self._notices.remark(leases[lease].task, text)
            case messages.Rivals(waiters):
                self._turns.note_rivals(worker, waiters)
                self.decide_soon()
            case messages.GiveWay(lease) if lease in leases and not leases[lease].reason:
                self.dispatcher.stop(leases[lease].task, StopReason.PREEMPTED)

    def _note_end(self, report: messages.LeaseEnded) -> None:
        self.decide_soon()
        lease = self.table.end(report, now_ms())
        used = report.usage
        if not (lease and used):
            return
        inferred = lease.task.model if report.was_first and not report.load_time else None
        made = try_of(lease, report.ended - used.wall_time, report.ended, report.result, used)
        made = made._replace(load=report.load_time, remarks=report.remarks)
        self.history.add(lease.owner, made, report.detail, inferred)
        if report.load_error and lease.task.spec.kind is ModelKind.RESIDENT:
            self.dispatcher.fail_calls_of(lease.task, report.load_error)
        if used.peak_gpu_memory == 0 and report.result == "succeeded":
            self._notices.unopened(lease.task, "never opened its GPU")

    def _note_waiting(self, task: TaskRecord) -> None:
        self._notices.waiting(task)

    # Deciding

    def decide_soon(self) -> None:
        # Never at once: the scheduler may be in the middle of a transition, and more events may follow.
        if not self._will_decide:
            self._will_decide = True
            self._loop.call_soon(self._decide)

    @fails_closed
    def _decide(self) -> None:
        self._will_decide = False
        if self._needs_ticks():
            self._call_later(TICK, self._tick)
        self._prepare_decision()
        if self.dispatcher.decide():
            self.decide_soon()
        self._turns.tell_wants()
        if self.ledger.depends_on_time():
            self._call_later(_LOOK_AGAIN, self.decide_soon)
        if self._scheduler.validates:
            self.table.validate()

    def _prepare_decision(self) -> None:
        """Let a subclass change the waiting tasks, outside of any transition."""

    def _needs_ticks(self) -> bool:
        """Return whether time alone may change something. A waiting task may pre-empt another, or earn a warning."""
        return bool(self.ledger.waiting.tickets) or self.endings.are_planned

    def _call_later(self, delay: float, action: Callable[[], None]) -> None:
        def call() -> None:
            del self._timers[delay]
            action()

        if delay not in self._timers and not self._is_closed:
            self._timers[delay] = self._loop.call_later(delay, call)

    @fails_closed
    def _tick(self) -> None:
        self.decide_soon()
        for task in list(self.table.resting.values()):
            self.dispatcher.enqueue(task)
            self._note_waiting(task)
        self._turns.tick()
        self.dispatcher.spared.tick(now_ms())
        self.endings.tick()
        if not self.endings.own_job_ended:
            self._notices.tell_the_blocked(now_ms())

    # After a fault of our own

    def _note_fault(self, error: Exception) -> None:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = (
            f"gpulease has met a fault of its own on the scheduler: {error!r}, at {place.filename}:{place.lineno}. "
            "Tasks that wait for a lease fail, and those that run go on. Submit them again, and please report this."
        )
        if message != self._latest_fault:
            self._latest_fault = message
            logger.error("%s", message, exc_info=error)
            self._announce(message)
        if not self._will_fail:  # Never at once: Dask may be in the middle of a transition.
            self._will_fail = True
            self._loop.call_soon(self._fail, ClusterError(message))

    def _fail(self, error: Exception) -> None:
        try:
            self._fail_all_waiting(error)
        finally:
            self._will_fail = False

    def _fail_all_waiting(self, error: Exception) -> None:
        """Fail the tasks that may wait for a decision that was lost, and free what such a decision has booked."""
        for key, task in list(self.table.tasks.items()):
            if self._scheduler.is_held(key):
                self.dispatcher.revoke(task)
                self._scheduler.fail(key, error)
        for lease in self.ledger.bookings.keys() - self.table.leases.keys():
            self.ledger.end(lease, now_ms())
