"""The runners of one worker. The ledger says which to use, and which must make room.

A runner is reused by tasks with the same GPUs and `env`. One that has loaded the GPU driver, or has a thread or handler
left, serves only its own model. It is retired when the ledger needs its room, after its `keep_warm`, and when its reply
says so: for outdated code or data, a CUDA error, a changed mask, or processes that it has left running.
"""

import asyncio
import errno
import resource
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.supervisor.process import Template, Templates
from gpulease._host.supervisor.runner import KeptRunner, Runner
from gpulease._model.errors import GPULeaseError
from gpulease._model.lease import Kept
from gpulease._model.messages import Launch, Order
from gpulease._model.request import ModelKind, ModelSpec
from gpulease._model.settings import Settings

_SPARE_IDLE_RUNNERS = 16  # On top of two for each GPU
_MOST_MODELS = 10_000  # Different functions in one runner, each of which leaves a little behind


class Use(NamedTuple):
    """What a runner does, or last did."""

    copy: int  # The ledger's number for it
    model: ModelSpec
    memory: int  # The limit on RAM, or 0
    keep_warm: float
    since: float = 0  # When it became idle

    @classmethod
    def of(cls, attempt: Attempt, settings: Settings) -> "Use":
        keep_warm = attempt.request.keep_warm(settings.idle_timeout)
        return cls(attempt.grant.copy, attempt.grant.model, attempt.request.memory, keep_warm)


