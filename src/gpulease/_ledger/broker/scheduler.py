"""What the broker needs of the scheduler that holds its tasks, and the clock that they share."""

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from gpulease._model.errors import PickledError
from gpulease._model.events import Event
from gpulease._model.messages import Question, ToAgent


def now_ms() -> int:
    return int(time.monotonic() * 1000)


def unix_time(moment: int) -> float:
    return time.time() - (now_ms() - moment) / 1000


class Scheduled(Protocol):
    """One task of a scheduler."""

    state: str  # As Dask names it. A task that waits for a lease is in "no-worker".
    retries: int
    exception_text: str

    def missing_inputs(self) -> list[Hashable]: ...

    def use_retry(self) -> None: ...

    def clear_suspicion(self) -> None:
        """Forget that workers have died under this task."""


class Scheduler(Protocol):
    validates: bool  # The ledger is to be checked after each decision.

    def task_keys(self) -> Iterable[Hashable]: ...

    def task(self, key: Hashable) -> Scheduled: ...

    def is_held(self, key: Hashable) -> bool:
        """Return whether the task waits for a lease."""

    def is_held_back(self, key: Hashable) -> bool:
        """Return whether this is an ordinary task that waits until the one that it feeds is about to run."""

    def dispatch(self, key: Hashable, worker: str, resources: dict[str, float]) -> None:
        """Run a held task on the worker that has just been sent its lease."""

    def reschedule(self, key: Hashable) -> None: ...

    def fail(self, key: Hashable, error: Exception | PickledError) -> None:
        """Fail a held task. Any other is left alone."""

    def welcome_worker(self, worker: str) -> tuple[set[str], dict[str, int]] | None:
        """Return the worker's other names and its resources, or None if it has gone."""

    def is_running(self, worker: str) -> bool: ...

    def send(self, worker: str, message: ToAgent) -> None: ...

    def warn(self, client: str, message: str) -> None: ...

    def publish(self, client: str, events: Sequence[Event]) -> None: ...

    def answer(self, handlers: Mapping[Question, Callable[..., Any]]) -> None: ...

    def addresses(self) -> tuple[str, str]:
        """Return its own address, and its web server's."""
