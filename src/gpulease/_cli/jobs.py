"""`gpulease jobs`, on the queue or on a run."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from shlex import quote

from gpulease._cli.flags import CommandParser
from gpulease._cli.target import Target
from gpulease._host.settings import queue_folder
from gpulease._jobs.queue import home
from gpulease._jobs.results import table
from gpulease._jobs.results.logs import cause_of_failure, last_matches
from gpulease._jobs.store import on_end
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._jobs.store.listing import as_json
from gpulease._model.errors import InputError
from gpulease._model.text import format_duration, plain
from gpulease._report.output import notify, say

_MOST_SHOWN = 20  # Of the waiting jobs, of the failed ones, and of the other ended ones
_WIDEST_NAME, _WIDEST_REASON, _WIDEST_CAUSE = 40, 24, 32


def jobs(parser: CommandParser) -> None:
    """List the jobs of your queue, or of a run.

    gpulease jobs --failed
    gpulease jobs --grep 'acc=val_acc ([0-9.]+)' --sort -acc
    """
    parser.add_positional("RUN_DIR", "As --run-dir.", nargs="?", type=Path, dest="folder")
    parser.add_flag("--failed", "", "Only those, each with the line of its log that says why.")
    parser.add_flag(
        "--grep", "NAME=REGEX", "A column with the last match in each log, or its first group.", repeats=True
    )
    parser.add_flag("--sort", "NAME", "By that column or parameter; -NAME sorts downwards.", repeats=True)
    parser.add_flag("--csv", "", "Print CSV, with a column for each parameter.")
    parser.add_flag("--all", "", "Leave out none, even if the list is long.")
    args = parser.parse("--run-dir", "--json")
    if args.csv and args.json:
        raise InputError("Give --csv or --json, not both.")
    patterns = _parse_patterns(args.grep or ())
    run_dir = args.folder or args.run_dir
    if not run_dir and not home.has_queue(queue_folder()):
        advice = "You have no jobs on this host. `gpulease submit` adds one. For a run, give --run-dir."
        if args.csv:
            table.write_csv([], list(patterns), sys.stdout)
        else:
            print("[]" if args.json else advice)
        return
    target = Target(run_dir)
    is_plain = not (args.failed or patterns or args.sort or args.csv)
    if is_plain and args.json:
        _print_json(as_json(target.jobs.database, "true ORDER BY id"))
    else:
        counts = {state: count for state, count in target.jobs.counts().items() if count}
        is_cut = is_plain and not args.all and sum(counts.values()) > 5 * _MOST_SHOWN
        chosen = _most_telling() if is_cut else "state = 'failed'" if args.failed else "true"
        rows = target.jobs.listed(f"{chosen} ORDER BY id")
        for job in rows:
            if patterns:
                job |= _values_of(job, patterns)
            if job["state"] == JobState.FAILED and not is_plain:
                job["why"] = cause_of_failure(job["log"], job["reason"])
        table.sort_jobs(rows, args.sort or (), list(patterns))
        if args.json:
            _print_json(list(map(json.dumps, rows)))
        elif args.csv:
            table.write_csv(rows, list(patterns), sys.stdout)
        else:
            _print_table(rows, list(patterns), with_causes=args.failed)
            _print_counts(counts, hidden=sum(counts.values()) - len(rows) if is_cut else 0, with_causes=args.failed)
        _print_remarks(target.jobs, rows, list(patterns), to_stdout=not (args.json or args.csv))
    target.tell_obstacles()


def _parse_patterns(texts: Sequence[str]) -> dict[str, re.Pattern[str]]:
    patterns = {}
    for text in texts:
        name, _, pattern = text.partition("=")
        if not pattern or not re.fullmatch(r"\w[\w./@-]*", name):
            raise InputError(f"--grep {text!r} is not NAME=REGEX. Write it as 'loss=loss: ([0-9.]+)'.")
        if not re.search(r"[^\W\d]", re.sub(r"\\.|\[.*?\]", "", pattern)):
            notify(f"Note: {name} is only the column's name. To look for that word too, write {name}={quote(text)}.")
        if name in patterns:
            raise InputError(f"--grep names {name} twice. Give each column its own name.")
        try:
            patterns[name] = re.compile(pattern, re.MULTILINE)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"--grep {name}: {pattern!r} is not a regular expression of Python's: {error}.") from None
    return patterns


def _values_of(job: table.Job, patterns: Mapping[str, re.Pattern[str]]) -> dict[str, object]:
    """Return what its log has for --grep. An earlier try's value counts, as the last may have only resumed it."""
    values = last_matches(job["log"], patterns)
    latest = last_matches(job["log"], patterns, in_last_try=True) if job["tries"] > 1 else values
    earlier = [name for name in values if values[name] is not None and latest[name] is None]
    return {"values": values, "from_earlier_try": earlier}


