"""Running a script's set-up, and making a plan of what it reports.

    draft ──▶ rewrite ──▶ bash ──▶ planner ──▶ jobs ──▶ order

Each job in the text is replaced by code that reports its values, and what cannot be spread by code that reports an
obstacle, so it counts only if it is reached. `Planner._on_KIND` handles each kind of event that `recorder.bash` sends.
"""

import os
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from itertools import takewhile
from pathlib import PurePath

from gpulease._host.calls.files import absolute
from gpulease._host.child.shell import describe_exit
from gpulease._jobs.plan.looks import FileAccess
from gpulease._jobs.plan.markers import remove_if_empty
from gpulease._jobs.plan.plan import LONGEST_LABEL, CommandOptions, Job, Plan, Shell
from gpulease._jobs.plan.sbatch import Sbatch
from gpulease._jobs.plan.text import options_of_shebang, read_text, with_plain_line_ends
from gpulease._jobs.script.bash import Bash, Ended, ShellStates
from gpulease._jobs.script.draft import Draft
from gpulease._jobs.script.files import Files
from gpulease._jobs.script.jobs import NO_NEEDS, FilledJob, Frame, Placer, ask_for_needs
from gpulease._jobs.script.obstacles import CannotSpread
from gpulease._jobs.script.order import Kind, Order, Role
from gpulease._jobs.script.rewrite import rewrite
from gpulease._jobs.script.sites import Facts, Site, functions_named
from gpulease._jobs.watch.logs import remove
from gpulease._jobs.watch.times import tell_times_apart
from gpulease._model.errors import CommandFailedError, InputError

MOST_SCRIPT_BYTES = 32 << 20
MOST_PASSES = 200_000  # Of one loop that has no list
MOST_LOOP_SECONDS = 60
_MOST_SPARES = 200  # Each is as long as the rest of the script.
_INSTALLED = re.compile(
    r"/bin/(de)?activate$|/etc/profile(\.d/|$)|(^|/)\.\w[\w.-]*/|\.\w*(rc|profile)$|/init/(ba)?sh$|(setup-env|setvars)\.sh$"
)
_OF_THE_SYSTEM = re.compile(r"^/(opt|usr)/|/(etc|bin|[Mm]odules|l?mod|spack)/|activate[\w.-]*$")
_OF_A_TOOL = re.compile(rb"CONDA_EXE|MAMBA_EXE|PYENV_|_mlstatus|LMOD_|SPACK_ROOT|NVM_DIR")


def plan_script(
    sbatch: Sbatch, options: CommandOptions, arguments: Sequence[str], *, ordered: bool, show: Callable[[str], object]
) -> Plan:
    """Plan the script that `sbatch` has read, which need have no #SBATCH lines.

    At an obstacle, the set-up starts again, with the statements around it as one job.
    """
    if len(sbatch.source) > MOST_SCRIPT_BYTES:
        raise InputError(f"{sbatch.name} is larger than a script's limit of {MOST_SCRIPT_BYTES >> 20} MiB. Split it.")
    obstacles: dict[int, str] = {}
    while True:
        plan = Plan(sbatch.name, is_script=True, is_ordered=ordered)
        with ExitStack() as stack:
            bash = Bash(show, stack)
            planner = Planner(plan, bash, options, sbatch, obstacles)
            try:
                planner.run(sbatch.source, arguments)
                tell_times_apart(planner.folders)
                break
            except CannotSpread as why:
                bash.discard_output()
                stack.close()
                planner.take_back_set_up()
                if (statement := planner.statement_to_blame()) is None:
                    plan = sbatch.plan_whole(options, arguments)
                    plan.jobs[0].whole = str(why)
                    plan.note(0, f"the whole script is one job, because {why}.")
                    return plan
                obstacles[statement] = str(why)
            except BaseException:
                plan.remove_markers()
                raise
    if sbatch:
        sbatch.apply_to(plan)
    return plan


def _joined(outer: str, inner: str) -> str:
    return f"{outer}, {inner[:LONGEST_LABEL]}" if outer and inner else outer or inner[:LONGEST_LABEL]


