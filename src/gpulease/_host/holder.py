"""The holder: the process that waits for the lease of `gpulease exec`, and supervises its command.

It is outside the shell's job, so limits and turns go on during Ctrl-Z, and after `gpulease exec` has returned.
"""

import asyncio
import os
import signal
import time
from collections.abc import Hashable, Mapping
from typing import Any

from gpulease._host.child import tree
from gpulease._host.child.shell import ShellCommand
from gpulease._host.child.terminal import LOST, Ending, Notice, Terminal
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.inventory import Inventory
from gpulease._host.local import LocalScheduler
from gpulease._host.offer import ledger_for
from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.turns.locks import limits_of_locks
from gpulease._ledger.broker.scheduler import now_ms
from gpulease._ledger.records import Demand
from gpulease._model.errors import InputError
from gpulease._model.events import Event, Finished
from gpulease._model.lease import StopReason
from gpulease._model.messages import Exited, Remark, ToBroker
from gpulease._model.request import ALL, Request, fewer_than_wanted
from gpulease._model.settings import Settings

_KEY = "exec"
_QUIET_WAIT = 0.3  # Seconds before it says what the command waits for
_RETELL_AFTER = 10
_LINGER = 0.5  # For helpers that end by themselves soon after their program


def hold(terminal: Terminal, request: Request, priority: int, settings: Settings, pool: Mapping[str, Any]) -> None:
    """Run one try of the command, and tell the terminal how it ended."""
    if terminal.is_nested:  # The caller's lease has the GPUs, so only the limits are ours.
        inventory = Inventory()
        limits = ("timeout_ms", "grace_ms", "stop_signal", "memory")
        request = Request(gpus=0, **{name: getattr(request, name) for name in limits})
    else:
        inventory = discover(settings, None if request.gpu_count else 0, **pool)
        ledger = ledger_for(inventory, settings)
        if refusal := ledger.refusal(Demand(request)):
            advice = "" if inventory.gpus else "\nAdd --simulate 4 to try it without GPUs."
            raise InputError(refusal.replace("this cluster", "this host") + advice)
        if not all(gpu.simulated for gpu in inventory.gpus):
            for warning in limits_of_locks(settings.lock_file):
                terminal.tell(Notice(warning))
        fitted = ledger.fitted(Demand(request)).request
        if fitted.gpus < request.gpus < ALL:
            terminal.tell(Notice(f"the command {fewer_than_wanted(request, fitted.gpus)}"))
        request = fitted

    async def run() -> None:
        await _Holder(inventory, settings, terminal).run(request, priority)

    asyncio.run(run())


class _Holder(LocalScheduler):
    """A pool of one command, which is not run again once it has started."""

    def __init__(self, inventory: Inventory, settings: Settings, terminal: Terminal) -> None:
        super().__init__(inventory, settings, owner=terminal.owner, terminal=terminal)
        os.setsid()  # The template has been forked.
        self._terminal = terminal
        self._poll_interval = settings.poll_interval
        self._attempt: Attempt | None = None  # From its grant on
        self._finished: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
        self._is_cancelled = False
        self._has_reported = False
        self.on_event = self._note_event

    async def run(self, request: Request, priority: int) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._cancel_command)
        await self.start()
        if not self._is_cancelled:
            self.submit({_KEY: ShellCommand(tuple(self._terminal.arguments))}, Demand(request), priority, 0)
            await self._wait_for_start(request)
            if error := (await self._finished).error:
                raise error
        await self.close()
        self._report(self._ending())

    async def _wait_for_start(self, request: Request) -> None:
        """Say what the command waits for, and give up its turn while `gpulease exec` is stopped."""
        ledger = self.broker.ledger
        told = ""
        tell_at = time.monotonic() + _QUIET_WAIT
        while not (self._finished.done() or self._has_started()):
            self.agent.supervisor.sharing.freeze_while(lambda: tree.is_stopped(self._terminal.owner))
            if time.monotonic() >= tell_at and _KEY in ledger.waiting.tickets:
                obstacles = ledger.explain(_KEY, now_ms()).obstacles
                text = "".join(f"\n  {each.gpu}: {each.detail}" for each in obstacles if each.cause.is_temporary)
                if text and text != told:
                    self._terminal.tell(Notice(f"waiting for {request.describe()}. Ctrl-C gives up.{text}", True))
                    told = text
                    tell_at = time.monotonic() + _RETELL_AFTER
            await asyncio.wait([self._finished], timeout=min(self._poll_interval, _QUIET_WAIT / 3))

    def _has_started(self) -> bool:
        return bool(self._attempt and self._attempt.started)

    def _cancel_command(self) -> None:
        self._is_cancelled = True
        self.cancel([_KEY])

    def _note_event(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._finished.set_result(event)

    def _ending(self) -> Ending:
        attempt = self._attempt
        if not (attempt and attempt.started):
            return Ending(-signal.SIGTERM, StopReason.CANCELLED)
        if attempt.code is None:
            return LOST
        if attempt.stop is StopReason.GPU_MEMORY:
            return Ending(attempt.code, attempt.stop, f"was killed: {attempt.describe_excess()}. Ask for more.")
        if attempt.stop is StopReason.OFF_LEASE:
            return Ending(attempt.code, attempt.stop, f"was killed: it {attempt.measured.off_lease}")
        return Ending(attempt.code, StopReason.CANCELLED if self._is_cancelled else attempt.stop)

    def _leave_running(self, exited: Exited) -> None:
        """Let `gpulease exec` return while the command's background work keeps the lease."""
        attempt = self._attempt
        if not (attempt and attempt.runner) or attempt.stop or attempt.runner.own_stop:
            return
        for pid in tree.below(exited.keeper, tree.family(exited.keeper))[:1]:
            self.agent.supervisor.sharing.show_owner(pid)
            remark = f"left {tree.name_of(pid)} (pid {pid}) in the background. The lease lasts until that ends."
            self._report(Ending(exited.code, remark=remark, has_leftovers=True))

    def _report(self, ending: Ending) -> None:
        if not self._has_reported:
            self._has_reported = True
            tree.die_with_parent(0)
            self._terminal.leave()
            self._terminal.tell(ending)

    # In place of what a pool does

    def dispatch(self, key: Hashable, worker: str, resources: dict[str, float]) -> None:
        self._attempt = self.agent.leases.granted[key].attempt
        super().dispatch(key, worker, resources)

    def reschedule(self, key: Hashable) -> None:
        if self._has_started():
            self.cancel([key])
        else:
            super().reschedule(key)

    def hear(self, message: ToBroker) -> None:
        match message:
            case Remark(lease, text) if not self._has_reported:
                self._terminal.tell(Notice(f"{'exec' if lease is None else 'the command'} {text}"))
            case Exited() if not self._has_reported:
                self._terminal.tell(None)
                asyncio.get_running_loop().call_later(_LINGER, self._leave_running, message)
            case _:
                super().hear(message)

    def warn(self, client: str, message: str) -> None:
        """Drop the broker's warnings, which are about a pool's tasks."""
