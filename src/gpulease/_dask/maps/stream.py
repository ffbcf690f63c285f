"""The way of a map's items: from the iterables, past the stored results, through the stages, and to the consumer."""

import math
import queue
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from gpulease._dask.maps.progress import ProgressBar
from gpulease._dask.maps.stage import Call, Ended, Item, Stage, mark_error
from gpulease._dask.maps.store import ResultStore
from gpulease._dask.private.in_lease import waiting_for
from gpulease._model.errors import GPULeaseError

_READ_FOR = 0.03  # Seconds. Items may come slowly, and results and failures must not wait for them.
_YIELD_FOR = 0.01
_LONGEST_WAIT = 0.1
_MOST_UNREAD = 32 << 20  # Bytes of results that wait for the consumer
_MOST_HELD = 256 << 20  # Bytes of results that wait for an earlier one
_OVERHEAD = 500  # Bytes for each of those


@dataclass
class _Group:
    """The items of one call, while they are being prepared."""

    missing: int
    items: list[Item] = field(default_factory=list)


@dataclass(eq=False)
class Stream:
    """A map that is under way. It advances only in its consumer's thread, where the iterables may have to be read."""

    rows: Iterator[tuple[Any, ...]]
    calls: Stage
    preparation: Stage | None
    store: ResultStore | None
    bar: ProgressBar
    news: queue.SimpleQueue[None]  # An `Event` that is interrupted may keep its lock.
    batch_size: int
    is_ordered: bool
    is_list: bool  # Nobody sees a result before the end.

    def __post_init__(self) -> None:
        self._stages = [stage for stage in (self.preparation, self.calls) if stage]
        self._read = 0  # Items
        self._unfinished = 0
        self._is_exhausted = False
        self._groups: dict[Item, _Group] = {}
        self._next = 0  # The index that is due, if it is ordered
        self._held: dict[int, tuple[Any, int]] = {}
        self._held_size = 0
        self._unread: deque[tuple[int, Any, int]] = deque()
        self._unread_size = 0
        self._end: float = math.inf  # No item from this one on is wanted any more...
        self._error: BaseException | None = None  # ...because of this.

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        while self._unread or not self._is_over():
            if self._unread:
                self._advance()
            else:
                self._wait()
            until = time.monotonic() + _YIELD_FOR
            while self._unread:
                index, value, size = self._unread.popleft()
                self._unread_size -= size
                yield index, value
                if time.monotonic() > until:
                    break
        if self._error:
            raise self._error

    def _advance(self) -> bool:
        """Take in results, read items and start calls. Return whether there was anything to do."""
        for _ in range(self.news.qsize()):
            self.news.get()
        has_moved = self._collect()
        has_moved |= self._read_more()
        for stage in self._stages:
            has_moved |= stage.send()
            has_moved |= self._collect()
        self.bar.redraw()
        return has_moved

    def _wait(self) -> None:
        with waiting_for([future for stage in self._stages for future in stage.futures()]):
            while not self._advance():
                with suppress(queue.Empty):
                    self.news.get(timeout=_LONGEST_WAIT)

    def _is_over(self) -> bool:
        if self._end == math.inf:
            return self._is_exhausted and not self._unfinished
        return not self.is_ordered or self._next >= self._end

    # Reading

    def _read_more(self) -> bool:
        before = self._read
        until = time.monotonic() + _READ_FOR
        while self._wants_items() and time.monotonic() < until:
            if items := self._read_call():
                self._start(items)
        return self._read > before or self._is_over()

    def _wants_items(self) -> bool:
        return (
            not self._is_exhausted
            and self._held_size < _MOST_HELD
            and self._unread_size < _MOST_UNREAD
            and len(self._unread) < self.calls.most_unread()
            and self.calls.has_room()
            and (not self.preparation or self.preparation.has_room())
        )

    def _read_call(self) -> list[Item]:
        """Read the items of one call, and return those that need it.

        Stored and bad items count too, so that a resumed map has the same batches as one that ran through.
        """
        items = []
        for _ in range(self.batch_size):
            try:
                row = next(self.rows, None)
            except Exception as error:
                if self.is_list:
                    raise
                self._error = self._error or error  # As in a loop, it comes after the results so far.
                row = None
            if row is None or self._is_exhausted:
                self._is_exhausted = True
                break
            item = Item(self._read, row)
            self._read += 1
            self._unfinished += 1
            if self._needs_call(item):
                items.append(item)
        return items

    def _needs_call(self, item: Item) -> bool:
        if self.store:
            item.receipt, found = self.store.look_up(item.arguments, item.index)
            if found:
                self.bar.stored += 1
                self._finish(Ended(item, *found))
                return False
        try:
            self._stages[0].pack(item)
        except GPULeaseError as error:
            mark_error(error, self._stages[0].calling.name, item.index, item.index)
            self._finish(Ended(item, error, has_failed=True))
            return False
        return True

    def _start(self, items: list[Item]) -> None:
        if items[0].index >= self._end:
            return
        if not self.preparation:
            self.calls.add(Call(items))
            return
        group = _Group(len(items))
        for item in items:
            self._groups[item] = group
            self.preparation.add(Call([item]))

    # Results

    def _collect(self) -> bool:
        prepared = self.preparation.collect() if self.preparation else []
        for each in prepared:
            self._pass_on(each)
        ended = self.calls.collect()
        if self.store:
            for stage in self._stages:
                while stage.dependencies:
                    self.store.note(stage.dependencies.pop())
            self.store.save([each for each in ended if not each.has_failed])
        for each in ended:
            self._finish(each)
        while self.calls.starved:
            self._start(self.calls.starved.pop().items)
        return bool(prepared or ended)

    def _pass_on(self, prepared: Ended) -> None:
        group = self._groups.pop(prepared.item)
        group.missing -= 1
        if prepared.has_failed:
            self._finish(prepared)
        else:
            group.items.append(prepared.item)
        if group.items and not group.missing and group.items[0].index < self._end:
            self.calls.add(Call(sorted(group.items, key=lambda item: item.index)))

    def _finish(self, ended: Ended) -> None:
        index = ended.item.index
        self._unfinished -= 1
        self.bar.done += 1
        self.bar.failed += ended.has_failed
        if ended.has_failed and (ended.ends_the_map or not self.calls.calling.survives_errors):
            self._end_at(index - index % self.batch_size, ended.value)
            return
        size = ended.size + _OVERHEAD
        if not self.is_ordered:
            self._offer(index, ended.value, size)
            return
        self._held[index] = ended.value, size
        self._held_size += size
        while self._next in self._held and self._next < self._end:
            value, size = self._held.pop(self._next)
            self._held_size -= size
            self._offer(self._next, value, size)
            self._next += 1

    def _offer(self, index: int, value: Any, size: int) -> None:
        self._unread.append((index, value, size))
        self._unread_size += size

    def _end_at(self, index: int, error: BaseException) -> None:
        """End the map with this error. If it is ordered, the items before that one still give their results."""
        if index < self._end:
            self._end = index
            self._error = error
            self._is_exhausted = True
            for stage in self._stages:
                stage.drop_from(index if self.is_ordered else 0)