class Planner:
    def __init__(
        self, plan: Plan, bash: Bash, options: CommandOptions, sbatch: Sbatch, obstacles: Mapping[int, str]
    ) -> None:
        self._plan = plan
        self._bash = bash
        self._options = options
        self._facts = Facts(obstacles)
        self._order = Order(plan, implied=plan.is_ordered)
        self._files = Files(plan, self._order)
        self._states = ShellStates(self._facts, plan.name)
        self._frames = [Frame(Site(0), 0, options)]
        self._line = 0  # Of the latest event
        self._latest: Site | None = None  # Likewise
        self._ending = ""
        self._trap: Site | None = None  # It kills what is left in the background.
        self._has_read_clock = False
        self._spares = 0
        self.folders: list[str] = []  # Those that set-up has made
        self._temporary: list[str] = []
        self._placer = Placer(plan, self._facts, self._order, self._files, self._frames, sbatch.gpus(options))
        self._env = os.environ | sbatch.variables | sbatch.shell_variables() | dict(options.request.env)

    def run(self, source: bytes, arguments: Sequence[str]) -> None:
        code = rewrite(Draft(source, self._plan.name, self._facts, self._plan, self._options, is_main=True))
        code = options_of_shebang(source).encode() + code + b"\n__gl_tell end; exit 0\n"
        self._bash.start(code, self._plan.name, arguments, self._env)
        try:
            while True:
                kind, *fields = self._bash.event()
                getattr(self, f"_on_{kind}")(*fields)
        except Ended:
            pass
        except InputError as error:
            raise self._plan.error(self._line, error) from None
        self._finish(self._bash.process.wait())

    def statement_to_blame(self) -> int | None:
        """Return the start of the innermost statement around the latest event that is not in one job yet."""
        entries = (frame.site for frame in reversed(self._frames) if frame.site.is_entry)
        sites = (self._latest, self._frames[-1].asking, *entries)
        starts = (site.statement.start for site in sites if site and site.statement)
        return next((start for start in starts if start not in self._facts.obstacles), None)

    def take_back_set_up(self) -> None:
        """Remove what set-up has made, because a job may now have to make it."""
        for path in self._temporary:
            remove(path)
        remove_if_empty(self.folders)

    def _finish(self, status: int) -> None:
        plan = self._plan
        if self._trap and self._order.has_background:
            self._latest = self._trap
            raise CannotSpread("its trap ends a job in the background")
        if self._ending == "end" and len(self._frames) > 1:
            raise plan.error(self._frames[1].line, "Bash gave up on this, at the error above. Mend that.")
        while len(self._frames) > 1:
            self._pop()
        if status and self._ending == "exit" and not all(job.is_progress for job in plan.jobs):
            text = f"exit {status}"
            self._order.add(Job(line=self._line, text=text, command=text, options=self._options.light), Role.PROGRESS)
        elif status or not self._ending:
            last_words = list(takewhile(lambda job: job.is_progress, reversed(plan.jobs[-20:])))  # They may say why.
            for job in reversed(last_words):
                with suppress(CommandFailedError):
                    said = job.to_run()()
                    self._bash.show(said.stdout + said.stderr)
            raise plan.error(self._line, f"The script {describe_exit(status)} in its set-up, so no job was started.")
        if not plan.jobs:
            plan.note(0, "the script reaches no job.")
        self._files.set_up_ended()
        self._order.assign_lanes()

    def _site(self, number: str) -> Site:
        site = self._latest = self._facts.sites[int(number)]
        self._line = site.line or self._frames[-1].line
        return site

    # Loops, calls and barriers

    def _on_enter(self, number: str, label: str = "") -> Frame:
        site = self._site(number)
        outer = self._frames[-1]
        self._frames.append(
            Frame(site, self._line, site.options or outer.options, _joined(outer.label, label), outer.params)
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
        frame.value = value
        label = f"{frame.site.text}={value}" if frame.site.text else f"pass {frame.passes}"
        frame.label = _joined(self._frames[-2].label, label)
        if frame.site.text:
            frame.params = (*self._frames[-2].params, (frame.site.text, value))
        if frame.began and (frame.passes > MOST_PASSES or time.monotonic() > frame.began + MOST_LOOP_SECONDS):
            raise CannotSpread(f"the loop has not ended in {MOST_PASSES:,} passes or {MOST_LOOP_SECONDS} s of set-up")

    def _on_leave(self, number: str) -> None:
        self._unwind_to(self._site(number))
        self._pop()

    def _open(self, frame: Frame, kind: Kind) -> None:
        if len(self._order.scopes) == 1:
            self._files.place_check()
        self._order.open(kind, frame.line)
        frame.scopes += 1

    def _unwind_to(self, site: Site) -> Frame:
        """Pop the frames above this site's, which `break`, `continue` and `return` leave without a report."""
        while self._frames[-1].site is not site:
            self._pop()
        return self._frames[-1]

    def _pop(self) -> None:
        for _ in range(self._frames.pop().scopes):
            self._order.close()

    def _on_process(self, id: str) -> None:
        self._order.name_process(id)

    def _on_wait(self, number: str, *words: str) -> None:
        self._site(number)
        in_loop = self._order.scopes[-1].kind is Kind.PASS
        if in_loop and "-n" in words:
            self._plan.note(self._line, "wait -n is left out: a job starts whenever its GPUs are free.")
            return
        if in_loop and self._order.scopes[-1].after is not None:  # Else it only waits, as in a loop over process ids.
            text = "this wait holds up the later passes too. If it only limits the load, remove it."
            self._plan.note(self._line, text)
        self._order.wait(words)

    # Other set-up

    def _on_state(self, *fields: str) -> None:
        self._states.read_dump(self._bash, *fields)

    def _on_exported(self, name: str, value: str) -> None:
        if self._order.scopes[-1].kind is Kind.TOP:
            self._states.note_export(name, value)

    def _on_exports(self) -> None:
        self._bash.answer(self._states.recorder())

    def _on_function(self, number: str) -> None:
        site = self._site(number)
        assert site.function
        self._states.functions[site.text] = site.function

    def _on_source(self, number: str, folder: str, word: str = "", *_: str) -> None:
        """Rewrite a sourced file like the script if it is the user's own. Those of installed tools just run."""
        self._site(number)
        path = absolute(word, folder)
        homes = (os.getcwd(), absolute(f"{self._plan.name}/..", os.getcwd()))
        near = next((path.removeprefix(each) for each in homes if PurePath(path).is_relative_to(each)), None)
        is_users = not _INSTALLED.search(near or path) and (near or not _OF_THE_SYSTEM.search(path))
        if is_users or ("/" in word and not os.path.exists(path)):  # A job above may make that environment.
            self._look(FileAccess.READS, word, folder)
        source = b""
        if is_users and os.path.isfile(path) and os.access(path, os.R_OK):
            with open(path, "rb") as file:
                source = with_plain_line_ends(read_text(file, word), word)
        if not source or (not near and _OF_A_TOOL.search(source)):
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
        return rewrite(Draft(source, name, self._facts, self._plan, self._options, is_main=False))

    def _answer_with(self, code: str) -> None:
        self._bash.answer(f"{self._states.recorder()}__gl_code={shlex.quote(code)}")

    def _on_look(self, number: str, folder: str, *words: str) -> None:
        look = self._site(number).look
        assert look
        for word in filter(None, words):
            self._look(look, word, folder)

    def _look(self, look: FileAccess, word: str, folder: str) -> None:
        statement = self._latest and self._latest.statement
        lines = statement.loop_lines if statement else range(self._line, 0)
        self._files.set_up_looks(look, word, folder, lines, [frame.value for frame in self._frames if frame.value])

    def _on_spare(self, number: str) -> None:
        spare = self._site(number).spare
        assert spare
        is_wanted = self._order.follows_jobs and self._spares < _MOST_SPARES
        self._spares += is_wanted
        self._bash.answer(f"__gl_code={shlex.quote(spare() if is_wanted else '')}")

    def _on_temporary(self, folder: str, word: str) -> None:
        self._temporary.append(absolute(word, folder))

    def _on_asks(self, number: str) -> None:
        self._frames[-1].asking = self._facts.sites[int(number)]

    def _on_trap(self, number: str) -> None:
        self._trap = self._site(number)

    def _on_mkdir(self, number: str, folder: str, *words: str) -> None:
        options = self._site(number).options or self._frames[-1].options
        paths = [absolute(word, folder) for word in words if not word.startswith("-")]
        chains = (map(str, [PurePath(path), *PurePath(path).parents]) for path in paths)
        self.folders += (each for chain in chains for each in takewhile(lambda path: not os.path.lexists(path), chain))
        when = self._files.when_to_make(paths)
        if when != "now":
            text = shlex.join(["mkdir", "-p", *(word for word in words if word != "-p")])
            job = Job(line=self._line, text=text, command=text, options=options.light, shell=Shell(folder))
            job.label = self._frames[-1].label
            self._order.add(job, Role.CHORE)
        self._bash.answer(f"__gl_when={when}")

    def _on_clock(self, number: str) -> None:
        """Let set-up read the clock only for one name, or for the time that a whole loop takes."""
        site = self._site(number)
        follows_jobs = any(scope.has_changed_files for scope in self._order.scopes)
        if site.is_timing and (follows_jobs or len(self._order.scopes) > 1 or not site.text):
            raise CannotSpread("it measures the time that jobs take")
        if follows_jobs and self._has_read_clock:
            raise CannotSpread("it reads the clock between jobs")
        self._has_read_clock = True
        self._bash.answer("")

    def _on_note(self, number: str) -> None:
        text = self._site(number).text  # First, as it sets the line
        self._plan.note(self._line, text)

    def _on_first(self, number: str) -> None:
        """Let set-up run something only while no job comes before it."""
        if self._order.follows_jobs:
            self._on_obstacle(number)
        self._bash.answer("")

    def _on_obstacle(self, number: str) -> None:
        raise CannotSpread(self._site(number).text)

    def _on_exit(self, number: str) -> None:
        self._site(number)
        self._ending = "exit"

    def _on_failed(self, line: str) -> None:
        self._line = self._frames[-1].line if any(not frame.site.line for frame in self._frames[1:]) else int(line)

    def _on_end(self) -> None:
        self._ending = "end"

    def _on_job(self, number: str, asks: str, *fields: str) -> None:
        site = self._site(number)
        assert site.job
        self._ending = ""
        self._frames[-1].asking = None
        values = fields[: len(site.job.values)]
        rest = fields[len(values) :]
        state = self._states.of(rest)
        needs = ask_for_needs(self._bash, site.job, values, self._states.functions, self._facts) if asks else NO_NEEDS
        exported = functions_named(state.exported_functions, self._states.functions)
        self._placer.add(site, self._line, FilledJob(site.job, values, needs, state, exported), folder=rest[0])
