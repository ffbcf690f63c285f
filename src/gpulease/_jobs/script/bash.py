"""The bash that runs a script's set-up: the pipes to it, and its state at each job's line, as the job gets it."""

import codecs
import fcntl
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from gpulease._jobs.plan.grammar import parse
from gpulease._jobs.plan.plan import Shell
from gpulease._jobs.script.sites import Facts, Function
from gpulease._model.errors import InputError
from gpulease._model.lease import MASK_VARIABLES, SET_BY_LEASE

MOST_SECONDS = 600
_NOTICE_SECONDS = 10
_MOST_UNSHOWN = 1000  # Pieces of output
_PATIENCE = 1
_FIRST_DESCRIPTOR = 100  # Scripts use the low ones themselves.
_TOO_OLD = (
    'if ((BASH_VERSINFO[0] * 100 + BASH_VERSINFO[1] < 404)); then echo "A script needs bash 4.4 or newer."; exit 2; fi'
)
_OPTIONS = frozenset({"allexport", "errexit", "noclobber", "noglob", "nounset", "pipefail", "xtrace"})
_NOT_PASSED = re.compile(r"PWD|OLDPWD|SHLVL|_|SHELLOPTS|BASHOPTS|BASH_XTRACEFD|FUNCNEST|__gl_.*|BASH_FUNC_.*")
_DEFAULT_IFS = " \t\n"


class Ended(Exception):
    """Raised when bash has exited, and all that it wrote has been read."""


class Bash:
    def __init__(self, show: Callable[[str], object], stack: ExitStack) -> None:
        self._show = show
        self._unshown: list[str] = []
        self._stack = stack  # Closing it kills bash and removes its files.
        stack.callback(self._flush)
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpulease-")))
        self._fields: deque[str] = deque()
        self._partial: list[bytes] = []
        self._names: dict[str, str] = {}  # The user's name for each file of ours
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._began = time.monotonic()
        self._said_long = False

    def show(self, text: str) -> None:
        """Show text once it is known that the set-up will not start again, or if that takes long."""
        self._unshown.append(text)
        if len(self._unshown) > _MOST_UNSHOWN:
            self._flush()

    def discard_output(self) -> None:
        self._unshown.clear()

    def _flush(self) -> None:
        if self._unshown:
            self._show("".join(self._unshown))
        self._unshown.clear()

    def store(self, code: bytes, name: str) -> str:
        path = self._folder / f"{len(self._names)}.sh"
        path.write_bytes(code)
        self._names[str(path)] = name
        return str(path)

    def start(self, code: bytes, name: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        bash = shutil.which("bash")
        if not bash:
            raise InputError("A script needs bash, which is not on the PATH. Install it, or list only commands.")
        self._events, events = os.pipe()
        answers, self._answers = os.pipe()
        self._output, output = os.pipe()
        theirs = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR) for fd in (events, answers)]
        for fd in (self._events, self._answers, self._output):
            self._stack.callback(os.close, fd)
        recorder = shlex.quote(str(Path(__file__).with_name("recorder.bash")))
        lines = [_TOO_OLD, f"__gl_events={theirs[0]} __gl_answers={theirs[1]}", f". {recorder}", "__gl_dump"]
        command = [bash, "-c", "\n".join([*lines, f". {shlex.quote(self.store(code, name))}"]), name, *arguments]
        try:
            self.process = subprocess.Popen(
                command, env=env, stdout=output, stderr=output, pass_fds=theirs, start_new_session=True
            )
        finally:
            for fd in (events, answers, output, *theirs):
                os.close(fd)
        self._stack.callback(self._kill)
        self._poller = select.poll()
        for fd in (self._events, self._output):
            self._poller.register(fd, select.POLLIN)

    def field(self) -> str:
        while not self._fields:
            self._read()
        return self._fields.popleft()

    def event(self) -> list[str]:
        count = int(self.field())
        while len(self._fields) < count:
            self._read()
        return [self._fields.popleft() for _ in range(count)]

    def answer(self, code: str) -> None:
        with suppress(BrokenPipeError), open(self._answers, "wb", closefd=False) as pipe:
            pipe.write(os.fsencode(code) + b"\0")

    def _read(self) -> None:
        # Not until the pipes close: a daemon that set-up starts may hold them.
        had_exited = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ready = self._poller.poll(0 if had_exited else 20)
        if had_exited and not ready:
            self._kill()
            raise Ended
        for fd, _ in ready:
            data = os.read(fd, 1 << 16)
            if not data:
                self._poller.unregister(fd)
            elif fd == self._output:
                self._pass_on(data)
            else:
                whole, end, rest = data.rpartition(b"\0")
                if end:
                    self._fields += os.fsdecode(b"".join([*self._partial, whole])).split("\0")
                    self._partial.clear()
                self._partial.append(rest)
        seconds = time.monotonic() - self._began
        if seconds > MOST_SECONDS:
            minutes = MOST_SECONDS // 60
            raise InputError(f"Its set-up has not ended in {minutes} minutes. Move what takes long into a job.")
        if seconds > _PATIENCE:  # It may be asking something.
            self._flush()
        if seconds > _NOTICE_SECONDS and not self._said_long:
            self._said_long = True
            self._show("The script's set-up is still running. No job starts before it has ended.\n")

    def _pass_on(self, data: bytes) -> None:
        text = self._decode(data)
        if str(self._folder) in text:
            for path, name in self._names.items():
                text = text.replace(path, name)
        self.show(text)

    def _kill(self) -> None:
        if self.process.returncode is None:  # Until it is reaped, its id is still ours.
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Dump(NamedTuple):
    """All that set-up may have changed without naming it."""

    shopts: frozenset[str]
    limits: str
    umask: str
    env: dict[str, str]
    functions: list[str]


