"""The GPU page and the metrics, on the scheduler's own web server."""

import time
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from tornado.web import RequestHandler

from gpulease._dask.broker.outputs import Outputs
from gpulease._dask.broker.owner import Refusal, Strangers
from gpulease._dask.broker.queries import Queries
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._report import page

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


def serve(dask: DaskScheduler, queries: Queries, outputs: Outputs) -> None:
    class Page(RequestHandler):
        def get(self) -> None:
            self.write(page.render(None))

    class Data(RequestHandler):
        def get(self) -> None:
            now = time.time()
            tries = queries.history.since(now - _WINDOW, _MOST_TRIES) + queries.running_tries()
            live = {"now": now, "window": _WINDOW, "queue": queries.queue(), "running": outputs.of_running_tasks()}
            data = page.page_data("GPUs", queries.gpus(), tries, queries.models(), **live)
            self.set_header("Content-Type", "application/json")
            self.write(page.to_json(data))

    pages = [(r".*/gpus", Page), (r".*/gpus\.json", Data)]  # Any prefix, for a proxy
    strangers = Strangers()
    dask.add_pages([(strangers, Refusal), *pages], in_menu="gpus", on_removal=strangers.free_dasks_pages)
    served.add(queries)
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
