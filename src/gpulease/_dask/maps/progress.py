"""The progress bar of a map."""

from __future__ import annotations

import html
import time
from contextlib import ExitStack
from importlib import import_module
from typing import Any

from gpulease._dask.private.client import in_notebook
from gpulease._model.text import format_duration, plain
from gpulease._report.output import terminal_bar

_REDRAW_EVERY = 0.2


class ProgressBar:
    """The progress bar in a terminal or a notebook. Anywhere else there is none."""

    def __init__(self, name: str, total: int | None, *, shown: bool) -> None:
        self.done = 0
        self.failed = 0  # Of those
        self.stored = 0  # Of those, by an earlier run
        self._name = plain(name)
        self._total = total
        self._began = time.monotonic()
        self._redraw_at = 0.0
        self._display: Any = None
        self._stack = ExitStack()
        self._draw = self._stack.enter_context(terminal_bar(leave=True)) if shown else None
        if shown and not self._draw and in_notebook():
            self._draw = self._draw_in_notebook

    def __enter__(self) -> ProgressBar:
        self.redraw()
        return self

    def finish(self) -> None:
        self._total = self.done

    def __exit__(self, *_: object) -> None:
        self._redraw_at = 0
        with self._stack:
            self.redraw()

    def redraw(self) -> None:
        now = time.monotonic()
        if not self._draw or now < self._redraw_at:
            return
        self._redraw_at = now + _REDRAW_EVERY
        seconds = now - self._began
        text = f"{self._name}: {self.done:,}{f'/{self._total:,}' if self._total else ''} done"
        if self.failed:
            text += f", {self.failed:,} failed"
        if self.stored:
            text += f", {self.stored:,} from before"
        text += f", {_time(seconds)}"
        if self._total and self.stored < self.done < self._total:
            text += f", about {_time(seconds * (self._total - self.done) / (self.done - self.stored))} left"
        self._draw(self.done, self._total, text)

    def _draw_in_notebook(self, done: int, total: int | None, text: str) -> None:
        """Draw plain HTML, because tqdm's bar for notebooks needs ipywidgets."""
        extent = f' value="{done}" max="{total}"' if total else ""
        markup = f'<div class="tex2jax_ignore mathjax_ignore"><progress{extent}></progress> {html.escape(text)}</div>'
        bundle = {"text/html": markup, "text/plain": text}
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = import_module("IPython.display").display(bundle, raw=True, display_id=True)


def _time(seconds: float) -> str:
    return format_duration(round(seconds))
