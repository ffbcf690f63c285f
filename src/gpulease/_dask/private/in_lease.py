"""Dask's client features in a runner, which imports this only after the task has imported `distributed`.

Dask finds its client through the worker whose thread asks. A runner has none, so it connects as a client of its own.
"""

import functools
import gc
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import dask.config
import distributed
from distributed import Client, Security, as_completed, default_client, get_worker
from distributed.client import _wait, futures_of
from distributed.utils import SyncMethodMixin
from distributed.worker import _worker_cvar
from tornado.ioloop import PeriodicCallback

from gpulease._dask.private.hooks import forget_errors_of_closed_streams
from gpulease._dask.private.patches import Patches
from gpulease._dask.private.streams import tell_broker
from gpulease._dask.private.submissions import send_callers_state
from gpulease._host.child.link import Link
from gpulease._model.errors import ClusterError
from gpulease._model.messages import TASKS_CLIENT, Submitter, Waiting

_REPORT_EVERY_MS = 500
_WAITS_FOR_FUTURES = ("_result", "_exception", "_traceback", "_gather", "_wait")

_serials = itertools.count(1)
_waits: list[tuple[int, Any]] = []  # A serial with its futures, or with None at a Queue, Variable, Event or Lock


class _LeaseClient(Client):
    """A runner's client. It lasts as long as its process, so a resident may keep it."""

    def __init__(self, link: Link, address: str, **options: Any) -> None:
        self._link = link
        self._pid = os.getpid()
        self._told_of: int | None = None
        self._latest_report: Waiting | None = None
        super().__init__(address, name=TASKS_CLIENT, **options)
        for topic in ("print", "warn"):  # They are for the user's own client.
            self.unsubscribe_topic(topic)
        self._periodic_callbacks["gpulease"] = timer = PeriodicCallback(self._report_waiting, _REPORT_EVERY_MS)
        assert self.loop
        self.loop.add_callback(timer.start)
        link.after_call.append(self._drop_futures)

    def _send_to_scheduler(self, msg: dict[str, Any]) -> None:
        if msg["op"] == "update-graph" and self._told_of != self._link.lease:
            self._told_of = self._link.lease
            tell_broker(self, Submitter(self._link.lease))
        super()._send_to_scheduler(msg)

    def _report_waiting(self) -> None:
        serial, futures = next(iter(_waits), (0, ()))
        keys = None if futures is None else tuple(each.key for each in futures_of(list(futures)) if not each.done())
        report = Waiting(self._link.lease, serial, keys)
        if report != self._latest_report and self.status == "running":
            self._latest_report = report
            tell_broker(self, report)

    def _drop_futures(self) -> None:
        if self.futures:  # A traceback holds some in a cycle, and their tasks would go on.
            gc.collect()


def install(address: str, security: Security, link: Link) -> None:
    lock = threading.Lock()
    real_get_client = distributed.get_client

    def get_client(address_asked: str | None = None, /, timeout: Any = None, **options: Any) -> Client:
        address_asked = options.pop("address", address_asked)
        # Dask itself asks before each compute(), which must stay under this lease unless the task says otherwise.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("dask.") and not dask.config.get("scheduler", ""):
            raise ValueError("No global client found")
        with lock:
            if address_asked in (None, address) and not _has(default_client):
                _connect(link, address, security, timeout)
        return real_get_client(address_asked, timeout, **options)

    @contextmanager
    def worker_client(timeout: Any = None, separate_thread: bool = True) -> Iterator[Client]:
        client = get_client(timeout=timeout)
        with client.as_current():
            yield client

    @contextmanager
    def as_worker() -> Iterator[None]:
        token = _worker_cvar.set(link)  # type: ignore[arg-type]  # All that these two use of it is `log_event`.
        try:
            yield
        finally:
            _worker_cvar.reset(token)

    def warn(message: Any, category: Any = UserWarning, stacklevel: int = 1, source: Any = None) -> None:
        with as_worker():
            real_warn(message, category, stacklevel + 2, source)

    real_warn = distributed.warn
    _replace(distributed.get_client, get_client, forwards=False)
    _replace(distributed.worker_client, worker_client)
    _replace(distributed.print, as_worker()(distributed.print))
    _replace(distributed.warn, warn)
    for each in (distributed.secede, distributed.rejoin):
        _replace(each, lambda: None)  # A leased task takes no thread of its worker.


def _connect(link: Link, address: str, security: Security, timeout: Any) -> None:
    if address.startswith("inproc://"):
        raise ClusterError(
            "A leased task runs in a process of its own, which cannot reach a cluster that was started with "
            "processes=False. Use gpulease.LocalCluster, or processes=True."
        )
    forget_errors_of_closed_streams()
    watch_waits()
    send_callers_state(Patches(), lambda client: isinstance(client, _LeaseClient))
    with dask.config.set(scheduler=None):  # The client makes itself the scheduler, and this undoes that.
        _LeaseClient(link, address, security=security, **({} if timeout is None else {"timeout": timeout}))


def _has(getter: Callable[[], object]) -> bool:
    with suppress(ValueError):
        return bool(getter())
    return False


def _replace(real: Any, ours: Any, *, forwards: bool = True) -> None:
    """Replace a function under all its names in Dask. Workers of a cluster that the task starts keep Dask's own."""
    either = (lambda *args, **kwargs: (real if _has(get_worker) else ours)(*args, **kwargs)) if forwards else ours
    functools.update_wrapper(either, real)
    name = real.__name__
    for module in [each for path, each in sys.modules.copy().items() if path.partition(".")[0] == "distributed"]:
        if vars(module).get(name) is real:
            setattr(module, name, either)


@contextmanager
def waiting_for(futures: Any) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # The task may be at work meanwhile.
        yield
        return
    _waits.append((next(_serials), futures))
    try:
        yield
    finally:
        _waits.pop()


@functools.cache
def watch_waits() -> None:
    """Note what the main thread waits for with no timeout from now on, so that the scheduler can tell a deadlock."""
    sync = SyncMethodMixin.sync
    take_next = as_completed.__next__

    def watched_sync(owner: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        waiting: AbstractContextManager[None] = nullcontext()
        if kwargs.get("callback_timeout") is None and kwargs.get("timeout") is None:
            if func is _wait or getattr(func, "__name__", "") in _WAITS_FOR_FUTURES:
                waiting = waiting_for([getattr(func, "__self__", None), args])
            elif "timeout" in kwargs:
                waiting = waiting_for(None)
        with waiting:
            return sync(owner, func, *args, **kwargs)

    def watched_next(completed: Any) -> Any:
        with waiting_for(() if completed._deadline.expires else completed.futures):
            return take_next(completed)

    SyncMethodMixin.sync = watched_sync  # type: ignore[method-assign,assignment]
    as_completed.__next__ = watched_next  # type: ignore[method-assign]
