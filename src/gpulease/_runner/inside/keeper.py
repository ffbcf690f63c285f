"""The keeper: the parent of one runner. It runs no user code, so it can always end the runner's tree.

It does so when the worker asks, when the worker is gone, and when the runner ends by itself.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from gpulease._runner.inside import serve, tree
from gpulease._runner.labels import Labeller
from gpulease._runner.shell import TAIL_BYTES

IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# What the worker can ask
STOP, STOP_WITH_STACK, RETIRE, KILL = b"stop", b"stack", b"retire", b"kill"
_STACK_WAIT, _RETIRE_WAIT = 0.2, 0.05


class Launch(NamedTuple):
    """What a runner starts with."""

    env: dict[str, str]
    path: list[str]
    grace: float
    label: bytes  # For each line of its output


class Started(NamedTuple):
    keeper: int
    runner: int


class Ended(NamedTuple):
    code: int
    output: list[tuple[float, bytes]]  # Its last pieces, with their times


def wake_on_child_exit() -> int:
    """A descriptor that becomes readable whenever a child ends."""
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    return readable


def keep(launch: Launch, control_fd: int, channel_fd: int, mailbox_fd: int, trace_fd: int, *, lock_fd: int) -> None:
    tree.adopt_orphans()
    child_ended = wake_on_child_exit()
    pipes = {target: os.pipe() for target in (1, 2)}
    runner = os.fork()
    if not runner:
        signal.set_wakeup_fd(-1)
        for number in (*IGNORED_SIGNALS, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        for target, (_, writable) in pipes.items():
            os.dup2(writable, target)
        _close_all_but(channel_fd, mailbox_fd, trace_fd)
        serve.main(launch.env, launch.path, channel_fd, mailbox_fd, trace_fd)
    for fd in (channel_fd, mailbox_fd, *(writable for _, writable in pipes.values())):
        os.close(fd)
    output = _Output({readable: target for target, (readable, _) in pipes.items()}, launch.label)
    control = socket.socket(fileno=control_fd)
    with suppress(OSError):
        control.send(pickle.dumps(Started(os.getpid(), runner)))
    code = _Watch(runner, control, child_ended, trace_fd, launch.grace).until_all_are_gone()
    os.close(lock_fd)  # Held so far, so that even a dead worker's GPUs stay claimed while in use.
    with suppress(OSError):
        control.send(pickle.dumps(Ended(code, output.finish())))


def _close_all_but(*kept: int) -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        if fd > 2 and fd not in kept:
            with suppress(OSError):  # The listing's own descriptor
                os.close(fd)


class _Watch:
    def __init__(self, runner: int, control: socket.socket, child_ended: int, trace_fd: int, grace: float):
        self._runner, self._control, self._child_ended = runner, control, child_ended
        self._trace_fd, self._grace = trace_fd, grace
        self._code: int | None = None
        self._kill_at: float | None = None
        self._poller = select.poll()
        for fd in (control.fileno(), child_ended):
            self._poller.register(fd, select.POLLIN)

    def until_all_are_gone(self) -> int:
        while not self._all_are_gone() or self._code is None:
            if self._code is not None:
                self._begin_to_end(STOP)
            wait = None
            if self._kill_at is not None:
                wait = self._kill_at - time.monotonic()
                if wait <= 0:
                    tree.send(tree.descendants(), signal.SIGKILL)
                    wait = min(0.02 - wait / 10, 1)  # Again, for any that forked meanwhile
            for fd, _ in self._poller.poll(None if wait is None else wait * 1000):
                if fd == self._child_ended:
                    os.read(fd, 4096)
                else:
                    self._begin_to_end(self._read_order())
        return self._code

    def _read_order(self) -> bytes:
        with suppress(OSError):
            if order := self._control.recv(64):
                return order
        self._poller.unregister(self._control)  # The worker is gone.
        return STOP

    def _begin_to_end(self, order: bytes) -> None:
        if order == KILL:
            self._kill_at = time.monotonic()
        if self._kill_at is not None:
            return
        if order == STOP_WITH_STACK and self._code is None:
            self._record_stack()
        # An idle runner leaves by itself, tidily, when its channel closes. That spares a search of all processes.
        spared = self._runner if order == RETIRE else None
        if not (spared and select.select([self._child_ended], [], [], _RETIRE_WAIT)[0] and self._all_are_gone()):
            tree.send((p for p in tree.descendants() if p.pid != spared), signal.SIGTERM, signal.SIGCONT)
        self._kill_at = time.monotonic() + self._grace

    def _all_are_gone(self) -> bool:
        self._code = tree.reap().get(self._runner, self._code)
        return not tree.has_children()

    def _record_stack(self) -> None:
        os.kill(self._runner, serve.STACK_SIGNAL)
        give_up, size = time.monotonic() + _STACK_WAIT, 0
        while time.monotonic() < give_up:
            time.sleep(0.01)
            before, size = size, os.fstat(self._trace_fd).st_size
            if size and size == before:
                return


class _Output:
    """Passes the runner's output on to the worker's own, and keeps the end of it.

    It has a thread to itself, because a terminal that blocks must not delay a kill.
    """

    def __init__(self, targets: dict[int, int], label: bytes) -> None:
        self._targets = targets
        self._labellers = {fd: Labeller(label) for fd in targets}
        self._pieces: deque[tuple[float, bytes]] = deque(maxlen=200)
        self._thread = threading.Thread(target=self._copy, daemon=True)
        self._thread.start()

    def finish(self) -> list[tuple[float, bytes]]:
        self._thread.join(1)
        pieces = list(self._pieces.copy())
        while sum(len(data) for _, data in pieces[1:]) > TAIL_BYTES:
            del pieces[0]
        return pieces

    def _copy(self) -> None:
        poller = select.poll()
        for fd in self._targets:
            poller.register(fd, select.POLLIN)
        while self._targets:
            for fd, _ in poller.poll():
                if data := os.read(fd, 1 << 16):
                    self._pieces.append((time.monotonic(), data[-TAIL_BYTES:]))
                unwritten = self._labellers[fd].feed(data)
                with suppress(OSError):
                    while unwritten:
                        unwritten = unwritten[os.write(self._targets[fd], unwritten) :]
                if not data:
                    poller.unregister(fd)
                    del self._targets[fd]
