"""Reading what a Dask task asks of gpulease."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import lru_cache, partial, reduce

from gpulease._dask.private.finder import Annotated, Finder
from gpulease._dask.private.gpu_steps import is_gpu_resource
from gpulease._dask.private.scheduled import ScheduledTask, in_parts
from gpulease._dask.tasks.command import command
from gpulease._dask.tasks.task import Task
from gpulease._host.child.shell import ShellCommand
from gpulease._ledger.leases import TaskRecord
from gpulease._ledger.records import Demand, Node
from gpulease._model.errors import GPULeaseError, InputError
from gpulease._model.messages import Submission
from gpulease._model.options import group_request, merge_requests
from gpulease._model.request import WHOLE, Leased, ModelKind, ModelSpec, Request
from gpulease._model.text import plain

_NEAR_BYTES = 10**6  # Smaller inputs are not worth a choice of host
_NOWHERE: frozenset[str] = frozenset()


class TaskReader:
    """A reader for the tasks of one graph."""

    def __init__(self, client: str, submission: Submission | None = None) -> None:
        self._client = client
        self._submission = submission
        self._finder = Finder()
        self._function_ids: dict[Leased, str] = {}
        self._specs: dict[Leased, ModelSpec] = {}

    def read(self, task: ScheduledTask) -> TaskRecord | None:
        """Return the task's record, or None if it is ordinary. Never raise: Dask would run it with no lease."""
        try:
            return self._read(task)
        except GPULeaseError as problem:
            return self._failing_record(task.key, problem)
        except Exception as problem:
            message = f"gpulease could not tell what the task {task.key} asks for: {problem!r}."
            return self._failing_record(task.key, GPULeaseError(message))

    def _read(self, task: ScheduledTask) -> TaskRecord | None:
        function = task.function
        resources = task.resources
        if (function.func if type(function) is partial else function) is command:
            raise InputError(
                "gpulease.command makes a task, and runs nothing. Submit what it makes: "
                "[client.submit(gpulease.command(line)) for line in lines]."
            )
        if type(function) is Task and function._roles:
            request = group_request(function._roles)
            return self._record(task, Demand(request, task.workers(), roles=function._roles), "group", None)
        found = self._finder.find(task.node)
        amounts = [amount for name, amount in resources.items() if is_gpu_resource(name)]
        by_resource = [Annotated(function, amount) for amount in amounts if amount and function is not None]
        if not found and not by_resource:
            if amounts:
                task.drop_gpu_resources()
            return None
        if task.actor:
            raise InputError("An actor cannot have a lease. Use gpulease.resident for a model that stays loaded.")
        for each in found:
            if each not in self._function_ids:
                self._function_ids[each] = each._function_id()
                self._specs[each] = each._model() or ModelSpec(self._function_ids[each])
        request = reduce(merge_requests, (each._request for each in (*found, *by_resource)))
        specs = [self._specs[each] for each in found]
        pairs = zip(specs, found, strict=True)
        residents = {spec.id: each._request for spec, each in pairs if spec.kind is ModelKind.RESIDENT}
        if len(residents) > 1:
            request = _with_room_for_all(request, residents.values())
        function_id = "+".join(self._function_ids[each] for each in found) or by_resource[0]._function_id()
        demand = Demand(request, task.workers(), tuple(sorted(in_parts(resources).items())))
        return self._record(task, demand, function_id, _joint_spec(specs))

    def _record(self, task: ScheduledTask, demand: Demand, function_id: str, spec: ModelSpec | None) -> TaskRecord:
        name = str(task.key)
        prefix = task.prefix
        function = task.function
        job = None
        if type(function) is Task and function._is_command:
            lines = (each for each in (function._load(), *task.arguments()) if isinstance(each, ShellCommand))
            prefix = "command"
            if line := next(lines, None):
                name = plain(line.describe())  # Dask's messages cannot carry bytes that are not UTF-8.
                job = line.job
                demand = demand._replace(folder=line.needed_folder)
        demand = _shared(demand)
        spec = spec or _shared_spec(function_id, prefix)
        record = TaskRecord(task.key, self._client, name, _label(prefix, demand), function_id, demand, demand, spec)
        record.job = job
        if self._submission:
            record.start = self._submission
            record.call_index = self._submission.first + int(task.priority[-1])
        return record

    def _failing_record(self, key: Hashable, error: GPULeaseError) -> TaskRecord:
        demand = _shared(Demand(Request()))
        return TaskRecord(key, self._client, str(key), str(key), "", demand, demand, ModelSpec(""), error=error)


def _joint_spec(specs: Sequence[ModelSpec]) -> ModelSpec | None:
    """Return what the steps of one task need loaded, or None if none of them is a resident."""
    shown = sorted({spec for spec in specs if spec.kind is not ModelKind.FUNCTION})
    if len(set(specs)) == 1 or not shown:
        return shown[0] if shown else None
    are_residents = all(spec.kind is ModelKind.RESIDENT for spec in shown)
    return ModelSpec(
        "+".join(sorted({spec.id for spec in specs})),
        " and ".join(spec.name for spec in shown),
        ModelKind.RESIDENT if are_residents else ModelKind.MIXED,
        min((spec.replicas for spec in shown if spec.replicas), default=0),
    )


def _with_room_for_all(request: Request, residents: Collection[Request]) -> Request:
    """Enlarge a request to the sum of its residents. Steps take turns, but residents all stay loaded."""
    request = request._replace(memory=max(request.memory, sum(each.memory for each in residents)))
    if not request.is_share:
        return request
    size = sum(each.gpu_memory for each in residents)
    fraction = sum(each.fraction for each in residents)
    if fraction >= WHOLE or (size and fraction):  # A size and a fraction have no sum until the GPU is known.
        return request._replace(gpus=1, fraction=0, gpu_memory=max(request.gpu_memory, size))
    return request._replace(fraction=max(request.fraction, fraction), gpu_memory=max(request.gpu_memory, size))


_shared_spec = lru_cache(maxsize=1024)(ModelSpec)


@lru_cache(maxsize=1024)
def _shared(demand: Demand) -> Demand:
    """Return one object for all equal demands, of which there may be millions."""
    return demand


@lru_cache(maxsize=1024)
def _label(function: str, demand: Demand) -> str:
    return f"{function}: {demand.describe()}"


def hosts_near(task: ScheduledTask, nodes: Mapping[str, Node]) -> frozenset[str]:
    """Return the hosts that hold most of the task's inputs."""
    held: dict[str, int] = {}
    for size, workers in task.inputs():
        for host in {nodes[worker].offer.host for worker in workers if worker in nodes}:
            held[host] = held.get(host, 0) + size
    most = max(held.values(), default=0)
    return frozenset(host for host, size in held.items() if size == most) if most >= _NEAR_BYTES else _NOWHERE
