"""Listing the calls in shell text, and in the scripts that it runs.

It reads every branch and loop once, from top to bottom, so a variable holds each value that it may have. That is near
enough for counting GPUs and comparing paths, and quick enough for `submit`, which cannot wait for a grammar.
"""

import os
import re
import stat
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpulease._host.calls import programs
from gpulease._host.calls.expansion import EITHER, UNKNOWN, Expander
from gpulease._host.calls.tokens import ASSIGNMENT, is_operator, is_redirection, tokens_of
from gpulease._model.variables import MASK_VARIABLES

_LARGEST_SCRIPT, _DEEPEST, _MOST_CALLS = 1 << 20, 6, 10_000
_LONGEST_VALUE = 10_000
_OPENERS = programs.RESERVED - {"for", "case", "{", "}"} | {"!"}
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_SOURCING = ("source", ".")
_FOR_A_SHELL = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")


class Call(NamedTuple):
    words: list[str]  # Expanded. Some hold UNKNOWN or EITHER.
    name: str  # As `programs` knows it
    arguments: list[str]
    is_work: bool
    prefixes: dict[str, str]  # The variables that are set for it alone
    variables: Mapping[str, str]
    redirections: list[tuple[str, str]]
    folder: str
    mask: str  # As the text sets it; empty if it does not
    is_background: bool
    is_inner: bool  # In a script that the text runs


def calls_in(text: str, folder: str, variables: Mapping[str, str], mask: str = "") -> list[Call]:
    """`variables` add to this process's. `mask` is the one that the text starts under."""
    own = dict.fromkeys(MASK_VARIABLES, "") | {MASK_VARIABLES[0]: mask, "PWD": folder}
    reader = _Reader(ChainMap({}, own, variables, os.environ), [UNKNOWN], folder, [], 0)  # type: ignore[arg-type]
    reader.read(tokens_of(text), is_inner=False)
    return reader.calls


