"""The scheduler plugin: it holds tasks that need a lease until the ledger grants one."""

from __future__ import annotations

import asyncio
import logging
import pickle
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import count
from typing import Any, cast

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin
from tornado.ioloop import PeriodicCallback

from gpulease._core.book import Demand, Ticket
from gpulease._core.decisions import Grant, GroupGrant, Recall, Refusal
from gpulease._core.errors import GroupFailedError, UnsatisfiableRequestError
from gpulease._core.gpu import Condition, Offer
from gpulease._core.growth import grown
from gpulease._core.lease import Usage
from gpulease._core.ledger import Ledger
from gpulease._core.prospect import Prospect
from gpulease._core.request import WHOLE, Request
from gpulease._core.settings import Settings
from gpulease._core.units import plural
from gpulease._plugins import dashboard, fusion, internals, messages, streams
from gpulease._plugins.history import History, try_of
from gpulease._plugins.jobs import Job, JobReader, grant_message, hosts_near, in_parts, now_ms
from gpulease._plugins.notices import Notices
from gpulease._plugins.overview import Overview
from gpulease._plugins.relay import Relay
from gpulease._plugins.roster import Roster
from gpulease._plugins.safeguard import Safeguard, fails_closed
from gpulease._runner.monitor import UNOPENED_AFTER
from gpulease._runner.rank import Member

logger = logging.getLogger("gpulease")

_TICK_MS = 500
_MOST_LEARNED = 10_000
_KILL_MS = 500  # From the end of a grace period until the processes are gone


