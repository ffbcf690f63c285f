"""From the record of a statement that bash has reached to a job that can run by itself."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpulease._batch import masks, programs
from gpulease._batch.grammar import NAME
from gpulease._batch.script import leaks
from gpulease._batch.script.bash import Bash
from gpulease._batch.script.files import changed_by
from gpulease._batch.script.order import Role
from gpulease._batch.script.shell import State
from gpulease._batch.script.sites import MENTION, Book, Function, JobText

_OF_BASH_ITSELF = re.compile(
    r"BASH\w*|S?RANDOM|SECONDS|EPOCH\w+|LINENO|E?UID|PPID|GROUPS|SHELLOPTS|FUNCN\w+|PWD|_|PIPESTATUS|SHLVL|HOSTNAME"
    r"|DIRSTACK|IFS|__gl_(?!source)\w+"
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
    names = [name for name, _ in text.commands] + re.findall(r"[\w.:-]+", code) * is_open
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
        return os.path.basename(words[0]) if words and "$" in name else name, words[1:]

    def _role(self) -> Role:
        others = [
            (name, arguments)
            for name, arguments in self.commands
            if name not in self.needs.functions and not programs.changes_shell(name, arguments)
        ]
        acting = [(name, arguments) for name, arguments in others if not programs.is_query(name, arguments)]
        if any(name != "sleep" and not programs.is_chore(name, arguments) for name, arguments in acting):
            return Role.WORK
        bodies = [each.text for each in self.needs.functions.values()]
        if any(map(programs.LEASE_VARIABLES.search, [self.text.code, *bodies])):
            return Role.WORK
        if acting:
            return Role.PAUSE if all(name == "sleep" for name, _ in acting) else Role.CHORE
        if self.text.targets or any(any(each.contents.targets()) for each in self.needs.functions.values()):
            return Role.NOTE if all(name in programs.SPEAKERS for name, _ in others) else Role.CHORE
        return Role.PROGRESS

    def writes(self, folder: str) -> Iterator[tuple[str, str, bool]]:
        """The program, the file, and whether it is replaced."""
        for template, appends in self.text.targets:
            yield from ((">", word, not appends) for word in self.text.words(template, self._values) if _is_known(word))
        for name, arguments in self.commands:
            if arguments:
                yield from ((name, word, True) for word in changed_by(name, arguments, folder) if _is_known(word))
                if name == "touch":
                    yield from ((name, word, False) for word in arguments if _is_known(word))

    def masks(self) -> list[str]:
        """Those that it sets, or else the one that the script has exported."""
        texts = [*self._values, *self.needs.variables.values()]
        texts += [each.text for each in self._functions.values()]
        texts += [
            "".join(part if isinstance(part, str) else self._values[part].replace(" ", "") for part in each)
            for each in self.text.masks
        ]
        own = [mask for text in texts if "_VISIBLE_DEVICES=" in text for mask in masks.asked_for(text)]
        return own or ([] if self.state.mask is None else [self.state.mask])

    def set_up(self) -> str:
        """The code that gives the job its functions and values."""
        text, needs = self.text, self.needs
        lines = [f"__gl_{n}={shlex.quote(self._values[n])}\n" for n in text.hoisted]
        lines += [f"{each.text}\n" for each in self._functions.values()]
        lines += [f"export -f {name}\n" for name in self._exported]
        lines += [code for name, code in needs.variables.items() if name not in self.state.shell.env]
        if needs.arguments:
            lines.append(f"set -- {shlex.join(needs.arguments)}\n")
        code = "".join(lines)
        if self.role is Role.WORK and "_VISIBLE_DEVICES=" in code:
            code = masks.set_aside(code)
        return code

    @property
    def command(self) -> str:
        # setsid would leave its program behind if bash made way for it.
        return self.state.code + self.text.code + ("\nexit" if "setsid" in self.text.code else "")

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
