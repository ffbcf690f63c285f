"""What a run prints: its plan, and its progress."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack
from typing import Any

from gpulease._jobs.plan.plan import Job, Plan, Step, place
from gpulease._jobs.results.summary import Failure, Tally
from gpulease._jobs.results.table import as_ranges
from gpulease._model.text import format_duration, plain, plural
from gpulease._report.output import notify, print_json, terminal_bar

_WIDEST = 40
_MOST_RANGES = 8
_DEFAULT_REASON = "bash's order"
_LINE_INTERVAL = 5  # Seconds between lines when there is no terminal


def show_plan(plan: Plan, done_earlier: set[Job], *, as_json: bool) -> None:
    steps = _numbered(plan, done_earlier)
    if as_json:
        print_json({"steps": steps})
        return
    rows = [("STEP", "LINE", "AFTER", "WHY", "ASKS FOR", "COMMAND"), *map(_row, steps)]
    widths = [min(max(len(row[column]) for row in rows), _WIDEST) for column in range(5)]
    for *cells, command in rows:  # A table of Rich's would take minutes for a long sweep.
        start = "".join(f"{cell:{width}}  " for cell, width in zip(cells, widths, strict=True))
        print(plain(start + command.replace("\n", "\n" + " " * len(start))))
    print(f"{plural(len(plan.jobs) - len(done_earlier), 'command')} would run. None was started.", flush=True)


def _numbered(plan: Plan, done_earlier: set[Job]) -> list[dict[str, Any]]:
    """Return a numbered entry for each job, and for each point that waits for several jobs."""
    steps: list[dict[str, Any]] = []
    numbers: dict[Step, list[int]] = {}
    reasons: dict[Step, str] = {}
    awaited = {earlier for step in plan.steps for earlier in step.after}
    for step in plan.steps:
        after = numbers[step] = sorted({number for earlier in step.after for number in numbers[earlier]})
        if len(after) == 2 and steps[after[1] - 1]["after"] == after[:1]:
            del after[0]  # The second already waits for the first.
        inherited = (reasons[earlier] for earlier in step.after if not isinstance(earlier, Job))
        reasons[step] = step.why or next(filter(None, inherited), "")
        if isinstance(step, Job):
            entry = {"line": step.line, "pass": step.label, "command": step.text, "folder": step.shell.folder}
            entry |= {"asks_for": step.options.demand.describe(), "done_earlier": step in done_earlier}
            entry["one_job_because"] = step.whole or None
        elif len(after) > 1 and step in awaited:
            entry = {"command": None}
        else:
            continue
        why = (reasons[step] or _DEFAULT_REASON) if after else None
        steps.append({"step": len(steps) + 1, "after": after, "why": why, **entry})
        numbers[step] = [len(steps)]
    return steps


def _row(step: dict[str, Any]) -> tuple[str, ...]:
    number = str(step["step"])
    after = _ranges(step["after"])
    if step["command"] is None:
        return number, "", after, step["why"] or "", "", "(all of these have ended)"
    folder = f"(in {os.path.relpath(step['folder'])}) " if step["folder"] else ""
    asks_for = "done earlier" if step["done_earlier"] else step["asks_for"]
    return number, place(step["line"], step["pass"]), after, step["why"] or "", asks_for, folder + step["command"]


def _ranges(numbers: list[int]) -> str:
    texts = as_ranges(numbers)
    return ",".join(texts if len(texts) <= _MOST_RANGES else [*texts[:3], "...", texts[-1]])


class RunProgress(ExitStack):
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally = tally
        self._started = self._last_finish = time.monotonic()
        self._last_line = 0.0

    def __enter__(self) -> RunProgress:
        self._draw = self.enter_context(terminal_bar(leave=False))
        return self

    def finished_some(self, failures: list[Failure]) -> None:
        self._last_finish = now = time.monotonic()
        for failure in failures:
            notify(f"Line {failure.place} {failure.reason.splitlines()[0]}", "red")
        if not self._draw and (now - self._last_line >= _LINE_INTERVAL or not self._tally.left):
            self._last_line = now
            notify(self._status())

    def redraw(self) -> None:
        if self._draw:
            self._draw(self._tally.finished, self._tally.finished + self._tally.left, self._status())

    def _status(self) -> str:
        tally = self._tally
        parts = [f"{tally.finished:,}/{tally.finished + tally.left:,} done"]
        if tally.failures:
            parts.append(f"{len(tally.failures):,} failed")
        parts.append(f"{format_duration(round(time.monotonic() - self._started))} so far")
        if tally.finished and tally.left:
            left = (self._last_finish - self._started) / tally.finished * tally.left
            parts.append(f"about {format_duration(max(1, round(left - time.monotonic() + self._last_finish)))} left")
        return ", ".join(parts)
