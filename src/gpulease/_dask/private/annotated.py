"""Making `dask.annotate(resources={"GPU": n})` last, in the client.

Dask drops annotations before any scheduler sees them when one kind of collection feeds another. So each annotated
step's function is wrapped in a `partial` that carries the count. To a cluster without gpulease, that means nothing.
"""

import functools
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import dask
from dask._task_spec import Task as DaskTask
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from gpulease._dask.private.patches import Patches
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.leased import MARK, Leased
from gpulease._model.options import parse_request


class Annotated(Leased):
    """A plain function that asks for GPUs in Dask's own way."""

    def __init__(self, function: object, gpus: float) -> None:
        self._function, self._request = function, _request_for(gpus)

    def _function_id(self) -> str:
        function = self._function
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None)
        body = zlib.crc32(repr((code.co_code, code.co_names, code.co_firstlineno)).encode()) if code else ""
        name = getattr(function, "__qualname__", type(function).__qualname__)
        return f"{getattr(function, '__module__', '')}.{name}:{body}"


_request_for = functools.lru_cache(maxsize=64)(lambda gpus: parse_request({"gpus": gpus}))


def is_gpu_resource(name: object) -> bool:
    return isinstance(name, str) and name.lower() in ("gpu", "gpus")


def keep_annotations(patches: Patches) -> None:
    _after_init(patches, HighLevelGraph, _mark_layers)
    patches.on_import("dask.dataframe.dask_expr._collection", lambda each: _after_init(patches, each.FrameBase, _warn))


def _after_init(patches: Patches, kind: Any, action: Callable[[Any], None]) -> None:
    """For the objects that are made under a GPU annotation."""
    initialise = kind.__init__

    @functools.wraps(initialise)
    def initialise_and_act(self: object, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if gpus_in(dask.get_annotations()):
            action(self)

    patches.replace(kind, "__init__", initialise_and_act)


def gpus_in(annotations: Mapping[str, Any] | None) -> Any:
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
        if (gpus := gpus_in(layer.annotations)) and not hasattr(layer, "gpulease_marked"):
            vars(layer)["gpulease_marked"] = True
            if isinstance(layer, Blockwise):
                layer.task = _marked(layer.task, gpus)
            elif isinstance(layer, MaterializedLayer):
                layer.mapping = {key: _marked(step, gpus) for key, step in layer.mapping.items()}


def _marked(step: Any, gpus: float) -> Any:
    def carrying(function: Any) -> Any:
        if type(function) is not functools.partial or not hasattr(function, MARK):
            function = functools.partial(function)
            setattr(function, MARK, gpus)
        return function

    if type(step) is DaskTask and not step.has_subgraph():
        return DaskTask(step.key, carrying(step.func), *step.args, **step.kwargs)
    if type(step) is tuple and step and callable(step[0]):
        return (carrying(step[0]), *step[1:])
    return step
