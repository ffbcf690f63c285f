"""`submit`, `exec` and `jobs` as people usually type them, read without Typer.

Shell loops call these, and starting Typer takes longer than all that they do. Whatever is not understood here goes
to Typer, which has the help and the error messages.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gpulease._jobs.plan.flags import FLAGS, Flag, spell

_VALUE, _VALUES, _SWITCH = Flag("X", ""), Flag("X", "", repeats=True), Flag("", "")
_OF_A_TASK = {spell(name): (name, flag) for name, flag in FLAGS.items()} | {"--gpus": ("gpus", FLAGS["gpus"])}
_KNOWN = {
    "submit": _OF_A_TASK | {"--after": ("after", _VALUES), "--name": ("name", _VALUE)},
    "exec": _OF_A_TASK | {"--devices": ("devices", _VALUE), "--simulate": ("simulate", _VALUE)},
    "jobs": {"--json": ("as_json", _SWITCH), "--all": ("everything", _SWITCH)},
}


def quick_command(arguments: Sequence[str]) -> Callable[[], int | None] | None:
    name = arguments[0] if arguments else ""
    if name not in _KNOWN or not (read := _read(list(arguments[1:]), _KNOWN[name])):
        return None
    flags, words = read
    if name == "submit" and words:
        from gpulease._cli.queue.submit import submit

        own = {"name": flags.pop("name", ""), "after": flags.pop("after", ())}
        return partial(submit, words, flags, (), (), **own)
    if name == "exec" and words:
        from gpulease._cli.terminal.command import execute

        pool = {option: flags.pop(option, None) for option in ("devices", "simulate")}
        return partial(execute, words, flags, pool)
    if name == "jobs" and not words:
        from gpulease._cli.queue.manage import show_jobs

        return partial(show_jobs, None, everything="everything" in flags, as_json="as_json" in flags)
    return None


def _read(words: list[str], known: Mapping[str, tuple[str, Flag]]) -> tuple[dict[str, Any], list[str]] | None:
    """The flags, and the command after them."""
    flags: dict[str, Any] = {}
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        written, equals, value = word.partition("=")
        if written not in known:
            return None
        name, flag = known[written]
        if (flag.metavar and not (equals or words)) or (equals and not flag.metavar):
            return None
        given = (value if equals else words.pop(0)) if flag.metavar else True
        flags[name] = [*flags.get(name, ()), given] if flag.repeats else given
    return flags, words
