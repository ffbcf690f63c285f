"""The scheduler's part in turns and pre-emption."""

from gpulease._dask.broker.clock import now_ms
from gpulease._dask.broker.dispatcher import Dispatcher
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LeaseTable
from gpulease._ledger.preemption import to_preempt
from gpulease._ledger.wants import wants_on
from gpulease._model.gpu import Waiter
from gpulease._model.lease import StopReason
from gpulease._model.messages import Wanted
from gpulease._model.settings import Settings


class Rivalry:
    def __init__(self, dask: DaskScheduler, table: LeaseTable, dispatcher: Dispatcher, settings: Settings) -> None:
        self._dask, self._table, self._dispatcher = dask, table, dispatcher
        self._least_run = int(settings.least_run * 1000)
        self.waiters: dict[str, tuple[Waiter, ...]] = {}  # By worker, for those whose GPUs other runs may use too
        self._told: dict[str, Wanted] = {}

    def note_rivals(self, worker: str, waiters: tuple[Waiter, ...] | None) -> None:
        if waiters is None:
            self.waiters.pop(worker, None)
            self._told.pop(worker, None)
        else:
            self.waiters[worker] = waiters

    def tell_wants(self) -> None:
        ledger, tasks = self._table.ledger, self._table.tasks
        for worker in self.waiters:
            wanted = Wanted(tuple(wants_on(ledger, ledger.nodes[worker], lambda ticket: tasks[ticket.key].queued)))
            if wanted != self._told.get(worker):
                self._told[worker] = wanted
                self._dask.send(worker, wanted)

    def tick(self) -> None:
        self._told.clear()  # Wants lapse unless they are said again.
        for task in to_preempt(self._table, now_ms(), self._least_run):
            self._dispatcher.stop(task, StopReason.PREEMPTED)
