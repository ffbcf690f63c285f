"""Making a map's calls in this process, under `gpulease.inline`."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gpulease._dask.maps.stage import Call, Stage
from gpulease._dask.tasks.inline import Inline, is_from_loading
from gpulease._host.child.batch import Calling, as_results
from gpulease._host.child.state.dependencies import Dependencies, imported_libraries
from gpulease._host.child.state.file_marks import marks_of_call, marks_of_reads
from gpulease._host.child.state.randomness import present_seeds


class InlineStage(Stage):
    def __init__(self, calling: Calling, inline: Inline, function: Callable[..., Any], retries: int) -> None:
        super().__init__(calling)
        self._inline = inline
        self._function = function
        self._retries = retries

    def has_room(self) -> bool:
        return not (self._waiting or self._ended)

    def send(self) -> bool:
        has_calls = bool(self._waiting)
        while self._waiting and not (self._ended and self._ended[-1].has_failed):
            self._run(self._next_call())
        return has_calls

    def _run(self, call: Call) -> None:
        calling = self.calling
        items = [item.prepared if calling.takes_prepared else item.arguments for item in call.items]
        if calling.survives_errors and len(items) > 1:  # It may change them and fail, and they would run again.
            with suppress(Exception):
                items = copy.deepcopy(items)
        reads = self._inline.reads() if calling.notes_reads else None
        if reads:
            reads.clear()
            seeds = present_seeds()
        try:
            value = self._inline.run(
                self._function,
                calling.arguments_for(items),
                {},
                retries=self._retries,
                shows_lease=not calling.is_preparation,
                finish=as_results if calling.takes_lists else None,
            )
        except Exception as error:
            is_debuggers = type(error).__name__ == "BdbQuit"
            self._fail(call, _of_its_own(error), is_own=not (is_from_loading(error) or is_debuggers))
            return
        if reads:
            self._note_reads(call, marks_of_call(reads))
            drawn = frozenset(name for name, now in present_seeds()._asdict().items() if now != getattr(seeds, name))
            self.dependencies.append(Dependencies(marks_of_reads(self._inline.loaded), imported_libraries(), drawn))
        if calling.is_preparation:
            call.items[0].prepared = value
        self._succeed(call, value, 0)


def _of_its_own(error: Exception) -> Exception:
    """Return a copy of an exception that another item has raised already, as a mock's does."""
    with suppress(Exception):
        if "item_index" in vars(error):
            twin = copy.copy(error).with_traceback(error.__traceback__)
            twin.__notes__ = error.__notes__[:-1]
            return twin
    return error
