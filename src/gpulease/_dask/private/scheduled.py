"""One task on Dask's scheduler, as the broker sees it."""

from collections.abc import Hashable, Iterator, Mapping
from time import time
from typing import Any

from dask._task_spec import DataNode
from dask._task_spec import Task as DaskTask
from distributed import Scheduler
from distributed.scheduler import TaskState

from gpulease._dask.private.annotated import is_gpu_resource

_MARK = "gpulease"  # The annotation that routes a task to the agent.
_RESTRICTIONS = {"resources", "workers", "restrictions", "allow_other_workers", "loose_restrictions"}
HOLD: dict[str, float] = {"gpulease-lease": 1}  # No worker offers it, so the task rests in `no-worker`.


def stimulus() -> str:
    return f"gpulease-{time()}"


def is_leased(ts: Any) -> bool:
    return bool(ts.annotations) and _MARK in ts.annotations


class ScheduledTask:
    __slots__ = ("_scheduler", "_ts")

    def __init__(self, scheduler: Scheduler, ts: TaskState) -> None:
        self._scheduler, self._ts = scheduler, ts

    def __getattr__(self, name: str) -> Any:
        if name not in ("key", "state", "retries", "priority", "actor", "exception_text"):
            raise AttributeError(name)
        return getattr(self._ts, name)

    @property
    def prefix(self) -> str:
        return self._ts.prefix.name

    @property
    def node(self) -> object:
        """For the finder. None for mere data."""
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
        """What the user's own `workers=` allows. Empty for any."""
        ts = self._ts
        hosts = map(self._scheduler.coerce_hostname, ts.host_restrictions or ())
        return frozenset(() if ts.loose_restrictions else (*(ts.worker_restrictions or ()), *map(str, hosts)))

    def inputs(self) -> Iterator[tuple[int, list[str]]]:
        """The size of each, and the workers that have it."""
        return ((each.get_nbytes(), [ws.address for ws in each.who_has or ()]) for each in self._ts.dependencies)

    def missing_inputs(self) -> list[Hashable]:
        return [each.key for each in self._ts.waiting_on or ()]

    def use_retry(self) -> None:
        self._ts.retries -= 1

    def clear_suspicion(self) -> None:
        """Dask fails a task once a few of its workers have died."""
        self._ts.suspicious = 0

    def drop_gpu_resources(self) -> None:
        others = {name: amount for name, amount in self.resources.items() if not is_gpu_resource(name)}
        self._ts.resource_restrictions = others or None

    def hold(self) -> None:
        """Keep Dask from placing the task, and mark it for the agent."""
        ts = self._ts
        ts.resource_restrictions = HOLD
        ts.worker_restrictions = ts.host_restrictions = None
        ts.loose_restrictions = False
        if not is_leased(ts):
            ts.annotations = {**(ts.annotations or {}), _MARK: True}

    def let_go(self) -> None:
        """Make it an ordinary task again, with the restrictions that it was submitted with."""
        ts = self._ts
        own = {name: value for name, value in (ts.annotations or {}).items() if name != _MARK}
        ts.resource_restrictions = ts.worker_restrictions = None
        self._scheduler._apply_annotations([ts], {name: {ts.key: own[name]} for name in _RESTRICTIONS & own.keys()})
        ts.annotations = own