class _Reader:
    def __init__(
        self, variables: ChainMap[str, str], arguments: list[str], folder: str, calls: list[Call], depth: int
    ) -> None:
        self._variables, self._folder, self.calls, self._depth = variables, folder, calls, depth
        self._expander = Expander(variables, arguments)
        self._in_function = self._braces = 0

    def read(self, tokens: Sequence[str], *, is_inner: bool) -> None:
        self._is_inner, words, folders = is_inner, list[str](), list[str]()
        has_background = "&" in tokens  # What is in the background may be a whole loop or function.
        for token in (*tokens, "\n"):
            if not is_operator(token):
                words.append(token)
                continue
            if token == "()":
                self._in_function, words = self._in_function or self._braces + 1, []
            self._statement(words, is_background=has_background)
            words = []
            if token == "(":
                folders.append(self._folder)
            elif token == ")" and folders:
                self._folder = folders.pop()

    def _statement(self, tokens: list[str], *, is_background: bool) -> None:
        tokens = self._without_keywords(tokens)
        if not tokens or len(self.calls) >= _MOST_CALLS:
            return
        self._expander.knows_arguments = not self._in_function
        prefixes: dict[str, str] = {}
        words: list[str] = []
        redirections: list[tuple[str, str]] = []
        remaining = iter(tokens)
        for token in remaining:
            if is_redirection(token):
                redirections.append((token.lstrip("0123456789&"), self._expander.value(next(remaining, ""))))
            elif (not words or words[0] in (*_DECLARING, "env")) and (found := ASSIGNMENT.match(token)):
                earlier = f"{self._variables.get(found[1], '')} " if found[2] else ""
                prefixes[found[1]] = earlier + self._expander.value(token[found.end() :])
            else:
                words += self._expander.words(token)
        if not words or words[0] in _DECLARING:
            for name, value in prefixes.items():
                self._assign(name, value)
            words, prefixes = [], {}
        if (words or redirections) and not (words and self._changes_shell(words)):
            self._call(words, prefixes, redirections, is_background=is_background)

    def _without_keywords(self, tokens: list[str]) -> list[str]:
        while tokens:
            if tokens[0] == "function":
                self._in_function, tokens = self._in_function or self._braces + 1, tokens[1:]
            elif tokens[0] in ("{", "}"):
                self._braces += 1 if tokens[0] == "{" else -1
                self._in_function = self._in_function if self._braces >= self._in_function else 0
            elif tokens[0] not in _OPENERS:
                break
            tokens = tokens[1:]
        return tokens

    def _assign(self, name: str, value: str) -> None:
        """A branch may have skipped this, so the earlier value stays possible."""
        earlier = self._variables.maps[0].get(name)
        if earlier is not None and earlier not in value:
            value = f"{earlier}{EITHER}{value}"
        self._variables[name] = value if len(value) <= _LONGEST_VALUE else UNKNOWN

    def _changes_shell(self, words: list[str]) -> bool:
        name, *arguments = words
        if name == "for" and arguments:
            self._variables[arguments[0]] = EITHER.join(arguments[2:])[:_LONGEST_VALUE] or UNKNOWN
        elif name in ("read", "getopts", "mapfile", "readarray", "let"):
            self._variables.update((word.partition("=")[0], UNKNOWN) for word in arguments)
        elif name == "shift":
            self._expander.shift()
        elif name == "cd":
            self._folder = os.path.normpath(os.path.join(self._folder, arguments[0] if arguments else UNKNOWN))
        elif name in _SOURCING and arguments and self._depth < _DEEPEST:
            if tokens := _script(os.path.join(self._folder, arguments[0]), is_named_one=True):
                sourced = _Reader(self._variables, self._expander.arguments, self._folder, self.calls, self._depth + 1)
                sourced.read(tokens, is_inner=True)
        else:
            return name in ("case", "[[", *_SOURCING) or name in programs.SET_SHELL or name in programs.JUMPS
        return True

    def _call(
        self, words: list[str], prefixes: dict[str, str], redirections: list[tuple[str, str]], *, is_background: bool
    ) -> None:
        sources = (prefixes, *self._variables.maps[:-2])  # The last two are the environment, whose mask is the pool.
        mask = next((source[name] for source in sources for name in MASK_VARIABLES if source.get(name)), "")
        name, place = programs.name_among(words)
        arguments, is_work = words[place + 1 :], programs.is_work(name, words[place + 1 :])
        surroundings = prefixes, self._variables, redirections, self._folder, mask
        call = Call(words, name, arguments, is_work, *surroundings, is_background, self._is_inner)
        self.calls.append(call)
        if self._depth < _DEEPEST and is_work:
            for tokens, arguments, is_file in self._texts_run_by(call):
                variables = self._variables.new_child(prefixes).new_child()
                inner = _Reader(variables, arguments, self._folder, self.calls, self._depth + 1)
                inner.read(tokens, is_inner=is_file or self._is_inner)

    def _texts_run_by(self, call: Call) -> Iterator[tuple[Sequence[str], list[str], bool]]:
        """Each with its $0 and arguments, and whether it is a file."""
        if call.name in programs.ELSEWHERE:
            return
        if call.name == "eval":
            yield tokens_of(" ".join(call.arguments)), self._expander.arguments, False
            return
        has_shell, start = False, len(call.words) - len(call.arguments) - 1
        for place, word in enumerate(call.words):
            if has_shell and re.fullmatch(r"-[a-z]*c", word):
                text, *arguments = call.words[place + 1 :] or [""]
                yield tokens_of(text), arguments or [UNKNOWN], False
                return
            if os.path.basename(word) in programs.SHELLS:
                has_shell = True
            elif word.endswith(".py"):
                return
            elif not word.startswith("-") and (has_shell or place == start or word.endswith(".sh")):
                path = os.path.join(self._folder, word)
                if (has_shell or "/" in word) and (tokens := _script(path, is_named_one=has_shell)):
                    yield tokens, call.words[place:], True
                    return


def _script(path: str, *, is_named_one: bool) -> Sequence[str]:
    """Its tokens, if it is a shell script."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_SCRIPT:
            return _read(path, status.st_ino, status.st_mtime_ns, is_named_one)
    return ()


@lru_cache(maxsize=256)
def _read(path: str, inode: int, changed: int, is_named_one: bool) -> Sequence[str]:
    with open(path, "rb") as file:
        data = file.read()
    is_for_another = data.startswith(b"#!") and not (is_named_one or _FOR_A_SHELL.match(data))
    return () if is_for_another or b"\0" in data else tokens_of(os.fsdecode(data.replace(b"\r\n", b"\n")))
