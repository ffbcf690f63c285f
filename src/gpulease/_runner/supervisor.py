"""Running one worker's attempts: each in its turn, on GPUs that their last holders have left."""

from __future__ import annotations

import asyncio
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
from gpulease._runner.attempt import Attempt, Outcome, Stop, error_for
from gpulease._runner.current import LEASE_VARIABLE
from gpulease._runner.environment import memory_caps, thread_limits
from gpulease._runner.inside import keeper
from gpulease._runner.labels import rank_label
from gpulease._runner.monitor import Monitor
from gpulease._runner.pool import Pool, Use
from gpulease._runner.process import Runner
from gpulease._runner.templates import Template

_LANE_PATIENCE = 0.25  # A task sent ahead goes back if the one before it turns out to be this long
_LOCK_POLL = 0.01
_TEMPLATE_POLL = 0.2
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
    ) -> None:
        self._inventory, self._settings = inventory, settings
        self._environ = {name: value for name, value in environ.items() if name != LEASE_VARIABLE}
        self._locks = HostLocks(settings.lock_file, cluster)
        self._lanes: dict[int, deque[Attempt]] = {}
        self._wanted: Counter[str] = Counter()  # How many attempts each GPU has, waiting ones too
        self._running: set[Attempt] = set()
        self._closed = False
        self.pool = Pool(self._environ | mask_for(inventory), settings, self._locks.fd, len(inventory.gpus))
        self.monitor = Monitor(inventory, settings, self.pool, self._locks, self._running, self.stop, report)

    async def start(self) -> None:
        await self.monitor.look()
        self._watching = asyncio.create_task(self.monitor.watch())

    async def close(self) -> None:
        self._closed = True
        self.stop_all()
        self._watching.cancel()
        await self.pool.close()
        self.monitor.close()
        self._locks.close()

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
        attempt.call = wire.Call(function, lease_to_json(attempt.lease), attempt.is_command)
        attempt.arguments = arguments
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
        has_no_stack = attempt.is_command and attempt.stop is Stop.TIMEOUT
        self.pool.retire(runner, keeper.STOP if has_no_stack else _ORDERS[attempt.stop])
        patience = self._settings.grace + self._settings.kill_timeout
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
        use = Use(attempt.kind, lease.fraction, time.monotonic())
        runner = self.pool.take(env, label, attempt.gpus, use, template)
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
        self.monitor.last_used |= dict.fromkeys(attempt.gpus, attempt.started)
        self._running.add(attempt)
        timer = None
        if timeout_ms := attempt.request.timeout_ms:
            timer = asyncio.get_running_loop().call_later(timeout_ms / 1000, self.stop, attempt, Stop.TIMEOUT)
        if attempt.stop:  # It was too late to keep it from starting.
            self._kill(attempt, runner)
        message = [] if attempt.posted_to else wire.encode(attempt.call, attempt.arguments)
        self._post_follower(self._lanes[attempt.lane])
        reply = None
        try:
            reply, buffers = await runner.call(message) or (None, [])
            if attempt.peak_gpu_memory == 0 and reply and not reply.continues:
                await self.monitor.look()  # It may have opened its GPU since the last look.
        finally:
            if timer:
                timer.cancel()
            self._running.discard(attempt)
            stop, ended = attempt.stop, time.monotonic()
            attempt.ended = ended
            self.monitor.last_used |= dict.fromkeys(attempt.gpus, ended)
            self._let_go(attempt, runner, reply)
        if runner.ending and not (reply and reply.continues):
            await self.pool.wait_until_gone([runner])

        cpu_time = reply.cpu_time if reply else max(0, attempt.cpu_time - runner.cpu_time)
        runner.cpu_time += cpu_time
        runner.tasks_run += 1
        # ROCm's PyTorch may read its mask on import, and ranks have variables of their own.
        if reply and reply.imports_torch and not attempt.env and "amd" not in self._inventory.vendors:
            self.pool.templates.note_torch(attempt.kind)
        peak = max(attempt.peak_memory, reply.peak_memory if reply else 0)
        usage = Usage(reply.wall_time if reply else ended - attempt.started, cpu_time, peak, attempt.peak_gpu_memory)
        if stop is Stop.ELSEWHERE or ((stop or not reply or reply.failure) and await self._gpu_failed(attempt)):
            return Outcome(usage)
        out_of_memory = stop is Stop.GPU_MEMORY or bool(reply and not stop and reply.out_of_memory)
        if out_of_memory and runner.tasks_run > 1 and attempt.has_real_gpus and not attempt.is_command:
            return Outcome(usage, needs_fresh=True)
        if reply and not stop:
            return Outcome(usage, reply, buffers, out_of_memory=out_of_memory)
        return Outcome(usage, error=error_for(attempt, runner, stop), out_of_memory=out_of_memory)

    def _let_go(self, attempt: Attempt, runner: Runner, reply: wire.Reply | None) -> None:
        """The runner passes to the follower whose call it has taken, or back to the pool."""
        runner.personal = bool(reply and reply.personal)
        if not (reply and reply.continues and attempt.follower):
            if follower := attempt.follower:
                runner.unpost()
                follower.posted_to = None
            if not reply:
                self.pool.retire(runner, keeper.STOP)
            reusable = bool(reply and not (attempt.stop or reply.spoiled or attempt.needs_new_process))
            self.pool.give_back(runner, reusable=reusable)
        attempt.runner = attempt.follower = None
        attempt.stop = attempt.stop or Stop.ELSEWHERE  # It is over, so nothing stops it from here on.

    async def _gpu_failed(self, attempt: Attempt) -> bool:
        """A task often notices a dying GPU before we do, so look before blaming the task."""
        if self._closed or not attempt.has_real_gpus:
            return False
        await self.monitor.look()
        return any(self.monitor.conditions[uuid].fault for uuid in attempt.gpus)
