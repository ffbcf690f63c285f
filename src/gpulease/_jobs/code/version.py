"""Which code a try runs: the project's commit, and a digest of what differs from that."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpulease._jobs.code.sources import TooSlow, Walk, git, is_source, repository_of, settings_in

LONGEST_WALK = 3  # Seconds
_SETTLED = 2  # A file that is younger may change again with no new time.
_FIELDS_BEFORE_PATH = {"1": 8, "u": 10, "?": 1}  # In git's porcelain, by the kind of line


class Version(NamedTuple):
    commit: str | None  # None without git
    changes: str | None  # Of the sources that differ from the commit, or of all without one

    def describe(self) -> str:
        return "+".join(part[:7] for part in self if part)


def version_of(folder: str) -> Version | None:
    """Return the version of the folder's project, or None if it has no sources or is too large to tell."""
    folder = os.path.realpath(folder)
    walk = Walk(LONGEST_WALK)
    with suppress(TooSlow):
        top = repository_of(folder)
        lines = top and git(top, "status", "--porcelain=v2", "--branch", "--no-renames", "-unormal", "-z")
        if not lines:
            changes = _digest(folder, {*walk.sources(folder), *settings_in(folder)})
            return Version(None, changes) if changes else None
        commit = lines[0].removeprefix("# branch.oid ")
        return Version(commit if commit.isalnum() else None, _digest(top, _changed(top, lines, walk)))
    return None


def _changed(top: str, lines: Iterable[str], walk: Walk) -> Iterator[str]:
    for line in lines:
        if line[0] in _FIELDS_BEFORE_PATH:
            name = line.split(" ", _FIELDS_BEFORE_PATH[line[0]])[-1].rstrip("/")
            path = f"{top}/{name}"
            if not os.path.isdir(path):
                yield from [path] * is_source(path, is_kept=line[0] != "?" or "/" not in name)
            elif walk.may_enter(path):
                yield from walk.sources(path)


def _digest(top: str, paths: Iterable[str]) -> str | None:
    parts = sorted((path.removeprefix(top), _digest_of_file(path)) for path in paths)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16] if parts else None


def _digest_of_file(path: str) -> str:
    with suppress(OSError):
        status = os.stat(path)
        now = time.time()
        return _read_digest(path, status.st_size, status.st_ctime if status.st_ctime < now - _SETTLED else now)
    return "removed"


@lru_cache(maxsize=50_000)
def _read_digest(path: str, size: int, changed: float) -> str:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read()).hexdigest()
