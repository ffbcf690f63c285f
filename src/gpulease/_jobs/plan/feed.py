"""Which jobs of a plan may be submitted now."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from gpulease._jobs.plan.plan import Job, Plan, Step

# Dask gets a long file piece by piece, so that it starts at once and memory stays small.
WINDOW, PIECE = 10_000, 500


class Feed:
    def __init__(self, plan: Plan, when_done: Callable[[Job], int]) -> None:
        """`when_done` is greater for a job that succeeded later, and 0 for one that has not."""
        self.done_earlier = _still_done(plan, when_done)
        self.outdated: list[Job] = []  # Done earlier, although work that they follow is still to do
        self._look_at_what_follows_changes(plan)
        self.not_run = 0  # Because something before them failed
        self.passed_over: list[Job] = []  # Those, until someone takes them from here
        self.objections: list[str] = []
        self._followers: defaultdict[Step, list[Step]] = defaultdict(list)
        self._awaited = {step: len(step.after) for step in plan.steps if step.after}
        self._blocked: set[Step] = set()
        # Each kind of request has its own window, or many jobs of one kind would hide one that fits an idle GPU.
        self._ready: dict[Hashable, list[tuple[int, int, Job]]] = {job.options.resources: [] for job in plan.jobs}
        self._window = max(WINDOW // max(len(self._ready), 1), PIECE)
        self._submitted: Counter[Hashable] = Counter()
        self._may_have_room: dict[Hashable, None] = {}
        self._in_line: set[Job] = set()  # Those in `_ready` that have not been singled out since
        self._singled_out: set[Job] = set()
        self._alone: list[Job] = []
        for step in plan.steps:
            for earlier in step.after:
                self._followers[earlier].append(step)
        self._reach([step for step in plan.steps if not step.after])

    def _look_at_what_follows_changes(self, plan: Plan) -> None:
        changed: set[Step] = set()
        for step in plan.steps if self.done_earlier else ():
            is_work = isinstance(step, Job) and not step.is_progress
            if changed.isdisjoint(step.after) and not (is_work and step not in self.done_earlier):
                continue
            changed.add(step)
            if isinstance(step, Job) and step in self.done_earlier:
                if is_work:
                    self.outdated.append(step)
                elif not step.label:  # Such as `cat results`, which will have news
                    self.done_earlier.remove(step)

    def take(self) -> list[Job]:
        """Some that have the same options and priority. None if all must wait."""
        if self._alone:
            self._submitted[self._alone[-1].options.resources] += 1
            return [self._alone.pop()]
        for kind in sorted(self._may_have_room, key=lambda kind: self._ready[kind][:1]):
            ready, jobs = self._ready[kind], list[Job]()
            room = min(self._window - self._submitted[kind], PIECE)
            if room >= min(len(ready), PIECE // 10):  # Each submission has a cost of its own.
                while ready and len(jobs) < room and (not jobs or _go_together(jobs[0], ready[0][2])):
                    if (job := heapq.heappop(ready)[2]) in self._in_line:
                        self._in_line.remove(job)
                        jobs.append(job)
            if jobs:
                self._submitted[kind] += len(jobs)
                return jobs
            del self._may_have_room[kind]
        return []

    def single_out(self, job: Job) -> None:
        """It is taken by itself, as soon as the order allows."""
        self._singled_out.add(job)
        if job in self._in_line:
            self._in_line.remove(job)
            self._alone.append(job)

    def ended(self, job: Job, *, succeeded: bool) -> None:
        self._submitted[job.options.resources] -= 1
        self._may_have_room[job.options.resources] = None
        self._reach(self._pass(job, blocks=not succeeded and job.is_needed))

    def _reach(self, steps: list[Step]) -> None:
        while steps:
            step = steps.pop()
            blocks = step in self._blocked
            if isinstance(step, Job) and step not in self.done_earlier:
                if not blocks and step in self._singled_out:
                    self._alone.append(step)
                    continue
                if not blocks:
                    self._in_line.add(step)
                    heapq.heappush(self._ready[step.options.resources], (-step.options.priority, step.number, step))
                    self._may_have_room[step.options.resources] = None
                    continue
                self.not_run += 1
                self.passed_over.append(step)
            elif not blocks and (objection := step.objection()):
                self.objections.append(objection)
                blocks = True
            steps += self._pass(step, blocks=blocks)

    def _pass(self, step: Step, *, blocks: bool) -> list[Step]:
        """Returns the steps that waited for nothing else."""
        followers, reached = self._followers.pop(step, []), []
        if blocks:
            self._blocked.update(followers)
        for follower in followers:
            self._awaited[follower] -= 1
            if not self._awaited[follower]:
                reached.append(follower)
        return reached


def _still_done(plan: Plan, when_done: Callable[[Job], int]) -> set[Job]:
    done, count = {job for job in plan.jobs if when_done(job)}, 0
    while count != len(done):
        count = len(done)
        for jobs in (plan.jobs[each.start : each.stop] for each in plan.wholes):
            if not done.issuperset(jobs):
                done.difference_update(jobs)
        for job in plan.jobs:
            if job in done and any(each not in done or when_done(each) > when_done(job) for each in job.made_from):
                done.remove(job)
    return done


def _go_together(first: Job, second: Job) -> bool:
    return first.options is second.options and first.lead == second.lead
