"""A runner's Python stack, for its keeper.

Reading it from a signal handler can crash a thread that is between two frames. So Python is asked first, and that way
is taken only if Python gives no answer, which means that the thread is in native code, where its frames stand still.
"""

import faulthandler
import linecache
import mmap
import os
import re
import select
import signal
import time
from contextlib import suppress

_ASK, _FORCE_MAIN, _FORCE_ALL = (signal.SIGRTMAX - offset for offset in (3, 4, 5))
_MOST_BYTES = 30_000
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_ENDINGS = ('File "<string>", line 1 in <module>\n', "  ...\n")  # Of the main thread, which comes last


class Stacks:
    """The pipe and signals by which a keeper gets its runner's stack. The keeper makes it before it forks."""

    def __init__(self) -> None:
        self._source, self.sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._is_wanted = mmap.mmap(-1, 1)
        self._text = b""
        for number in (_ASK, _FORCE_MAIN, _FORCE_ALL):
            signal.signal(number, signal.SIG_IGN)  # Until the runner is ready

    def serve(self) -> None:
        """Answer requests for the stack in the runner, and leave the stack if it crashes."""
        faulthandler.enable(self.sink)
        faulthandler.register(_FORCE_MAIN, self.sink, all_threads=False)
        faulthandler.register(_FORCE_ALL, self.sink)
        signal.signal(_ASK, self._answer)
        signal.siginterrupt(_ASK, False)

    def record_before_stop(self, runner: int) -> None:
        self._record(runner, 0.1, _FORCE_ALL)

    def of_main_thread(self, runner: int) -> str:
        """Return the main thread's stack, for a task that goes on and whose other threads may be running."""
        self._record(runner, 0.5, _FORCE_MAIN)
        text, self._text = self.text(), b""
        return text.rpartition("(most recent call first):")[2]

    def text(self) -> str:
        """Return all that faulthandler has written."""
        with suppress(BlockingIOError):
            self._text += os.read(self._source, 1 << 16)
        half = _MOST_BYTES // 2
        return (self._text[:half] + self._text[half:][-half:]).decode(errors="replace")

    def _answer(self, *_: object) -> None:
        if self._is_wanted[0]:  # Else it comes too late.
            faulthandler.dump_traceback(self.sink)

    def _record(self, runner: int, timeout: float, force: int) -> None:
        poller = select.poll()
        poller.register(self._source, select.POLLIN)
        self._is_wanted[0] = True
        os.kill(runner, _ASK)
        has_answered = poller.poll(1000 * timeout)
        self._is_wanted[0] = False
        if not has_answered:
            os.kill(runner, force)
        give_up = time.monotonic() + 2 * timeout  # It is written piece by piece.
        while poller.poll(1000 * max(0, give_up - time.monotonic())) and not self.text().endswith(_ENDINGS):
            pass


def format_for_error(dump: str) -> str:
    text = "\n".join(_users_lines(dump))
    return text if len(text) <= 4000 else f"{text[:1000]}\n  ...\n{text[-3000:]}"  # The main thread comes last.


def as_call_stack(dump: str) -> list[str]:
    """Return the stack as Dask has it: the outermost frame first, each with its line of source."""
    frames = (found.groups() for found in map(_FRAME.match, reversed(_users_lines(dump))) if found)
    return [
        f'  File "{path}", line {line}, in {name}\n\t{linecache.getline(path, int(line)).lstrip()}'
        for path, line, name in frames
    ]


def _users_lines(dump: str) -> list[str]:
    lines = dump.partition("\nExtension modules:")[0].splitlines()
    return [line for line in lines if line and "gpulease/_host/child/" not in line and '"<string>"' not in line]
