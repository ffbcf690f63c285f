"""The commands of `--on-end` in a list of jobs. Each is a point in the order that is never ready."""

import json
import time
from collections.abc import Sequence

from gpulease._jobs.store.jobs import ON_END, Jobs, NewJob


def add_on_end(jobs: Jobs, command: str, context: int, ids: Sequence[int]) -> None:
    """Add a command that is to run once these jobs, which are of one submission, have ended."""
    details = {"command": command, "ids": (ids[0], ids[-1] + 1)}
    jobs.add([NewJob(None, context=context, details=details, kind=ON_END, log=f"logs/{ids[0]}-on-end.log")])
    jobs.database.rows("UPDATE jobs SET is_ready = 0 WHERE is_ready AND kind = ?", ON_END)


def pending(jobs: Jobs) -> list[tuple[int, range]]:
    """Return each that has not ended, with the ids of its jobs."""
    query = "SELECT id, details FROM jobs WHERE state = 'waiting' AND id < 0 AND kind = ?"
    return [(id, range(*json.loads(details)["ids"])) for id, details in jobs.database.rows(query, ON_END)]


def finish(jobs: Jobs, id: int, reason: str) -> None:
    change = "UPDATE jobs SET state = ?, reason = ?, ended = ? WHERE id = ? AND state = 'waiting'"
    state = "failed" if reason else "succeeded"
    jobs.database.even_if_full(lambda: jobs.database.rows(change, state, reason, time.time(), id))


def failures(jobs: Jobs, among: range | None = None) -> list[str]:
    """Describe the latest commands that have failed, of all or of those for jobs in this range."""
    query = "SELECT details, reason, log FROM jobs WHERE state = 'failed' AND id < 0 AND kind = ? ORDER BY ended"
    found = []
    for details, reason, log in jobs.database.rows(query, ON_END):
        first, stop = json.loads(details)["ids"]
        if among is None or (first < among.stop and among.start < stop):
            those = f"job {first}" if stop == first + 1 else f"jobs {first}-{stop - 1}"
            found.append(f"The --on-end command of {those} {reason}. Log: {jobs.database.folder / log}")
    return found[-3:]
