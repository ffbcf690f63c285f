"""The GPU page and the metrics, on the scheduler's own web server."""

from __future__ import annotations

import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

from tornado.web import RequestHandler

from gpulease._insight import page
from gpulease._plugins import internals

if TYPE_CHECKING:
    from gpulease._plugins.broker import Broker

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

brokers: weakref.WeakSet[Broker] = weakref.WeakSet()  # Those that run in this process


def serve(broker: Broker) -> None:
    class Page(RequestHandler):
        def get(self) -> None:
            self.write(page.render(None))

    class Data(RequestHandler):
        def get(self) -> None:
            now, overview = time.time(), broker.overview
            tries = broker.history.since(now - _WINDOW, _MOST_TRIES) + overview.running_tries()
            data = page.page_data("GPUs", overview.gpus(), tries, now=now, window=_WINDOW, queue=overview.queue())
            self.set_header("Content-Type", "application/json")
            self.write(page.to_json(data))

    # Any prefix, for a dashboard behind a proxy
    broker.scheduler.http_application.add_handlers(".*", [(r".*/gpus", Page), (r".*/gpus\.json", Data)])
    internals.link_from_dashboard(broker.scheduler, "gpus")
    brokers.add(broker)
    _register_metrics()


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
        for broker in brokers:
            status = broker.overview.status()
            for gpu in status["gpus"]:
                gpu |= {"scheduler": status["scheduler"], "healthy": gpu["health"] == "ok"}
                for name in (name for name in gauges if gpu[name] is not None):
                    gauges[name].add_metric([str(gpu[label]) for label in labels], gpu[name])
            for state in ("running", "waiting"):
                tasks.add_metric([status["scheduler"], state], status[state])
            for result, count in broker.history.results.items():
                tries.add_metric([status["scheduler"], result], count)
        yield from (*gauges.values(), tasks, tries)
