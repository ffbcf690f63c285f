"""What watched jobs have done, by path. It is a temporary database, so that a million files take no memory."""

import os
import sqlite3
from collections.abc import Iterable
from fnmatch import fnmatchcase

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.logs import Access

CREATIONS = watch.CREATED + watch.CREATED_TREE
REMOVALS = watch.REMOVED + watch.REMOVED_TREE
WRITES = CREATIONS + watch.REPLACED + REMOVALS
APPENDS = watch.APPENDED + watch.SHELL_APPENDED
FOLDERS = watch.MADE_FOLDER + watch.WANTED_FOLDER
READS = watch.READ + watch.READ_MANY
TESTS = watch.FOUND + watch.MISSED
LISTINGS = watch.LISTED + watch.TESTED_MANY
CHANGES = WRITES + APPENDS + watch.MADE_FOLDER + watch.TIMED_FOLDER + watch.BOUND
_TREES = watch.CREATED_TREE + watch.REMOVED_TREE
_ONLY_IN_LOGS = (watch.ENDED, watch.TRACKED, watch.SORTED)
_PATTERNS = LISTINGS + watch.READ_MANY
_CONFLICTS = [  # So files that are only read, or only appended to, are no clash.
    (WRITES, WRITES + APPENDS + READS),
    (APPENDS, READS + LISTINGS + watch.MISSED),
    (CREATIONS + REMOVALS + watch.MADE_FOLDER, TESTS + LISTINGS),
    (watch.BOUND, watch.BOUND + watch.CONNECTED),
    (watch.TIMED_FOLDER, watch.TIMED_FOLDER),
]
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE accesses (job INTEGER, kind TEXT, time REAL, detail BLOB, path BLOB);
    CREATE INDEX by_path ON accesses (path, kind);
    CREATE INDEX by_job ON accesses (job, kind)
"""


def _in_conflict_with(kind: str) -> str:
    pairs = (*_CONFLICTS, *(pair[::-1] for pair in _CONFLICTS))
    return "".join(sorted({each for ours, theirs in pairs if kind in ours for each in theirs}))


_OPPOSED = {kind: _in_conflict_with(kind) for pair in _CONFLICTS for kind in "".join(pair)}


class Index:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None)
        self._database.executescript(_SCHEMA)
        self._has_wide = False  # Trees or patterns, which concern the paths below them
        self.has_unwatched = False

    def close(self) -> None:
        self._database.close()

    def add(self, accesses: Iterable[Access]) -> None:
        kept = [each for each in accesses if not each.is_asked and each.kind not in _ONLY_IN_LOGS]
        self._has_wide = self._has_wide or any(each.kind in _TREES + _PATTERNS for each in kept)
        self.has_unwatched = self.has_unwatched or any(each.kind == watch.RAN_UNWATCHED for each in kept)
        rows = ((each.job, each.kind, each.time, os.fsencode(each.detail), os.fsencode(each.path)) for each in kept)
        self._database.execute("BEGIN")
        self._database.executemany("INSERT INTO accesses VALUES (?, ?, ?, ?, ?)", rows)
        self._database.execute("COMMIT")

    def forget(self, jobs: range, but: str = "") -> None:
        query = "DELETE FROM accesses WHERE job >= ? AND job < ? AND NOT instr(?, kind)"
        self._database.execute(query, (jobs.start, jobs.stop, but))

    def conflicts(self, access: Access) -> list[Access]:
        """Return what other jobs have done that this access depends on, or has an effect on."""
        if not (kinds := _OPPOSED.get(access.kind, "")):
            return []
        found = self.at(access.path, kinds, but=access.job)
        if access.kind in _TREES + _PATTERNS:
            found += self.below(access.path, kinds, but=access.job)
        if self._has_wide and (wide := [kind for kind in kinds if kind in _TREES + _PATTERNS]):
            above = [access.path[:place] or "/" for place, letter in enumerate(access.path) if letter == "/"]
            found += self._select(f"path IN ({_marks(above)})", map(os.fsencode, above), wide, access.job)
        return [each for each in found if _covers(each, access) or _covers(access, each)]

    def at(self, path: str, kinds: str, but: int = 0) -> list[Access]:
        return self._select("path = ?", [os.fsencode(path)], kinds, but)

    def below(self, path: str, kinds: str, but: int = 0) -> list[Access]:
        start = os.fsencode(path.rstrip("/"))
        return self._select("path > ? AND path < ?", [start + b"/", start + b"0"], kinds, but)

    def of(self, job: int, kinds: str) -> list[Access]:
        return self._select("job = ?", [job], kinds, 0)

    def unwatched(self, jobs: range, since: float, until: float) -> Access | None:
        """Return the latest unwatched program of these jobs that ran between these times, and has ended."""
        condition = "job >= ? AND job < ? AND time < ? AND CAST(CAST(detail AS TEXT) AS REAL) > ?"
        found = self._select(condition, [jobs.start, jobs.stop, until, since], watch.RAN_UNWATCHED, 0)
        return max(found, default=None)

    def is_input(self, path: str) -> bool:
        """Return whether an unwatched program has left the file as it was. Then a change may be the user's edit."""
        return any(each.detail == watch.UNSEEN for each in self.at(path, watch.READ))

    def explains(self, job: int, path: str) -> bool:
        """Return whether records account for a change. What the job replaces or removes, it may have made unseen."""
        return bool(self.at(path, CHANGES, but=job) or self.at(path, CREATIONS + APPENDS + watch.MADE_FOLDER))

    def has_within(self, job: int, path: str, kinds: str) -> bool:
        start = os.fsencode(path)
        query = "SELECT 1 FROM accesses WHERE job = ? AND instr(?, kind) AND (path = ? OR path > ? AND path < ?)"
        return bool(self._database.execute(query, (job, kinds, start, start + b"/", start + b"0")).fetchone())

    def _select(self, condition: str, values: Iterable[object], kinds: Iterable[str], but: int) -> list[Access]:
        kinds = list(kinds)
        query = f"SELECT * FROM accesses WHERE {condition} AND kind IN ({_marks(kinds)}) AND job != ?"
        rows = self._database.execute(query, [*values, *kinds, but])
        return [
            Access(job, kind, time, os.fsdecode(detail), os.fsdecode(path)) for job, kind, time, detail, path in rows
        ]


def _marks(values: list[str]) -> str:
    return ",".join("?" * len(values))


def _covers(wide: Access, other: Access) -> bool:
    """Return whether the other's path is among those that an access concerns."""
    if wide.path == other.path:
        return (wide.kind not in _PATTERNS and other.kind not in _PATTERNS) or wide.kind in _TREES
    start = wide.path.rstrip("/") + "/"
    if not other.path.startswith(start) or wide.kind not in _PATTERNS:
        return other.path.startswith(start) and wide.kind in _TREES
    names = other.path[len(start) :].split("/")
    fixed, recursive, rest = wide.detail.partition("**")
    patterns = fixed.rstrip("/").split("/") if fixed else []
    if not all(map(fnmatchcase, names, patterns)):
        return False
    if other.kind in _TREES:
        return bool(recursive) or len(names) <= len(patterns)
    if recursive:
        return len(names) > len(patterns) and fnmatchcase(names[-1], rest.rpartition("/")[2] or "*")
    return len(names) == len(patterns)
