"""Making a map's calls on a cluster. Short ones travel together, as one task with a `Batch`."""

from __future__ import annotations

import functools
import io
import pickle
import queue
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from distributed import Client, Future, KilledWorker

from gpulease._dask.maps.stage import Call, Ended, Item, Stage
from gpulease._dask.private.client import ask, run_on_loop
from gpulease._dask.private.finder import Finder
from gpulease._dask.private.submissions import part_of
from gpulease._dask.sweeps.setup import KILLED
from gpulease._host.child import pickling, wire
from gpulease._host.child.batch import (
    OPEN_FOR,
    Batch,
    BatchResult,
    Calling,
    Kept,
    Pickled,
    pickled,
    size_of,
    value_of_future,
    without_large_results,
)
from gpulease._host.child.shell import ShellCommand
from gpulease._host.child.state.file_marks import marks_of_reads
from gpulease._host.child.state.reads import Files, files_in, unchanged
from gpulease._host.child.state.variables import SCALARS
from gpulease._model.errors import ClusterError, GPULeaseError, TransferError
from gpulease._model.messages import Question, Submission
from gpulease._model.request import Leased

_BATCH_SECONDS = 0.03  # Of work in one batch
_MOST_CALLS = 256  # In one batch
_MOST_BYTES = 1 << 20  # In one batch
_PREPARED_SECONDS = 0.1  # These two are for a batch of `prepare`, which holds no GPU and stays on its worker.
_PREPARED_BYTES = 1 << 24
_SPARE_CALLS = 64  # These three limit what is in flight, beyond two tasks for each that runs.
_SPARE_BATCHES = 8
_SPARE_BYTES = 1 << 27
_POLL = 0.02
_BEFORE_ALL = 1 << 40
_PATIENCE = 1  # Seconds, with a resident's call that was cancelled


@dataclass
class Dispatch:
    """Where and how a stage submits its function."""

    client: Client
    function: Callable[..., Any]
    submission: Submission | None  # None if each item is a command
    for_dask: Mapping[str, Any]
    news: queue.SimpleQueue[None]  # Hears of each task that ends
    bound: Item | None = None  # The arguments and keywords of a partial that holds futures
    keeps_all_results: bool = False


@dataclass
class _Sent:
    """Calls that travel as one task."""

    future: Future[Any]
    calls: list[Call]
    size: int  # With what its results are expected to take
    is_shared: bool  # It had several calls, though some may have gone elsewhere since.
    files: Files  # That its command names, for `resume`
    at: float = field(default_factory=time.monotonic)


