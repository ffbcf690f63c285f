"""The answers, as plain data, to clients that look at the tasks or steer them."""

import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cachetools import FIFOCache

from gpulease._ledger.broker.history import History
from gpulease._ledger.broker.roster import Roster
from gpulease._ledger.broker.scheduler import Scheduler, now_ms, unix_time
from gpulease._ledger.leases import LeaseRecord, LeaseTable, TaskRecord
from gpulease._ledger.quota import Quota
from gpulease._ledger.records import Copy, WorkerGpu
from gpulease._model.events import Try
from gpulease._model.gpu import CAUSED_BY_OWN_TASKS, Use, Waiter, is_host
from gpulease._model.lease import Usage
from gpulease._model.messages import Pardon, Question, Reprioritise
from gpulease._model.request import WHOLE
from gpulease._model.text import format_duration, plural
from gpulease._report.advice import advise_on_loads

_MOST_EXPLAINED = 100  # Queues of waiting tasks
_MOST_MODELS = 50
_MOST_OUTSIDERS = 100
_TURN = "its turn"


def try_of(lease: LeaseRecord, start: float, end: float, result: str, usage: Usage | None = None) -> Try:
    grant = lease.grant
    task = lease.task
    sizes = [gpu.memory for gpu in grant.gpus if gpu.memory]
    return Try(
        name=task.name,
        gpus=tuple(gpu.uuid for gpu in grant.gpus),
        queued=task.queued,
        start=start,
        end=end,
        result=result,
        label=task.label,
        key=str(task.key),
        job=task.job.describe() if task.job else "",
        fraction=grant.fraction / WHOLE,
        leased_memory=grant.gpu_memory or min(sizes, default=None),
        peak_gpu_memory=usage and usage.peak_gpu_memory,
        asked_ram=task.demand.request.memory,
        peak_ram=usage.peak_memory if usage else 0,
    )


