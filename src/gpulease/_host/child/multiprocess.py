"""Letting `multiprocessing` in a task pickle the functions and classes of the user's script.

No child can import those, because the script is not the runner's `__main__`. So they go by value.
"""

import pickle
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


def pickle_script_by_value() -> None:
    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(_: object, value: object) -> Any:
    if isinstance(value, types.FunctionType | type) and (value.__module__ == "__main__" or "<" in value.__qualname__):
        return _load, (cloudpickle.dumps(value),)
    return NotImplemented


def _load(packed: bytes) -> Any:
    pickle_script_by_value()  # A spawned child may send such objects back.
    return pickle.loads(packed)
