"""A queued job's parent, and the template that forks one for each try.

    engine ──▶ template ──▶ parent ──▶ bash

The parent holds the log, the locks, the timeout and the limits on memory, and records how the try has ended. Engines
come and go on its socket. It imports nothing after the fork, because gpulease may have been upgraded or moved by then.
"""

import gc
import math
import os
import pickle
import resource
import shutil
import signal
import socket
import sys
import time
import traceback
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

from gpulease._host.child import shell, tree, wire
from gpulease._host.child.keeper import IGNORED_SIGNALS, readable, wake_on_child_exit
from gpulease._host.child.log import LossyLog, add_to_log
from gpulease._host.child.process_limits import ProcessLimits
from gpulease._host.child.stop_signal import Shutdown, StopSignal
from gpulease._host.child.submitter import note_lease_variables
from gpulease._host.file_locks import unlock_all
from gpulease._host.parent import survivors
from gpulease._host.parent.memory import MemoryWatch
from gpulease._host.parent.output import OutputCopier
from gpulease._host.parent.record import (
    LONGEST_LINE,
    TERMINATED,
    Began,
    Ended,
    Order,
    Record,
    read_order,
    read_record,
    to_line,
)
from gpulease._host.peers import is_own
from gpulease._model.errors import CommandFailedError, InputError
from gpulease._model.lease import LEASE_VARIABLE, RESTARTS_VARIABLE, StopReason, lease_in
from gpulease._model.settings import Settings

_MOST_REQUEST_BYTES = 1 << 17
_KEPT_OUTPUT = 1000  # Characters
_BACKGROUND_PATIENCE = 2 * shell.BACKGROUND_PATIENCE  # A runner waits once for the pipe, and once more.
_SIGNAL_LAG = 0.2  # Seconds by which a shutdown's SIGTERM may reach the command before us
_LONGEST_SHUTDOWN = 90  # systemd's usual time from SIGTERM to SIGKILL
_RANK_POLL = 0.02
_RETRY = 1


class Assignment(NamedTuple):
    """What a parent is forked with. Its command follows on the channel, as a runner's does."""

    record: Record
    env: dict[str, str]
    ram: int  # Or 0
    settings: Settings


class Descriptors(NamedTuple):
    channel: int
    listener: int
    record: int
    log: int
    locks: int
    stdin: int  # It holds the same locks.


def main() -> None:
    """Be the template, until the engine has gone. The parents do not need it."""
    requests_fd, lock_fd, _, scratch = sys.argv[1:]
    os.close(int(lock_fd))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    shell.find_shell()  # Once for all parents
    gc.freeze()  # So that more pages stay shared
    with suppress(ConnectionError), socket.socket(fileno=int(requests_fd)) as requests:
        with suppress(OSError):
            requests.send(b"ready")
        while (request := socket.recv_fds(requests, _MOST_REQUEST_BYTES, len(Descriptors._fields)))[0]:
            _fork_parent(*request[:2])
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _fork_parent(request: bytes, fds: list[int]) -> None:
    try:
        if not os.fork():
            try:
                tree.close_all_but(*fds)
                Parent(pickle.loads(request), Descriptors(*fds)).run()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
    except OSError as error:
        print(f"gpulease: cannot start a process: {error.strerror}", file=sys.stderr)
    for fd in fds:
        os.close(fd)


