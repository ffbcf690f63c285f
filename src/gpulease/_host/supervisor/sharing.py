"""A worker among the other runs of its host: it shows its leases and its cluster's wants, and gives way in turn."""

import asyncio
import math
import time
from collections.abc import Callable

from gpulease._host.devices.board import FROZEN_AFTER
from gpulease._host.devices.turns import Turns, hear_all, waiters_in
from gpulease._host.supervisor.attempt import Attempt
from gpulease._model.gpu import Standing, Waiter
from gpulease._model.lease import StopReason
from gpulease._model.messages import GiveWay, Rivals, Wanted
from gpulease._model.settings import Settings
from gpulease._model.turns import Hold

_TICK = 0.2
_TENURE = 5  # Seconds for which a run of functions keeps a GPU that it has taken over, since that restarts processes


class Sharing:
    def __init__(
        self,
        turns: Turns,
        settings: Settings,
        publish: Callable[[str], None],
        stop: Callable[[Attempt, StopReason], None],
        send: Callable[[Rivals | GiveWay], None],
    ) -> None:
        self._turns, self._least_run, self._publish = turns, settings.least_run, publish
        self._stop, self._send = stop, send
        self._granted: dict[Attempt, float] = {}  # With the time
        self._wanted, self._wanted_at = Wanted(()), -math.inf
        self._told: tuple[Waiter, ...] | None = None
        self._taken_over: dict[str, float] = {}  # When each GPU last came to us from another run
        self._with_others: set[str] = set()
        self._runs_functions = self._is_closed = False

    async def start(self) -> None:
        await asyncio.to_thread(hear_all, self._turns.board)
        asyncio.get_running_loop().add_reader(self._turns.board, self._update)
        self._update()

    async def keep_up(self) -> None:
        while True:
            await asyncio.sleep(_TICK)
            self._update()

    def close(self) -> None:
        self._is_closed = True
        asyncio.get_running_loop().remove_reader(self._turns.board)
        self._turns.board.close()

    def standing(self, uuid: str) -> Standing:
        return self._turns.standings.get(uuid) or Standing()

    def want(self, wanted: Wanted) -> None:
        if self._told is not None:  # Else it is a late answer, which the scheduler will not keep up to date.
            self._wanted, self._wanted_at = wanted, time.monotonic()
            self._update()

    def add(self, attempt: Attempt) -> None:
        """From its grant on, so that nobody takes a GPU whose task is still on its way."""
        if attempt.has_real_gpus:
            self._granted[attempt] = now = time.time()
            self._taken_over |= dict.fromkeys(attempt.gpus & self._with_others, now)
            self._with_others -= attempt.gpus
            self._turns.note_served()
            if self._turns.rivals:  # The wants that are left come in the same batch. Until then it would count twice.
                asyncio.get_running_loop().call_soon(self._update)

    def remove(self, attempt: Attempt) -> None:
        if self._granted.pop(attempt, None):
            self._runs_functions = not (attempt.is_command or attempt.request.fresh or attempt.stop)
            self._turns.note_served()
            if self._turns.rivals:
                self._update()

    def _update(self) -> None:
        turns, before = self._turns, self._turns.standings
        if self._is_closed:
            return
        # The scheduler says it again and again. If it falls silent, as after Ctrl-Z, nothing is kept for it.
        wants = self._wanted.wants if time.monotonic() - self._wanted_at < FROZEN_AFTER else None
        holds, tasks = self._holds()
        recent = time.time() - _TENURE
        settled = [uuid for uuid, at in self._taken_over.items() if at > recent and wants and self._runs_functions]
        holds += (Hold(0, (uuid,), self._taken_over[uuid]) for uuid in settled if not _is_in(holds, uuid))
        turns.update(holds, wants, settled=settled)
        self._with_others.update(uuid for uuid, standing in turns.standings.items() if standing.holder)
        for uuid in before.keys() | turns.standings.keys():
            self._publish(uuid)
        # The scheduler works out its wants only while somebody listens.
        if (waiters := waiters_in(turns.rivals) if turns.rivals or turns.board.unheard() else None) != self._told:
            self._told = waiters
            if waiters is None:
                self._wanted_at = -math.inf
            self._send(Rivals(waiters))
        for attempt in (attempt for number in turns.must_stop for attempt in tasks[number] if not attempt.stop):
            self._send(GiveWay(attempt.lease.id))
            self._stop(attempt, StopReason.PREEMPTED)

    def _holds(self) -> tuple[list[Hold], dict[int, list[Attempt]]]:
        tasks: dict[int, list[Attempt]] = {}
        for attempt in self._granted:
            tasks.setdefault((attempt.members[0].lease if attempt.members else attempt.lease.id), []).append(attempt)
        holds = []
        for number, attempts in tasks.items():
            first, gpus = attempts[0], tuple(sorted({uuid for attempt in attempts for uuid in attempt.gpus}))
            since = self._granted[first]
            yields_at = since + self._least_run if first.grant.preemptible else math.inf
            holds.append(Hold(number, gpus, since, first.priority, yields_at, bool(first.stop)))
        return holds, tasks


def _is_in(holds: list[Hold], uuid: str) -> bool:
    return any(uuid in hold.gpus for hold in holds)
