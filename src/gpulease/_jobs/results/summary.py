"""The summary that a run ends with, and so does `gpulease wait`. `--on-end` gets it too."""

from __future__ import annotations

import json
import re
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gpulease._host.child.shell import last_lines, read_tail
from gpulease._jobs.plan.plan import place
from gpulease._jobs.results.logs import cause_of_failure
from gpulease._jobs.results.table import mixed_versions, run_twice, verdict
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.events import Try
from gpulease._model.text import as_sentence, format_duration, plural, without_colour
from gpulease._report.advice import advise

Line = tuple[str, str]  # Its text and style

MOST_SHOWN = 20
_SHOWN_LINES = 5
_NUMBER = re.compile(r"(?<![A-Za-z_])\d[\d.]*")


class Failure(NamedTuple):
    line: int  # Or the id of a job of the queue
    number: int  # Of the job in its plan
    label: str
    command: str
    reason: str
    output: str
    log: str
    why: str

    @classmethod
    def of(cls, line: int, command: str, reason: str, log: str, number: int = 0, label: str = "") -> Failure:
        output = last_lines(read_tail(log), _SHOWN_LINES)
        return cls(line, number, label, command, reason, output, log, cause_of_failure(log, reason))

    @property
    def place(self) -> str:
        return place(self.line, self.label)

    def to_json(self) -> dict[str, object]:
        where = {"line": self.line, "pass": self.label, "command": self.command}
        return where | {"reason": self.reason, "why": self.why, "output": self.output, "log": self.log}


@dataclass
class Tally:
    total: int
    skipped: int = 0  # Done in an earlier run
    not_run: int = 0
    succeeded: int = 0
    cancelled: int = 0  # In the queue. A run counts them among its failures.
    failures: list[Failure] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # What has become of some that neither succeeded nor failed
    advice: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def finished(self) -> int:
        return self.succeeded + self.cancelled + len(self.failures)

    @property
    def unfinished(self) -> int:
        return self.total - self.skipped - self.finished

    @property
    def left(self) -> int:
        return self.unfinished - self.not_run

    def lines(self, noun: str, folder: object) -> Iterator[Line]:
        """Yield the summary. `noun` is what the numbers of failures count."""
        yield from _failure_lines(self.failures, noun)
        yield from ((text, "") for text in self.others)
        for advice in self.advice:
            yield textwrap.fill(advice, 80, break_on_hyphens=False) + "\n", "yellow"
        counts = [(len(self.failures), "failed"), (self.cancelled, "cancelled")]
        counts += [(self.not_run, "not run because of what came before")]
        counts += [(self.left, "not finished"), (self.skipped, "done earlier")]
        others = "".join(f", {count:,} {what}" for count, what in counts if count)
        yield f"{self.succeeded:,} succeeded{others}, in {format_duration(self.seconds)}. Logs: {folder}/logs", "bold"


def _failure_lines(failures: list[Failure], noun: str) -> Iterator[Line]:
    """Yield each failure with the end of its log. Those whose causes differ only in numbers come once."""
    equal: dict[tuple[str, str], list[Failure]] = {}
    for failure in sorted(failures):
        equal.setdefault((failure.reason, _NUMBER.sub("0", failure.why)), []).append(failure)
    for failure, *alike in list(equal.values())[:MOST_SHOWN]:
        command = textwrap.shorten(failure.command.replace("\\\n", ""), 300, placeholder=" ...")
        yield f"{noun.capitalize()} {failure.place} failed: {command}", "bold red"
        output = without_colour(failure.output).splitlines()
        if not any(failure.why in each for each in (failure.reason, *output)):
            output = [failure.why, "...", *output]
        lines = [as_sentence(failure.reason), *(f"| {line[:300]}" for line in output)]
        lines += [_list_of(alike, noun, " in the same way")] if alike else []
        yield textwrap.indent("\n".join([*lines, f"Log: {failure.log}\n"]), "  "), ""
    if more := sorted(failure for alike in list(equal.values())[MOST_SHOWN:] for failure in alike):
        yield _list_of(more, noun) + "\n", "bold red"


def _list_of(failures: list[Failure], noun: str, how: str = "") -> str:
    noun = "more job" if failures[0].label else f"more {noun}"
    most = 20 if failures[0].label else 200
    numbers = ", ".join(failure.place for failure in failures[:most]) + (", ..." if len(failures) > most else "")
    return textwrap.fill(f"{plural(len(failures), noun)} failed{how}: {numbers}", 78)


def tally_of(jobs: Jobs, among: str, *, is_run: bool = False) -> Tally:
    """Sum up the stored jobs that meet the SQL condition `among`."""
    database = jobs.database
    query = f"SELECT state, count(*) FROM jobs WHERE id > 0 AND {among} GROUP BY state"
    counts: Counter[str] = Counter(dict(database.rows(query)))
    tally = Tally(
        counts.total(), not_run=counts["skipped"], succeeded=counts["succeeded"], cancelled=counts["cancelled"]
    )
    for job in jobs.listed(f"state = 'failed' AND {among} ORDER BY id"):
        where = re.fullmatch(r"line (\d+)(?: \((.*)\))?", job["name"], re.DOTALL) if is_run else None
        number, label = (int(where[1]), where[2] or "") if where else (job["id"], job["name"])
        tally.failures.append(Failure.of(number, job["command"], job["reason"], job["log"], job["id"], label))
    others = jobs.listed(f"state NOT IN ('succeeded', 'failed') AND {among} ORDER BY id LIMIT {MOST_SHOWN}")
    tally.others = list(map(verdict, others))
    times = f"SELECT min(started), max(coalesce(ended, ?)) FROM jobs WHERE started AND {among}"
    first, last = database.rows(times, time.time())[0]
    tally.seconds = max(0, last - first) if first else 0
    measured = _measured(jobs, among, first) if first else []
    tally.advice = [*mixed_versions(jobs, among), *run_twice(jobs, among), *advise(measured)]
    return tally


def _measured(jobs: Jobs, among: str, since: float) -> list[Try]:
    keys = {f"job-{id}" for (id,) in jobs.database.rows(f"SELECT id FROM jobs WHERE {among}")}
    says_something = "json_extract(record, '$.peak_gpu_memory') IS NOT NULL OR json_array_length(record, '$.remarks')"
    rows = jobs.database.rows(f"SELECT record FROM history WHERE time >= ? AND ({says_something})", since)
    tries = (Try.from_record(json.loads(text)) for (text,) in rows)
    return [each for each in tries if each.key.rsplit("-", 2)[0] in keys]
