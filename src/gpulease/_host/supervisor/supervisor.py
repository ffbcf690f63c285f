"""Running one worker's attempts: each in its turn, on GPUs that their last holders have left."""

import asyncio
import math
import os
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from gpulease._host.child import keeper, wire
from gpulease._host.child.lines import rank_label
from gpulease._host.devices.inventory import Inventory, mask_for
from gpulease._host.supervisor.attempt import Attempt, AttemptState, Outcome, error_for
from gpulease._host.supervisor.environment import inherited, runner_environment, variables_at_import
from gpulease._host.supervisor.hook import Mailbox
from gpulease._host.supervisor.monitor import Monitor, Tell
from gpulease._host.supervisor.pool import RunnerPool, Use
from gpulease._host.supervisor.process import Surroundings, Template, Templates
from gpulease._host.supervisor.runner import Runner, size_of
from gpulease._host.supervisor.sharing import Sharing
from gpulease._host.turns.locks import HostLocks
from gpulease._host.turns.turns import Turns
from gpulease._model.lease import Kept, StopReason, Usage
from gpulease._model.messages import Launch, Loaded, Order, Reply, ToBroker, Unloaded
from gpulease._model.settings import Settings

_BOOKING_PATIENCE = 0.25  # A task sent ahead goes back if the one before it turns out to be this long
_LARGEST_PARCEL = 1 << 26
_LOCK_POLL = 0.01
_TEMPLATE_POLL = 0.2
_PATIENCE_TICKS = 10
_MOOT_ONCE_FINISHED = (StopReason.TIMEOUT, StopReason.PREEMPTED, StopReason.JOB_ENDING)


