"""Calling a task's function otherwise than once with its arguments."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gpulease._child.link import Link


@dataclass
class Caller:
    """As a task's only argument, it is given the function to call.

    The scheduler thus sees the user's own task, with its request and its model.
    """

    script_arguments: list[str] = field(default_factory=lambda: sys.argv[1:], kw_only=True)

    def call(self, function: Callable[..., Any], link: Link) -> object:
        raise NotImplementedError


@contextmanager
def script_arguments(arguments: Sequence[str]) -> Iterator[None]:
    """Or a function that parses them would take its defaults, in silence."""
    sys.argv[1:] = arguments
    try:
        yield
    finally:
        del sys.argv[1:]
