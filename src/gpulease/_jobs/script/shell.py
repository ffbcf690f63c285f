"""The shell as it stood at a job's line, in the form in which the job gets it."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpulease._jobs.plan.parser import parse
from gpulease._jobs.plan.plan import Shell
from gpulease._jobs.script.bash import Bash
from gpulease._jobs.script.sites import Book, Function
from gpulease._model.variables import MASK_VARIABLES, SET_BY_LEASE

_OPTIONS = frozenset({"allexport", "errexit", "noclobber", "noglob", "nounset", "pipefail", "xtrace"})
_NOT_PASSED = re.compile(r"PWD|OLDPWD|SHLVL|_|SHELLOPTS|BASHOPTS|BASH_XTRACEFD|FUNCNEST|__gl_.*|BASH_FUNC_.*")
_DEFAULT_IFS = " \t\n"


class Dump(NamedTuple):
    """All that set-up may have changed without naming it."""

    shopts: frozenset[str]
    limits: str
    umask: str
    env: dict[str, str]
    functions: list[str]


class State(NamedTuple):
    shell: Shell
    code: str  # To run before the job
    key: str  # What of all this tells the job apart from another of the same text
    mask: str | None
    stops_at_errors: bool
    exported_functions: list[str]


class States:
    def __init__(self, book: Book, script: str) -> None:
        self._book, self._script = book, script
        self._dumps: dict[str, Dump] = {}
        self._first: Dump | None = None
        self._environment_names: set[str] = set(MASK_VARIABLES)
        self._watched: set[str] | None = None
        self._constants: dict[str, str] = {}
        self._latest: tuple[Sequence[str], State] | None = None
        self._start = os.path.realpath(os.getcwd())
        self.functions: dict[str, Function] = {}  # As they are defined now
        self._parsed: set[str] = set()

    def read_dump(self, bash: Bash, name: str, shopts: str, limits: str) -> None:
        umask = bash.field().strip()
        env = dict(entry.partition("=")[::2] for entry in iter(bash.field, ""))
        dump = self._dumps[name] = Dump(frozenset(shopts.split(":")), limits, umask, env, list(iter(bash.field, "")))
        self._first = self._first or dump
        self._environment_names.update(env)
        self._constants = {name: env[name] for name in self._constants if name in env}
        for text in set(dump.functions) - self._parsed:
            function = Function.of(parse(os.fsencode(text)).children[0], os.fsencode(text))
            self.functions[text.partition(" ")[0]] = function._replace(text=text, leased=text)
        self._parsed.update(dump.functions)

    def note_export(self, name: str, value: str) -> None:
        if self._is_constant(name):
            self._constants[name], self._latest = value, None

    def _is_constant(self, name: str) -> bool:
        return self._book.is_constant(name) and bool(_passed({name: ""}))

    def recorder(self) -> str:
        """Code that makes each job's record hold the exported variables that the script names, if they are news."""
        named = self._book.exported | self._book.prefixes | (self._book.words.keys() & self._environment_names)
        watched = {name for name in named if not _NOT_PASSED.fullmatch(name) and not self._is_constant(name)}
        self._constants = {name: value for name, value in self._constants.items() if name not in watched}
        if watched == self._watched:
            return ""
        self._watched = watched
        fields = ['"$PWD"', '"$__gl_state"', '"$SHELLOPTS"', '"${IFS-$__gl_ifs}"']
        fields += (f'"{name}${{{name}+=${{{name}@a}}=${name}}}"' for name in sorted(watched))
        record = f"""builtin printf '%s\\0' $(($# + {len(fields) + 1})) job "$@" {" ".join(fields)}"""
        return f"""__gl_ifs=$' \\t\\n'; __gl_record() {{ {record} >&"$__gl_events"; }}; """

    def of(self, fields: Sequence[str]) -> State:
        """From the end of a job's record."""
        if not self._latest or self._latest[0] != fields:
            self._latest = fields, self._build(*fields)
        return self._latest[1]

    def _build(self, folder: str, dump_name: str, shell_options: str, ifs: str, *watched: str) -> State:
        dump, first = self._dumps[dump_name], self._first
        assert first
        env = _environment(dump.env, watched)
        exported = self._book.exported | self._book.prefixes
        changed = {name: value for name, value in env.items() if first.env.get(name) != value or name in exported}
        # The mask that the run inherited is its pool, and asks for nothing.
        is_own = {name: env.get(name) != first.env.get(name) or name in self._book.exported for name in MASK_VARIABLES}
        mask = next((env[name] for name in MASK_VARIABLES if name in env and is_own[name]), None)
        changed = _passed(changed) | self._constants
        removed = _passed({name: first.env[name] for name in first.env.keys() - env.keys()})
        code = [f"unset {shlex.quote(name)}" for name in sorted(removed)]
        if ifs != _DEFAULT_IFS:
            code.append(f"IFS={shlex.quote(ifs)}")
        relative = os.path.relpath(folder, self._start) if os.path.realpath(folder) != self._start else ""
        key = repr((relative, sorted(changed.items()), code)) if relative or changed or code else ""
        if dump.umask != first.umask:
            code.append(f"umask {dump.umask}")
        code += dump.limits.splitlines()
        code += [f"shopt -s {name}" for name in sorted(dump.shopts - first.shopts)]
        if options := sorted(_OPTIONS.intersection(shell_options.split(":"))):
            code.append("set " + " ".join(f"-o {name}" for name in options))
        shell = Shell(folder if relative else None, changed | {"PWD": folder} if relative else changed, self._script)
        functions = [name[10:-2] for name in env if name.startswith("BASH_FUNC_") and first.env.get(name) != env[name]]
        return State(shell, "".join(f"{line}\n" for line in code), key, mask, "errexit" in options, functions)


def _environment(dumped: Mapping[str, str], watched: Sequence[str]) -> dict[str, str]:
    """Each of `watched` is NAME=ATTRIBUTES=VALUE, or only the name if it is unset."""
    env = dict(dumped)
    for entry in watched:
        name, _, rest = entry.partition("=")
        attributes, _, value = rest.partition("=")
        if "x" in attributes or (rest and name in MASK_VARIABLES):
            env[name] = value
        else:
            env.pop(name, None)
    return env


def _passed(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in SET_BY_LEASE and not _NOT_PASSED.fullmatch(name)}
