"""Saying what a run waits for while only jobs with `&` run. A server that nothing ends would look like a hang."""

import math
import time
from collections.abc import Set

from gpulease._jobs.plan.plan import Job, Plan, place

_PATIENCE = 2  # Seconds


class BackgroundNotices:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._since = math.inf  # When the last job in the foreground ended
        self._said: set[bool] = set()  # Whether one was waiting for a GPU, each time

    def notice(self, running: Set[int], in_pool: Set[int]) -> str:
        """Return each of its two notices once, when it is due. The sets hold the ids of jobs."""
        jobs = self._jobs(running)
        if not jobs or not all(job.background_depth for job in jobs):
            self._since = math.inf
            return ""
        self._since = min(self._since, time.monotonic())
        waiting = self._jobs(in_pool - running)
        blocked = next((job for job in waiting if not job.background_depth), None)
        if time.monotonic() < self._since + _PATIENCE or (waiting and not blocked) or bool(blocked) in self._said:
            return ""
        self._said.add(bool(blocked))
        those = f"line {place(jobs[0].line, jobs[0].label)}" + (f" and {len(jobs) - 1} more" if jobs[1:] else "")
        if not blocked:
            return f"the run now waits only for {those}, in the background: {jobs[0].text[:100]}"
        return (
            f"line {place(blocked.line, blocked.label)} waits for a GPU while only {those}, in the background, runs. "
            "If that is its server, give that a share or no GPU on a #gpulease line, or put both in ( )."
        )

    def _jobs(self, ids: Set[int]) -> list[Job]:
        return [self._plan.jobs[id - 1] for id in sorted(ids) if id > 0]