@dataclass(eq=False)
class Supervisor:
    inventory: Inventory
    settings: Settings
    environ: Mapping[str, str]
    tell: Tell
    send: Callable[[ToBroker], None]
    surroundings: Surroundings

    def __post_init__(self) -> None:
        cluster = self.surroundings.cluster
        self._locks = self._open_locks()
        self.environ = inherited(self.environ)
        self._folder = os.readlink("/proc/self/cwd").removesuffix(" (deleted)")
        self._mailbox = Mailbox()
        self._bookings: dict[int, deque[Attempt]] = {}
        self._wanted: Counter[str] = Counter()  # How many attempts each GPU has, waiting ones too
        self._chores: list[asyncio.Task[None]] = []
        self._closed = False
        uuids = [gpu.uuid for gpu in self.inventory.gpus]
        templates = Templates({**self.environ, **mask_for(self.inventory)}, self._locks.fd, self.surroundings)
        self.pool = RunnerPool(templates, self.settings, len(uuids), lambda copy: self.send(Unloaded(copy)))
        turns = Turns(self._locks, cluster, uuids, self.surroundings.owner or os.getpid())
        self.sharing = Sharing(turns, self.settings.least_run, self.stop, self.send)
        self.monitor = Monitor(
            self.inventory, self.settings, self.pool, self._locks, turns, self.stop, self.tell, self.send
        )
        self.sharing.on_change = self.monitor.publish

    def _open_locks(self) -> HostLocks:
        return HostLocks(self.settings.lock_file, self.surroundings.cluster, self.environ)

    def scratch_for(self, attempt: Attempt) -> str:
        """Return a folder for a command with inputs or outputs, if it needs one that outlasts this process."""
        return ""

    async def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._mailbox, self._read_mail)
        await self.sharing.start()
        await self.monitor.look()
        chores = self.monitor.watch(), self.monitor.watch_ram(), self._reassure_keepers()
        self._chores = [asyncio.create_task(chore) for chore in chores]

    async def close(self) -> None:
        self._closed = True
        self.stop_all()
        for chore in self._chores:
            chore.cancel()
        self.sharing.close()
        await self.pool.close()
        self.monitor.close()
        self._locks.close()
        asyncio.get_running_loop().remove_reader(self._mailbox)
        self._mailbox.close()

    def _read_mail(self) -> None:
        for lease, remark in self._mailbox.take():
            self.tell(lease, remark)

    async def _reassure_keepers(self) -> None:
        while self.surroundings.silence < math.inf:
            self.pool.reassure()
            await asyncio.sleep(self.surroundings.silence / keeper.BEATS)

    def longest_grace(self) -> float:
        return max((runner.grace for runner in (*self.pool.busy, *self.pool.leaving)), default=0)

    def stop_all(self) -> None:
        for attempt in [attempt for booking in self._bookings.values() for attempt in booking]:
            self.stop(attempt, StopReason.WORKER_CLOSING)

    def stop(self, attempt: Attempt, why: StopReason) -> None:
        """End the attempt, or keep it from starting. `run` returns when that is done."""
        if attempt.stop or attempt.state is AttemptState.ENDED or not self._unpost_follower(attempt):
            return  # In the last case it has just finished, and its runner has gone on to the next.
        if why is StopReason.GPU_FAULT and self.surroundings.terminal:  # It could not run again elsewhere.
            return
        attempt.stop = why
        if attempt.runner:
            self._kill(attempt, attempt.runner)
        elif self._unpost(attempt):
            attempt.turn.set()

    def recall(self, attempt: Attempt) -> None:
        if attempt.state is AttemptState.WAITING and self._unpost(attempt):
            self.stop(attempt, StopReason.RECALLED)

    def is_under_way(self, attempt: Attempt) -> bool:
        """Return whether a runner has the attempt's call. One that only lies in a mailbox is taken back."""
        return bool(attempt.runner) or not self._unpost(attempt)

    def kept_after(self, attempt: Attempt) -> Kept | None:
        """Return what stays of its process, or None if its booking goes on. Only the last need look, which is slow."""
        return self.pool.kept_of(attempt.grant.copy, is_awaited=attempt.grant.booking in self._bookings)

    async def run(self, attempt: Attempt, function: bytes, arguments: Sequence[wire.Buffer]) -> Outcome:
        """Run the attempt, and return once its processes are idle or gone, or its GPUs are out of service."""
        attempt.call = attempt.make_call(function, self.settings.grace)
        attempt.arguments = arguments
        booking = self._bookings.setdefault(attempt.grant.booking, deque())
        booking.append(attempt)
        self._wanted.update(attempt.gpus)
        try:
            if len(booking) > 1:
                if wire.LARGE // 2 < size_of(attempt.call, arguments) <= _LARGEST_PARCEL:
                    attempt.parcel = await asyncio.to_thread(wire.make_parcel, attempt.call, arguments)
                self._post_follower(booking)
                timer = asyncio.get_running_loop().call_later(_BOOKING_PATIENCE, self.recall, attempt)
                await attempt.turn.wait()
                timer.cancel()
            attempt.state = AttemptState.STARTING
            while runner := attempt.posted_to or await self._runner_for(attempt):
                if outcome := await self._call(attempt, runner):
                    return outcome
            return Outcome(stop=attempt.stop or StopReason.GPU_TAKEN)
        finally:
            attempt.state = AttemptState.ENDED
            attempt.arguments = ()
            if attempt.parcel:
                attempt.parcel.close()
            booking.remove(attempt)
            if booking:
                booking[0].state = AttemptState.STARTING
                booking[0].turn.set()
            else:
                del self._bookings[attempt.grant.booking]
            self._release(attempt)

    def _post_follower(self, booking: deque[Attempt]) -> None:
        """Hand the booking's next call to the runner now, so that the GPU never waits for this event loop."""
        if len(booking) < 2:
            return
        first, second = islice(booking, 2)
        if (
            first.runner
            and second.call
            and not (first.follower or first.stop or second.stop or first.needs_new_process or second.needs_new_process)
            and first.grant.model.id == second.grant.model.id
            and self.pool.is_current(first.runner)
            and first.runner.post(second.call, second.arguments, second.parcel)
        ):
            first.follower = second
            second.posted_to = first.runner

    def _unpost_follower(self, attempt: Attempt) -> bool:
        """Take the next call back from the attempt's runner. Return False if the runner has taken it already."""
        if attempt.follower and attempt.follower.posted_to:
            if not attempt.follower.posted_to.unpost():
                return False
            attempt.follower.posted_to = None
            attempt.follower = None
        return True

    def _unpost(self, attempt: Attempt) -> bool:
        """Take the attempt's own call back. Return False if a runner has taken it already."""
        if not attempt.posted_to:
            return True
        first = self._bookings[attempt.grant.booking][0]
        return first.follower is attempt and self._unpost_follower(first)

    def _kill(self, attempt: Attempt, runner: Runner) -> None:
        order = Order.STOP_WITH_STACK if attempt.stop is StopReason.TIMEOUT else Order.STOP
        self.pool.retire(runner, Order.KILL if attempt.stop and attempt.stop.harms_others else order)
        patience = runner.grace + self.settings.kill_timeout
        timer = asyncio.get_running_loop().call_later(patience, runner.hang_up)
        runner.gone.add_done_callback(lambda _: timer.cancel())

    async def _runner_for(self, attempt: Attempt) -> Runner | None:
        template = await self._template_for(attempt) if attempt.needs_new_process else None
        if not await self._claim(attempt):
            return None
        runner = self.pool.take(self._launch_for(attempt), attempt.gpus, Use.of(attempt, self.settings), template)
        in_the_way = self.pool.leaving_from(attempt.gpus)
        if in_the_way and (not await self.pool.wait_until_gone(in_the_way) or attempt.stop or runner.ending):
            self.pool.give_back(runner, reusable=False)
            return None
        return runner

    def _launch_for(self, attempt: Attempt) -> Launch:
        any_lost = any(condition.fault for condition in self.monitor.conditions.values())
        mailbox = self._mailbox.address
        env = runner_environment(attempt, self.inventory, self.environ, self.settings, mailbox, by_uuid=any_lost)
        label = rank_label(attempt.lease.group.rank) if attempt.lease.group else b""
        around = self.surroundings
        return Launch(
            env,
            list(sys.path),
            self._folder,
            self.settings.grace,
            around.silence,
            label,
            around.in_notebook,
            around.on_dask_import,
        )

    async def _template_for(self, attempt: Attempt) -> Template:
        env = variables_at_import(attempt, self.environ)
        template = None if env is None else self.pool.templates.with_torch(attempt.function_id, env)
        while template and not template.usable.done() and not attempt.stop:
            await asyncio.wait([template.usable], timeout=_TEMPLATE_POLL)
        if template and template.usable.done() and template.usable.result() and template.process.poll() is None:
            return template
        return self.pool.templates.plain()

    async def _claim(self, attempt: Attempt) -> bool:
        """Lock the GPUs against the host's other workers, and wait for those workers' processes to leave."""
        locks = self._locks
        give_up = time.monotonic() + self.settings.grace + self.settings.kill_timeout
        waited = False
        while not attempt.stop and not self._closed:
            if all(locks.claim(uuid) and not locks.marked_by_another(uuid) for uuid in sorted(attempt.gpus)):
                if waited:  # While they were there, we could not tell what outsiders use.
                    await self.monitor.look()
                await self.monitor.catch_up()
                return not attempt.stop and all(self._is_usable(attempt, uuid) for uuid in attempt.gpus)
            if time.monotonic() > give_up or any(map(locks.claimed_by_another_run, attempt.gpus)):
                break
            waited = True
            await asyncio.sleep(_LOCK_POLL)
        return False

    def _is_usable(self, attempt: Attempt, uuid: str) -> bool:
        condition = self.monitor.conditions[uuid]
        return not (condition.fault or condition.stuck or (condition.outside_work and attempt.request.gpus))

    def _release(self, attempt: Attempt) -> None:
        self._wanted.subtract(attempt.gpus)
        # A command in a terminal may outlive its keeper and template. It has the locks, which then go with it.
        if self._closed or (self.surroundings.terminal and attempt.started and attempt.code is None):
            return
        for uuid in attempt.gpus:
            if not self._wanted[uuid]:
                self._locks.release(uuid)
                self.monitor.wake()
            if not attempt.started or self.pool.leaving:
                self.monitor.publish(uuid)  # The scheduler must hear why, before it hears that the GPU is free.

    async def _call(self, attempt: Attempt, runner: Runner) -> Outcome | None:
        """Run the attempt in this runner. Return None if that holds outdated code or data, so another is needed."""
        attempt.state = AttemptState.RUNNING
        attempt.runner = runner
        attempt.started = time.monotonic()
        runner.grace = max(self.settings.grace, attempt.request.grace(0))
        runner.on_loaded = lambda seconds: self.send(Loaded(attempt.grant.copy, seconds))
        runner.on_news = self.send
        runner.on_event = self.surroundings.log_event
        attempt.was_first = attempt.grant.model.id not in runner.models
        loaded_before = runner.load_time
        runner.models.add(attempt.grant.model.id)
        self.monitor.last_used |= dict.fromkeys(attempt.gpus, attempt.started)
        self.monitor.running.add(attempt)
        self.monitor.wake()
        oom_kills = self.monitor.oom_kills
        backstop = asyncio.create_task(self._back_up_timeout(attempt, runner)) if attempt.request.timeout_ms else None
        if attempt.stop:  # It was too late to keep it from starting.
            self._kill(attempt, runner)
        message = [] if attempt.posted_to else wire.encode(attempt.call, attempt.arguments)
        self._post_follower(self._bookings[attempt.grant.booking])
        reply = None
        try:
            reply, buffers = await runner.call(message) or (None, [])
            if backstop:
                backstop.cancel()
            if attempt.measured.peak_gpu_memory == 0 and reply and not reply.continues:
                await self.monitor.look()  # It may have opened its GPU since the last look.
        finally:
            if backstop:
                backstop.cancel()
            self.monitor.running.discard(attempt)
            attempt.state = AttemptState.ENDED
            attempt.ended = runner.end_of_call()
            self.monitor.last_used |= dict.fromkeys(attempt.gpus, attempt.ended)
            self._let_go(attempt, runner, reply)
        if reply and reply.outdated:
            attempt.state = AttemptState.STARTING
            attempt.posted_to = None
            attempt.started = 0
            return None
        if runner.ending and not (reply and reply.continues):
            await self.pool.wait_until_gone([runner])
        self._read_mail()
        outcome = await self._judge(attempt, runner, reply, buffers, oom_kills)
        if reply:
            load_failed = (reply.load_failed or runner.stopped_loading) and outcome.failed
            return outcome._replace(load_time=reply.load_time, load_failed=load_failed)
        if runner.is_loading and outcome.usage:
            return outcome._replace(load_time=outcome.usage.wall_time, load_failed=outcome.failed)
        return outcome._replace(load_time=runner.load_time - loaded_before)

    async def _judge(
        self, attempt: Attempt, runner: Runner, reply: Reply | None, buffers: Sequence[wire.Buffer], oom_kills: int
    ) -> Outcome:
        """Work out how the attempt ended. `oom_kills` is the kernel's count from before the attempt."""
        usage = self._account_for(attempt, runner, reply)
        stop = attempt.stop
        if reply and not reply.stopped:
            stop = None if stop in _MOOT_ONCE_FINISHED else stop
        elif runner.own_stop and not stop:
            stop = StopReason.TIMEOUT if runner.own_stop.timed_out == attempt.lease.id else StopReason.WORKER_LOST
            if runner.stopped_loading and runner.own_stop.timed_out is not None:
                stop = StopReason.LOAD_TIMEOUT
        elif reply:
            stop = stop or StopReason.WORKER_LOST
        if self.surroundings.terminal:
            attempt.stop = stop
            attempt.code = runner.ended.code if runner.ended else None
            return Outcome(usage, stop=stop)
        had_grace = stop and not stop.harms_others
        trouble = attempt.checkpoint_trouble(runner, reply) if had_grace else ""
        # A retry or a cancelling would hide it. Ranks, though, fail as a matter of course once their peers have gone.
        if trouble and not (reply and attempt.lease.group):
            self.tell(attempt.lease.id, trouble)
        if stop and not stop.fails_task:
            return Outcome(usage, stop=stop)
        if (stop or not reply or reply.failure) and await self._gpu_failed(attempt):
            return Outcome(usage, stop=StopReason.GPU_FAULT)
        out_of_memory = stop is StopReason.GPU_MEMORY or bool(reply and not stop and reply.out_of_memory)
        if out_of_memory and runner.tasks_run > 1 and attempt.has_real_gpus and not attempt.is_command:
            return Outcome(usage, needs_fresh=True)
        if reply and not stop:
            return Outcome(usage, reply, buffers, out_of_memory=out_of_memory)
        error = error_for(attempt, runner, stop, trouble, ram_ran_out=self.monitor.count_oom_kills() > oom_kills)
        return Outcome(usage, error=error, out_of_memory=out_of_memory, stop=stop)

    async def _back_up_timeout(self, attempt: Attempt, runner: Runner) -> None:
        """Stop an attempt that its keeper fails to time out: the runner never takes its call, or cannot be killed."""
        load_time = None
        while runner.is_loading or runner.load_time != load_time:  # Time in a constructor does not count.
            load_time = runner.load_time
            await asyncio.sleep(attempt.request.timeout_ms / 1000)
            for _ in range(_PATIENCE_TICKS):  # In ticks, so that a stall of our own is not held against the task
                await asyncio.sleep((runner.grace + self.settings.kill_timeout) / _PATIENCE_TICKS)
        self.stop(attempt, StopReason.TIMEOUT)

    def _account_for(self, attempt: Attempt, runner: Runner, reply: Reply | None) -> Usage:
        seen = attempt.measured
        cpu_time = reply.cpu_time if reply else max(0, seen.cpu_time - runner.cpu_time)
        runner.cpu_time += cpu_time
        runner.tasks_run += 1
        if not reply:
            return Usage(attempt.ended - attempt.started, cpu_time, seen.peak_memory, seen.peak_gpu_memory)
        # ROCm's PyTorch may read its mask on import, and ranks have variables of their own.
        if reply.imports_torch and not attempt.members and all(gpu.vendor != "amd" for gpu in self.inventory.gpus):
            self.pool.templates.note_torch(attempt.function_id)
        for remark in reply.remarks:
            self.tell(attempt.lease.id, remark)
        return Usage(reply.wall_time, cpu_time, max(seen.peak_memory, reply.peak_memory), seen.peak_gpu_memory)

    def _let_go(self, attempt: Attempt, runner: Runner, reply: Reply | None) -> None:
        """Pass the runner to the follower whose call it has taken, or back to the pool."""
        runner.personal = bool(reply and reply.personal)
        runner.peak_memory = reply.peak_memory if reply else 0
        if not (reply and reply.continues and attempt.follower):
            if follower := attempt.follower:
                runner.unpost()
                follower.posted_to = None
            if not reply:
                self.pool.retire(runner, Order.STOP)
            is_used_up = not reply or reply.stopped or reply.must_retire or attempt.stop or attempt.needs_new_process
            self.pool.give_back(runner, reusable=not is_used_up)
        attempt.runner = attempt.follower = None

    async def _gpu_failed(self, attempt: Attempt) -> bool:
        """Return whether one of the attempt's GPUs is failing. A task often notices that before the monitor does."""
        if self._closed or not attempt.has_real_gpus:
            return False
        await self.monitor.look()
        return any(map(self.monitor.is_failing, attempt.gpus))
