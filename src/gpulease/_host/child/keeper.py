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
from contextlib import suppress

from gpulease._host.child import tree
from gpulease._host.child.link import Link
from gpulease._host.child.output import Output
from gpulease._host.child.runner import run
from gpulease._host.child.stop_signal import StopSignal
from gpulease._model.messages import Ended, Launch, Loading, Order, Reached, Stack, Started, Stopping

IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
BEATS = 10  # How often the worker says ALIVE within `Launch.silence`
_SIGNAL_FRESH = 5  # Seconds
_RETIRE_WAIT, _ORPHAN_POLL, _LONGEST_POLL = 0.05, 0.1, 3600


def wake_on_child_exit() -> int:
    """A descriptor that becomes readable whenever a child ends."""
    source, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return source


def readable(fds: list[int], seconds: float = math.inf) -> list[int]:
    """As `select.select`, which fails on descriptors above 1,023."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(max(0, min(seconds, _LONGEST_POLL)) * 1000)]


def keep(launch: Launch, control_fd: int, channel_fd: int, mailbox_fd: int, *, lock_fd: int) -> None:
    tree.adopt_orphans()
    child_ended = wake_on_child_exit()
    link = Link()
    runner = os.fork()
    if not runner:
        signal.set_wakeup_fd(-1)
        for number in (*IGNORED_SIGNALS, signal.SIGQUIT, signal.SIGCHLD):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        for target, sink in link.output_sinks.items():
            os.dup2(sink, target)
        _close_all_but(channel_fd, mailbox_fd, *link.runners_descriptors())
        run(launch, channel_fd, mailbox_fd, link)
    for fd in (channel_fd, mailbox_fd, *link.output_sinks.values()):
        os.close(fd)
    control = socket.socket(fileno=control_fd)
    _tell(control, Started(os.getpid(), runner))
    output = Output(link, launch, control)
    watch = _Watch(runner, control, child_ended, link, launch)
    code = watch.until_all_are_gone()
    os.close(lock_fd)  # Held so far, so that even a dead worker's GPUs stay claimed while in use.
    output.finish()
    _tell(control, Ended(code, link.stacks.text(), watch.grace_ran_out))


def _tell(control: socket.socket, message: Started | Loading | Reached | Stack | Stopping | Ended) -> None:
    with suppress(OSError):
        control.send(pickle.dumps(message))


def _close_all_but(*kept: int) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            with suppress(OSError):  # The listing's own descriptor
                os.close(fd)


class _Watch:
    def __init__(self, runner: int, control: socket.socket, child_ended: int, link: Link, launch: Launch):
        self._runner, self._control, self._child_ended = runner, control, child_ended
        self._link, self._launch = link, launch
        self._sources = [control.fileno(), child_ended, link.keepers_end.fileno()]
        self._code: int | None = None
        self._kill_at: float | None = None
        self._stop_signal: StopSignal | None = None
        self.grace_ran_out = False
        self._signalled_at = -math.inf
        signal.signal(signal.SIGTERM, self._note_signal)
        # Counted, not timed: a job that is suspended as a whole has not lost its worker.
        self._beats_missed, self._beat_due = 0, time.monotonic() + launch.silence / BEATS

    def until_all_are_gone(self) -> int:
        while not self._all_are_gone() or self._code is None:
            if self._code is not None:
                self._begin_to_end(Order.STOP)
            wait = self._watch_deadlines() if self._kill_at is None else self._go_on_ending(self._kill_at)
            for fd in readable(self._sources, wait):
                if fd == self._child_ended:
                    os.read(fd, 4096)
                elif fd != self._control.fileno():
                    self._listen()
                elif (order := self._read_order()) == Order.ALIVE:
                    self._beats_missed = 0
                elif order == Order.SHOW_STACK:
                    self._show_stack()
                else:
                    self._begin_to_end(order)
        self._listen()
        self._close_batch()
        return self._code

    def _note_signal(self, *_: object) -> None:
        self._signalled_at = time.monotonic()

    def _listen(self) -> None:
        self._link.listen(lambda news: _tell(self._control, news))

    def _close_batch(self) -> None:
        self._link.close_batch(lambda news: _tell(self._control, news))

    def _watch_deadlines(self) -> float:
        """Returns the time until the next."""
        now = time.monotonic()
        self._listen()  # After the clock, so that a call that ended in time is known to have.
        if self._link.batch and now >= self._link.batch.closes:
            self._close_batch()
        limits = self._link.limits
        deadline = self._link.began + limits.timeout if limits and limits.timeout else math.inf
        if now >= self._beat_due:
            self._beats_missed, self._beat_due = self._beats_missed + 1, now + self._launch.silence / BEATS
        if limits and now >= deadline:
            _tell(self._control, Stopping(limits.lease))
            self._begin_to_end(Order.STOP_WITH_STACK)
        elif self._beats_missed >= BEATS:
            _tell(self._control, Stopping(None))
            self._begin_to_end(Order.STOP)
        else:
            return min(deadline, self._beat_due, self._link.batch.closes if self._link.batch else math.inf) - now
        return 0

    def _go_on_ending(self, kill_at: float) -> float:
        """Returns the time until there may be more to do."""
        if (left := kill_at - time.monotonic()) > 0 and self._stop_signal:
            self._stop_signal.send()
            return min(left, _ORPHAN_POLL)
        self.grace_ran_out |= bool(self._stop_signal and self._stop_signal.is_being_handled(os.getpid()))
        tree.send(tree.descendants(), signal.SIGKILL)
        return min(0.02 - left / 10, 1)  # Again, for any that forked meanwhile

    def _read_order(self) -> Order:
        with suppress(OSError):
            if order := self._control.recv(64):
                return Order(order)
        self._sources.remove(self._control.fileno())  # The worker is gone.
        return Order.STOP

    def _begin_to_end(self, order: Order) -> None:
        if order == Order.KILL:
            self._kill_at, self._stop_signal = time.monotonic(), None
        if self._kill_at is not None:
            return
        self._link.say_stopping()
        self._listen()
        limits = self._link.limits
        is_command = bool(limits and limits.is_command)
        if order == Order.STOP_WITH_STACK and self._code is None and not is_command:
            self._link.stacks.record_before_stop(self._runner)
        # An idle runner leaves by itself, tidily, when its channel closes. That spares a search of all processes.
        if order == Order.RETIRE and readable([self._child_ended], _RETIRE_WAIT):
            self._all_are_gone()
        number = limits.signal if limits else signal.SIGTERM
        self._stop_signal = StopSignal(number, self._runner, spare_runner=is_command or order == Order.RETIRE)
        if number == signal.SIGTERM and time.monotonic() < self._signalled_at + _SIGNAL_FRESH:
            self._stop_signal.count_all_as_told()  # Slurm has signalled every process. Another would cut a save short.
        tree.send(tree.descendants(), signal.SIGCONT)
        self._stop_signal.send()
        self._kill_at = time.monotonic() + (limits.grace if limits else self._launch.grace)

    def _all_are_gone(self) -> bool:
        self._code = tree.reap().get(self._runner, self._code)
        return not tree.has_children()

    def _show_stack(self) -> None:
        if self._kill_at is None and self._code is None:
            _tell(self._control, Stack(self._link.stacks.of_main_thread(self._runner)))
