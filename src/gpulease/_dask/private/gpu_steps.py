"""Keeping the GPU steps of arrays, bags and delayed as they were written.

In the client: Dask drops `dask.annotate(resources={"GPU": n})` when one kind of collection feeds another. So each such
step's function is wrapped in a `partial` that carries the count. To a cluster without gpulease, that means nothing.

On the scheduler: Dask's optimiser fuses steps, which drops annotations, and would make a GPU wait while CPU steps run.
So we step in there, but only for graphs that have a GPU step. Such a graph fuses only blockwise, and never a GPU step
with one that has another request or model. Steps that the client has fused already, as `dask.optimize` does, get one
lease that satisfies them all.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import dask
import distributed.scheduler
from dask._expr import Expr, HLGExpr
from dask._task_spec import Alias, Task
from dask._task_spec import Task as DaskTask
from dask.blockwise import Blockwise, optimize_blockwise
from dask.core import flatten, istask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import Scheduler

from gpulease._dask.private.finder import Finder
from gpulease._dask.private.patches import Patches, SharedPatches
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.request import MARK

_FENCE = "gpulease-step"  # Dask fuses layers only if an annotation that it does not know is equal in both.
_is_ours = ContextVar("gpulease_graph", default=False)


def is_gpu_resource(name: object) -> bool:
    return isinstance(name, str) and name.lower() in ("gpu", "gpus")


def keep_annotations(patches: Patches) -> None:
    _after_init(patches, HighLevelGraph, _mark_layers)
    patches.on_import("dask.dataframe.dask_expr._collection", lambda each: _after_init(patches, each.FrameBase, _warn))


def _after_init(patches: Patches, kind: Any, action: Callable[[Any], None]) -> None:
    """Run `action` on each object of this class that is made under a GPU annotation."""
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
        gpus = gpus_in(layer.annotations)
        if gpus and not hasattr(layer, "gpulease_marked"):
            vars(layer)["gpulease_marked"] = True
            if isinstance(layer, Blockwise):
                layer.task = _marked(layer.task, gpus)
            elif isinstance(layer, MaterializedLayer):
                layer.mapping = {key: _marked(step, gpus) for key, step in layer.mapping.items()}


def _marked(step: Any, gpus: float) -> Any:
    def with_mark(function: Any) -> Any:
        if type(function) is not functools.partial or not hasattr(function, MARK):
            function = functools.partial(function)
            setattr(function, MARK, gpus)
        return function

    if type(step) is DaskTask and not step.has_subgraph():
        return DaskTask(step.key, with_mark(step.func), *step.args, **step.kwargs)
    if type(step) is tuple and step and callable(step[0]):
        return (with_mark(step[0]), *step[1:])
    return step


def keep_gpu_steps_apart(patches: Patches, scheduler: Scheduler) -> None:
    update_graph = scheduler.stream_handlers["update-graph"]

    async def update_our_graph(*args: Any, **kwargs: Any) -> None:
        token = _is_ours.set(True)  # It reaches the thread that works on the graph.
        try:
            await update_graph(*args, **kwargs)
        finally:
            _is_ours.reset(token)

    patches.enter_context(_materializing.held_by(scheduler.id))
    patches.update(scheduler.stream_handlers, {"update-graph": update_our_graph})


@SharedPatches
def _materializing(patches: Patches) -> None:
    materialize = distributed.scheduler._materialize_graph

    def materialize_apart(expr: Expr, **kwargs: Any) -> Any:
        finder = Finder()
        fused_frames = set()
        for part in _parts(expr) if _is_ours.get() else ():
            if isinstance(part, HLGExpr) and part.low_level_optimizer:
                position = part._parameters.index("low_level_optimizer")
                part.operands[position] = functools.partial(_optimise, part.low_level_optimizer, finder)
            elif type(part).__name__ == "Fused" and finder.find([step.operands for step in part.exprs]):
                fused_frames.add(part._name)
        graph, annotations = materialize(expr, **kwargs)
        if fused_frames:
            _unfuse(graph, fused_frames)
        return graph, annotations

    patches.replace(distributed.scheduler, "_materialize_graph", materialize_apart)


def _parts(root: Expr) -> Iterator[Any]:
    stack = [root]
    seen = set()
    while stack:
        expr = stack.pop()
        if id(expr) not in seen:
            seen.add(id(expr))
            yield expr
            stack += (operand for operand in expr.operands if isinstance(operand, Expr))


def _optimise(optimise: Callable[..., Any], finder: Finder, graph: Any, keys: Any) -> Any:
    fences = {name: _fence(layer, finder) for name, layer in getattr(graph, "layers", {}).items()}
    if not any(fences.values()):
        return optimise(graph, keys)
    layers = dict(graph.layers)
    for name, fence in fences.items():
        if fence and isinstance(layers[name], Blockwise):
            layers[name] = copy.copy(layers[name])
            layers[name].annotations = {**(layers[name].annotations or {}), _FENCE: fence}
    if optimise.__module__ == "dask.bag.core":
        layers = {name: _without_iterators(layer) for name, layer in layers.items()}
    wanted = list(flatten(keys if isinstance(keys, list | set) else [keys]))
    return optimize_blockwise(HighLevelGraph(layers, graph.dependencies), keys=wanted).cull(set(wanted))


def _without_iterators(layer: Any) -> Any:
    """Make each step of a bag return a list. A lazy iterator's work would be done later, under another lease."""

    def listed(value: Any) -> Any:  # Local, so that it travels by value to workers without gpulease
        return list(value) if isinstance(value, Iterator) else value

    if isinstance(layer, Blockwise):
        layer = copy.copy(layer)
        layer.task = Task(layer.task.key, listed, layer.task)
        vars(layer).pop("_cached_dict", None)
    if not isinstance(layer, MaterializedLayer):
        return layer
    steps = {key: (listed, step) if istask(step) else step for key, step in layer.mapping.items()}
    return MaterializedLayer(steps, annotations=layer.annotations)


def _fence(layer: Any, finder: Finder) -> str:
    """Return a text that is equal for layers with the same request and model, and empty if they need no lease."""
    resources = (layer.annotations or {}).get("resources") or {}
    annotated = callable(resources) or any(map(is_gpu_resource, resources))
    contents: object = None
    if isinstance(layer, Blockwise):
        contents = [layer.task, [value for value, index in layer.indices if index is None]]
    elif isinstance(layer, MaterializedLayer):
        contents = list(layer.mapping.values())
    requests = {(task._request, task._model()) for task in finder.find(contents)}
    return repr((sorted(map(repr, requests)), resources)) if requests or annotated else ""


def _unfuse(graph: dict[Any, Any], names: set[str]) -> None:
    """Split the steps of a dataframe, which arrives fused. Each step inside still has a key of its own."""
    for key in [key for key in graph if isinstance(key, tuple) and key[0] in names]:
        if getattr(graph[key], "has_subgraph", bool)():
            steps, last = graph[key].args[:2]
            graph[key] = Alias(key, target=last)
            for step_key, step in steps.items():
                graph.setdefault(step_key, step)
