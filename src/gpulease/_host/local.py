"""Running commands on this host alone: the broker and the agent in one event loop, with no Dask between them."""

import asyncio
import os
import signal
import time
import uuid
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from gpulease._host.agent.agent import LeaseAgent, allow_many_files
from gpulease._host.agent.leases import Worker
from gpulease._host.agent.transfer import Packed, RunAgain, TaskFailed, pack_command
from gpulease._host.child.shell import ShellCommand
from gpulease._host.child.terminal import Terminal
from gpulease._host.devices.inventory import Inventory
from gpulease._host.files.server import file_server
from gpulease._host.job_end import JobEnd
from gpulease._host.offer import WORKER, make_offer
from gpulease._host.parent import parent
from gpulease._host.parent.folder import Tries, stop_tries
from gpulease._host.parent.record import Record
from gpulease._host.supervisor.process import Surroundings
from gpulease._host.supervisor.queue import QueueSupervisor
from gpulease._host.supervisor.supervisor import Supervisor
from gpulease._ledger.broker.broker import LeaseBroker
from gpulease._ledger.broker.roster import OutOfServiceStore
from gpulease._ledger.leases import TaskRecord
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.records import Adopted, Demand
from gpulease._model.errors import GPULeaseWarning, PickledError
from gpulease._model.events import Blame, Event, Finished
from gpulease._model.lease import StopReason
from gpulease._model.messages import Join, Question, ToAgent, ToBroker
from gpulease._model.request import ModelSpec
from gpulease._model.settings import Settings
from gpulease._model.text import plain

CLIENT = "engine"  # The owner of all tasks
_ADOPTION_POLL = 0.002
_SPECS = {name: ModelSpec(name, "command") for name in ("command", "group")}


@dataclass(slots=True)
class _Task:
    record: TaskRecord
    command: ShellCommand
    retries: int
    state: str = "no-worker"
    exception_text: str = ""

    def missing_inputs(self) -> list[Hashable]:
        return []

    def use_retry(self) -> None:
        self.retries -= 1

    def clear_suspicion(self) -> None:
        pass

    async def pack(self) -> Packed:
        return pack_command(self.command)


