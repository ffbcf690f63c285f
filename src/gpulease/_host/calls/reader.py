"""Listing the calls in shell text and in the scripts that it runs, with variables filled in where nothing need run.

It reads every branch and loop once, from top to bottom, so a variable holds each value that it may have. That is near
enough for counting GPUs and comparing paths, and quick enough for `submit`, which cannot wait for a grammar.
"""

import glob
import os
import re
import stat
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from gpulease._host.calls import programs
from gpulease._model.lease import MASK_VARIABLES

_LARGEST_SCRIPT = 1 << 20
_DEEPEST = 6
_MOST_CALLS = 10_000
_LONGEST_VALUE = 10_000
_OPENERS = programs.RESERVED - {"for", "case", "{", "}"} | {"!"}
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_SOURCING = ("source", ".")
_FOR_A_SHELL = re.compile(rb"#!.*\b(ba|da|z|k)?sh\b")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=", re.ASCII)
# A group before *+ or ++ is atomic, (?>...). Python before 3.11.5 loses its place in any other.
SUBSTITUTION = r"\$\((?>[^()]|\((?>[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"
BRACED = r"\$\{(?>[^{}]|\{(?>[^{}]|\{[^{}]*+\})*+\})*+\}"

_QUOTED = rf'"(?>[^"\\$`]++|\\.|{SUBSTITUTION}|{BRACED}|[$`])*+"'
_WORD = rf"""(?>[^\s"'\\;&|<>()`$]++|\\.|'[^']*+'|{_QUOTED}|{SUBSTITUTION}|{BRACED}|\$)++"""
_IN_QUOTES = re.compile(rf"\\.|'[^']*+'|{_QUOTED}|{SUBSTITUTION}")
_LITERAL = re.compile(rf"({_QUOTED}|{SUBSTITUTION})|\\.|'[^']*+'")  # All but its group is.
_REDIRECTION = r"(?:\d|&)?(?:>>|>[&|]?|<<<|<<-?|<&?)"
_TOKEN = re.compile(rf"#[^\n]*|(\w+\+?=\([^()]*+\)|{_REDIRECTION}|{_WORD}|&&|\|[|&]?|\(\)|[;&()\n])", re.DOTALL)
_HEREDOC = re.compile(r"""(?<!<)(<<-?[ \t]*["'\\]?([A-Za-z_]\w*)[^\n]*\n)(.*?)^[ \t]*\2$""", re.DOTALL | re.MULTILINE)
OPERATORS = frozenset({"&&", "||", "|", "|&", "()", ";", "&", "(", ")", "\n"})

UNKNOWN = "\x00"  # Stands for what only bash can tell
EITHER = "\x01"  # Between the values that a variable may have
_EXPANSION = rf"{SUBSTITUTION}|{BRACED}|\$(?:[A-Za-z_]\w*|[\d@*#?!$])"
_PART = re.compile(rf"""\\.|["']|{_EXPANSION}|[^\\"'$`]+|.""", re.DOTALL)
_SPECIAL = re.compile(r"""[\\"'$`]|^~""")
_REFERENCE = re.compile(r"\$\{?(#?)([A-Za-z_]\w*|\d+|[@*])(?:\[(.*?)\])?(?::?([-=?])(.*?))?\}?", re.DOTALL)
_KEYED_VALUE = re.compile(r"\[[^]]*\]=")  # Of an associative array
_SETTING = re.compile(r"\b(\w+) *[:=] *([^\s,]+)")
_RANGE = re.compile(r"\{(\d{1,3})\.\.(\d{1,3})\}")
_OWN_FOLDER = re.compile(r"\$\((cd|dirname|realpath|readlink)\b.*\bdirname\b|\$\(dirname\b")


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


class Paths(NamedTuple):
    """What the shell itself looks at, which is no call."""

    sourced: set[str]
    globs: set[str]