class ShellState(NamedTuple):
    shell: Shell
    code: str  # To run before the job
    key: str  # What of all this tells the job apart from another of the same text
    mask: str | None
    stops_at_errors: bool
    exported_functions: list[str]


class ShellStates:
    def __init__(self, facts: Facts, script: str) -> None:
        self._facts = facts
        self._script = script
        self._dumps: dict[str, Dump] = {}
        self._first: Dump | None = None
        self._environment_names: set[str] = set(MASK_VARIABLES)
        self._watched: set[str] | None = None
        self._constants: dict[str, str] = {}
        self._latest: tuple[Sequence[str], ShellState] | None = None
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
            self._constants[name] = value
            self._latest = None

    def _is_constant(self, name: str) -> bool:
        return self._facts.is_constant(name) and bool(_passed({name: ""}))

    def recorder(self) -> str:
        """Return code that puts the exported variables that the script names in each job's record, if that is new."""
        named = self._facts.exported | self._facts.prefixes | (self._facts.words.keys() & self._environment_names)
        watched = {name for name in named if not _NOT_PASSED.fullmatch(name) and not self._is_constant(name)}
        self._constants = {name: value for name, value in self._constants.items() if name not in watched}
        if watched == self._watched:
            return ""
        self._watched = watched
        fields = ['"$PWD"', '"$__gl_state"', '"$SHELLOPTS"', '"${IFS-$__gl_ifs}"']
        fields += (f'"{name}${{{name}+=${{{name}@a}}=${name}}}"' for name in sorted(watched))
        record = f"""builtin printf '%s\\0' $(($# + {len(fields) + 1})) job "$@" {" ".join(fields)}"""
        return f"""__gl_ifs=$' \\t\\n'; __gl_record() {{ {record} >&"$__gl_events"; }}; """

    def of(self, fields: Sequence[str]) -> ShellState:
        """Return the state that the end of a job's record describes."""
        if not self._latest or self._latest[0] != fields:
            self._latest = fields, self._build(*fields)
        return self._latest[1]

    def _build(self, folder: str, dump_name: str, shell_options: str, ifs: str, *watched: str) -> ShellState:
        dump = self._dumps[dump_name]
        first = self._first
        assert first
        env = _environment(dump.env, watched)
        exported = self._facts.exported | self._facts.prefixes
        changed = {name: value for name, value in env.items() if first.env.get(name) != value or name in exported}
        # The mask that the run inherited is its pool, and asks for nothing.
        is_own = {name: env.get(name) != first.env.get(name) or name in self._facts.exported for name in MASK_VARIABLES}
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
        return ShellState(shell, "".join(f"{line}\n" for line in code), key, mask, "errexit" in options, functions)


def _environment(dumped: Mapping[str, str], watched: Sequence[str]) -> dict[str, str]:
    """Apply `watched` to a dump. Each is NAME=ATTRIBUTES=VALUE, or only the name if it is unset."""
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