@dataclass(eq=False)
class RunnerPool:
    templates: Templates
    _settings: Settings
    _gpu_count: int
    _unloaded: Callable[[int], None]  # Hears of each copy that stops being idle, other than for a call of its own

    def __post_init__(self) -> None:
        self._outdated: set[Runner] = set()
        self.busy: dict[Runner, Use] = {}
        self.idle: dict[Runner, Use] = {}  # Oldest first
        self.leaving: dict[Runner, float] = {}  # With the time by which each must be gone

    def take(self, launch: Launch, gpus: frozenset[str], use: Use, fresh_from: Template | None) -> Runner:
        """Return a runner for the task. Wait for `leaving_from` before using it."""
        own = self._idle_copy(use.copy)
        alike = [] if fresh_from else [r for r in reversed(self.idle) if r.gpus == gpus and r.launch == launch]
        runner = own if own and own in alike and self._suits(own, use) else None
        if runner:
            del self.idle[runner]
        else:
            if own:
                self.retire(own)
            # One that holds nothing takes no room, so it is not the ledger's to give.
            if runner := next((r for r in alike if r in self.idle and self._is_spare(r) and self._suits(r, use)), None):
                self._unloaded(self.idle.pop(runner).copy)
        runner = runner or self._start(fresh_from or self.templates.plain(), launch, gpus)
        self.busy[runner] = use
        return runner

    def add(self, runner: Runner, use: Use) -> None:
        """Take in a runner that was started elsewhere, for one task."""
        runner.gone.add_done_callback(lambda _: self._forget(runner))
        self.busy[runner] = use

    def give_back(self, runner: Runner, *, reusable: bool) -> None:
        use = self.busy.pop(runner)
        if runner.gone.done():
            runner.close()
        elif not reusable or not self.is_current(runner) or len(runner.models) >= _MOST_MODELS:
            self.retire(runner)
        else:
            self.idle[runner] = use._replace(since=time.monotonic())
            counted = [r for r, each in self.idle.items() if not (r.gpus and each.model.kind is ModelKind.RESIDENT)]
            if len(counted) > _SPARE_IDLE_RUNNERS + 2 * self._gpu_count:
                self.retire(counted[0])

    def kept_of(self, copy: int, *, is_awaited: bool) -> Kept | None:
        """Return what stays of this copy's process, or None while it is at work or a call is about to take it."""
        if runner := self._idle_copy(copy):
            if is_awaited:
                return None
            return Kept.MEMORY if runner.gpus and runner.may_hold_gpu_memory() else Kept.PROCESS
        return None if any(use.copy == copy for use in self.busy.values()) else Kept.NOTHING

    def unload(self, copy: int) -> None:
        if runner := self._idle_copy(copy):
            del self.idle[runner]
            self.retire(runner)

    def is_current(self, runner: Runner) -> bool:
        return not runner.ending and not runner.own_stop and runner not in self._outdated

    def retire(self, runner: Runner, order: Order = Order.RETIRE) -> None:
        self._stop_idling(runner)
        if not runner.gone.done():
            runner.end(order)
            self.leaving.setdefault(runner, time.monotonic() + runner.grace + self._settings.kill_timeout)

    def retire_idle(self, condition: Callable[[Runner, Use], bool]) -> None:
        for runner, use in list(self.idle.items()):
            if condition(runner, use):
                self.retire(runner)

    def reassure(self) -> None:
        """Tell the keepers that the worker is alive. One that does not hear so for long stops its task."""
        for runner in (*self.busy, *self.idle):
            runner.tell_keeper(Order.ALIVE)

    def outdate_all(self) -> None:
        """Give no present runner another task, because the code that it has imported has changed."""
        self._outdated = set(self.busy)
        self.retire_idle(lambda *_: True)

    def leaving_from(self, gpus: frozenset[str]) -> list[Runner]:
        """Return the runners that must leave these GPUs first. A busy one in its grace is within its own share."""
        return [r for r in self.leaving if not r.gpus.isdisjoint(gpus) and r not in self.busy]

    async def wait_until_gone(self, runners: Iterable[Runner]) -> bool:
        """Wait for the runners to end. Return False if one cannot be killed."""
        for runner in runners:
            if runner in self.leaving and not runner.gone.done():
                await asyncio.wait([runner.gone], timeout=max(0, self.leaving[runner] - time.monotonic()))
            if not runner.gone.done():
                return False
        return True

    def stuck(self) -> list[Runner]:
        now = time.monotonic()
        return [runner for runner, deadline in self.leaving.items() if deadline <= now]

    def holders_of(self, uuid: str) -> list[Runner]:
        """Return the runners that may have memory on this GPU."""
        idle = (runner for runner in self.idle if uuid in runner.gpus and runner.may_hold_gpu_memory())
        return [*(runner for runner in (*self.busy, *self.leaving) if uuid in runner.gpus), *idle]

    async def close(self) -> None:
        for runner in list(self.busy):
            self.retire(runner, Order.STOP)
        self.retire_idle(lambda *_: True)
        await self.templates.close(wait=await self.wait_until_gone(list(self.leaving)))

    def _start(self, template: Template, launch: Launch, gpus: frozenset[str]) -> Runner:
        try:
            runner = KeptRunner(template, launch, gpus)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise GPULeaseError(
                f"The worker cannot start another process: it may have {resource.getrlimit(resource.RLIMIT_NOFILE)[0]} "
                "files open, and each task needs 3. Raise `ulimit -n`, or run fewer tasks at once."
            ) from None
        runner.gone.add_done_callback(lambda _: self._forget(runner))
        return runner

    def _forget(self, runner: Runner) -> None:
        self._stop_idling(runner)
        self.leaving.pop(runner, None)
        self._outdated.discard(runner)
        if runner not in self.busy:
            runner.close()

    def _stop_idling(self, runner: Runner) -> None:
        if use := self.idle.pop(runner, None):
            self._unloaded(use.copy)

    def _idle_copy(self, copy: int) -> Runner | None:
        return next((runner for runner, use in self.idle.items() if use.copy == copy), None)

    def _is_spare(self, runner: Runner) -> bool:
        holds_something = runner.may_hold_gpu_memory() if runner.gpus else runner.personal
        return not holds_something and self.idle[runner].model.kind is ModelKind.FUNCTION

    def _suits(self, runner: Runner, use: Use) -> bool:
        before = self.idle[runner]
        if not use.memory:
            return before.model.id == use.model.id or self._is_spare(runner)
        # What other tasks left in a process must not count against this one's limit.
        is_within = 0 < before.memory <= use.memory or runner.peak_memory <= use.memory // 2
        return runner.models == {use.model.id} and is_within
