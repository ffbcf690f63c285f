"""What the earlier runs in a folder have done, and where going on from there may not give what a fresh run gives."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from gpulease._host.calls.programs import program_of
from gpulease._jobs.plan.plan import Job, Plan, Step, place
from gpulease._jobs.store.journal import Record, identity_of

UNDONE = "undone"  # An event: a clash has made the job's result void.
_APPENDS = re.compile(r">>|\btee +(-a|--append)")
_STARTS_AFRESH = re.compile(r"(echo|printf|rm|truncate|:) |>")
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
    left_out: dict[Job, bool]  # By a retry, though they have not succeeded. True for those that have failed.


def find_done(plan: Plan, when_done: Callable[[Job], int]) -> Done:
    """Return what need not run again. `when_done` is greater for a later success, and 0 for none.

    A job that has succeeded runs again if one before it does, or one that replaces a file which it names. Passes that
    replace one file run again whole. If a job with `>>` runs again, so does the line that starts its file, and with
    that all that add to it. Without such a line, what it added before stays, as it does when bash runs it again: the
    file may hold anyone's lines.
    """
    ends = {job: end for job in plan.jobs if (end := when_done(job))}
    done = set(ends)
    count = 0
    while count != len(done):
        count = len(done)
        for jobs in (plan.jobs[each.start : each.stop] for each in plan.wholes):
            if not done.issuperset(jobs):
                done.difference_update(jobs)
        for job in ends:
            if job in done and any(each not in done or ends[each] > ends[job] for each in job.made_from):
                done.remove(job)
            elif job not in done and _APPENDS.search(job.text):  # Or its lines would be there twice
                done.difference_update(job.made_from)
        if not plan.all_at_once:  # An array's order only limits the load.
            _drop_followers(plan, done, ends)
    return Done(done, {})


def find_retried(plan: Plan, earlier: "Earlier", chosen: Set[Job]) -> Done:
    """Return what does not run if only these jobs, and all that depend on them, are to run again."""
    done = find_done(plan, lambda job: 0 if job in chosen else earlier.when_done(job)).jobs
    wanted: set[Step] = {*chosen, *(find_done(plan, earlier.when_done).jobs - done)}
    for step in plan.steps if not plan.all_at_once else ():
        if not wanted.isdisjoint(step.after):
            wanted.add(step)
    return Done(done, {job: earlier.has_ended(job) for job in plan.jobs if job not in done and job not in wanted})


def _drop_followers(plan: Plan, done: set[Job], ends: Mapping[Job, int]) -> None:
    """Drop the jobs that come after one which is to run, or has run since they did."""
    # Starting a file of results afresh, as before, concerns only the jobs that name it.
    makers = (maker for job in ends if _APPENDS.search(job.text) for maker in job.made_from)
    headers = {maker for maker in makers if maker in ends and _STARTS_AFRESH.match(maker.text)}
    latest: dict[Step, float] = {}  # When the work up to each step was done
    for step in plan.steps:
        latest[step] = max((latest[earlier] for earlier in step.after), default=0)
        if isinstance(step, Job) and step in done and latest[step] > ends[step]:
            done.remove(step)
        if isinstance(step, Job) and not step.is_progress and step not in headers:
            latest[step] = ends[step] if step in done else math.inf


class Earlier:
    def __init__(self, records: Sequence[Record]) -> None:
        self._records = records
        self.successes: dict[tuple[str, int, str], int] = {}
        self._ends: dict[tuple[str, int, str], int] = {}
        for number, record in enumerate(records, 1):
            if record.get("event") == UNDONE:
                self.successes.pop(tuple(record["job"]), None)
                self._ends.pop(tuple(record["job"]), None)
            elif "repeat" in record:
                self._ends[identity_of(record)] = number
                if record["event"] == "succeeded":
                    self.successes[identity_of(record)] = number

    def when_done(self, job: Job) -> int:
        """Return the number of the job's success, or 0. Its text and variables identify it, so lines may move."""
        # If one that tidies found nothing then, now it would remove results.
        return (self._ends if job.is_tidying else self.successes).get(job.identity, 0)

    def has_ended(self, job: Job) -> bool:
        return job.identity in self._ends

    def warnings(self, plan: Plan, done: Done) -> Iterator[str]:
        if not self._records or not plan.is_script:
            return
        if dropped := self._dropped(plan):
            yield (
                f"{_those(dropped)} did not succeed earlier, and the script no longer gets there. If a test skips "
                "finished work, have it look for the last result of its pass, and resume."
            )
        overtaken = []
        again = (job for job in plan.jobs if job not in done.jobs and job.identity in self.successes)
        doubled = [(job.line, job.label) for job in again if _APPENDS.search(job.text) and not job.made_from]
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
            yield f"{_those(doubled)} has run before. What it added to a file then is still there."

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
