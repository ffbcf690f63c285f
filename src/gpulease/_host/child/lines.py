"""Cutting output into whole lines, so that those of tasks that run at once do not mix."""

import re

_LONGEST_LINE = 1 << 20
_REDRAW = re.compile(rb"((?:\r|\x1b\[\d*A)+)")  # Back to the line's start, or up to a bar above


def rank_label(rank: int) -> bytes:
    return f"[rank {rank}] ".encode()


def labelled(lines: bytes, label: bytes) -> bytes:
    return b"".join(label + line for line in lines.splitlines(keepends=True)) if label else lines


class WholeLines:
    """A filter that passes every byte on, but only up to the last newline or carriage return."""

    def __init__(self, label: bytes) -> None:
        self._label = label
        self._rest = b""

    def feed(self, data: bytes) -> bytes:
        """Return the lines that are now whole. Empty `data` marks the end."""
        text = self._rest + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if data and len(text) - end < _LONGEST_LINE:
            self._rest = text[end:]
            return labelled(text[:end], self._label)
        self._rest = b""
        return labelled(text + b"\n" if self._label and text[end:] else text, self._label)


class SettledLines:
    """A filter that passes lines on as a terminal would leave them: of a progress bar, only its last state."""

    def __init__(self) -> None:
        self._rest = b""
        self.unfinished = b""
        self.is_bar = False  # The unfinished line has been redrawn.

    def feed(self, data: bytes) -> bytes:
        """Return the lines that are now settled. Empty `data` marks the end."""
        text = self._rest + data
        if not data or len(text) - text.rfind(b"\n") > _LONGEST_LINE:
            text += b"\n" if _last_state(text.rpartition(b"\n")[2]).strip() else b""
        whole, newline, rest = text.rpartition(b"\n")
        self._rest = b"".join(_split(rest)[-5:]) if data else b""
        self.unfinished = _last_state(self._rest)
        self.is_bar = len(_split(self._rest)) > 1
        if not _may_redraw(whole):
            return whole + newline
        # After a bar has moved up, a newline only leads down to it again.
        return b"".join(_last_state(line) + b"\n" for line in whole.split(b"\n") if not _has_moved_up(line))


def _may_redraw(text: bytes) -> bool:
    return b"\r" in text or b"\x1b" in text  # A hundred times as quick as the pattern


def _split(line: bytes) -> list[bytes]:
    """Split a line into its states, with the cursor's moves between them."""
    return _REDRAW.split(line) if _may_redraw(line) else [line]


def _last_state(line: bytes) -> bytes:
    return next((state for state in reversed(_split(line)[::2]) if state), b"")


def _has_moved_up(line: bytes) -> bool:
    return line.endswith(b"A") and not _split(line)[-1]
