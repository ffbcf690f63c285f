"""Printing. Users' text and their programs' output stay text: no markup, and no terminal escapes."""

import json
import logging
import sys
import warnings
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpulease._model.text import plain

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def say(text: str, style: str = "") -> None:
    out.print(Text(plain(text), style))


def notify(text: str, style: str = "") -> None:
    err.print(Text(plain(text), style))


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


def show(renderable: Table) -> None:
    out.print(renderable, soft_wrap=False)
