"""`gpulease run --dry-run`."""

import os
from itertools import groupby
from typing import Any

from gpulease._cli.output import print_json
from gpulease._jobs.plan.plan import Job, Plan, Step, place
from gpulease._model.text import plain
from gpulease._model.units import plural

_WIDEST = 40
_MOST_RANGES = 8
_THE_RULE = "bash's order"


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
    """The jobs, and the points where several meet."""
    steps: list[dict[str, Any]] = []
    numbers: dict[Step, list[int]] = {}
    reasons: dict[Step, str] = {}
    awaited = {earlier for step in plan.steps for earlier in step.after}
    for step in plan.steps:
        after = numbers[step] = sorted({number for earlier in step.after for number in numbers[earlier]})
        if len(after) == 2 and steps[after[1] - 1]["after"] == after[:1]:
            del after[0]  # It goes without saying.
        inherited = (reasons[earlier] for earlier in step.after if not isinstance(earlier, Job))
        reasons[step] = step.why or next(filter(None, inherited), "")
        if isinstance(step, Job):
            entry = {"line": step.line, "pass": step.label, "command": step.text, "folder": step.shell.folder}
            entry |= {"asks_for": step.options.demand.describe(), "done_earlier": step in done_earlier}
        elif len(after) > 1 and step in awaited:
            entry = {"command": None}
        else:
            continue
        steps.append(
            {"step": len(steps) + 1, "after": after, "why": (reasons[step] or _THE_RULE) if after else None, **entry}
        )
        numbers[step] = [len(steps)]
    return steps


def _row(step: dict[str, Any]) -> tuple[str, ...]:
    number, after = str(step["step"]), _ranges(step["after"])
    if step["command"] is None:
        return number, "", after, step["why"] or "", "", "(all of these have ended)"
    folder = f"(in {os.path.relpath(step['folder'])}) " if step["folder"] else ""
    asks_for = "done earlier" if step["done_earlier"] else step["asks_for"]
    return number, place(step["line"], step["pass"]), after, step["why"] or "", asks_for, folder + step["command"]


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    return ",".join(texts if len(texts) <= _MOST_RANGES else [*texts[:3], "...", texts[-1]])
