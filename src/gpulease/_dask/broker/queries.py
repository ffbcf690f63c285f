"""The scheduler's answers to `status`, `explain`, `drain` and `report`, as plain data."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from gpulease._dask.broker.clock import now_ms, unix_time
from gpulease._dask.broker.history import History, try_of
from gpulease._dask.broker.roster import Roster
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LeaseRecord, LeaseTable
from gpulease._ledger.models import Model
from gpulease._ledger.records import Copy, WorkerGpu
from gpulease._ledger.tasks import TaskRecord
from gpulease._model.gpu import Waiter
from gpulease._model.matching import OWN_TURN, is_host
from gpulease._model.messages import Pardon, Question
from gpulease._model.tries import Try
from gpulease._model.units import format_duration, plural
from gpulease._report.advice import advise_on_loads

_MOST_EXPLAINED = 100  # Queues of waiting tasks
_MOST_MODELS = 50
_TURN = "its turn"


class Queries:
    def __init__(
        self,
        dask: DaskScheduler,
        table: LeaseTable,
        history: History,
        waiters: Mapping[str, Sequence[Waiter]],
        roster: Roster,
    ) -> None:
        self._waiters = waiters
        self._dask, self._table, self._ledger, self.history, self._roster = dask, table, table.ledger, history, roster
        self.readings: dict[str, tuple[int | None, int | None]] = {}  # Memory used and utilisation, by UUID
        dask.answer({Question.STATUS: self.status, Question.EXPLAIN: self._explain, Question.DRAIN: self._drain})
        dask.answer({Question.HISTORY: self._history, Question.USAGE: self._usage})

    def status(self) -> dict[str, Any]:
        address, web = self._dask.addresses()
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
            "models": (models := self.models()),
            "advice": advise_on_loads(models),
        }

    def models(self) -> list[dict[str, Any]]:
        """Those that are known to have been loaded, the costliest first."""
        known = [model for model in self._table.models.all() if _is_shown(model)]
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
                holder = {"key": str(lease.task.key), "name": lease.task.name, "seconds": time.time() - start}
                holders.setdefault(gpu.uuid, []).append(holder)
        rows = []
        for device in self._devices():
            gpu, state = device.gpu, device.state
            used, utilisation = self.readings.get(gpu.uuid, (None, None))
            other = device.condition.standing.holder
            row = {
                "leased": state.booked if gpu.memory else None,
                "leased_fraction": state.booked / state.capacity,
                "used": used,
                "utilisation": utilisation,
                "outside_memory": device.condition.outside_memory,
                "health": _health(device),
                "holders": holders.get(gpu.uuid, []),
                "held_by": other and other.as_data(time.time()),
                "loaded": _loaded_on(device),
            }
            rows.append(gpu.as_data() | row)
        return rows

    def queue(self) -> list[dict[str, Any]]:
        groups: Counter[tuple[str, str]] = Counter()
        examples: dict[tuple[str, str], str] = {}
        for position, (ticket, queue) in enumerate(self._ledger.waiting.all_heads()):
            group = "other requests", "not looked at"
            if position < _MOST_EXPLAINED:
                group = queue.demand.describe(), self._reason(ticket.key)
            groups[group] += len(queue.tickets)
            examples.setdefault(group, str(ticket.key))
        return [
            {"count": count, "asks_for": asks_for, "reason": reason, "first": examples[asks_for, reason]}
            for (asks_for, reason), count in sorted(groups.items(), key=lambda item: item[0][1] == _TURN)
        ]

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
        if self._ledger.waits_only_its_turn(queue):
            return _TURN
        if not queue.possible:
            return "a worker that can run it"
        obstacles = self._ledger.explain(key, now_ms()).obstacles
        passing = [each for each in obstacles if each.cause.passes and each.cause not in OWN_TURN]
        if not passing:
            return _TURN
        others = f" or {plural(len(passing) - 1, 'other')}" if passing[1:] else ""
        return f"{passing[0].gpu or passing[0].host}{others}: {passing[0].detail}"

    def _explain(self, name: str) -> dict[str, Any]:
        keys = [key for key in self._dask.task_keys() if str(key).startswith(name)]
        keys = [key for key in keys if str(key) == name] or keys
        if len(keys) != 1:
            return {"matches": [str(key) for key in keys[:5]], "count": len(keys)}
        key, task = keys[0], self._table.tasks.get(keys[0])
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
        scheduled = self._dask.task(key)
        if scheduled.state == "memory":
            return "It has finished."
        if scheduled.state == "erred":
            return f"It has failed: {scheduled.exception_text or 'an input did'}"
        if missing := scheduled.missing_inputs():
            return f"It waits for {plural(len(missing), 'input')}, such as {missing[0]}."
        if key in self._dask.graph.held:
            return "It feeds a GPU task, and is held back until that one is about to run."
        if task is None:
            return f"It is an ordinary Dask task, and needs no lease. Dask has it as {scheduled.state!r}."
        if waiting := self._ledger.waiting.tickets.get(key):
            ahead = sum(queue.tickets.bisect_left(waiting[0]) for queue in self._ledger.waiting.queues.values())
            reason = self._reason(key)
            behind = f", behind {plural(ahead, 'task')}" if reason == _TURN and ahead else ""
            return f"It has waited {format_duration(time.time() - task.queued)} for {reason}{behind}."
        if key in self._table.resting and task.owner in self._table.paused:
            return "It waits because its queue is paused."
        if key in self._table.resting:
            return "Its worker was lost. It runs again once the grace period of its last try is over."
        places = [place for lease in task.leases for place in self._table.leases[lease].places()]
        if stopping := [each.reason for each in self._table.leases.values() if each.task is task and each.reason]:
            return f"It is being stopped: {stopping[0]}."
        if not task.leases:
            return f"Dask has it as {scheduled.state!r}."
        return f"It is running{' on ' + ', '.join(places) if places else ', with no GPU'}."

    def _drain(self, names: list[int | str], host: str | None, drained: bool) -> dict[str, Any]:
        """The GPUs that each name could mean. Nothing changes unless each means one."""
        devices = [device for device in self._devices() if not host or is_host(device.gpu.host, host.lower())]
        meant = [[device for device in devices if device.gpu.is_named(name)] for name in names]
        if all(len(each) == 1 for each in meant):
            for (device,) in meant:
                self._ledger.set_drained(device.gpu.uuid, drained)
                if device.state.fault and not drained:
                    self._pardon(device.gpu.uuid)
            self._roster.service_changed()
        rows = {row["uuid"]: row for row in self.gpus()}
        return {"gpus": [[rows[device.gpu.uuid] for device in each] for each in meant]}

    def _pardon(self, uuid: str) -> None:
        self._ledger.clear_fault(uuid)
        for node in self._ledger.nodes_with(uuid):
            self._dask.send(node.offer.worker, Pardon(uuid))

    def _history(self, after: int, client: str | None, running: bool = True) -> dict[str, Any]:
        history = self.history
        tries = history.after(after, client) + (self.running_tries(client) if running else [])
        gpus, models = list(self._roster.seen.values()), self.models()
        return {"serial": history.count, "tries": list(map(tuple, tries)), "gpus": gpus, "models": models}

    def _usage(self, key: Hashable) -> tuple[Any, ...]:
        task = self._table.tasks.get(key)
        return tuple(task.usage) if task and task.usage else ()


def _is_shown(model: Model) -> bool:
    return model.is_load_sure or (model.matters and bool(model.copies))


def _is_there(copy: Copy) -> bool:
    """Whether a function is loading cannot be told."""
    return bool(copy.model and copy.matters and (copy.is_loaded or copy.model.is_resident))


def _loaded_on(device: WorkerGpu) -> list[dict[str, Any]]:
    state = device.state
    sizes = {each.copy: each.sizes[[one.state for one in each.devices].index(state)] for each in state.bookings}
    idle = (
        copy for copy in (state.user.idle if state.user else ()) if any(each.state is state for each in copy.devices)
    )
    sizes |= {copy: state.idle.get(copy, 0) for copy in idle}
    return [
        {
            "name": copy.model.spec.name,
            "state": "idle" if not copy.booking else "working" if copy.is_loaded else "loading",
            "memory": size if device.gpu.memory else None,
        }
        for copy, size in sorted(sizes.items(), key=lambda item: item[0].id)
        if copy.model and _is_there(copy)
    ]


def _health(device: WorkerGpu) -> str:
    state = device.state
    drained = "draining" if state.bookings else "drained"
    return device.condition.health(state.fault, drained if state.drained else "")
