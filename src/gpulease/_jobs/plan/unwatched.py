"""Where the programs that no watch sees may write, in the jobs that gpulease has put side by side."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING

from gpulease._host.calls import programs
from gpulease._host.calls.files import absolute, is_output
from gpulease._host.calls.languages import is_unwatched
from gpulease._host.calls.launchers import options_in
from gpulease._host.calls.reader import UNKNOWN, Call, calls_in

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Job

_READ_NOTHING = programs.PRINTERS | {"tee", "sleep"}


class Unwatched:
    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs

    def places_of(self, job: Job) -> tuple[list[str], list[str]]:
        """Return the job's `Terms.unwatched_in` and `own_paths`.

        A program with an output of its own is trusted if it ends its pass. Else the rest may read another of its files.
        """
        places: list[str] = []
        own: list[str] = []
        calls = _calls_of(job) if job.lanes else []
        for call in filter(is_unwatched, calls):
            named = [path for path in _paths(call) if self._namers.get((job.lanes[0].first, path)) is not None]
            options = options_in(call.arguments).items()
            outputs = [absolute(value, call.folder) for flag, value in options if value and is_output(flag, value)]
            if set(outputs).isdisjoint(named) or not self._ends_pass(job, calls[calls.index(call) + 1 :]):
                places += [call.folder.partition(UNKNOWN)[0], *outputs]
                own += named
        return places, own

    def _ends_pass(self, job: Job, later_calls: Sequence[Call]) -> bool:
        later_jobs = self._jobs[job.number + 1 : job.lanes[-1].stop]
        return all(call.name in _READ_NOTHING for call in chain(later_calls, *map(_calls_of, later_jobs)))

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
    values = [word.rpartition("=")[2] for word in call.arguments]
    values += [*(word for _, word in call.redirections), call.folder]
    return [absolute(value, call.folder) for value in values if value and UNKNOWN not in value]
