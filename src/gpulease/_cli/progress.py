"""How a run is going, and how it went."""

from __future__ import annotations

import textwrap
import time

from rich.progress import BarColumn, Progress, TextColumn

from gpulease._cli.output import err, notify, say
from gpulease._jobs.run.run import Failure, Tally
from gpulease._model.text import as_sentence, without_colour
from gpulease._model.units import format_duration, plural

_LINE_INTERVAL = 5  # Seconds between lines when there is no terminal
_MOST_FAILURES_SHOWN = 20


class RunProgress:
    """A bar on a terminal, and plain lines anywhere else."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._started = self._last_finish = time.monotonic()
        self._last_line = 0.0
        self._bar = Progress(
            BarColumn(bar_width=25),
            TextColumn("{task.description}", markup=False),
            console=err,
            auto_refresh=False,
            transient=True,
            disable=not err.is_interactive,
        )
        self._task = self._bar.add_task("", total=tally.left)

    def __enter__(self) -> RunProgress:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if err.is_interactive:
            self._bar.stop()

    def finished_some(self, failures: list[Failure]) -> None:
        self._last_finish = now = time.monotonic()
        for failure in failures:
            notify(f"Line {failure.place} {failure.reason.splitlines()[0]}", "red")
        if not err.is_interactive and (now - self._last_line >= _LINE_INTERVAL or not self._tally.left):
            self._last_line = now
            notify(self._status())

    def redraw(self) -> None:
        done, left = self._tally.finished, self._tally.left
        self._bar.update(self._task, completed=done, total=done + left, description=self._status(), refresh=True)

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


def print_summary(tally: Tally, seconds: float, folder: str) -> None:
    failures = sorted(tally.failures)
    equal: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        equal.setdefault((failure.reason, failure.output), []).append(failure)
    for failure, *alike in list(equal.values())[:_MOST_FAILURES_SHOWN]:
        command = textwrap.shorten(failure.command.replace("\\\n", ""), 300, placeholder=" ...")
        say(f"Line {failure.place} failed: {command}", "bold red")
        say(textwrap.indent(as_sentence(failure.reason), "  "))
        for line in without_colour(failure.output).splitlines():
            say(f"  | {line[:300]}")
        if alike:
            say(textwrap.indent(_lines_that_failed(alike, " in the same way"), "  "))
        say(f"  Log: {failure.log}\n")
    if more := sorted(failure for alike in list(equal.values())[_MOST_FAILURES_SHOWN:] for failure in alike):
        say(_lines_that_failed(more) + "\n", "bold red")
    for advice in tally.advice:
        say(textwrap.fill(advice, 80, break_on_hyphens=False) + "\n", "yellow")
    counts = [(len(failures), "failed"), (tally.not_run, "not run because of what came before")]
    counts += [(tally.left, "not finished"), (tally.skipped, "done earlier")]
    others = "".join(f", {count:,} {what}" for count, what in counts if count)
    say(f"{tally.succeeded:,} succeeded{others}, in {format_duration(seconds)}. Logs: {folder}/logs", "bold")


def _lines_that_failed(failures: list[Failure], how: str = "") -> str:
    noun, most = ("more job", 20) if failures[0].label else ("more line", 200)
    numbers = ", ".join(failure.place for failure in failures[:most]) + (", ..." if len(failures) > most else "")
    return textwrap.fill(f"{plural(len(failures), noun)} failed{how}: {numbers}", 78)
