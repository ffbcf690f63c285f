"""Cancelled calls of residents that may run to their end, because stopping one would cost its copy."""

from collections.abc import Callable

from gpulease._ledger.broker.scheduler import Scheduler
from gpulease._ledger.leases import LeaseRecord, LeaseTable, TaskRecord
from gpulease._model.lease import StopReason
from gpulease._model.messages import Revoke

# A call is short if it takes no longer than a load, within these bounds.
_ALWAYS_SHORT_MS = 2000
_NEVER_SHORT_MS = 30_000


class SparedCalls:
    def __init__(self, scheduler: Scheduler, table: LeaseTable, keep_warm: float) -> None:
        self._scheduler = scheduler
        self._table = table
        self._keep_warm = keep_warm
        self._leases: dict[LeaseRecord, None] = {}

    def spare(self, lease: LeaseRecord, now: int) -> bool:
        """Return whether this cancelled call may go on. If so, it is stopped here once it has taken too long."""
        if not self._may_go_on(lease, now):
            return False
        self._leases[lease] = None
        return True

    def tick(self, now: int) -> None:
        for lease in list(self._leases):
            if lease.grant.lease not in self._table.leases:
                del self._leases[lease]
            elif not self._may_go_on(lease, now):
                self._stop(lease)

    def stop_now(self, is_meant: Callable[[TaskRecord], bool]) -> None:
        for lease in [each for each in self._leases if is_meant(each.task)]:
            self._stop(lease)

    def _stop(self, lease: LeaseRecord) -> None:
        del self._leases[lease]
        self._scheduler.send(lease.grant.worker, Revoke(lease.grant.lease, StopReason.CANCELLED))

    def _may_go_on(self, lease: LeaseRecord, now: int) -> bool:
        model = lease.task.model
        if not (model and model.is_resident):
            return False
        booking = self._table.ledger.bookings[lease.grant.lease]
        if booking.copy.is_loaded:
            return now - booking.since < min(max(model.load_ms, _ALWAYS_SHORT_MS), _NEVER_SHORT_MS)
        # Callers may each give up sooner than it loads. So it stays as an idle copy would, unless calls wait for it.
        waiting = {queue.tickets[0].model for queue in self._table.ledger.waiting.queues.values() if queue.tickets}
        quiet = now - model.latest_call_came
        if model in waiting or quiet < _ALWAYS_SHORT_MS:
            return True
        return not waiting and quiet < lease.task.asked.request.keep_warm(self._keep_warm) * 1000
