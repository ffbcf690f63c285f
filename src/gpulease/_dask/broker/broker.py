"""The broker as a plugin of Dask's scheduler, with what only graphs and several hosts need."""

import os
import pickle
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from distributed import SchedulerPlugin

from gpulease._dask.broker import notebook_warnings
from gpulease._dask.broker.feeder import Feeder
from gpulease._dask.broker.hosts import Membership, Relay
from gpulease._dask.broker.nesting import Nesting
from gpulease._dask.broker.outputs import Outputs
from gpulease._dask.broker.reader import TaskReader, hosts_near
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._host import web
from gpulease._host.devices import slurm
from gpulease._host.out_of_service import GpuStore
from gpulease._ledger.broker.broker import TICK, LeaseBroker, fails_closed
from gpulease._ledger.broker.scheduler import now_ms
from gpulease._ledger.leases import TaskRecord
from gpulease._ledger.ledger import Ledger
from gpulease._ledger.reasons import refusal_message
from gpulease._ledger.scaling import PlannedWorker, workers_needed
from gpulease._model import messages
from gpulease._model.errors import UnsatisfiableRequestError
from gpulease._model.events import Finished
from gpulease._model.messages import Question
from gpulease._model.settings import Settings

_UNFINISHED = ("waiting", "queued", "no-worker", "processing")


