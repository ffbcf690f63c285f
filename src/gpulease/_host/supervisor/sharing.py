"""A worker among the other runs of its host: it shows its leases and its cluster's wants, and gives way in turn."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.turns.board import FROZEN_AFTER
from gpulease._host.turns.turns import Turns, waiters_in
from gpulease._model.gpu import Waiter
from gpulease._model.lease import StopReason
from gpulease._model.messages import GiveWay, Rivals, Wanted
from gpulease._model.turns import Hold

_TICK = 0.2
_TENURE = 5  # Seconds for which a run of functions keeps a GPU that it has taken over, since that restarts processes


@dataclass(eq=False)
class Sharing:
    _turns: Turns
    _least_run: float
    _stop: Callable[[Attempt, StopReason], None]
    _send: Callable[[Rivals | GiveWay], None]
    on_change: Callable[[str], object] = len  # Hears of each GPU whose standing may have changed

    def __post_init__(self) -> None:
        self._granted: dict[Attempt, float] = {}  # With the time
        self._wanted = Wanted(())
        self._wanted_at = -math.inf
        self._told: tuple[Waiter, ...] | None = None
        self._taken_over: dict[str, float] = {}  # When each GPU last came to us from another run
        self._with_others: set[str] = set()
        self._runs_functions = self._is_closed = False
        self._next_tick: asyncio.TimerHandle | None = None

    async def start(self) -> None:
        if self._turns.board.has_peers:
            await asyncio.to_thread(self._turns.board.hear_all)
        asyncio.get_running_loop().add_reader(self._turns.board, self._update)
        self._update()

    def close(self) -> None:
        self._is_closed = True
        asyncio.get_running_loop().remove_reader(self._turns.board)
        self._turns.board.close()

    def show_owner(self, pid: int) -> None:
        """Name this process to the other runs as the one that holds our GPUs."""
        self._turns.entry = self._turns.entry._replace(pid=pid)

    def freeze_while(self, is_stopped: Callable[[], bool]) -> None:
        """Block the event loop while our owner is stopped, and lose our turn when a silent run would."""
        frozen_at = time.monotonic() + FROZEN_AFTER
        while is_stopped():
            self._turns.board.receive(_TICK)
            self._turns.board.show(self._turns.entry._replace(is_frozen=time.monotonic() > frozen_at))

    def want(self, wanted: Wanted) -> None:
        if self._told is not None:  # Else it is a late answer, which the scheduler will not keep up to date.
            self._wanted = wanted
            self._wanted_at = time.monotonic()
            self._update()

    def add(self, attempt: Attempt) -> None:
        """Show the attempt's GPUs as held from its grant on, or another run might take them before it starts."""
        if attempt.has_real_gpus:
            now = time.time()
            self._granted[attempt] = attempt.grant.began or now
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

    def _tick(self) -> None:
        self._next_tick = None
        self._update()

    def _update(self) -> None:
        """Exchange entries, tell the scheduler who else waits, and stop the preemptible tasks that must give way."""
        turns = self._turns
        before = self._turns.standings
        if self._is_closed:
            return
        # The scheduler says it again and again. If it falls silent, as after Ctrl-Z, nothing is kept for it.
        wants = self._wanted.wants if time.monotonic() - self._wanted_at < FROZEN_AFTER else None
        holds, tasks = self._holds()
        recent = time.time() - _TENURE
        settled = [uuid for uuid, at in self._taken_over.items() if at > recent and wants and self._runs_functions]
        held = {uuid for hold in holds for uuid in hold.gpus}
        holds += (Hold(0, (uuid,), self._taken_over[uuid]) for uuid in settled if uuid not in held)
        turns.update(holds, wants, settled=settled)
        if turns.board.has_peers and not self._next_tick:  # They take silence for a freeze. A newcomer wakes us.
            self._next_tick = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self._with_others.update(uuid for uuid, standing in turns.standings.items() if standing.holder)
        for uuid in before.keys() | turns.standings.keys():
            self.on_change(uuid)
        # The scheduler works out its wants only while somebody listens.
        waiters = waiters_in(turns.rivals) if turns.rivals or turns.board.unheard() else None
        if waiters != self._told:
            self._told = waiters
            if waiters is None:
                self._wanted_at = -math.inf
            self._send(Rivals(waiters))
        for attempt in (attempt for number in turns.must_stop for attempt in tasks[number] if not attempt.stop):
            self._send(GiveWay(attempt.lease.id))
            self._stop(attempt, StopReason.PREEMPTED)

    def _holds(self) -> tuple[list[Hold], dict[int, list[Attempt]]]:
        """Return a hold for each task, and its attempts by its id. A group's ranks are one hold, and yield together."""
        tasks: dict[int, list[Attempt]] = {}
        for attempt in self._granted:
            tasks.setdefault((attempt.members[0].lease if attempt.members else attempt.lease.id), []).append(attempt)
        holds = []
        for number, attempts in tasks.items():
            first = attempts[0]
            gpus = tuple(sorted({uuid for attempt in attempts for uuid in attempt.gpus}))
            since = self._granted[first]
            yields_at = since + self._least_run if first.grant.preemptible else math.inf
            ends_at = since + (first.request.timeout_ms or math.inf) / 1000
            holds.append(Hold(number, gpus, since, first.priority, yields_at, bool(first.stop), ends_at))
        return holds, tasks
