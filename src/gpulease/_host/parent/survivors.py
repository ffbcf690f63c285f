"""Finding and ending what is left of a try whose parent was killed.

Its processes bear its tag as their limit on file locks, which Linux does not enforce. Unlike the environment, that
lasts through setproctitle and `env -i`, and unlike a session, through setsid. For gVisor it is a variable too.
"""

import os
import resource
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial

import psutil

from gpulease._host.child import tree
from gpulease._host.child.log import LossyLog
from gpulease._host.child.stop_signal import Shutdown, StopSignal
from gpulease._host.parent.record import Record

TAG_VARIABLE = "GPULEASE_TRY"
_RLIMIT_LOCKS = 10
_PIPE_SIZE = 1 << 16


def bear_tag(tag: int) -> None:
    """Tag this process, and all that it starts."""
    with suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def tagged(tag: int) -> dict[int, list[int]]:
    """Return the processes with this tag as a `tree.family`, with this process standing in for their parent."""
    parents = {}
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)
            if pid != os.getpid() and not tree.is_zombie(pid) and _has_tag(process, tag):
                parents[pid] = process.ppid()
    family: dict[int, list[int]] = {pid: [] for pid in (os.getpid(), *parents)}
    for pid, parent in parents.items():
        family[parent if parent in parents else os.getpid()].append(pid)
    return family


def end_survivors(record: Record, is_locked: Callable[[], bool] = bool) -> Iterator[float]:
    """Stop them as the parent would have, and log what they write. Yields the seconds to sleep, until none is left.

    A process that we can neither see nor signal, as under sudo, still counts while `is_locked`.
    """
    head = record.head
    family = partial(tagged, head.tag)
    with ExitStack() as stack:
        pipe = _reopen_output(record, stack)
        log = stack.enter_context(closing(LossyLog(head.log))) if pipe else None
        shutdown = Shutdown(StopSignal(head.signal, family=family), head.grace, family)
        while True:
            is_over = len(family()) == 1 and not is_locked()
            with suppress(BlockingIOError):
                if pipe and log:
                    log.write(os.read(pipe, _PIPE_SIZE))
            if is_over:
                return
            yield shutdown.go_on()


def _has_tag(process: psutil.Process, tag: int) -> bool:
    if process.uids().real != os.getuid():
        return False
    with suppress(OSError):
        if resource.prlimit(process.pid, _RLIMIT_LOCKS)[0] == tag:
            return True
    return process.environ().get(TAG_VARIABLE) == str(tag)


def _reopen_output(record: Record, stack: ExitStack) -> int | None:
    """Give their output a reader again. Once the pipe is full, a job that prints would never come to save."""
    for pid in tagged(record.head.tag):
        for path in (f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"):
            with suppress(OSError):
                if record.began and os.readlink(path) == f"pipe:[{record.began.pipe}]":
                    pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                    stack.callback(os.close, pipe)
                    return pipe
    return None
