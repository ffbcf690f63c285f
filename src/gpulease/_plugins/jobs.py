"""Reading what a Dask task asks of gpulease."""

from __future__ import annotations

import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import Any

from dask.typing import Key
from distributed import Scheduler

from gpulease._core.book import Demand, Node, Order
from gpulease._core.decisions import Grant
from gpulease._core.errors import GPULeaseError, InputError
from gpulease._core.lease import Usage
from gpulease._core.request import WHOLE, Request, merge_requests, parse_request
from gpulease._core.text import plain
from gpulease._plugins import internals, messages
from gpulease._plugins.finder import Finder
from gpulease._runner.shell import ShellJob
from gpulease._tasks.command import command
from gpulease._tasks.task import Task, live_tasks

_NEAR_BYTES = 10**6  # Smaller inputs are not worth a choice of host
_NOWHERE: frozenset[str] = frozenset()


@dataclass(eq=False, slots=True)
class Job:
    """A Dask task that needs a lease."""

    asked: Demand
    demand: Demand  # Larger than `asked` after running out of memory
    kind: str
    client: str
    name: str  # For people
    sort: str  # The same for tasks that run the same function with the same request
    queued: float = 0
    order: Order = ()
    error: GPULeaseError | None = None  # What it fails with instead of running
    fresh: bool = False  # It has run out of memory in a warm process
    grants: dict[int, Grant] = field(default_factory=dict)  # By lease; a group has one for each rank
    workers: tuple[str, ...] = ()  # Of a group's latest try, by rank
    retries: int = 0  # How many it had left then
    leader: str = ""  # The worker that runs a group
    usage: Usage | None = None
    submission: int = 0  # Graphs are numbered as they arrive.
    restarts: int = 0  # How many of its tries have begun
    not_before: int = 0  # Until then, a try on a lost worker may still be writing its checkpoint


def now_ms() -> int:
    """The ledger's clock."""
    return int(time.monotonic() * 1000)


def is_gpu_resource(name: object) -> bool:
    return isinstance(name, str) and name.lower() in ("gpu", "gpus")


def in_parts(resources: Mapping[str, float]) -> dict[str, int]:
    """Dask's other resources, in the ledger's integers."""
    return {name: round(amount * WHOLE) for name, amount in resources.items() if not is_gpu_resource(name)}


class JobReader:
    """Reads the tasks of one graph."""

    def __init__(self, scheduler: Scheduler, client: str) -> None:
        self._scheduler, self._client = scheduler, client
        self._finder = Finder() if live_tasks else None
        self._kinds: dict[object, str] = {}

    def read(self, ts: internals.TaskState) -> Job | None:
        """None for an ordinary task. Dask would swallow an exception, and run the task with no lease."""
        try:
            return self._read(ts)
        except Exception as problem:
            error = GPULeaseError(f"gpulease could not tell what the task {ts.key} asks for: {problem!r}.")
            demand, name = _shared(Demand(Request())), str(ts.key)
            return Job(
                demand, demand, "", self._client, name, name, error=problem if type(problem) is InputError else error
            )

    def _read(self, ts: internals.TaskState) -> Job | None:
        if _function_of(ts.run_spec) is command:
            raise InputError(
                "gpulease.command makes a task, and runs nothing. Submit what it makes: "
                "[client.submit(gpulease.command(line)) for line in lines]."
            )
        found = (
            self._finder.find(ts.run_spec) if self._finder and not isinstance(ts.run_spec, internals.DataNode) else ()
        )
        if isinstance(group := getattr(ts.run_spec, "func", None), Task) and group._roles:
            return self._read_group(ts, group)
        if not found and not any(map(is_gpu_resource, ts.resource_restrictions or ())):
            return None
        workers, resources = internals.restrictions_of(self._scheduler, ts)
        amounts = [amount for name, amount in resources.items() if is_gpu_resource(name) and amount != 0]
        if not found and not (amounts and isinstance(ts.run_spec, internals.DaskTask)):
            internals.set_resources(ts, {n: amount for n, amount in resources.items() if not is_gpu_resource(n)})
            return None
        request, error = Request(), None
        try:
            if ts.actor:
                raise InputError("An actor cannot have a lease. Keep the state in a global of a task's module.")
            requests = [task._request for task in found] + [parse_request({"gpus": n}) for n in amounts]
            request = reduce(merge_requests, requests)
        except GPULeaseError as problem:
            error = problem
        demand = _shared(Demand(request, workers, tuple(sorted(in_parts(resources).items()))))
        for task in found:
            if task not in self._kinds:
                self._kinds[task] = task._kind()
        kind = "+".join(self._kinds[task] for task in found) or kind_of(ts.run_spec)
        return Job(demand, demand, kind, self._client, *_names(ts, demand), error=error)

    def _read_group(self, ts: internals.TaskState, group: Task[Any, Any]) -> Job:
        timeouts = [role.request.timeout_ms for role in group._roles if not role.serves]
        workers, _ = internals.restrictions_of(self._scheduler, ts)
        demand = Demand(Request(timeout_ms=max(timeouts) * all(timeouts)), workers, roles=group._roles)
        return Job(demand, demand, "group", self._client, *_names(ts, demand))


