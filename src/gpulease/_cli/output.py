"""Printing. Users' text and their programs' output stay text: no markup, and no terminal escapes."""

import errno
import json
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpulease._model.text import plain, without_colour

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def say(text: str, style: str = "") -> None:
    out.print(Text(plain(text), style))


def notify(text: str, style: str = "") -> None:
    err.print(Text(plain(text), style))


def pass_on(output: str) -> None:
    """What a user's script has printed."""
    if output:
        notify(without_colour(output).removesuffix("\n"))


@contextmanager
def outliving_the_reader() -> Iterator[None]:
    """Once a terminal or a pipe is dead, what is printed is dropped. A summary on a full disk is still an error."""
    stdout: Any = _Lasting(sys.stdout, lambda error: error.errno in (errno.EPIPE, errno.EIO))
    stderr: Any = _Lasting(sys.stderr, lambda _: True)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


class _Lasting:
    def __init__(self, stream: TextIO, is_gone: Callable[[OSError], bool]) -> None:
        self._stream, self._is_gone = stream, is_gone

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


def show_logs(level: int) -> None:
    """Ours from `level` up, and Dask's errors."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notify(self.format(record))

    logging.getLogger("distributed").setLevel(logging.ERROR)
    logging.getLogger("gpulease").setLevel(level)
    logging.getLogger("gpulease").addHandler(Handler())


def print_json(value: object, *, one_line: bool = False) -> None:
    json.dump(value, sys.stdout, indent=None if one_line else 2)
    print(flush=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(heading, overflow="fold", no_wrap=heading == "UUID")
    for row in rows:
        made.add_row(*(Text(plain(str(cell))) for cell in row))
    return made
