"""Running a command that shares our terminal.

    shell ──▶ gpulease exec ──▶ keeper ──▶ command

The command stays in the shell's job, so that Ctrl-C and Ctrl-Z reach it as they would without us. The keeper leaves
that job, and holds the lease until the command's last process has gone. If either of our two is killed, the other
ends the command. If both are, the command itself still has the locks.
"""

import errno
import math
import os
import pickle
import shutil
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from gpulease._cli.terminal.claim import Claim
from gpulease._cli.terminal.watch import Watch
from gpulease._host.child import tree
from gpulease._host.child.stop_signal import StopSignal
from gpulease._host.supervisor.sampling import take_sample
from gpulease._model.lease import StopReason
from gpulease._model.request import Request

_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_STOPPING = (signal.SIGTERM, signal.SIGHUP)
_WAKING = (signal.SIGCHLD, signal.SIGALRM)
_POLL = 0.1
_LINGER = 0.5  # For helpers that end by themselves soon after their program
_NOT_FOUND, _CANNOT_RUN = 127, 126


class Ending(NamedTuple):
    code: int  # Below 0 for a signal
    stop: StopReason | None = None
    remark: str = ""
    was_interrupted: bool = False


def run(
    words: Sequence[str],
    env: Mapping[str, str],
    request: Request,
    grace: float,
    claim: Claim | None,
    watch: Watch | None,
) -> Ending:
    heeded = {*_WAKING, *(each for each in _PASSED_ON + _STOPPING if signal.getsignal(each) != signal.SIG_IGN)}
    handlers = {each: signal.signal(each, lambda *_: None) for each in heeded}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
    source, sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    front = os.getpid()
    tree.adopt_orphans()
    keeper = os.fork()
    # Not a timeout: if that passes during Ctrl-Z, Python's sigtimedwait reports a signal that never came.
    signal.setitimer(signal.ITIMER_REAL, _POLL, _POLL)
    if not keeper:
        try:
            _Keeper(front, sink, request, grace, claim).keep(words, env, heeded)
        finally:
            os._exit(0)
    os.close(sink)
    try:
        if claim:
            claim.turns.board.close()  # It is the keeper's now.
        if watch:
            watch.start(keeper)
        ending = _stand_by(keeper, source, heeded)
        return ending._replace(stop=watch.stop, remark=watch.remark) if watch and watch.stop else ending
    finally:
        if watch:
            watch.close()
        os.close(source)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _stand_by(keeper: int, source: int, heeded: set[signal.Signals]) -> Ending:
    was_interrupted = False
    while True:
        if (heard := signal.sigwaitinfo(heeded)).si_signo not in _WAKING:
            was_interrupted |= heard.si_signo == signal.SIGINT
            if heard.si_pid or heard.si_signo in _STOPPING:  # What the terminal sends, the command has had too.
                with suppress(ProcessLookupError):
                    os.kill(keeper, heard.si_signo)
        with suppress(BlockingIOError):
            if not (report := os.read(source, 1 << 16)):
                break
            ending: Ending = pickle.loads(report)
            return ending._replace(was_interrupted=was_interrupted)
    while tree.has_children():
        tree.send(tree.descendants(), signal.SIGKILL)
        tree.reap()
        time.sleep(_POLL / 10)
    return Ending(-signal.SIGKILL, StopReason.CANCELLED, "was killed, because the process that held its lease was.")


class _Keeper:
    def __init__(self, front: int, sink: int, request: Request, grace: float, claim: Claim | None) -> None:
        self._front, self._sink, self._request, self._grace, self._claim = front, sink, request, grace, claim
        self._stop: StopReason | None = None
        self._stop_signal = StopSignal(signal.Signals[f"SIG{request.stop_signal or 'TERM'}"], 0, spare_runner=False)
        self._kill_at, self._has_reported = math.inf, False
        self._deadline = time.monotonic() + (request.timeout_ms / 1000 or math.inf)

    def keep(self, words: Sequence[str], env: Mapping[str, str], heeded: set[signal.Signals]) -> None:
        tree.adopt_orphans()
        try:
            command = self._start(words, env)
        except OSError as error:
            code = _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN
            ending = Ending(code, remark=f"could not start ({error.strerror}: {words[0]}).")
        else:
            _leave_the_terminal()
            ending = self._watch(command, heeded)
        if self._claim:
            self._claim.give_back()
            self._claim.turns.board.close()
        self._report(ending)

    def _start(self, words: Sequence[str], env: Mapping[str, str]) -> int:
        if self._claim:
            os.set_inheritable(self._claim.locks.fd, True)
        path = words[0] if "/" in words[0] else shutil.which(words[0], path=env.get("PATH"))
        if not path:
            raise FileNotFoundError(0, "No such command")
        spawn = partial(os.posix_spawn, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
        try:
            return spawn(path, list(words), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        from gpulease._host.child.shell import find_shell

        # The shell runs a script without a shebang itself, and refuses a binary of another machine.
        return spawn(find_shell(), ["bash", "-c", '"$0" "$@"', path, *words[1:]], env)

    def _watch(self, command: int, heeded: set[signal.Signals]) -> Ending:
        code, report_at = None, math.inf
        while True:
            if (heard := signal.sigwaitinfo(heeded)).si_signo in _STOPPING:
                self._begin_to_stop(StopReason.CANCELLED)
            elif heard.si_signo in _PASSED_ON and heard.si_pid and code is None:
                os.kill(command, heard.si_signo)
            if code is None and (code := tree.reap().get(command)) is not None:
                report_at = time.monotonic() + _LINGER
            if code is not None:
                tree.reap()
                if not tree.has_children():
                    return Ending(code, self._stop)
                if time.monotonic() > report_at and not self._stop:
                    self._leave_running(code)
            self._look_for_reasons_to_stop()
            if time.monotonic() >= self._kill_at:
                tree.send(tree.descendants(), signal.SIGKILL)
            elif self._stop:
                self._stop_signal.send()

    def _leave_running(self, code: int) -> None:
        for pid in tree.descendants()[:1]:
            left = f"left {tree.name_of(pid)} (pid {pid}) in the background. The lease lasts until that ends."
            self._report(Ending(code, remark=left))
            if self._claim:
                self._claim.turns.entry = self._claim.turns.entry._replace(pid=pid)

    def _look_for_reasons_to_stop(self) -> None:
        limit, pid = self._request.memory, os.getpid()
        if self._claim and self._claim.keep_up(is_leaving=bool(self._stop)):
            self._begin_to_stop(StopReason.PREEMPTED)
        if os.getppid() != self._front and not self._has_reported:
            self._begin_to_stop(StopReason.CANCELLED)
        if time.monotonic() >= self._deadline:
            self._begin_to_stop(StopReason.TIMEOUT)
        if limit and take_sample([], {pid: limit}).trees[pid].memory > limit:
            self._stop, self._kill_at = self._stop or StopReason.RAM, 0

    def _begin_to_stop(self, reason: StopReason) -> None:
        if not self._stop:
            self._kill_at = time.monotonic() + self._grace
            tree.send(tree.descendants(), signal.SIGCONT)
        if not self._stop or reason is StopReason.CANCELLED:
            self._stop = reason

    def _report(self, ending: Ending) -> None:
        if not self._has_reported:
            self._has_reported = True
            with suppress(OSError):
                os.write(self._sink, pickle.dumps(ending))
                os.kill(self._front, signal.SIGCHLD)


def _leave_the_terminal() -> None:
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):  # Or the reader of a pipe would wait for us
        os.dup2(nowhere, fd)
