"""Pickling a task's function, or a resident's class, so that only the process that calls it imports what it needs."""

import functools
import hashlib
import io
import pickle
import types
import warnings
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from gpulease._child import sources
from gpulease._child.models import SharingCall
from gpulease._child.pickling import CACHED, Pickler, is_imported, named_as
from gpulease._child.tensors import Unpickled
from gpulease._model.errors import GPULeaseWarning, TransferError
from gpulease._model.leased import ModelKind, ModelSpec
from gpulease._model.units import format_size
from gpulease._tasks import direct_calls
from gpulease._tasks.direct_calls import Place
from gpulease._tasks.stores import Wrapper, stores_of

_LARGE = 10**6

edited_modules = sources.Imports().edits


def digest(*parts: bytes) -> str:
    return hashlib.blake2b(b"".join(parts), digest_size=12).hexdigest()


def pack_function(function: Any, name: str) -> tuple[bytes, ModelSpec | None]:
    """With the model that its code shows, if it shows one."""
    stores = stores_of(function)
    as_before = direct_calls.values_before(function, stores, name)
    if stores.shared:
        by_value = [(owner, variable) for owner, variable in stores.places if not is_imported(owner)]
        model = digest(pack((stores.shared, [variable for _, variable in by_value]), name, as_before))
        packed = pack(SharingCall(function, model, by_value) if by_value else function, name, as_before)
    else:
        packed = pack(function, name, as_before)
        model = digest(packed) if stores.loaders else ""
    if stores.places or direct_calls.was_called(function):
        warn_if_large(packed, name)
    label = " and ".join(stores.loaders) if stores.shared else name
    return packed, ModelSpec(model, label, ModelKind.LOADER) if model else None


def warn_if_large(packed: bytes, name: str) -> None:
    if len(packed) > _LARGE:
        warnings.warn(
            f"Each submission of {name} carries {format_size(len(packed))} of what it refers to. If that is a model "
            "that was loaded in this process, clear what holds it before you submit.",
            GPULeaseWarning,
            stacklevel=1,
        )


def pack(value: object, name: str, as_before: Mapping[Place, object] | None = None) -> bytes:
    """`as_before` has the values to send in place of some globals."""
    stream = io.BytesIO()
    pickler = _FunctionPickler(stream, as_before or {})
    try:
        pickler.dump(value)
    except Exception as error:
        raise TransferError(
            f"The task {name} cannot be pickled: {error!r}. "
            "Create that object inside the function, not in its globals or closure."
        ) from error
    packed = stream.getvalue()
    # The checksums of the user's modules make an edited function another one.
    return pickle.dumps(Unpickled(sources.load_checked, packed, pickler.checksums)) if pickler.checksums else packed


class _FunctionPickler(Pickler):
    def __init__(self, stream: io.BytesIO, as_before: Mapping[Place, object]) -> None:
        super().__init__(stream, protocol=5)
        self.checksums: dict[str, int] = {}
        self._as_before = as_before

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Wrapper):
            return value._reduce_within_a_task()
        if isinstance(value, types.FunctionType | type | CACHED) and is_imported(value):
            module = value.__module__
            if module not in self.checksums and (checksum := sources.checksum(module)) is not None:
                self.checksums[module] = checksum
            # Its name now means the task. Pickled by value, it would lose touch with its module's globals.
            if isinstance(found := named_as(value), Wrapper) and found._unwrap() is value:
                return _import_decorated, (module, value.__qualname__)
        reduced = super().reducer_override(value)
        if self._as_before and isinstance(value, types.FunctionType) and reduced is not NotImplemented:
            named = reduced[2][1]["__globals__"]  # cloudpickle's own copy of those that it uses
            for (namespace, name), before in self._as_before.items():
                if namespace == id(value.__globals__) and name in named:
                    if before is direct_calls.UNSET:
                        del named[name]
                    else:
                        named[name] = before
        return reduced


def _import_decorated(module: str, qualname: str) -> object:
    found: Any = functools.reduce(getattr, qualname.split("."), import_module(module))
    return found._unwrap() if isinstance(found, Wrapper) else found