class ClusterStage(Stage):
    """A stage whose calls are Dask's tasks.

    It begins with one call for each task, and puts more in one as they prove short and their results small. Each keeps
    its own timeout and failure. If their worker is lost, the finished calls of a task run again.
    """

    def __init__(self, calling: Calling, dispatch: Dispatch) -> None:
        super().__init__(calling)
        self._to = dispatch
        self._client = dispatch.client
        # These options are about one call's own tries, process or memory.
        requests = (each._request for each in Finder().find(dispatch.function))
        is_per_call = dispatch.for_dask.get("retries") or any(r.fresh or r.grow_on_oom or r.memory for r in requests)
        self._may_share = not (is_per_call or dispatch.bound)
        self._calls_per_task = 1
        self._items_per_call = 1
        # Of one call. Until there is one, few calls are sent, because results that are large would pile up.
        self._result_size = 0 if dispatch.keeps_all_results else _SPARE_BYTES // _SPARE_BATCHES
        self._running = 0  # Tasks of the whole cluster
        self._sent: dict[Future[Any], _Sent] = {}  # By the future that says how it has ended
        self._sent_size = 0
        self._done: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        self._cancelled: list[Hashable] = []
        self._check_at = time.monotonic() + OPEN_FOR

    def pack(self, item: Item) -> None:
        if self._to.submission:
            pack_arguments(item)
        else:
            item.arguments = self._to.function(*item.arguments)

    def has_room(self) -> bool:
        size = self._waiting_size + len(self._waiting) * self._result_size
        return self._has_room(len(self._waiting) // self._calls_per_task, size)

    def _has_room(self, more_tasks: int = 0, more_bytes: int = 0) -> bool:
        spare = len(self._sent) + more_tasks - 2 * max(1, self._running)
        return spare < 0 or (spare < self._spare_tasks() and self._sent_size + more_bytes < _SPARE_BYTES)

    def _spare_tasks(self) -> int:
        return _SPARE_CALLS if self._calls_per_task == 1 else _SPARE_BATCHES

    def most_unread(self) -> int:
        return self._spare_tasks() * self._calls_per_task * self._items_per_call

    def futures(self) -> Iterable[object]:
        return [sent.future for sent in self._sent.values()]

    # Sending

    def add(self, call: Call) -> None:
        self._items_per_call = max(self._items_per_call, len(call.items))
        call.is_alone |= any(item.for_dask for item in call.items)  # Calls must not share a future's value.
        super().add(call)

    def send(self) -> bool:
        waiting = self._waiting
        before = len(waiting)
        while waiting and self._has_room():
            calls = [self._next_call()]
            size = calls[0].size
            most = 1 if calls[0].is_alone else self._calls_per_task
            while waiting and len(calls) < most and size < _MOST_BYTES and not waiting[0].is_alone:
                calls.append(self._next_call())
                size += calls[-1].size
            self._submit(calls, size)
        return len(waiting) < before

    def _submit(self, calls: list[Call], size: int, earlier_tries: int = 0) -> None:
        to = self._to
        key = f"{self.calling.name}-{calls[0].index}-{uuid.uuid4().hex}"
        task = [to.function, *self._batch_of(calls, earlier_tries)] if to.submission else [calls[0].items[0].arguments]
        files = _files_of(task[0]) if self.calling.notes_reads and not to.submission else {}
        with part_of(to.submission, 0):
            future = watched = self._client.submit(*task, key=key, **to.for_dask)
            if self.calling.is_preparation:
                report = functools.partial(without_large_results, key=key)
                watched = self._client.submit(report, future, key=f"report-{key}", priority=_BEFORE_ALL)
        size += len(calls) * self._result_size
        self._sent[watched] = _Sent(future, calls, size, is_shared=len(calls) > 1, files=files)
        self._sent_size += size
        watched.add_done_callback(self._note_done)

    def _batch_of(self, calls: list[Call], earlier_tries: int) -> list[Any]:
        """Return a task's arguments: the batch, the futures that it needs, and the tasks for the scheduler to see."""
        bound = self._to.bound
        others = list(bound.for_dask if bound else ())
        if self.calling.takes_prepared:
            packed = [(call.index, [item.prepared for item in call.items]) for call in calls]
            others += (item.kept_by for call in calls for item in call.items if item.kept_by)
        else:
            packed = [(call.index, [item.arguments for item in call.items]) for call in calls]
            others += (each for item in calls[0].items for each in item.for_dask)
        futures = {each.key: each for each in others if isinstance(each, Future)}
        batch = Batch(self.calling, packed, list(futures), bound.arguments if bound else None, earlier_tries)
        return [batch, *futures.values(), *(each for each in others if isinstance(each, Leased))]

    def _note_done(self, future: Future[Any]) -> None:
        self._done.put(future)
        self._to.news.put(None)

    # Cancelling

    def drop_from(self, index: int) -> None:
        super().drop_from(index)
        dropped = [watched for watched, sent in self._sent.items() if min(each.index for each in sent.calls) >= index]
        futures = list({*dropped, *(self._take(watched).future for watched in dropped)})
        self._cancelled += (future.key for future in futures)
        if futures and self._client.status == "running":
            self._client.cancel(futures)

    def close(self) -> None:
        """Cancel the calls and wait. As in a loop, they have cleaned up when the caller handles the failure."""
        self.drop_from(0)
        insist_at = time.monotonic() + _PATIENCE
        with suppress(GPULeaseError, OSError):
            while self._cancelled and self._ask(Question.REACHED, keys=self._cancelled)["alive"]:
                if time.monotonic() > insist_at:
                    self._ask(Question.STOP_NOW, keys=self._cancelled)
                time.sleep(_POLL)

    def _ask(self, question: Question, **arguments: Any) -> Any:
        if self._client.status != "running":
            raise ClusterError("The client was closed, or has lost its scheduler, before gpulease.map had finished.")
        return run_on_loop(self._client, lambda: ask(self._client, question, **arguments))

    # Receiving

    def collect(self) -> list[Ended]:
        done = [self._done.get() for _ in range(self._done.qsize())]
        done = [each for each in done if each in self._sent]
        if time.monotonic() >= self._check_at and self._sent:
            self._take_back_from_slow_tasks()
        failed = [each for each in done if each.status in ("error", "cancelled")]
        if finished := [each for each in done if each not in failed]:
            values = run_on_loop(self._client, lambda: self._client.gather(finished, asynchronous=True))
            for watched, value in zip(finished, values, strict=True):
                self._receive(self._take(watched), value)
        for watched in failed:
            self._receive_failure(self._take(watched), watched)
        return super().collect()

    def _take(self, watched: Future[Any]) -> _Sent:
        sent = self._sent.pop(watched)
        self._sent_size -= sent.size
        return sent

    def _take_back_from_slow_tasks(self) -> None:
        """Take back the calls that wait behind a long one."""
        old = time.monotonic() - OPEN_FOR
        slow = [sent for sent in self._sent.values() if len(sent.calls) > 1 and sent.at < old]
        answer = self._ask(Question.REACHED, keys=[sent.future.key for sent in slow])
        self._running = answer["running"]
        for sent, count in zip(slow, answer["counts"], strict=True):
            if count:
                self._calls_per_task = 1
                self._repeat(sent.calls[count:])
                del sent.calls[count:]
        self._check_at = time.monotonic() + OPEN_FOR

    def _receive(self, sent: _Sent, value: Any) -> None:
        if not self._to.submission:
            self._result_size = len(value.stdout) + len(value.stderr)
            self._note_reads(sent.calls[0], marks_of_reads(unchanged(sent.files)))
            self._succeed(sent.calls[0], value, self._result_size)
        elif value.lacks_items:
            self.starved += sent.calls
        elif value.restarts:  # The call that it had reached may have a checkpoint to go on from.
            reached, others, _ = self._rescue(sent)
            if reached:
                self._submit([reached], reached.size, value.restarts)
            self._repeat(others)
        else:
            self._repeat(self._unpack(sent, value))
            self._learn_from(value)

    def _unpack(self, sent: _Sent, batch: BatchResult) -> list[Call]:
        """Take the results, and return the calls that have none, the one that was next first."""
        if batch.dependencies:
            self.dependencies.append(batch.dependencies)
        unsaved = []
        for position, (call, result) in enumerate(zip(sent.calls, batch.results, strict=False)):
            if not result:
                unsaved.append(call)
                continue
            size = _size_of_result(result)
            if position in batch.reads and position not in batch.failed:
                self._note_reads(call, batch.reads[position])
            if self.calling.is_preparation and position not in batch.failed:
                item = call.items[0]
                item.prepared = result
                item.kept_by = sent.future if isinstance(result, Kept) else None
                item.size = size
                self._ended.append(Ended(item, None))
                continue
            try:
                assert not isinstance(result, Kept)
                value = wire.load(result)
            except Exception as error:
                problem = TransferError(f"The result for item {call.index} could not be unpickled here: {error!r}.")
                problem.__cause__ = error
                self._fail(call, problem)
                continue
            if position in batch.failed:
                self._fail(call, value)
            else:
                self._succeed(call, value, size)
        return sent.calls[len(batch.results) :] + unsaved

    def _learn_from(self, batch: BatchResult) -> None:
        count = len(batch.results)
        size = sum(map(_size_of_result, batch.results)) / count
        if not self._to.keeps_all_results:
            self._result_size = int(size)
        if self._may_share:
            is_preparation = self.calling.is_preparation
            by_time = (_PREPARED_SECONDS if is_preparation else _BATCH_SECONDS) * count / batch.seconds
            by_size = (_PREPARED_BYTES if is_preparation else _MOST_BYTES) / size
            by_growth = 8 * max(count, self._calls_per_task // 8)  # In steps, because a few quick calls prove little
            self._calls_per_task = max(1, int(min(by_time, by_size, by_growth, _MOST_CALLS)))

    def _rescue(self, sent: _Sent) -> tuple[Call | None, list[Call], bool]:
        """Take the results that a task had when it was cut short.

        Returns the call that it had reached if that is known, the other calls, and whether a call itself failed.
        """
        remains = self._ask(Question.REMAINS, key=sent.future.key)
        done = BatchResult.rescued_from(remains["saved"])
        left = self._unpack(sent, done)
        if len(done.results) < len(sent.calls) and (not sent.is_shared or remains["count"] == len(done.results) + 1):
            return left[0], left[1:], remains["is_own"]
        return None, left, remains["is_own"]

    def _receive_failure(self, sent: _Sent, watched: Future[Any]) -> None:
        error = _error_of(watched)
        if watched.status == "cancelled":
            self._fail(sent.calls[0], error, is_own=False)
            return
        reached, others, is_own = self._rescue(sent)
        inputs = (each for item in sent.calls[0].items for each in item.for_dask if isinstance(each, Future))
        if not (is_own or isinstance(error, KilledWorker) or any(each.status == "error" for each in inputs)):
            self._fail(reached or (others or sent.calls)[0], error, is_own=False)
            return
        for call in () if reached else others:  # So that the next failure has an owner
            call.is_alone = True
        self._repeat(others)
        if reached:
            self._fail(reached, error, is_costly=isinstance(error, KILLED))


def _error_of(future: Future[Any]) -> BaseException:
    try:  # Not `result`, through whose coroutine a `StopIteration` cannot pass
        error: BaseException = future.exception() if future.status == "error" else future.result()
        return error.with_traceback(future.traceback())
    except Exception as cancelled:
        return cancelled


def _files_of(command: Any) -> Files:
    job: ShellCommand = command._unwrap()
    return dict(files_in([job.command] if isinstance(job.command, str) else job.command, job.caller_cwd))


def _size_of_result(result: Pickled | Kept) -> int:
    return result.size if isinstance(result, Kept) else size_of(result)


class _ArgumentPickler(pickling.Pickler):
    """A pickler that notes what Dask must see: futures, and tasks whose requests the scheduler must read."""

    found: tuple[object, ...] = ()

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), Future | Leased):
            self.found += (value,)
        if issubclass(type(value), Future):
            return value_of_future, (value.key,)
        return super().reducer_override(value)


def pack_arguments(item: Item, subject: str = "") -> None:
    if SCALARS.issuperset(map(type, item.arguments)):  # Making a pickler takes longer than such a call.
        item.arguments = [pickle.dumps(item.arguments)]
        item.size = len(item.arguments[0])
        return
    stream = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    pickler = _ArgumentPickler(stream, protocol=5, buffer_callback=buffers.append)
    try:
        pickler.dump(item.arguments)
    except Exception as error:
        subject = subject or f"Item {item.index}"
        raise TransferError(f"{subject} cannot be pickled: {error!r}. Make that object inside the function.") from error
    item.arguments = pickled([stream.getbuffer(), *(buffer.raw() for buffer in buffers)])
    item.size = size_of(item.arguments)
    item.for_dask = pickler.found
