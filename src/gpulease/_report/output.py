"""Printing. Users' text and their programs' output stay text: no markup, and no terminal escapes.

Rich and tqdm are slow to import, so only the functions for tables and the progress bar import them.
"""

from __future__ import annotations

import errno
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, TextIO

from gpulease._model.text import plain, without_colour

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_STYLE_CODES = {"bold": "1", "red": "31", "green": "32", "yellow": "33"}
Draw = Callable[[int, int | None, str], None]  # Takes how many are done, the total if known, and the text.


def say(text: str, style: str = "") -> None:
    """Print a line on standard output."""
    _write_line(sys.stdout, text, style)


def notify(text: str, style: str = "") -> None:
    """Print a line on standard error."""
    _write_line(sys.stderr, text, style)


def _write_line(stream: TextIO, text: str, style: str) -> None:
    text = plain(text)
    codes = [_STYLE_CODES[word] for word in style.split() if word == "bold" or not os.environ.get("NO_COLOR")]
    if codes and is_terminal(stream, or_forced=bool(os.environ.get("FORCE_COLOR"))):
        text = f"\x1b[{';'.join(codes)}m{text}\x1b[0m"
    stream.write(text + "\n")
    stream.flush()


def is_terminal(stream: TextIO, *, or_forced: bool = False) -> bool:
    """Return whether the stream is a terminal that understands escape codes."""
    is_tty = hasattr(stream, "isatty") and stream.isatty()
    return (is_tty or or_forced) and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def pass_on(output: str) -> None:
    """Print the output of a user's script on standard error."""
    if output:
        notify(without_colour(output).removesuffix("\n"))


@contextmanager
def outliving_the_reader() -> Iterator[None]:
    """Drop what is printed once a terminal or pipe is dead. A full disk under standard output is still an error."""
    stdout: Any = _TolerantStream(sys.stdout, lambda error: error.errno in (errno.EPIPE, errno.EIO))
    stderr: Any = _TolerantStream(sys.stderr, lambda _: True)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _TolerantStream:
    def __init__(self, stream: TextIO, is_gone: Callable[[OSError], bool]) -> None:
        self._stream = stream
        self._is_gone = is_gone

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if not self._is_gone(error):
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


def show_warnings() -> None:
    warnings.showwarning = lambda message, *_, **__: notify(f"Warning: {message}", "yellow")


def print_json(value: object, *, one_line: bool = False) -> None:
    json.dump(value, sys.stdout, indent=None if one_line else 2)
    print(flush=True)


def console() -> Console:
    """Return a Rich console on standard output, for tables and live screens."""
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        result.add_column(heading, overflow="fold", no_wrap=heading == "UUID")
    for row in rows:
        result.add_row(*(Text(plain(str(cell))) for cell in row))
    return result


@contextmanager
def terminal_bar(*, leave: bool) -> Iterator[Draw | None]:
    """Yield a function that draws the bar, or None if standard error is no terminal. Other lines go above the bar."""
    stream = sys.stderr
    if not is_terminal(stream):
        yield None
        return
    import threading

    from tqdm import tqdm

    # tqdm's own lock would fix the start method of multiprocessing, and its monitor is a thread that never ends.
    bar_class = type("Bar", (tqdm,), {"_lock": threading.RLock(), "monitor_interval": 0})
    bar = bar_class(
        file=stream,
        leave=leave,
        bar_format="{bar:25} {desc}",
        ascii=" ╸━" if (stream.encoding or "").lower().startswith("utf") else " -",
        colour=None if os.environ.get("NO_COLOR") else "magenta",
        ncols=_width(stream),
        nrows=20,  # On a terminal that reports no size, tqdm would hide the bar.
    )

    def draw(done: int, total: int | None, text: str) -> None:
        bar.n = done
        bar.total = total
        bar.ncols = _width(stream)
        bar.set_description_str(text)

    above: Any = _AboveBar(stream, bar)
    sys.stderr = above
    try:
        yield draw
    finally:
        above.close()
        while isinstance(sys.stderr, _AboveBar) and sys.stderr.is_done:  # Iterators close their bars in any order.
            sys.stderr = sys.stderr.stream


def _width(stream: TextIO) -> int:
    with suppress(OSError):
        return (os.get_terminal_size(stream.fileno()).columns or 80) - 1
    return 79


class _AboveBar:
    """A stream that writes whole lines above the bar."""

    def __init__(self, stream: TextIO, bar: Any) -> None:
        self.stream = stream
        self.is_done = False
        self._bar = bar
        self._unfinished = ""

    def write(self, text: str) -> int:
        if self.is_done:
            return self.stream.write(text)
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            self._bar.write(lines, file=self.stream)
        return len(text)

    def close(self) -> None:
        self.is_done = True
        self._bar.close()
        self.stream.write(self._unfinished)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
