"""Whose turn it is among the runs of one host, and which tasks stop to make room.

Each run shows the others what it holds and wants, and all apply this one rule to the same entries. So they agree
with nobody in charge. The host's locks, not this rule, are what keeps two runs off one GPU. Times are Unix seconds.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeVar

from gpulease._model.request import SHORT

Victim = TypeVar("Victim")

_MOST_TRIED = 300  # Sets of one size


class Hold(NamedTuple):
    """The GPUs of one task, or of a group's ranks on this host."""

    id: int
    gpus: tuple[str, ...]
    since: float
    priority: float = 0
    yields_at: float = math.inf  # From when it may be pre-empted
    is_leaving: bool = False
    ends_at: float = math.inf  # By its timeout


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
    unused: tuple[tuple[str, float], ...] = ()  # The GPUs that its tasks have long given no work, and since when


class Held(NamedTuple):
    entry: Entry
    hold: Hold


class TurnAssignment:
    """An assignment of each GPU that is free, or can be freed, to the next run in turn."""

    def __init__(
        self,
        entries: Iterable[Entry],
        now: float,
        served: Mapping[int, float],
        locked: Collection[str] = (),
        lost: Collection[str] = (),
    ) -> None:
        """Make the assignment. `served` is by user. Nothing waits for `lost` GPUs, whose holders take no turns."""
        self.kept: dict[str, Entry] = {}
        self.lent: set[str] = set()  # Kept for a wide task that has long to wait, so preemptible work may use them
        self.lent_briefly: set[str] = set()  # It has to wait for longer than any short task runs.
        self.to_stop: list[Held] = []
        self._now = now
        self._served = served
        self._locked = locked
        self._lost = lost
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
        obtainable = {uuid for uuid in wanted if self._will_be_free(uuid) or self._is_preemptible(uuid)}
        while waiting and not obtainable <= self.kept.keys():
            entry, wants = turn = self._next(waiting)
            want = wants.popleft()
            if self._serve(entry, want) and want.tasks > 1:
                wants.appendleft(want._replace(tasks=want.tasks - 1, since=now))
            if not wants:
                waiting.remove(turn)

    def _next(self, waiting: Sequence[tuple[Entry, deque[Want]]]) -> tuple[Entry, deque[Want]]:
        """Pick the user who holds the fewest, then who has waited longest. Of that user's runs, priority is first."""

        def of_user(turn: tuple[Entry, deque[Want]]) -> tuple[float, ...]:
            entry, wants = turn
            return self._by_user[entry.user], max(self._served.get(entry.user, 0), wants[0].since), entry.user

        def of_run(turn: tuple[Entry, deque[Want]]) -> tuple[float, int, float, str]:
            entry, wants = turn
            return -wants[0].priority, self._by_run[entry.run], max(entry.served, wants[0].since), entry.run

        user = min(waiting, key=of_user)[0].user
        return min((turn for turn in waiting if turn[0].user == user), key=of_run)

    def _serve(self, entry: Entry, want: Want) -> bool:
        """Keep GPUs for one task, and return whether it has all that it needs, or soon will."""
        options = [uuid for uuid in want.gpus if uuid not in self.kept and uuid not in self._lost]
        if len(options) < want.needs:
            return False
        options.sort(key=lambda uuid: bool(self._holders[uuid]))
        victims = self._victims(entry, want, options, self._now)
        for victim in victims or ():
            self.to_stop.append(victim)
            self._count(victim.entry, -len(victim.hold.gpus))
        chosen = [uuid for uuid in options if self._will_be_free(uuid)][: want.needs]
        if victims is None and self._victims(entry, want, options, math.inf) is None:
            self.lent.update(chosen)
            if sum(map(self._may_be_free_soon, options)) < want.needs:
                self.lent_briefly.update(chosen)
        self.kept |= dict.fromkeys(chosen, entry)
        self._count(entry, len(chosen))
        return victims is not None

    def _victims(self, entry: Entry, want: Want, options: Sequence[str], by: float) -> list[Held] | None:
        def suffice(stopped: Sequence[Held]) -> bool:
            return sum(self._will_be_free(uuid, stopped) for uuid in options) >= want.needs

        if suffice([]):
            return []
        holders = dict.fromkeys(held for uuid in options if self._is_preemptible(uuid) for held in self._holders[uuid])
        stoppable = [held for held in holders if held.hold.yields_at <= by and not self._is_leaving(held)]
        stoppable.sort(key=lambda held: (-self._by_user[held.entry.user], held.hold.priority, -held.hold.since))
        outranked = [held for held in stoppable if held.entry.user == entry.user and held.hold.priority < want.priority]
        # Its own run's tasks go first, because its scheduler would stop them anyway.
        own = [held for held in outranked if held.entry.run == entry.run]
        return fewest(own, suffice) or fewest([*outranked, *self._beyond_their_turn(stoppable, entry, want)], suffice)

    def _beyond_their_turn(self, stoppable: Iterable[Held], entry: Entry, want: Want) -> list[Held]:
        """Return other users' excess holds. Preemptible work may only even things out, or two would swap for ever."""
        mine = self._by_user[entry.user]
        theirs = self._by_user.copy()
        found = []
        for held in (each for each in stoppable if each.entry.user != entry.user):
            user = held.entry.user
            size = sum(1 / len(self._holders[uuid]) for uuid in held.hold.gpus)
            if mine + want.needs <= theirs[user] - size if want.preemptible else mine < theirs[user]:
                theirs[user] -= size  # type: ignore[assignment]
                found.append(held)
        return found

    def _will_be_free(self, uuid: str, stopped: Sequence[Held] = ()) -> bool:
        """Return whether the GPU is free, or will be once the tasks that are told to stop have."""
        if holders := self._holders[uuid]:
            return all(self._is_leaving(held) or held in stopped for held in holders)
        return uuid not in self._locked

    def _may_be_free_soon(self, uuid: str) -> bool:
        """Return whether only borrowers can be on the GPU. If they were a reason to lend more, that would never end."""
        holds = [held.hold for held in self._holders[uuid] if not self._is_leaving(held)]
        return all(hold.ends_at <= self._now + SHORT or hold.yields_at < math.inf for hold in holds)

    def _is_leaving(self, held: Held) -> bool:
        return held.hold.is_leaving or held in self.to_stop

    def _is_preemptible(self, uuid: str) -> bool:
        holders = self._holders[uuid]
        return bool(holders) and all(each.hold.yields_at < math.inf or each.hold.is_leaving for each in holders)

    def _count(self, entry: Entry, gpus: int) -> None:
        self._by_user[entry.user] += gpus
        self._by_run[entry.run] += gpus


def fewest(candidates: Sequence[Victim], suffice: Callable[[Sequence[Victim]], bool]) -> list[Victim] | None:
    """Return the fewest candidates that suffice, preferring earlier ones, or None if all together do not."""
    if not suffice(candidates):
        return None
    for size in range(len(candidates)):
        if math.comb(len(candidates), size) > _MOST_TRIED:
            break
        for found in combinations(candidates, size):
            if suffice(found):
                return list(found)
    # Too many to compare: take the shortest start of the list that does, and spare whoever is not needed.
    chosen = next(list(candidates[:end]) for end in range(len(candidates) + 1) if suffice(candidates[:end]))
    for victim in reversed(chosen):
        rest = [each for each in chosen if each is not victim]
        if suffice(rest):
            chosen = rest
    return chosen
