"""A command as the words after `--`. One word is a line for the shell; several are a program and its arguments."""

import itertools
import re
import shlex
from collections.abc import Sequence

from gpulease._model.errors import InputError
from gpulease._model.text import check_length


def count_assignments(words: Sequence[str]) -> int:
    return len(list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, words)))


def line_of(words: Sequence[str], assignments: int | None = None) -> str:
    if len(words) == 1:
        return words[0]
    count = count_assignments(words) if assignments is None else assignments
    pairs = (word.partition("=") for word in words[:count])
    return "".join(f"{name}={shlex.quote(value)} " for name, _, value in pairs) + shlex.join(words[count:])


def sets_mask(words: Sequence[str]) -> bool:
    return any(re.search(r"_VISIBLE_DEVICES=(?![\"']?\$)", word) for word in words)


def check_words(words: Sequence[str]) -> None:
    if not words[0].strip():
        raise InputError("The command is empty.")
    check_length(line_of(words))
