"""What a task that is called directly leaves in its script's globals. Its later submissions go without that."""

import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from gpulease._child.pickling import Pickler, is_imported
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.units import format_size
from gpulease._tasks.stores import Stores, stores_of

UNSET = object()
_LONGEST_WATCHED = 1000
_SLOW_TO_READ = 10**8  # Bytes

Place = tuple[int, str]  # The id of a namespace, and a name in it


class _Change(NamedTuple):
    before: dict[Place, object]
    after: int | None  # A checksum, so that the model is not kept alive


_changes: WeakKeyDictionary[Any, _Change] = WeakKeyDictionary()  # By function


@contextmanager
def noting_what_it_keeps(function: object) -> Iterator[None]:
    stores = stores_of(function)
    before = {place: (_outline(value), _copy(value)) for place, value in _values(stores).items()}
    try:
        yield
    finally:
        with suppress(TypeError):  # It takes no weak reference, or has no hash.
            earlier, now = _changes.setdefault(function, _Change({}, None)), _values(stores)
            changed = {place: value for place, (outline, value) in before.items() if _outline(now[place]) != outline}
            if changed and not earlier.before:  # After a second change, the user may have had a hand in it.
                _changes[function] = _Change(changed, _checksum(now).value)


def values_before(function: object, stores: Stores, name: str) -> dict[Place, object]:
    """Nothing unless all is just as the direct call left it: the user may have set a model since, or trained it."""
    if not was_called(function) or not (change := _changes[function]).before:
        return {}
    now = _checksum(_values(stores))
    if now.value != change.after:
        return {}
    if now.size > _SLOW_TO_READ:
        warnings.warn(
            f"Each submission of {name} reads the {format_size(now.size)} that a direct call left in its globals, to "
            "see whether you have changed them. To save that time, submit many calls at once with client.map, or load "
            "the model in a gpulease.resident or behind functools.cache.",
            GPULeaseWarning,
            stacklevel=2,
        )
    return change.before


def was_called(function: object) -> bool:
    with suppress(TypeError):
        return function in _changes
    return False


def _values(stores: Stores) -> dict[Place, object]:
    by_value = ((owner.__globals__, name) for owner, name in stores.places if not is_imported(owner))
    return {(id(namespace), name): namespace.get(name, UNSET) for namespace, name in by_value}


def _is_watched_container(value: Any) -> bool:
    return isinstance(value, dict | list | set) and len(value) <= _LONGEST_WATCHED


def _copy(value: Any) -> object:
    return value.copy() if _is_watched_container(value) else value


def _outline(value: Any) -> object:
    if not _is_watched_container(value):
        return id(value)
    return id(value), tuple(map(id, value)), tuple(map(id, value.values() if isinstance(value, dict) else ()))


class _Checksum:
    value = size = 0

    def write(self, data: Any) -> None:
        raw = data.raw() if hasattr(data, "raw") else data
        self.value, self.size = zlib.crc32(raw, self.value), self.size + len(raw)


def _checksum(values: dict[Place, object]) -> _Checksum:
    checksum = _Checksum()
    try:
        pickler = Pickler(checksum, protocol=5)
        pickler.to_host = True
        pickler.dump(list(values.values()))
    except Exception:  # Then it could not travel in any case.
        checksum.value = hash(tuple(map(_outline, values.values())))
    return checksum
