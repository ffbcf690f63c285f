"""Reading logs from their ends: the line that says why a job failed, and the last match of a pattern."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpulease._host.child.log import NEXT_TRY
from gpulease._model.text import without_colour

_FIRST_PIECE = 32 << 10
_LARGEST_PIECE = 4 << 20
_LOOKED_AT = 25  # Lines from the end, for an exception
_LOOKED_AT_FOR_WORDS = 5
_LONGEST_CAUSE = 500
_NEXT_TRY = NEXT_TRY.decode().lstrip()  # A piece may begin with its line.
_TRACEBACK = "Traceback (most recent call last):"
_LABEL = re.compile(r"^(\[(rank ?|default)?\d+\]:? ?)+")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(Error|Exception|Interrupt|Exit)(: |$)")
_TROUBLE = re.compile(
    r"\berror ?:|\bERROR\b|(?i:\bnan\b|out of memory|\bfatal\b|\bkilled\b|segmentation fault|not found|no such file"
    r"|permission denied|assertion|aborted|diverged)"
)
# A launcher or a caller only repeats that the program has failed.
_ECHO = re.compile(r"ChildFailedError|CalledProcessError|ProcessExitedException")
_NOISE = re.compile(
    r"gpulease: |srun: |make(\[\d+\])?: |wandb: |.*(torch[./]distributed[./]elastic|launch\.py:\d+:|\bWarning\b)"
    r"|.*\w+Warning: |Set the environment variable HYDRA|\s*warnings\.warn|\W*$"
)


def _pieces_from_end(path: str) -> Iterator[str]:
    """Yield the log's text in whole lines, the end first, with each state of a progress bar as a line."""
    with suppress(OSError), open(path, "rb") as log:
        end = os.fstat(log.fileno()).st_size
        size = _FIRST_PIECE
        while end:
            start = max(0, end - size)
            data = os.pread(log.fileno(), end - start, start).replace(b"\r\n", b"\r\r").replace(b"\r", b"\n")
            cut = data.find(b"\n", 0, -1) + 1 if start else 0
            if cut or not start or size == _LARGEST_PIECE:
                yield without_colour(data[cut:].decode(errors="replace"))
                end = start + cut
            size = min(4 * size, _LARGEST_PIECE)


def last_matches(
    path: str, patterns: Mapping[str, re.Pattern[str]], *, in_last_try: bool = False
) -> dict[str, str | None]:
    """Return the last match of each pattern, or its first group if it has one."""
    found: dict[str, str | None] = dict.fromkeys(patterns)
    missing = dict(patterns)
    for piece in _pieces_from_end(path) if patterns else ():
        _, mark, text = piece.rpartition(_NEXT_TRY) if in_last_try else ("", "", piece)
        for name, pattern in list(missing.items()):
            if matches := [match for match in pattern.finditer(text) if match[0]]:
                found[name] = next((each for each in matches[-1].groups() if each is not None), matches[-1][0])
                del missing[name]
        if mark or not missing:
            break
    return found


def cause_of_failure(path: str, reason: str) -> str:
    """Return the line of the last try that says why it failed. If gpulease stopped it, that is the `reason`."""
    if not re.match(r"exited with|was killed by|Rank \d", reason):
        return reason.partition("\n")[0]
    text = next(_pieces_from_end(path), "").rpartition(_NEXT_TRY)[2]
    return cause_in(text, has_last_words=not reason.startswith("was killed by")) or reason.partition("\n")[0]


def cause_in(text: str, *, has_last_words: bool = True) -> str:
    before, traceback, last = text.rpartition(_TRACEBACK)
    if traceback and _ECHO.search(last) and (cause := cause_in(before)):
        return cause
    lines = [_LABEL.sub("", line).rstrip() for line in text.splitlines()]
    lines = [line for line in lines if not _NOISE.match(line)]
    for distance, line in enumerate(reversed(lines[-_LOOKED_AT:])):
        is_trouble = distance < _LOOKED_AT_FOR_WORDS and not line.startswith(" ") and _TROUBLE.search(line)
        if _EXCEPTION.match(line) or is_trouble:
            return line[:_LONGEST_CAUSE]
    return lines[-1].strip()[:_LONGEST_CAUSE] if lines and has_last_words else ""
