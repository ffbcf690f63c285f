"""What a shell and its tools read or list, going by their words."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from gpulease._host.calls import programs
from gpulease._host.calls.files import absolute, operands_in
from gpulease._host.calls.reader import EITHER, UNKNOWN, Call


def is_known(word: str) -> bool:
    return word[:1] not in ("", "<", ">") and UNKNOWN not in word and EITHER not in word


def read_by(call: Call) -> list[str]:
    """Return the words that may name what it reads: files, folders or globs."""
    words = [word for operator, word in call.redirections if operator == "<"]
    if call.name == "tar":
        words += _read_by_tar(call.arguments)
    elif call.name in programs.READERS or call.name in ("cp", "rsync", "zip"):
        words += operands_in(call.arguments)[: -1 if call.name in ("cp", "rsync") else None]
    if programs.lists_its_folder(call.name, call.arguments):
        words.append(".")
    return list(filter(is_known, words))


def _read_by_tar(arguments: Sequence[str]) -> Iterator[str]:
    """`-C` names the folder of the members that follow, but not of the archive."""
    folder = ""
    for before, word in pairwise(["", *arguments]):
        if before in ("-C", "--directory") or word.startswith("--directory="):
            folder = os.path.join(folder, word.removeprefix("--directory="))
        elif word and not word.startswith("-"):
            yield word if re.fullmatch(r"-\w*f|--file", before) else os.path.join(folder, word)


def listings_of(calls: Iterable[Call], globs: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each folder that is looked into, with the pattern below it. `globs` are those of the calls' text."""
    yield from map(_split, globs)
    for call in calls:
        for word in read_by(call):
            path = absolute(word, call.folder)
            if glob.has_magic(word):
                yield _split(absolute(word, glob.escape(call.folder)))
            elif not os.path.isfile(path):  # A job may yet make a folder there.
                yield path, "**/*"


def _split(pattern: str) -> tuple[str, str]:
    names = [re.sub(r"\{.*\}", "*", name) if not name or is_known(name) else "*" for name in pattern.split("/")]
    fixed = next((place for place, name in enumerate(names) if glob.has_magic(name)), len(names) - 1)
    return os.path.normpath("/".join(names[:fixed]) or "/"), "/".join(names[fixed:]).rstrip("/")