def calls_in(
    text: str, folder: str, variables: Mapping[str, str], mask: str = "", paths: Paths | None = None
) -> list[Call]:
    """Return the text's calls, and add to `paths`. `variables` add to this process's; it starts under `mask`."""
    own = dict.fromkeys(MASK_VARIABLES, "") | {MASK_VARIABLES[0]: mask, "PWD": folder, "GPULEASE_PORT": UNKNOWN}
    reader = _Reader(ChainMap({}, own, variables, os.environ), [UNKNOWN], folder, [], 0, paths)  # type: ignore[arg-type]
    reader.read(tokens_of(text), is_inner=False)
    return reader.calls


class _Reader:
    def __init__(
        self,
        variables: ChainMap[str, str],
        arguments: list[str],
        folder: str,
        calls: list[Call],
        depth: int,
        paths: Paths | None,
    ) -> None:
        self._variables = variables
        self._folder = folder
        self.calls = calls
        self._depth = depth
        self._paths = paths
        self._expander = Expander(variables, arguments)
        self._in_function = self._braces = 0

    def read(self, tokens: Sequence[str], *, is_inner: bool) -> None:
        self._is_inner = is_inner
        words: list[str] = []
        folders: list[str] = []
        has_background = "&" in tokens  # What is in the background may be a whole loop or function.
        for token in (*tokens, "\n"):
            if token not in OPERATORS:
                words.append(token)
                continue
            if token == "()":
                self._in_function = self._in_function or self._braces + 1
            else:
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
        self._read_substitutions(tokens)
        if self._paths:
            self._paths.globs.update(os.path.join(glob.escape(self._folder), each) for each in self._globs_in(tokens))
        prefixes: dict[str, str] = {}
        words: list[str] = []
        redirections: list[tuple[str, str]] = []
        remaining = iter(tokens)
        for token in remaining:
            may_assign = not words or words[0] in (*_DECLARING, "env")
            if is_redirection(token):
                redirections.append((token.lstrip("0123456789&"), self._expander.value(next(remaining, ""))))
            elif may_assign and (found := ASSIGNMENT.match(token)):
                earlier = f"{self._variables.get(found[1], '')} " if found[2] else ""
                prefixes[found[1]] = earlier + self._expander.value(token[found.end() :])
            else:
                words += self._expander.words(token)
        if not words or words[0] in _DECLARING:
            for name, value in prefixes.items():
                self._assign(name, value)
            words = []
            prefixes = {}
        if (words or redirections) and not (words and self._changes_shell(words)):
            self._call(words, prefixes, redirections, is_background=is_background)

    def _read_substitutions(self, tokens: list[str]) -> None:
        arguments = [UNKNOWN] * 10 if self._in_function else self._expander.arguments
        for token in tokens if self._depth < _DEEPEST else ():
            for text in _substitutions_in(token):
                self._inner(self._variables.new_child(), arguments).read(tokens_of(text), is_inner=True)

    def _globs_in(self, tokens: list[str]) -> Iterator[str]:
        """Yield the words that bash expands to file names. One in a command's place is a pattern of a `case`."""
        if tokens[0] in ("case", "[["):
            return
        for place, token in enumerate(tokens):
            if assignment := ASSIGNMENT.match(token):
                value = token[assignment.end() :]
                yield from self._globs_in([":", *tokens_of(value[1:-1])]) if value.startswith("(") else ()
            elif (place or "/" in token) and glob.has_magic(self._expander.value(_IN_QUOTES.sub("", token))):
                words = filter(glob.has_magic, self._expander.words(token))
                yield from (word for word in words if not _KEYED_VALUE.match(word))

    def _without_keywords(self, tokens: list[str]) -> list[str]:
        while tokens:
            if tokens[0] == "function":
                self._in_function = self._in_function or self._braces + 1
                tokens = tokens[1:]  # Its name goes too.
            elif tokens[0] in ("{", "}"):
                self._braces += 1 if tokens[0] == "{" else -1
                self._in_function = self._in_function if self._braces >= self._in_function else 0
            elif tokens[0] not in _OPENERS:
                break
            tokens = tokens[1:]
        return tokens

    def _assign(self, name: str, value: str) -> None:
        """Add a possible value. A branch may have skipped this assignment, so the earlier value stays possible."""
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
            if self._paths:
                self._paths.sourced.add(os.path.join(self._folder, arguments[0]))
            if tokens := _script(os.path.join(self._folder, arguments[0]), shell_is_given=True):
                self._inner(self._variables, self._expander.arguments).read(tokens, is_inner=True)
        else:
            return name in ("case", "[[", *_SOURCING) or name in programs.SET_SHELL or name in programs.JUMPS
        return True

    def _call(
        self, words: list[str], prefixes: dict[str, str], redirections: list[tuple[str, str]], *, is_background: bool
    ) -> None:
        sources = (prefixes, *self._variables.maps[:-2])  # The last two are the environment, whose mask is the pool.
        mask = next((source[name] for source in sources for name in MASK_VARIABLES if source.get(name)), "")
        name, place = programs.name_among(words)
        arguments = words[place + 1 :]
        is_work = programs.is_work(name, arguments)
        surroundings = prefixes, self._variables, redirections, self._folder, mask
        call = Call(words, name, arguments, is_work, *surroundings, is_background, self._is_inner)
        self.calls.append(call)
        if self._depth < _DEEPEST and is_work:
            for tokens, arguments, is_file in self._texts_run_by(call):
                variables = self._variables.new_child(prefixes).new_child()
                self._inner(variables, arguments).read(tokens, is_inner=is_file or self._is_inner)

    def _inner(self, variables: ChainMap[str, str], arguments: list[str]) -> "_Reader":
        return _Reader(variables, arguments, self._folder, self.calls, self._depth + 1, self._paths)

    def _texts_run_by(self, call: Call) -> Iterator[tuple[Sequence[str], list[str], bool]]:
        """Yield the tokens of the shell text that a call runs, its $0 and arguments, and whether it is a file."""
        if call.name in programs.ELSEWHERE:
            return
        if call.name == "eval":
            yield tokens_of(" ".join(call.arguments)), self._expander.arguments, False
            return
        has_shell = False
        start = len(call.words) - len(call.arguments) - 1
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
                tokens = _script(path, shell_is_given=has_shell) if has_shell or "/" in word else ()
                if tokens:
                    yield tokens, call.words[place:], True
                    return


