"""`map`: the results of many calls, each under a lease."""

from __future__ import annotations

import functools
import html
import itertools
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from distributed import Client, Future

from gpulease._dask.private.client import ask, in_notebook
from gpulease._dask.private.finder import Finder
from gpulease._dask.private.in_lease import waiting_for
from gpulease._dask.private.submissions import holds_futures, part_of
from gpulease._dask.sweeps.setup import as_task, client_for, freeze, take_dask_options
from gpulease._dask.tasks.command import command
from gpulease._dask.tasks.task import name_of
from gpulease._host.child import pickling, wire
from gpulease._host.child.batch import OPEN_FOR, Batch, BatchResult, Pickled, note_item, pickled
from gpulease._model.errors import ClusterError, GPULeaseError, InputError, TransferError
from gpulease._model.messages import Question, Submission
from gpulease._model.options import OPTIONS, parse_request
from gpulease._model.request import Leased
from gpulease._model.text import format_duration, plain
from gpulease._report.output import terminal_bar

_BATCH_SECONDS = 0.03  # Of work in one batch
_POLL = 0.02
_MOST_CALLS = 256  # In one batch
_MOST_BYTES = 1 << 20  # In one batch
_SPARE_CALLS = 64  # These three limit what is in flight, beyond two tasks for each that runs.
_SPARE_BATCHES = 8
_SPARE_BYTES = 1 << 27
_REDRAW_EVERY = 0.2


def map(
    function: Callable[..., Any],
    /,
    *iterables: Iterable[Any],
    client: Client | None = None,
    simulate: int | str | None = None,
    progress: bool = True,
    **options: Any,
) -> list[Any]:
    """Call a function, task or resident on each item, each call under a lease, and return the results in order.

    It runs on `client`, else on the current client, else on a local cluster of its own, for which `simulate`
    stands in for GPUs. The options are those of `task`, and Dask's `retries`, `priority` and `workers`.
    The first failure, or an interrupt, cancels the rest, and is raised once they are gone.
    """
    if not iterables:
        raise InputError("gpulease.map takes a function and its items, as in gpulease.map(train, [0.1, 0.01]).")
    for_dask = take_dask_options(options)
    unknown = sorted(options.keys() - OPTIONS.keys())
    if unknown and function is not command:
        try:
            parse_request(options)
        except InputError as error:
            raise InputError(f"{error} To pass it on, map functools.partial(function, {unknown[0]}=...).") from None
    name = name_of(function)
    lengths = [len(each) for each in iterables if isinstance(each, Sized)]
    if isinstance(function, functools.partial) and holds_futures((function.args, function.keywords)):
        iterables = (itertools.repeat((function.args, function.keywords)), *iterables)  # Where Dask sees them
        function = functools.partial(_call_bound, as_task("gpulease.map", function.func, options))
    elif function is not command:
        function = as_task("gpulease.map", function, options)
    items = zip(*iterables, strict=False)
    first = next(items, None)
    if first is None:
        return []
    with client_for("gpulease.map", client, simulate) as client:
        leased, submission = (function, None) if function is command else freeze(client, function, first)
        run = _Map(client, leased, submission, name, itertools.chain([first], items), options, for_dask)
        with ProgressBar(name, min(lengths, default=None), shown=progress) as bar:
            return run.results(bar)


def _call_bound(function: Callable[..., Any], bound: tuple[tuple[Any, ...], dict[str, Any]], /, *items: Any) -> Any:
    return function(*bound[0], *items, **bound[1])


@dataclass
class _Sent:
    """Consecutive calls that travel as one task."""

    first: int
    calls: list[Pickled] | None  # None for one call that Dask itself must see the arguments of
    size: int = 0
    at: float = 0


