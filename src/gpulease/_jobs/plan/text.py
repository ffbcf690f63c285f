"""The text of commands: in a file, however it was saved, or as the words after `--`."""

import itertools
import json
import re
import shlex
import sys
from collections.abc import Sequence
from typing import BinaryIO

from gpulease._model.errors import InputError
from gpulease._model.text import check_length

MOST_BYTES = 256 << 20
_ENCODING = sys.getfilesystemencoding()


def read_text(stream: BinaryIO, name: str) -> bytes:
    """Return the text as UTF-8. Bytes that are not UTF-8 stay as they are, as if the shell had read the file."""
    data = stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise InputError(f"{name} is larger than the limit of {MOST_BYTES >> 20} MiB. Split it.")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, errors="surrogateescape")
    except UnicodeDecodeError:
        text = "\0"
    # Words with NULs between them can pass for UTF-16 without a byte order mark.
    if "\0" in text or (encoding.endswith(("-le", "-be")) and not text.isascii() and not re.search("[\r\n]", text)):
        raise InputError(f"{name} is not a text file. Save it as plain text.")
    return text.removesuffix("\x1a").encode(errors="surrogateescape")


def with_plain_line_ends(text: bytes, name: str) -> bytes:
    if b"\n" in text:
        text = re.sub(rb"\r+(\n?)", lambda ends: ends[1] or b"\r", text).rstrip(b"\r")
        stray = re.search(rb"\r", text)
    else:  # Old Macs end lines so, but no command starts with a dash.
        stray = re.search(rb"(?<!\\)\r[ \t]*-", text)
    if stray:
        line = len(text[: stray.start() + 1].splitlines())
        raise InputError(
            f"{name}, line {line}: There is a carriage return (CR) inside this line, as when it was made from a "
            "spreadsheet's CSV. Remove it, for one with tr -d '\\r'."
        )
    return text.replace(b"\n\xef\xbb\xbf", b"\n").replace(b"\r", b"\n")


def as_str(text: bytes | None) -> str:
    """Decode the bytes so that, whatever the locale, a program that is given the result gets them back."""
    return text.decode(_ENCODING, "surrogateescape") if text else ""


def options_of_shebang(source: bytes) -> str:
    """Return the code that does what a first line such as `#!/bin/bash -e` would."""
    flags = re.match(rb"#!.*sh +-l?([aefux]+)", source)
    return f"set -{flags[1].decode()}; " if flags else ""


def count_assignments(words: Sequence[str]) -> int:
    return len(list(itertools.takewhile(re.compile(r"[A-Za-z_]\w*=").match, words)))


def line_of(words: Sequence[str], assignments: int | None = None) -> str:
    """Return the shell line. One word is such a line already; several are a program and its arguments."""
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
