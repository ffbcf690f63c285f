"""A run's plan: its jobs, their options, and the order among them."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from gpulease._host.calls.launchers import as_option, gpus_needed, says_how_many
from gpulease._host.calls.programs import program_of
from gpulease._host.child.shell import BatchJob, ShellCommand
from gpulease._host.files.shipment import plan_shipment
from gpulease._jobs.plan.flags import NO_RESOURCES, override, read_values, spell
from gpulease._jobs.plan.looks import Look
from gpulease._jobs.plan.markers import Markers
from gpulease._jobs.plan.unwatched import Unwatched
from gpulease._jobs.terms import Lane, Terms
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.records import Demand
from gpulease._model.errors import InputError
from gpulease._model.options import group_request, parse_request, parse_roles
from gpulease._model.request import ALL
from gpulease._model.text import check_length, parse_count, plural

MOST_JOBS = 1_000_000
LONGEST_LABEL = 60  # Of one value
_LONGEST_NAME = 150
_MOST_NAMED = 3
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_.=+]+")


class CommandOptions:
    def __init__(self, flags: Mapping[str, object], line: int = 0, folder: str = "") -> None:
        """Parse `flags`, which holds text as typed by the name of the Python option. `line` is where they were set.

        `folder` is for flags that were stored. Their inputs may have gone since, while their job runs on.
        """
        self.flags = flags
        self.line = line
        self.retries, self.priority, values = read_values(flags)
        files = values.pop("inputs", ()), values.pop("outputs", ())
        self.shipment = plan_shipment(*files, folder or os.getcwd(), checks_inputs=not folder)
        self.moves_files = bool(self.shipment.inputs or self.shipment.outputs)
        ranks = values.pop("ranks", None)
        self.request = parse_request(values, spell)
        self.values = values  # As Python would be given them
        self.demand = Demand(self.request)
        if ranks is not None:
            roles = parse_roles(parse_count(ranks, "--ranks", least=1), None, values)
            self.demand = Demand(group_request(roles), roles=roles)
        env = self.request.env
        self.env_digest = hashlib.sha256(json.dumps(env).encode()).hexdigest()[:16] if env else ""
        ignored = (*NO_RESOURCES, "inputs", "outputs")
        self.resources = repr(sorted(each for each in flags.items() if each[0] not in ignored))
        self._changed: dict[str, CommandOptions] = {}

    @cached_property
    def light(self) -> CommandOptions:
        """The options for a line such as `echo` or `mv`, which needs no GPU."""
        kept = {name: value for name, value in self.flags.items() if name in (*NO_RESOURCES, "host")}
        return CommandOptions(kept | {"gpus": "0"})

    def for_command(
        self, text: str, shell: Shell | None = None, *, mask_size: int | None = None, default: int | None = None
    ) -> CommandOptions:
        """Return options with the GPUs that a mask, launcher or inner script names. `default` is from `#SBATCH`."""
        folder = (shell and shell.folder) or os.getcwd()
        variables = shell.env if shell else {}
        variables = {**dict(self.request.env), **variables} if self.request.env else variables
        needed = 0 if mask_size == 0 else gpus_needed(text, self.flags, folder, variables, mask_size or 0)
        if default is not None and mask_size is None and needed in (0, ALL) and not says_how_many(self.flags):
            return self.with_gpus(default)
        return self.with_flags({"gpus": as_option(needed)}) if needed > (mask_size or 1) else self.with_gpus(mask_size)

    def refusal(self, ledger: Ledger, advice: str, limit: int | None) -> str:
        """Return why such a job can never run on those GPUs and under that limit, or ""."""
        if refusal := ledger.refusal(self.demand):
            return f"{refusal}\n{advice}".strip()
        if limit is None or self.demand.least_gpus <= limit:
            return ""
        remedy = "Ask for fewer, or raise it with `gpulease queue limit N` or `gpulease run --gpus N`."
        return f"The task asks for {self.demand.describe()}, but the limit is {plural(limit, 'GPU')}. {remedy}"

    def with_gpus(self, count: int | None) -> CommandOptions:
        """Return options for a job that names `count` GPUs. A share counts as one, and ranks keep their own counts."""
        if count is None or self.request.gpu_count in (0, count) or "ranks" in self.flags:
            return self
        return self.with_flags({"gpus": str(count)})

    def with_flags(self, flags: Mapping[str, object]) -> CommandOptions:
        key = repr(flags)
        if key not in self._changed:
            self._changed[key] = CommandOptions(override(self.flags, flags))
        return self._changed[key]


class LineError(InputError):
    """An input error whose message already names its line."""


class Shell(NamedTuple):
    """A job's folder and variables, as far as they differ from those at the start of the run."""

    folder: str | None = None
    env: Mapping[str, str] = {}
    script: str | None = None  # Its $0