@dataclass(eq=False)
class _Map:
    _client: Client
    _function: Callable[..., Any]
    _submission: Submission | None
    _name: str
    _items: Iterator[tuple[Any, ...]]
    _options: dict[str, Any]
    _for_dask: dict[str, Any]
    _batch_size: int = 1
    _running: int = 0
    _is_exhausted: bool = False

    def __post_init__(self) -> None:
        # These options are about one call's own tries, process or memory.
        requests = (each._request for each in Finder().find(self._function))
        is_per_call = self._for_dask.get("retries") or any(r.fresh or r.grow_on_oom or r.memory for r in requests)
        self._may_batch = not is_per_call
        self._results: list[Any] = []
        self._sent: dict[Future[Any], _Sent] = {}
        self._ended: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._returned: deque[tuple[int, Pickled]] = deque()  # Calls that their batch did not begin

    def results(self, bar: ProgressBar) -> list[Any]:
        check_at = time.monotonic() + OPEN_FOR
        try:
            while self._sent or self._returned or not self._is_exhausted:
                self._send_more()
                with waiting_for(self._sent):
                    while self._ended.empty() and self._sent and not self._has_room_for_more():
                        check_at = self._check_if_due(check_at)
                        bar.redraw()
                        with suppress(queue.Empty):
                            self._ended.put(self._ended.get(timeout=max(0, check_at - time.monotonic())))
                ended = [self._ended.get() for _ in range(self._ended.qsize())]
                check_at = self._check_if_due(check_at)
                bar.done += self._collect(ended)
                bar.redraw()
        finally:
            if self._sent and self._client.status == "running":
                self._cancel_and_wait()
        return self._results

    def _cancel_and_wait(self) -> None:
        """Cancel the calls and wait. As in a loop, they have cleaned up when the caller handles the failure."""
        keys = [future.key for future in self._sent]
        self._client.cancel(list(self._sent))
        with suppress(ClusterError, OSError):
            while self._client.sync(ask, self._client, Question.REACHED, keys=keys)["leased"]:
                time.sleep(_POLL)

    # Sending

    def _has_room_for_more(self) -> bool:
        if self._is_exhausted and not self._returned:
            return False
        spare = len(self._sent) - 2 * max(1, self._running)
        if spare >= (_SPARE_CALLS if self._batch_size == 1 else _SPARE_BATCHES):
            return False
        return spare < 0 or sum(each.size for each in self._sent.values()) < _SPARE_BYTES

    def _send_more(self) -> None:
        """Send calls for a moment only: the items may come slowly, and a failure must not wait for them."""
        until = time.monotonic() + _BATCH_SECONDS
        while self._has_room_for_more() and time.monotonic() < until:
            first = 0
            calls = list[Pickled]()
            size = 0
            while len(calls) < self._batch_size and size < _MOST_BYTES and not (calls and time.monotonic() > until):
                call = self._next_call(first + len(calls) if calls else None)
                if not call:
                    break
                index, packed = call
                if not calls:
                    first = index
                calls.append(packed)
                size += sum(len(buffer) for buffer in packed)
            if calls:
                self._submit(_Sent(first, calls, size), self._function, Batch(self._name, first, calls))

    def _next_call(self, wanted: int | None) -> tuple[int, Pickled] | None:
        """Return the next call with its index, but only if that is the `wanted` one or that is None."""
        if wanted not in (None, self._returned[0][0] if self._returned else len(self._results)):
            return None
        if self._returned:
            return self._returned.popleft()
        arguments = next(self._items, None)
        if arguments is None:
            self._is_exhausted = True
            return None
        index = len(self._results)
        self._results.append(None)
        if self._function is command:
            self._submit(_Sent(index, None), command(*arguments, **self._options))
        elif packed := _pack(arguments, index):
            return index, packed
        else:
            self._submit(_Sent(index, None), self._function, *arguments)
        return None

    def _submit(self, sent: _Sent, function: Callable[..., Any], *arguments: Any) -> None:
        key = f"{self._name}-{sent.first}-{uuid.uuid4().hex}"
        with part_of(self._submission, sent.first):
            future = self._client.submit(function, *arguments, key=key, **self._for_dask)
        self._sent[future] = sent
        sent.at = time.monotonic()
        future.add_done_callback(self._ended.put)

    # Receiving

    def _check_if_due(self, due: float) -> float:
        """Take back the calls that wait behind a long one, and return when to check again."""
        now = time.monotonic()
        if now < due:
            return due
        slow = [future for future, sent in self._sent.items() if len(sent.calls or ()) > 1 and sent.at < now - OPEN_FOR]
        for future, count in zip(slow, self._reached(slow), strict=True):
            if count:
                self._batch_size = 1
                self._return_calls(self._sent[future], count)
        return time.monotonic() + OPEN_FOR

    def _reached(self, futures: list[Future[Any]]) -> list[int | None]:
        if self._client.status != "running":
            raise GPULeaseError("The client was closed, or has lost its scheduler, before gpulease.map had finished.")
        answer = self._client.sync(ask, self._client, Question.REACHED, keys=[future.key for future in futures])
        self._running = answer["running"]
        return list(answer["counts"])

    def _return_calls(self, sent: _Sent, kept: int) -> None:
        assert sent.calls
        self._returned += enumerate(sent.calls[kept:], sent.first + kept)
        sent.calls = sent.calls[:kept]

    def _collect(self, ended: list[Future[Any]]) -> int:
        """Store the results, and return how many calls have given theirs."""
        if failed := [future for future in ended if future.status in ("error", "cancelled")]:
            self._raise_for(min(failed, key=lambda future: self._sent[future].first))
        count = 0
        for future, value in zip(ended, self._client.gather(ended) if ended else (), strict=True):
            sent = self._sent.pop(future)
            if sent.calls is None:
                self._results[sent.first] = value
                count += 1
            elif value.restarts:
                self._send_again(future, sent, value.restarts)
            else:
                count += self._unpack(sent, value)
        return count

    def _unpack(self, sent: _Sent, batch: BatchResult) -> int:
        assert sent.calls
        results = batch.results[: len(sent.calls)]
        for index, result in enumerate(results, sent.first):
            try:
                self._results[index] = wire.load(result)
            except Exception as error:
                raise TransferError(f"The result for item {index} could not be unpickled here: {error!r}.") from error
        self._return_calls(sent, len(results))
        if self._may_batch:
            by_time = _BATCH_SECONDS * len(results) / batch.seconds
            by_size = _MOST_BYTES * len(results) / sum(len(buffer) for result in results for buffer in result)
            # It grows in steps, because a few quick calls prove little.
            by_growth = 8 * max(len(results), self._batch_size // 8)
            self._batch_size = max(1, int(min(by_time, by_size, by_growth, _MOST_CALLS)))
        return len(results)

    def _send_again(self, future: Future[Any], sent: _Sent, restarts: int) -> None:
        """Resend a batch that was cut short. The call that it had reached may have a checkpoint to go on from."""
        assert sent.calls
        (count,) = self._reached([future])
        calls = list(enumerate(sent.calls, sent.first))
        if count and count <= len(calls):
            index, call = calls.pop(count - 1)
            self._submit(_Sent(index, [call]), self._function, Batch(self._name, index, [call], restarts))
        self._returned += calls

    def _raise_for(self, future: Future[Any]) -> None:
        sent = self._sent[future]
        try:
            stop = future.exception() if future.status == "error" else None
            if isinstance(stop, StopIteration):
                raise stop  # It cannot pass through the coroutine of `result`.
            future.result()
        except Exception as error:
            if not any(note.startswith("gpulease.map") for note in getattr(error, "__notes__", ())):
                count = 1 if len(sent.calls or ()) <= 1 else self._reached([future])[0]
                if count and future.status == "error":
                    note_item(error, self._name, sent.first + count - 1)
            raise


class _NeedsDask(Exception):
    """Raised for an argument that Dask must see: a future, or a task whose request the scheduler must read."""


class _ArgumentPickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), Future | Leased):
            raise _NeedsDask
        return super().reducer_override(value)


