"""Making `dask.annotate(resources={"GPU": n})` last, in the client. This uses Dask's private parts.

Dask drops annotations before any scheduler sees them when one kind of collection feeds another. So the
request also goes into each annotated step's function, where the broker finds it like any other.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import dask
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from gpulease._core.errors import GPULeaseWarning
from gpulease._plugins.internals import DaskTask
from gpulease._plugins.jobs import is_gpu_resource, kind_of
from gpulease._runner.site.gpulease_caps import when_imported
from gpulease._tasks.task import Task, call_annotated


def keep_annotations() -> None:
    _after_init(HighLevelGraph, _mark_layers)
    when_imported("dask.dataframe.dask_expr._collection", lambda module: _after_init(module.FrameBase, _warn))


def _after_init(kind: Any, action: Callable[[Any], None]) -> None:
    """For the objects that are made under a GPU annotation."""
    initialise = kind.__init__

    @functools.wraps(initialise)
    def initialise_and_act(self: object, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if _gpus_in(dask.get_annotations()):
            action(self)

    kind.__init__ = initialise_and_act


def _gpus_in(annotations: Mapping[str, Any] | None) -> Any:
    resources = (annotations or {}).get("resources")
    return isinstance(resources, dict) and next((n for name, n in resources.items() if is_gpu_resource(name)), 0)


def _warn(_: object) -> None:
    warnings.warn(
        "Dask dataframes drop annotations, so this step would get no GPU. Wrap its function "
        "instead: df.map_partitions(gpulease.task(function), meta=...).",
        GPULeaseWarning,
        stacklevel=1,
    )


def _mark_layers(graph: HighLevelGraph) -> None:
    for layer in graph.layers.values():
        if (gpus := _gpus_in(layer.annotations)) and not hasattr(layer, "gpulease_marked"):
            vars(layer)["gpulease_marked"] = True
            if isinstance(layer, Blockwise):
                layer.task = _marked(layer.task, gpus)
            elif isinstance(layer, MaterializedLayer):
                layer.mapping = {key: _marked(step, gpus) for key, step in layer.mapping.items()}


def _marked(step: Any, gpus: float) -> Any:
    def carrying(function: Any) -> Any:
        if getattr(function, "func", None) is call_annotated:
            return function
        return functools.partial(call_annotated, _request(kind_of(function), gpus), function)

    if type(step) is DaskTask and not step.has_subgraph():
        return DaskTask(step.key, carrying(step.func), *step.args, **step.kwargs)
    if type(step) is tuple and step and callable(step[0]):
        return (carrying(step[0]), *step[1:])
    return step


@functools.lru_cache(maxsize=1024)
def _request(kind: str, gpus: float) -> Task[..., Any]:
    """It is never called. Its function only tells the kinds apart, for the reuse of processes."""
    return Task(functools.partial(str, kind), {"gpus": gpus})
