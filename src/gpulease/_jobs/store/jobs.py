"""What people do with a list of jobs, and what its engine writes there.

waiting ◀──▶ running ──▶ succeeded or failed       Either of the first two can be cancelled.
   └──▶ skipped, while a job that it follows has not succeeded
"""

import json
import time
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum, StrEnum
from itertools import count
from typing import Any, NamedTuple

from gpulease._jobs.store.database import AMONG, UNFINISHED, WAITER_BYTE, Database, is_locked
from gpulease._jobs.store.listing import as_json, storable
from gpulease._jobs.store.progress import Progress
from gpulease._jobs.store.restarts import Restart, store_restart
from gpulease._model.errors import InputError

MOST_UNFINISHED = 1_000_000
CHECK = "check"  # The kind of a point in the order that the engine must look at before it is passed
REPLACED = "replaced"  # The kind of a job whose work another has done
ON_END = "on end"  # The kind of a point that stands for a command of --on-end
_CLEARED = "cleared"  # A note for those who wait: the id, state and time of each job that was cleared without success


class JobState(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"

    @property
    def has_ended(self) -> bool:
        return self not in (JobState.WAITING, JobState.RUNNING)


class _Bar(IntEnum):
    """What an earlier job means for one that follows it. The highest counts."""

    PASSED = 0
    PENDING = 1
    BLOCKED = 2


class NewJob(NamedTuple):
    command: str | None  # None for a point in the order
    name: str = ""
    priority: int = 0
    context: int | None = None
    details: Mapping[str, Any] | None = None
    kind: str = ""
    is_needed: bool = True
    after: Sequence[int] = ()  # Places among the new jobs
    log: str = ""  # Default: by its id
    state: JobState = JobState.WAITING


class Running(NamedTuple):
    id: int
    round: int
    started: float
    gpus: Sequence[str]
    tries: int
    ended: float = 0  # Once its processes are gone


class Ending(NamedTuple):
    id: int
    round: int
    state: JobState  # WAITING if it was cut off
    reason: str = ""
    tries: int = 0
    ran: Running | None = None  # A short job may never have been listed as running.


class Change(NamedTuple):
    id: int
    round: int
    state: JobState
    priority: int


class Jobs:
    def __init__(self, database: Database) -> None:
        self.database = database
        self.progress = Progress(database)

    # For people

    def context_id(self, context: Mapping[str, Any]) -> int:
        """Store what many jobs share, once, and return its id."""
        text = json.dumps(context, sort_keys=True)
        self.database.rows("INSERT OR IGNORE INTO contexts (value) VALUES (?)", text)
        return int(self.database.value("SELECT id FROM contexts WHERE value = ?", text))

    def add(self, new: Sequence[NewJob], after: Sequence[int] = ()) -> list[int]:
        """Add jobs that all follow the jobs `after`, and return the ids of those that are commands."""
        database = self.database
        now = time.time()
        with database.transaction():
            self.states(after)  # It refuses an unknown id.
            latest, lowest = database.note("latest ids", (0, 0))
            if latest + len(new) > MOST_UNFINISHED and self.count_unfinished() + len(new) > MOST_UNFINISHED:
                raise InputError(f"A queue may have {MOST_UNFINISHED:,} unfinished jobs. Wait for some to end.")
            upwards = count(latest + 1)
            downwards = count(lowest - 1, -1)
            ids = [next(downwards if job.command is None else upwards) for job in new]
            database.set_note("latest ids", (max([latest, *ids]), min([lowest, *ids])))
            rows = (_row(id, job, now, is_ready=not after) for id, job in zip(ids, new, strict=True))
            database.many(
                "INSERT INTO jobs (id, state, name, command, priority, log, submitted, context, details, kind, "
                "is_needed, is_ready) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                rows,
            )
            links = (
                (earlier, id, _Bar.PENDING)
                for id, job in zip(ids, new, strict=True)
                for earlier in [ids[place] for place in job.after] or after
            )
            database.many("INSERT OR IGNORE INTO follows VALUES (?, ?, ?)", links)
            points = [id for id, job in zip(ids, new, strict=True) if id < 0 and not (job.after or after)]
            done = [id for id, job in zip(ids, new, strict=True) if job.state.has_ended]
            self._pass_on([*after, *done, *self._settle(points)])
        return [id for id in ids if id > 0]

    def next_id(self) -> int:
        return int(self.database.note("latest ids", (0, 0))[0]) + 1

    def states(self, ids: Sequence[int]) -> dict[int, JobState]:
        found = dict(self.database.rows(f"SELECT id, state FROM jobs WHERE id > 0 AND id {AMONG}", json.dumps(ids)))
        if unknown := [id for id in ids if id not in found]:
            raise InputError(f"There is no job {unknown[0]}. `gpulease jobs` lists them.")
        return {id: JobState(found[id]) for id in ids}

    def within(self, ranges: Sequence[range]) -> list[int]:
        """Return the ids in these ranges. Each may have gaps, where jobs were cleared, but must hold some job."""
        found = []
        for ids in ranges:
            query = "SELECT id FROM jobs WHERE id BETWEEN max(1, ?) AND ?"
            found += [id for (id,) in self.database.rows(query, ids[0], ids[-1])] or list(self.states([ids[0]]))
        return list(dict.fromkeys(found))

    def ids_in(self, *states: JobState) -> list[int]:
        query = f"SELECT id FROM jobs WHERE id > 0 AND state {AMONG} ORDER BY id"
        return [id for (id,) in self.database.rows(query, json.dumps(states))]

    def cancel(self, ids: Sequence[int]) -> dict[int, JobState]:
        """Cancel jobs, and return the states that they had."""

        def change() -> dict[int, JobState]:
            before = self.states(ids)
            # One that is skipped would come back if the job before it were retried.
            chosen = [id for id, state in before.items() if not state.has_ended or state is JobState.SKIPPED]
            self._update(chosen, "state = 'cancelled', is_ready = 0, reason = '', ended = ?", time.time())
            self._pass_on(chosen)
            return before

        return self.database.even_if_full(change)

    def set_priority(self, id: int, priority: int) -> None:
        with self.database.transaction():
            if (state := self.states([id])[id]).has_ended:
                raise InputError(f"Job {id} has ended ({state}), so its priority no longer matters.")
            self._update([id], "priority = ?", priority)

    def retry(self, ids: Sequence[int], priority: int | None = None) -> None:
        """Let ended jobs wait again, with those that were skipped because of them."""
        with self.database.transaction():
            for id, state in self.states(ids).items():
                if not state.has_ended:
                    raise InputError(f"Job {id} is still {state}. Only one that has ended can be retried.")
            lost = f"job {AMONG} AND earlier NOT IN (SELECT id FROM jobs)"
            self.database.rows(f"DELETE FROM follows WHERE {lost}", json.dumps(ids))
            self._update(ids, "state = 'waiting', round = round + 1, reason = '', started = NULL, ended = NULL")
            if priority is not None:
                self._update(ids, "priority = ?", priority)
            self._pass_on(ids)
            self._pass_on(self._settle(ids))
            if skipped := [id for id, state in self.states(ids).items() if state is JobState.SKIPPED]:
                raise InputError(
                    f"Job {skipped[0]} would be skipped: {self.get(skipped[0])['reason']}. Retry that one."
                )

    def add_flags(self, ids: Sequence[int], flags: Mapping[str, Any]) -> None:
        """Note flags that replace those which a run's plan has for these jobs."""
        changes = "details = json_patch(details, ?), kind = kind || ?"
        self._update(ids, changes, json.dumps({"flags": flags}), json.dumps(flags))

    def clear(self, ended_before: float) -> int:
        """Forget ended jobs, and remove their logs. Returns how many. One stays while it holds up another that does."""
        database = self.database
        is_old = f"NOT {UNFINISHED} AND NOT is_holding AND ended < ?1"
        is_old += f""" AND id NOT IN (
            SELECT counted.id FROM jobs AS point JOIN jobs AS counted
            ON counted.id >= json_extract(point.details, '$.ids[0]')
            AND counted.id < json_extract(point.details, '$.ids[1]')
            WHERE point.state = 'waiting' AND point.kind = '{ON_END}')"""
        chosen = f"""{is_old} AND id NOT IN (
            WITH RECURSIVE needed(id) AS (
                SELECT earlier FROM follows JOIN jobs ON id = job WHERE bar = {_Bar.BLOCKED} AND NOT ({is_old})
                UNION SELECT earlier FROM follows JOIN needed ON job = id WHERE bar = {_Bar.BLOCKED}
            ) SELECT id FROM needed)"""
        for (log,) in database.rows(f"SELECT log FROM jobs WHERE (id > 0 OR tries) AND {chosen}", ended_before):
            (database.folder / log).unlink(missing_ok=True)  # First, to make room on a full disk

        def change() -> int:
            cleared = database.rows(f"SELECT id, state FROM jobs WHERE id > 0 AND {chosen}", ended_before)
            database.rows(f"DELETE FROM jobs WHERE {chosen}", ended_before)
            database.rows("DELETE FROM follows WHERE job NOT IN (SELECT id FROM jobs)")
            database.rows("DELETE FROM contexts WHERE id NOT IN (SELECT context FROM jobs WHERE context)")
            database.rows("DELETE FROM history WHERE time < ?", ended_before)
            now = time.time()
            noted = [*database.note(_CLEARED, ()), *((*each, now) for each in cleared if each[1] != JobState.SUCCEEDED)]
            database.set_note(_CLEARED, noted if is_locked(database.folder, WAITER_BYTE) else None)
            return len(cleared)

        return database.even_if_full(change)

    def get(self, id: int) -> dict[str, Any]:
        self.states([id])
        return self.listed("id = ?", id)[0]

    def listed(self, condition: str, *values: object) -> list[dict[str, Any]]:
        return [json.loads(text) for text in as_json(self.database, condition, *values)]

    def counts(self) -> dict[JobState, int]:
        found = dict(self.database.rows("SELECT state, count(*) FROM jobs WHERE id > 0 GROUP BY state"))
        return {state: found.get(state, 0) for state in JobState}

    def count_unfinished(self) -> int:
        return int(self.database.value(f"SELECT count(*) FROM jobs WHERE {UNFINISHED}"))

    def any_going_on(self, ids: Sequence[int] = (), but: Sequence[int] = ()) -> bool:
        """Return whether one of these jobs, or of all, has not ended or may yet have to run again."""
        if ids and not but and self.progress.may_be_undone(ids):
            return True
        among = f"AND id NOT {AMONG}" + (f" AND id {AMONG}" if ids else "")
        values = [json.dumps(but), *([json.dumps(ids)] if ids else ())]
        return any(
            self.database.rows(f"SELECT 1 FROM jobs WHERE {condition} {among} LIMIT 1", *values)
            for condition in (UNFINISHED, "is_holding")
        )

    def awaited_by(self, id: int) -> list[int]:
        """Return a few of the unfinished jobs that this one follows."""
        query = """
            WITH RECURSIVE earlier(id) AS (
                SELECT earlier FROM follows WHERE job = ?1 AND bar = ?2
                UNION SELECT follows.earlier FROM follows JOIN earlier ON job = id WHERE id < 0 AND bar = ?2
            ) SELECT id FROM earlier WHERE id > 0 LIMIT 4"""
        return [each for (each,) in self.database.rows(query, id, _Bar.PENDING)]

    def with_followers(self, id: int) -> list[int]:
        """Return this job, and all that cannot start before it has ended."""
        later = "WITH RECURSIVE later(id) AS (SELECT ? UNION SELECT job FROM follows JOIN later ON earlier = id)"
        return [each for (each,) in self.database.rows(f"{later} SELECT id FROM later", id)]

    def cleared_since(self, moment: float) -> dict[int, JobState]:
        """Return the jobs that were cleared and had not succeeded. They are noted only while `WAITER_BYTE` is held."""
        return {id: JobState(state) for id, state, at in self.database.note(_CLEARED, ()) if at >= moment}

    def tell_engine(self, ids: Iterable[int | None] = (None,)) -> None:
        self.database.many("INSERT INTO changes (job) VALUES (?)", ((id,) for id in ids))

    def has_changes(self) -> bool:
        return bool(self.database.rows("SELECT 1 FROM changes LIMIT 1"))

    # For the engine

    def changes(self) -> tuple[int, list[Change]]:
        """Return what people have changed, after the number to give `forget_changes` once that is acted on."""
        rows = self.database.rows(
            "SELECT serial, id, round, state, priority FROM changes LEFT JOIN jobs ON id = job ORDER BY serial"
        )
        changes = {id: Change(id, round, JobState(state), priority) for _, id, round, state, priority in rows if id}
        return rows[-1][0] if rows else 0, list(changes.values())

    def forget_changes(self, serial: int) -> None:
        self.database.rows("DELETE FROM changes WHERE serial <= ?", serial)

    def record(self, running: Sequence[Running], endings: Sequence[Ending], restarts: Sequence[Restart] = ()) -> None:
        """Store which jobs have processes, and results. One from before a `cancel` or `retry` does not count."""
        database = self.database
        ours = f"id = ? AND round = ? AND {UNFINISHED}"
        with database.transaction():
            database.rows("UPDATE jobs SET state = 'waiting', is_ready = 1 WHERE state = 'running'")
            database.rows("UPDATE jobs SET is_holding = 0 WHERE is_holding")
            database.many(
                "UPDATE jobs SET is_holding = 1, tries = max(tries, ?) WHERE id = ?",
                ((each.tries, each.id) for each in running),
            )
            for restart in restarts:
                store_restart(database, restart)
            ended = [each for each in endings if each.state.has_ended]
            now = time.time()
            begun = [*running, *(each.ran for each in ended if each.ran)]
            database.many(
                f"UPDATE jobs SET state = 'running', is_ready = 0, started = ?, gpus = ? WHERE {ours}",
                ((each.started, json.dumps(each.gpus), each.id, each.round) for each in begun),
            )
            database.many(
                f"UPDATE jobs SET state = ?, is_ready = 0, reason = ?, ended = ?, tries = max(tries, ?) WHERE {ours}",
                ((e.state, storable(e.reason), (e.ran and e.ran.ended) or now, e.tries, e.id, e.round) for e in ended),
            )
            self._pass_on([each.id for each in ended])

    def reopen(self, ids: Sequence[int]) -> None:
        """Let jobs wait again whose results do not count, unless they were cancelled."""
        changes = "state = 'waiting', reason = '', started = NULL, ended = NULL"
        self.database.rows(
            f"UPDATE jobs SET {changes} WHERE state IN ('succeeded', 'failed') AND id {AMONG}", json.dumps(ids)
        )
        self._pass_on(ids)
        self._pass_on(self._settle(ids))

    def skip(self, ids: range, reason: str) -> None:
        """Skip those of these jobs that wait, unless somebody has retried them."""
        chosen = "state = 'waiting' AND round = 0 AND id >= ? AND id < ?"
        skipped = [id for (id,) in self.database.rows(f"SELECT id FROM jobs WHERE {chosen}", ids.start, ids.stop)]
        changes = "state = 'skipped', is_ready = 0, reason = ?, ended = ?"
        self.database.rows(f"UPDATE jobs SET {changes} WHERE {chosen}", reason, time.time(), ids.start, ids.stop)
        self._pass_on(skipped)

    def put_in_place_of_followers(self, point: int, job: NewJob, among: range) -> int:
        """Add a job that does the work of all that follow a point. Those only wait for it, and then count as done."""
        followers = [id for id in self.with_followers(point) if id != point and (id < 0 or id in among)]
        (id,) = self.add([job])
        self.database.many(
            "INSERT OR IGNORE INTO follows VALUES (?, ?, ?)", ((id, each, _Bar.PENDING) for each in followers)
        )
        replaced = f"(id > 0 OR kind = '{CHECK}') AND id {AMONG}"
        self.database.rows(f"UPDATE jobs SET kind = ? WHERE {replaced}", REPLACED, json.dumps(followers))
        return id

    def explain_waiting(self, reasons: Mapping[int, str]) -> None:
        query = f"UPDATE jobs SET reason = ? WHERE id = ? AND {UNFINISHED}"
        self.database.many(query, ((reason, id) for id, reason in reasons.items()))

    def uncount(self, tries: Iterable[tuple[int, int]]) -> None:
        """Forget tries that never began, each given by its job and its number."""
        self.database.many("UPDATE jobs SET tries = tries - 1 WHERE id = ? AND tries = ?", tries)

    def give_up(self, reason: str, ended: float) -> None:
        """Cancel all that are unfinished."""
        self.database.rows("UPDATE jobs SET is_holding = 0 WHERE is_holding")
        changes = "state = 'cancelled', reason = ?, ended = max(?, coalesce(started, 0))"
        self.database.rows(f"UPDATE jobs SET {changes} WHERE {UNFINISHED}", reason, ended)

    def _update(self, ids: Sequence[int], changes: str, *values: object) -> None:
        self.database.rows(f"UPDATE jobs SET {changes} WHERE id {AMONG}", *values, json.dumps(ids))
        self.tell_engine(ids)

    def _pass_on(self, ids: Sequence[int]) -> None:
        """Bring the followers of these jobs in line with their new states, a generation at a time."""
        bar = f"""CASE
            WHEN {UNFINISHED} THEN {_Bar.PENDING}
            WHEN state = 'succeeded' OR (state != 'skipped' AND NOT is_needed) THEN {_Bar.PASSED}
            ELSE {_Bar.BLOCKED} END"""
        stale = f"""
            SELECT {bar}, earlier, job FROM jobs CROSS JOIN follows ON earlier = id
            WHERE id {AMONG} AND bar != {bar}"""
        while ids and (links := self.database.rows(stale, json.dumps(ids))):
            self.database.many("UPDATE follows SET bar = ? WHERE earlier = ? AND job = ?", links)
            ids = self._settle([job for _, _, job in links])

    def _settle(self, ids: Sequence[int]) -> list[int]:
        """Bring those that have not run in line with the jobs that they follow. Returns those that have changed."""
        query = f"""
            SELECT id, state, id < 0 AND kind = '' AS is_point, coalesce(bar, {_Bar.PASSED}), earlier,
                (SELECT reason FROM jobs WHERE id = earlier AND (id < 0 OR state = 'skipped'))
            FROM jobs AS own LEFT JOIN follows
            ON job = id AND earlier = (SELECT earlier FROM follows WHERE job = own.id ORDER BY bar DESC LIMIT 1)
            WHERE id {AMONG} AND (state IN ('waiting', 'skipped') OR is_point)"""
        now = time.time()
        rows = []
        changed = []
        for id, before, is_point, bar, earlier, inherited in self.database.rows(query, json.dumps(ids)):
            state = JobState.SUCCEEDED if bar == _Bar.PASSED and is_point else JobState.WAITING
            reason = ""
            if bar == _Bar.BLOCKED:
                state = JobState.SKIPPED
                reason = inherited or f"job {earlier} did not succeed"
            rows.append((state, bar == _Bar.PASSED and not is_point, reason, now if state.has_ended else None, id))
            if state != before:
                changed.append(id)
        self.database.many("UPDATE jobs SET state = ?, is_ready = ?, reason = ?, ended = ? WHERE id = ?", rows)
        return changed


def _row(id: int, job: NewJob, now: float, *, is_ready: bool) -> tuple[object, ...]:
    texts = storable(job.name), storable(job.command or "")
    details = json.dumps(job.details) if job.details else "{}"
    is_ready = is_ready and not job.after and job.state is JobState.WAITING
    where = job.log or f"logs/{id}.log"
    return id, job.state, *texts, job.priority, where, now, job.context, details, job.kind, job.is_needed, is_ready
