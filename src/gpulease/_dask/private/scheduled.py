"""The tasks on Dask's scheduler, as the broker sees them: each by itself, and as a graph."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from time import time
from typing import Any

from dask._task_spec import DataNode
from dask._task_spec import Task as DaskTask
from distributed import Scheduler
from distributed.scheduler import TaskState

from gpulease._dask.private.gpu_steps import is_gpu_resource
from gpulease._model.request import WHOLE

_MARK = "gpulease"  # The annotation that routes a task to the agent.
_RESTRICTIONS = {"resources", "workers", "restrictions", "allow_other_workers", "loose_restrictions"}
_HOLD: dict[str, float] = {"gpulease-lease": 1}  # No worker offers it, so the task rests in `no-worker`.
_ENDED = ("memory", "erred")


def stimulus() -> str:
    return f"gpulease-{time()}"


def in_parts(resources: Mapping[str, float]) -> dict[str, int]:
    """Return Dask's resources other than GPUs, in the ledger's integers."""
    return {name: round(amount * WHOLE) for name, amount in resources.items() if not is_gpu_resource(name)}


def is_leased(ts: Any) -> bool:
    return bool(ts.annotations) and _MARK in ts.annotations


class ScheduledTask:
    __slots__ = ("_scheduler", "_ts")
    state: str
    retries: int
    exception_text: str

    def __init__(self, scheduler: Scheduler, ts: TaskState) -> None:
        self._scheduler = scheduler
        self._ts = ts

    def __getattr__(self, name: str) -> Any:
        if name not in ("key", "state", "retries", "priority", "actor", "exception_text"):
            raise AttributeError(name)
        return getattr(self._ts, name)

    @property
    def prefix(self) -> str:
        return self._ts.prefix.name

    @property
    def node(self) -> object:
        """The node in which the finder searches, or None if the task is mere data."""
        return None if isinstance(self._ts.run_spec, DataNode) else self._ts.run_spec

    @property
    def function(self) -> Any:
        return self._ts.run_spec.func if isinstance(self._ts.run_spec, DaskTask) else None

    @property
    def resources(self) -> Mapping[str, float]:
        return self._ts.resource_restrictions or {}

    def arguments(self) -> Iterator[object]:
        return (getattr(each, "value", each) for each in getattr(self._ts.run_spec, "args", ()))

    def workers(self) -> frozenset[str]:
        """Return the workers that the user's own `workers=` allows. An empty set allows all."""
        ts = self._ts
        hosts = map(self._scheduler.coerce_hostname, ts.host_restrictions or ())
        return frozenset(() if ts.loose_restrictions else (*(ts.worker_restrictions or ()), *map(str, hosts)))

    def inputs(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the size of each input, and the workers that have it."""
        return ((each.get_nbytes(), [ws.address for ws in each.who_has or ()]) for each in self._ts.dependencies)

    def missing_inputs(self) -> list[Hashable]:
        return [each.key for each in self._ts.waiting_on or ()]

    def use_retry(self) -> None:
        self._ts.retries -= 1

    def clear_suspicion(self) -> None:
        """Forget that workers have died under the task. After a few, Dask would fail it."""
        self._ts.suspicious = 0

    def drop_gpu_resources(self) -> None:
        others = {name: amount for name, amount in self.resources.items() if not is_gpu_resource(name)}
        self._ts.resource_restrictions = others or None

    def hold(self) -> None:
        """Keep Dask from placing the task, and mark it for the agent."""
        ts = self._ts
        ts.resource_restrictions = _HOLD
        ts.worker_restrictions = ts.host_restrictions = None
        ts.loose_restrictions = False
        if not is_leased(ts):
            ts.annotations = {**(ts.annotations or {}), _MARK: True}

    def make_ordinary(self) -> None:
        """Undo `hold`, and restore the restrictions that the task was submitted with."""
        ts = self._ts
        own = {name: value for name, value in (ts.annotations or {}).items() if name != _MARK}
        ts.resource_restrictions = ts.worker_restrictions = None
        self._scheduler._apply_annotations([ts], {name: {ts.key: own[name]} for name in _RESTRICTIONS & own.keys()})
        ts.annotations = own


class Graph:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._tasks = scheduler.tasks
        self.held: dict[Hashable, tuple[Any, bool]] = {}  # With their own restrictions

    def state(self, key: Hashable) -> str:
        return self._tasks[key].state if key in self._tasks else "forgotten"

    def inputs(self, key: Hashable) -> list[Hashable]:
        """Return the inputs that are still to be made."""
        dependencies = self._tasks[key].dependencies if key in self._tasks else ()
        return [each.key for each in dependencies if each.state not in _ENDED]

    def users(self, key: Hashable) -> Iterable[Hashable]:
        """Return the unfinished tasks that take its result."""
        dependents = self._tasks[key].dependents if key in self._tasks else ()
        return (each.key for each in dependents if each.state not in _ENDED)

    def is_wanted(self, key: Hashable) -> bool:
        return bool(self._tasks[key].who_wants)

    def can_hold(self, key: Hashable) -> bool:
        ts = self._tasks[key]
        return ts.state in ("released", "waiting", "queued") and bool(ts.run_spec) and not ts.actor

    def hold(self, key: Hashable) -> None:
        ts = self._tasks[key]
        cause = stimulus()
        next_steps = self._scheduler.transition(key, "released", cause) if ts.state == "queued" else {}
        self.held[key] = ts.resource_restrictions, ts.loose_restrictions
        ts.resource_restrictions = _HOLD
        ts.loose_restrictions = False
        self._scheduler.transitions(next_steps, cause)

    def lift(self, key: Hashable) -> None:
        """Stop holding a task. This is safe within a transition. If the task was ready, it also needs `resume`."""
        own = self.held.pop(key)
        if ts := self._tasks.get(key):
            ts.resource_restrictions, ts.loose_restrictions = own

    def resume(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if self.state(key) == "no-worker" and key not in self.held:
                self._scheduler.transitions({key: "processing"}, stimulus())

    def threads(self) -> int:
        return self._scheduler.total_nthreads  # type: ignore[no-any-return]

    def idle_threads(self) -> int:
        return sum(max(0, ws.nthreads - len(ws.processing) + len(ws.long_running)) for ws in self._scheduler.running)
