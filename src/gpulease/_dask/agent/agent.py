"""The worker plugin: it offers the worker's GPUs, and runs leased tasks in processes of their own."""

import asyncio
import gc
import os
import resource
import socket
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from dask.system import CPU_COUNT
from distributed import Reschedule, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from gpulease._dask.agent import lifetime, transfer
from gpulease._dask.agent.departure import Departure
from gpulease._dask.agent.leases import WorkerLeases
from gpulease._dask.agent.ranks import Ranks
from gpulease._dask.private import handshake
from gpulease._dask.private.execution import Call, Finished, TaskFailed
from gpulease._dask.private.notebooks import in_notebook
from gpulease._dask.private.worker import DaskWorker
from gpulease._dask.tasks import guard
from gpulease._host.devices import slurm
from gpulease._host.devices.inventory import Inventory
from gpulease._host.supervisor.supervisor import Supervisor, Surroundings
from gpulease._model import messages
from gpulease._model.gpu import Condition, Offer
from gpulease._model.lease import StopReason
from gpulease._model.messages import (
    Depart,
    Disband,
    Dismiss,
    Granted,
    Lead,
    Pardon,
    Pong,
    Reprioritise,
    Revoke,
    Unload,
    Wanted,
)
from gpulease._model.settings import Settings
from gpulease._model.text import plain

_ENOUGH_FILES = 1 << 16


def usable_cpus(environ: Mapping[str, str]) -> int:
    return slurm.job_cpus(environ) or CPU_COUNT


def usable_memory(environ: Mapping[str, str]) -> int:
    return slurm.job_memory(environ) or MEMORY_LIMIT


def make_offer(inventory: Inventory, threads: int, settings: Settings) -> Offer:
    return Offer(
        worker="",
        host=socket.gethostname(),
        gpus=inventory.gpus,
        distances=inventory.distances,
        cpus=usable_cpus(os.environ),
        memory=usable_memory(os.environ),
        allocation=f"{slurm.job_id(os.environ)} {os.environ.get('SLURMD_NODENAME')} {sorted(os.sched_getaffinity(0))}",
        slots=threads,
        grace_ms=int(settings.grace * 1000),
        context_memory=settings.context_memory,
        note=inventory.note,
    )


