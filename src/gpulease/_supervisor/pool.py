"""Warm runners: which to reuse, and which must go first."""

import asyncio
import errno
import resource
import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from gpulease._model.errors import GPULeaseError
from gpulease._model.messages import Launch, Order
from gpulease._model.settings import Settings
from gpulease._supervisor.process import Runner
from gpulease._supervisor.templates import Template, Templates

_SPARE_IDLE_RUNNERS = 16  # On top of two for each GPU


class Use(NamedTuple):
    """What a runner does, or last did."""

    function_id: str
    memory: int  # The limit on RAM, or 0
    fraction: float
    since: float


class RunnerPool:
    def __init__(self, environ: Mapping[str, str], settings: Settings, lock_fd: int, gpu_count: int) -> None:
        self._settings = settings
        self._most_idle = _SPARE_IDLE_RUNNERS + 2 * gpu_count
        self.templates = Templates(environ, lock_fd)
        self._outdated: set[Runner] = set()
        self.busy: dict[Runner, Use] = {}
        self.idle: dict[Runner, Use] = {}  # Oldest first
        self.leaving: dict[Runner, float] = {}  # With the time by which each must be gone

    def take(self, launch: Launch, gpus: frozenset[str], use: Use, fresh_from: Template | None) -> Runner:
        """A runner for the task. Those in its way begin to leave: wait for `leaving_from` before using it."""
        alike = [] if fresh_from else [r for r in reversed(self.idle) if r.gpus == gpus and r.launch == launch]
        if use.memory:  # What other tasks left in a process must not count against this one's limit.
            alike = [r for r in alike if r.history == {(use.function_id, use.memory)}]
        runner = next((r for r in alike if self.idle[r].function_id == use.function_id), None)
        runner = runner or next((r for r in alike if not (r.may_hold_gpu_memory() if gpus else r.personal)), None)
        if runner:
            del self.idle[runner]
        else:
            runner = self._start(fresh_from or self.templates.plain(), launch, gpus)
        self.busy[runner] = use
        runner.history.add((use.function_id, use.memory))
        for uuid in gpus:
            self._make_room(uuid)
        return runner

    def give_back(self, runner: Runner, *, reusable: bool) -> None:
        use = self.busy.pop(runner)
        if runner.gone.done():
            runner.close()
        elif not reusable or not self.is_current(runner):
            self.retire(runner)
        else:
            self.idle[runner] = use._replace(since=time.monotonic())
            if len(self.idle) > self._most_idle:
                self.retire(next(iter(self.idle)))

    def is_current(self, runner: Runner) -> bool:
        return not runner.ending and not runner.own_stop and runner not in self._outdated

    def retire(self, runner: Runner, order: Order = Order.RETIRE) -> None:
        self.idle.pop(runner, None)
        if not runner.gone.done():
            runner.end(order)
            patience = runner.grace + self._settings.kill_timeout
            self.leaving.setdefault(runner, time.monotonic() + patience)

    def retire_idle(self, condition: Callable[[Runner, Use], bool]) -> None:
        for runner, use in list(self.idle.items()):
            if condition(runner, use):
                self.retire(runner)

    def reassure(self) -> None:
        """A keeper that does not hear this for long takes the worker for frozen."""
        for runner in (*self.busy, *self.idle):
            runner.tell_keeper(Order.ALIVE)

    def outdate_all(self) -> None:
        """No present runner takes another task, because the code that it has imported has changed."""
        self._outdated = set(self.busy)
        self.retire_idle(lambda *_: True)

    def leaving_from(self, gpus: frozenset[str]) -> list[Runner]:
        """Not those that are still busy: a neighbour in its grace period is within its own share."""
        return [r for r in self.leaving if not r.gpus.isdisjoint(gpus) and r not in self.busy]

    async def wait_until_gone(self, runners: Iterable[Runner]) -> bool:
        """False if one of them cannot be killed."""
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
        """The runners that may have memory on this GPU."""
        idle = (runner for runner in self.idle if uuid in runner.gpus and runner.may_hold_gpu_memory())
        return [*(runner for runner in (*self.busy, *self.leaving) if uuid in runner.gpus), *idle]

    async def close(self) -> None:
        for runner in list(self.busy):
            self.retire(runner, Order.STOP)
        self.retire_idle(lambda *_: True)
        await self.templates.close(wait=await self.wait_until_gone(list(self.leaving)))

    def _start(self, template: Template, launch: Launch, gpus: frozenset[str]) -> Runner:
        try:
            runner = Runner(template, launch, gpus)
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
        self.idle.pop(runner, None)
        self.leaving.pop(runner, None)
        self._outdated.discard(runner)
        if runner not in self.busy:
            runner.close()

    def _make_room(self, uuid: str) -> None:
        """An idle runner may stay on a GPU only while its old share is not needed."""
        idle = [runner for runner in reversed(self.idle) if uuid in runner.gpus]
        if not idle:
            return
        room = 1.0001 - sum(use.fraction for runner, use in self.busy.items() if uuid in runner.gpus)
        for runner in idle:
            if not runner.may_hold_gpu_memory():
                continue
            if self.idle[runner].fraction <= room:
                room -= self.idle[runner].fraction
            else:
                self.retire(runner)