@dataclass(eq=False)
class Queries:
    _scheduler: Scheduler
    _table: LeaseTable
    history: History
    _waiters: Mapping[str, Sequence[Waiter]]
    _roster: Roster
    _changed: Callable[[], None]

    def __post_init__(self) -> None:
        self._ledger = self._table.ledger
        self.readings: dict[str, Use] = {}  # By UUID
        self._outsiders: FIFOCache[str, None] = FIFOCache(_MOST_OUTSIDERS)  # For reports
        self._scheduler.answer(
            {
                Question.STATUS: self.status,
                Question.EXPLAIN: self._explain,
                Question.HISTORY: self._history,
                Question.USAGE: self._usage,
                Question.DRAIN: self._drain,
                Question.PAUSE: self._pause,
                Question.LIMIT: self._set_limit,
                Question.PRIORITY: self._set_priority,
            }
        )

    def note_readings(self, readings: Mapping[str, Use]) -> None:
        self.readings |= readings
        for uuid, use in readings.items():
            if gpu := self._roster.seen.get(uuid):
                for outsider in use.outsiders:
                    self._outsiders[f"GPU {gpu['host']}:{gpu['index']}: {outsider.describe()}"] = None

    def status(self) -> dict[str, Any]:
        address, web = self._scheduler.addresses()
        models = self.models()
        return {
            "scheduler": address,
            "dashboard": f"{web}/gpus",
            "workers": len(self._ledger.nodes),
            "running": len(self._table.occupants()),
            "waiting": len(self._ledger.waiting.tickets) + len(self._table.resting),
            **self.history.results,
            "gpus": self.gpus(),
            "queue": self.queue(),
            "others_waiting": [waiter.as_data(time.time()) for each in self._waiters.values() for waiter in each],
            "models": models,
            "advice": advise_on_loads(models),
        }

    def models(self) -> list[dict[str, Any]]:
        """Return the models that are known to have been loaded, the costliest first."""
        known = [m for m in self._table.models.all() if m.is_load_sure or (m.is_worth_keeping and m.copies)]
        return [
            {
                "name": model.spec.name,
                "copies": sum(map(_is_there, model.copies)),
                "loads": model.loads,
                "reloads": model.reloads,
                "calls": model.calls,
                "loading_seconds": model.loading_ms / 1000,
                "working_seconds": (model.total_ms - model.loading_ms) / 1000,
            }
            for model in sorted(known, key=lambda model: (-model.loading_ms, model.spec.name))[:_MOST_MODELS]
        ]

    def gpus(self) -> list[dict[str, Any]]:
        holders: dict[str, list[dict[str, Any]]] = {}
        for lease, start in self._running():
            for gpu in lease.grant.gpus:
                task = lease.task
                holder = {"key": str(task.key), "name": task.name, "seconds": time.time() - start}
                holder["job"] = task.job and task.job._asdict()
                holders.setdefault(gpu.uuid, []).append(holder)
        rows = []
        for device in self._devices():
            gpu = device.gpu
            state = device.state
            drained = "draining" if state.bookings else "drained"
            use = self.readings.get(gpu.uuid, Use())
            other = device.condition.standing.holder
            unused_since = other.unused_since if other else use.unused_since
            row = {
                "leased": state.booked if gpu.memory else None,
                "leased_fraction": state.booked / state.capacity,
                "used": use.memory,
                "utilisation": use.utilisation,
                "unused_seconds": time.time() - unused_since if unused_since else None,
                "outsiders": [each._asdict() for each in use.outsiders],
                "outside_memory": device.condition.outside_memory,
                "health": device.condition.health(state.fault, drained if state.drained else ""),
                "holders": holders.get(gpu.uuid, []),
                "held_by": other and other.as_data(time.time()),
                "loaded": _loaded_on(device),
            }
            rows.append(gpu.as_data() | row)
        return rows

    def queue(self) -> list[dict[str, Any]]:
        groups: Counter[tuple[str, str]] = Counter()
        examples: dict[tuple[str, str], TaskRecord] = {}
        for position, (ticket, queue) in enumerate(self._ledger.waiting.all_heads()):
            group = "other requests", "not looked at"
            if position < _MOST_EXPLAINED:
                group = queue.demand.describe(), self._reason(ticket.key)
            groups[group] += len(queue.tickets)
            examples.setdefault(group, self._table.tasks[ticket.key])
        rows = []
        for (asks_for, reason), count in sorted(groups.items(), key=lambda item: item[0][1] == _TURN):
            first = examples[asks_for, reason]
            row = {"count": count, "asks_for": asks_for, "reason": reason}
            rows.append(row | {"first": str(first.key), "job": first.job and first.job._asdict()})
        return rows

    def running_tries(self, client: str | None = None) -> list[Try]:
        running = ((lease, start) for lease, start in self._running() if client in (None, lease.owner))
        return [try_of(lease, start, time.time(), "running") for lease, start in running]

    def _running(self) -> list[tuple[LeaseRecord, float]]:
        bookings = self._ledger.bookings
        return [(lease, unix_time(bookings[lease.grant.lease].since)) for lease in self._table.occupants()]

    def _devices(self) -> list[WorkerGpu]:
        devices = {device.gpu.uuid: device for node in self._ledger.nodes.values() for device in node.devices}
        return sorted(devices.values(), key=lambda device: (device.gpu.host, device.gpu.index))

    def _reason(self, key: Any) -> str:
        queue = self._ledger.waiting.tickets[key][1]
        if queue.model and queue in self._ledger.deferred:
            is_loaded = any(copy.is_loaded for copy in queue.model.copies)
            return f"its turn on {queue.model.spec.name}" if is_loaded else f"{queue.model.spec.name} to load"
        limit = queue.demand.limit
        if limit and queue.demand.least_gpus > max(0, limit.room):
            return f"{'room under' if queue.demand.least_gpus <= limit.most else 'a rise of'} {limit.describe()}"
        if self._ledger.waits_only_its_turn(queue):
            return _TURN
        if not queue.possible:
            return "a worker that can run it"
        obstacles = self._ledger.explain(key, now_ms()).obstacles
        passing = [each for each in obstacles if each.cause.is_temporary and each.cause not in CAUSED_BY_OWN_TASKS]
        if not passing:
            return _TURN
        others = f" or {plural(len(passing) - 1, 'other')}" if passing[1:] else ""
        return f"{passing[0].gpu or passing[0].host}{others}: {passing[0].detail}"

    def _explain(self, name: str) -> dict[str, Any]:
        keys = [key for key in self._scheduler.task_keys() if str(key).startswith(name)]
        keys = [key for key in keys if str(key) == name] or keys
        if len(keys) != 1:
            return {"matches": [str(key) for key in keys[:5]], "count": len(keys)}
        key = keys[0]
        task = self._table.tasks.get(key)
        obstacles = self._ledger.explain(key, now_ms()).obstacles if key in self._ledger.waiting.tickets else None
        hosts: dict[str, dict[str, list[str]]] = {}
        for node in self._ledger.nodes.values() if obstacles is not None else ():
            offer = hosts.setdefault(node.offer.host, {"offers": [], "obstacles": []})["offers"]
            models = Counter(device.gpu.describe_model() for device in node.devices)
            offer += [f"{count} x {model}" for model, count in models.items()] or ["no GPU"]
        for each in dict.fromkeys(obstacles or ()):
            hosts[each.host]["obstacles"].append(f"{each.gpu}: {each.detail}" if each.gpu else each.detail)
        return {
            "count": 1,
            "key": str(key),
            "name": task.name if task else str(key),
            "verdict": self._verdict(key, task),
            "asks_for": task and task.demand.describe(),
            "hosts": hosts,
            "story": [{"time": unix_time(at), "event": event} for at, event in (task.story if task else ())],
        }

    def _verdict(self, key: Hashable, task: TaskRecord | None) -> str:
        scheduled = self._scheduler.task(key)
        if scheduled.state == "memory":
            return "It has finished."
        if scheduled.state == "erred":
            return f"It has failed: {scheduled.exception_text or 'an input did'}"
        if missing := scheduled.missing_inputs():
            return f"It waits for {plural(len(missing), 'input')}, such as {missing[0]}."
        if self._scheduler.is_held_back(key):
            return "It feeds a GPU task, and is held back until that one is about to run."
        if task is None:
            return f"It is an ordinary Dask task, and needs no lease. Dask has it as {scheduled.state!r}."
        if waiting := self._ledger.waiting.tickets.get(key):
            ahead = sum(queue.tickets.bisect_left(waiting[0]) for queue in self._ledger.waiting.queues.values())
            reason = self._reason(key)
            behind = f", behind {plural(ahead, 'task')}" if reason == _TURN and ahead else ""
            return f"It has waited {format_duration(time.time() - task.queued)} for {reason}{behind}."
        if key in self._table.resting and task.owner in self._table.paused:
            return "It waits because its queue is paused, or its run is suspended."
        if key in self._table.resting:
            return "Its worker was lost. It runs again once the grace period of its last try is over."
        places = [place for lease in task.leases for place in self._table.leases[lease].places()]
        if stopping := [each.reason for each in self._table.leases.values() if each.task is task and each.reason]:
            return f"It is being stopped: {stopping[0]}."
        if not task.leases:
            return f"Dask has it as {scheduled.state!r}."
        return f"It is running{' on ' + ', '.join(places) if places else ', with no GPU'}."

    def _drain(self, names: list[int | str], host: str | None, drained: bool) -> dict[str, Any]:
        """Drain or undrain GPUs, and return those that each name could mean. Nothing changes unless each means one."""
        devices = [device for device in self._devices() if not host or is_host(device.gpu.host, host.lower())]
        meant = [[device for device in devices if device.gpu.is_named(name)] for name in names]
        if all(len(each) == 1 for each in meant):
            for (device,) in meant:
                self._ledger.set_drained(device.gpu.uuid, drained)
                if device.state.fault and not drained:
                    self._ledger.clear_fault(device.gpu.uuid)
                    for node in self._ledger.nodes_with(device.gpu.uuid):
                        self._scheduler.send(node.offer.worker, Pardon(device.gpu.uuid))
            self._roster.service_changed()
        rows = {row["uuid"]: row for row in self.gpus()}
        return {"gpus": [[rows[device.gpu.uuid] for device in each] for each in meant]}

    def _pause(self, client: str, paused: bool) -> bool:
        """Keep the client's tasks from starting, or let them start again."""
        table = self._table
        (table.paused.add if paused else table.paused.discard)(client)
        for key in [*table.ledger.waiting.tickets, *table.resting]:
            if table.tasks[key].owner == client:
                table.enqueue(table.tasks[key], now_ms())
        self._changed()
        return paused

    def _set_limit(self, client: str, most: int | None) -> bool:
        """Let the client's tasks hold at most so many GPUs. Only those submitted after its first call count."""
        quota = self._table.quotas.setdefault(client, Quota())
        self._ledger.set_limit(quota, math.inf if most is None else most)
        self._table.fit_to_workers(now_ms())
        self._changed()
        return True

    def _set_priority(self, key: Hashable, priority: float) -> bool:
        """Change a task's priority. Returns False if it is gone."""
        if not (task := self._table.tasks.get(key)):
            return False
        task.order = (-priority, *task.order[1:])
        if key in self._table.ledger.waiting.tickets:
            self._table.enqueue(task, now_ms())
        for number in task.leases:
            self._scheduler.send(self._table.leases[number].grant.worker, Reprioritise(number, priority))
        self._changed()
        return True

    def _history(self, after: int, client: str | None, running: bool = True) -> dict[str, Any]:
        tries = self.history.after(after, client) + (self.running_tries(client) if running else [])
        seen = {"gpus": list(self._roster.seen.values()), "outsiders": list(self._outsiders)}
        return {"serial": self.history.count, "tries": list(map(tuple, tries)), **seen, "models": self.models()}

    def _usage(self, key: Hashable) -> tuple[Any, ...]:
        task = self._table.tasks.get(key)
        return tuple(task.usage) if task and task.usage else ()


def _is_there(copy: Copy) -> bool:
    """Return whether to show the copy. A function's shows only once loaded, since its loading cannot be told."""
    return bool(copy.model and copy.is_worth_keeping and (copy.is_loaded or copy.model.is_resident))


def _loaded_on(device: WorkerGpu) -> list[dict[str, Any]]:
    state = device.state
    sizes = {each.copy: each.sizes[[one.state for one in each.devices].index(state)] for each in state.bookings}
    for copy in state.user.idle if state.user else ():
        if any(each.state is state for each in copy.devices):
            sizes[copy] = state.idle.get(copy, 0)
    return [
        {
            "name": copy.model.spec.name,
            "state": "idle" if not copy.booking else "working" if copy.is_loaded else "loading",
            "memory": size if device.gpu.memory else None,
        }
        for copy, size in sorted(sizes.items(), key=lambda item: item[0].id)
        if copy.model and _is_there(copy)
    ]