def _most_telling() -> str:
    parts = (
        ("state = 'running'", "id", -1),
        ("state = 'waiting'", "priority DESC, id", _MOST_SHOWN),
        ("state = 'failed'", "ended DESC", _MOST_SHOWN),
        ("state IN ('succeeded', 'cancelled', 'skipped')", "ended DESC", _MOST_SHOWN),
    )
    chosen = " UNION ".join(
        f"SELECT * FROM (SELECT id FROM jobs WHERE id > 0 AND {states} ORDER BY {order} LIMIT {most})"
        for states, order, most in parts
    )
    return f"id IN ({chosen})"


def _print_json(texts: Sequence[str]) -> None:
    print("[\n" + ",\n".join(texts) + "\n]" if texts else "[]")


def _print_counts(counts: dict[JobState, int], hidden: int, *, with_causes: bool) -> None:
    summary = ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "No jobs"
    more = f" --all shows the other {hidden:,} too." if hidden else ""
    print(f"{summary}.{more}{' --failed says why.' * (JobState.FAILED in counts and not with_causes)}")


def _print_remarks(jobs: Jobs, rows: Sequence[table.Job], found: Sequence[str], *, to_stdout: bool) -> None:
    for remark in [*table.mixed_versions(jobs), *on_end.failures(jobs)]:
        (say if to_stdout else notify)(remark)
    for name in found:
        if any(job["tries"] for job in rows) and all(job["values"][name] is None for job in rows):
            notify(f"Note: no log has a match for {name}.")
        if not to_stdout and (ids := sorted(job["id"] for job in rows if name in job["from_earlier_try"])):
            notify(f"The {name} of {table.describe_ids(ids)} is from an earlier try. The last has no match.")


def _print_table(jobs: Sequence[table.Job], found: Sequence[str], *, with_causes: bool) -> None:
    if not jobs:
        return
    now = time.time()
    here = f"{os.uname().nodename}:"
    headings = ["ID", "STATE", *found, "PRIORITY", "GPUS", "TIME", "RESTARTS", "CODE", "NAME", "COMMAND"]
    versions = {(job["folder"], table.version_in(job)) for job in jobs if job["code"]}
    has_several_versions = len(versions) > len({folder for folder, _ in versions})
    rows = [_cells(job, found, now, here, with_version=has_several_versions) for job in jobs]
    used = [column for column in range(len(headings) - 1) if any(row[column] for row in rows)]
    widths = {column: max(len(row[column]) for row in (headings, *rows)) for column in used}
    layout = "".join(f"{{{column}:{width}}}  " for column, width in widths.items()) + f"{{{len(headings) - 1}}}"
    most = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    lines = [_shortened(layout.format(*headings), most)]
    for job, row in zip(jobs, rows, strict=True):
        cause = f"\n{'':{widths[0]}}  | {job['why']}" if with_causes else ""
        lines.append(_shortened(layout.format(*row), most) + cause)
    print(plain("\n".join(lines)))


def _cells(job: table.Job, found: Sequence[str], now: float, here: str, *, with_version: bool) -> list[str]:
    seconds = table.seconds_of(job, now)
    took = "" if seconds is None else format_duration(seconds)
    gpus = ",".join(place.removeprefix(here) for place in job["gpus"]) if took else ""
    why = job["reason"].partition("\n")[0].partition(" (")[0].replace("exited with status", "exit").rstrip(".")
    why = "timeout" if why.startswith("was killed at its timeout") else why
    state = job["state"] + (f" ({_shortened(why, _WIDEST_REASON)})" if why else "")
    values = [_value_cell(job, name) for name in found]
    name = _shortened(" ".join(job["name"].split()), _WIDEST_NAME)
    restarts = job["restarts"] and f"{len(job['restarts'])} ({_shortened(job['restarts'][-1]['cause'], _WIDEST_CAUSE)})"
    version = table.version_in(job) if with_version else ""
    command = job["command"].replace("\n", " ")
    priority = str(job["priority"] or "")
    return [str(job["id"]), state, *values, priority, gpus, took, restarts or "", version, name, command]


def _value_cell(job: table.Job, name: str) -> str:
    value = _shortened(" ".join((job["values"][name] or "-").split()), 2 * _WIDEST_NAME)
    return f"{value} (earlier try)" if name in job["from_earlier_try"] else value


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
