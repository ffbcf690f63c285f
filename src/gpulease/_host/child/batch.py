"""Several calls of `gpulease.map` under one lease. Each has its own arguments, result, timeout and label."""

import functools
import io
import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

from gpulease._host.child import pickling, shell, wire
from gpulease._host.child.current import lease_hidden
from gpulease._host.child.failures import describe_error, drop_our_frames, pack_error
from gpulease._host.child.link import Link
from gpulease._host.child.state import residents
from gpulease._host.child.state.dependencies import Dependencies, imported_libraries
from gpulease._host.child.state.file_marks import Marks, marks_of_call, marks_of_reads
from gpulease._host.child.state.seeding import drawn_streams
from gpulease._host.child.wire import Buffer
from gpulease._model.lease import RESTARTS_VARIABLE

OPEN_FOR = 0.25  # Seconds. Calls that it has not begun by then go elsewhere, so that none waits behind a long one.
_SMALL_RESULT = 1 << 12  # Bytes
_MOST_LOADED_FILES = 200  # The earliest. More come from a cache of items, and not from a model.

Pickled = list[Any]  # Buffers
Dumped = tuple[list[Buffer], bool]  # As `pickling.dump` gives it

_values_of_futures: dict[Hashable, object] = {}  # For the present batch


class Invoke(Protocol):
    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], index: int, finish: Callable[[Any], Any] | None = None
    ) -> Dumped:
        """Call the task's function. `index` chooses its random streams, and `finish` gets its result first."""


def pickled(buffers: Sequence[Any]) -> Pickled:
    """Copy the buffers, because a generator or a function may fill the same array again."""
    return [bytearray(buffer) for buffer in buffers]


def size_of(buffers: Pickled) -> int:
    return len(buffers[0]) if len(buffers) == 1 else sum(map(len, buffers))


def value_of_future(key: Hashable) -> object:
    return _values_of_futures[key]


def as_results(returned: object) -> object:
    """Run a function with `batch_size` to its end, if it yields its results."""
    return list(returned) if isinstance(returned, Iterator) else returned


class Kept(NamedTuple):
    """A result of `prepare` that has stayed on its worker."""

    key: Hashable  # Of its batch
    position: int
    size: int


class Calling(NamedTuple):
    """How one map calls its function, or its `prepare`."""

    name: str
    survives_errors: bool = False
    takes_lists: bool = False
    takes_prepared: bool = False  # Then an item is one value, and else a tuple of arguments.
    is_preparation: bool = False
    notes_reads: bool = False

    def arguments_for(self, items: list[Any]) -> tuple[Any, ...]:
        rows = [(each,) for each in items] if self.takes_prepared else items
        return tuple(map(list, zip(*rows, strict=True))) if self.takes_lists else rows[0]


@dataclass
class BatchResult:
    results: list[Pickled | Kept] = field(default_factory=list)  # Of its first calls. Empty if it could not be saved.
    failed: set[int] = field(default_factory=set)  # The positions of those that are exceptions
    reads: dict[int, Marks] = field(default_factory=dict)  # The files of each call, by position, for `resume`
    dependencies: Dependencies | None = None  # For `resume`
    seconds: float = 0
    restarts: int = 0  # If it has made no call, because an earlier try was cut short
    lacks_items: bool = False  # If it has made no call, because what was prepared for it went with a worker

    @classmethod
    def rescued_from(cls, saved: bytes) -> Self:
        """Return what a batch had finished when its process ended."""
        done = cls()
        stream = io.BytesIO(saved)
        while stream.tell() < len(saved):
            done.add(*pickle.load(stream))
        return done

    def __sizeof__(self) -> int:
        return sum(size_of(each) for each in self.results if isinstance(each, list))

    def add(self, result: Pickled, has_failed: bool, reads: Marks) -> None:
        if reads:
            self.reads[len(self.results)] = reads
        if has_failed:
            self.failed.add(len(self.results))
        self.results.append(result)


def without_large_results(batch: BatchResult, key: Hashable) -> BatchResult:
    """Return what the client needs to know of a batch that `prepare` has made."""
    results = list(batch.results)
    for position, result in enumerate(results):
        if isinstance(result, list) and position not in batch.failed and size_of(result) > _SMALL_RESULT:
            results[position] = Kept(key, position, size_of(result))
    return replace(batch, results=results)


class Caller:
    """An object that, as a task's first argument, is given the function to call.

    The scheduler thus sees the user's own task, with its request and its model.
    """

    def call(self, invoke: Invoke, link: Link, /, *others: Any) -> Dumped:
        raise NotImplementedError


