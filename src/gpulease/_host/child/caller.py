"""Calling a task's function otherwise than once with its arguments."""

from collections.abc import Callable
from typing import Any

from gpulease._host.child.link import Link
from gpulease._host.child.wire import Buffer

Dumped = tuple[list[Buffer], bool]  # As `pickling.dump` gives it
Invoke = Callable[[tuple[Any, ...], dict[str, Any], int], Dumped]  # Takes arguments, and the call's place in the task


class Caller:
    """As a task's only argument, it is given the function to call.

    The scheduler thus sees the user's own task, with its request and its model.
    """

    def call(self, invoke: Invoke, link: Link) -> Dumped:
        raise NotImplementedError
