"""The worker plugin: it offers the worker's GPUs, and runs leased tasks in processes of their own."""

from __future__ import annotations

import asyncio
import gc
import os
import pickle
import resource
import socket
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from dask.system import CPU_COUNT
from dask.typing import Key
from distributed import Reschedule, Worker, WorkerPlugin
from distributed.system import MEMORY_LIMIT

from gpulease._core.gpu import Condition, Offer
from gpulease._core.settings import Settings
from gpulease._core.text import plain
from gpulease._devices import allocation
from gpulease._devices.inventory import Inventory
from gpulease._plugins import execution, handshake, internals, lifetime, logs, messages, streams, tensors, transfer
from gpulease._plugins.ranks import Ranks
from gpulease._plugins.tenancy import Tenancy
from gpulease._runner.supervisor import Supervisor
from gpulease._tasks import guard

_SIGNAL_SPREAD = 0.3  # Seconds within which Slurm signals all processes of a job
_ENOUGH_FILES = 1 << 16


def granted_cpus(environ: Mapping[str, str]) -> int:
    return (
        allocation.granted(environ, "SLURM_CPUS_PER_TASK")
        or allocation.granted(environ, "SLURM_CPUS_ON_NODE")
        or CPU_COUNT
    )


def granted_memory(environ: Mapping[str, str]) -> int:
    return allocation.granted(environ, "SLURM_MEM_PER_NODE") << 20 or MEMORY_LIMIT


def closing_time(settings: Settings) -> float:
    """How long before its job's end a worker leaves, so that Slurm's own signal reaches no task."""
    return lifetime.HANDOVER + settings.grace + 2


def make_offer(inventory: Inventory, threads: int) -> Offer:
    return Offer(
        worker="",
        host=socket.gethostname(),
        gpus=inventory.gpus,
        distances=inventory.distances,
        cpus=granted_cpus(os.environ),
        memory=granted_memory(os.environ),
        allocation=f"{os.environ.get('SLURM_JOB_ID', '')} {sorted(os.sched_getaffinity(0))}",
        slots=threads,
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
        self._remote, self._owns_process = remote, owns_process

    async def setup(self, worker: Worker) -> None:
        self._worker, settings = worker, self._settings
        self._chores: list[asyncio.Task[None]] = []
        self._joined = False
        if self._owns_process:  # Each running task takes three descriptors.
            most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            soft = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0], min(most_files, _ENOUGH_FILES))
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, most_files))
        silence = lifetime.longest_silence(settings.contact_timeout if self._remote else None)
        self.supervisor = Supervisor(
            self.inventory,
            settings,
            self.environ,
            worker.scheduler.address,
            self._report_condition,
            self._tell,
            silence,
        )
        self._tenancy = tenancy = Tenancy(worker, self.supervisor, self.inventory, settings, self._tell)
        self._ranks = Ranks(worker, tenancy, self.inventory, self.environ)
        worker.stream_handlers |= {
            messages.GRANT: tenancy.grant,
            messages.REVOKE: tenancy.revoke,
            messages.RECALL: tenancy.recall,
            messages.PARDON: lambda uuid: self._start(self.supervisor.monitor.pardon(uuid)),
        }
        worker.handlers["gpulease_longest_grace"] = self.supervisor.longest_grace
        tensors.send_tensors_whole()
        execution.take_over_leased_tasks(worker, self._run, lambda: not tenancy.exclusive)
        streams.send_promptly(worker.batched_stream)
        execution.after_upload(worker, self.supervisor.pool.outdate_all)
        if self._owns_process:
            logs.shorten_lost_connections()
            execution.survive_unpicklable_tasks()
            if not worker.state.tasks:  # All that exists lasts for life, so no collection need look at it.
                gc.freeze()
        guard.agents[self] = self._owns_process
        await self.supervisor.start()
        self._start(self._report_readings())
        seconds_left = None
        if self._remote:
            self._start(lifetime.stay_in_contact(worker, settings.contact_timeout, self.supervisor.stop_all))
            if end := await asyncio.to_thread(allocation.job_end_time, self.environ):
                seconds_left = end - time.time() - closing_time(settings)
                self._start(lifetime.leave_after(worker, seconds_left))
        # With no pause between them, so that nothing is granted on a GPU that outsiders already use.
        offer = pickle.dumps(make_offer(self.inventory, worker.state.nthreads))
        self._send(op=messages.JOIN, identity=handshake.identity(), offer=offer, seconds_left=seconds_left)
        self._joined = True
        for uuid, condition in self.supervisor.monitor.conditions.items():
            self._report_condition(uuid, condition)

    async def teardown(self, worker: Worker) -> None:
        if self in guard.agents:
            del guard.agents[self]
            for chore in self._chores:
                chore.cancel()
            await self.supervisor.close()

    def _start(self, chore: Coroutine[None, None, None]) -> None:
        self._chores.append(asyncio.create_task(chore))

    def _send(self, **message: Any) -> None:
        internals.send_to_scheduler(self._worker, message)

    def _tell(self, lease: int | None, text: str) -> None:
        self._send(op=messages.REMARK, lease=lease, text=plain(text))

    async def _report_readings(self) -> None:
        monitor, reported = self.supervisor.monitor, None
        while True:
            readings = {uuid: (reading.used, reading.utilisation) for uuid, reading in monitor.readings.items()}
            if (news := (readings, monitor.unopened())) != reported:
                self._send(op=messages.READINGS, readings=readings, unopened=news[1])
                reported = news
            await asyncio.sleep(4 * self._settings.poll_interval)

    def _report_condition(self, uuid: str, condition: Condition) -> None:
        if self._joined:
            self._send(op=messages.CONDITION, uuid=uuid, condition=tuple(condition))

    async def _run(
        self, key: Key, node: internals.GraphNode, inputs: dict[Key, object], input_bytes: int
    ) -> execution.Finished:
        if key in self._ranks.to_lead:
            return await self._ranks.lead(key, transfer.pack(node, inputs, input_bytes))
        if held := self._tenancy.granted.pop(key, None):
            outcome = await self._tenancy.run(held, transfer.pack(node, inputs, input_bytes))
            if outcome.out_of_memory and held.may_grow:
                raise Reschedule
            if outcome.failed and "SLURM_JOB_ID" in self.environ:
                await asyncio.sleep(_SIGNAL_SPREAD)  # If its job was cancelled, we go too, and it runs elsewhere.
            if outcome.error:
                raise execution.TaskFailed(outcome.error)
            if outcome.reply and outcome.usage:
                value = await transfer.unpack(outcome)
                return execution.Finished(value, outcome.ended - outcome.usage.wall_time, outcome.ended)
        raise Reschedule  # This costs the task no retry.
