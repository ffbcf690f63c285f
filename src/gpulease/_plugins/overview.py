"""The scheduler's answers to `status`, `explain`, `drain` and `report`, as plain data."""

from __future__ import annotations

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

from dask.typing import Key

from gpulease._core.book import Node, Seat
from gpulease._core.decisions import Grant
from gpulease._core.matching import OWN_TURN, is_host
from gpulease._core.units import format_duration, plural
from gpulease._insight.tries import Try
from gpulease._plugins import internals, messages
from gpulease._plugins.history import try_of
from gpulease._plugins.jobs import Job, now_ms

if TYPE_CHECKING:
    from gpulease._plugins.broker import Broker

_MOST_EXPLAINED = 100  # Shapes of waiting task
_TURN = "its turn"


class Overview:
    def __init__(self, broker: Broker) -> None:
        self._broker, self._ledger = broker, broker.ledger
        self.readings: dict[str, tuple[int | None, int | None]] = {}  # Memory used and utilisation, by UUID
        self.seen: dict[str, dict[str, Any]] = {}  # Every GPU that has been offered, for reports
        broker.scheduler.handlers |= {
            "gpulease_status": self.status,
            "gpulease_explain": self._explain,
            "gpulease_drain": self._drain,
            "gpulease_history": self._history,
            "gpulease_usage": self._usage,
        }

    def note_worker(self, node: Node) -> None:
        for gpu in node.offer.gpus:
            self.seen[gpu.uuid] = gpu.as_data()

    def status(self) -> dict[str, Any]:
        scheduler: Any = self._broker.scheduler
        return {
            "scheduler": scheduler.address,
            "dashboard": f"http://{scheduler.http_server.address}:{scheduler.http_server.port}/gpus",
            "workers": len(self._ledger.nodes),
            "running": len({lane.id for lane in self._ledger.lanes.values()}),
            "waiting": len(self._ledger.queue.tickets) + len(self._broker.resting),
            **self._broker.history.results,
            "gpus": self.gpus(),
            "queue": self.queue(),
        }

    def gpus(self) -> list[dict[str, Any]]:
        holders: dict[str, list[dict[str, Any]]] = {}
        for grant, job, start in self._running():
            for gpu in grant.gpus:
                holder = {"key": str(grant.key), "name": job.name, "seconds": time.time() - start}
                holders.setdefault(gpu.uuid, []).append(holder)
        rows = []
        for seat in self._seats():
            gpu, card = seat.gpu, seat.card
            used, utilisation = self.readings.get(gpu.uuid, (None, None))
            state = {
                "leased": card.booked if gpu.memory else None,
                "leased_fraction": card.booked / card.capacity,
                "used": used,
                "utilisation": utilisation,
                "outside_memory": seat.condition.outside_memory,
                "health": _health(seat),
                "holders": holders.get(gpu.uuid, []),
            }
            rows.append(gpu.as_data() | state)
        return rows

    def queue(self) -> list[dict[str, Any]]:
        groups: Counter[tuple[str, str]] = Counter()
        examples: dict[tuple[str, str], str] = {}
        for position, (ticket, shape) in enumerate(self._ledger.queue.heads):
            group = "other requests", "not looked at"
            if position < _MOST_EXPLAINED:
                group = shape.demand.describe(), self._reason(ticket.key)
            groups[group] += len(shape.queue)
            examples.setdefault(group, str(ticket.key))
        return [
            {"count": count, "asks_for": asks_for, "reason": reason, "first": examples[asks_for, reason]}
            for (asks_for, reason), count in sorted(groups.items(), key=lambda item: item[0][1] == _TURN)
        ]

    def running_tries(self, client: str | None = None) -> list[Try]:
        running = (each for each in self._running() if client in (None, each[1].client))
        return [try_of(grant, job, start, time.time(), "running") for grant, job, start in running]

    def _running(self) -> list[tuple[Grant, Job, float]]:
        """Not the tasks that were sent ahead."""
        offset = time.time() - now_ms() / 1000
        lanes = dict.fromkeys(self._ledger.lanes.values())
        firsts = ((self._broker.leases.get(next(iter(lane.leases))), lane) for lane in lanes)
        return [(*held, offset + lane.since / 1000) for held, lane in firsts if held]

    def _seats(self) -> list[Seat]:
        seats = {seat.gpu.uuid: seat for node in self._ledger.nodes.values() for seat in node.seats}
        return sorted(seats.values(), key=lambda seat: (seat.gpu.host, seat.gpu.index))

    def _reason(self, key: Any) -> str:
        shape = self._ledger.queue.tickets[key][1]
        if self._ledger.waits_only_its_turn(shape):
            return _TURN
        if not shape.possible:
            return "a worker that can run it"
        obstacles = self._ledger.explain(key, now_ms()).obstacles
        passing = [each for each in obstacles if each.cause.passes and each.cause not in OWN_TURN]
        if not passing:
            return _TURN
        others = f" or {plural(len(passing) - 1, 'other')}" if passing[1:] else ""
        return f"{passing[0].gpu or passing[0].host}{others}: {passing[0].detail}"

    def _explain(self, name: str) -> dict[str, Any]:
        tasks = self._broker.scheduler.tasks
        keys = [key for key in tasks if str(key).startswith(name)]
        keys = [key for key in keys if str(key) == name] or keys
        if len(keys) != 1:
            return {"matches": [str(key) for key in keys[:5]], "count": len(keys)}
        key, job = keys[0], self._broker.jobs.get(keys[0])
        obstacles = self._ledger.explain(key, now_ms()).obstacles if key in self._ledger.queue.tickets else None
        hosts: dict[str, dict[str, list[str]]] = {}
        for node in self._ledger.nodes.values() if obstacles is not None else ():
            offer = hosts.setdefault(node.offer.host, {"offers": [], "obstacles": []})["offers"]
            models = Counter(seat.gpu.describe().partition(" (")[2][:-1] for seat in node.seats)
            offer += [f"{count} x {model}" for model, count in models.items()] or ["no GPU"]
        for each in dict.fromkeys(obstacles or ()):
            hosts[each.host]["obstacles"].append(f"{each.gpu}: {each.detail}" if each.gpu else each.detail)
        return {
            "count": 1,
            "key": str(key),
            "name": job.name if job else str(key),
            "verdict": self._verdict(key, job),
            "asks_for": job and job.demand.describe(),
            "hosts": hosts,
        }

    def _verdict(self, key: Key, job: Job | None) -> str:
        ts = self._broker.scheduler.tasks[key]
        if ts.state in ("memory", "erred"):
            return (
                "It has finished." if ts.state == "memory" else f"It has failed: {ts.exception_text or 'an input did'}"
            )
        if ts.waiting_on:
            return f"It waits for {plural(len(ts.waiting_on), 'input')}, such as {next(iter(ts.waiting_on)).key}."
        if job is None:
            return f"It is an ordinary Dask task, and needs no lease. Dask has it as {ts.state!r}."
        if waiting := self._ledger.queue.tickets.get(key):
            ahead = sum(shape.queue.bisect_left(waiting[0]) for _, shape in self._ledger.queue.heads)
            reason = self._reason(key)
            behind = f", behind {plural(ahead, 'task')}" if reason == _TURN and ahead else ""
            return f"It has waited {format_duration(time.time() - job.queued)} for {reason}{behind}."
        if key in self._broker.resting:
            return "Its worker was lost. It runs again once the grace period of its last try is over."
        places = [f"{gpu.host}:{gpu.index}" for grant in job.grants.values() for gpu in grant.gpus]
        if not job.grants:
            return f"Dask has it as {ts.state!r}."
        return f"It is running{' on ' + ', '.join(places) if places else ', with no GPU'}."

    def _drain(self, names: list[int | str], host: str | None, drained: bool) -> dict[str, Any]:
        """The GPUs that each name could mean. Nothing changes unless each means one."""
        seats = [seat for seat in self._seats() if not host or is_host(seat.gpu.host, host.lower())]
        meant = [[seat for seat in seats if seat.gpu.is_named(name)] for name in names]
        if all(len(each) == 1 for each in meant):
            for (seat,) in meant:
                self._ledger.set_drained(seat.gpu.uuid, drained)
                if seat.card.fault and not drained:
                    self._pardon(seat.gpu.uuid)
            self._broker.decide_soon()
        rows = {row["uuid"]: row for row in self.gpus()}
        return {"gpus": [[rows[seat.gpu.uuid] for seat in each] for each in meant]}

    def _pardon(self, uuid: str) -> None:
        self._ledger.clear_fault(uuid)
        for worker, node in self._ledger.nodes.items():
            if any(seat.gpu.uuid == uuid for seat in node.seats):
                internals.send_to_worker(self._broker.scheduler, worker, {"op": messages.PARDON, "uuid": uuid})

    def _history(self, after: int, client: str | None, running: bool = True) -> dict[str, Any]:
        history = self._broker.history
        tries = history.after(after, client) + (self.running_tries(client) if running else [])
        return {"serial": history.count, "tries": list(map(tuple, tries)), "gpus": list(self.seen.values())}

    def _usage(self, key: Key) -> tuple[Any, ...] | None:
        job = self._broker.jobs.get(key)
        return tuple(job.usage) if job and job.usage else None


def _health(seat: Seat) -> str:
    card, condition = seat.card, seat.condition
    states = (
        (card.fault, f"quarantined: {card.fault}"),
        (condition.stuck, f"out of service: {condition.stuck}"),
        (condition.unanswered, "unchecked: its driver does not answer"),
        (card.drained, "draining" if card.lanes else "drained"),
        (condition.other_run, "held by another run"),
        (condition.outside_work, "in outside use"),
    )
    return next((text for applies, text in states if applies), "ok")
