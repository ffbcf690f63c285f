"""Running a script's set-up, and making a plan of what it reports."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePath

from gpulease._batch import masks, programs
from gpulease._batch.lists import note_side_by_side
from gpulease._batch.options import CommandOptions
from gpulease._batch.plan import LONGEST_LABEL, Job, Plan, Shell
from gpulease._batch.script import leaks
from gpulease._batch.script.bash import Bash, Ended
from gpulease._batch.script.draft import Draft
from gpulease._batch.script.files import Files, Look, absolute
from gpulease._batch.script.jobs import Filled, Needs, ask_for_needs
from gpulease._batch.script.order import Kind, Order, Role
from gpulease._batch.script.rewrite import rewrite
from gpulease._batch.script.shell import State, States
from gpulease._batch.script.sites import Book, Site
from gpulease._batch.text import read_text, with_plain_line_ends
from gpulease._child.shell import describe_exit
from gpulease._model.errors import CommandFailedError, InputError

MOST_SCRIPT_BYTES = 32 << 20
MOST_PASSES, MOST_LOOP_SECONDS = 200_000, 60  # Of one loop that has no list
_INSTALLED = re.compile(r"/(etc|bin|[Mm]odules|l?mod|spack)/|/\.\w*(rc|profile)$|/[\w.-]*(activate|setvars)[\w.-]*$")
_OF_A_TOOL = re.compile(rb"CONDA_EXE|MAMBA_EXE|PYENV_|_mlstatus|LMOD_|SPACK_ROOT|NVM_DIR")


def plan_script(
    source: bytes,
    name: str,
    options: CommandOptions,
    arguments: Sequence[str],
    *,
    ordered: bool,
    show: Callable[[str], object],
) -> Plan:
    plan = Plan(name, is_script=True)
    if len(source) > MOST_SCRIPT_BYTES:
        raise InputError(f"{name} is larger than a script's limit of {MOST_SCRIPT_BYTES >> 20} MiB. Split it.")
    if other := re.match(rb"#!.*\b(zsh|t?csh|fish|python[\d.]*)\b", source):
        raise plan.error(1, f"This is a script for {other[1].decode()}, and gpulease reads only those for bash and sh.")
    with Bash(show) as bash:
        Planner(plan, bash, options, ordered=ordered, show=show).run(source, arguments)
    return plan


@dataclass(slots=True)
class Frame:
    """A loop, a call or the like that bash is in."""

    site: Site
    line: int
    options: CommandOptions
    scopes: int = 0  # How many it has open in the order
    label: str = ""
    keeps_order: bool = False  # Its jobs follow each other, even where others run side by side.
    latest: Job | None = None
    passes: int = 0
    began: float | None = field(default=None)  # If it might never end


class Planner:
    def __init__(
        self, plan: Plan, bash: Bash, options: CommandOptions, *, ordered: bool, show: Callable[[str], object]
    ):
        self._plan, self._bash, self._options, self._show, self._ordered = plan, bash, options, show, ordered
        self._book, self._order = Book(), Order(plan, implied=ordered)
        self._files, self._states = Files(plan, self._order), States(self._book, plan.name)
        self._frames = [Frame(Site(0), 0, options)]
        self._line = 0  # Of the latest event
        self._ending = ""
        self._latest: tuple[Job, Site] | None = None  # Of those that are no progress lines
        self._work_beside: tuple[str, tuple[object, ...]] | None = None
        self._progress: set[Job] = set()

    def run(self, source: bytes, arguments: Sequence[str]) -> None:
        code = rewrite(Draft(source, self._plan.name, self._book, self._plan, self._options, is_main=True))
        env = os.environ | dict(self._options.request.env)
        self._bash.start(code + b"\n__gl_tell end; exit 0\n", self._plan.name, arguments, env)
        try:
            while True:
                kind, *fields = self._bash.event()
                getattr(self, f"_on_{kind}")(*fields)
        except Ended:
            pass
        except InputError as error:
            raise self._plan.error(self._line, error) from None
        self._finish(self._bash.status)

    def _finish(self, status: int) -> None:
        plan = self._plan
        if self._ending == "end" and len(self._frames) > 1:
            raise plan.error(self._frames[1].line, "Bash gave up on this, at the error above. Mend that.")
        while len(self._frames) > 1:
            self._pop()
        if status and self._ending == "exit" and len(self._progress) < len(plan.jobs):
            text = f"exit {status}"
            job = Job(line=self._line, text=text, command=text, options=self._options.light)
            self._order.add(job, Role.PROGRESS, background=False, is_guard=False, following=None)
        elif status or not self._ending:
            for job in reversed(list(takewhile(self._progress.__contains__, reversed(plan.jobs[-20:])))):
                with suppress(CommandFailedError):  # They may say why.
                    said = job.to_run()()
                    self._show(said.stdout + said.stderr)
            raise plan.error(self._line, f"The script {describe_exit(status)} in its set-up, so no job was started.")
        if not plan.jobs:
            plan.note(0, "the script reaches no job.")
        self._files.set_up_ended()

    def _site(self, number: str) -> Site:
        site = self._book.sites[int(number)]
        self._line = site.line or self._frames[-1].line
        return site

    # Loops, calls and barriers

    def _on_enter(self, number: str, label: str = "") -> Frame:
        site = self._site(number)
        self._frames.append(
            Frame(site, self._line, site.options or self._frames[-1].options, label=label[:LONGEST_LABEL])
        )
        return self._frames[-1]

    def _on_call(self, number: str, *words: str) -> None:
        self._on_enter(number, " ".join(words)).keeps_order = True

    def _on_background(self, number: str, *words: str) -> None:
        self._open(self._on_enter(number, " ".join(words)), Kind.BACKGROUND)

    def _on_for(self, number: str) -> None:
        self._open(self._on_enter(number), Kind.LOOP)

    def _on_while(self, number: str) -> None:
        self._on_for(number)
        self._frames[-1].began = time.monotonic()

    def _on_pass(self, number: str, value: str) -> None:
        frame = self._unwind_to(self._site(number))
        if frame.passes:
            self._order.close()
            frame.scopes -= 1
        self._open(frame, Kind.PASS)
        frame.passes += 1
        frame.label = f"{frame.site.text}={value}"[:LONGEST_LABEL] if frame.site.text else f"pass {frame.passes}"
        if frame.began and (frame.passes > MOST_PASSES or time.monotonic() > frame.began + MOST_LOOP_SECONDS):
            raise InputError(
                f"This loop has met the limit of {MOST_PASSES:,} passes or {MOST_LOOP_SECONDS} s. No job runs before "
                "the script has been read, so a loop cannot wait for one: use 'wait'."
            )

    def _on_leave(self, number: str) -> None:
        self._unwind_to(self._site(number))
        self._pop()

    def _open(self, frame: Frame, kind: Kind) -> None:
        self._order.open(kind)
        frame.scopes += 1

    def _unwind_to(self, site: Site) -> Frame:
        """`break`, `continue` and `return` leave what lies between without a word."""
        while self._frames[-1].site is not site:
            self._pop()
        return self._frames[-1]

    def _pop(self) -> None:
        for _ in range(self._frames.pop().scopes):
            self._order.close()

    def _on_wait(self, number: str) -> None:
        site, in_loop = self._site(number), self._order.scopes[-1].kind is Kind.PASS
        if in_loop and site.text:
            self._plan.note(self._line, "wait -n is left out: a job starts whenever its GPUs are free.")
            return
        if in_loop:
            self._plan.note(
                self._line, "this wait holds up the later passes too. If it only limits the load, remove it."
            )
        self._order.wait()

    # Other set-up

    def _on_state(self, *fields: str) -> None:
        self._states.read_dump(self._bash, *fields)

    def _on_exports(self) -> None:
        self._bash.answer(self._states.recorder())

    def _on_function(self, number: str) -> None:
        site = self._site(number)
        assert site.function
        self._states.functions[site.text] = site.function

    def _on_source(self, number: str, folder: str, word: str = "", *_: str) -> None:
        """The user's own files are read like the script. Those of installed tools just run."""
        self._site(number)
        path, source = absolute(word, folder), b""
        if not _INSTALLED.search(path):
            self._files.set_up_looks(self._line, Look.READS, word, folder)
            is_near = any(
                PurePath(path).is_relative_to(each)
                for each in (os.getcwd(), absolute(f"{self._plan.name}/..", os.getcwd()))
            )
            if (
                os.path.isfile(path)
                and os.access(path, os.R_OK)
                and (is_near or not path.startswith(("/opt/", "/usr/")))
            ):
                with open(path, "rb") as file:
                    source = with_plain_line_ends(read_text(file, word), word)
        if not source or _OF_A_TOOL.search(source):
            self._bash.answer(f"__gl_code={shlex.quote(word)} __gl_state=")
        else:
            self._answer_with(self._bash.store(self._rewrite(source, word), word))

    def _on_eval(self, number: str, _: str, *words: str) -> None:
        self._site(number)
        source = os.fsencode(" ".join(words))
        if _OF_A_TOOL.search(source):
            self._bash.answer(f"__gl_code={shlex.quote(' '.join(words))} __gl_state=")
        else:
            self._answer_with(os.fsdecode(self._rewrite(source, "the text for eval")))

    def _rewrite(self, source: bytes, name: str) -> bytes:
        return rewrite(Draft(source, name, self._book, self._plan, self._options, is_main=False))

    def _answer_with(self, code: str) -> None:
        self._bash.answer(f"{self._states.recorder()}__gl_code={shlex.quote(code)}")

    def _on_look(self, number: str, folder: str, *words: str) -> None:
        look = self._site(number).look
        assert look
        for word in filter(None, words):
            self._files.set_up_looks(self._line, look, word, folder)

    def _on_mkdir(self, number: str, folder: str, *words: str) -> None:
        options = self._site(number).options or self._frames[-1].options
        when = self._files.when_to_make([absolute(word, folder) for word in words if not word.startswith("-")])
        if when != "now":
            text = shlex.join(["mkdir", "-p", *(word for word in words if word != "-p")])
            job = Job(
                line=self._line,
                text=text,
                command=text,
                options=options.light,
                label=self._label(),
                shell=Shell(folder),
            )
            self._order.add(job, Role.CHORE, background=False, is_guard=False, following=None)
        self._bash.answer(f"__gl_when={when}")

    def _on_clock(self, number: str) -> None:
        self._site(number)
        if self._order.follows_jobs or any(scope.has_changed_files for scope in self._order.scopes):
            text = "this reads the clock before any job has run, so it gives nearly the same time everywhere."
            self._plan.note(self._line, text)

    def _on_note(self, number: str) -> None:
        text = self._site(number).text
        self._plan.note(self._line, text)

    def _on_first(self, number: str) -> None:
        if self._order.follows_jobs:
            self._on_refuse(number)
        self._bash.answer("")

    def _on_refuse(self, number: str) -> None:
        raise InputError(self._site(number).text)

    def _on_exit(self, number: str) -> None:
        self._site(number)
        self._ending = "exit"

    def _on_failed(self, line: str) -> None:
        self._line = self._frames[-1].line if any(not frame.site.line for frame in self._frames[1:]) else int(line)

    def _on_end(self) -> None:
        self._ending = "end"

    # Jobs

    def _on_job(self, number: str, asks: str, *fields: str) -> None:
        site, self._ending = self._site(number), ""
        text, functions = site.job, self._states.functions
        assert text
        values, rest = fields[: len(text.values)], fields[len(text.values) :]
        state = self._states.of(rest)
        needs = ask_for_needs(self._bash, text, values, functions, self._book) if asks else Needs()
        filled = Filled(text, values, needs, state)
        is_guard = self._check_calls(site, filled, needs) or text.is_guard
        scope, role = self._order.scopes[-1], filled.role
        if role is Role.PAUSE and scope.kind is Kind.PASS and scope.background and len(filled.commands) == 1:
            self._plan.note(self._line, "this sleep is left out: a job starts whenever its GPUs are free.")
            return
        options = site.options or self._frames[-1].options
        exported = leaks.functions_named(state.exported_functions, functions)
        job = Job(
            line=self._line,
            last_line=self._line + text.lines * bool(site.line),
            label=self._label(),
            text=filled.shown,
            command=filled.command,
            set_up=filled.set_up(exported),
            digest=filled.digest(options.env_digest, exported),
            options=self._options_for(filled, options, state),
            shell=state.shell,
        )
        only_tidies = role is Role.PROGRESS or all(
            name in ("rm", "rmdir", "pkill", "killall") for name, _ in filled.commands
        )
        job.is_needed = not only_tidies or state.stops_at_errors or is_guard or job.text == "false"
        self._place(job, site, role, is_guard=is_guard)
        self._note_files(job, filled, rest[0], is_background=text.is_background)
        if (
            (state.stops_at_errors or is_guard)
            and role is Role.WORK
            and (scope.kind is not Kind.TOP or scope.beside[1:])
        ):
            self._plan.note(
                self._line, "a job that fails stops what waits for it, but not the jobs beside it, unlike in bash."
            )
        if self._book.uses_process_ids and any(each.expression.strip("${}") == "!" for each in text.values):
            self._plan.note(self._line, "$! is not the process id of a job, which has none before it runs.")

    def _check_calls(self, site: Site, filled: Filled, needs: Needs) -> bool:
        assert site.job
        is_guard = False
        for name in leaks.functions_named([] if site.job.is_background else site.job.called, needs.functions):
            is_guard |= leaks.check_function(name, needs.functions[name], self._book)
        if filled.role is Role.WORK and any(each.contents.loops for each in needs.functions.values()):
            self._plan.note(
                self._line, "this call is one job, because it is redirected or tested. Its loop shares one lease."
            )
        name, arguments = filled.commands[0] if filled.commands else ("", [])
        if (
            site.job.called[:1] != [name]
            and site.job.called
            and "$" in site.job.called[0]
            and programs.changes_shell(name, arguments)
        ):
            raise InputError(f"This turns out to be {name}, which is set-up. Write it out, or put eval before it.")
        return is_guard

    def _options_for(self, filled: Filled, options: CommandOptions, state: State) -> CommandOptions:
        if options.moves_files and state.shell.folder:
            raise InputError("With --inputs or --outputs, a job runs in a scratch folder, so it cannot follow a cd.")
        if filled.role is not Role.WORK:
            return options if options.moves_files and filled.role is not Role.PROGRESS else options.light
        if asked := filled.masks():
            masks.tell(self._plan, self._line, asked[-1])
        return options.with_gpus(masks.most(asked))

    def _place(self, job: Job, site: Site, role: Role, *, is_guard: bool) -> None:
        assert site.job
        scope, call = self._order.scopes[-1], next((each for each in self._frames if each.keeps_order), None)
        following = call.latest if call else None
        if not call and self._latest and self._latest[0].last_line == job.line and self._latest[1] is not site:
            following = self._latest[0]
        following = following if scope.kind is Kind.TOP and self._ordered else None
        self._order.add(job, role, background=site.job.is_background, is_guard=is_guard, following=following)
        if role is Role.PROGRESS:
            self._progress.add(job)
        elif not site.job.is_background and scope.kind is Kind.TOP:
            self._latest = job, site
            if call:
                call.latest = job
        if role is Role.WORK:
            scope.has_sure_work |= not site.job.is_conditional
            if scope.kind is Kind.TOP and not site.job.is_background and not following and self._ordered:
                self._note_programs(job)

    def _note_programs(self, job: Job) -> None:
        program = programs.program_of(job.text)
        if self._work_beside and self._work_beside[1] == job.after and self._work_beside[0] != program:
            note_side_by_side(self._plan, job.line, self._work_beside[0], program)
        self._work_beside = program, job.after

    def _note_files(self, job: Job, filled: Filled, folder: str, *, is_background: bool) -> None:
        if filled.role is not Role.PROGRESS:
            self._files.job_added(job)
        for program, word, replaces in filled.writes(folder):
            if self._files.job_writes(job, program, absolute(word, folder), replaces=replaces and not is_background):
                text = f"the passes take turns, because each replaces or removes {word}. Give each a file of its own."
                self._plan.note(job.line, text, f"turns {job.line}")

    def _label(self) -> str:
        return ", ".join(frame.label for frame in self._frames if frame.label)
