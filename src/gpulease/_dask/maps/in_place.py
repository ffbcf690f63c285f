"""Making a map's calls in this process, under `gpulease.inline`."""

from collections import deque
from collections.abc import Callable
from typing import Any

from gpulease._dask.maps.stage import Call, Stage
from gpulease._dask.tasks.inline import Inline, is_from_loading
from gpulease._host.child.batch import Calling, as_results


class InlineStage(Stage):
    def __init__(self, calling: Calling, inline: Inline, function: Callable[..., Any], retries: int) -> None:
        super().__init__(calling)
        self._inline = inline
        self._function = function
        self._retries = retries
        self._waiting: deque[Call] = deque()

    def has_room(self) -> bool:
        return not (self._waiting or self._ended)

    def add(self, call: Call) -> None:
        self._waiting.append(call)

    def _repeat(self, calls: list[Call]) -> None:
        self._waiting.extendleft(reversed(calls))

    def drop_from(self, index: int) -> None:
        self._waiting = deque(call for call in self._waiting if call.index < index)

    def send(self) -> bool:
        has_calls = bool(self._waiting)
        while self._waiting and not (self._ended and self._ended[-1].has_failed):
            self._run(self._waiting.popleft())
        return has_calls

    def _run(self, call: Call) -> None:
        calling = self.calling
        items = [item.prepared if calling.takes_prepared else item.arguments for item in call.items]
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
            self._fail(call, error, is_own=not (is_from_loading(error) or is_debuggers))
            return
        if calling.is_preparation:
            call.items[0].prepared = value
        self._succeed(call, value, 0)
