"""From a file to its jobs."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

from gpulease._jobs.plan.lists import IsScript, ListReader
from gpulease._jobs.plan.masks import note_misfits
from gpulease._jobs.plan.plan import CommandOptions, Plan
from gpulease._jobs.plan.sbatch import Sbatch
from gpulease._jobs.plan.text import with_plain_line_ends
from gpulease._model.errors import InputError

_SCRIPT_ENDINGS = (".sh", ".bash", ".sbatch", ".slurm")
_FOR_ANOTHER = re.compile(rb"#!.*\b(zsh|t?csh|fish|python[\d.]*)\b")
_USES_ARGUMENTS = re.compile(rb"\$\{?[#!]?[1-9@*#]|\b(getopts|source)\b|^\s*\. |\bfor \w+\s*(;|\n|do\b)", re.MULTILINE)


def read_plan(
    text: bytes,
    name: str,
    options: CommandOptions,
    arguments: Sequence[str] = (),
    *,
    ordered: bool = True,
    show: Callable[[str], object] = len,
) -> Plan:
    """Return the file's jobs. A script's set-up runs, and `show` gets what that prints."""
    source = with_plain_line_ends(text, name)
    if arguments and not _USES_ARGUMENTS.search(source):
        raise InputError(f"{name} takes no arguments, but {arguments[0]!r} follows its name. Give one file.")
    if other := _FOR_ANOTHER.match(source):
        raise InputError(
            f"{name}, line 1: This is a script for {other[1].decode()}, and gpulease reads only those for bash and sh."
        )
    sbatch = Sbatch(source, name)
    plan = None
    if sbatch.is_array:
        return sbatch.plan_whole(options, arguments)
    if not (sbatch or source.startswith(b"#!") or name.lower().endswith(_SCRIPT_ENDINGS)):
        with suppress(IsScript):
            plan = ListReader(name, options).read(source)
    if not plan:
        from gpulease._jobs.script.planner import plan_script  # Late, so that a list starts sooner

        plan = plan_script(sbatch, options, arguments, ordered=ordered, show=show)
    if not plan.jobs and not plan.is_script:
        raise InputError(f"{name} holds no commands. Write one shell command on each line.")
    note_misfits(plan)
    return plan