def _function_of(node: object) -> object:
    function = node.func if isinstance(node, internals.DaskTask) else None
    return function.func if type(function) is partial else function


@lru_cache(maxsize=1024)
def _shared(demand: Demand) -> Demand:
    """One object for equal demands, of which there may be millions."""
    return demand


def _names(ts: internals.TaskState, demand: Demand) -> tuple[str, str]:
    function = getattr(ts.run_spec, "func", None)
    if not (isinstance(function, Task) and function._is_command):
        return str(ts.key), _sort(ts.prefix.name, demand)
    arguments = (getattr(each, "value", each) for each in getattr(ts.run_spec, "args", ()))
    job = next((each for each in (function._load(), *arguments) if isinstance(each, ShellJob)), None)
    # Dask's messages cannot carry the bytes of a command that is not UTF-8.
    return plain(job.describe()) if job else str(ts.key), _sort("command", demand)


@lru_cache(maxsize=1024)
def _sort(function: str, demand: Demand) -> str:
    return f"{function}: {demand.describe()}"


def kind_of(node: object) -> str:
    """For a function that is not wrapped in `task`."""
    function = node
    while isinstance(function, internals.DaskTask | partial):
        function = function.func
    code = getattr(function, "__code__", None)
    body = zlib.crc32(repr((code.co_code, code.co_names, code.co_firstlineno)).encode()) if code else ""
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{getattr(function, '__module__', '')}.{name}:{body}"


def hosts_near(ts: internals.TaskState, nodes: Mapping[str, Node]) -> frozenset[str]:
    """Those that hold most of the task's inputs."""
    held: dict[str, int] = {}
    for dependency in ts.dependencies:
        holders = filter(None, (nodes.get(ws.address) for ws in dependency.who_has or ()))
        for host in {node.offer.host for node in holders}:
            held[host] = held.get(host, 0) + dependency.get_nbytes()
    most = max(held.values(), default=0)
    return frozenset(host for host, size in held.items() if size == most) if most >= _NEAR_BYTES else _NOWHERE


def grant_message(key: Key | None, grant: Grant, job: Job, request: Request) -> dict[str, object]:
    """Most of what `Tenancy.grant` takes."""
    return {
        "op": messages.GRANT,
        "key": key,
        "lease": grant.lease,
        "lane": grant.lane,
        "gpus": [gpu.uuid for gpu in grant.gpus],
        "fraction": grant.fraction,
        "gpu_memory": grant.gpu_memory,
        "request": tuple(request),
        "kind": job.kind,
        "restarts": grant.restarts,
        "submission": job.submission,
    }
