"""The progress bar of `gpulease.map`, in a terminal or a notebook. Anywhere else there is none."""

import html
import sys
import time
from importlib import import_module
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from gpulease._dask.private.notebooks import in_notebook
from gpulease._model.text import plain
from gpulease._model.units import format_duration

_REDRAW_EVERY = 0.2


class ProgressBar:
    def __init__(self, name: str, total: int | None, *, shown: bool) -> None:
        self._name, self._total, self.done = plain(name), total, 0
        self._began, self._redraw_at = time.monotonic(), 0.0
        self._in_notebook = shown and in_notebook()
        self._display: Any = None
        console = Console(stderr=True, force_jupyter=False)
        self._in_terminal = shown and console.is_interactive and sys.stderr.isatty()
        columns = BarColumn(bar_width=25), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=console, auto_refresh=False, redirect_stdout=False)
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> "ProgressBar":
        self.redraw()
        if self._in_terminal:
            self._bar.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._total, self._redraw_at = self._total if kind else self.done, 0
        self.redraw()
        if self._in_terminal:
            self._bar.stop()

    def redraw(self) -> None:
        if (now := time.monotonic()) < self._redraw_at:
            return
        self._redraw_at, seconds = now + _REDRAW_EVERY, now - self._began
        text = f"{self._name}: {self.done:,}{f'/{self._total:,}' if self._total else ''} done, {_time(seconds)}"
        if self._total and 0 < self.done < self._total:
            text += f", about {_time(seconds * (self._total - self.done) / self.done)} left"
        if self._in_terminal:
            self._bar.update(self._task, completed=self.done, total=self._total, description=text, refresh=True)
        elif self._in_notebook:
            self._show_in_notebook(text)

    def _show_in_notebook(self, text: str) -> None:
        extent = f' value="{self.done}" max="{self._total}"' if self._total else ""
        markup = f'<div class="tex2jax_ignore mathjax_ignore"><progress{extent}></progress> {html.escape(text)}</div>'
        bundle, display = {"text/html": markup, "text/plain": text}, import_module("IPython.display").display
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = display(bundle, raw=True, display_id=True)


def _time(seconds: float) -> str:
    return format_duration(round(seconds))
