"""Noticing in a runner what a call has done to a variable."""

from collections.abc import Iterator, MutableMapping, MutableSequence, MutableSet
from enum import Enum, auto
from typing import Any

from gpulease._host.child.state.summary import Summary, summarise
from gpulease._host.child.state.variables import (
    ABSENT,
    SCALARS,
    Variable,
    is_constant,
    is_empty,
    is_submodule,
    namespace_of,
    variables_in,
)

_COLLECTIONS = (MutableMapping, MutableSequence, MutableSet)


class Filling(Enum):
    LOADED = auto()  # It has its first value, or a further key.
    GREW = auto()  # It is a list or a set, and had content before.
    REPLACED = auto()


class Watch:
    """A variable with the value that calls start from."""

    def __init__(self, variable: Variable, limit: int | None = None, *, with_cells: bool = True) -> None:
        """Past `limit` bytes, a change inside its value goes unseen."""
        self.variable, self.value, self._with_cells = variable, variable.get(), with_cells
        self.summary: Summary | None = None
        if not is_constant(self.value):
            self.summary = summarise(self.value, limit, with_cells=with_cells)

    def has_changed(self) -> bool:
        now = self.variable.get()
        if now is self.value and not self.summary:
            return False
        if not (self.summary and self.summary.is_whole):
            is_equal = type(now) is type(self.value) and type(now) in SCALARS and now == self.value
            return now is not self.value and not is_equal
        return summarise(now, with_cells=self._with_cells).checksum != self.summary.checksum


class LazyWatch:
    """A variable that starts as None or empty. What a call puts there may be a load, and stay."""

    def __init__(self, variable: Variable, start: object) -> None:
        self.variable, self._at_first = variable, start
        self._seen, self._length = start, 0

    @property
    def is_added(self) -> bool:
        """Its name was not there at first, as with `if "model" not in globals()`."""
        return self._at_first is ABSENT

    @property
    def is_filled(self) -> bool:
        return not is_empty(self.variable.get())

    def outline(self) -> int:
        value = self.variable.get()
        return id(value) + _length(value)

    def look(self) -> Filling | None:
        """What has happened to it since the last look."""
        value, before, length = self.variable.get(), self._seen, self._length
        if value is None and before is None:
            return None
        self._seen, self._length = value, _length(value)
        if (value is before and self._length == length) or is_empty(value):
            return None
        if value is not before:
            return Filling.LOADED if is_empty(before) and not length else Filling.REPLACED
        return Filling.GREW if length and not hasattr(value, "keys") else Filling.LOADED

    def adopt(self, earlier: "LazyWatch", value: object) -> None:
        """Go on with what an earlier copy of the variable was filled with."""
        self._at_first, self._seen, self._length = earlier._at_first, earlier._seen, earlier._length
        self.variable.set(value)

    def empty(self) -> None:
        if not (is_constant(self._at_first) or self.is_added):
            self._at_first.clear()  # type: ignore[attr-defined]
        self.variable.set(self._at_first)
        self._seen, self._length = self._at_first, 0


def _length(value: Any) -> int:
    return len(value) if issubclass(type(value), _COLLECTIONS) else 0


class Namespaces:
    """Notices the names that calls add to globals, classes and functions."""

    def __init__(self) -> None:
        self._owners: list[tuple[Any, str, str, set[str]]] = []
        self._namespaces: list[Any] = []
        self._size = 0

    def add(self, owner: Any, module: str, prefix: str) -> None:
        namespace = namespace_of(owner)
        self._owners.append((owner, module, prefix, set(namespace)))
        self._namespaces.append(namespace)
        self._size += len(namespace)

    def new_variables(self) -> Iterator[Variable]:
        if (size := sum(map(len, self._namespaces))) == self._size:
            return
        self._size = size
        for owner, module, prefix, known in self._owners:
            new = [each for each in variables_in(owner, module, prefix) if each.name not in known]
            known.update(each.name for each in new)
            yield from (each for each in new if not is_submodule(each))
