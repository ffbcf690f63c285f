"""Turning the record of a statement that bash has reached into a job that can run by itself, and placing that."""

import hashlib
import os
import re
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpulease._host.calls import programs
from gpulease._host.calls.files import absolute, changed_by, tested_by
from gpulease._host.calls.listings import listings_of
from gpulease._host.calls.ports import local_addresses
from gpulease._host.calls.reader import Call, Paths, calls_in, settings_in_heredocs
from gpulease._jobs.plan import masks
from gpulease._jobs.plan.grammar import NAME
from gpulease._jobs.plan.plan import CommandOptions, Job, Plan, Step
from gpulease._jobs.script.bash import Bash, ShellState
from gpulease._jobs.script.files import Files
from gpulease._jobs.script.obstacles import KILLS, CannotSpread, check_function
from gpulease._jobs.script.order import Kind, Order, Role
from gpulease._jobs.script.sites import MENTION, WORD, Facts, Function, JobText, Site, functions_named
from gpulease._jobs.script.uses import Change, Uses, copied_by, program_called
from gpulease._model.errors import InputError

_OF_BASH_ITSELF = re.compile(
    r"BASH(|OPTS|PID)|BASH_(ALIASES|ARG[CV]0?|CMDS|COMMAND|EXECUTION_STRING|LINENO|SOURCE|SUBSHELL|VERSINFO|XTRACEFD)"
    r"|S?RANDOM|SECONDS|EPOCH(SECONDS|REALTIME)|LINENO|E?UID|PPID|GROUPS|SHELLOPTS|FUNC(NAME|NEST)|PWD|_|PIPESTATUS"
    r"|SHLVL|DIRSTACK|IFS|__gl_(?!source)\w+"
)
_TIDYING = ("rm", "rmdir", "pkill", "killall")  # They fail if there is nothing to do.


class Needs(NamedTuple):
    """What a job uses of the script, beyond the values that were filled in."""

    functions: Mapping[str, Function] = {}
    variables: Mapping[str, str] = {}  # The command that declares each
    arguments: Sequence[str] = ()


NO_NEEDS = Needs()


def ask_for_needs(
    bash: Bash, text: JobText, values: Sequence[str], functions: Mapping[str, Function], facts: Facts
) -> Needs:
    """Ask bash, which waits at the job's line, for the functions, variables and arguments that the job may use."""
    _, *arguments = bash.event()
    is_open = any("$" in name or name in (*masks.RUN_TEXT, "trap") for name, _ in text.commands)
    code = " ".join([text.code, *(values if is_open else ())])
    names = [name for name, _ in text.commands]
    if is_open:  # Any word may turn out to be a function.
        names += WORD.findall(code)
    used = functions_named(names, functions)
    variables: dict[str, str] = {}
    unread = " ".join([code, *(each.text for each in used.values())])
    asked: set[str] = set()
    while wanted := sorted(name for name in set(NAME.findall(unread)) - asked if _is_passed(name, facts)):
        bash.answer(f"__gl_names=({' '.join(wanted)})")
        declarations = {name: bash.field() for name in wanted}
        found = {name: declaration for name, declaration in declarations.items() if declaration}
        bash.event()
        asked.update(wanted)
        variables |= found
        is_indirect = is_open or "${!" in unread or "((" in unread  # Then a value may name another variable.
        unread = " ".join(each for each in found.values() if is_indirect or re.match(r"declare -\w*n", each))
    bash.answer("__gl_names=()")
    uses_arguments = re.search(r"\$\{?[#!]?[1-9@*#]|\b(shift|getopts)\b|\bfor \w+\s*(;|\n|do\b)", code)
    return Needs(used, variables, arguments if uses_arguments else ())


def _is_passed(name: str, facts: Facts) -> bool:
    return not _OF_BASH_ITSELF.fullmatch(name) and not facts.is_left_to_the_job(name)


