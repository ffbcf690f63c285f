"""Calling a task's function otherwise than once with its arguments."""

from collections.abc import Callable
from typing import Any

from gpulease._child.link import Link


class Caller:
    """As a task's only argument, it is given the function to call.

    The scheduler thus sees the user's own task, with its request and its model.
    """

    def call(self, function: Callable[..., Any], link: Link) -> object:
        raise NotImplementedError
