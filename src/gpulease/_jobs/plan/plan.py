"""What a run is made of: jobs, and the order among them."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from gpulease._host.child.shell import BatchJob, ShellCommand
from gpulease._jobs.plan.options import CommandOptions
from gpulease._ledger.ledger import Ledger
from gpulease._model.errors import InputError
from gpulease._model.text import check_length

MOST_JOBS = 1_000_000
LONGEST_LABEL = 60  # Of one value
_LONGEST_NAME = 150
_MOST_NAMED = 3
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_.=+]+")


class LineError(InputError):
    """One that names its line already."""


class Shell(NamedTuple):
    """Where a job runs, as far as that differs from the start of the run."""

    folder: str | None = None
    env: Mapping[str, str] = {}
    script: str | None = None  # Its $0


@dataclass(slots=True, eq=False)
class Step:
    """A point in the order, which is reached once those before it have succeeded."""

    after: tuple[Step, ...] = ()
    why: str = ""  # It waits, if that is for more than bash's order

    def objection(self) -> str:
        """Why the run must not go past this point, now that it is reached."""
        return ""


@dataclass(slots=True, eq=False, kw_only=True)
class Job(Step):
    line: int
    text: str  # With its values filled in
    command: str  # What bash is given
    options: CommandOptions
    set_up: str = ""  # To run before the command
    last_line: int = 0
    label: str = ""  # Its pass, such as "lr=0.1, seed=2"
    digest: str = ""  # Of what else decides its result, which may be secret
    repeat: int = 0  # How many earlier jobs have the same text and digest
    shell: Shell = field(default=Shell())
    is_needed: bool = True  # If not, its failure holds up nothing.
    is_tidying: bool = False  # Such as `rm`, which fails if there is nothing to do
    is_progress: bool = False  # It only prints.
    made_from: tuple[Job, ...] = ()  # They replace files that it names, so it runs again if one of them does.
    lead: int = 0  # How many jobs of its pass come before it
    number: int = 0  # Its place in the plan
    suffix: str = ""  # Tells it from the other jobs of its line, in the names of its log and its task

    @property
    def identity(self) -> tuple[str, int, str]:
        return self.text, self.repeat, self.digest

    def to_run(self, earlier_tries: int = 0) -> ShellCommand:
        folder, env, script = self.shell
        batch = BatchJob(self.text if self.text != self.command else None, script, self.set_up, None, earlier_tries)
        return ShellCommand(self.command, env, folder, batch=batch)


def place(line: int, label: str) -> str:
    return f"{line} ({label})" if label else str(line)


def _count(counts: dict[Hashable, int], key: Hashable) -> int:
    """How often it came before."""
    counts[key] = count = counts.get(key, -1) + 1
    return count


class Plan:
    def __init__(self, name: str, *, is_script: bool = False) -> None:
        self.name, self.is_script = name, is_script
        self.steps: list[Step] = []  # Each comes after those that it waits for.
        self.jobs: list[Job] = []
        self.wholes: list[range] = []  # The numbers of jobs that are run again together or not at all
        self.side_by_side: dict[str, None] = {}  # Which parts of a script, in words
        self.all_at_once = ""  # Or else which jobs, and how to change that
        self.job_name = ""  # From #SBATCH
        self.tests_files = False  # Whether set-up does, and so may skip what is done
        self.markers: set[str] = set()  # Folders that set-up has looked for, and then made
        self._suffixes: dict[Hashable, int] = {}
        self._notes: dict[str, str] = {}
        self._repeats: dict[Hashable, int] = {}

    def add(self, job: Job) -> None:
        if len(self.jobs) >= MOST_JOBS:
            raise InputError(f"A run may have {MOST_JOBS:,} jobs. Split it.")
        check_length(job.set_up + job.command)
        job.repeat = _count(self._repeats, (job.text, job.digest))
        job.number, job.suffix = len(self.jobs), self._suffix(job)
        self.jobs.append(job)
        self.steps.append(job)

    def _suffix(self, job: Job) -> str:
        suffix = "-" + _NOT_IN_NAMES.sub("-", job.label)[:_LONGEST_NAME] if job.label else ""
        if not self.is_script:  # There each job has a line of its own.
            return suffix
        earlier = _count(self._suffixes, (job.line, suffix))
        return f"{suffix}@{earlier + 1}" if earlier else suffix

    def overview(self, *, ordered: bool) -> str:
        """What goes side by side and what in order, and how to change that."""
        if sum(not job.is_progress for job in self.jobs) < 2:
            return ""
        if self.all_at_once:
            return f"Side by side: {self.all_at_once}"
        if not ordered:
            return "Side by side: all jobs, up to a wait. For bash's order, leave out --unordered."
        if not self.side_by_side:
            return "All jobs run in bash's order. If they are independent, add --unordered, or end their lines in &."
        more = len(self.side_by_side) - _MOST_NAMED
        named = [*islice(self.side_by_side, _MOST_NAMED), *[f"{more:,} more"] * (more > 0)]
        return (
            f"Side by side: {'; '.join(named)}. All else keeps bash's order.\n"
            "For more order, add a line 'wait'; for less, --unordered. --dry-run says why each job waits."
        )

    def remove_markers(self) -> None:
        """The empty ones, or the script would next time take their jobs for done."""
        for folder in sorted(self.markers, reverse=True):
            with suppress(OSError):
                os.rmdir(folder)

    def options(self) -> dict[CommandOptions, Job]:
        """Each with its first job."""
        found: dict[CommandOptions, Job] = {}
        for job in self.jobs:
            found.setdefault(job.options, job)
        return found

    def refuse_impossible(self, ledger: Ledger, advice: str = "") -> None:
        for options, job in self.options().items():
            if refusal := ledger.refusal(options.demand):
                raise self.error(options.line or job.line, f"{refusal}\n{advice}".strip())

    def note(self, line: int, text: str, topic: str = "") -> None:
        """Each topic is told once."""
        self._notes.setdefault(topic or text, f"{self.where(line)}: {text}")

    @property
    def notes(self) -> list[str]:
        return list(self._notes.values())

    def error(self, line: int, problem: object) -> LineError:
        return problem if isinstance(problem, LineError) else LineError(f"{self.where(line)}: {problem}")

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}" if line else self.name
