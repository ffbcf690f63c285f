"""Giving each job that a script reaches its options and its place in the plan."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpulease._host.calls import programs
from gpulease._host.calls.expansion import settings_in_heredocs
from gpulease._host.calls.reader import Call, calls_in
from gpulease._jobs.plan import masks
from gpulease._jobs.plan.options import CommandOptions
from gpulease._jobs.plan.plan import Job, Plan, Step
from gpulease._jobs.script import leaks
from gpulease._jobs.script.changes import Change
from gpulease._jobs.script.files import Files
from gpulease._jobs.script.jobs import Filled
from gpulease._jobs.script.order import Kind, Order, Role
from gpulease._jobs.script.sites import Book, Site
from gpulease._jobs.script.uses import Uses, program_called
from gpulease._model.errors import InputError

_TIDYING = ("rm", "rmdir", "pkill", "killall")  # They fail if there is nothing to do.


@dataclass(slots=True)
class Frame:
    """A loop, a call or the like that bash is in."""

    site: Site
    line: int
    options: CommandOptions
    label: str = ""  # With those of the frames around it
    scopes: int = 0  # How many it has open in the order
    keeps_order: bool = False  # Its jobs follow each other, even where others run side by side.
    has_job: bool = False
    passes: int = 0
    began: float | None = None  # If it might never end


class Placer:
    def __init__(
        self, plan: Plan, book: Book, order: Order, files: Files, frames: list[Frame], default_gpus: int | None
    ) -> None:
        self._plan, self._book, self._order, self._files, self._frames = plan, book, order, files, frames
        self._latest: tuple[int, Site] | None = None  # The last line of the latest job outside loops
        self._default_gpus = default_gpus
        self._exported: Mapping[str, str] = {}  # For the latest work

    def add(self, site: Site, line: int, filled: Filled, folder: str) -> None:
        text, role, scope, frame = filled.text, filled.role, self._order.scopes[-1], self._frames[-1]
        is_guard = self._check_calls(line, filled) or text.is_guard
        if role is Role.PAUSE and scope.kind is Kind.PASS and scope.background and len(filled.commands) == 1:
            self._plan.note(line, "this sleep is left out: a job starts whenever its GPUs are free.")
            return
        options = site.options or frame.options
        job = Job(
            line=line,
            last_line=line + text.lines if site.line else line,
            label=frame.label,
            text=filled.shown,
            command=filled.command,
            set_up=filled.set_up(),
            digest=filled.digest(options.env_digest),
            options=self._options_for(line, filled, options),
            shell=filled.state.shell,
        )
        would_end_script = is_guard or filled.state.stops_at_errors
        if role is not Role.WORK and not would_end_script and job.text != "false":
            job.is_tidying = role is not Role.PROGRESS and all(name in _TIDYING for name, _ in filled.commands)
            job.is_needed = role is not Role.PROGRESS and not job.is_tidying
        changes = list(filled.changes(folder, follows_work=scope.kind is Kind.PASS and scope.work > 0))
        uses, program = None, None
        if self._order.implied and not text.is_background and not filled.only_speaks:
            calls = calls_in(filled.readable, folder, job.shell.env)
            uses = self._uses_of(job, role, calls, changes, folder)
            if scope.kind is Kind.TOP and not self._continues(job, site, role) and role is Role.WORK:
                program = program_called(calls)
        self._order.add(job, role, background=text.is_background, is_guard=is_guard, uses=uses, program=program)
        if role is Role.WORK:
            scope.has_sure_work |= not text.is_conditional
            if would_end_script and (scope.kind is not Kind.TOP or sum(map(_is_work, scope.beside[-2:])) > 1):
                said = "a job that fails stops what waits for it, but not the jobs beside it, unlike in bash."
                self._plan.note(line, said)
        self._files.job_added(job, changes, role)
        if self._book.uses_process_ids and any(each.expression.strip("${}") == "!" for each in text.values):
            self._plan.note(line, "$! is not the process id of a job, which has none before it runs.")

    def _uses_of(self, job: Job, role: Role, calls: list[Call], changes: list[Change], folder: str) -> Uses:
        uses, exported = Uses(), job.shell.env
        uses.add_calls(calls, exported)
        uses.add_changes(changes, "echo" if role is Role.NOTE else str(job.line))
        uses.add_settings(settings_in_heredocs(job.text, calls[-1].variables) if calls else (), folder)
        if role is Role.WORK and exported is not self._exported:
            uses.add_settings(exported.items() - self._exported.items(), folder)
            self._exported = exported
        return uses

    def _check_calls(self, line: int, filled: Filled) -> bool:
        """Returns whether one may end the script."""
        called, functions = filled.text.called, filled.needs.functions
        if called and "$" in called[0] and programs.changes_shell(*filled.commands[0]):
            name = filled.commands[0][0]
            raise InputError(f"This turns out to be {name}, which is set-up. Write it out, or put eval before it.")
        if not functions:
            return False
        if filled.role is Role.WORK and any(each.contents.loops for each in functions.values()):
            self._plan.note(line, "this call is one job, as it is redirected or tested. Its loop shares one lease.")
        lasting = leaks.functions_named([] if filled.text.is_background else called, functions)
        may_exit = [leaks.check_function(name, function, self._book) for name, function in lasting.items()]
        return any(may_exit)

    def _options_for(self, line: int, filled: Filled, options: CommandOptions) -> CommandOptions:
        if filled.state.shell.folder and options.moves_files:
            raise InputError("With --inputs or --outputs, a job runs in a scratch folder, so it cannot follow a cd.")
        if filled.role is not Role.WORK:
            return options if options.moves_files and filled.role is not Role.PROGRESS else options.light
        if asked := filled.masks():
            masks.tell(self._plan, line, asked[-1])
            if "$CUDA_VISIBLE_DEVICES" in filled.shown.replace("${", "$"):
                self._plan.note(line, "in a job, $CUDA_VISIBLE_DEVICES holds its lease's GPUs, not yours.", "own mask")
        size, shell = masks.most(asked), filled.state.shell
        return options.for_command(filled.readable, shell, mask_size=size, default=self._default_gpus)

    def _continues(self, job: Job, site: Site, role: Role) -> bool:
        """Whether a job comes before it in its call, or on its line."""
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
