"""Keeping Dask's optimiser from fusing GPU steps with other steps.

Fusion drops annotations, and would make a GPU wait while CPU steps run. Dask optimises arrays, bags and
delayed on the scheduler, so that is where we step in, and only for graphs that have a GPU step.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import distributed.scheduler
from dask._expr import Expr, HLGExpr
from dask._task_spec import Alias, Task
from dask.blockwise import Blockwise, optimize_blockwise
from dask.core import flatten, istask
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from distributed import Scheduler

from gpulease._dask.private.annotated import is_gpu_resource
from gpulease._dask.private.finder import Finder
from gpulease._dask.private.patches import Patches, SharedPatches

_FENCE = "gpulease-step"  # Dask fuses layers only if an annotation that it does not know is equal in both.
_is_ours = ContextVar("gpulease_graph", default=False)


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
        finder, fused_frames = Finder(), set()
        for part in _parts(expr) if _is_ours.get() else ():
            if isinstance(part, HLGExpr) and (optimise := part.low_level_optimizer):
                position = part._parameters.index("low_level_optimizer")
                part.operands[position] = functools.partial(_optimise, optimise, finder)
            elif type(part).__name__ == "Fused" and finder.find([step.operands for step in part.exprs]):
                fused_frames.add(part._name)
        graph, annotations = materialize(expr, **kwargs)
        if fused_frames:
            _unfuse(graph, fused_frames)
        return graph, annotations

    patches.replace(distributed.scheduler, "_materialize_graph", materialize_apart)


def _parts(root: Expr) -> Iterator[Any]:
    stack, seen = [root], set()
    while stack:
        if id(expr := stack.pop()) not in seen:
            seen.add(id(expr))
            yield expr
            stack += (operand for operand in expr.operands if isinstance(operand, Expr))


def _optimise(optimise: Callable[..., Any], finder: Finder, graph: Any, keys: Any) -> Any:
    fences = {name: fence for name, layer in getattr(graph, "layers", {}).items() if (fence := _fence(layer, finder))}
    if not fences:
        return optimise(graph, keys)
    layers = dict(graph.layers)
    for name, fence in fences.items():
        if isinstance(layers[name], Blockwise):
            layers[name] = copy.copy(layers[name])
            layers[name].annotations = {**(layers[name].annotations or {}), _FENCE: fence}
    if optimise.__module__ == "dask.bag.core":
        layers = {name: _without_iterators(layer) for name, layer in layers.items()}
    wanted = list(flatten(keys if isinstance(keys, list | set) else [keys]))
    return optimize_blockwise(HighLevelGraph(layers, graph.dependencies), keys=wanted).cull(set(wanted))


def _without_iterators(layer: Any) -> Any:
    """A bag's step may return a lazy iterator, whose work would be done later and under another lease."""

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
    """Equal for layers that ask for the same and have the same model, and empty for those that need no lease."""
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
    """A dataframe arrives already fused, but each step inside still has a key of its own."""
    for key in [key for key in graph if isinstance(key, tuple) and key[0] in names]:
        if getattr(graph[key], "has_subgraph", bool)():
            steps, last = graph[key].args[:2]
            graph[key] = Alias(key, target=last)
            for step_key, step in steps.items():
                graph.setdefault(step_key, step)