def is_shell_script(path: str) -> bool:
    return bool(_script(path, shell_is_given=False))


def _script(path: str, *, shell_is_given: bool) -> Sequence[str]:
    """Return the file's tokens, if it is a shell script."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_SCRIPT:
            return _read(path, status.st_ino, status.st_mtime_ns, shell_is_given)
    return ()


@lru_cache(maxsize=256)
def _read(path: str, inode: int, changed: int, shell_is_given: bool) -> Sequence[str]:
    with open(path, "rb") as file:
        data = file.read()
    is_for_another = data.startswith(b"#!") and not (shell_is_given or _FOR_A_SHELL.match(data))
    return () if is_for_another or b"\0" in data else tokens_of(os.fsdecode(data.replace(b"\r\n", b"\n")))


def tokens_of(text: str) -> list[str]:
    """Return the words and operators, without comments. Of a heredoc's body, only its substitutions are left."""
    text = text.replace("\\\n", "")
    return list(filter(None, _TOKEN.findall(_HEREDOC.sub(_without_body, text) if "<<" in text else text)))


def _without_body(heredoc: re.Match[str]) -> str:
    is_literal = re.match(r"""<<-?[ \t]*["'\\]""", heredoc[1])
    substitutions = () if is_literal else re.findall(rf"(?<!\\)(?:{SUBSTITUTION})", heredoc[3])
    return heredoc[1] + "".join(f"_={each}\n" for each in substitutions)


