"""Which jobs of a script wait for which.

Bash's order is the rule. The exceptions are jobs in the background, the passes of a loop, and consecutive calls of one
program. The last two overlap only until one of them clashes with an earlier one: it then waits for all before it.
Those that do overlap are lanes, and are watched while they run. A job in the background holds up only a `wait`.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import pairwise

from gpulease._jobs.plan.plan import Job, Plan, Step
from gpulease._jobs.script.uses import Uses
from gpulease._jobs.terms import Lane


class Role(Enum):
    WORK = auto()
    PROGRESS = auto()  # Such as `echo` and `ls`
    PAUSE = auto()
    NOTE = auto()  # Such as `echo` into a file
    CHORE = auto()  # Such as `mv`


class Kind(Enum):
    TOP = auto()
    LOOP = auto()
    PASS = auto()
    BACKGROUND = auto()


@dataclass(eq=False, slots=True)
class Scope:
    kind: Kind
    line: int = 0
    after: tuple[Step, ...] | None = None  # What its next job waits for. None until it has a job.
    beside: list[Step] = field(default_factory=list)  # Those that run side by side; in a loop, its passes
    background: list[Step] = field(default_factory=list)
    start: Step | None = None
    jobs: range = range(0)  # Their numbers
    work: int = 0  # How many of them need a GPU
    uses: Uses | None = None  # Of all its jobs but those in the background
    passes: list[Step] = field(default_factory=list)  # In a loop: the ends of those since the last clash
    overlapping: Uses | None = None  # Of those
    replacers: dict[str, range] = field(default_factory=dict)  # In a loop: the jobs of the last pass to replace a file
    has_changed_files: bool = False  # For all we know
    has_worked: bool = False  # It may have changed files that it does not name.
    has_sure_work: bool = False  # Not under an `if`
    lanes: list[int] = field(default_factory=list)  # In a loop: where each pass since the last clash starts

    def foreground(self) -> list[Step]:
        """Return the latest steps in the foreground. Those in `beside` come after those in `after`."""
        return self.beside or list(self.after or ())

    def everything(self) -> list[Step]:
        return [*self.foreground(), *self.background]

    def continue_after(self, step: Step) -> None:
        self.after = (step,)
        self.beside = []


@dataclass(slots=True)
class _Calls:
    """Consecutive calls of one program, which run side by side."""

    program: tuple[str, ...]
    uses: Uses
    line: int
    why: str  # They wait
    settings: set[Hashable]  # Of each
    lanes: list[int]  # The number of each, and the one after the last


class Order:
    def __init__(self, plan: Plan, *, implied: bool) -> None:
        self._plan = plan
        self.implied = implied  # Without it, only `wait` and `|| exit` make a job wait.
        self.scopes = [Scope(Kind.TOP, after=())]
        self._calls: _Calls | None = None
        self._overlaps: list[tuple[int, int, list[int]]] = []  # The line, the depth and the bounds of the lanes
        self._processes: dict[str, Step] = {}  # What is in the background, by what `$!` was
        self._latest_background: Step | None = None
        self.has_background = False  # That no `wait` has waited for
        self.changes_at_top = 0

    @property
    def follows_jobs(self) -> bool:
        """True if jobs come before this point, other passes of its loops aside."""
        return any(scope.has_changed_files for scope in self.scopes if scope.kind is not Kind.LOOP)

    @property
    def _depth(self) -> int:
        """The index of the scope that orders the next job."""
        return len(self.scopes) - 1 if self.implied else 0

    def open(self, kind: Kind, line: int) -> None:
        self.scopes.append(Scope(kind, line, jobs=range(len(self._plan.jobs), 0)))

    def close(self) -> None:
        scope = self.scopes.pop()
        parent = self.scopes[-1]
        scope.jobs = range(scope.jobs.start, len(self._plan.jobs))
        parent.has_changed_files |= scope.has_changed_files
        parent.has_sure_work |= scope.has_sure_work
        parent.has_worked |= scope.has_worked
        self.changes_at_top += parent.kind is Kind.TOP and scope.has_changed_files
        if scope.after is None or not self.implied:
            return
        self._calls = None
        if scope.kind is Kind.BACKGROUND:
            self._add_background(self._join(scope.everything()), parent)
            return
        end = self._join(scope.foreground())
        parent.background += scope.background
        if scope.kind is Kind.LOOP:
            parent.continue_after(end)
        else:
            self._place_pass(scope, parent)
            parent.beside.append(end)
            parent.passes.append(end)
        if scope.uses:
            self._add_uses(scope.uses)

    def add(
        self,
        job: Job,
        role: Role,
        *,
        background: bool = False,
        is_guard: bool = False,
        uses: Uses | None = None,
        program: tuple[str, ...] | None = None,
    ) -> None:
        """Add a job. A guard's failure would end the script. With a `program`, it may overlap other calls of that."""
        job.is_progress = role in (Role.PROGRESS, Role.PAUSE)
        self.scopes[-1].has_changed_files |= not job.is_progress
        self.scopes[-1].has_worked |= role in (Role.WORK, Role.CHORE)
        self.changes_at_top += len(self.scopes) == 1 and not job.is_progress
        kinds = [*(each.kind for each in self.scopes), *[Kind.BACKGROUND] * background]
        job.background_depth = max((depth for depth, kind in enumerate(kinds) if kind is Kind.BACKGROUND), default=0)
        # Under bash, a job with `&` would have started before the file tool or `sleep` after it.
        job.awaits_background = (
            self.has_background and role in (Role.PAUSE, Role.CHORE, Role.NOTE) and not job.background_depth
        )
        self.has_background |= background
        scope = self.scopes[self._depth]
        if role is Role.WORK and scope.kind is not Kind.TOP and not background:
            job.earlier_in_pass = sum(each.work for each in self.scopes)
            scope.work += 1
        job.after = self._after(self._depth)
        if not self.implied and not is_guard:
            scope.background.append(job)
        elif background:
            job.after = scope.after = self._join_foreground(scope)
            self._add_background(job, scope)
        elif program and uses and scope.kind is Kind.TOP and not is_guard:
            self._place_call(job, program, uses, scope)
        elif self._calls and role is Role.PROGRESS and not uses and not is_guard:  # An echo does not part two calls.
            job.after = tuple(scope.foreground())
            scope.beside = [job]
        else:
            job.after = self._join_foreground(scope)
            scope.after = (job,)
        if uses and not background:
            self._add_uses(uses)
        self._plan.add(job)

    def add_check(self, check: Step, *, after_all: bool) -> None:
        scope = self.scopes[self._depth]
        before = self._after(self._depth)
        check.after = self._join_foreground(scope) if after_all else before
        scope.after = (check,)
        scope.beside += [check] if scope.beside else []
        self._plan.steps.append(check)

    def name_process(self, id: str) -> None:
        if self._latest_background:
            self._processes[id] = self._latest_background

    def wait(self, ids: Sequence[str] = ()) -> None:
        """Add a barrier, for these processes or for all. In the background, it concerns only what was started there."""
        first = max(n for n, scope in enumerate(self.scopes) if scope.kind in (Kind.TOP, Kind.BACKGROUND))
        scopes = self.scopes[first if self.implied else 0 :]
        self._after(first)
        named = {self._processes.get(id) for id in ids}
        awaited = []
        for scope in scopes:
            is_for_all = not ids or None in named
            awaited += [*scope.foreground(), *(step for step in scope.background if is_for_all or step in named)]
            scope.background = [] if is_for_all else [step for step in scope.background if step not in named]
        self.has_background &= any(scope.background for scope in self.scopes)
        barrier = Step(tuple(dict.fromkeys(awaited)), "wait")
        self._plan.steps.append(barrier)
        self._calls = None
        scopes[0].has_changed_files = any(scope.has_changed_files for scope in scopes)
        for scope in scopes:
            scope.continue_after(barrier)

    def is_other_pass(self, scopes: tuple[Scope, ...]) -> bool:
        for ours, theirs in zip(self.scopes, scopes, strict=False):
            if ours is not theirs:
                return ours.kind is theirs.kind is Kind.PASS
        return False

    def assign_lanes(self) -> None:
        """Tell each job which lanes it lies in. One with `&` is in none, as it overlaps on the user's word."""
        for line, depth, bounds in sorted(self._overlaps, key=lambda each: each[1]):
            for start, stop in pairwise(bounds) if len(bounds) > 2 else ():
                lane = Lane(line, bounds[0], start, stop, bounds[-1])
                self._plan.has_lanes = True
                for job in self._plan.jobs[start:stop]:
                    job.lanes += (lane,) * (job.background_depth <= depth)

    def _add_background(self, step: Step, scope: Scope) -> None:
        self._plan.side_by_side["what ends in &"] = None
        scope.background.append(step)
        self._latest_background = step
        self.has_background = True

    def _place_call(self, job: Job, program: tuple[str, ...], uses: Uses, scope: Scope) -> None:
        calls = self._calls if self._calls and self._calls.program == program else None
        if calls and (clash := uses.clash_with(calls.uses, is_call=True)):
            job.why = clash.reason
        elif calls and (uses.settings, job.digest) in calls.settings:
            job.why = "it repeats the values of an earlier call"
        if calls and not job.why:
            job.why = calls.why
            self._plan.side_by_side[f"the calls of {program[0]} from line {calls.line}"] = None
        else:
            job.after = scope.after = self._join_foreground(scope)
            calls = self._calls = _Calls(program, Uses(), job.line, job.why, set(), [0])
            self._overlaps.append((job.line, 0, calls.lanes))
        calls.lanes[-1:] = [len(self._plan.jobs), len(self._plan.jobs) + 1]
        calls.uses.update(uses)
        calls.settings.add((uses.settings, job.digest))
        scope.beside.append(job)

    def _place_pass(self, scope: Scope, loop: Scope) -> None:
        """Order a pass that has ended, since only now is all known that it names."""
        start = scope.start
        if not start or not loop.passes or loop.passes[-1] in start.after:  # A `wait` parts it from all before it.
            loop.passes = []
            loop.overlapping = None
        elif scope.uses and loop.overlapping and (clash := scope.uses.clash_with(loop.overlapping, is_call=False)):
            loop.after = (*(step for step in loop.after or () if step not in start.after), start)
            start.after = tuple(loop.passes)
            start.why = clash.reason
            loop.beside = []
            loop.passes = []
            loop.overlapping = None
            text = f"a pass of this loop waits for those before it, because {clash.reason}."
            self._plan.note(loop.line, text, f"turns {loop.line}")
            if clash.shared:  # A part of a pass could not count on that file.
                self._plan.wholes += [loop.replacers[clash.shared], scope.jobs]
        elif scope.has_sure_work or scope.work:
            self._plan.side_by_side[f"the passes of the loop at line {loop.line}"] = None
        if not loop.passes:
            loop.lanes = []
            self._overlaps.append((loop.line, len(self.scopes) - 1, loop.lanes))
        loop.lanes[-1:] = [scope.jobs.start, scope.jobs.stop]
        if scope.uses:
            loop.overlapping = loop.overlapping or Uses()
            loop.overlapping.update(scope.uses)
            loop.replacers.update(dict.fromkeys(scope.uses.replaced, scope.jobs))

    def _add_uses(self, uses: Uses) -> None:
        """Count the uses for the pass that this lies in."""
        scope = self.scopes[-1]
        if scope.uses:
            scope.uses.update(uses)
        elif any(each.kind is Kind.PASS for each in self.scopes):
            scope.uses = uses  # Nobody else keeps it.

    def _after(self, depth: int) -> tuple[Step, ...]:
        scope = self.scopes[depth]
        if scope.after is None:
            parent = self.scopes[depth - 1]
            before = list(self._after(depth - 1))
            if scope.kind is not Kind.PASS:
                before = parent.foreground()
            scope.start = Step(tuple(before))
            scope.after = (scope.start,)
            self._plan.steps.append(scope.start)
        return scope.after

    def _join_foreground(self, scope: Scope) -> tuple[Step, ...]:
        """Return one step that follows all that is in the foreground."""
        before = scope.foreground()
        scope.beside = []
        self._calls = None
        return (self._join(before),) if before else ()

    def _join(self, steps: Iterable[Step]) -> Step:
        distinct = tuple(dict.fromkeys(steps))
        if len(distinct) == 1:
            return distinct[0]
        self._plan.steps.append(Step(distinct))
        return self._plan.steps[-1]
