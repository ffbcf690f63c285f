"""What the earlier runs in a folder have done, and where going on from there may not give what a fresh run gives."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpulease._host.calls.programs import program_of
from gpulease._jobs.plan.plan import Job, Plan, Step, place
from gpulease._jobs.store.journal import Record, identity_of

_APPENDS = re.compile(r">>|\btee +(-a|--append)")
_AGAIN = "To run a line again, change it, for example with a comment at its end, and resume."


def unfinished_tries(records: Sequence[Record]) -> dict[tuple[str, int, str], list[str]]:
    """Return, by command, the run of each try that has begun in a Slurm job since the command last ended."""
    tries: dict[tuple[str, int, str], list[str]] = {}
    for record in records:
        if record.get("event") == "began":
            tries.setdefault(tuple(record["job"]), []).append(record["run"])
        elif tries and "repeat" in record:
            tries.pop(identity_of(record), None)
    return tries


class Done(NamedTuple):
    """The jobs of a plan that do not run again."""

    jobs: set[Job]
    outdated: list[Job]  # Those of them that follow work which is still to do


def find_done(plan: Plan, when_done: Callable[[Job], int]) -> Done:
    """Return what need not run again. `when_done` is greater for a later success, and 0 for none."""
    done = Done(_still_done(plan, when_done), [])
    changed: set[Step] = set()
    for step in plan.steps if done.jobs else ():
        is_work = isinstance(step, Job) and not step.is_progress
        if changed.isdisjoint(step.after) and not (is_work and step not in done.jobs):
            continue
        changed.add(step)
        if isinstance(step, Job) and step in done.jobs:
            if is_work:
                done.outdated.append(step)
            elif not step.label:  # Such as `cat results`, which will have news
                done.jobs.remove(step)
    return done


def _still_done(plan: Plan, when_done: Callable[[Job], int]) -> set[Job]:
    done = {job for job in plan.jobs if when_done(job)}
    count = 0
    while count != len(done):
        count = len(done)
        for jobs in (plan.jobs[each.start : each.stop] for each in plan.wholes):
            if not done.issuperset(jobs):
                done.difference_update(jobs)
        for job in plan.jobs:
            if job in done and any(each not in done or when_done(each) > when_done(job) for each in job.made_from):
                done.remove(job)
    return done


class Earlier:
    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        ended = [(identity_of(each), n, each["event"]) for n, each in enumerate(records, 1) if "repeat" in each]
        self.successes = {command: number for command, number, event in ended if event == "succeeded"}
        self._ends = {command: number for command, number, _ in ended}

    def when_done(self, job: Job) -> int:
        """Return the number of the job's success, or 0. Its text and variables identify it, so lines may move."""
        # If one that tidies found nothing then, now it would remove results.
        return (self._ends if job.is_tidying else self.successes).get(job.identity, 0)

    def warnings(self, plan: Plan, done: Done) -> Iterator[str]:
        if not self._records or not plan.is_script:
            return
        if dropped := self._dropped(plan):
            yield (
                f"{_those(dropped)} did not succeed earlier, and the script no longer gets there. If a test skips "
                "finished work, have it look for the last result of its pass, and resume."
            )
        if done.outdated:
            those = _those([(job.line, job.label) for job in reversed(done.outdated)])
            yield f"{those} succeeded earlier and did not run again, although new work comes before it. {_AGAIN}"
        overtaken = []
        doubled = []
        for job, number in self._other_versions(plan):
            if job in done.jobs:
                if number > self.when_done(job):
                    overtaken.append((job.line, job.label))
            elif _APPENDS.search(job.text) and done.jobs.issuperset(job.made_from):
                doubled.append((job.line, job.label))
        if overtaken:
            since = "but has since run with other values, which may have replaced its files"
            yield f"{_those(overtaken)} succeeded earlier, {since}. {_AGAIN}"
        if doubled:
            yield f"{_those(doubled)} ran earlier in another form. What it added to a file then is still there."

    def _dropped(self, plan: Plan) -> list[tuple[int, str]]:
        """Return what the latest run left undone, and this one does not have."""
        undone: dict[tuple[int, str], str] = {}
        for record in self._records:
            if record.get("event") == "started":
                undone = {(line, label): program for line, label, program in record.get("to_do", ())}
            elif record.get("event") == "succeeded":
                undone.pop((record["line"], record.get("pass", "")), None)
        planned = {(job.label, program_of(job.text)) for job in plan.jobs} if undone else set()
        return [where for where, program in undone.items() if (where[1], program) not in planned]

    def _other_versions(self, plan: Plan) -> Iterator[tuple[Job, int]]:
        """Yield each job whose program has succeeded at its place as a job that is now gone, and when it last did."""
        gone = self.successes.keys() - {job.identity for job in plan.jobs}
        records = ((number, self._records[number - 1]) for number in sorted(map(self.successes.__getitem__, gone)))
        latest = {(each["line"], each.get("pass", "")): (number, each["command"]) for number, each in records}
        for job in plan.jobs:
            number, text = latest.get((job.line, job.label), (0, ""))
            if number and not job.is_progress and program_of(text) == program_of(job.text):
                yield job, number


def to_do(plan: Plan, done: Done) -> list[tuple[int, str, str]]:
    """Return the jobs for the journal to name, because the script's own tests may skip them next time."""
    jobs = (job for job in plan.jobs if plan.tests_files and job not in done.jobs)
    return [(job.line, job.label, program_of(job.text)) for job in jobs if job.is_needed and not job.is_progress]


def _those(places: Sequence[tuple[int, str]]) -> str:
    more = f" and {len(places) - 1:,} more" if len(places) > 1 else ""
    return f"Line {place(*places[0])}{more}"
