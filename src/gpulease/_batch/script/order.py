"""Which jobs of a script wait for which."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from gpulease._batch.plan import Job, Plan, Step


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
    after: tuple[Step, ...] | None = None  # What its next job waits for. None until it has a job.
    beside: list[Step] = field(default_factory=list)  # Those that run side by side; in a loop, its passes
    background: list[Step] = field(default_factory=list)
    start: Step | None = None
    end: Step | None = None
    jobs: range = range(0)  # Their numbers
    work: int = 0  # How many of them need a GPU
    takes_turns: bool = False
    has_changed_files: bool = False  # For all we know
    has_sure_work: bool = False  # Not under an `if`

    def everything(self) -> list[Step]:
        return [*(self.after or ()), *self.beside, *self.background]


class Order:
    def __init__(self, plan: Plan, *, implied: bool) -> None:
        """Without `implied`, only `wait` and `|| exit` make a job wait."""
        self._plan, self.implied = plan, implied
        self.scopes = [Scope(Kind.TOP, ())]

    @property
    def follows_jobs(self) -> bool:
        """Whether jobs come before this point, other passes of its loops aside."""
        return any(scope.has_changed_files for scope in self.scopes if scope.kind is not Kind.LOOP)

    @property
    def _depth(self) -> int:
        """Of the scope that orders the next job."""
        return len(self.scopes) - 1 if self.implied else 0

    def open(self, kind: Kind) -> None:
        self.scopes.append(Scope(kind, jobs=range(len(self._plan.jobs), 0)))

    def close(self) -> None:
        scope = self.scopes.pop()
        parent = self.scopes[-1]
        scope.jobs = range(scope.jobs.start, len(self._plan.jobs))
        if scope.takes_turns:
            self._plan.wholes.append(scope.jobs)
        parent.has_changed_files |= scope.has_changed_files
        parent.has_sure_work |= scope.has_sure_work
        if scope.after is None or not self.implied:
            return
        scope.end = self._join(scope.beside if scope.kind is Kind.LOOP and scope.beside else scope.everything())
        if scope.kind is Kind.LOOP:
            parent.after, parent.beside, parent.background = (scope.end,), [], []
        else:
            (parent.beside if scope.kind is Kind.PASS else parent.background).append(scope.end)

    def add(self, job: Job, role: Role, *, background: bool, is_guard: bool, following: Job | None) -> None:
        """`is_guard`: its failure would end the script. `following`: the job before it on its line or in its call."""
        self.scopes[-1].has_changed_files |= role not in (Role.PROGRESS, Role.PAUSE)
        scope = self.scopes[self._depth]
        job.is_progress = role in (Role.PROGRESS, Role.PAUSE)
        if role is Role.WORK and scope.kind is not Kind.TOP and not background:
            job.lead, scope.work = sum(each.work for each in self.scopes), scope.work + 1
        job.after = self._after(self._depth)
        if not self.implied and not is_guard:
            scope.background.append(job)
        elif background:
            job.after = scope.after = self._settle(scope)
            scope.background.append(job)
        elif role in (Role.NOTE, Role.CHORE):
            if role is Role.CHORE:
                scope.beside, scope.background = scope.beside + scope.background, []
            job.after, scope.after = self._settle(scope), (job,)
        elif scope.kind is not Kind.TOP or is_guard or role is Role.PAUSE:
            job.after, scope.after = (*job.after, *filter(None, [following])), (job,)
        elif role is Role.PROGRESS:
            job.after, scope.beside = (*job.after, *scope.beside), [job]
        else:
            job.after = (*job.after, *filter(None, [following]))
            scope.beside.append(job)
        self._plan.add(job)

    def add_check(self, check: Step, *, after_all: bool) -> None:
        scope, before = self.scopes[self._depth], self._after(self._depth)
        check.after, scope.after = self._settle(scope) if after_all else before, (check,)
        self._plan.steps.append(check)

    def wait(self) -> None:
        """In the background, it concerns only what was started there."""
        first = max(n for n, scope in enumerate(self.scopes) if scope.kind in (Kind.TOP, Kind.BACKGROUND))
        scopes = self.scopes[first if self.implied else 0 :]
        self._after(first)
        barrier = self._join(step for scope in scopes for step in scope.everything())
        scopes[0].has_changed_files = any(scope.has_changed_files for scope in scopes)
        for scope in scopes:
            scope.after, scope.beside, scope.background = (barrier,), [], []

    def is_other_pass(self, scopes: tuple[Scope, ...]) -> bool:
        parting = self._parting(scopes)
        return parting is not None and parting[0].kind is parting[1].kind is Kind.PASS

    def keep_apart(self, job: Job, earlier: Job, its_scopes: tuple[Scope, ...]) -> bool:
        """Make `job` follow `earlier`. Returns whether that makes two passes of a loop take turns."""
        if not self.implied:
            return False
        if parting := self._parting(its_scopes):
            ours, theirs = parting
            if not (ours.kind is theirs.kind is Kind.PASS and ours.start and theirs.end):
                return False
            if theirs.end not in ours.start.after:
                ours.start.after += (theirs.end,)
            if not theirs.takes_turns:  # They share a file, which a part of a pass could not count on.
                self._plan.wholes.append(theirs.jobs)
            ours.takes_turns = theirs.takes_turns = True
            return True
        if earlier is not job:
            job.after += (earlier,)
        return False

    def _parting(self, scopes: tuple[Scope, ...]) -> tuple[Scope, Scope] | None:
        """The outermost of the open scopes that differs from these, and its counterpart."""
        return next((pair for pair in zip(self.scopes, scopes, strict=False) if pair[0] is not pair[1]), None)

    def _after(self, depth: int) -> tuple[Step, ...]:
        scope = self.scopes[depth]
        if scope.after is None:
            parent, before = self.scopes[depth - 1], list(self._after(depth - 1))
            before += parent.beside if scope.kind is not Kind.PASS else ()
            before += parent.background if scope.kind is Kind.LOOP else ()
            scope.start = Step(tuple(before))
            scope.after = (scope.start,)
            self._plan.steps.append(scope.start)
        return scope.after

    def _settle(self, scope: Scope) -> tuple[Step, ...]:
        """One step for all that is in the foreground."""
        before, scope.beside = [*(scope.after or ()), *scope.beside], []
        return (self._join(before),) if before else ()

    def _join(self, steps: Iterable[Step]) -> Step:
        distinct = tuple(dict.fromkeys(steps))
        if len(distinct) == 1:
            return distinct[0]
        self._plan.steps.append(Step(distinct))
        return self._plan.steps[-1]
