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


def due(jobs: Jobs, among: Sequence[tuple[int, range]]) -> list[tuple[int, bool]]:
    """Return those that have begun and not ended, or whose jobs' processes are all gone. True is for the first."""
    query = """
        WITH each(id, first, stop) AS (
            SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]')
            FROM json_each(?)
        ) SELECT id, tries FROM each CROSS JOIN jobs USING (id) WHERE state = 'waiting' AND (tries OR NOT (
            EXISTS (
                SELECT 1 FROM jobs INDEXED BY by_state
                WHERE state IN ('waiting', 'running') AND id >= first AND id < stop
            )
            OR EXISTS (SELECT 1 FROM jobs INDEXED BY holding WHERE is_holding AND id >= first AND id < stop)))"""
    rows = jobs.database.rows(query, json.dumps([(id, ids.start, ids.stop) for id, ids in among]))
    return [(id, bool(tries)) for id, tries in rows]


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
