"""Waiting for GPUs, in turn with the host's other runs, and holding them."""

import math
import os
import time
import uuid

from gpulease._cli.host import WORKER, Lookout, ledger_for
from gpulease._cli.plain import tell
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.locks import HostLocks, limits_of_locks
from gpulease._host.devices.turns import Turns, hear_all
from gpulease._ledger.decisions import Grant, Refusal
from gpulease._ledger.placement import is_obtainable
from gpulease._ledger.records import Demand, Ticket
from gpulease._ledger.wants import wants_on
from gpulease._model.errors import UnsatisfiableRequestError
from gpulease._model.request import ALL, Request, fewer_than_wanted
from gpulease._model.settings import Settings
from gpulease._model.turns import Hold
from gpulease._model.units import format_duration

_LOCK_POLL = 0.01
_QUIET_WAIT, _RETELL_AFTER = 0.3, 10  # Seconds
_KEY, _HOLD = "exec", 1


class Claim:
    def __init__(self, inventory: Inventory, settings: Settings, request: Request, priority: int) -> None:
        self._settings, self._priority = settings, priority
        run = uuid.uuid4().hex
        self.locks = HostLocks(settings.lock_file, run)
        real = [gpu.uuid for gpu in inventory.gpus if not gpu.simulated]
        for warning in limits_of_locks(settings.lock_file) if real else ():
            tell(f"gpulease: {warning}")
        self.turns = Turns(self.locks, run, real, os.getpid())
        self._lookout, self._ledger = Lookout(inventory, settings, self.locks), ledger_for(inventory, settings)
        self._request = self._ledger.fitted(Demand(request)).request
        if self._request.gpus < request.gpus < ALL:
            tell(f"gpulease: the command {fewer_than_wanted(request, self._request.gpus)}")
        self._node = self._ledger.nodes[WORKER]
        self._holds: list[Hold] = []
        self._since, self._told, self._next_telling = time.time(), "", time.monotonic() + _QUIET_WAIT

    def wait(self) -> Grant:
        hear_all(self.turns.board)
        self._ledger.submit(ticket := Ticket((-self._priority, 0), _KEY), Demand(self._request))
        next_look = 0.0
        while True:
            if time.monotonic() >= next_look:
                self._lookout.look()
                next_look = time.monotonic() + self._settings.poll_interval
            if grant := self._decide():
                if self._take(grant):
                    break
                self.give_back()
                self._ledger.end(grant.lease, 0)
                self._ledger.submit(ticket, Demand(self._request))
            self._say_why()
            self.turns.board.receive(self._settings.poll_interval)
        if self._told:
            gpus = ",".join(str(gpu.index) for gpu in grant.gpus)
            tell(f"gpulease: got GPU {gpus} after {format_duration(time.time() - self._since)}.")
        return grant

    def keep_up(self, *, is_leaving: bool = False) -> bool:
        """Call it several times a second. Returns whether the command must give way."""
        self.turns.update([hold._replace(is_leaving=is_leaving) for hold in self._holds], [])
        return bool(self.turns.must_stop)

    def give_back(self) -> None:
        for name in (each for hold in self._holds for each in hold.gpus):
            self.locks.release(name)
            self.locks.unmark(name)
        self._holds = []

    def _decide(self) -> Grant | None:
        self._tell_ledger()
        self.turns.update([], list(wants_on(self._ledger, self._node, lambda _: self._since)))
        self._tell_ledger()
        for decision in self._ledger.decide(0):
            if isinstance(decision, Refusal):
                raise UnsatisfiableRequestError(decision.message)
            if isinstance(decision, Grant):
                return decision
        return None

    def _tell_ledger(self) -> None:
        for device in self._node.devices:
            condition = self._lookout.condition(device.gpu.uuid)
            if standing := self.turns.standings.get(device.gpu.uuid):
                is_held = condition.other_run or bool(standing.holder)
                condition = condition._replace(standing=standing, other_run=is_held)
            self._ledger.set_condition(WORKER, device.gpu.uuid, condition)

    def _take(self, grant: Grant) -> bool:
        now, uuids = time.time(), tuple(sorted(gpu.uuid for gpu in grant.gpus if not gpu.simulated))
        yields_at = now + self._settings.least_run if self._request.preemptible else math.inf
        self._holds = [Hold(_HOLD, uuids, now, self._priority, yields_at)] if uuids else []
        self.turns.note_served()
        self.keep_up()
        if not all(map(self.locks.claim, uuids)):
            return False
        give_up = time.monotonic() + self._settings.grace + self._settings.kill_timeout
        while any(map(self.locks.marked_by_another, uuids)):  # Their idle processes are leaving.
            if time.monotonic() > give_up:
                tell("gpulease: another run's idle process has not left its GPU yet. Still waiting.")
                return False
            self.keep_up()
            time.sleep(_LOCK_POLL)
        self._lookout.look()
        self._tell_ledger()
        ours = [device for device in self._node.devices if device.gpu.uuid in uuids]
        return all(is_obtainable(self._request, device) and not device.state.fault for device in ours)

    def _say_why(self) -> None:
        if time.monotonic() >= self._next_telling and _KEY in self._ledger.waiting.tickets:
            reasons = self._ledger.explain(_KEY, 0).obstacles
            text = "".join(f"\n  {each.gpu}: {each.detail}" for each in reasons if each.cause.passes)
            if text and text != self._told:
                tell(f"gpulease: waiting for {self._request.describe()}. Ctrl-C gives up.{text}")
                self._told, self._next_telling = text, time.monotonic() + _RETELL_AFTER