@dataclass(slots=True, eq=False)
class Step:
    """A point in the order, which is reached once those before it have succeeded."""

    after: tuple[Step, ...] = ()
    why: str = ""  # Why it waits, if not only for bash's order


@dataclass(slots=True, eq=False, kw_only=True)
class Job(Step):
    line: int
    text: str  # With its values filled in
    command: str  # What bash is given
    options: CommandOptions
    set_up: str = ""  # To run before the command
    last_line: int = 0
    label: str = ""  # Its pass, such as "lr=0.1, seed=2"
    params: tuple[tuple[str, str], ...] = ()  # The same, whole
    digest: str = ""  # Of what else decides its result, which may be secret
    repeat: int = 0  # How many earlier jobs have the same text and digest
    shell: Shell = field(default=Shell())
    is_needed: bool = True  # If not, its failure holds up nothing.
    is_tidying: bool = False  # Such as `rm`, which fails if there is nothing to do
    is_progress: bool = False  # It only prints.
    made_from: tuple[Job, ...] = ()  # They replace files that it names, so it runs again if one of them does.
    earlier_in_pass: int = 0  # How many jobs of its pass come before it
    background_depth: int = 0  # How many scopes lie around the innermost `&` that it is under, if it is under one
    awaits_background: bool = False
    lanes: tuple[Lane, ...] = ()
    is_timed: bool = False  # It reads the clock for what set-up would have.
    whole: str = ""  # Why several statements are this one job
    number: int = 0  # Its place in the plan
    suffix: str = ""  # Tells it from the other jobs of its line, in the names of its log and its task

    @property
    def identity(self) -> tuple[str, int, str]:
        return self.text, self.repeat, self.digest

    @property
    def variables(self) -> dict[str, str]:
        """Those that its options and its script add to the run's."""
        return {**dict(self.options.request.env), **self.shell.env}

    def terms(self, plan: Plan, folder: str, key: str, first_id: int = 1) -> Terms:
        """Return what the engine goes by, but for its ports."""
        is_watched = plan.has_overlap and not self.options.moves_files and (bool(self.lanes) or not self.is_progress)
        unwatched_in, own_paths = plan.unwatched.places_of(self) if is_watched else ([], [])
        return Terms(
            submission=range(first_id, first_id + plan.size),
            folder=folder if is_watched or plan.max_failures else "",
            key=key if is_watched else "",
            lanes=tuple(lane.moved(first_id) for lane in self.lanes),
            program=program_of(self.text) if is_watched else "",
            is_background=bool(self.background_depth),
            awaits_background=self.awaits_background,
            is_timed=self.is_timed and bool(self.lanes or self.background_depth),
            is_script=plan.is_script and not plan.all_at_once,
            max_failures=plan.max_failures,
            unwatched_in=unwatched_in,
            own_paths=own_paths,
        )

    def to_run(self, earlier_tries: int = 0) -> ShellCommand:
        folder, env, script = self.shell
        batch = BatchJob(self.text if self.text != self.command else None, script, self.set_up, None, earlier_tries)
        return ShellCommand(self.command, env, folder, batch=batch)


@dataclass(slots=True, eq=False, kw_only=True)
class Check(Step):
    """Files that set-up has looked at. If the jobs before this point change one, the spare does all that follows."""

    looks: list[Look]
    spare: Job

    def describe_change(self, word: str) -> str:
        return f"{word} has changed since set-up looked at it, so from line {self.spare.line} on, all runs as one job."


def place(line: int, label: str) -> str:
    return f"{line} ({label})" if label else str(line)


def _count_earlier(counts: dict[Hashable, int], key: Hashable) -> int:
    """Count the key, and return how often it was counted before."""
    counts[key] = count = counts.get(key, -1) + 1
    return count


