"""Whose turn it is, among the runs of one host.

Each run shows the others what it holds and wants, and all apply this one rule to the same entries. So they agree
with nobody in charge. The host's locks, not this rule, are what keeps two runs off one GPU. Times are Unix seconds.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from gpulease._model.victims import fewest


class Hold(NamedTuple):
    """The GPUs of one task, or of a group's ranks on this host."""

    id: int
    gpus: tuple[str, ...]
    since: float
    priority: float = 0
    yields_at: float = math.inf  # From when it may be pre-empted
    is_leaving: bool = False


class Want(NamedTuple):
    """Waiting tasks that are alike."""

    gpus: tuple[str, ...]  # Those that would do
    needs: int  # How many of them each task takes
    tasks: int
    since: float
    priority: float = 0
    preemptible: bool = False


class Entry(NamedTuple):
    """All that one process shows. It names no command."""

    run: str  # The same for the workers of one cluster
    user: int
    pid: int
    gpus: tuple[str, ...] = ()  # Its pool
    served: float = 0  # When it last took a GPU, or gave one up
    holds: tuple[Hold, ...] = ()
    wants: tuple[Want, ...] = ()  # In the order in which it would start them
    is_frozen: bool = False


class Held(NamedTuple):
    entry: Entry
    hold: Hold


class Deal:
    """Gives each GPU that is free, or can be freed, to the next in turn."""

    def __init__(
        self,
        entries: Iterable[Entry],
        now: float,
        served: Mapping[int, float],
        locked: Collection[str] = (),
        lost: Collection[str] = (),
    ) -> None:
        """`served` is by user. `lost` are the GPUs whose holders take no turns, so that nothing waits for them."""
        self.kept: dict[str, Entry] = {}
        self.lent: set[str] = set()  # Kept for a wide task that has long to wait, so preemptible work may use them
        self.to_stop: list[Held] = []
        self._now, self._served, self._locked, self._lost = now, served, locked, lost
        self._holders: defaultdict[str, list[Held]] = defaultdict(list)
        self._by_user: Counter[int] = Counter()
        self._by_run: Counter[str] = Counter()
        waiting = []
        for entry in entries:
            self._count(entry, len({uuid for hold in entry.holds if not hold.is_leaving for uuid in hold.gpus}))
            for hold in entry.holds:
                for uuid in hold.gpus:
                    self._holders[uuid].append(Held(entry, hold))
            if entry.wants and not entry.is_frozen:
                waiting.append((entry, deque(entry.wants)))
        wanted = {uuid for entry, wants in waiting for want in wants for uuid in want.gpus}
        obtainable = {uuid for uuid in wanted if self._is_coming(uuid) or self._may_yield(uuid)}
        while waiting and not obtainable <= self.kept.keys():
            entry, wants = turn = self._next(waiting)
            want = wants.popleft()
            if self._serve(entry, want) and want.tasks > 1:
                wants.appendleft(want._replace(tasks=want.tasks - 1, since=now))
            if not wants:
                waiting.remove(turn)

    def _next(self, waiting: Sequence[tuple[Entry, deque[Want]]]) -> tuple[Entry, deque[Want]]:
        """The user who holds the fewest, then who has waited longest. Of that user's runs, priority comes first."""

        def of_user(turn: tuple[Entry, deque[Want]]) -> tuple[float, ...]:
            user, want = turn[0].user, turn[1][0]
            return self._by_user[user], max(self._served.get(user, 0), want.since), user

        def of_run(turn: tuple[Entry, deque[Want]]) -> tuple[float, int, float, str]:
            entry, want = turn[0], turn[1][0]
            return -want.priority, self._by_run[entry.run], max(entry.served, want.since), entry.run

        user = min(waiting, key=of_user)[0].user
        return min((turn for turn in waiting if turn[0].user == user), key=of_run)

    def _serve(self, entry: Entry, want: Want) -> bool:
        """Returns whether one task has all that it needs, or soon will."""
        options = [uuid for uuid in want.gpus if uuid not in self.kept and uuid not in self._lost]
        if len(options) < want.needs:
            return False
        options.sort(key=lambda uuid: bool(self._holders[uuid]))
        victims = self._victims(entry, want, options, self._now)
        for victim in victims or ():
            self.to_stop.append(victim)
            self._count(victim.entry, -len(victim.hold.gpus))
        chosen = [uuid for uuid in options if self._is_coming(uuid)][: want.needs]
        if victims is None and self._victims(entry, want, options, math.inf) is None:
            self.lent.update(chosen)
        self.kept |= dict.fromkeys(chosen, entry)
        self._count(entry, len(chosen))
        return victims is not None

    def _victims(self, entry: Entry, want: Want, options: Sequence[str], by: float) -> list[Held] | None:
        def suffice(stopped: Sequence[Held]) -> bool:
            return sum(self._is_coming(uuid, stopped) for uuid in options) >= want.needs

        if suffice([]):
            return []
        holders = dict.fromkeys(held for uuid in options if self._may_yield(uuid) for held in self._holders[uuid])
        ripe = [held for held in holders if held.hold.yields_at <= by and not self._is_leaving(held)]
        ripe.sort(key=lambda held: (-self._by_user[held.entry.user], held.hold.priority, -held.hold.since))
        outranked = [held for held in ripe if held.entry.user == entry.user and held.hold.priority < want.priority]
        # Its own run's tasks go first, because its scheduler would stop them anyway.
        own = [held for held in outranked if held.entry.run == entry.run]
        return fewest(own, suffice) or fewest([*outranked, *self._beyond_their_turn(ripe, entry, want)], suffice)

    def _beyond_their_turn(self, ripe: Iterable[Held], entry: Entry, want: Want) -> list[Held]:
        """Preemptible work stops other such work only to even things out, or two would swap for ever."""
        mine, theirs, found = self._by_user[entry.user], self._by_user.copy(), []
        for held in (each for each in ripe if each.entry.user != entry.user):
            user, size = held.entry.user, sum(1 / len(self._holders[uuid]) for uuid in held.hold.gpus)
            if mine + want.needs <= theirs[user] - size if want.preemptible else mine < theirs[user]:
                theirs[user] -= size  # type: ignore[assignment]
                found.append(held)
        return found

    def _is_coming(self, uuid: str, stopped: Sequence[Held] = ()) -> bool:
        """Whether it is free, or will be once those that are told to stop have."""
        if holders := self._holders[uuid]:
            return all(self._is_leaving(held) or held in stopped for held in holders)
        return uuid not in self._locked

    def _is_leaving(self, held: Held) -> bool:
        return held.hold.is_leaving or held in self.to_stop

    def _may_yield(self, uuid: str) -> bool:
        holders = self._holders[uuid]
        return bool(holders) and all(each.hold.yields_at < math.inf or each.hold.is_leaving for each in holders)

    def _count(self, entry: Entry, gpus: int) -> None:
        self._by_user[entry.user] += gpus
        self._by_run[entry.run] += gpus
