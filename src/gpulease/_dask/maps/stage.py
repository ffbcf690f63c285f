"""What a map needs of whoever makes its calls: those of its function, or those of its `prepare`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpulease._host.child.batch import Calling
from gpulease._host.child.state.dependencies import Dependencies
from gpulease._host.child.state.file_marks import Marks
from gpulease._model.errors import InputError


class Receipt(NamedTuple):
    """Where an item's result belongs."""

    item: bytes
    repeat: int  # How many earlier items are equal to it. Each has a result of its own, as in a loop.
    texts: list[str]  # That may name files
    changed_at: dict[str, int]  # When each of those had last changed, before the call


@dataclass(slots=True, eq=False)
class Item:
    index: int
    arguments: Any  # As `Stage.pack` has left them
    size: int = 0  # Of what its next call is sent
    for_dask: Sequence[Any] = ()  # The futures and tasks in its arguments
    prepared: Any = None
    kept_by: Any = None  # The future that keeps that on its worker
    receipt: Receipt | None = None
    reads: tuple[Marks, ...] = ()  # What its calls have read. The items of one call share the same object.


@dataclass(slots=True, eq=False)
class Call:
    items: list[Item]  # One, but for `batch_size`
    is_alone: bool = False  # It shares its lease with no other call.
    size: int = field(init=False)  # Of its items

    def __post_init__(self) -> None:
        self.size = sum(item.size for item in self.items)

    @property
    def index(self) -> int:
        return self.items[0].index


class Ended(NamedTuple):
    item: Item
    value: Any  # Its result or its exception. For `prepare`, a result is in `item.prepared`.
    size: int = 0
    has_failed: bool = False
    ends_the_map: bool = False  # The failure is not the item's own.


class Stage:
    """The calls of one function. Nothing here runs in the background, but for the calls themselves."""

    def __init__(self, calling: Calling) -> None:
        self.calling = calling
        self.starved: list[Call] = []  # Those whose items must be prepared again
        self.dependencies: list[Dependencies] = []  # Until the store has taken them
        self._ended: list[Ended] = []
        self._waiting: deque[Call] = deque()
        self._waiting_size = 0

    def pack(self, item: Item) -> None:
        """Take a copy of the item's arguments, as far as its call needs one. Raises if that is impossible."""

    def has_room(self) -> bool:
        raise NotImplementedError

    def most_unread(self) -> int:
        """Return how many results may wait for the consumer before no further item is read."""
        return 1

    def add(self, call: Call) -> None:
        self._waiting.append(call)
        self._waiting_size += call.size

    def send(self) -> bool:
        """Start the calls that were added, as far as there is room. Return whether there were any."""
        raise NotImplementedError

    def collect(self) -> list[Ended]:
        """Return the items that have ended since the last time."""
        ended, self._ended = self._ended, []
        return ended

    def futures(self) -> Iterable[object]:
        return ()

    def drop_from(self, index: int) -> None:
        """Cancel the calls for the items from this one on."""
        self._waiting = deque(call for call in self._waiting if call.index < index)
        self._waiting_size = sum(call.size for call in self._waiting)

    def _next_call(self) -> Call:
        self._waiting_size -= self._waiting[0].size
        return self._waiting.popleft()

    def _note_reads(self, call: Call, reads: Marks) -> None:
        for item in call.items:
            item.reads += (reads,)

    def _succeed(self, call: Call, value: Any, size: int) -> None:
        if not self.calling.takes_lists:
            self._ended.append(Ended(call.items[0], value, size))
            return
        try:
            results = self._one_for_each(value, len(call.items))
        except InputError as error:
            self._fail(call, error, is_own=False)
        else:
            pairs = zip(call.items, results, strict=True)
            self._ended += (Ended(item, result, size // len(results)) for item, result in pairs)

    def _one_for_each(self, value: Any, count: int) -> list[Any]:
        problem = f"a {type(value).__name__}"
        # Those have a length too, and iterating over them gives keys, characters or the names of columns.
        if not isinstance(value, Mapping | Set | str | bytes) and not hasattr(value, "columns"):
            try:
                results = list(value)
            except TypeError:
                results = []
            else:
                problem = f"{len(results):,}"
            if type(value) is tuple and count > 1 and all(_has_length(each, count) for each in value):
                problem = "a tuple that may have one list for each kind of result: zip those, or make it a list"
            elif len(results) == count:
                return results
        raise InputError(
            f"With batch_size, {self.calling.name} must return one result for each item, as a list or an array. "
            f"For {count:,} it returned {problem}."
        )

    def _fail(self, call: Call, error: BaseException, *, is_own: bool = True, is_costly: bool = False) -> None:
        """Note a call's failure. If errors are returned, one of several items is split, to find the bad item.

        What is no item's own fault ends the map: a constructor that fails, a request that nothing fits, a lost cluster.
        """
        items = call.items
        if is_own and self.calling.survives_errors and len(items) > 1:
            # Halves need fewer calls, but the bad item would crash, or run into its timeout, in each round.
            step = 1 if is_costly else (len(items) + 1) // 2
            self._repeat([Call(items[at : at + step], call.is_alone) for at in range(0, len(items), step)])
            return
        if is_own:
            mark_error(error, self.calling.name, items[0].index, items[-1].index)
        self._ended.append(Ended(items[0], error, 0, has_failed=True, ends_the_map=not is_own))

    def _repeat(self, calls: list[Call]) -> None:
        """Put these before the calls that wait."""
        self._waiting.extendleft(reversed(calls))
        self._waiting_size += sum(call.size for call in calls)


def _has_length(value: object, length: int) -> bool:
    with suppress(TypeError):
        return not isinstance(value, str | bytes | Mapping) and len(value) == length  # type: ignore[arg-type]
    return False


def mark_error(error: BaseException, name: str, first: int, last: int) -> None:
    """Say which item an error is about. It goes through `vars`, because the exception's class may be frozen."""
    which = f"item {first}" if first == last else f"items {first} to {last}"
    note = f"gpulease.map: this was the call of {name} for {which}, counted from 0."
    vars(error).update(item_index=first, __notes__=[*getattr(error, "__notes__", ()), note])