def _pack(arguments: tuple[Any, ...], index: int) -> Pickled | None:
    try:
        return pickled(pickling.dump(arguments, kind=_ArgumentPickler)[0])
    except _NeedsDask:
        return None
    except Exception as error:
        message = f"Item {index} cannot be pickled: {error!r}. Make that object inside the function."
        raise TransferError(message) from error


class ProgressBar:
    """The progress bar in a terminal or a notebook. Anywhere else there is none."""

    def __init__(self, name: str, total: int | None, *, shown: bool) -> None:
        self.done = 0
        self._name = plain(name)
        self._total = total
        self._began = time.monotonic()
        self._redraw_at = 0.0
        self._display: Any = None
        self._stack = ExitStack()
        self._draw = self._stack.enter_context(terminal_bar(leave=True)) if shown else None
        if shown and not self._draw and in_notebook():
            self._draw = self._draw_in_notebook

    def __enter__(self) -> ProgressBar:
        self.redraw()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if not error_type:
            self._total = self.done
        self._redraw_at = 0
        with self._stack:
            self.redraw()

    def redraw(self) -> None:
        now = time.monotonic()
        if not self._draw or now < self._redraw_at:
            return
        self._redraw_at = now + _REDRAW_EVERY
        seconds = now - self._began
        text = f"{self._name}: {self.done:,}{f'/{self._total:,}' if self._total else ''} done, {_time(seconds)}"
        if self._total and 0 < self.done < self._total:
            text += f", about {_time(seconds * (self._total - self.done) / self.done)} left"
        self._draw(self.done, self._total, text)

    def _draw_in_notebook(self, done: int, total: int | None, text: str) -> None:
        """Draw plain HTML, because tqdm's bar for notebooks needs ipywidgets."""
        extent = f' value="{done}" max="{total}"' if total else ""
        markup = f'<div class="tex2jax_ignore mathjax_ignore"><progress{extent}></progress> {html.escape(text)}</div>'
        bundle = {"text/html": markup, "text/plain": text}
        if self._display:
            self._display.update(bundle, raw=True)
        else:
            self._display = import_module("IPython.display").display(bundle, raw=True, display_id=True)


def _time(seconds: float) -> str:
    return format_duration(round(seconds))
