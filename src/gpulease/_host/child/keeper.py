"""The keeper: the parent of one runner. It runs no user code, so it can always end the runner's tree.

It does so when the worker asks, is gone or falls silent, at a call's timeout, and when the runner ends by itself.
"""

import math
import os
import pickle
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from gpulease._host.child import tree
from gpulease._host.child.link import Link
from gpulease._host.child.output import Output
from gpulease._host.child.stop_signal import Shutdown, StopSignal
from gpulease._host.child.terminal import Terminal
from gpulease._model.messages import Ended, Exited, Launch, Loading, Order, Reached, Rescued, Stack, Started, Stopping

Run = Callable[[Launch, int, int, Link], NoReturn]  # What the runner does, with its channel and its mailbox

IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
BEATS = 10  # How often the worker says ALIVE within `Launch.silence`
_SIGNAL_FRESH = 5  # Seconds
_RETIRE_WAIT, _LONGEST_POLL = 0.05, 3600


def wake_on_child_exit() -> int:
    """Return a descriptor that becomes readable whenever a child ends."""
    source, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return source


def readable(fds: list[int], seconds: float = math.inf) -> list[int]:
    """Wait for readable descriptors, and return them. `select.select` fails on those above 1,023."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(max(0, min(seconds, _LONGEST_POLL)) * 1000)]


def keep(launch: Launch, fds: list[int], lock_fd: int, run: Run | Terminal) -> None:
    """Fork the runner, and return when it and all that it has started are gone."""
    control_fd, channel_fd, mailbox_fd = fds
    tree.adopt_orphans()
    child_ended = wake_on_child_exit()
    link = Link()
    runner = os.fork()
    if not runner:
        signal.set_wakeup_fd(-1)
        if isinstance(run, Terminal):
            for fd in fds:
                os.set_inheritable(fd, False)
            os.set_inheritable(lock_fd, not run.is_nested)
            run.run(launch, channel_fd, link)
        for number in (*IGNORED_SIGNALS, signal.SIGQUIT, signal.SIGCHLD):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        for target, sink in link.output_sinks.items():
            os.dup2(sink, target)
        tree.close_all_but(channel_fd, mailbox_fd, *link.runners_descriptors())
        run(launch, channel_fd, mailbox_fd, link)
    for fd in (mailbox_fd, *link.output_sinks.values()):
        os.close(fd)
    if isinstance(run, Terminal):  # The command gives no reply, so its call lasts until the channel closes with us.
        run.leave()
    else:
        os.close(channel_fd)
    control = socket.socket(fileno=control_fd)
    watch = _Watch(runner, control, child_ended, link, launch, in_terminal=isinstance(run, Terminal))
    watch.tell(Started(os.getpid(), runner))
    output = Output(link, launch, control)
    code = watch.until_all_are_gone()
    os.close(lock_fd)  # Held so far, so that even a dead worker's GPUs stay claimed while in use.
    output.finish()
    for piece in link.saved_results():
        watch.tell(piece)
    watch.tell(Ended(code, link.stacks.text(), bool(watch.shutdown and watch.shutdown.grace_ran_out)))


@dataclass(eq=False)
class _Watch:
    _runner: int
    _control: socket.socket
    _child_ended: int
    _link: Link
    _launch: Launch
    in_terminal: bool  # The runner is the command itself, and what it leaves running may go on.

    def __post_init__(self) -> None:
        self._sources = [self._control.fileno(), self._child_ended, self._link.keepers_end.fileno()]
        self._code: int | None = None
        self.shutdown: Shutdown | None = None
        self._signalled_at = -math.inf
        if not self.in_terminal:
            signal.signal(signal.SIGTERM, self._note_signal)
        self._beats_missed = 0  # Counted, not timed: a job that is suspended as a whole has not lost its worker.
        self._beat_due = time.monotonic() + self._launch.silence / BEATS

    def tell(self, message: Started | Loading | Reached | Rescued | Stack | Stopping | Exited | Ended) -> None:
        with suppress(OSError):
            self._control.send(pickle.dumps(message))

    def until_all_are_gone(self) -> int:
        has_told_of_exit = False
        while not self._all_are_gone() or self._code is None:
            if self._code is not None and not self.in_terminal:
                self._begin_to_end(Order.STOP)
            elif self._code is not None and not has_told_of_exit:
                has_told_of_exit = True
                self.tell(Exited(os.getpid(), self._code))
            wait = self.shutdown.go_on() if self.shutdown else self._watch_deadlines()
            for fd in readable(self._sources, wait):
                if fd == self._child_ended:
                    os.read(fd, 4096)
                elif fd != self._control.fileno():
                    self._link.listen(self.tell)
                elif (order := self._read_order()) == Order.ALIVE:
                    self._beats_missed = 0
                elif order == Order.SHOW_STACK:
                    self._show_stack()
                else:
                    self._begin_to_end(order)
        self._link.listen(self.tell)
        self._link.close_batch(self.tell)
        return self._code

    def _note_signal(self, *_: object) -> None:
        self._signalled_at = time.monotonic()

    def _watch_deadlines(self) -> float:
        """Act on the deadlines that have passed, and return the time until the next."""
        now = time.monotonic()
        self._link.listen(self.tell)  # After the clock, so that a call that ended in time is known to have.
        if self._link.batch and now >= self._link.batch.closes:
            self._link.close_batch(self.tell)
        limits = self._link.limits
        deadline = self._link.began + limits.timeout if limits and limits.timeout else math.inf
        if now >= self._beat_due:
            self._beats_missed += 1
            self._beat_due = now + self._launch.silence / BEATS
        if limits and now >= deadline:
            self.tell(Stopping(limits.lease))
            self._begin_to_end(Order.STOP_WITH_STACK)
        elif self._beats_missed >= BEATS:
            self.tell(Stopping(None))
            self._begin_to_end(Order.STOP)
        else:
            return min(deadline, self._beat_due, self._link.batch.closes if self._link.batch else math.inf) - now
        return 0

    def _read_order(self) -> Order:
        with suppress(OSError):
            if order := self._control.recv(64):
                return Order(order)
        self._sources.remove(self._control.fileno())  # The worker is gone.
        return Order.STOP

    def _begin_to_end(self, order: Order) -> None:
        if order == Order.KILL:
            self.shutdown = Shutdown(None)
        if self.shutdown:
            return
        self._link.say_stopping()
        self._link.listen(self.tell)
        limits = self._link.limits
        is_command = self.in_terminal or bool(limits and limits.is_command)
        if order == Order.STOP_WITH_STACK and self._code is None and not is_command:
            self._link.stacks.record_before_stop(self._runner)
        # An idle runner leaves by itself, tidily, when its channel closes. That spares a search of all processes.
        if order == Order.RETIRE and readable([self._child_ended], _RETIRE_WAIT):
            self._all_are_gone()
        number = limits.signal if limits else signal.SIGTERM
        runner = 0 if self.in_terminal else self._runner
        stop_signal = StopSignal(number, runner, spare_runner=is_command or order == Order.RETIRE)
        if number == signal.SIGTERM and time.monotonic() < self._signalled_at + _SIGNAL_FRESH:
            stop_signal.count_all_as_told()  # Slurm has signalled every process. Another would cut a save short.
        self.shutdown = Shutdown(stop_signal, limits.grace if limits else self._launch.grace)

    def _all_are_gone(self) -> bool:
        self._code = tree.reap().get(self._runner, self._code)
        return not tree.has_children()

    def _show_stack(self) -> None:
        if not self.shutdown and self._code is None:
            self.tell(Stack(self._link.stacks.of_main_thread(self._runner)))