class Agent(WorkerPlugin):
    name = messages.PLUGIN_NAME

    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        environ: Mapping[str, str],
        *,
        remote: bool,
        owns_process: bool = True,
    ) -> None:
        """`environ` is what tasks get: the user's own, without the worker's mask and thread limits."""
        self.inventory, self._settings, self.environ = inventory, settings, environ
        self._remote, self._owns_process, self._owner = remote, owns_process, os.getpid()
        self._in_notebook = in_notebook()  # Here, because the worker may get a process of its own
        self.hidden: dict[str, str | None] = {}  # The variables that were set to hide the GPUs, as they were before

    async def setup(self, worker: Any) -> None:
        self._dask, settings = (dask := DaskWorker(worker)), self._settings
        self._chores: list[asyncio.Task[None]] = []
        self._leaving: asyncio.Task[None] | None = None
        self._early: list[messages.ToBroker] = []  # The broker listens only to those that have joined.
        self._joined, self._contact = False, lifetime.Contact()
        silence = lifetime.longest_silence(settings.contact_timeout if self._remote else None)
        self.supervisor = supervisor = Supervisor(
            self.inventory,
            settings,
            self.environ,
            dask.scheduler_address,
            self._report_condition,
            self._tell,
            self._send,
            silence,
            self._owner,
            Surroundings(self._in_notebook, dask.way_in(), dask.log_event),
        )
        # A worker in the user's own process is not ours to close when its job ends.
        self._departure = departure = Departure(dask, settings, self.environ if self._owns_process else {})
        self._leases = leases = WorkerLeases(
            dask, supervisor, self.inventory, settings, self._tell, departure.has_cut_short
        )
        self._undo = ExitStack()
        self._ranks = Ranks(dask, leases)
        dask.listen(self._receive, self._ranks.answer, lambda: supervisor.longest_grace() + departure.extra_time())
        dask.take_over(self._run, lambda: not leases.exclusive, supervisor.pool.outdate_all)
        dask.add_to_call_stacks(leases.stacks)
        if self._owns_process:
            dask.take_over_process()
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # Each running task takes three descriptors.
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH_FILES)), hard))
            if not dask.has_tasks():  # All that exists lasts for life, so no collection need look at it.
                gc.freeze()
        guard.agents[self] = self._owns_process
        await supervisor.start()
        if ending := await departure.first_look():
            departure.catch_signals(self._undo)
            self._start(departure.follow_job())
        if ending or self._remote:
            dask.before_closing(partial(departure.wind_down, leases))
        # With no pause between them, so that nothing is granted on a GPU that outsiders already use.
        offer = make_offer(self.inventory, dask.threads, settings)
        dask.send(messages.Join(offer, ending), identity=handshake.identity())
        self._joined = True
        for uuid, condition in supervisor.monitor.conditions.items():
            self._report_condition(uuid, condition)
        for message in self._early:
            dask.send(message)
        self._start(self._report_readings())
        if self._remote:
            self._start(self._contact.keep(dask, settings.contact_timeout))

    async def teardown(self, worker: Any) -> None:
        if self in guard.agents:
            del guard.agents[self]
            for chore in self._chores:
                chore.cancel()
            if not self._dask.is_closing():
                self._dask.send(messages.Leave())
            try:
                await self.supervisor.close()
            finally:
                self._dask.let_go()
                self._undo.close()

    def leave(self) -> asyncio.Task[None]:
        """The worker stays, and is as it was before. Its next task may follow at once, and must see the GPUs."""
        while self.hidden and not self._dask.is_closing():
            name, value = self.hidden.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._leaving = self._leaving or asyncio.create_task(self._dask.remove_agent())
        return self._leaving

    def _receive(self, message: messages.ToAgent) -> None:
        match message:
            case Granted():
                self._leases.grant(message)
            case Revoke(lease, reason):
                if reason is StopReason.JOB_ENDING:
                    self._ranks.excuse(lease)
                self._leases.revoke(lease, reason)
            case Wanted():
                self.supervisor.sharing.want(message)
            case Reprioritise(lease, priority) if lease in self._leases.leases:
                self._leases.leases[lease].attempt.priority = priority
            case Unload(copy):
                self.supervisor.pool.unload(copy)
            case Lead(key, members):
                self._ranks.to_lead[key] = members
            case Disband(key):
                self._ranks.disband(key)
            case Pardon(uuid):
                self._start(self.supervisor.monitor.pardon(uuid))
            case Pong():
                self._contact.missed = 0
            case Depart():
                self._departure.go()
            case Dismiss():
                self.leave()

    def _start(self, chore: Coroutine[None, None, None]) -> None:
        self._chores.append(asyncio.create_task(chore))

    def _tell(self, lease: int | None, text: str) -> None:
        if lease is not None:
            self._leases.note(lease, plain(text))
        self._send(messages.Remark(lease, plain(text)))

    def _send(self, message: messages.ToBroker) -> None:
        if self._joined:
            self._dask.send(message)
        else:
            self._early.append(message)

    async def _report_readings(self) -> None:
        monitor, reported = self.supervisor.monitor, None
        while True:
            gpus = {uuid: (reading.used, reading.utilisation) for uuid, reading in monitor.readings.items()}
            if (news := messages.Readings(gpus, monitor.unopened())) != reported:
                self._dask.send(reported := news)
            await asyncio.sleep(4 * self._settings.poll_interval)

    def _report_condition(self, uuid: str, condition: Condition) -> None:
        if self._joined:
            self._dask.send(messages.ConditionChanged(uuid, condition))

    async def _run(self, key: Hashable, make_call: Callable[[], Call], input_bytes: int) -> Finished:
        with self._leases.counted():
            return await self._run_task(key, make_call, input_bytes)

    async def _run_task(self, key: Hashable, make_call: Callable[[], Call], input_bytes: int) -> Finished:
        if key in self._ranks.to_lead:
            return await self._ranks.lead(key, transfer.pack(make_call, input_bytes))
        if held := self._leases.granted.pop(key, None):
            outcome = await self._leases.run(held, transfer.pack(make_call, input_bytes))
            if outcome.out_of_memory and held.grant.may_grow:
                raise Reschedule
            if outcome.error:
                raise TaskFailed(outcome.error)
            if outcome.reply and outcome.usage:
                return Finished(await transfer.unpack(outcome), outcome.ended - outcome.usage.wall_time, outcome.ended)
        raise Reschedule  # This costs the task no retry.
