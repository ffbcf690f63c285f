"""The task's side of `gpulease.optuna.optimize`. The study stays in your process, and is asked over two queues."""

import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle

from gpulease._host.child.caller import Caller, Dumped, Invoke
from gpulease._host.child.link import Link

_NO_HURRY = 10**6  # Seconds. With no timeout at all, the scheduler would suspect a deadlock.

_asks: list[Callable[..., Any]] = []  # That of the trial that runs


class Ask(NamedTuple):
    """For the attribute at this path from the trial, or to call it. An empty path asks for the trial itself."""

    key: str  # Of the task
    replies: str  # The name of a queue
    path: tuple[str, ...] = ()
    call: tuple[tuple[Any, ...], dict[str, Any]] | None = None


class Kind(Enum):
    VALUE = auto()
    ERROR = auto()
    REMOTE = auto()  # It must stay where the study is: a method, or the study itself.


@dataclass
class TrialCaller(Caller):
    key: str
    requests: str  # The name of a queue

    def call(self, invoke: Invoke, link: Link) -> Dumped:
        with link.timeout_paused():  # The timeout is for the objective.
            queue_class, trial_class = import_module("distributed").Queue, _trial_class()
            requests, replies, one_at_a_time = _queue(self.requests), queue_class(), threading.Lock()

            def ask(path: tuple[str, ...], call: Any = None) -> Any:
                with one_at_a_time:
                    requests.put(cloudpickle.dumps(Ask(self.key, replies.name, path, call)), timeout=_NO_HURRY)
                    kind, value = pickle.loads(replies.get(timeout=_NO_HURRY))
                if kind is Kind.ERROR:
                    raise value
                return _Remote(ask, path) if kind is Kind.REMOTE else value

            ask(())
            _asks[:] = [ask]
        try:
            return invoke((trial_class(ask),), {}, 0)
        finally:
            replies.close()


class _Remote:
    def __init__(self, ask: Callable[..., Any], path: tuple[str, ...] = ()) -> None:
        self._ask, self._path = ask, path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._ask((*self._path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(self._path, (args, kwargs))

    def __reduce__(self) -> Any:
        raise TypeError("A trial cannot leave its task's process. Pass on the values that it suggests.")


def present_study() -> _Remote:
    """In place of the study, where an objective refers to it."""
    return _Remote(lambda *question: _asks[0](*question), ("study",))


@cache
def _queue(name: str) -> Any:
    return import_module("distributed").Queue(name)


@cache
def _trial_class() -> type:
    """Made late, because the scheduler opens this module too, and need not have Optuna."""
    real = import_module("optuna").Trial

    class Trial(real):  # type: ignore[misc,valid-type]
        def __init__(self, ask: Callable[..., Any]) -> None:
            self._ask = ask

        def __getattribute__(self, name: str) -> Any:
            if name.startswith("__") or name in vars(self):
                return super().__getattribute__(name)
            if callable(getattr(real, name, None)):
                return _Remote(self._ask, (name,))
            return self._ask((name,))

        __reduce__ = _Remote.__reduce__

        def __deepcopy__(self, _: object) -> "Trial":
            return self

    return Trial