class LocalScheduler:
    """The commands and their counts of retries. Where and when each runs is the broker's decision."""

    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        store: OutOfServiceStore | None = None,
        owner: int = 0,
        terminal: Terminal | None = None,
        tries: Tries | None = None,
    ) -> None:
        """Set up the broker and the agent, in the running event loop. Call `start` next, and in any case `close`.

        With `tries`, each command gets a parent of its own, and goes on if this process ends without `close`.
        """
        self.validates = os.environ.get("DASK_DISTRIBUTED__SCHEDULER__VALIDATE", "").lower() == "true"
        self.on_event: Callable[[Event], object] = id
        self.web_address = ""
        self.answers: dict[Question, Callable[..., Any]] = {}
        self._offer = make_offer(inventory, settings)
        self._tasks: dict[Hashable, _Task] = {}
        self._tries: set[asyncio.Task[None]] = set()
        self._settings = settings
        self._job_end = JobEnd(settings, os.environ if tries else {})
        self._following: asyncio.Task[None] | None = None
        self.broker = LeaseBroker()
        self.broker.open(
            self,
            Ledger(most_passes=settings.max_passes),
            settings,
            partial(self.warn, CLIENT),
            store,
            own_job=self._job_end.job,
        )
        self.broker.events.followers.add(CLIENT)
        self.agent = LeaseAgent(inventory, settings, dict(os.environ))
        folder = tries.new_scratch() if tries else Path(gettempdir(), f"gpulease-{uuid.uuid4().hex}")
        self._worker = _LocalWorker(self.hear, folder)
        surroundings = Surroundings(
            uuid.uuid4().hex,
            owner=owner,
            only_commands=True,
            scratch=str(self._worker.folder),
            terminal=terminal,
        )
        if tries:
            surroundings = surroundings._replace(template=parent.__name__)
        self.agent.open(
            self._worker, surroundings, None, partial(QueueSupervisor, tries=tries) if tries else Supervisor
        )
        self.agent.supervisor.monitor.is_awaited = self._has_gpu_to_wait_for
        allow_many_files()

    async def start(self) -> None:
        await self.agent.supervisor.start()
        if ending := await self._job_end.read():
            self._following = asyncio.create_task(self._follow_job())
        self._worker.send(Join(self._offer, ending))
        self.agent.note_joined()
        await asyncio.sleep(0)

    async def close(self) -> None:
        await self.stop_all(StopReason.WORKER_CLOSING)
        await self.agent.close()
        self.broker.stop()

    async def stop_all(self, why: StopReason) -> None:
        """Stop the commands that run, start no more, and return when their processes are gone."""
        self.answers[Question.PAUSE](CLIENT, paused=True)
        self.agent.leases.stop_all(why)
        if self._tries:
            await asyncio.wait(self._tries)

    async def adopt(self, key: str, ranks: Sequence[Record]) -> None:
        """Make a try of an earlier process that of this task, which is held. One that has ended is seen to its end."""
        if self.is_held(key):
            await self._lease_again(self._tasks[key], ranks)
            for gpu in self._offer.gpus:  # Until now, its GPUs looked like another run's.
                self.agent.supervisor.monitor.publish(gpu.uuid)
        # It was called off before we had its processes, and they must not run on beside another try.
        if missed := [each for each in ranks if not each.is_adopted]:
            await asyncio.to_thread(stop_tries, missed, StopReason.WORKER_CLOSING)

    async def _lease_again(self, task: _Task, ranks: Sequence[Record]) -> None:
        """Lease the try the GPUs that it has. From there it is like any other, so retries need no second way."""
        assert task.command.batch
        restarts = task.record.restarts = ranks[0].head.number - 1 - task.command.batch.earlier_tries
        parts = [Adopted(tuple(r.head.gpus), r.head.fraction, r.head.gpu_memory, bool(r.ended)) for r in ranks]
        began = min((each.began.time for each in ranks if each.began), default=time.time())
        self.broker.dispatcher.adopt(task.record, WORKER, parts, began)
        has_ended = all(part.has_ended for part in parts)
        while task.state == "processing" and (has_ended or not all(each.is_adopted for each in ranks)):
            await asyncio.sleep(_ADOPTION_POLL)
        task.record.restarts = max(task.record.restarts, restarts + 1)

    def submit(self, commands: Mapping[str, ShellCommand], demand: Demand, priority: float, retries: int) -> None:
        broker = self.broker
        broker.dispatcher.submissions += 1
        kind = "group" if demand.roles else "command"
        label = f"command: {demand.describe()}"
        for key, command in commands.items():
            record = TaskRecord(key, CLIENT, plain(command.describe()), label, kind, demand, demand, _SPECS[kind])
            record.job = command.job
            self._tasks[key] = _Task(record, command, retries)
            broker.add(record, priority, broker.dispatcher.submissions)
            broker.enqueue(record)
        self.agent.supervisor.monitor.wake()

    def cancel(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if key in self._tasks:
                self._finish(self._tasks[key], Finished(key, is_cancelled=True))

    def hear(self, message: ToBroker) -> None:
        # Later, because the broker may be in the middle of the decision that this answers.
        asyncio.get_running_loop().call_soon(self.broker.hear, WORKER, message)

    async def _follow_job(self) -> None:
        """Have the broker stop the commands in time, and end with our Slurm job even where Slurm loses track of us."""
        while not self._job_end.is_over:
            await asyncio.sleep(self._settings.slurm_poll)
            if ending := await self._job_end.read():
                self.hear(ending)
        await self.stop_all(StopReason.JOB_ENDING)
        signal.raise_signal(signal.SIGTERM)

    def _has_gpu_to_wait_for(self) -> bool:
        """Return whether a task waits while a GPU has room, so that the monitor's next sample could start it."""
        ledger = self.broker.ledger
        devices = (device for node in ledger.nodes.values() for device in node.devices)
        return bool(ledger.waiting.tickets) and any(device.state.booked < device.state.capacity for device in devices)

    async def _try(self, task: _Task) -> None:
        """Run one try. One that was cut off is left to the engine, and uses none of the retries."""
        error: BaseException | None = None
        try:
            await self.agent.run(task.record.key, task.pack)
        except TaskFailed as failure:
            error = failure.error
        except Exception as failure:
            error = failure
        await asyncio.sleep(0)  # The end of its lease is on its way to the broker.
        if task.state != "processing":
            return
        setback = task.record.setback
        if isinstance(error, RunAgain):
            self.reschedule(task.record.key)
        elif error and task.retries and not (setback and setback.blame is Blame.CUT_OFF):
            task.use_retry()
            self.reschedule(task.record.key)
        else:
            self._finish(task, Finished(task.record.key, has_failed=bool(error), error=error))

    def _finish(self, task: _Task, result: Finished) -> None:
        broker = self.broker
        record = task.record
        task.state = "forgotten"
        broker.table.withdraw(record)
        broker.dispatcher.revoke(record)
        broker.finish(record, result)
        if not (result.has_failed or result.is_cancelled):
            broker.note_success(record)
        del self._tasks[record.key], broker.table.tasks[record.key]
        broker.decide_soon()

    # For the broker

    def task_keys(self) -> Iterable[Hashable]:
        return self._tasks.keys()

    def task(self, key: Hashable) -> _Task:
        return self._tasks[key]

    def is_held(self, key: Hashable) -> bool:
        return key in self._tasks and self._tasks[key].state == "no-worker"

    def is_held_back(self, key: Hashable) -> bool:
        return False

    def dispatch(self, key: Hashable, worker: str, resources: dict[str, float]) -> None:
        self._tasks[key].state = "processing"
        running = asyncio.create_task(self._try(self._tasks[key]))
        self._tries.add(running)
        running.add_done_callback(self._tries.discard)

    def reschedule(self, key: Hashable) -> None:
        task = self._tasks[key]
        task.state = "no-worker"
        self.broker.dispatcher.revoke(task.record)
        self.broker.enqueue(task.record)

    def fail(self, key: Hashable, error: Exception | PickledError) -> None:
        assert isinstance(error, Exception)  # Only a resident's error comes pickled.
        if self.is_held(key):
            self._finish(self._tasks[key], Finished(key, has_failed=True, error=error))

    def welcome_worker(self, worker: str) -> tuple[set[str], dict[str, int]]:
        return set(), {}

    def is_running(self, worker: str) -> bool:
        return True

    def send(self, worker: str, message: ToAgent) -> None:
        self.agent.receive(message)

    def warn(self, client: str, message: str) -> None:
        warnings.warn(message, GPULeaseWarning, stacklevel=1)

    def publish(self, client: str, events: Sequence[Event]) -> None:
        for event in events:
            self.on_event(event)

    def answer(self, handlers: Mapping[Question, Callable[..., Any]]) -> None:
        self.answers.update(handlers)

    def addresses(self) -> tuple[str, str]:
        return f"local://{self._offer.host}/{os.getpid()}", self.web_address


class _LocalWorker(Worker):
    address = WORKER
    host_address = "127.0.0.1"

    def __init__(self, send: Callable[[ToBroker], None], folder: Path) -> None:
        self._send = send
        self.folder = folder

    def send(self, message: ToBroker) -> None:
        self._send(message)

    def scratch_folder(self) -> Path:
        return self.folder

    async def ask_broker(self, question: Question, **arguments: Any) -> bytes:
        return await file_server.answer(arguments["request"])
