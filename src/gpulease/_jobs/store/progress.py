"""How far the jobs of a list have come, as gates and the watch need to know."""

import json
import math
from collections.abc import Collection, Sequence

from gpulease._jobs.store.database import AMONG, Database


class Progress:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._first_starts: dict[range, float | None] = {}  # Of the latest submission that was asked about

    def name_of(self, id: int) -> str:
        return str(self._database.value("SELECT name FROM jobs WHERE id = ?", id) or f"job {id}")

    def is_running(self, id: int) -> bool:
        return bool(self._database.rows("SELECT 1 FROM jobs WHERE id = ? AND state = 'running'", id))

    def command_of(self, id: int) -> str:
        return str(self._database.value("SELECT command FROM jobs WHERE id = ?", id) or "")

    def end_of(self, ids: range, but: Collection[int] = ()) -> float:
        """Return when the last of these jobs ended: infinity if one has not, and 0 if all did in an earlier run."""
        end = "CASE WHEN state IN ('waiting', 'running') THEN 1e999 ELSE ended END"
        query = f"SELECT max({end}) FROM jobs WHERE id >= ? AND id < ? AND id NOT {AMONG}"
        return float(self._database.value(query, ids.start, ids.stop, json.dumps([id for id in but if id in ids])) or 0)

    def first_unfinished(self, start: int, but: Collection[int] = ()) -> float:
        query = f"SELECT min(id) FROM jobs WHERE state = ? AND id >= ? AND id NOT {AMONG}"
        others = json.dumps([id for id in but if id >= start])
        found = (self._database.value(query, state, start, others) for state in ("waiting", "running"))
        return float(min(filter(None, found), default=math.inf))

    def failed_among(self, ids: range) -> list[int]:
        query = "SELECT id FROM jobs WHERE state = 'failed' AND id >= ? AND id < ?"
        return [id for (id,) in self._database.rows(query, ids.start, ids.stop)]

    def folders_for_retries(self, ids: range = range(1, 1 << 62)) -> set[str]:
        """Return the folders of records that a queued job would need, as it ran beside others and has not succeeded."""
        query = """
            SELECT DISTINCT json_extract(details, '$.terms.folder') FROM jobs
            WHERE state IN ('waiting', 'running', 'failed', 'cancelled') AND id >= ? AND id < ?
            AND json_extract(details, '$.terms.lanes') IS NOT NULL"""
        return {folder for (folder,) in self._database.rows(query, ids.start, ids.stop)}

    def begun_followers(self, id: int, taken: Collection[int]) -> list[int]:
        """Return the jobs that follow this one, and have run, do run or are among those `taken`."""
        query = f"""
            WITH RECURSIVE later(id) AS (
                SELECT ? UNION SELECT job FROM follows JOIN later ON earlier = later.id JOIN jobs ON jobs.id = job
                WHERE state IN ('running', 'succeeded', 'failed') OR job {AMONG}
            ) SELECT id FROM later WHERE id > 0"""
        return [each for (each,) in self._database.rows(query, id, json.dumps(list(taken))) if each != id]

    def may_be_undone(self, ids: Sequence[int]) -> bool:
        """Return whether a job that bash would have run before one of these queued jobs has not ended."""
        lane = "json_extract(details, '$.terms.lanes[0][1]')"
        query = f"""
            SELECT 1 FROM (SELECT {lane} AS first, max(id) AS last FROM jobs WHERE id {AMONG} GROUP BY 1)
            JOIN jobs ON id >= first AND id < last WHERE state IN ('waiting', 'running') AND {lane} LIMIT 1"""
        return bool(self._database.rows(query, json.dumps(ids)))

    def followed_by(self, id: int, but: range) -> list[int]:
        query = "SELECT earlier FROM follows WHERE job = ? AND earlier > 0"
        return [earlier for (earlier,) in self._database.rows(query, id) if earlier not in but]

    def span_before(self, id: int, submission: range) -> tuple[float, float]:
        """Return from when to when the jobs ran that this one follows. The start may be any of its submission."""
        followed = "FROM follows JOIN jobs ON id = earlier WHERE job = ?"
        began, ended = self._database.rows(f"SELECT min(started), max(ended) {followed}", id)[0]
        if ended and not self._first_starts.get(submission):
            query = """
                SELECT min(started) FROM jobs
                WHERE id >= ?1 AND id < ?2 OR id IN (SELECT earlier FROM follows WHERE job = ?1)"""
            self._first_starts = {submission: self._database.value(query, submission.start, submission.stop)}
        starts = list(filter(None, [began, self._first_starts.get(submission)]))
        return (min(starts), ended) if starts and ended else (0, 0)
