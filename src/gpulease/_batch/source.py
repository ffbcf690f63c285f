"""From a file to its jobs."""

import re
from collections.abc import Callable, Sequence

from gpulease._batch.hints import note_misfits
from gpulease._batch.lists import IsScript, ListReader
from gpulease._batch.options import CommandOptions
from gpulease._batch.plan import Plan
from gpulease._batch.script.planner import plan_script
from gpulease._batch.text import with_plain_line_ends
from gpulease._model.errors import InputError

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
    """A script's set-up runs, and `show` gets what that prints."""
    source = with_plain_line_ends(text, name)
    if arguments and not _USES_ARGUMENTS.search(source):
        raise InputError(f"{name} takes no arguments, but {arguments[0]!r} follows its name. Give one file.")
    try:
        plan = ListReader(name, options).read(source)
    except IsScript:
        plan = None
    plan = plan or plan_script(source, name, options, arguments, ordered=ordered, show=show)
    if not plan.jobs and not plan.is_script:
        raise InputError(f"{name} holds no commands. Write one shell command on each line.")
    note_misfits(plan)
    return plan
