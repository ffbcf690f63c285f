"""The task's side of an Optuna trial or a Hydra job. A study stays in your process, and is asked over two queues."""

import os
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import cloudpickle

from gpulease._host.child.batch import Caller, Dumped, Invoke
from gpulease._host.child.link import Link
from gpulease._host.child.state import residents
from gpulease._model.errors import InputError

_LONG_TIMEOUT = 10**6  # Seconds. With no timeout at all, the scheduler would suspect a deadlock.

_asks: list[Callable[..., Any]] = []  # That of the trial that runs


class Ask(NamedTuple):
    """A request to get or call the attribute at this path from the trial. An empty path asks for the trial itself."""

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

    def call(self, invoke: Invoke, link: Link, /, *others: Any) -> Dumped:
        with link.timeout_paused():  # The timeout is for the objective.
            trial_class = _trial_class()
            requests = _queue(self.requests)
            replies = import_module("distributed").Queue()
            lock = threading.Lock()

            def ask(path: tuple[str, ...], call: Any = None) -> Any:
                with lock:
                    requests.put(cloudpickle.dumps(Ask(self.key, replies.name, path, call)), timeout=_LONG_TIMEOUT)
                    kind, value = pickle.loads(replies.get(timeout=_LONG_TIMEOUT))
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
        self._ask = ask
        self._path = path

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._ask((*self._path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(self._path, (args, kwargs))

    def __reduce__(self) -> Any:
        raise TypeError("A trial cannot leave its task's process. Pass on the values that it suggests.")


def present_study() -> _Remote:
    """Return a proxy for the study, where an objective refers to it."""
    return _Remote(lambda *question: _asks[0](*question), ("study",))


@lru_cache(maxsize=1)
def _queue(name: str) -> Any:
    return import_module("distributed").Queue(name)


@cache
def _trial_class() -> type:
    """Make the class late, because the scheduler opens this module too, and need not have Optuna."""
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


def run(folder: str, packed: bytes, config: bytes) -> Any:
    """Run one job of a Hydra multirun. It is unpickled only here, because the scheduler need not have Hydra."""
    from hydra.core.plugins import Plugins
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobStatus, run_job, setup_globals

    if not os.path.isdir(folder):
        raise InputError(f"{os.uname().nodename} has no {folder}. Start the multirun in a folder that all hosts share.")
    state, context, function = residents.runner.open(packed)
    Plugins.instance()  # First, or plugins would store their options again in the state that has them.
    Singleton.set_state(state)
    setup_globals()
    ended = run_job(
        hydra_context=context,
        task_function=function,
        config=pickle.loads(config),
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    if ended.status is JobStatus.FAILED:
        raise ended._return_value  # Or retries and grow_on_oom would take it for a success.
    return ended