@dataclass
class Batch(Caller):
    calling: Calling
    calls: list[tuple[int, list[Any]]]  # Each with the index of its first item, and its items, `Pickled` or `Kept`
    keys: Sequence[Hashable] = ()  # Of the futures whose values are the task's next arguments
    bound: Pickled | None = None  # The arguments and keywords of a partial that holds futures
    earlier_tries: int = 0  # Of its one call, in another batch

    def with_prepared(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """Return the task's arguments, with only its own part of what was prepared. The worker calls this."""
        if not self.keys and len(self.calls) > 1:  # Their items are small.
            return (self,)
        by_key = dict(zip(self.keys, values, strict=False))
        try:
            calls = [(index, [_fetched(each, by_key) for each in items]) for index, items in self.calls]
        except IndexError:  # Dask has run their batch again, which made fewer calls.
            calls = []
        of_user = {key: value for key, value in by_key.items() if not isinstance(value, BatchResult)}
        return replace(self, calls=calls, keys=list(of_user)), *of_user.values()

    def call(self, invoke: Invoke, link: Link, /, *others: Any) -> Dumped:
        restarts = int(os.environ[RESTARTS_VARIABLE])
        if not self.calls:
            return pickling.dump_result(BatchResult(lacks_items=True))
        if restarts and len(self.calls) > 1:  # Some of its calls may have gone elsewhere since.
            return pickling.dump_result(BatchResult(restarts=restarts))
        if self.earlier_tries:
            os.environ[RESTARTS_VARIABLE] = str(restarts + self.earlier_tries)
        _values_of_futures.update(zip(self.keys, others, strict=True))
        try:
            with lease_hidden() if self.calling.is_preparation else nullcontext():
                done = self._call_each(invoke, link)
        finally:
            _values_of_futures.clear()
        if self.calling.is_preparation:
            done.results = [_uncopied(each) for each in done.results if isinstance(each, list)]
        return pickling.dump_result(done)

    def _call_each(self, invoke: Invoke, link: Link) -> BatchResult:
        began = time.monotonic()
        done = BatchResult()
        drawn: set[str] = set()
        link.begin_batch(began + OPEN_FOR)
        for position, (index, items) in enumerate(self.calls):
            link.begin_item(position)  # Before the look at the clock, so that the keeper's count is never short
            if position and time.monotonic() >= began + OPEN_FOR:
                break
            if position:
                for stream in (sys.stdout, sys.stderr):
                    stream.flush()
                link.flush_output()
            link.label_output(f"[{self.calling.name}-{index}] ".encode())
            marks: Marks = {}
            result, has_failed = self._call(invoke, index, items, marks, drawn)
            done.add(result, has_failed, marks)
            if position + 1 == len(self.calls) or link.is_stopping():
                break
            if has_failed and not self.calling.survives_errors:
                break
            size = size_of(result)
            if self.calling.is_preparation and not has_failed and size > _SMALL_RESULT:
                result = []  # It is quicker to prepare it again after a crash.
            if (result and size > link.ROOM) or not link.save_result(pickle.dumps((result, has_failed, marks), 5)):
                break  # The next call might crash, and take this result with it.
        done.seconds = time.monotonic() - began
        if self.calling.notes_reads:
            done.dependencies = _dependencies(drawn)
        return done

    def _call(
        self, invoke: Invoke, index: int, items: list[Pickled], marks: Marks, drawn: set[str]
    ) -> tuple[Pickled, bool]:
        """Return the call's result or exception, and whether it has failed. It adds its files and random streams."""

        def finish(result: object) -> object:
            if self.calling.takes_lists:
                result = as_results(result)
            if self.calling.notes_reads and residents.runner.loads:
                marks.update(marks_of_call(residents.runner.loads.reads))
                drawn.update(drawn_streams())
            return result

        try:
            args = self.calling.arguments_for([pickling.load_arguments(each) for each in items])
            bound, keywords = pickling.load_arguments(self.bound) if self.bound else ((), {})
            return pickled(invoke((*bound, *args), keywords, index, finish)[0]), False
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            if len(self.calls) == 1 or error is residents.runner.error:
                raise
            drop_our_frames(error)
            text = describe_error(error)
            if shell.spoils_process(text):
                raise  # The runner then ends, and its keeper sends the results so far.
            return pickled(pack_error(error, text)), True


def _dependencies(drawn: set[str]) -> Dependencies:
    loads = residents.runner.loads
    assert loads
    files = _marks_once(tuple(itertools.islice(reversed(loads.files.items()), _MOST_LOADED_FILES)))
    return Dependencies(files, imported_libraries(), frozenset(drawn | loads.drawn))


@functools.lru_cache(maxsize=1)
def _marks_once(files: tuple[tuple[str, Any], ...]) -> Marks:
    return marks_of_reads(dict(files))


def _fetched(item: Pickled | Kept, batches: dict[Hashable, BatchResult]) -> Any:
    return _uncopied(batches[item.key].results[item.position] if isinstance(item, Kept) else item)


def _uncopied(buffers: Any) -> Pickled:
    """Have large buffers travel beside the pickle. Huge ones would arrive as maps of memory, which Dask cannot send."""
    return [pickle.PickleBuffer(each) if wire.LARGE <= len(each) < wire.HUGE else each for each in buffers]
