"""Sending the caller's state with each graph that has leased tasks, and handling the log records that come back."""

import itertools
import logging
import random
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

import dask
import distributed.client
from dask.tokenize import tokenize
from distributed import Client, futures_of

from gpulease._dask.private.gpu_steps import gpus_in
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.streams import tell_broker
from gpulease._host.child.state.capture import capture, capture_for_commands
from gpulease._host.child.state.reach import Reach
from gpulease._host.child.state.reads import files_named
from gpulease._host.child.state.summary import search
from gpulease._host.child.state.surroundings import Environ
from gpulease._model.messages import LOG_TOPIC, Submission
from gpulease._model.request import Leased

_MOST_ARGUMENTS = 100
_DRAW_FROM_RANDOM = ("dask.sizeof", "distributed.utils_comm", "distributed.comm.core", "distributed.scheduler")

_captured: ContextVar[Submission | None] = ContextVar("gpulease_submission", default=None)


@contextmanager
def part_of(submission: Submission | None, first: int) -> Iterator[None]:
    """Count what is submitted meanwhile as part of a submission that was captured before, from that index on."""
    token = _captured.set(submission and submission._replace(first=first))
    try:
        yield
    finally:
        _captured.reset(token)


def capture_for(client: Client, value: object) -> Submission:
    return capture(search(value).code, _inherited_in(client))


def _inherited_in(client: Client) -> Environ | None:
    return getattr(client.cluster, "_inherited", None)


def holds_futures(arguments: object) -> bool:
    return bool(futures_of(arguments))


def with_values_of_futures(arguments: Any) -> Any:
    futures = futures_of(arguments)
    return futures[0].client.gather(arguments) if futures else arguments


def catch_up(client: Client) -> None:
    """Send the state for the graph that this thread is pickling, if it began that before the client was patched."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_graph_to_futures" and frame.f_locals.get("self") is client:
            if submission := _capture_graph(client, frame.f_locals["expr"], frame.f_locals):
                _send(client, submission)
            return


def _send(client: Client, submission: Submission) -> None:
    client._event_handlers[LOG_TOPIC] = lambda event: _handle_record(client._event_handlers, event[1])
    tell_broker(client, submission)


def send_callers_state(patches: Patches, has_gpulease: Callable[[Client], bool]) -> None:
    real = Client._graph_to_futures

    def graph_to_futures(client: Client, expr: Any, *args: Any, **kwargs: Any) -> Any:
        submission = (_captured.get() or _capture_graph(client, expr, kwargs)) if has_gpulease(client) else None
        if not submission:
            return real(client, expr, *args, **kwargs)
        with client._refcount_lock:  # So that no other thread's graph comes between the two
            _send(client, submission)
            return real(client, expr, *args, **kwargs)

    patches.replace(Client, "_graph_to_futures", graph_to_futures)
    patches.replace(distributed.client, "tokenize", _tokenize_with_files)
    for module in _DRAW_FROM_RANDOM:  # Or what a seeded program draws next would depend on Dask's timing.
        patches.replace(import_module(module), "random", random.Random())


class _LeasedToken(str):
    """The token of a task's function, from which `Client.map` makes each call's."""


def _tokenize_with_files(function: object, *others: Any, **options: Any) -> str:
    """Tokenize a call with the state of the files that its arguments name, because Dask runs equal calls once."""
    if not isinstance(function.func if type(function) is partial else function, Leased | _LeasedToken):
        return tokenize(function, *others, **options)
    bound = [function.args, function.keywords] if type(function) is partial else []
    arguments = (each for part in (*bound, *others) for each in _one_level_of(part))
    return _LeasedToken(tokenize(function, *others, files_named(arguments, of_any_kind=True), **options))


def _one_level_of(value: object) -> Iterable[object]:
    if type(value) is dict or type(value) is tuple:
        return itertools.islice(value.values() if type(value) is dict else value, _MOST_ARGUMENTS)
    return [value]


def _capture_graph(client: Client, expr: object, options: dict[str, Any]) -> Submission | None:
    found = search(expr)
    leased = [each for each in found.code if isinstance(each, Leased)] or Reach(found.code, search).leased
    is_annotated = found.asks_for_gpus or gpus_in(options) or gpus_in(dask.get_annotations())
    if is_annotated or not all(each._is_command for each in leased):
        return capture(found.code, _inherited_in(client))
    return capture_for_commands(_inherited_in(client)) if leased else None


def _handle_record(subscriptions: dict[str, Any], fields: dict[str, Any]) -> None:
    """Pass a task's log record to our handlers, unless `client.forward_logging` brings it too."""
    parts = fields["name"].split(".")
    loggers = ["<root>", *(".".join(parts[: length + 1]) for length in range(len(parts)))]
    if not any(f"forwarded-log-record-forward-logging-{name}" in subscriptions for name in loggers):
        logging.getLogger(fields["name"]).handle(logging.makeLogRecord(fields))
