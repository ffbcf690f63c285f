"""Bounds on the records that Dask keeps of finished work. Left alone, they grow with each submission for good.

The latest stay, so the dashboard still shows recent work. Removing the extension for spans is no way out: a worker's
heartbeat then fails, and the worker closes.
"""

import ctypes
from collections.abc import Callable, Container, Hashable, Mapping, MutableMapping
from functools import partial
from typing import Any

from dask.utils import key_split
from tornado.ioloop import PeriodicCallback

from gpulease._dask.private.patches import Patches

_INTERVAL_MS = 5000
_TRIM_INTERVAL_MS = 60_000
_MOST_SPANS = 100  # Finished ones
_MOST_ENTRIES = 1000  # Of each other table
_MOST_SUBMISSIONS = 20  # That each span describes
_MOST_TRANSFERS = 10  # That keep their keys
_MOST_SPLIT_KEYS = 10_000


def keep_scheduler_flat(patches: Patches, scheduler: Any) -> None:
    _ignore_pruned_spans(scheduler)
    _repeat(patches, partial(prune_scheduler, scheduler), _INTERVAL_MS)
    _repeat(patches, trim_heap, _TRIM_INTERVAL_MS)


def keep_worker_flat(patches: Patches, worker: Any) -> None:
    _repeat(patches, partial(prune_worker, worker), _INTERVAL_MS)
    _repeat(patches, trim_heap, _TRIM_INTERVAL_MS)


def trim_heap() -> None:
    """Give the holes in glibc's heap back to the system.

    Python interns the keys in Dask's messages, and so moves its table of such strings again and again. Each old place
    is a hole of some MB, which a few small and lasting blocks make too short for the next move.
    """
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)


def _repeat(patches: Patches, action: Callable[[], None], interval_ms: int) -> None:
    timer = PeriodicCallback(action, interval_ms)
    timer.start()
    patches.callback(timer.stop)


def _ignore_pruned_spans(scheduler: Any) -> None:
    """Drop what a worker reports about a span that is gone. Dask would fail its heartbeat."""
    if spans := scheduler.extensions.get("spans"):
        heartbeat = spans.heartbeat

        def of_known_spans(worker: Any, data: Mapping[tuple[str, ...], float]) -> None:
            heartbeat(worker, {key: value for key, value in data.items() if key[1] in spans.spans})

        spans.heartbeat = of_known_spans  # For good: such a report may come after the broker has left.


def prune_scheduler(scheduler: Any) -> None:
    def is_forgotten(group: Any) -> bool:
        return scheduler.task_groups.get(group.name) is not group

    if spans := scheduler.extensions.get("spans"):
        _prune_spans(spans, is_forgotten)
    for computation in scheduler.computations:
        _prune_groups(computation.groups, is_forgotten)
    prefixes = scheduler.task_prefixes
    _keep_latest(prefixes, lambda name: not prefixes[name].groups)
    _keep_latest(scheduler.cumulative_worker_metrics, _is_about_tasks)
    if stealing := scheduler.extensions.get("stealing"):
        _prune_stealing(stealing, scheduler.workers)
    _prune_topics(scheduler._broker._topics, scheduler.clients)
    _prune_split_keys()


def prune_worker(worker: Any) -> None:
    for table in (worker.digests_total, worker.digests_max, worker.digests or {}):
        _keep_latest(table, _is_about_tasks)
    _keep_latest(worker.state.task_counter._cumulative_elapsed, _is_about_tasks)
    for log in (worker.transfer_incoming_log, worker.transfer_outgoing_log):
        for transfer in list(log)[:-_MOST_TRANSFERS]:
            transfer["keys"] = {}  # One may have a million.
    _prune_split_keys()


def _prune_spans(extension: Any, is_forgotten: Callable[[Any], bool]) -> None:
    """Remove the oldest spans whose tasks are all forgotten, and trim the rest. A busy cluster has one for ever."""
    spans = extension.spans.values()
    finished = [span for span in spans if not span.children and all(map(is_forgotten, span.groups))]
    for span in finished[:-_MOST_SPANS]:
        _remove_span(extension, span)
    if len(finished) > _MOST_SPANS:
        extension.root_spans[:] = [span for span in extension.root_spans if span.id in extension.spans]
        for index in (extension.spans_search_by_name, extension.spans_search_by_tag):
            for name in list(index):
                index[name] = [span for span in index[name] if span.id in extension.spans]
                if not index[name]:
                    del index[name]
    for span in spans:
        span.children[:] = [child for child in span.children if child.id in extension.spans]
        _prune_groups(span.groups, is_forgotten)
        _keep_latest(span._cumulative_worker_metrics, _is_about_tasks)
        if span._metadata:
            del span._metadata["collections"][:-_MOST_SUBMISSIONS]


def _remove_span(extension: Any, span: Any) -> None:
    """Remove a span, and the parents that it leaves empty. Dask cannot tell when an empty one has stopped."""
    parent = span.parent
    del extension.spans[span.id]
    if parent and not parent.groups and not any(child.id in extension.spans for child in reversed(parent.children)):
        _remove_span(extension, parent)


def _prune_groups(groups: set[Any], is_forgotten: Callable[[Any], bool]) -> None:
    if len(groups) > _MOST_ENTRIES:
        forgotten = sorted(filter(is_forgotten, groups), key=lambda group: group.stop)
        groups.difference_update(forgotten[:-_MOST_ENTRIES])


def _prune_stealing(stealing: Any, workers: Mapping[str, Any]) -> None:
    """Drop the workers that have left, and the failed tasks, which Dask keeps until one of their kind has succeeded."""
    for table in (stealing.in_flight_occupancy, stealing.in_flight_tasks):
        for worker in [each for each in table if workers.get(each.address) is not each]:
            del table[worker]
    by_prefix = stealing.unknown_durations
    for prefix in list(by_prefix):
        by_prefix[prefix] = {task for task in by_prefix[prefix] if task.processing_on}
        if not by_prefix[prefix]:
            del by_prefix[prefix]


def _prune_topics(topics: dict[str, Any], clients: Container[str]) -> None:
    """Forget the clients that have left. Each client and worker also has a topic, which Dask only empties."""
    for name, topic in list(topics.items()):
        topic.subscribers = {client for client in topic.subscribers if client in clients}
        if not (topic.events or topic.subscribers):
            del topics[name]


def _keep_latest(table: MutableMapping[Any, Any], may_go: Callable[[Any], bool]) -> None:
    if len(table) > _MOST_ENTRIES:
        for key in list(filter(may_go, table))[:-_MOST_ENTRIES]:
            del table[key]


def _is_about_tasks(metric: Hashable) -> bool:
    """Return whether a metric's name holds a span or a task's prefix. The others are few, and Dask reads them."""
    return isinstance(metric, tuple)


def _prune_split_keys() -> None:
    """Empty Dask's cache of the names of keys, in which those of forgotten tasks would take 30 MB."""
    if key_split.cache_info().currsize > _MOST_SPLIT_KEYS:
        key_split.cache_clear()
