"""Running one worker's attempts: each in its turn, on GPUs that their last holders have left."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from gpulease._core.gpu import Condition
from gpulease._core.lease import Usage, lease_to_json
from gpulease._core.settings import Settings
from gpulease._devices.inventory import Inventory
from gpulease._devices.locks import HostLocks
from gpulease._devices.visibility import mask_for
from gpulease._runner import wire
from gpulease._runner.attempt import Attempt, Outcome, Stop, checkpoint_trouble, error_for
from gpulease._runner.environment import inherited, memory_caps, thread_limits
from gpulease._runner.inside import keeper
from gpulease._runner.labels import rank_label
from gpulease._runner.monitor import Monitor, Tell
from gpulease._runner.pool import Pool, Use
from gpulease._runner.process import Runner
from gpulease._runner.templates import Template

_LANE_PATIENCE = 0.25  # A task sent ahead goes back if the one before it turns out to be this long
_LOCK_POLL = 0.01
_TEMPLATE_POLL = 0.2
_PATIENCE_TICKS = 10
_ORDERS = {
    Stop.ELSEWHERE: keeper.STOP,
    Stop.TIMEOUT: keeper.STOP_WITH_STACK,
    Stop.RAM: keeper.KILL,  # Grace would let these two harm their neighbours.
    Stop.GPU_MEMORY: keeper.KILL,
}


class Supervisor:
    def __init__(
        self,
        inventory: Inventory,
        settings: Settings,
        environ: Mapping[str, str],
        cluster: str,
        report: Callable[[str, Condition], None],
        tell: Tell,
        silence: float,
    ) -> None:
        """If this worker is frozen for `silence` seconds, its tasks are stopped."""
        self._inventory, self._settings, self._tell, self._silence = inventory, settings, tell, silence
        self._environ = inherited(environ)
        self._folder = os.readlink("/proc/self/cwd").removesuffix(" (deleted)")
        self._locks = HostLocks(settings.lock_file, cluster)
        self._lanes: dict[int, deque[Attempt]] = {}
        self._wanted: Counter[str] = Counter()  # How many attempts each GPU has, waiting ones too
        self._running: set[Attempt] = set()
        self._closed = False
        self.pool = Pool(self._environ | mask_for(inventory), settings, self._locks.fd, len(inventory.gpus))
        self.monitor = Monitor(inventory, settings, self.pool, self._locks, self._running, self.stop, report, tell)

    async def start(self) -> None:
        await self.monitor.look()
        chores = self.monitor.watch(), self.monitor.watch_ram(), self._reassure_keepers()
        self._chores = [asyncio.create_task(chore) for chore in chores]

    async def close(self) -> None:
        self._closed = True
        self.stop_all()
        for chore in self._chores:
            chore.cancel()
        await self.pool.close()
        self.monitor.close()
        self._locks.close()

    async def _reassure_keepers(self) -> None:
        while True:
            self.pool.reassure()
            await asyncio.sleep(self._silence / keeper.BEATS)

    def longest_grace(self) -> float:
        return max((runner.grace for runner in (*self.pool.busy, *self.pool.leaving)), default=0)

    def stop_all(self) -> None:
        for attempt in [attempt for lane in self._lanes.values() for attempt in lane]:
            self.stop(attempt, Stop.ELSEWHERE)

    def stop(self, attempt: Attempt, why: Stop) -> None:
        """End the attempt, or keep it from starting. `run` returns when that is done."""
        if attempt.stop or not self._unpost_follower(attempt):
            return  # In the second case it has just finished, and its runner has gone on to the next.
        attempt.stop = why
        if attempt.runner:
            self._kill(attempt, attempt.runner)
        elif self._unpost(attempt):
            attempt.turn.set()

    def recall(self, attempt: Attempt) -> None:
        if not attempt.turn.is_set() and self._unpost(attempt):
            self.stop(attempt, Stop.ELSEWHERE)

    async def run(self, attempt: Attempt, function: bytes, arguments: Sequence[wire.Buffer]) -> Outcome:
        """When this returns, the attempt's processes are idle or gone, or its GPUs are out of service."""
        attempt.call, attempt.arguments = self._make_call(attempt, function), arguments
        lane = self._lanes.setdefault(attempt.lane, deque())
        lane.append(attempt)
        self._wanted.update(attempt.gpus)
        try:
            if len(lane) > 1:
                self._post_follower(lane)
                timer = asyncio.get_running_loop().call_later(_LANE_PATIENCE, self.recall, attempt)
                await attempt.turn.wait()
                timer.cancel()
            attempt.turn.set()
            runner = attempt.posted_to or await self._runner_for(attempt)
            return await self._call(attempt, runner) if runner else Outcome()
        finally:
            attempt.arguments = ()
            lane.remove(attempt)
            if lane:
                lane[0].turn.set()
            else:
                del self._lanes[attempt.lane]
            self._release(attempt)

    def _make_call(self, attempt: Attempt, function: bytes) -> wire.Call:
        lease, request, limits = attempt.lease, attempt.request, None
        if attempt.is_command or request.timeout_ms or request.stop_signal or request.grace_ms is not None:
            number = signal.Signals[f"SIG{request.stop_signal or 'TERM'}"].value
            grace = request.grace(self._settings.grace)
            limits = wire.Limits(lease.id, request.timeout_ms / 1000, grace, number, attempt.is_command)
        submissions = attempt.submission, attempt.latest_submission
        return wire.Call(function, lease_to_json(lease), lease.restarts, attempt.is_command, limits, *submissions)

    def _post_follower(self, lane: deque[Attempt]) -> None:
        """Hand the lane's next call to the runner now, so that the GPU never waits for this event loop."""
        if len(lane) < 2:
            return
        first, second = lane[0], lane[1]
        if (
            first.runner
            and second.call
            and not (first.follower or first.stop or second.stop or first.needs_new_process or second.needs_new_process)
            and first.kind == second.kind
            and self.pool.is_current(first.runner)
            and first.runner.post(second.call, second.arguments)
        ):
            first.follower, second.posted_to = second, first.runner

    def _unpost_follower(self, attempt: Attempt) -> bool:
        """False if its runner has already taken the next call."""
        if attempt.follower and attempt.follower.posted_to:
            if not attempt.follower.posted_to.unpost():
                return False
            attempt.follower.posted_to = None
            attempt.follower = None
        return True

    def _unpost(self, attempt: Attempt) -> bool:
        """False if a runner has already taken its call."""
        if not attempt.posted_to:
            return True
        first = self._lanes[attempt.lane][0]
        return first.follower is attempt and self._unpost_follower(first)

    def _kill(self, attempt: Attempt, runner: Runner) -> None:
        assert attempt.stop
        self.pool.retire(runner, _ORDERS[attempt.stop])
        patience = runner.grace + self._settings.kill_timeout
        timer = asyncio.get_running_loop().call_later(patience, runner.hang_up)
        runner.gone.add_done_callback(lambda _: timer.cancel())

    async def _runner_for(self, attempt: Attempt) -> Runner | None:
        template = await self._template_for(attempt) if attempt.needs_new_process else None
        if not await self._claim(attempt):
            return None
        lease, request = attempt.lease, attempt.request
        any_lost = any(condition.fault for condition in self.monitor.conditions.values())
        env = mask_for(self._inventory, lease.gpus, by_uuid=any_lost)
        env |= thread_limits(request.cpus) | memory_caps(lease, self._settings.context_memory, self._environ)
        env |= attempt.env
        label = rank_label(lease.group.rank) if lease.group else b""
        launch = keeper.Launch(env, list(sys.path), self._folder, self._settings.grace, self._silence, label)
        use = Use(attempt.kind, request.memory, lease.fraction, time.monotonic())
        runner = self.pool.take(launch, attempt.gpus, use, template)
        in_the_way = self.pool.leaving_from(attempt.gpus)
        if in_the_way and (not await self.pool.wait_until_gone(in_the_way) or attempt.stop or runner.ending):
            self.pool.give_back(runner, reusable=False)
            return None
        return runner

    async def _template_for(self, attempt: Attempt) -> Template:
        template = self.pool.templates.with_torch(attempt.kind, thread_limits(attempt.request.cpus))
        while template and not template.usable.done() and not attempt.stop:
            await asyncio.wait([template.usable], timeout=_TEMPLATE_POLL)
        if template and template.usable.done() and template.usable.result() and template.process.poll() is None:
            return template
        return self.pool.templates.plain()

    async def _claim(self, attempt: Attempt) -> bool:
        """Lock the GPUs against the host's other workers, and wait for those workers' processes to leave."""
        locks = self._locks
        give_up = time.monotonic() + self._settings.grace + self._settings.kill_timeout
        waited = False
        while not attempt.stop and not self._closed:
            if all(locks.claim(uuid) and not locks.marked_by_another(uuid) for uuid in sorted(attempt.gpus)):
                if waited:  # While they were there, we could not tell what outsiders use.
                    await self.monitor.look()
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
        if self._closed:
            return
        for uuid in attempt.gpus:
            if not self._wanted[uuid]:
                self._locks.release(uuid)
            if not attempt.started or self.pool.leaving:
                self.monitor.publish(uuid)  # The scheduler must hear why, before it hears that the GPU is free.

    async def _call(self, attempt: Attempt, runner: Runner) -> Outcome:
        attempt.runner, attempt.started = runner, time.monotonic()
        runner.grace = max(self._settings.grace, attempt.request.grace(0))
        self.monitor.last_used |= dict.fromkeys(attempt.gpus, attempt.started)
        self._running.add(attempt)
        oom_kills = self.monitor.oom_kills
        backstop = asyncio.create_task(self._back_up_timeout(attempt, runner)) if attempt.request.timeout_ms else None
        if attempt.stop:  # It was too late to keep it from starting.
            self._kill(attempt, runner)
        message = [] if attempt.posted_to else wire.encode(attempt.call, attempt.arguments)
        self._post_follower(self._lanes[attempt.lane])
        reply = None
        try:
            reply, buffers = await runner.call(message) or (None, [])
            if backstop:
                backstop.cancel()
            if attempt.peak_gpu_memory == 0 and reply and not reply.continues:
                await self.monitor.look()  # It may have opened its GPU since the last look.
        finally:
            if backstop:
                backstop.cancel()
            self._running.discard(attempt)
            stop, attempt.ended = attempt.stop, time.monotonic()
            self.monitor.last_used |= dict.fromkeys(attempt.gpus, attempt.ended)
            self._let_go(attempt, runner, reply)
        if runner.ending and not (reply and reply.continues):
            await self.pool.wait_until_gone([runner])
        if reply and reply.outdated:
            attempt.started = 0
            return Outcome()

        usage = self._account_for(attempt, runner, reply)
        if reply and not reply.stopped:
            stop = None if stop is Stop.TIMEOUT else stop  # It finished in time, and only we were late.
        elif runner.own_stop and not stop:
            stop = Stop.TIMEOUT if runner.own_stop.timed_out == attempt.lease.id else Stop.ELSEWHERE
        elif reply:
            stop = stop or Stop.ELSEWHERE
        trouble = checkpoint_trouble(attempt, runner, reply) if stop in (Stop.TIMEOUT, Stop.ELSEWHERE) else ""
        # A retry or a cancelling would hide it. Ranks, though, fail as a matter of course once their peers have gone.
        if trouble and not (reply and attempt.lease.group):
            self._tell(attempt.lease.id, trouble)
        if stop is Stop.ELSEWHERE or ((stop or not reply or reply.failure) and await self._gpu_failed(attempt)):
            return Outcome(usage)
        out_of_memory = stop is Stop.GPU_MEMORY or bool(reply and not stop and reply.out_of_memory)
        if out_of_memory and runner.tasks_run > 1 and attempt.has_real_gpus and not attempt.is_command:
            return Outcome(usage, needs_fresh=True)
        if reply and not stop:
            return Outcome(usage, reply, buffers, out_of_memory=out_of_memory)
        error = error_for(attempt, runner, stop, trouble, ram_ran_out=self.monitor.count_oom_kills() > oom_kills)
        return Outcome(usage, error=error, out_of_memory=out_of_memory)

    async def _back_up_timeout(self, attempt: Attempt, runner: Runner) -> None:
        """The keeper enforces the timeout. This is for a runner that never takes its call, or cannot be killed."""
        await asyncio.sleep(attempt.request.timeout_ms / 1000)
        for _ in range(_PATIENCE_TICKS):  # In ticks, so that a stall of our own is not held against the task
            await asyncio.sleep((runner.grace + self._settings.kill_timeout) / _PATIENCE_TICKS)
        self.stop(attempt, Stop.TIMEOUT)

    def _account_for(self, attempt: Attempt, runner: Runner, reply: wire.Reply | None) -> Usage:
        cpu_time = reply.cpu_time if reply else max(0, attempt.cpu_time - runner.cpu_time)
        runner.cpu_time += cpu_time
        runner.tasks_run += 1
        if not reply:
            return Usage(attempt.ended - attempt.started, cpu_time, attempt.peak_memory, attempt.peak_gpu_memory)
        # ROCm's PyTorch may read its mask on import, and ranks have variables of their own.
        if reply.imports_torch and not attempt.env and all(gpu.vendor != "amd" for gpu in self._inventory.gpus):
            self.pool.templates.note_torch(attempt.kind)
        for path in reply.edited:
            self._tell(attempt.lease.id, f"ran with {path} as it is now, which differs from what was submitted.")
        return Usage(reply.wall_time, cpu_time, max(attempt.peak_memory, reply.peak_memory), attempt.peak_gpu_memory)

    def _let_go(self, attempt: Attempt, runner: Runner, reply: wire.Reply | None) -> None:
        """The runner passes to the follower whose call it has taken, or back to the pool."""
        runner.personal = bool(reply and reply.personal)
        if not (reply and reply.continues and attempt.follower):
            if follower := attempt.follower:
                runner.unpost()
                follower.posted_to = None
            if not reply:
                self.pool.retire(runner, keeper.STOP)
            reusable = bool(reply and not (attempt.stop or reply.stopped or reply.spoiled or attempt.needs_new_process))
            self.pool.give_back(runner, reusable=reusable)
        attempt.runner = attempt.follower = None
        attempt.stop = attempt.stop or Stop.ELSEWHERE  # It is over, so nothing stops it from here on.

    async def _gpu_failed(self, attempt: Attempt) -> bool:
        """A task often notices a dying GPU before we do, so look before blaming the task."""
        if self._closed or not attempt.has_real_gpus:
            return False
        await self.monitor.look()
        return any(map(self.monitor.is_failing, attempt.gpus))
