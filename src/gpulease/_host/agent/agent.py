"""The agent: it offers the host's GPUs to a broker, and runs the tasks that get leases on them."""

import asyncio
import resource
import time
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Mapping

from gpulease._host.agent import transfer
from gpulease._host.agent.leases import Worker, WorkerLeases
from gpulease._host.agent.ranks import Ranks
from gpulease._host.devices.inventory import Inventory
from gpulease._host.supervisor.attempt import Outcome
from gpulease._host.supervisor.process import Surroundings
from gpulease._host.supervisor.supervisor import Supervisor
from gpulease._model import messages
from gpulease._model.lease import StopReason
from gpulease._model.settings import Settings
from gpulease._model.text import plain

_ENOUGH_FILES = 1 << 16
_POLLS_FOR_EACH_REPORT = 4


def allow_many_files() -> None:
    """Raise this process's limit, because each running task takes three descriptors."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_FILES)), hard))


class LeaseAgent:
    def __init__(self, inventory: Inventory, settings: Settings, environ: Mapping[str, str]) -> None:
        """Store the arguments. `environ` is for tasks: the user's own, without a worker's mask and thread limits."""
        self.inventory = inventory
        self._settings = settings
        self.environ = environ

    def open(
        self,
        worker: Worker,
        surroundings: Surroundings,
        was_cut_short: Callable[[Outcome], Awaitable[bool]] | None = None,
        supervisor: Callable[..., Supervisor] = Supervisor,
    ) -> None:
        """Set up in the worker's event loop. Start the `supervisor` next, send `Join`, and call `note_joined`."""
        self._worker = worker
        self._chores: list[asyncio.Task[None]] = []
        self._early: list[messages.ToBroker] | None = []  # The broker listens only to those that have joined.
        self._readings = messages.Readings({}, [])
        self._next_readings = 0.0
        self.supervisor = supervisor(self.inventory, self._settings, self.environ, self._tell, self._send, surroundings)
        self.supervisor.monitor.after_look = self._report_readings
        self.leases = WorkerLeases(worker, self.supervisor, was_cut_short)
        self._ranks = Ranks(worker, self.leases)

    def note_joined(self) -> None:
        """Send what had to wait for `Join`. Call it at once, so that no GPU is granted that outsiders already use."""
        early = self._early or []
        self._early = None
        for message in early:
            self._worker.send(message)

    def receive(self, message: messages.ToAgent) -> None:
        match message:
            case messages.Granted():
                self.leases.grant(message)
            case messages.Revoke(lease, reason, unless_running):
                if reason is StopReason.JOB_ENDING:
                    self._ranks.excuse(lease)
                self.leases.revoke(lease, reason, unless_running=unless_running)
            case messages.Wanted():
                self.supervisor.sharing.want(message)
            case messages.Reprioritise(lease, priority) if lease in self.leases.leases:
                self.leases.leases[lease].attempt.priority = priority
            case messages.Unload(copy):
                self.supervisor.pool.unload(copy)
            case messages.Lead(key, members):
                self._ranks.to_lead[key] = members
            case messages.Disband(key):
                self._ranks.disband(key)
            case messages.Pardon(uuid):
                self._start(self.supervisor.monitor.pardon(uuid))

    async def run(self, key: Hashable, pack: Callable[[], Awaitable[transfer.Packed]]) -> transfer.Returned:
        """Run one try of a task whose lease has come. Raises `TaskFailed` or `RunAgain`."""
        with self.leases.counted():
            if key in self._ranks.to_lead:
                return await self._ranks.lead(key, pack())
            if held := self.leases.granted.pop(key, None):
                outcome = await self.leases.run(held, pack())
                if outcome.out_of_memory and held.grant.may_grow:
                    raise transfer.RunAgain
                if outcome.error:
                    raise transfer.TaskFailed(outcome.error)
                if outcome.reply and outcome.usage:
                    value = await transfer.unpack(outcome)
                    return transfer.Returned(value, outcome.ended - outcome.usage.wall_time, outcome.ended)
            raise transfer.RunAgain

    async def close(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await self.supervisor.close()

    def _start(self, chore: Coroutine[None, None, None]) -> None:
        self._chores.append(asyncio.create_task(chore))

    def _tell(self, lease: int | None, text: str) -> None:
        if lease is not None:
            self.leases.note(lease, plain(text))
        self._send(messages.Remark(lease, plain(text)))

    def _send(self, message: messages.ToBroker) -> None:
        if self._early is None:
            self._worker.send(message)
        else:
            self._early.append(message)

    def _report_readings(self) -> None:
        monitor = self.supervisor.monitor
        if time.monotonic() < self._next_readings:
            return
        readings = messages.Readings(monitor.uses(), monitor.unopened())
        if readings != self._readings:
            self._readings = readings
            self._next_readings = time.monotonic() + _POLLS_FOR_EACH_REPORT * self._settings.poll_interval
            self._send(readings)
