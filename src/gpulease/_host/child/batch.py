"""Several calls of `gpulease.map` under one lease. Each has its own arguments, result, timeout and label."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpulease._host.child import pickling
from gpulease._host.child.link import Link
from gpulease._host.child.wire import Buffer
from gpulease._model.lease import RESTARTS_VARIABLE

OPEN_FOR = 0.25  # Seconds. Calls that it has not begun by then go elsewhere, so that none waits behind a long one.

Pickled = list[bytearray]
Dumped = tuple[list[Buffer], bool]  # As `pickling.dump` gives it
Invoke = Callable[[tuple[Any, ...], dict[str, Any], int], Dumped]  # Takes arguments, and the call's place in the task


def pickled(buffers: Sequence[Any]) -> Pickled:
    """Copy the buffers, because a generator or a function may fill the same array again."""
    return [bytearray(buffer) for buffer in buffers]


def note_item(error: BaseException, name: str, index: int) -> None:
    error.add_note(f"gpulease.map: this was the call of {name} for item {index}, counted from 0.")


@dataclass
class BatchResult:
    results: list[Pickled] = field(default_factory=list)  # Of its first calls
    seconds: float = 0
    restarts: int = 0  # If it has made no call, because an earlier try was cut short


class Caller:
    """An object that, as a task's only argument, is given the function to call.

    The scheduler thus sees the user's own task, with its request and its model.
    """

    def call(self, invoke: Invoke, link: Link) -> Dumped:
        raise NotImplementedError


@dataclass
class Batch(Caller):
    name: str
    first: int  # The index of its first call in the whole map
    calls: list[Pickled]
    earlier_tries: int = 0  # Of its one call, in another batch

    def call(self, invoke: Invoke, link: Link) -> Dumped:
        began = time.monotonic()
        restarts = int(os.environ[RESTARTS_VARIABLE])
        done = BatchResult()
        if restarts and len(self.calls) > 1:  # Some of its calls may have gone elsewhere since.
            return pickling.dump_result(BatchResult(restarts=restarts))
        if self.earlier_tries:
            os.environ[RESTARTS_VARIABLE] = str(restarts + self.earlier_tries)
        link.begin_batch(began + OPEN_FOR)
        for position, arguments in enumerate(self.calls):
            if position and link.is_stopping():
                break
            link.begin_item(position)  # Before the look at the clock, so that the keeper's count is never short
            if position and time.monotonic() >= began + OPEN_FOR:
                break
            done.results.append(self._call(invoke, arguments, position, link))
        done.seconds = time.monotonic() - began
        return pickling.dump_result(done)

    def _call(self, invoke: Invoke, arguments: Pickled, position: int, link: Link) -> Pickled:
        index = self.first + position
        if position:
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            link.flush_output()
        link.label_output(f"[{self.name}-{index}] ".encode())
        try:
            return pickled(invoke(pickling.load_arguments(arguments), {}, position)[0])
        except Exception as error:
            note_item(error, self.name, index)
            raise
