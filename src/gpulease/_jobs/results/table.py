"""Jobs as rows: sorted by any column, as CSV, and for the report."""

import csv
import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, TextIO

from gpulease._jobs.code.version import Version
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._model.errors import InputError
from gpulease._model.text import as_sentence, format_duration, plain, plural

Job = Mapping[str, Any]  # As `gpulease jobs --json` has it

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_SORTABLE = ("id", "state", "name", "command", "priority", "tries", "time", "submitted", "started", "ended")
_MOST_REPORTED = 2000
_MOST_VERSIONS = 3
_MOST_MIXED = 3


def seconds_of(job: Job, now: float) -> float | None:
    has_run = job["started"] and job["state"] not in (JobState.WAITING, JobState.SKIPPED)
    return round(max(0.0, (job["ended"] or now) - job["started"]), 1) if has_run else None


def version_in(job: Job) -> str:
    """Return the code of its latest try, in short."""
    return Version(job["code"][-1]["commit"], job["code"][-1]["changes"]).describe() if job["code"] else ""


def parameters_of(jobs: Iterable[Job]) -> list[str]:
    return list({name: None for job in jobs for name in job["params"]})


def as_ranges(numbers: Sequence[int]) -> list[str]:
    """Return sorted numbers as in ["1-9", "12"]."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]


def describe_ids(ids: Sequence[int]) -> str:
    """Return sorted ids as in "jobs 1-9, 12"."""
    ranges = as_ranges(ids)
    return f"job{'s' * (len(ids) > 1)} {', '.join(ranges[:6])}{', ...' * (len(ranges) > 6)}"


def _describe_mixed(versions: Mapping[Version, list[int]]) -> str:
    """Say which jobs of one submission ran which code."""
    parts = [f"{describe_ids(ids)} ran {version.describe()}" for version, ids in versions.items()]
    more = f"; and {plural(len(parts) - _MOST_VERSIONS, 'more version')}" if parts[_MOST_VERSIONS:] else ""
    return f"The code changed under these jobs: {'; '.join(parts[:_MOST_VERSIONS])}{more}."


def mixed_versions(jobs: Jobs, among: str = "true") -> Sequence[str]:
    """Name the latest submissions whose jobs did not all run the same code, each by its last try."""
    place = "'$.code[' || (json_array_length(details, '$.code') - 1) || ']"
    fields = ", ".join(f"json_extract(details, {place}.{name}')" for name in Version._fields)
    query = f"""
        SELECT submitted, {fields}, json_group_array(id), min(tries) FROM jobs
        WHERE tries AND json_array_length(details, '$.code') AND {among} GROUP BY 1, 2, 3 ORDER BY min(id)"""
    submissions: dict[float, dict[Version, list[int]]] = {}
    in_first_tries: Counter[float] = Counter()  # A retry with other code is the user's own choice.
    for submitted, commit, changes, ids, tries in jobs.database.rows(query):
        in_first_tries[submitted] += tries == 1
        submissions.setdefault(submitted, {})[Version(commit, changes)] = sorted(json.loads(ids))
    return [
        _describe_mixed(versions) + " --snapshot prevents that." * (in_first_tries[submitted] > 1)
        for submitted, versions in submissions.items()
        if len(versions) > 1
    ][-_MOST_MIXED:]


def run_twice(jobs: Jobs, among: str = "true") -> list[str]:
    """Name the jobs that lost a try with its host or process, which may have left half its output."""
    query = f"SELECT id FROM jobs WHERE tries > 1 AND json_extract(details, '$.used.cut_off') AND {among} ORDER BY id"
    if not (ids := [id for (id,) in jobs.database.rows(query)]):
        return []
    return [
        f"A try of {describe_ids(ids)} was cut off, and another began. Lines that it had appended may be there twice."
    ]


def verdict(job: Job) -> str:
    state = JobState(job["state"])
    reason = job["reason"].rstrip(".")
    if state is JobState.FAILED:
        return f"Job {job['id']} failed. {as_sentence(reason)}."
    verb = "has" if state is JobState.SUCCEEDED else "was" if state.has_ended else "is"
    return f"Job {job['id']} {verb} {state}{f': {reason}' if reason else ''}."


def sort_jobs(jobs: list[dict[str, Any]], names: Sequence[str], found: Sequence[str]) -> None:
    """Sort by each name in turn, downwards after a minus. Jobs with no value come last. `found` are those of --grep."""
    now = time.time()
    known = [*found, *parameters_of(jobs), *_SORTABLE]
    for given in reversed(names):
        name = given.removeprefix("-")
        name = name if name in known else next((each for each in known if each.lower() == name.lower()), name)
        if name not in known and jobs:
            raise InputError(f"--sort {given}: there is no such column. Choose from {', '.join(dict.fromkeys(known))}.")
        sign = -1 if given.startswith("-") else 1
        keys = {job["id"]: _sort_key(_value_in(job, name, now), sign) for job in jobs}
        jobs.sort(key=lambda job: keys[job["id"]], reverse=sign < 0)


def _value_in(job: Job, name: str, now: float) -> Any:
    own = {**job, "time": seconds_of(job, now)}
    return next((each[name] for each in (job.get("values", {}), job["params"], own) if name in each), None)


def _sort_key(value: Any, sign: int) -> tuple[int, float, str]:
    """Put numbers first, then text, then NaN and what is missing, in either direction."""
    if value is None:
        return 3 * sign, 0, ""
    try:
        number = float(str(value).strip().rstrip("%.,;"))
    except ValueError:
        return sign, 0, str(value)
    return (2 * sign, 0, "") if math.isnan(number) else (0, number, "")


def write_csv(jobs: Sequence[Job], found: Sequence[str], stream: TextIO) -> None:
    now = time.time()
    parameters = parameters_of(jobs)

    def own(*names: str) -> list[str]:
        return [f"job_{name}" if name in parameters or name in found else name for name in names]

    headings = [*own("id", "state", "name"), *(f"param_{name}" if name in found else name for name in parameters)]
    headings += [*found, *own("why", "seconds", "priority", "gpus", "restarts", "code", "folder", "command")]
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(map(_cell, headings))
    for job in jobs:
        row = [job["id"], job["state"], job["name"], *map(job["params"].get, parameters)]
        row += [job["values"][name] for name in found]
        row += [job.get("why", job["reason"]), seconds_of(job, now), job["priority"], " ".join(job["gpus"])]
        row += [len(job["restarts"]), version_in(job), job["folder"], job["command"]]
        writer.writerow(map(_cell, row))


def _cell(value: object) -> str:
    """Return the cell, with a quote in front of what a spreadsheet would take for a formula."""
    text = "" if value is None else plain(str(value))
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text.removesuffix("%"))
    # Where the list separator is a semicolon, a cell begins after each.
    return re.sub(r"(?<=;)(?=[=+@-])", "'", f"'{text}" if is_formula else text)


def parameter_table(swept: Sequence[Job]) -> dict[str, Any]:
    """Return the table of jobs with parameters, for the page."""
    shown = swept[-_MOST_REPORTED:]
    parameters = parameters_of(shown)
    now = time.time()
    rows = []
    for job in shown:
        seconds = seconds_of(job, now)
        values = [job["params"].get(name, "") for name in parameters]
        took = "" if seconds is None else format_duration(seconds)
        rows.append([str(job["id"]), *values, job["state"], took, version_in(job)])
    return {"headings": ["Job", *parameters, "State", "Time", "Code"], "rows": rows, "total": len(swept)}