class Plan:
    def __init__(self, name: str, *, is_script: bool = False, is_ordered: bool = True) -> None:
        self.name = name
        self.is_script = is_script
        self.is_ordered = is_ordered
        self.steps: list[Step] = []  # Each comes after those that it waits for.
        self.jobs: list[Job] = []
        self.wholes: list[range] = []  # The numbers of jobs that are run again together or not at all
        self.side_by_side: dict[str, None] = {}  # The parts of a script that overlap, in words
        self.has_lanes = False  # Also passes of mere tools, which are not worth those words
        self.all_at_once = ""  # If all jobs overlap: what they are, and how to change that
        self.job_name = ""  # From #SBATCH
        self.tests_files = False  # Set-up tests for files, and so may skip what is done.
        self.markers = Markers()
        self.unwatched = Unwatched(self.jobs)
        self.max_failures = 0
        self.spares = 0  # Jobs that were added while it ran
        self._suffixes: dict[Hashable, int] = {}
        self._notes: dict[str, str] = {}
        self._repeats: dict[Hashable, int] = {}

    @property
    def size(self) -> int:
        return len(self.jobs) - self.spares

    @property
    def has_overlap(self) -> bool:
        return self.size > 1 and bool(self.all_at_once or self.side_by_side or self.has_lanes or not self.is_ordered)

    def add(self, job: Job) -> None:
        if len(self.jobs) >= MOST_JOBS:
            raise InputError(f"A run may have {MOST_JOBS:,} jobs. Split it.")
        check_length(job.set_up + job.command)
        job.repeat = _count_earlier(self._repeats, (job.text, job.digest))
        job.number = len(self.jobs)
        job.suffix = self._suffix(job)
        self.jobs.append(job)
        self.steps.append(job)

    def _suffix(self, job: Job) -> str:
        suffix = "-" + _NOT_IN_NAMES.sub("-", job.label)[:_LONGEST_NAME] if job.label else ""
        if not self.is_script:  # In a list, each job has a line of its own.
            return suffix
        earlier = _count_earlier(self._suffixes, (job.line, suffix))
        return f"{suffix}@{earlier + 1}" if earlier else suffix

    def overview(self) -> str:
        """Describe what runs side by side and what in order, and how to change that."""
        if sum(not job.is_progress for job in self.jobs) < 2:
            return ""
        if self.all_at_once:
            return f"Side by side: {self.all_at_once}"
        if not self.is_ordered:
            return "Side by side: all jobs, up to a wait. For bash's order, leave out --unordered."
        if not self.side_by_side and any(step.why not in ("", "wait") for step in self.steps):
            return "All jobs run in bash's order. --dry-run says why each waits."
        if not self.side_by_side:
            return "All jobs run in bash's order. If they are independent, add --unordered, or end their lines in &."
        more = len(self.side_by_side) - _MOST_NAMED
        named = [*islice(self.side_by_side, _MOST_NAMED), *[f"{more:,} more"] * (more > 0)]
        return (
            f"Side by side: {'; '.join(named)}. All else keeps bash's order.\n"
            "For more order, add a line 'wait'; for less, --unordered. --dry-run says why each job waits."
        )

    def remove_markers(self) -> None:
        self.markers.remove()

    def options(self) -> dict[CommandOptions, Job]:
        """Return the options that the jobs use, each with its first job."""
        found: dict[CommandOptions, Job] = {}
        for job in self.jobs:
            found.setdefault(job.options, job)
        return found

    def refuse_impossible(self, ledger: Ledger, advice: str = "", limit: int | None = None) -> None:
        for options, job in self.options().items():
            if refusal := options.refusal(ledger, advice, limit):
                raise self.error(options.line or job.line, refusal)

    def note(self, line: int, text: str, topic: str = "") -> None:
        """Add a note for the user. Only the first on each topic is kept."""
        self._notes.setdefault(topic or text, f"{self.where(line)}: {text}")

    @property
    def notes(self) -> list[str]:
        return list(self._notes.values())

    def error(self, line: int, problem: object) -> LineError:
        return problem if isinstance(problem, LineError) else LineError(f"{self.where(line)}: {problem}")

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}" if line else self.name
