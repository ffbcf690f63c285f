"""The agent as a plugin of a Dask worker, and adding it to a worker that gpulease did not start."""

import asyncio
import gc
import os
import socket
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from distributed import Worker, WorkerPlugin

from gpulease._dask.agent.departure import Departure, longest_silence
from gpulease._dask.private import handshake
from gpulease._dask.private.client import in_notebook
from gpulease._dask.private.worker import Call, DaskWorker
from gpulease._dask.tasks import guard
from gpulease._dask.tasks.task import Task
from gpulease._host.agent.agent import LeaseAgent, allow_many_files
from gpulease._host.agent.transfer import INLINE_BYTES, Packed, Returned, pack_command
from gpulease._host.child import pickling
from gpulease._host.child.batch import Batch
from gpulease._host.child.shell import ShellCommand
from gpulease._host.child.state.packing import pack_received_function
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.inventory import Inventory, is_cuda_open, mask_for
from gpulease._host.offer import make_offer
from gpulease._host.supervisor.process import Surroundings
from gpulease._host.turns.locks import HostLocks
from gpulease._model import messages
from gpulease._model.errors import InputError, TransferError
from gpulease._model.settings import Settings

_COLLECT_AFTER = 10_000  # New objects. With Python's default, collecting takes a twentieth of a short task's time.


class Agent(LeaseAgent, WorkerPlugin):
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
        super().__init__(inventory, settings, environ)
        self._remote = remote
        self._owns_process = owns_process
        # These two here, because the worker may get a process of its own
        self._owner = os.getpid()
        self._in_notebook = in_notebook()
        self.hidden: dict[str, str | None] = {}  # The variables that were set to hide the GPUs, as they were before

    async def setup(self, worker: Any) -> None:
        self._dask = dask = DaskWorker(worker)
        settings = self._settings
        self._leaving: asyncio.Task[None] | None = None
        self._undo = ExitStack()
        # A worker in the user's own process is not ours to close when its job ends.
        self._departure = departure = Departure(dask, settings, self.environ if self._owns_process else {})
        silence = longest_silence(settings.contact_timeout if self._remote else None)
        installer = dask.pickled_client_installer()
        surroundings = Surroundings(
            dask.scheduler_address, silence, self._owner, self._in_notebook, installer, dask.log_event
        )
        self.open(dask, surroundings, departure.has_cut_short)
        supervisor = self.supervisor
        dask.listen(self.receive, self._ranks.answer, lambda: supervisor.longest_grace() + departure.extra_time())
        dask.take_over(self._run, lambda: not self.leases.exclusive, supervisor.pool.outdate_all)
        dask.add_to_call_stacks(self.leases.stacks)
        if self._owns_process:
            dask.take_over_process()
            allow_many_files()
            if not dask.has_tasks():  # All that exists lasts for life, so no collection need look at it.
                gc.freeze()
            gc.set_threshold(_COLLECT_AFTER)
        guard.agents[self] = self._owns_process
        await supervisor.start()
        if ending := await departure.end.read():
            departure.catch_signals(self._undo)
            self._start(departure.follow_job())
        if ending or self._remote:
            dask.before_closing(partial(departure.stop_and_hand_over, self.leases))
        offer = make_offer(self.inventory, settings, dask.threads)
        dask.send(messages.Join(offer, ending), identity=handshake.identity())
        self.note_joined()
        if self._remote:
            self._start(departure.keep_contact())

    async def teardown(self, worker: Any) -> None:
        if self in guard.agents:
            del guard.agents[self]
            if not self._dask.is_closing():
                self._dask.send(messages.Leave())
            try:
                await self.close()
            finally:
                self._dask.undo_patches()
                self._undo.close()

    def leave(self) -> asyncio.Task[None]:
        """Leave a worker that stays, as it was before. Its next task may follow at once, and must see the GPUs."""
        while self.hidden and not self._dask.is_closing():
            name, value = self.hidden.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._leaving = self._leaving or asyncio.create_task(self._dask.remove_agent())
        return self._leaving

    def receive(self, message: messages.ToAgent) -> None:
        match message:
            case messages.Granted(submission=submission) if submission:
                self._dask.callers_folders.add(submission.folders)
                super().receive(message)
            case messages.Pong():
                self._departure.missed_pings = 0
            case messages.Depart():
                self._departure.leave_at_job_end()
            case messages.Dismiss():
                self.leave()
            case _:
                super().receive(message)

    async def _run(self, key: Hashable, make_call: Callable[[], Call], input_bytes: int) -> Returned:
        return await self.run(key, partial(_pack, make_call, input_bytes))


async def _pack(make_call: Callable[[], Call], input_bytes: int) -> Packed:
    try:
        return await asyncio.to_thread(_pack_call, make_call) if input_bytes > INLINE_BYTES else _pack_call(make_call)
    except InputError:
        raise
    except Exception as error:
        raise TransferError(
            f"The task's arguments could not be pickled for the process that has its GPU: {error!r}. "
            "Pass plain data, and create other objects inside the task."
        ) from error


def _pack_call(make_call: Callable[[], Call]) -> Packed:
    function, args, kwargs = make_call()
    if isinstance(function, Task) and function._is_command:
        commands = [each for each in (function._load(), *args) if isinstance(each, ShellCommand)]
        if len(args) + len(kwargs) != (function._load() is ShellCommand.__call__):
            raise InputError("A command takes no arguments. Make one gpulease.command() for each command line.")
        return pack_command(commands[0])
    if args and type(args[0]) is Batch:
        args = args[0].with_prepared(args[1:])
    arguments, _ = pickling.dump((args, kwargs))
    return Packed(function._pack() if isinstance(function, Task) else pack_received_function(function), arguments)


_agents: WeakValueDictionary[str, Agent] = WeakValueDictionary()  # Those that `attach` added, by worker


class AttachOptions(NamedTuple):
    """What was passed to `attach`, and by whom."""

    settings: Settings
    pool: Mapping[str, Any]  # Arguments for `discover`
    client_process: tuple[str, int]


def process_identity() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def find_gpus(options: AttachOptions) -> Inventory:
    HostLocks(options.settings.lock_file, "").close()  # A bad setting is refused before anything has changed.
    return discover(options.settings, **options.pool)


async def add_agent(worker: Worker, options: AttachOptions) -> list[str]:
    """Add an agent to the worker, and return what the user should know about it."""
    if earlier := _agents.pop(worker.id, None):
        await earlier.leave()  # It may still be stopping its tasks, and only then undoes its changes.
    inventory = find_gpus(options)
    in_client = options.client_process == process_identity()
    agent = Agent(inventory, options.settings, dict(os.environ), remote=not in_client, owns_process=not in_client)
    await worker.plugin_add(plugin=agent, name=agent.name, catch_errors=False)
    _agents[worker.id] = agent
    if not in_client:
        mask = mask_for(inventory)
        agent.hidden = {name: os.environ.get(name) for name in mask}
        os.environ.update(mask)
    if in_client and inventory.vendors:
        return ["runs in your own process, so its ordinary tasks still see the GPUs. Use worker processes."]
    if not in_client and is_cuda_open():
        return ["has already opened a GPU, so its ordinary tasks still see it. Restart it: client.restart()."]
    return []