def _substitutions_in(token: str) -> Iterator[str]:
    """Yield the text of each `$(...)` that bash would run."""
    if "$(" not in token and "`" not in token:
        return
    for each in re.findall(SUBSTITUTION, _LITERAL.sub(r"\1", token)):
        if each.startswith("$(("):
            yield from _substitutions_in(each[3:-2])
        else:
            yield each.removeprefix("$")[1:-1]


def is_redirection(token: str) -> bool:
    return token[-1] in "<>&|-" and bool(re.fullmatch(_REDIRECTION, token))


def settings_in_heredocs(text: str, variables: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return the settings in the text's heredocs, as in a config file that it writes: `init: runs/1`."""
    heredocs = _HEREDOC.finditer(text) if "<<" in text else ()
    lines = (line for heredoc in heredocs for line in heredoc[3].splitlines())
    return [pair for line in lines for pair in _SETTING.findall(Expander(variables, [UNKNOWN]).value(line))]


class Expander:
    def __init__(self, variables: Mapping[str, str], arguments: list[str]) -> None:
        self._variables = variables
        self.arguments = arguments  # They start with $0.
        self.knows_arguments = True

    def shift(self) -> None:
        """Forget the arguments, since in a loop any may come to any place."""
        self.arguments = [self.arguments[0], *[UNKNOWN] * 9]

    def words(self, token: str) -> list[str]:
        if ends := _RANGE.fullmatch(token):
            return list(map(str, range(int(ends[1]), int(ends[2]) + 1)))
        if not _SPECIAL.search(token):
            return [token]
        value = self.value(token)
        is_one = ('"' in token or "'" in token or "$" not in token) and not re.search(r"\$\{?@|\[@\]", token)
        return [value] if is_one else [word.strip("\"'") for word in value.split()]

    def value(self, token: str) -> str:
        if token.startswith("("):
            return " ".join(word for each in tokens_of(token[1:-1]) if each != "\n" for word in self.words(each))
        parts = []
        quote = ""
        for part in _PART.findall(os.path.expanduser(token) if token.startswith("~/") else token):
            if part in "\"'" and quote in ("", part):
                quote = "" if quote else part
            elif quote == "'" or len(part) == 1 or part[0] not in "\\$`":
                parts.append(part)
            else:
                parts.append(part[1] if part[0] == "\\" else self._expanded(part))
        return "".join(parts)

    def _expanded(self, text: str) -> str:
        if text.startswith("$(("):
            return self._sum(text[3:-2])
        if text == "$(pwd)":
            return self._variables["PWD"]
        if _OWN_FOLDER.match(text) and re.search(r"\$\{?(0|BASH_SOURCE)", text) and ".." not in text:
            return os.path.dirname(self.arguments[0]) or "."
        found = _REFERENCE.fullmatch(text)
        if not found:
            return UNKNOWN
        counts, name, index, operator, default = found.groups()
        value = self._look_up(name)
        if UNKNOWN in value:
            return value
        if counts:
            return str(len(value.split())) if index in ("@", "*") and EITHER not in value else UNKNOWN
        if index and index not in ("@", "*"):
            place = self._sum(index)
            items = value.split()
            value = "".join(items[int(place) :][:1]) if place.isdigit() else EITHER.join(items)
        return value or (self.value(default) if operator in ("-", "=") else "")

    def _look_up(self, name: str) -> str:
        if not (name.isdigit() or name in "@*"):
            return UNKNOWN if name == "RANDOM" else self._variables.get(name, "")
        if not self.knows_arguments:
            return UNKNOWN
        return "".join(self.arguments[int(name) :][:1]) if name.isdigit() else " ".join(self.arguments[1:])

    def _sum(self, text: str) -> str:
        """Work out sums and differences, which is enough for `$((i - 1))`."""
        text = re.sub(r"[A-Za-z_]\w*", lambda name: self._variables.get(name[0]) or UNKNOWN, self.value(text))
        text = text.replace(" ", "")
        if not re.fullmatch(r"-?\d{1,18}([-+]\d{1,18})*", text):
            return UNKNOWN
        return str(sum(map(int, re.findall(r"[-+]?\d+", text))))
