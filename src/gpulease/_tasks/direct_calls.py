"""What a task that is called directly leaves in its script's globals. Later submissions go without it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from weakref import WeakSet

from gpulease._child.pickling import is_imported
from gpulease._tasks.stores import stores_of

UNSET = object()
_CONTAINERS = (dict, list, set)
_LONGEST_WATCHED = 1000


class _Change(NamedTuple):
    before: object
    after: object  # As `_state` gives it, so that the model is not kept alive


_changes: dict[tuple[int, str], _Change] = {}  # By namespace and name
_called: WeakSet[Any] = WeakSet()


@contextmanager
def noting_what_it_keeps(function: object) -> Iterator[None]:
    places = [(owner, name) for owner, name in stores_of(function).places if not is_imported(owner)]
    earlier = values_before(places)
    watched = {(id(owner.__globals__), name): owner.__globals__ for owner, name in places}
    before = {key: (_state(value := each.get(key[1], UNSET)), _copy(value)) for key, each in watched.items()}
    with suppress(TypeError):  # It takes no weak reference, or has no hash.
        _called.add(function)
    try:
        yield
    finally:
        for key, (state, value) in before.items():
            if (now := _state(watched[key].get(key[1], UNSET))) != state:
                _changes[key] = _Change(earlier.get(key, value), now)


def values_before(places: Iterable[tuple[Any, str]]) -> dict[tuple[int, str], object]:
    """For those of these globals that are as a direct call left them. What the user has set since is meant."""
    values = {}
    for owner, name in places if _changes else ():
        key = id(owner.__globals__), name
        if key in _changes and _changes[key].after == _state(owner.__globals__.get(name, UNSET)):
            values[key] = _changes[key].before
    return values


def was_called(function: object) -> bool:
    with suppress(TypeError):
        return function in _called
    return False


def _is_watched_container(value: Any) -> bool:
    return isinstance(value, _CONTAINERS) and len(value) <= _LONGEST_WATCHED


def _copy(value: Any) -> object:
    return value.copy() if _is_watched_container(value) else value


def _state(value: Any) -> object:
    if not _is_watched_container(value):
        return id(value), type(value)
    return id(value), tuple(map(id, value)), tuple(map(id, value.values() if isinstance(value, dict) else ()))
