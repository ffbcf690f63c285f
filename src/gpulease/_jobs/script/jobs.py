"""From the record of a statement that bash has reached to a job that can run by itself."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from gpulease._host.calls import programs
from gpulease._jobs.plan import masks
from gpulease._jobs.plan.grammar import NAME
from gpulease._jobs.script import leaks
from gpulease._jobs.script.bash import Bash
from gpulease._jobs.script.changes import Change, changed_by, copied_by
from gpulease._jobs.script.order import Role
from gpulease._jobs.script.shell import State
from gpulease._jobs.script.sites import MENTION, Book, Function, JobText

_OF_BASH_ITSELF = re.compile(
    r"BASH(|OPTS|PID)|BASH_(ALIASES|ARG[CV]0?|CMDS|COMMAND|EXECUTION_STRING|LINENO|SOURCE|SUBSHELL|VERSINFO|XTRACEFD)"
    r"|S?RANDOM|SECONDS|EPOCH(SECONDS|REALTIME)|LINENO|E?UID|PPID|GROUPS|SHELLOPTS|FUNC(NAME|NEST)|PWD|_|PIPESTATUS"
    r"|SHLVL|DIRSTACK|IFS|__gl_(?!source)\w+"
)


class Needs(NamedTuple):
    """What a job uses of the script, beyond the values that were filled in."""

    functions: Mapping[str, Function] = {}
    variables: Mapping[str, str] = {}  # The command that declares each
    arguments: Sequence[str] = ()


NO_NEEDS = Needs()


def ask_for_needs(
    bash: Bash, text: JobText, values: Sequence[str], functions: Mapping[str, Function], book: Book
) -> Needs:
    _, *arguments = bash.event()
    is_open = any("$" in name or masks.runs_text(name) for name, _ in text.commands)
    code = " ".join([text.code, *(values if is_open else ())])
    names = [name for name, _ in text.commands]
    if is_open:  # Any word may turn out to be a function.
        names += re.findall(r"[\w.:-]+", code)
    used = leaks.functions_named(names, functions)
    variables: dict[str, str] = {}
    unread = " ".join([code, *(each.text for each in used.values())])
    asked: set[str] = set()
    while wanted := sorted(name for name in set(NAME.findall(unread)) - asked if _is_passed(name, book)):
        bash.answer(f"__gl_names=({' '.join(wanted)})")
        found = {name: declaration for name in wanted if (declaration := bash.field())}
        bash.event()
        asked.update(wanted)
        variables |= found
        is_indirect = is_open or "${!" in unread or "((" in unread  # Then a value may name another variable.
        unread = " ".join(each for each in found.values() if is_indirect or re.match(r"declare -\w*n", each))
    bash.answer("__gl_names=()")
    uses_arguments = re.search(r"\$\{?[#!]?[1-9@*#]|\b(shift|getopts)\b|\bfor \w+\s*(;|\n|do\b)", code)
    return Needs(used, variables, arguments if uses_arguments else ())


def _is_passed(name: str, book: Book) -> bool:
    return not _OF_BASH_ITSELF.fullmatch(name) and not book.is_left_to_the_job(name)


class Filled:
    """One statement with the values that it had this time."""

    def __init__(
        self, text: JobText, values: Sequence[str], needs: Needs, state: State, exported: Mapping[str, Function]
    ) -> None:
        self.text, self._values, self.needs, self.state = text, values, needs, state
        self._exported, self._functions = exported, {**needs.functions, **exported}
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
        others = [
            (name, arguments)
            for name, arguments in self.commands
            if name not in self.needs.functions and not programs.changes_shell(name, arguments)
        ]
        if any(programs.is_work(*each) for each in others):
            return Role.WORK
        bodies = [each.text for each in self.needs.functions.values()]
        if any(map(programs.LEASE_VARIABLES.search, [self.text.code, *bodies])):
            return Role.WORK
        if acting := [name for name, arguments in others if not programs.is_query(name, arguments)]:
            return Role.PAUSE if all(name == "sleep" for name in acting) else Role.CHORE
        if self.text.targets or any(any(each.contents.targets()) for each in self.needs.functions.values()):
            return Role.NOTE if all(name in programs.SPEAKERS for name, _ in others) else Role.CHORE
        return Role.PROGRESS

    @property
    def only_speaks(self) -> bool:
        return self.role is Role.PROGRESS and all(name in programs.SPEAKERS for name, _ in self.commands)

    @cached_property
    def readable(self) -> str:
        """Its text, after the variables and functions that it uses."""
        needs = self.needs
        return "\n".join([*needs.variables.values(), *(each.text for each in needs.functions.values()), self.shown])

    def changes(self, folder: str, *, follows_work: bool) -> Iterator[Change]:
        """With `follows_work`, also the files that the work before it must have written."""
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
        """Those that it sets, or else the one that the script has exported."""
        texts = [*self._values, *self.needs.variables.values()] if self._passes_values_on else []
        texts += [
            "".join(part if isinstance(part, str) else self._values[part].replace(" ", "") for part in each)
            for each in self.text.masks
        ]
        own = [mask for text in texts if "_VISIBLE_DEVICES=" in text for mask in masks.asked_for(text)]
        own += (mask for each in self._functions.values() for mask in each.masks if not self._places_by_hand)
        return masks.for_all(own, self.commands) or ([] if self.state.mask is None else [self.state.mask])

    def set_up(self) -> str:
        """The code that gives the job its functions and values."""
        text, needs, is_work = self.text, self.needs, self.role is Role.WORK
        lines = [f"__gl_{n}={shlex.quote(self._values[n])}\n" for n in text.hoisted]
        lines += [code for name, code in needs.variables.items() if name not in self.state.shell.env]
        if needs.arguments:
            lines.append(f"set -- {shlex.join(needs.arguments)}\n")
        if is_work and self._passes_values_on:
            lines = list(map(masks.set_aside, lines))
        lines += [
            f"{each.leased if is_work and not self._places_by_hand else each.text}\n"
            for each in self._functions.values()
        ]
        lines += [f"export -f {name}\n" for name in self._exported]
        return "".join(lines)

    @property
    def command(self) -> str:
        return self.state.code + self.text.code + self.text.ending

    def digest(self, of_options: str) -> str:
        text, needs = self.text, self.needs
        parts = [self.state.key, *(each.text for each in self._functions.values())]
        parts += map(self._values.__getitem__, text.secrets)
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
