"""Whether a call runs Python, which reports its files and reads from a snapshot, or a program that does neither."""

import glob
import os
import re
import shutil
from contextlib import suppress

from gpulease._host.calls import programs
from gpulease._host.calls.reader import Call, is_shell_script

_PYTHON = re.compile(r"(.*/)?(python[\d.]*|torchrun|deepspeed|accelerate|uv)")


def is_python(words: list[str], path: str) -> bool:
    """Return whether the words start a Python. `path` is the file of their program."""
    if any(map(_PYTHON.fullmatch, words)):
        return True
    with suppress(OSError, ValueError), open(path, "rb") as file:
        return bool(re.match(rb"#!(.*\n'''exec)?.*python", file.read(1000)))
    return False


def is_unwatched(call: Call) -> bool:
    """Return whether it may use files that neither a Python nor the text of a shell shows."""
    if not call.is_work:
        return programs.writes_unnamed(call.name, call.arguments)
    if call.name in programs.ELSEWHERE:
        return True
    words = call.words[-len(call.arguments) - 1 :]
    if any(map(_PYTHON.fullmatch, words)) or words[0].endswith(".py"):
        return False
    for place, word in enumerate(words):  # Past wrappers, and the script's own functions
        name = os.path.basename(word)
        if name in programs.SHELLS or name == "eval":  # What it runs is listed too.
            return False
        if name in programs.WRAPPERS or glob.has_magic(word):
            continue
        if "/" in word:
            path = os.path.join(call.folder, word)
            if place and not (os.path.isfile(path) and os.access(path, os.X_OK)):  # The first may be built later.
                continue
            return not (is_python([], path) or is_shell_script(path))
        if found := word.isprintable() and shutil.which(word, path=call.variables.get("PATH")):
            return programs.is_work(name, words[place + 1 :]) and not is_python([], found)
    return False
