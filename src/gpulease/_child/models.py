"""What stays loaded in a runner: its functions with their globals, and the instances of residents."""

import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

from cachetools import LRUCache

from gpulease._model.errors import TaskCrashedError, TransferError


@dataclass
class Loads:
    """The constructors that the present call has run. The runner sets `under_timeout`."""

    under_timeout: Callable[[float], AbstractContextManager[object]] = nullcontext
    seconds: float = 0
    error: BaseException | None = None


loads = Loads()
residents: dict[str, object] = {}  # By model
_one_at_a_time = threading.RLock()
_begun: list[str] = []


@lru_cache(maxsize=16)
def load_function(packed: bytes) -> Callable[..., Any]:
    """Cached, so that a function from a script or notebook keeps its globals between calls."""
    return pickle.loads(packed)  # type: ignore[no-any-return]


class Recipe(NamedTuple):
    """How to make a resident's instance. Opening it may import a framework, so that is part of the load."""

    id: str
    name: str
    packed_class: bytes
    packed_arguments: bytes
    timeout: float
    replicas: int
    methods: frozenset[str]

    def packed(self) -> "Recipe":
        return self

    def instance(self) -> object:
        with _one_at_a_time:
            if self.id not in residents:
                residents[self.id] = self._build() if _begun else self._load()  # One constructor may call another's.
            return residents[self.id]

    def _load(self) -> object:
        began = time.monotonic()
        _begun.append(self.id)
        try:
            with loads.under_timeout(self.timeout):
                return self._build()
        except SystemExit as request:
            loads.error = TaskCrashedError(f"{self.name} called sys.exit({request.code!r}) while it loaded.")
            raise loads.error.with_traceback(request.__traceback__) from None
        except Exception as error:
            error.add_note(f"gpulease: raised while loading {self.name}.")
            loads.error = error
            raise
        finally:
            _begun.clear()
            loads.seconds += time.monotonic() - began

    def _build(self) -> object:
        try:
            kind, (args, kwargs) = pickle.loads(self.packed_class), pickle.loads(self.packed_arguments)
        except Exception as error:
            raise TransferError(
                f"{self.name} could not be unpickled on {socket.gethostname()}: {error!r}. "
                f"All that it uses must be importable by {sys.executable}."
            ) from error
        return construct(kind, args, kwargs)


def construct(kind: type, args: Sequence[object], kwargs: dict[str, object]) -> object:
    try:
        return kind(*args, **kwargs)
    except TypeError as error:
        if "super()" in str(error) and "ResidentClass" in str(error):
            error.add_note("gpulease: in a resident, write super() with no arguments.")
        raise


class SharingCall:
    """A function of a script that shares its model with others. Each comes with globals of its own, so those
    that hold the model are handed from one to the next."""

    _latest: ClassVar[LRUCache[str, "SharingCall"]] = LRUCache(16)  # By model

    def __init__(self, function: Callable[..., Any], model: str, stores: Sequence[tuple[Any, str]]) -> None:
        """Each of the `stores` is a function, and the name of one of its globals."""
        self._function, self._model, self._stores = function, model, stores

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        latest, self._latest[self._model] = self._latest.get(self._model, self), self
        if latest is not self:
            for (ours, name), (theirs, _) in zip(self._stores, latest._stores, strict=True):
                if name in theirs.__globals__:
                    ours.__globals__[name] = theirs.__globals__[name]
        return self._function(*args, **kwargs)