class FilledJob:
    """One statement with the values that it had this time."""

    def __init__(
        self, text: JobText, values: Sequence[str], needs: Needs, state: ShellState, exported: Mapping[str, Function]
    ) -> None:
        self.text = text
        self._values = values
        self.needs = needs
        self.state = state
        self._exported = exported
        self._functions = {**needs.functions, **exported}
        self._passes_values_on = text.passes_values_on or bool(needs.functions)
        bodies = (each.contents for each in needs.functions.values())
        self._places_by_hand = text.places_by_hand or any(map(masks.places_by_hand, bodies))
        self.shown = text.shown(values) + text.remark
        self.commands = [self._command(name, words) for name, words in text.commands]
        for function in needs.functions.values():
            self.commands += ((each.name, each.arguments) for each in function.contents.commands)
        self.role = text.role if text.role and not needs.functions else self._role()
        if not (text.needs_variables or needs.functions or any(words for _, words in text.commands)):
            text.role = self.role

    def _command(self, name: str, templates: list[list[str | int]]) -> tuple[str, list[str]]:
        if not templates:
            return name, []
        words = [word for template in templates for word in self.text.words(template, self._values)]
        name, place = programs.name_among(words) if words and "$" in name else (name, 0)
        return name, words[place + 1 :]

    def _role(self) -> Role:
        functions = self.needs.functions
        others = [each for each in self.commands if each[0] not in functions and not programs.changes_shell(*each)]
        if any(programs.is_work(*each) for each in others if each[0] != "wait"):
            return Role.WORK
        bodies = [each.text for each in functions.values()]
        if any(map(programs.LEASE_VARIABLES.search, [self.text.code, *bodies])):
            return Role.WORK
        if acting := [name for name, arguments in others if not programs.is_query(name, arguments)]:
            return Role.PAUSE if all(name == "sleep" for name in acting) else Role.CHORE
        if self.text.targets or any(any(each.contents.targets()) for each in functions.values()):
            return Role.NOTE if all(name in programs.PRINTERS for name, _ in others) else Role.CHORE
        return Role.PROGRESS

    @property
    def only_prints(self) -> bool:
        return self.role is Role.PROGRESS and all(name in programs.PRINTERS for name, _ in self.commands)

    @cached_property
    def readable(self) -> str:
        """The job's text, after the variables and functions that it uses."""
        needs = self.needs
        return "\n".join([*needs.variables.values(), *(each.text for each in needs.functions.values()), self.shown])

    def changes(self, folder: str, *, follows_work: bool) -> Iterator[Change]:
        """Return the files that it changes. `follows_work` adds those that the work before it must have written."""
        for name, arguments in self.commands:
            if name == "cd" and len(arguments) == 1:
                folder = os.path.join(folder, arguments[0])
        found = [
            (">", word, not appends)
            for template, appends in self.text.targets
            for word in self.text.words(template, self._values)
        ]
        for name, arguments in self.commands:
            if arguments:
                found += ((name, *each) for each in changed_by(name, arguments, folder))
                found += (("", word, True) for word in copied_by(name, arguments) if follows_work)
        return (Change(name, word, folder, replaces) for name, word, replaces in found if _is_known(word))

    def masks(self) -> list[str]:
        """Return the masks that it sets, or else the one that the script has exported."""
        texts = [*self._values, *self.needs.variables.values()] if self._passes_values_on else []
        texts += [
            "".join(part if isinstance(part, str) else self._values[part].replace(" ", "") for part in each)
            for each in self.text.masks
        ]
        own = [mask for text in texts if "_VISIBLE_DEVICES=" in text for mask in masks.asked_for(text)]
        own += (mask for each in self._functions.values() for mask in each.masks if not self._places_by_hand)
        return masks.for_all(own, self.commands) or ([] if self.state.mask is None else [self.state.mask])

    def set_up(self) -> str:
        """Return the code that gives the job its functions and values."""
        is_work = self.role is Role.WORK
        lines = [f"__gl_{n}={shlex.quote(self._values[n])}\n" for n in self.text.hoisted]
        lines += [code for name, code in self.needs.variables.items() if name not in self.state.shell.env]
        if self.needs.arguments:
            lines.append(f"set -- {shlex.join(self.needs.arguments)}\n")
        if is_work and self._passes_values_on:
            lines = list(map(masks.set_aside, lines))
        is_leased = is_work and not self._places_by_hand
        lines += [f"{each.leased if is_leased else each.text}\n" for each in self._functions.values()]
        lines += [f"export -f {name}\n" for name in self._exported]
        return "".join(lines)

    def digest(self, of_options: str) -> str:
        """Return what a resumed run knows it by, beside its text. Inherited variables and files do not count."""
        needs = self.needs
        parts = [self.state.key, *(each.text for each in self._functions.values())]
        parts += map(self._values.__getitem__, self.text.secrets)
        if needs.variables or needs.arguments:
            unfilled = " ".join([self.shown, *parts[1:]])
            names = {*MENTION.findall(unfilled), *NAME.findall(" ".join(re.findall(r"\(\(.*?\)\)|\[.*?\]", unfilled)))}
            parts += (each for name, each in needs.variables.items() if name in names)
            parts += needs.arguments if re.search(r"\$\{?[#!]?[1-9@*#]", self.shown) else ()
        if not any(parts):
            return of_options
        return hashlib.sha256(ascii([of_options, *parts]).encode()).hexdigest()[:16]


