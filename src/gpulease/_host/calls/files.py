"""The files that programs change or test for, going by their arguments."""

import os
import re
from collections.abc import Sequence
from itertools import pairwise

from gpulease._host.calls import programs

# What a tool changes for all jobs counts as a file. By the tool: the words that make it do so, and that thing
SHARED = {
    "git": ("checkout|switch|reset|apply|stash|pull|merge", "the working tree"),
    "pip": ("install|uninstall", "the installed packages"),
    "pip3": ("install|uninstall", "the installed packages"),
    "pkill": (".*", "which processes run"),
    "killall": (".*", "which processes run"),
}
EXTENSION = re.compile(r"\.[A-Za-z]\w{0,11}$")
_WRITES = r"(o|out(put)?s?|save[ds]?|dump|dst|dest(ination)?|export|results?|logs?|work)"
_MAY_BE_OUTPUT = re.compile(rf"(^|_){_WRITES}(dir|path|file)?(_|$)")
_IS_OUTPUT = re.compile(rf"(^|_){_WRITES}(_\w+)?_?(dir|path|file|folder|root|name|prefix|to)$|(^|_){_WRITES}$")


def looks_like_path(word: str) -> bool:
    return "/" in word or bool(EXTENSION.search(word))


def is_output(flag: str, value: str) -> bool:
    """Return whether the value names an output. The flag has no dashes, and _ between its words."""
    return bool((_MAY_BE_OUTPUT if looks_like_path(value) else _IS_OUTPUT).search(flag))


def tested_by(program: str, arguments: Sequence[str], flags: Sequence[str] = ("-e", "-f", "-s")) -> list[str]:
    return [word for flag, word in pairwise(arguments) if flag in flags] if program in ("[", "test") else []


def absolute(word: str, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(word)))


def changed_by(program: str, arguments: Sequence[str], folder: str) -> list[tuple[str, bool]]:
    """Return the files that a tool changes, and whether it replaces or removes each."""
    operands = operands_in(arguments)
    if program in ("cp", "mv", "ln", "rsync") and len(operands) > 1:
        *sources, target = operands
        if program != "rsync" and "-t" in arguments[:-1]:
            target = arguments[arguments.index("-t") + 1]
            sources = [each for each in operands if each != target]
        into = target.endswith("/") or len(sources) > 1 or os.path.isdir(absolute(target, folder))
        made = [os.path.join(target, os.path.basename(each.rstrip("/"))) for each in sources] if into else [target]
        files = made + sources if program == "mv" else made
    elif programs.edits_in_place(program, arguments):
        files = [word for word in operands[1:-1] if os.path.isfile(absolute(word, folder))] + operands[-1:]
    elif program in ("tee", "touch"):
        return [(word, program == "tee" and {"-a", "--append"}.isdisjoint(arguments)) for word in operands]
    elif program in SHARED:
        verbs, what = SHARED[program]
        files = [what] if any(re.fullmatch(verbs, word) for word in operands) else []
    else:
        files = operands if program in ("rm", "rmdir", "truncate") else []
    return [(word, True) for word in files]


def operands_in(arguments: Sequence[str]) -> list[str]:
    return [word for word in arguments if word and not word.startswith("-")]
