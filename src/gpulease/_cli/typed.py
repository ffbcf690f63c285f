"""Slips in a command as it was typed. A queued job would show them only hours later."""

import os
import re
import shutil
import sys
from collections.abc import Sequence

from gpulease._cli.plain import tell
from gpulease._jobs.plan.flags import FLAGS, spell
from gpulease._jobs.plan.words import count_assignments
from gpulease._model.errors import InputError

_OUR_FLAGS = {*map(spell, FLAGS), "--gpus", "--after", "--name", "--param"}
_PLAIN_WORD = re.compile(r"[\w.+-]+")


def note_late_flags(words: Sequence[str]) -> None:
    if sys.argv[-len(words) - 1 :][0] == "--":
        return
    names = (word.partition("=")[0] for word in words)
    if flag := next((name for name in names if name in _OUR_FLAGS), None):
        tell(f"Note: {flag} goes to your command. gpulease's flags go before it, and `--` may mark where they end.")


def refuse_unrunnable(words: Sequence[str], *, is_sweep: bool) -> None:
    """For a job on this host, with this PATH. A path is let pass, since an earlier job may make that file."""
    if len(words) == 1 and not _PLAIN_WORD.fullmatch(words[0]):
        if not is_sweep and (complaint := _bash("-O", "extglob", "-n", "-c", "--", words[0])):
            raise InputError(f"bash cannot read this line: {complaint}\nCheck its quotes.")
        return
    program = words[0]
    if count_assignments(words) or "{" in program or ("/" in program and " " not in program) or shutil.which(program):
        return
    if _bash("-c", 'type -- "$1"', "bash", program):  # It knows its own commands, and exported functions.
        raise InputError(f"There is no command {program!r}. {_remedy(program)}")


def _remedy(program: str) -> str:
    if " " in program:
        return "A line for the shell must be the only word. Put gpulease's flags before it."
    if os.path.isfile(program):
        if program.endswith(".py"):
            return f"For that file, write `python {program}`."
        as_jobs = f"`gpulease run --detach {program}` makes a job of each command in it."
        return f"For that file, write `bash {program}`. {as_jobs}"
    if program[0].isdigit():
        return "If it belongs to a flag, join the values with commas, as in --after 3,4."
    return "Check its spelling, and that its environment is active."


def _bash(*arguments: str) -> str:
    """Its complaint, if any."""
    if not (bash := shutil.which("bash")):
        return ""
    import subprocess  # Late, for the sake of the usual `submit`

    done = subprocess.run([bash, *arguments], stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    return done.stderr.partition("\n")[0].rpartition(": ")[2] if done.returncode else ""