def _is_known(word: str) -> bool:
    return bool(word) and not word.startswith("/dev/") and "$" not in word and "`" not in word


@dataclass(slots=True)
class Frame:
    """A loop, a call or the like that bash is in."""

    site: Site
    line: int
    options: CommandOptions
    label: str = ""  # With those of the frames around it
    params: tuple[tuple[str, str], ...] = ()  # Likewise, the variables of its loops
    scopes: int = 0  # How many it has open in the order
    keeps_order: bool = False  # Its jobs follow each other, even where others run side by side.
    has_job: bool = False
    passes: int = 0
    value: str = ""  # Of its loop's variable
    asking: Site | None = None  # The latest statement that may have called a function for its answer
    began: float | None = None  # If it might never end


@dataclass
class Placer:
    _plan: Plan
    _facts: Facts
    _order: Order
    _files: Files
    _frames: list[Frame]
    _default_gpus: int | None
    _began: int = field(default_factory=lambda: int(time.time()))
    _latest: tuple[int, Site] | None = None  # The last line of the latest job outside loops
    _exported: Mapping[str, str] = field(default_factory=dict)  # For the latest work

    def add(self, site: Site, line: int, filled: FilledJob, folder: str) -> None:
        text = filled.text
        role = filled.role
        scope = self._order.scopes[-1]
        is_guard = self._check_calls(line, filled) or text.is_guard
        ends_others = any(name in KILLS or (text.whole and name == "wait") for name, _ in filled.commands)
        if ends_others and self._order.has_background and not text.is_spare and (text.whole or not text.has_background):
            raise CannotSpread("it ends or waits for a job in the background")
        only_limits_load = scope.kind is Kind.PASS and scope.background and not (scope.uses and scope.uses.replaced)
        if role is Role.PAUSE and only_limits_load and len(filled.commands) == 1:
            self._plan.note(line, "this sleep is left out: a job starts whenever its GPUs are free.")
            return
        options = site.options or self._frames[-1].options
        job = Job(
            line=line,
            last_line=line + text.lines if site.line else line,
            label=self._frames[-1].label,
            params=self._frames[-1].params,
            text=filled.shown,
            command=filled.state.code + text.code + text.ending,
            set_up=filled.set_up(),
            digest=filled.digest(options.env_digest),
            options=self._options_for(line, filled, options),
            shell=filled.state.shell,
            is_timed=text.is_timed,
            whole=text.whole,
        )
        if re.search(r"\bSECONDS\b", filled.readable):  # They count from the start of the script.
            job.set_up += f"SECONDS=$(($(date +%s) - {self._began}))\n"
        if text.is_spare:
            self._files.offer_spare(job)
            return
        if text.whole:
            lines = f"lines {line} to {job.last_line} are" if job.last_line > line else "this is"
            self._plan.note(line, f"{lines} one job, because {text.whole}.", f"whole {line}")
        would_end_script = is_guard or filled.state.stops_at_errors
        if role is not Role.WORK and not (would_end_script or job.whole) and job.text != "false":
            job.is_tidying = role is not Role.PROGRESS and all(name in _TIDYING for name, _ in filled.commands)
            job.is_needed = role is not Role.PROGRESS and not job.is_tidying
        changes = list(filled.changes(folder, follows_work=scope.kind is Kind.PASS and scope.work > 0))
        uses = program = None
        if self._order.implied and not text.is_background and not filled.only_prints:
            paths = Paths(set(), set())
            calls = calls_in(filled.readable, folder, job.shell.env, paths=paths)
            if role is not Role.PROGRESS:
                self._files.job_lists(listings_of(calls, paths.globs))
            uses = self._uses_of(job, role, calls, changes, folder)
            if scope.kind is Kind.TOP and not self._continues(job, site, role) and role is Role.WORK and not job.whole:
                program = program_called(calls)
        self._order.add(job, role, background=text.is_background, is_guard=is_guard, uses=uses, program=program)
        if role is Role.WORK:
            scope.has_sure_work |= not text.is_conditional
            if would_end_script and (scope.kind is not Kind.TOP or sum(map(_is_work, scope.beside[-2:])) > 1):
                said = "a job that fails stops what waits for it, but not the jobs beside it, unlike in bash."
                self._plan.note(line, said)
        self._files.job_added(job, changes, role)
        if self._facts.uses_process_ids and any(each.expression.strip("${}") == "!" for each in text.values):
            self._plan.note(line, "$! is not the process id of a job, which has none before it runs.")

    def _uses_of(self, job: Job, role: Role, calls: list[Call], changes: list[Change], folder: str) -> Uses:
        uses = Uses()
        exported = job.shell.env
        for call in calls:
            uses.add_call(call, exported)
        named = [each for each in changes if each.replaces or each.program != ">" or not job.whole]
        uses.add_changes(named, "echo" if role is Role.NOTE else str(job.line))
        for call in calls if job.whole else ():  # As if each line were a job
            writer = "echo" if call.name in programs.PRINTERS else call.name
            appended = (Change(">", word, call.folder, False) for kind, word in call.redirections if kind == ">>")
            uses.add_changes(appended, writer)
            # The first pass to miss a file may make it for all.
            tested = tested_by(call.name, call.arguments, ("-e", "-f", "-s", "-d"))
            missing = (word for word in tested if not os.path.exists(absolute(word, call.folder)))
            uses.add_changes((Change(call.name, word, call.folder, True) for word in missing), writer)
        if any(call.is_background for call in calls):  # It may start a server, and ask that.
            uses.add_ports(local_addresses(" ".join(word for call in calls for word in call.words)))
        uses.add_settings(settings_in_heredocs(job.text, calls[-1].variables) if calls else (), folder)
        if role is Role.WORK and exported is not self._exported:
            uses.add_settings(exported.items() - self._exported.items(), folder)
            self._exported = exported
        return uses

    def _check_calls(self, line: int, filled: FilledJob) -> bool:
        """Check the functions that a job calls, and return whether one may end the script."""
        called = filled.text.called
        functions = filled.needs.functions
        checked = filled.text.checked
        if checked is not None and called and "$" in called[0] and programs.changes_shell(*filled.commands[0]):
            raise CannotSpread(f"its command turns out to be {filled.commands[0][0]}")
        if not functions:
            return False
        if (
            filled.role is Role.WORK
            and not filled.text.whole
            and any(each.contents.loops for each in functions.values())
        ):
            self._plan.note(line, "this call is one job, as it is redirected or tested. Its loop shares one lease.")
        lasting = functions_named([] if filled.text.is_background else called, functions)
        for name, function in lasting.items():
            if checked is not None and name not in checked:
                check_function(function, self._facts)
        return any(each.name == "exit" for function in lasting.values() for each in function.contents.changes)

    def _options_for(self, line: int, filled: FilledJob, options: CommandOptions) -> CommandOptions:
        if filled.state.shell.folder and options.moves_files:
            raise InputError("With --inputs or --outputs, a job runs in a scratch folder, so it cannot follow a cd.")
        if filled.role is not Role.WORK:
            return options if options.moves_files and filled.role is not Role.PROGRESS else options.light
        if asked := filled.masks():
            masks.tell(self._plan, line, asked[-1])
            if "$CUDA_VISIBLE_DEVICES" in filled.shown.replace("${", "$"):
                self._plan.note(line, "in a job, $CUDA_VISIBLE_DEVICES holds its lease's GPUs, not yours.", "own mask")
        size = masks.most(asked)
        return options.for_command(filled.readable, filled.state.shell, mask_size=size, default=self._default_gpus)

    def _continues(self, job: Job, site: Site, role: Role) -> bool:
        """Return whether a job comes before this one in its call, or on its line."""
        call = next((each for each in self._frames if each.keeps_order), None)
        on_its_line = self._latest and self._latest[0] == job.line and self._latest[1] is not site
        continues = call.has_job if call else bool(on_its_line)
        if role is not Role.PROGRESS:
            self._latest = job.last_line, site
            if call:
                call.has_job = True
        return continues


def _is_work(step: Step) -> bool:
    return isinstance(step, Job) and not step.is_progress
