"""Telling clients, once, that their tasks wait for anything but their turn, or leave their GPUs unused."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler

from gpulease._core.book import Demand
from gpulease._core.errors import GPULeaseWarning
from gpulease._core.ledger import Ledger
from gpulease._core.text import plain
from gpulease._core.units import plural
from gpulease._insight.advice import UNOPENED_REMEDY
from gpulease._plugins import internals
from gpulease._plugins.jobs import Job

_MOST_REMEMBERED = 10_000


@dataclass
class _Audience:
    untold: set[str] = field(default_factory=set)
    told: set[str] = field(default_factory=set)
    blocked_since: int | None = None


class Notices:
    def __init__(self, scheduler: Scheduler, ledger: Ledger, after_ms: int, refusals: Iterable[str]) -> None:
        self._ledger, self._after_ms, self._refusals = ledger, after_ms, refusals
        self._scheduler = scheduler
        self._told: set[tuple[str, str, str]] = set()
        self._audiences: dict[Demand, _Audience] = {}

    def waiting(self, demand: Demand, client: str) -> None:
        audience = self._audiences.get(demand) or self._audiences.setdefault(demand, _Audience())
        if client not in audience.told:
            audience.untold.add(client)

    def unopened(self, job: Job, what: str) -> None:
        self.remark(job, f"{what}. {UNOPENED_REMEDY}", topic="unopened")

    def remark(self, job: Job, text: str, *, topic: str = "") -> None:
        """Once for all of a client's tasks of that sort."""
        if (told := (job.client, job.sort, topic or text)) not in self._told:
            if len(self._told) > _MOST_REMEMBERED:
                self._told.clear()
            self._told.add(told)
            self._warn(job.client, f"The task {job.name} {text}")

    def _warn(self, client: str, message: str) -> None:
        internals.warn_client(self._scheduler, client, plain(message), GPULeaseWarning)

    def tell_the_blocked(self, now: int, jobs: Mapping[Any, Job]) -> None:
        for demand, audience in list(self._audiences.items()):
            shape = self._ledger.queue.shapes.get(demand)
            if not shape or not shape.queue:
                del self._audiences[demand]
            elif not audience.untold or self._ledger.waits_only_its_turn(shape):
                audience.blocked_since = None
            elif audience.blocked_since is None:
                audience.blocked_since = now
            elif now - audience.blocked_since >= self._after_ms:
                first, others = shape.queue[0].key, len(shape.queue) - 1
                who = f"The task {jobs[first].name}" + (f", with {plural(others, 'other')} like it," if others else "")
                reasons = "\n".join(
                    [self._ledger.explain(first, now).describe(), *([] if shape.possible else self._refusals)]
                )
                for client in audience.untold:
                    self._warn(client, f"{who} is waiting. It asks for {demand.describe()}, but:\n{reasons}")
                audience.told |= audience.untold
                audience.untold.clear()
