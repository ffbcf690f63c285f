"""The instances of residents in a runner, and the runner's part in opening and loading what tasks bring."""

import gc
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

from gpulease._host.child.state.loads import Loads
from gpulease._host.child.state.packing import unpack, unpickling_error
from gpulease._host.child.state.randomness import Seeds
from gpulease._model.errors import TaskCrashedError

LOAD_NOTE = "gpulease: raised while loading"


class Stopped(SystemExit):
    """Raised in a function that gets its stop signal, and has no handler for it."""

    __module__ = "gpulease"


@dataclass
class Runner:
    """Four hooks that a runner replaces, and facts about the constructors that its present call has run."""

    under_timeout: Callable[[float], AbstractContextManager[object]] = nullcontext
    open: Callable[[bytes], Any] = lambda packed: unpack(packed).value
    function: Callable[[bytes], Any] | None = None  # As `open`, but what a call changes in it is undone
    loads: Loads | None = None
    seconds: float = 0
    error: BaseException | None = None
    has_built: bool = False


class Copy(NamedTuple):
    name: str
    instance: Any
    seeds: dict[str, int]  # Of the streams that its constructor drew from

    def close(self) -> None:
        if callable(getattr(type(self.instance), "close", None)):
            self.instance.close()


runner = Runner()
copies: dict[str, Copy] = {}  # By model
_holders: dict[str, WeakSet[object]] = {}  # Of the copies whose residents were made in this process
_lock = threading.RLock()
_loading: list[str] = []


def call_packed(packed: bytes, leased: object, /, *args: Any, **kwargs: Any) -> Any:
    """Call a packed function. `leased` has the tasks that it calls, for the scheduler to see."""
    return (runner.function or runner.open)(packed)(*args, **kwargs)


class Recipe(NamedTuple):
    """How to make a resident's instance. Opening it may import a framework, so that is part of the load."""

    id: str
    name: str
    packed_class: bytes
    packed_arguments: bytes
    timeout: float
    replicas: int
    methods: frozenset[str]
    seeds: Seeds  # For its constructor, so that all copies are the same

    def packed(self) -> "Recipe":
        return self

    def contents(self) -> object:
        return type(copies[self.id].instance) if self.id in copies else None

    def class_and_arguments(self) -> tuple[object, object]:
        return unpack(self.packed_class).value, unpack(self.packed_arguments).value

    def instance(self) -> object:
        with _lock:
            if self.id in copies and not copies[self.id].seeds.items() <= self.seeds._asdict().items():
                _unload(self.id)  # It was made at random, from other seeds.
            if self.id not in copies:
                copies[self.id] = self._build() if _loading else self._load()  # One constructor may call another's.
            return copies[self.id].instance

    def instance_for(self, holder: object) -> object:
        """Return the instance for a resident that a task has made. Those that nothing holds go before another loads."""
        with _lock:
            if self.id not in copies:
                _close_unheld()
                _holders[self.id] = WeakSet()
            if self.id in _holders:
                _holders[self.id].add(holder)
            return self.instance()

    def _load(self) -> Copy:
        began = time.monotonic()
        _loading.append(self.id)
        try:
            with runner.under_timeout(self.timeout):
                return self._build()
        except Stopped:
            raise
        except SystemExit as request:
            runner.error = TaskCrashedError(f"{self.name} called sys.exit({request.code!r}) while it loaded.")
            raise runner.error.with_traceback(request.__traceback__) from None
        except Exception as error:
            error.add_note(f"{LOAD_NOTE} {self.name}.")
            runner.error = error
            raise
        finally:
            _loading.clear()
            runner.seconds += time.monotonic() - began

    def _build(self) -> Copy:
        try:
            kind = runner.open(self.packed_class)
            args, kwargs = runner.open(self.packed_arguments)
        except Exception as error:
            raise unpickling_error(self.name, error) from error
        runner.has_built = True
        load = runner.loads.loading(self.seeds, [*args, *kwargs.values()]) if runner.loads else nullcontext(set[str]())
        with load as drawn:
            instance = construct(kind, args, kwargs)
        return Copy(self.name, instance, {stream: getattr(self.seeds, stream) for stream in drawn})


Recipe.__module__ = "gpulease"


def _close_unheld() -> None:
    for model in [model for model, holders in _holders.items() if not holders]:
        del _holders[model]
        _unload(model)


def _unload(model: str) -> None:
    if model in copies:
        copies.pop(model).close()
        gc.collect()


def construct(kind: type, args: Sequence[object], kwargs: dict[str, object]) -> object:
    try:
        return kind(*args, **kwargs)
    except TypeError as error:
        if "super()" in str(error) and "ResidentClass" in str(error):
            error.add_note("gpulease: in a resident, write super() with no arguments.")
        raise
