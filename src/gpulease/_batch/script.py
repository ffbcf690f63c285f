"""Reading a file of commands, however it was saved."""

import json
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from gpulease._batch.flags import override, parse_directive
from gpulease._batch.options import CommandOptions, check_flags
from gpulease._child.shell import find_shell
from gpulease._model.errors import InputError
from gpulease._tasks.command import check_command

MOST_BYTES = 256 << 20
MOST_COMMANDS = 1_000_000
_MOST_SYNTAX_CHECKS = 1000

_DIRECTIVE = re.compile(r"#gpulease(?=\s|-|$)", re.IGNORECASE)
_NEAR_DIRECTIVE = re.compile(r"#(\s+gpulease|\s*gpulease:)\s*--(?!help|version)", re.IGNORECASE)
_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?P<comment>(?<![^\s;&|])#[^\n]*)""", re.DOTALL)
_OPEN_ENDED = re.compile(r"(\\|&&|\|)$")
_MAY_SPAN_LINES = re.compile(r"""['"`]|<<(?!<)|[({]$|^(for|while|until|if|case|do|done|then|else|fi|esac|\})(\s|$)""")
_PLAIN_WORD = re.compile(r"(?<![\w./-])(?!(for|in|while|until|if|case|do|done|then|else|elif|fi|esac)\b)[\w./-]+")
_HAZARDS = (
    (
        re.compile(r"^((cd|export|source|\.|module|conda activate|set)\s[^;&|\n]*|\w+=\S*)$"),
        "each line runs in a shell of its own, so this one has no effect on the others",
    ),
    (
        re.compile(r"(?<![&>])&$"),
        "what a line leaves running in the background is killed when its shell exits",
    ),
    (re.compile(r"\bCUDA_VISIBLE_DEVICES="), "setting CUDA_VISIBLE_DEVICES overrides the lease; use --pin"),
)


class Line(NamedTuple):
    number: int
    text: str
    repeat: int  # How many earlier lines have the same text and variables
    env: str = ""  # A digest of those, which may be secret


@dataclass
class Block:
    """Commands that have the same options."""

    options: CommandOptions
    directive: int | None  # The line that set them
    lines: list[Line] = field(default_factory=list)


class Script(NamedTuple):
    name: str
    blocks: list[Block]
    warnings: list[str]


def read_script(stream: BinaryIO, name: str, flags: Mapping[str, object]) -> Script:
    """`flags` are the command line's, which a `#gpulease` line overrides."""
    blocks = [Block(check_flags(flags), None)]
    repeats: Counter[tuple[str, str]] = Counter()
    warnings: dict[str, str] = {}
    checked: set[str] = set()  # Lines that differ only in their words need one check between them.
    total = 0
    for number, text in _logical_lines(_decode(stream.read(MOST_BYTES + 1), name)):
        try:
            if directive := _DIRECTIVE.match(text):
                if blocks[-1].directive and not blocks[-1].lines:
                    unused = "these options apply to no command, because the next #gpulease line replaces them"
                    warnings.setdefault(unused, f"{name}, line {blocks[-1].directive}: {unused}. Put all on one line.")
                words = _QUOTED_OR_COMMENT.sub(lambda m: "" if m["comment"] else m[0], text[directive.end() :])
                blocks.append(Block(check_flags(override(flags, parse_directive(words))), number))
            elif _NEAR_DIRECTIVE.match(text):
                raise InputError("Start the line with '#gpulease ' to set options, or with '##' for a comment.")
            elif not text.startswith("#"):
                check_command(text)
                code = _without_quotes(text)
                if text.rstrip(" \t") != text:
                    raise InputError("There is a space after the backslash. Remove it to continue the line.")
                is_doubtful = len(checked) < _MOST_SYNTAX_CHECKS and _MAY_SPAN_LINES.search(code)
                if is_doubtful and (form := _PLAIN_WORD.sub("x", code)) not in checked:
                    checked.add(form)
                    _check_syntax(text)
                for pattern, hazard in _HAZARDS:
                    if hazard not in warnings and pattern.search(code):
                        warnings[hazard] = f"{name}, line {number}: {hazard}."
                if (total := total + 1) > MOST_COMMANDS:
                    raise InputError(f"A file may hold {MOST_COMMANDS:,} commands. Split it.")
                env = blocks[-1].options.env_digest
                blocks[-1].lines.append(Line(number, text, repeats[text, env], env))
                repeats[text, env] += 1
        except InputError as error:
            raise InputError(f"{name}, line {number}: {error}") from None
    if not total:
        raise InputError(f"{name} holds no commands. Write one shell command on each line.")
    return Script(name, [block for block in blocks if block.lines], list(warnings.values()))


def _decode(data: bytes, name: str) -> str:
    if len(data) > MOST_BYTES:
        raise InputError(f"{name} is larger than the limit of {MOST_BYTES >> 20} MiB. Split it.")
    try:
        # Bytes that are not UTF-8 reach the shell as they are, just as if it had read the file itself.
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{name} is not a text file. Save it as plain text, with one command on each line.")
    # Whatever the locale, the shell then gets UTF-8.
    return os.fsdecode(text.removesuffix("\x1a").encode(errors="surrogateescape"))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each command or comment, with the number of its first line."""
    first, pending = 0, ""
    for number, physical in enumerate(re.split(r"\r*\n|\r", text), 1):
        if not pending:
            first, physical = number, physical.lstrip("\ufeff").lstrip()
        pending += physical
        if len(pending) < MOST_BYTES >> 10 and _OPEN_ENDED.search(_without_quotes(pending)):
            pending += "\n"
        elif pending:
            yield first, _trimmed(pending)
            pending = ""
    if pending := pending.removesuffix("\\\n").strip():
        yield first, pending


def _trimmed(command: str) -> str:
    """Without trailing white space, unless a backslash escapes it."""
    stripped = command.removesuffix("\\\n").rstrip()
    return command if _without_quotes(stripped).endswith("\\") else stripped


def _without_quotes(command: str) -> str:
    """What the shell reads as syntax: quoted and escaped text becomes `x`, and comments go."""
    return _QUOTED_OR_COMMENT.sub(lambda match: "" if match["comment"] else "x", command).rstrip()


def _check_syntax(command: str) -> None:
    check = subprocess.run([find_shell(), "-n", "-c", command], capture_output=True, text=True, errors="replace")
    if check.returncode or "here-document" in check.stderr:
        raise InputError(
            "The shell does not take this as a complete command. Each line runs by itself: close its quotes, "
            "and write a loop on one line or put it in a script of its own."
        )
