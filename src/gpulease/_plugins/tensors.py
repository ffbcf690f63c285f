"""Sending PyTorch's tensors between workers and clients as they are. This uses Dask's private parts.

Dask's own way goes through NumPy, which knows neither bfloat16, fp8 nor sparse tensors, and it unties tied weights.
"""

from __future__ import annotations

import functools
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

from gpulease._runner import pickling

_serialize: Any = import_module("distributed.protocol.serialize")  # A function of the same name hides it.
_PACKAGES = ("torch", "torchvision")


@functools.cache
def send_tensors_whole() -> None:
    dispatcher = _serialize.dask_serialize
    dispatch = dispatcher.dispatch

    def dispatch_others(kind: type) -> Any:
        if any(base.__module__.partition(".")[0] in _PACKAGES for base in kind.__mro__):
            raise TypeError(f"{kind} is pickled")  # Then Dask also keeps a dict of tensors in one piece.
        return dispatch(kind)

    dispatcher.dispatch = dispatch_others
    _serialize.register_serialization_family("pickle", _dumps, _serialize.pickle_loads)


def _dumps(value: object, context: Any = None) -> Any:
    if "torch" in sys.modules:
        with suppress(Exception):  # Dask knows how to pickle a few more things, and how to report the rest.
            frames = [memoryview(frame) for frame in pickling.dump(value)[0]]
            return {"serializer": "pickle", "writeable": tuple(not each.readonly for each in frames[1:])}, frames
    return _serialize.pickle_dumps(value, context)
