"""Where the programs that no watch sees may write, in the jobs that gpulease has put side by side."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from gpulease._host.calls.files import absolute, is_output
from gpulease._host.calls.languages import is_unwatched
from gpulease._host.calls.launchers import options_in
from gpulease._host.calls.reader import UNKNOWN, Call, calls_in

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Job


class Unwatched:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs

    def places_of(self, job: Job) -> tuple[list[str], list[str]]:
        """Return the job's `Terms.unwatched_in` and `own_paths`. A program with an output of its own is trusted."""
        places: list[str] = []
        own: list[str] = []
        for call in filter(is_unwatched, _calls_of(job) if job.lanes else ()):
            named = [path for path in _paths(call) if self._namers.get((job.lanes[0].first, path)) is not None]
            options = options_in(call.arguments).items()
            outputs = [absolute(value, call.folder) for flag, value in options if value and is_output(flag, value)]
            if set(outputs).isdisjoint(named):
                places += [call.folder.partition(UNKNOWN)[0], *outputs]
                own += named
        return places, own

    @cached_property
    def _namers(self) -> dict[tuple[int, str], int | None]:
        """The start of the lane that names a path, or None if several do, by their outermost loop and the path."""
        namers: dict[tuple[int, str], int | None] = {}
        for job in (each for each in self._jobs if each.lanes):
            start = job.lanes[-1].start
            for path in (path for call in _calls_of(job) for path in _paths(call)):
                key = job.lanes[0].first, path
                namers[key] = start if namers.get(key, start) == start else None
        return namers


def _calls_of(job: Job) -> list[Call]:
    return calls_in(f"{job.set_up}\n{job.command}", job.shell.folder or os.getcwd(), job.variables)


def _paths(call: Call) -> list[str]:
    values = (word.rpartition("=")[2] for word in call.arguments)
    return [absolute(value, call.folder) for value in values if value and UNKNOWN not in value]
