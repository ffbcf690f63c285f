"""Sending PyTorch's tensors between workers and clients as they are.

Dask's own way goes through NumPy, which knows neither bfloat16, fp8 nor sparse tensors, and it unties tied weights.
"""

import sys
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from gpulease._dask.private.patches import Patches, SharedPatches
from gpulease._host.child import pickling

_serialize: Any = import_module("distributed.protocol.serialize")  # A function of the same name hides it.
_PACKAGES = ("torch", "torchvision")

scattering = ContextVar("gpulease_scattering", default=False)  # In a client, to a cluster that has gpulease


@SharedPatches
def when_scattering(patches: Patches) -> None:
    dispatch, (_, loads, _) = _serialize.dask_serialize.dispatch, _serialize.families["pickle"]

    def dispatch_others(kind: type) -> Any:
        if _applies() and any(base.__module__.partition(".")[0] in _PACKAGES for base in kind.__mro__):
            raise TypeError(f"{kind} is pickled")  # Then Dask also keeps a dict of tensors in one piece.
        return dispatch(kind)

    patches.replace(_serialize.dask_serialize, "dispatch", dispatch_others)
    patches.update(_serialize.families, {"pickle": (_dumps, loads, True)})


@SharedPatches
def always(patches: Patches) -> None:
    """For a process that has an agent."""
    patches.enter_context(when_scattering.held_by(""))


def _applies() -> bool:
    return bool(always.clusters) or scattering.get()


def _dumps(value: object, context: Any = None) -> Any:
    if "torch" in sys.modules and _applies():
        with suppress(Exception):  # Dask knows how to pickle a few more things, and how to report the rest.
            frames = [memoryview(frame) for frame in pickling.dump(value)[0]]
            return {"serializer": "pickle", "writeable": tuple(not each.readonly for each in frames[1:])}, frames
    return _serialize.pickle_dumps(value, context)
