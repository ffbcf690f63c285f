"""Telling one installed gpulease from another. The version alone does not change with each commit."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import gpulease


class Build(NamedTuple):
    version: str
    folder: str
    changed: int  # When the newest of its source files was, in nanoseconds
    size: int  # Of them all

    def replaces(self, other: "Build") -> bool:
        """Return whether a queue of the other should restart as this. Of two installations, only the newer does."""
        if self.folder == other.folder or not os.path.isdir(other.folder):
            return self != other
        return (_numbers(self.version), self.changed) > (_numbers(other.version), other.changed)


def this_build() -> Build:
    """Return the installation that this process has imported, as it is on the disk now."""
    folder = os.path.dirname(gpulease.__file__)
    files = list(_sources(folder))
    changed = max(each.st_mtime_ns for each in files)
    return Build(gpulease.__version__, folder, changed, sum(each.st_size for each in files))


def _sources(folder: str) -> Iterator[os.stat_result]:
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            yield entry.stat()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)]