class Parent:
    def __init__(self, assignment: Assignment, fds: Descriptors) -> None:
        self._assignment = assignment
        self._head = assignment.record.head
        self._fds = fds
        self._listener = socket.socket(fileno=fds.listener)
        self._engines: dict[int, socket.socket] = {}
        self._events: list[bytes] = []
        self._offset = os.lseek(fds.record, 0, os.SEEK_CUR)
        self._orders: list[Order] = []
        self._stop = ""
        self._deadline = math.inf  # Then all its processes get their stop signal.
        self._shutdown: Shutdown | None = None
        self._memory: MemoryWatch | None = None
        self._held = ExitStack()
        os.setsid()
        tree.adopt_orphans()
        survivors.bear_tag(self._head.tag)
        for number in (*IGNORED_SIGNALS, signal.SIGQUIT):  # A handler, unlike SIG_IGN, is not inherited by the command.
            signal.signal(number, self._note_signal)
        self._woken = wake_on_child_exit()

    def run(self) -> None:
        """Run the try, and stay until its end is in the record, or an engine has stored it."""
        try:
            with socket.socket(fileno=self._fds.channel) as channel:
                call, arguments = wire.receive(channel)
        except (EOFError, ConnectionError):  # The engine was killed first.
            return
        (command,), _ = pickle.loads(arguments[0])
        env = self._assignment.env | {survivors.TAG_VARIABLE: str(self._head.tag)}
        note_lease_variables(env)
        os.environ.update(env | {LEASE_VARIABLE: call.lease, RESTARTS_VARIABLE: str(call.restarts)})
        is_recorded = self._tell(self._keep(command, call.limits.timeout or math.inf))
        while not (is_recorded or self._is_forgotten()):
            self._listen(_RETRY)
            is_recorded = self._write_record()

    def _keep(self, command: shell.ShellCommand, timeout: float) -> Ended:
        """Run the command, and return once all its processes are gone and its GPUs are free."""
        fds = self._fds
        self._deadline = time.monotonic() + timeout
        pipe, sink = os.pipe()
        self._listen(0)
        self._tell(Began(time.time(), os.getpid(), os.fstat(pipe).st_ino))  # First, as the command may kill us at once
        while not self._have_all_ranks_begun():
            self._listen(_RANK_POLL)
            if self._orders or time.monotonic() > self._deadline:
                self._unlock()
                return Ended(time.time(), 0, stop=self._orders[0].stop if self._orders else StopReason.TIMEOUT.name)
        own_score = tree.set_oom_score(tree.TASK_OOM_SCORE)
        try:
            # With a reading end of its own, it does not die of a broken pipe if we are killed, and can still save.
            process = command.start(self._held, fds.stdin, sink, [fds.locks, pipe])
        except CommandFailedError as error:
            self._unlock()
            return Ended(time.time(), error.returncode, error.reason)
        tree.set_oom_score(own_score)
        os.close(sink)
        log = LossyLog(self._head.log, fds.log)
        output = OutputCopier(pipe, log)
        lease = lease_in(os.environ)
        assert lease
        wake = partial(os.kill, os.getpid(), signal.SIGCHLD)
        memory = self._memory = MemoryWatch(lease, self._assignment.ram, self._assignment.settings, wake)
        code, left = self._until_all_are_gone(process.pid)
        ended = time.time()
        if code and not self._stop:
            command.count_failure()
        self._unlock()
        tail = output.finish()
        if code and (hint := shell.hint_for(tail)):
            add_to_log(self._head.log, hint)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return Ended(
            ended,
            code,
            shell.describe_exit(code) if code else left and shell.left_running(left),
            self._stop,
            tail[-_KEPT_OUTPUT:],
            bool(code) and shell.is_out_of_memory(tail),
            bool(self._shutdown and self._shutdown.grace_ran_out),
            used.ru_utime + used.ru_stime,
            max(used.ru_maxrss * 1024, memory.peak_ram),
            memory.peak_gpu_memory,
            list(filter(None, [log.describe_loss(), _withheld_limits(command)])),
        )

    def _have_all_ranks_begun(self) -> bool:
        """Return whether the command may start. An engine that is killed among the forks leaves half a group."""
        head = self._head
        if head.ranks == 1:
            return True
        with suppress(OSError, InputError):
            found = map(read_record, self._assignment.record.path.parent.glob(f"{head.job}-*"))
            return sum(bool(each and each.began and each.head.number == head.number) for each in found) == head.ranks
        return False

    def _until_all_are_gone(self, pid: int) -> tuple[int, str]:
        """Return the command's exit code, and the name of a process that it has left running, if any."""
        code = None
        left = ""
        while True:
            if (reaped := tree.reap().get(pid)) is not None and code is None:
                code = reaped
                self._deadline = self._deadline if self._stop else time.monotonic() + _BACKGROUND_PATIENCE
            if code is not None and not tree.has_children():
                break
            if self._memory and self._memory.excess:
                self._orders.append(Order(self._memory.excess.name, at_once=True))
            if time.monotonic() >= self._deadline and not self._shutdown:
                left = "" if code is None else next(iter(tree.names_of_descendants()), "")
                self._orders.append(Order(StopReason.TIMEOUT.name if code is None else ""))
            while self._orders:
                self._obey(self._orders.pop(0))
            self._listen(self._shutdown.go_on() if self._shutdown else self._deadline - time.monotonic())
        if not self._stop and not self._orders and code in (-signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(_SIGNAL_LAG)
        if not self._stop and Order(TERMINATED) in self._orders:
            self._stop = TERMINATED
        return code, left

    def _obey(self, order: Order) -> None:
        """Begin to stop the command. The first reason is the one that is recorded."""
        head = self._head
        if not self._shutdown:
            self._stop = self._stop or order.stop
        if order.at_once:
            self._shutdown = Shutdown(None)
        elif order.stop == TERMINATED and head.signal == signal.SIGTERM:
            # The command has most likely had that signal too, and another would cut its save short.
            self._deadline = min(self._deadline, time.monotonic() + min(head.grace, _LONGEST_SHUTDOWN))
        elif not self._shutdown:
            self._shutdown = Shutdown(StopSignal(head.signal), head.grace)

    def _note_signal(self, number: int, _: object) -> None:
        """Take SIGTERM for the end of the host or the Slurm job, at which a command may save and exit with 0."""
        if number == signal.SIGTERM:
            self._orders.append(Order(TERMINATED))

    def _listen(self, seconds: float) -> None:
        """Wait for a child's end, a signal, an engine or its order."""
        for fd in readable([self._woken, self._listener.fileno(), *self._engines], seconds):
            if fd == self._woken:
                os.read(fd, 4096)
            elif fd in self._engines:
                self._hear(self._engines[fd])
            else:
                self._accept()

    def _accept(self) -> None:
        with suppress(OSError):
            connection = self._listener.accept()[0]
            if not is_own(connection):
                connection.close()
                return
            self._engines[connection.fileno()] = connection
            for line in self._events:
                connection.send(line)

    def _hear(self, connection: socket.socket) -> None:
        line = b""
        with suppress(OSError):
            line = connection.recv(LONGEST_LINE)
        if not line:
            del self._engines[connection.fileno()]
            connection.close()
        elif (order := read_order(line)).stop:
            self._orders.append(order)
        if self._memory:
            self._memory.note_engine(is_there=bool(self._engines))

    def _tell(self, event: Began | Ended) -> bool:
        """Record an event and send it. Returns whether the record has it."""
        line = to_line(event)
        self._events.append(line)
        is_recorded = self._write_record()
        for connection in self._engines.values():
            with suppress(OSError):
                connection.send(line)
        return is_recorded

    def _is_forgotten(self) -> bool:
        """Return whether an engine has stored the result, and removed the record."""
        with suppress(OSError):
            return not os.fstat(self._fds.record).st_nlink
        return False

    def _write_record(self) -> bool:
        """Write all events so far, and return whether that has worked."""
        lines = b"".join(self._events)
        with suppress(OSError):
            is_whole = os.pwrite(self._fds.record, lines, self._offset) == len(lines)
            if not self._engines:  # It may be long until one comes, and NFS reports errors only now.
                os.fsync(self._fds.record)
            return is_whole
        return False

    def _unlock(self) -> None:
        """Free the GPUs. Closing would not do, since the command may have handed a descriptor to a stranger."""
        self._held.close()
        unlock_all(self._fds.locks)
        unlock_all(self._fds.stdin)


def _withheld_limits(command: shell.ShellCommand) -> str:
    wanted = command.batch and command.batch.submitter and command.batch.submitter.limits
    if withheld := wanted and ProcessLimits.of_this_process().withheld_from(wanted):
        return f"ran under the queue's {', '.join(withheld)}. Run `gpulease queue restart` in a shell without that."
    return ""
