"""Filling in a word's variables, as far as that can be done without running anything."""

import os
import re
from collections.abc import Mapping

from gpulease._host.calls.tokens import BRACED, SUBSTITUTION, heredocs_in, tokens_of

UNKNOWN = "\x00"  # Stands for what only bash can tell
EITHER = "\x01"  # Between the values that a variable may have

_EXPANSION = rf"{SUBSTITUTION}|{BRACED}|\$(?:[A-Za-z_]\w*|[\d@*#?!$])"
_PART = re.compile(rf"""\\.|["']|{_EXPANSION}|[^\\"'$`]+|.""", re.DOTALL)
_SPECIAL = re.compile(r"""[\\"'$`]|^~""")
_REFERENCE = re.compile(r"\$\{?(#?)([A-Za-z_]\w*|\d+|[@*])(?:\[(.*?)\])?(?::?([-=?])(.*?))?\}?", re.DOTALL)
_SETTING = re.compile(r"\b(\w+) *[:=] *([^\s,]+)")
_RANGE = re.compile(r"\{(\d{1,3})\.\.(\d{1,3})\}")
_OWN_FOLDER = re.compile(r"\$\((cd|dirname|realpath|readlink)\b.*\bdirname\b|\$\(dirname\b")


def settings_in_heredocs(text: str, variables: Mapping[str, str]) -> list[tuple[str, str]]:
    """As in a config file that it writes: `init: runs/1`."""
    lines = (line for body in heredocs_in(text) for line in body.splitlines())
    return [pair for line in lines for pair in _SETTING.findall(Expander(variables, [UNKNOWN]).value(line))]


class Expander:
    def __init__(self, variables: Mapping[str, str], arguments: list[str]) -> None:
        """`arguments` start with $0."""
        self._variables, self.arguments = variables, arguments
        self.knows_arguments = True

    def shift(self) -> None:
        """In a loop, any argument may come to any place."""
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
        parts, quote = [], ""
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
        if not (found := _REFERENCE.fullmatch(text)):
            return UNKNOWN
        counts, name, index, operator, default = found.groups()
        value = self._look_up(name)
        if UNKNOWN in value:
            return value
        if counts:
            return str(len(value.split())) if index in ("@", "*") and EITHER not in value else UNKNOWN
        if index and index not in ("@", "*"):
            place, items = self._sum(index), value.split()
            value = "".join(items[int(place) :][:1]) if place.isdigit() else EITHER.join(items)
        return value or (self.value(default) if operator in ("-", "=") else "")

    def _look_up(self, name: str) -> str:
        if not (name.isdigit() or name in "@*"):
            return UNKNOWN if name == "RANDOM" else self._variables.get(name, "")
        if not self.knows_arguments:
            return UNKNOWN
        return "".join(self.arguments[int(name) :][:1]) if name.isdigit() else " ".join(self.arguments[1:])

    def _sum(self, text: str) -> str:
        """Enough for `$((i - 1))`."""
        text = re.sub(r"[A-Za-z_]\w*", lambda name: self._variables.get(name[0]) or UNKNOWN, self.value(text))
        text = text.replace(" ", "")
        if not re.fullmatch(r"-?\d{1,18}([-+]\d{1,18})*", text):
            return UNKNOWN
        return str(sum(map(int, re.findall(r"[-+]?\d+", text))))
