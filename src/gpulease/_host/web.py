"""The live page and the metrics. Pages show commands, so the host's other users are refused."""

from __future__ import annotations

import os
import socket
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.httputil import HTTPServerRequest
from tornado.routing import Matcher
from tornado.web import Application, HTTPError, RedirectHandler, RequestHandler

from gpulease._ledger.broker.queries import Queries
from gpulease._report import page, tables

_WINDOW = 600  # Seconds of the timeline
_MOST_TRIES = 5000
_GAUGES = {
    "memory": ("memory_bytes", "The GPU's size"),
    "leased": ("leased_bytes", "How much of it is leased"),
    "leased_fraction": ("leased_ratio", "The part of it that is leased"),
    "used": ("used_bytes", "How much of it the driver sees in use"),
    "outside_memory": ("outside_bytes", "How much of it processes outside the cluster hold"),
    "utilisation": ("utilisation_percent", "How busy the driver says it is"),
    "healthy": ("healthy", "1 if it can be leased"),
}

served: weakref.WeakSet[Queries] = weakref.WeakSet()  # Of the brokers in this process
_OPEN = ("/metrics", "/health")  # They name no command.


def routes(
    queries: Queries, outputs: Callable[[], list[dict[str, Any]]], strangers: Strangers, *, has_dask: bool = True
) -> list[tuple[Any, type[RequestHandler]]]:
    """Return the handlers of the live page, and add the broker to the metrics. `outputs` gives what tasks print."""

    class Page(RequestHandler):
        def get(self) -> None:
            self.write(page.render(None))

    class Data(RequestHandler):
        def get(self) -> None:
            now = time.time()
            tries = queries.history.since(now - _WINDOW, _MOST_TRIES) + queries.running_tries()
            queue = [group | {"tasks": tables.count_of(group)} for group in queries.queue()]
            gpus = [gpu | {"remarks": tables.remarks_on(gpu)} for gpu in queries.gpus()]
            live = {"now": now, "window": _WINDOW, "queue": queue, "running": outputs(), "has_dask": has_dask}
            data = page.page_data("GPUs", gpus, tries, queries.models(), **live)
            self.set_header("Content-Type", "application/json")
            self.write(page.to_json(data))

    served.add(queries)
    _register_metrics()
    return [(strangers, Refusal), (r".*/gpus", Page), (r".*/gpus\.json", Data)]  # Any prefix, for a proxy


def serve_alone(listener: socket.socket, queries: Queries, outputs: Callable[[], list[dict[str, Any]]]) -> HTTPServer:
    """Serve the page, with the two paths that Dask's server would have."""

    class Metrics(RequestHandler):
        def get(self) -> None:
            try:
                import prometheus_client
            except ImportError:
                raise HTTPError(404) from None
            self.set_header("Content-Type", prometheus_client.CONTENT_TYPE_LATEST)
            self.write(prometheus_client.generate_latest())

    class Health(RequestHandler):
        def get(self) -> None:
            self.write("ok")

    own = [("/metrics", Metrics), ("/health", Health), ("/", RedirectHandler, {"url": "/gpus"})]
    handlers: Any = [*routes(queries, outputs, Strangers(), has_dask=False), *own]
    server = HTTPServer(Application(handlers, log_function=lambda _: None))
    server.add_socket(listener)
    return server


@cache
def _register_metrics() -> None:
    with suppress(ImportError):  # Without it, Dask has no /metrics either.
        import prometheus_client

        prometheus_client.REGISTRY.register(_Collector())


class _Collector:
    def describe(self) -> list[Any]:
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        labels = ["scheduler", "host", "index", "uuid", "model"]
        gauges = {
            name: GaugeMetricFamily(f"gpulease_gpu_{metric}", text, labels=labels)
            for name, (metric, text) in _GAUGES.items()
        }
        tasks = GaugeMetricFamily("gpulease_tasks", "Tasks that need a lease", labels=["scheduler", "state"])
        tries = CounterMetricFamily("gpulease_tries", "Tries that have ended", labels=["scheduler", "result"])
        for queries in served:
            status = queries.status()
            for gpu in status["gpus"]:
                gpu |= {"scheduler": status["scheduler"], "healthy": gpu["health"] == "ok"}
                for name in (name for name in gauges if gpu[name] is not None):
                    gauges[name].add_metric([str(gpu[label]) for label in labels], gpu[name])
            for state in ("running", "waiting"):
                tasks.add_metric([status["scheduler"], state], status[state])
            for result, count in queries.history.results.items():
                tries.add_metric([status["scheduler"], result], count)
        yield from (*gauges.values(), tasks, tries)


class Strangers(Matcher):
    """Matches the requests of other users."""

    def __init__(self) -> None:
        self._guarded: tuple[str, ...] = ("",)  # The endings of the paths

    def free_dasks_pages(self) -> None:
        """Guard only our own pages, because gpulease has left the cluster."""
        self._guarded = ("/gpus", "/gpus.json")

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        is_private = request.path.endswith(self._guarded) and request.path not in _OPEN
        return {} if is_private and _user_of(request) != os.geteuid() else None


class Refusal(RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("These pages are only for the user whose jobs they show.\n")


def _user_of(request: HTTPServerRequest) -> int | None:
    """Return the owner of the connection's other end, if that is on this host."""
    connection = request.connection.stream.socket  # type: ignore[union-attr]
    with suppress(OSError):
        theirs, ours = (f":{address[1]:04X}" for address in (connection.getpeername(), connection.getsockname()))
        for table in ("/proc/net/tcp", "/proc/net/tcp6"):
            with open(table) as rows:
                for _, local, remote, state, _, _, _, user, *_ in map(str.split, rows):
                    if local.endswith(theirs) and remote.endswith(ours) and state == "01":  # Established
                        return int(user)
    return None
