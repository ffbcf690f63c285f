"""Which watched jobs must not start yet, after what their clashes have shown."""

import math
import time
from collections.abc import Callable, Iterable, Mapping

from gpulease._host.calls.programs import program_of
from gpulease._host.child.site.gpulease_watch import FIRST_SECONDS_OF_NAMES
from gpulease._jobs.terms import Lane, Terms

_SECOND = 1.1  # Between two starts, so that each job sees another time of day


class Starts:
    def __init__(
        self, in_pool: Mapping[int, Terms], first_unfinished: Callable[[int], float], command_of: Callable[[int], str]
    ) -> None:
        self._in_pool = in_pool
        self._first_unfinished = first_unfinished  # Of the jobs from this id on
        self._command_of = command_of
        self.in_turns: set[int] = set()  # The lines of loops and calls
        self.staggered: dict[str, float] = {}  # By program: how long it may take to name its folder
        self.alone: dict[int, set[str]] = {}  # By job: the programs that it cannot run beside
        self.not_before: dict[int, float] = {}
        self.restarted: set[int] = set()
        self.is_timing = False  # Time alone may let a job start.
        self._started: dict[int, float] = {}  # Those in the pool that have no folder yet
        self._named: set[int] = set()
        self._latest: dict[str, float] = {}  # By program: when one last started, or named its folder
        self._unnamed: dict[int, Terms] = {}  # The staggered jobs in the pool

    def is_its_turn(self, terms: Terms) -> bool:
        return self.is_first(lane for lane in terms.lanes if lane.line in self.in_turns)

    def is_first(self, lanes: Iterable[Lane]) -> bool:
        """Return whether all lanes before these have ended."""
        return all(self._first_unfinished(lane.first) >= lane.start for lane in lanes)

    def obstacle(self, id: int, terms: Terms) -> str:
        """Return what the job waits for, or "" if it may start."""
        if not self.is_its_turn(terms):
            return "takes turns with those before it"
        if id in self.alone:
            others = (each for each in self._in_pool.values() if terms.is_background or not each.is_background)
            if any(each.program in self.alone[id] for each in others):
                return "waits for a port"
        if time.time() < self.not_before.get(id, 0) or (self.is_staggered(terms) and self._is_too_soon(id, terms)):
            self.is_timing = True
            return "waits for a second of its own"
        return ""

    def is_staggered(self, terms: Terms) -> bool:
        return terms.is_timed or terms.program in self.staggered

    def unnamed_before(self, id: int, terms: Terms) -> int | None:
        """Return this job's counterpart in the pass before, if that may yet name a folder by the time."""
        other = terms.counterpart_before(id)
        if not other or other in self._named or self._first_unfinished(other) != other:
            return None
        is_late = time.time() > self._started.get(other, math.inf) + FIRST_SECONDS_OF_NAMES
        return None if is_late or program_of(self._command_of(other)) != terms.program else other

    def note_taken(self, id: int, terms: Terms) -> None:
        if self.is_staggered(terms):
            self._unnamed[id] = terms

    def note_start(self, id: int, when: float) -> None:
        if id not in self._started:
            self._started[id] = when
            self._latest[self._in_pool[id].program] = time.time()

    def note_named(self, id: int, terms: Terms) -> None:
        """Note that the job has made a folder with the time in its name."""
        self._named.add(id)
        self._unnamed.pop(id, None)
        self._latest[terms.program] = time.time()

    def note_gone(self, id: int, terms: Terms, *, has_run: bool) -> None:
        if self._unnamed.pop(id, None) and has_run and id not in self._started:
            self._latest[terms.program] = time.time()
        self._started.pop(id, None)
        self._named.discard(id)

    def stagger(self, program: str, patience: float) -> None:
        self.staggered[program] = max(patience, self.staggered.get(program, 0))
        unnamed = (id for id in self._started if id not in self._named)
        self._unnamed.update((id, self._in_pool[id]) for id in unnamed if self._in_pool[id].program == program)

    def _is_too_soon(self, id: int, terms: Terms) -> bool:
        """Starts are a second apart. Imports take more or less time, so a second try also waits for folders."""
        now = time.time()
        for other, theirs in self._unnamed.items():
            is_strict = id in self.restarted or other in self.restarted
            patience = self.staggered.get(terms.program, 0) if is_strict else 0
            if theirs.program == terms.program and now < self._started.get(other, math.inf) + patience:
                return True
        if now < self._latest.get(terms.program, 0) + _SECOND:
            return True
        before = self.unnamed_before(id, terms)
        return bool(before) and (id in self.restarted or before not in self._started)