class Broker(LeaseBroker, SchedulerPlugin):
    name = messages.PLUGIN_NAME
    idempotent = True

    def __init__(
        self,
        settings: Settings,
        *,
        workers_may_join: bool,
        planned: PlannedWorker | None = None,
        store: GpuStore | None = None,
    ) -> None:
        """Make a broker. With a `store`, its scheduler may be started again, so the workers wait for that."""
        self._settings = settings
        self._workers_may_join = workers_may_join
        self.planned = planned
        self._store = store
        self.expects_workers: Callable[[], bool] = bool  # Whether its cluster has asked for more, or would

    async def start(self, scheduler: Any) -> None:
        self.dask = dask = DaskScheduler(scheduler)
        settings = self._settings
        ledger = Ledger(most_passes=settings.max_passes, workers_may_join=self._workers_may_join, planned=self.planned)
        self.membership = members = Membership(dask, may_return=bool(self._store))
        self.open(dask, ledger, settings, members.announce, self._store, members.refusals, slurm.job_id(os.environ))
        self._relay = Relay(dask)
        self._feeder = Feeder(dask.graph, self.table)
        self._outputs = Outputs(dask, self.table)
        self._next_submissions: dict[str, messages.Submission] = {}  # Each client sends one ahead of its graph.
        self._latest_state = b""
        self._nesting = Nesting(dask, self.table, self.dispatcher, self._notices)
        self._interruptions = notebook_warnings.Interruptions(dask, self.table, int(settings.warn_after * 1000))
        self._notices.describe_holders = partial(notebook_warnings.describe_own_holders, self.table)
        notebook_warnings.tables_here.add(self.table)
        dask.hook_in(self._receive, self._hear_client, self._can_run_one_day, self._released, self._leave)
        dask.answer({Question.REACHED: self._reached, Question.REMAINS: self._remains})
        dask.answer({Question.CANCEL_ALL: self._cancel_all, Question.STOP_NOW: self._stop_now})
        strangers = web.Strangers()
        routes = web.routes(self.queries, self._outputs.of_running_tasks, strangers)
        dask.add_pages(routes, in_menu="gpus", on_removal=strangers.free_dasks_pages)
        self._loop.call_soon(self._adopt_earlier_tasks)  # By then Dask tells us of transitions.
        self.decide_soon()

    async def close(self) -> None:
        self.stop()

    def stop(self) -> None:
        super().stop()
        web.served.discard(self.queries)
        notebook_warnings.tables_here.discard(self.table)
        self.dask.close()

    def _leave(self) -> None:
        """Give Dask its tasks back as they were submitted, because the plugin was removed."""
        self.stop()
        self._feeder.let_all_run()
        self.dask.forget_worker_plugin(messages.BOOTSTRAP_NAME)
        for worker in self.ledger.nodes:
            self.dask.send(worker, messages.Dismiss())
        while self.table.tasks:
            key, task = self.table.tasks.popitem()
            self.table.withdraw(task)
            with self.dask.taken_back(key):
                self.dask.task(key).make_ordinary()

    # What Dask tells us

    @fails_closed
    def update_graph(self, scheduler: Any, *, client: str, tasks: list[Any], **kwargs: Any) -> None:
        reader = TaskReader(client, self._next_submissions.pop(client, None))
        self.dispatcher.submissions += 1
        leased = []
        for key in tasks:
            scheduled = self.dask.task(key)
            if scheduled.state == "released" and key not in self.table.tasks and (task := reader.read(scheduled)):
                self._adopt(task, self.dispatcher.submissions)
                leased.append(key)
        self._feeder.add_graph(tasks, leased)
        self.decide_soon()
        self.dask.welcome_client(client)

    @fails_closed
    def _released(self, keys: Iterable[Hashable]) -> None:
        self._feeder.note_unwanted(keys)

    def _adopt(self, task: TaskRecord, age: int) -> None:
        scheduled = self.dask.task(task.key)
        self.add(task, -scheduled.priority[0], age, scheduled.priority[-1])
        self._nesting.adopt(task)
        self._outputs.forget(task.key)
        scheduled.hold()

    @fails_closed
    def _adopt_earlier_tasks(self) -> None:
        """Adopt the tasks from before `attach`, whose workers are about to lose sight of the GPUs."""
        reader = cache(TaskReader)  # One for each client
        for key, client in self.dask.tasks_not_running():  # Ended ones too, which may run again
            if key not in self.table.tasks and (task := reader(client).read(self.dask.task(key))):
                with self.dask.taken_back(key):
                    self._adopt(task, age=0)

    @fails_closed
    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if self._feeder.note_transition(key, finish):
            self.decide_soon()
        task = self.table.tasks.get(key)
        if task is None:
            return
        if task.model:
            task.model.upcoming = max(0, task.model.upcoming + (finish == "waiting") - (start == "waiting"))
        if start == "no-worker":
            self.table.withdraw(task)
            self.decide_soon()
        elif start == "processing":
            self.dask.task(key).hold()
            self.dispatcher.revoke(task)
        if finish in ("memory", "erred", "forgotten"):
            self.finish(task, Finished(key, is_cancelled=finish == "forgotten", has_failed=finish == "erred"))
        if finish == "no-worker":
            task.near = hosts_near(self.dask.task(key), self.ledger.nodes)
            self.enqueue(task)
        elif finish == "memory":
            self.note_success(task)
        elif finish == "forgotten":
            del self.table.tasks[key]

    @fails_closed
    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        is_lost = worker in self.ledger.nodes and not self.endings.is_leaving(worker)
        self.endings.forget(worker)
        self.table.lose_worker(worker, now_ms(), self.membership.lose(worker))
        self._turns.note_rivals(worker, None)
        if is_lost:
            self.dispatcher.fail_groups_on(worker)
        self.decide_soon()

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        return [ws for ws in workers if not self.is_busy(ws.address)]

    def remove_client(self, scheduler: Any, client: str) -> None:
        self._relay.remove_client(client)
        self._nesting.remove_client(client)
        self._notices.forget(client)
        self._interruptions.forget(client)
        self._next_submissions.pop(client, None)
        self._latest_state = b""
        self.table.paused.discard(client)
        self.table.quotas.pop(client, None)
        self.events.followers.discard(client)

    @fails_closed
    def log_event(self, topic: str, msg: Any) -> None:
        if topic == messages.LOG_TOPIC:
            self.dask.send_event(msg[0], topic, msg[1])
        elif topic in self.ledger.nodes and isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            self.ledger.set_paused(topic, msg["status"] != "running")
            self.decide_soon()

    def restart(self, scheduler: Any) -> None:
        for key, task in self.table.tasks.items():
            self.table.withdraw(task)
            self.dispatcher.revoke(task)
            self.finish(task, Finished(key, is_cancelled=True))
        self.dispatcher.spared.stop_now(lambda _: True)
        self.table.tasks.clear()
        self._feeder.let_all_run()
        for model in self.table.models.all():
            model.upcoming = 0

    # What clients and agents tell us

    @fails_closed
    def _hear_client(self, client: str, message: bytes) -> None:
        news = pickle.loads(message)
        match news:
            case messages.Submitter(lease):
                self._nesting.note_submitter(client, lease)
            case messages.Submission():
                if news.state != self._latest_state:  # Else one object serves both, and there may be millions.
                    self._latest_state = news.state
                self._next_submissions[client] = news._replace(state=self._latest_state, owner=client)
            case messages.Waiting():
                self._nesting.note_waiting(news)
            case messages.Interrupted():
                self._interruptions.note(client, self.dispatcher.submissions)

    @fails_closed
    def _receive(self, worker: str, message: bytes, identity: Mapping[str, str] | None = None) -> None:
        """Act on an agent's message, but never open what another version has pickled. Only a `Join` has an identity."""
        if not (self.membership.admits(identity) if identity else worker in self.ledger.nodes):
            self.dask.send(worker, messages.Pong())  # It still runs ordinary tasks, so it must not take us for lost.
            return
        news = pickle.loads(message)
        match news:
            case messages.Printed():
                self._outputs.add(news)
            case messages.Reached(lease, count) if lease in self.table.leases:
                self.table.leases[lease].task.reached = count
            case messages.Rescued(lease) if lease in self.table.leases:
                self.table.leases[lease].task.rescued += (news,)
            case messages.Ping():
                self.membership.answer_ping(worker, news)
            case messages.Leave():
                keys = [each.task.key for each in self.table.leases.values() if each.grant.worker == worker]
                self.remove_worker(None, worker)
                for key in self.table.tasks.keys() & keys:
                    self.dask.reschedule(key)
            case _:
                self.hear(worker, news)

    def _reached(self, keys: Sequence[Hashable]) -> dict[str, Any]:
        """Say how far these batches have got, how many of them have not ended, and how many tasks have a lease."""
        alive = {lease.task.key for lease in self.table.leases.values()}.intersection(keys)
        known = self.dask.task_keys()
        alive.update(key for key in keys if key in known and self.dask.task(key).state in _UNFINISHED)
        counts = [task and task.reached for task in map(self.table.tasks.get, keys)]
        return {"counts": counts, "alive": len(alive), "running": len(self.table.occupants())}

    def _remains(self, key: Hashable) -> dict[str, Any]:
        """Say how far a batch got that has failed or was cut short, and give the results that it had by then."""
        task = self.table.tasks.get(key)
        pieces = task.rescued if task and task.rescued and task.rescued[-1].is_last else ()
        saved = b"".join(each.data for each in pieces)
        return {"count": task and task.reached, "saved": saved, "is_own": bool(task and task.call_has_failed)}

    def _stop_now(self, keys: Sequence[Hashable]) -> bool:
        self.dispatcher.spared.stop_now(lambda task: task.key in keys)
        return True

    def _cancel_all(self, client: str) -> list[Hashable]:
        own = [key for key, task in self.table.tasks.items() if task.owner == client]
        unfinished = [key for key in own if self.dask.task(key).state in _UNFINISHED]
        self.dask.cancel(unfinished, client)
        self.dispatcher.spared.stop_now(lambda task: task.owner == client)
        return unfinished

    # Deciding

    def _note_waiting(self, task: TaskRecord) -> None:
        self._interruptions.waiting(task, now_ms())
        super()._note_waiting(task)

    def _prepare_decision(self) -> None:
        self._feeder.advance()

    def _needs_ticks(self) -> bool:
        return True  # A worker may fall silent, and a Slurm job's end draws near.

    @fails_closed
    def _tick(self) -> None:
        super()._tick()
        self._feeder.tick()
        self._nesting.tick(self.expects_workers)
        self.membership.tick(TICK)
        self._interruptions.tick(now_ms())

    def _can_run_one_day(self, key: Hashable) -> bool:
        waiting = self.ledger.waiting.tickets.get(key)
        return key in self.table.resting or bool(waiting and waiting[1].possible)

    def _fail_all_waiting(self, error: Exception) -> None:
        super()._fail_all_waiting(error)
        self._feeder.let_all_run()

    # For the clusters that start workers

    def limit_workers(self, most: float) -> None:
        """Set the most workers of the planned kind that may run at once."""
        assert self.planned
        self.planned = self.planned._replace(most=most)
        if hasattr(self, "ledger"):  # Else it has not started yet.
            self.ledger.planned = self.planned

    def worker_named(self, name: str) -> str:
        """Return the address of the worker that has joined under this name, or ""."""
        names = self.dask.worker_names()
        return next((worker for worker in self.ledger.nodes if names.get(worker) == name), "")

    def has_worker(self, name: str) -> bool:
        return bool(self.worker_named(name))

    def is_busy(self, worker: str) -> bool:
        """Return whether the worker has leases. Dask does not know of the ranks that it runs for another."""
        return worker in self.ledger.nodes and bool(self.ledger.nodes[worker].bookings)

    def workers_needed(self, exempt: str) -> float:
        """Return how many workers of the planned kind are needed. The one named `exempt` is of another."""
        assert self.planned
        nodes = self.ledger.nodes.values()
        others = [node for node in nodes if exempt in node.offer.aliases]
        queues = self.ledger.waiting.queues.values()
        return workers_needed(self.planned, queues, nodes, others, self._feeder.count_not_admitted)

    def fail_stranded(self, error: Exception | None, *, groups: bool) -> bool:
        """Fail the tasks that no present worker can run, as unsatisfiable if there is no `error`."""
        self._decide()
        queues = [each for each in self.ledger.waiting.set_aside if (groups or not each.roles)]
        stranded = dict.fromkeys(self.dask.stranded_ordinary_tasks(), error) if error else {}
        for queue in queues:
            reason = error or UnsatisfiableRequestError(refusal_message(queue, self.ledger.nodes.values()))
            stranded |= {ticket.key: reason for ticket in queue.tickets}
        for key, reason in stranded.items():
            self.dask.fail(key, reason)
        return bool(stranded)