class Broker(SchedulerPlugin):
    name = messages.PLUGIN_NAME
    idempotent = True

    def __init__(self, settings: Settings, *, workers_may_join: bool, prospect: Prospect | None = None) -> None:
        self._settings, self._workers_may_join, self._prospect = settings, workers_may_join, prospect

    async def start(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.ledger = Ledger(
            most_passes=self._settings.max_passes, workers_may_join=self._workers_may_join, prospect=self._prospect
        )
        self.roster, self._relay = Roster(scheduler, self._settings), Relay(scheduler)
        self.jobs: dict[Key, Job] = {}
        self.leases: dict[int, tuple[Grant, Job]] = {}  # Until the agent says that the lease has ended
        self.resting: dict[Key, Job] = {}  # Those that join the queue at their `not_before`
        self.safeguard = Safeguard(self.roster.announce, self.fail_all_waiting)
        self._doomed: list[Key] = []
        self._learned: dict[tuple[str, Demand], Demand] = {}  # What worked after running out of memory
        self._notices = Notices(scheduler, self.ledger, int(self._settings.warn_after * 1000), self.roster.refusals)
        self._serial, self._submissions = count(), 0
        self._loop = asyncio.get_running_loop()
        self._will_decide = False
        scheduler.stream_handlers |= {
            messages.JOIN: self._join,
            messages.CONDITION: self._condition,
            messages.ENDED: self._ended,
            messages.READINGS: self._readings,
            messages.REMARK: self._remark,
        }
        self.history, self.overview = History(self._settings.history), Overview(self)
        dashboard.serve(self)
        internals.exempt_from_no_workers_timeout(scheduler, self._can_run_one_day)
        internals.cancel_in_linear_time(scheduler)
        fusion.keep_gpu_steps_apart()
        self._timer = PeriodicCallback(self._tick, _TICK_MS)
        self._timer.start()
        self._loop.call_soon(self._adopt_earlier_tasks)  # By then Dask tells us of transitions.

    async def close(self) -> None:
        self._timer.stop()
        dashboard.brokers.discard(self)

    # What Dask tells us

    @fails_closed
    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: list[Key], **kwargs: Any) -> None:
        reader = JobReader(scheduler, client)
        self._submissions += 1
        for key in tasks:
            ts = scheduler.tasks[key]
            if ts.state == "released" and key not in self.jobs and (job := reader.read(ts)):
                self._add(ts, job, self._submissions)
        streams.answer_promptly(scheduler, client)

    def _add(self, ts: internals.TaskState, job: Job, age: int) -> None:
        assert ts.priority
        job.submission, job.order = age, (ts.priority[0], age, ts.priority[-1], next(self._serial))
        self.jobs[ts.key] = job
        internals.hold(ts)

    @fails_closed
    def _adopt_earlier_tasks(self) -> None:
        """Those from before `attach`. Their workers are about to lose sight of the GPUs."""
        reader = cache(partial(JobReader, self.scheduler))
        for ts, client in internals.unstarted_tasks(self.scheduler):
            if ts.key not in self.jobs and (job := reader(client).read(ts)):
                with internals.taken_back(self.scheduler, ts):
                    self._add(ts, job, age=0)

    @fails_closed
    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        job = self.jobs.get(key)
        if job is None:
            return
        if start == "no-worker":
            self.resting.pop(key, None)
            self.ledger.withdraw(key)
            self.decide_soon()
        elif start == "processing":
            internals.hold(self.scheduler.tasks[key])
            self._revoke(key, job)
        if finish in ("memory", "erred"):
            job.workers = ()
        if finish == "no-worker":
            job.queued = time.time()
            self._enqueue(key, job)
        elif finish == "memory" and job.demand is not job.asked:
            self._learn(job)
        elif finish == "forgotten":
            del self.jobs[key]

    @fails_closed
    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        node = self.ledger.nodes.get(worker)
        for lane in list(node.lanes) if node else ():
            if running := self.leases.get(next(iter(lane.leases))):
                self._outwait(*running)
        self.ledger.remove_worker(worker)
        self.leases = {lease: held for lease, held in self.leases.items() if held[0].worker != worker}
        if node and not node.ends_before(1):  # The end of a job's time is nobody's failure.
            for key, job in [(key, job) for key, job in self.jobs.items() if worker in job.workers]:
                self._lose_rank(key, job, worker)
        self.decide_soon()

    def _outwait(self, grant: Grant, job: Job) -> None:
        """Its worker is lost, so nobody will say when this try is dead. It is by the end of its grace."""
        grace = max(request.grace(self._settings.grace) for request, _ in job.demand.requests())
        job.restarts, job.not_before = max(job.restarts, grant.restarts + 1), now_ms() + int(grace * 1000) + _KILL_MS
        key = cast(Key, grant.key)
        if self.jobs.get(key) is job and key in self.ledger.queue.tickets:
            self.ledger.withdraw(key)
            self._enqueue(key, job)

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        return [ws for ws in workers if not self.is_busy(ws.address)]

    def is_busy(self, worker: str) -> bool:
        """Dask does not know of the ranks that a worker runs for another's group."""
        return worker in self.ledger.nodes and bool(self.ledger.nodes[worker].lanes)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self._relay.remove_client(client)

    @fails_closed
    def log_event(self, topic: str, msg: Any) -> None:
        if topic in self.ledger.nodes and isinstance(msg, dict) and msg.get("action") == "worker-status-change":
            self.ledger.set_paused(topic, msg["status"] != "running")
            self.decide_soon()

    def restart(self, scheduler: Scheduler) -> None:
        for key, job in self.jobs.items():
            self.ledger.withdraw(key)
            self._revoke(key, job)
        self.jobs.clear()
        self.resting.clear()

    # What agents and clients tell us

    @fails_closed
    def _join(self, worker: str, identity: dict[str, str], offer: bytes, seconds_left: float | None) -> None:
        if self.roster.admits(identity) and (ws := self.scheduler.workers.get(worker)):
            made: Offer = pickle.loads(offer)
            if seconds_left is not None:
                made = replace(made, ends_at=now_ms() + int(seconds_left * 1000))
            aliases = frozenset({worker, str(ws.name), ws.host, made.host})
            self.ledger.add_worker(replace(made, worker=worker, aliases=aliases, resources=in_parts(ws.resources)))
            streams.send_promptly(self.scheduler.stream_comms.get(worker))
            self.overview.note_worker(self.ledger.nodes[worker])
            logger.info("The worker %s on %s has joined, with %s.", worker, made.host, plural(len(made.gpus), "GPU"))
            self.ledger.set_paused(worker, not internals.is_running(self.scheduler, worker))
            self.decide_soon()

    @fails_closed
    def _condition(self, worker: str, uuid: str, condition: tuple[Any, ...]) -> None:
        if not (node := self.ledger.nodes.get(worker)):
            return
        seat, new = next(seat for seat in node.seats if seat.gpu.uuid == uuid), Condition(*condition)
        where = f"{seat.gpu.describe()} on {seat.gpu.host}"
        if new.fault and not seat.card.fault:
            self.roster.announce(f"{where} is quarantined: {new.fault}. Its tasks will run elsewhere.")
        if new.stuck and not seat.condition.stuck:
            self.roster.announce(f"{where} is out of service: {new.stuck}.")
        self.ledger.set_condition(worker, uuid, new)
        self.decide_soon()

    @fails_closed
    def _ended(self, worker: str, report: bytes) -> None:
        lease, began, usage, end, result, detail, again = pickle.loads(report)
        if lease not in self.leases:
            return
        grant, job = self.leases.pop(lease)
        used = Usage(*usage) if usage else None
        if began:
            job.restarts = max(job.restarts, grant.restarts + 1)
        if job.grants.pop(lease, None):
            job.usage, job.fresh = used or job.usage, job.fresh or again == "fresh"
            if again == "larger" and (larger := grown(job.demand, grant, self.ledger.nodes.values())):
                job.demand = job.demand._replace(request=larger)
        if used:
            self.history.add(job.client, try_of(grant, job, end - used.wall_time, end, result, used), detail)
            if used.peak_gpu_memory == 0 and result == "succeeded":
                self._notices.unopened(job, "never opened its GPU")
        self.ledger.end(lease, now_ms(), round(used.wall_time * 1000) + 1 if used else None)
        self.decide_soon()

    @fails_closed
    def _remark(self, worker: str, lease: int | None, text: str) -> None:
        if lease is None:
            self.roster.announce(f"The worker {worker} {text}")
        elif lease in self.leases:
            self._notices.remark(self.leases[lease][1], text)

    @fails_closed
    def _readings(self, worker: str, readings: dict[str, tuple[int | None, int | None]], unopened: list[int]) -> None:
        self.overview.readings |= readings
        for lease in self.leases.keys() & unopened:
            self._notices.unopened(self.leases[lease][1], f"has not opened its GPU in {UNOPENED_AFTER} s")

    # Acting on it

    def _enqueue(self, key: Key, job: Job) -> None:
        if job.error:
            self._doomed.append(key)
        elif job.not_before > now_ms():
            self.resting[key] = job
        else:
            self.resting.pop(key, None)
            if job.demand is job.asked and self._learned:
                job.demand = self._learned.get((job.kind, job.asked), job.asked)
            near = hosts_near(self.scheduler.tasks[key], self.ledger.nodes)
            self.ledger.submit(Ticket(job.order, key, job.kind, near), job.demand)
            self._notices.waiting(job.demand, job.client)
        self.decide_soon()

    def _learn(self, job: Job) -> None:
        """Let the function's other calls start from the size that worked."""
        if self._learned.get((job.kind, job.asked)) == job.demand:
            return
        self._learned[job.kind, job.asked] = job.demand
        if len(self._learned) > _MOST_LEARNED:
            del self._learned[next(iter(self._learned))]
        shape = self.ledger.queue.shapes.get(job.asked)
        for ticket in [ticket for ticket in (shape.queue if shape else ()) if ticket.kind == job.kind]:
            key = cast(Key, ticket.key)
            self.ledger.withdraw(key)
            self._enqueue(key, self.jobs[key])

    def _revoke(self, key: Key, job: Job) -> None:
        """Dask has let go of the task, but its GPUs stay booked until the agents have ended it."""
        if job.leader:
            internals.send_to_worker(self.scheduler, job.leader, {"op": messages.DISBAND, "key": key})
            job.leader = ""
        while job.grants:
            lease, grant = job.grants.popitem()
            internals.send_to_worker(self.scheduler, grant.worker, {"op": messages.REVOKE, "lease": lease})

    def _lose_rank(self, key: Key, job: Job, worker: str) -> None:
        """A group that loses a worker has failed, which costs it a retry like any other failure."""
        ts, rank, size = self.scheduler.tasks[key], job.workers.index(worker), len(job.workers)
        job.workers = ()
        if ts.retries != job.retries:
            return  # Its leader has reported this already.
        if ts.retries:
            ts.retries -= 1
        else:
            job.error = GroupFailedError(f"Rank {rank} of {size} failed first:\nIts worker, {worker}, was lost.", rank)
        if ts.state == "no-worker":
            self.ledger.withdraw(key)
            self._enqueue(key, job)
        else:
            internals.reschedule(self.scheduler, ts)

    def decide_soon(self) -> None:
        # Never at once: Dask may be in the middle of a transition, and more events may follow.
        if not self._will_decide:
            self._will_decide = True
            self._loop.call_soon(self._decide)

    @fails_closed
    def _decide(self) -> None:
        self._will_decide = False
        while self._doomed:
            key = self._doomed.pop()
            if (job := self.jobs.get(key)) and job.error:
                self._fail(key, job.error)
                if isinstance(job.error, GroupFailedError):
                    job.error = None  # `future.retry()` may try again.
        for decision in self.ledger.decide(now_ms()):
            match decision:
                case Grant():
                    self._dispatch(cast(Key, decision.key), [decision])
                case GroupGrant():
                    self._dispatch(cast(Key, decision.key), decision.ranks)
                case Recall(lease, worker):
                    internals.send_to_worker(self.scheduler, worker, {"op": messages.RECALL, "lease": lease})
                case Refusal(keys, message):
                    for refused in keys:
                        self._fail(cast(Key, refused), UnsatisfiableRequestError(message))

    def _held(self, key: Key) -> internals.TaskState | None:
        ts = self.scheduler.tasks.get(key)
        return ts if ts and ts.state == "no-worker" else None

    def _fail(self, key: Key, error: Exception) -> None:
        if ts := self._held(key):
            internals.fail(self.scheduler, ts, error)

    def _dispatch(self, key: Key, grants: Sequence[Grant]) -> None:
        ts = self._held(key)  # An earlier decision of the same round may have released it.
        stopped = [grant.worker for grant in grants if not internals.is_running(self.scheduler, grant.worker)]
        if not ts or stopped:
            for grant in grants:
                self.ledger.end(grant.lease, now_ms())
            for worker in stopped:
                self.ledger.set_paused(worker, True)
            if ts:
                self._enqueue(key, self.jobs[key])
            self.decide_soon()
            return
        job, worker = self.jobs[key], grants[0].worker
        if job.demand.roles:
            roles = [role for role in job.demand.roles for _ in range(role.size)]
            members = []
            for role, grant in zip(roles, grants, strict=True):
                self._send_grant(None, grant, job, role.request)
                members.append(Member(role, grant.worker, grant.lease, tuple(gpu.uuid for gpu in grant.gpus)))
            job.leader, job.workers, job.retries = worker, tuple(grant.worker for grant in grants), ts.retries
            internals.send_to_worker(
                self.scheduler, worker, {"op": messages.LEAD, "key": key, "members": pickle.dumps(members)}
            )
        else:
            request = job.demand.request
            self._send_grant(key, grants[0], job, request._replace(fresh=True) if job.fresh else request)
        internals.dispatch(self.scheduler, ts, worker, {name: parts / WHOLE for name, parts in job.demand.resources})

    def _send_grant(self, key: Key | None, grant: Grant, job: Job, request: Request) -> None:
        grant = grant._replace(restarts=job.restarts)
        job.grants[grant.lease], self.leases[grant.lease] = grant, (grant, job)
        may_grow = request.grow_on_oom and bool(grown(job.demand, grant, self.ledger.nodes.values()))
        more = {"may_grow": may_grow, "latest_submission": self._submissions}
        internals.send_to_worker(self.scheduler, grant.worker, grant_message(key, grant, job, request) | more)

    def _can_run_one_day(self, key: Key) -> bool:
        waiting = self.ledger.queue.tickets.get(key)
        return key in self.resting or bool(waiting and waiting[1].possible)

    def fail_all_waiting(self, error: Exception) -> None:
        """After a fault of our own. Nothing may wait for a decision that was lost, nor stay booked by one."""
        for key, job in list(self.jobs.items()):
            if self._held(key):
                self._revoke(key, job)
                self._fail(key, error)
        for lease in self.ledger.lanes.keys() - self.leases.keys():
            self.ledger.end(lease, now_ms())

    def fail_stranded(self, error: Exception | None, *, groups: bool) -> bool:
        """Fail the tasks that no present worker can run, as unsatisfiable if there is no `error`."""
        self._decide()
        shapes = [shape for _, shape in self.ledger.queue.heads if not shape.possible and (groups or not shape.roles)]
        ordinary = internals.stranded_ordinary_tasks(self.scheduler) if error else []
        for shape in shapes:
            reason = error or UnsatisfiableRequestError(self.ledger.never(shape))
            for ticket in list(shape.queue):
                self._fail(cast(Key, ticket.key), reason)
        for ts in ordinary:
            if error and ts.state in ("no-worker", "queued"):
                internals.fail(self.scheduler, ts, error)
        return bool(ordinary or shapes)

    @fails_closed
    def _tick(self) -> None:
        for key, job in list(self.resting.items()):
            self._enqueue(key, job)
        self.roster.tick(_TICK_MS / 1000)
        self.decide_soon()  # Time passes: a job's end draws near.
        self._notices.tell_the_blocked(now_ms(), self.jobs)
