"""One process's part in the turns of its host: what it shows the others, and what they mean for each of its GPUs.

No process is in charge. All apply the rule in `_model/turns.py` to the same entries.
"""

import hashlib
import math
import os
import pwd
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cache

from gpulease._host.turns.board import Board
from gpulease._host.turns.locks import HostLocks
from gpulease._model.gpu import Other, Standing, Waiter
from gpulease._model.turns import Entry, Hold, TurnAssignment, Want

_UNLISTED_PATIENCE = 1  # A lock and its holder's entry do not change in the same instant.
_MOST_WANTS = 32


@cache
def user_name(user: int) -> str:
    try:
        return pwd.getpwuid(user).pw_name
    except KeyError:
        return f"user {user}"


def holders_in(entries: Iterable[Entry]) -> dict[str, Other]:
    """Return the run that holds each GPU, by UUID, with the start of its oldest task there."""
    held = sorted(((hold, entry) for entry in entries for hold in entry.holds), key=lambda each: -each[0].since)
    firm = {uuid for hold, _ in held if hold.yields_at == math.inf for uuid in hold.gpus}
    return {
        uuid: _other(entry, hold.since)._replace(
            is_preemptible=uuid not in firm, unused_since=dict(entry.unused).get(uuid, 0)
        )
        for hold, entry in held
        for uuid in hold.gpus
    }


def waiters_in(entries: Iterable[Entry]) -> tuple[Waiter, ...]:
    waiters: list[Waiter] = []
    for entry in entries:
        tasks: Counter[int] = Counter()
        for want in entry.wants:
            tasks[want.needs] += want.tasks
        waiters += (Waiter(_other(entry, min(want.since for want in entry.wants)), *each) for each in tasks.items())
    return tuple(sorted(waiters, key=lambda waiter: waiter.who.since))


def _other(entry: Entry, since: float = 0) -> Other:
    return Other(user_name(entry.user), entry.pid, since, entry.is_frozen)


class Turns:
    def __init__(self, locks: HostLocks, run: str, gpus: Collection[str], pid: int) -> None:
        """Join the host's board. `pid` is the process that the other runs are told of."""
        self.board = Board(locks.scope)
        self._locks = locks
        self._gpus = frozenset(gpus)
        self.entry = Entry(hashlib.sha256(run.encode()).hexdigest()[:16], os.geteuid(), pid, tuple(gpus))
        self.rivals: list[Entry] = []  # The other runs that may use some of the same GPUs
        self.standings: dict[str, Standing] = {}  # Only those that are not plainly ours to take
        self.must_stop: set[int] = set()  # Of our holds
        self._served: dict[int, float] = {}  # By user. It outlasts the entries of short runs.
        self._unlisted_since: dict[str, float] = {}

    def note_served(self) -> None:
        self.entry = self.entry._replace(served=time.time())

    def update(self, holds: Sequence[Hold], wants: Sequence[Want] | None, *, settled: Collection[str] = ()) -> None:
        """Exchange entries with the other runs, and set `rivals`, `standings` and `must_stop`.

        `wants` is None while unknown. `settled` are held GPUs that do not change hands yet, whoever's turn it is.
        """
        self.entry = ours = self.entry._replace(holds=tuple(holds), wants=tuple(wants or ())[:_MOST_WANTS])
        self.board.receive()
        others = self.board.entries()
        now = time.time()
        self.rivals = [each for each in others if each.run != ours.run and not self._gpus.isdisjoint(each.gpus)]
        self.board.show(ours, at_once=bool(self.rivals), is_whole=wants is not None)
        self.standings = {}
        self.must_stop = set()
        if not self.rivals:
            return
        for entry in (ours, *others):
            self._served[entry.user] = max(self._served.get(entry.user, 0), entry.served)
        locked = set(filter(self._locks.claimed_by_another, self._gpus.union(*(each.gpus for each in self.rivals))))
        others = [_without_stale_holds(each, locked) for each in others]
        lost = self._lost(locked, [ours, *others], now)
        deal = TurnAssignment([ours, *others], now, self._served, locked, lost)
        if deal.to_stop:
            # A waiter may just have taken a GPU that no entry lists yet, so such a GPU counts as free for it.
            to_stop = TurnAssignment([ours, *others], now, self._served, locked=lost, lost=lost).to_stop
            self.must_stop = {each.hold.id for each in to_stop if each.entry is ours}
        holders = holders_in(each for each in others if each.run != ours.run)
        for uuid in self._gpus:
            decisive = deal
            on_it = [hold for hold in holds if uuid in hold.gpus]
            if on_it:
                holders.pop(uuid, None)  # If two runs have just chosen it, the lock decides.
                if uuid in settled or not any(each.wants for each in self.rivals):
                    continue
                # Whose would it be if our tasks on it ended now? We must know before they do.
                after = ours._replace(holds=tuple(hold for hold in holds if hold not in on_it), served=now)
                decisive = TurnAssignment([after, *others], now, self._served | {ours.user: now}, locked, lost)
            taker = decisive.kept.get(uuid)
            kept_for = _other(taker) if taker and taker.run != ours.run else None
            is_lent = bool(kept_for) and uuid in decisive.lent
            standing = Standing(holders.get(uuid), kept_for, is_lent, uuid in decisive.lent_briefly)
            if any(standing):
                self.standings[uuid] = standing

    def _lost(self, locked: Collection[str], entries: Iterable[Entry], now: float) -> set[str]:
        """Return the GPUs held by a frozen run, by a killed run's leftovers, or by a version that takes no turns."""
        listed = {uuid for each in entries if not each.is_frozen for hold in each.holds for uuid in hold.gpus}
        self._unlisted_since = {uuid: self._unlisted_since.get(uuid, now) for uuid in locked if uuid not in listed}
        return {uuid for uuid, since in self._unlisted_since.items() if since <= now - _UNLISTED_PATIENCE}


def _without_stale_holds(entry: Entry, locked: set[str]) -> Entry:
    """Drop the holds of a frozen run whose GPUs are not locked."""
    if not entry.is_frozen:
        return entry
    return entry._replace(holds=tuple(hold for hold in entry.holds if not locked.isdisjoint(hold.gpus)))
