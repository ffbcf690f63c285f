"""A job's restarts, which are among its details: the latest with their causes, and what they have used up."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpulease._jobs.store.database import Database
from gpulease._model.events import Blame, Setback

MOST_CUT_OFF = 10  # Tries of one job, after which it is taken to be what kills our processes
MOST_KEPT = 1000
AS_JSON = "json(CASE WHEN tries THEN coalesce(json_extract(details, '$.restarts'), '[]') ELSE '[]' END)"


class Restart(NamedTuple):
    """A try was in vain, and the job is to run again."""

    id: int
    round: int
    number: int  # Of that try
    time: float
    setback: Setback


class Used(NamedTuple):
    """Since the job was submitted, or given to `gpulease retry`."""

    retries: int = 0
    cut_off: int = 0


def used_in(details: Mapping[str, Any], round: int) -> Used:
    counts = details.get("used", {})
    return Used(counts["retries"], counts["cut_off"]) if counts.get("round") == round else Used()


def latest_in(details: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the latest restart, with the number of the try that it ended as `try`."""
    return details["restarts"][-1] if details.get("restarts") else {"try": 0, "cause": ""}


def store_restart(database: Database, restart: Restart) -> None:
    """Add a restart, once, unless its job was cancelled or retried meanwhile."""
    query = "SELECT details FROM jobs WHERE id = ? AND round = ? AND state IN ('waiting', 'running')"
    if not (text := database.value(query, restart.id, restart.round)):
        return
    details = json.loads(text)
    if restart.number <= latest_in(details)["try"]:
        return
    blame, cause = restart.setback
    retries, cut_off = used_in(details, restart.round)
    retries += blame is Blame.FAILED
    cut_off += blame is Blame.CUT_OFF
    entry = {"try": restart.number, "time": restart.time, "cause": str(cause)}
    details["restarts"] = [*details.get("restarts", ()), entry][-MOST_KEPT:]
    details["used"] = {"round": restart.round, "retries": retries, "cut_off": cut_off}
    changes = "details = ?, tries = max(tries, ?)"
    database.rows(f"UPDATE jobs SET {changes} WHERE id = ?", json.dumps(details), restart.number, restart.id)
