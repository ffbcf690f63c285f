"""How a runner leaves: a stop unwinds its function, its residents are closed, and its files are flushed."""

import gc
import io
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from gpulease._child.leftovers import helpers
from gpulease._child.link import Link
from gpulease._child.state import residents
from gpulease._child.stop_signal import StopSignal

_CHILDRENS_SHARE = 0.9  # Of the grace
_POLL = 0.02


class Unwinder:
    def __init__(self, link: Link, usual_grace: float) -> None:
        self._link, self._usual_grace = link, usual_grace
        self.stopped_by: int | None = None
        self.is_leaving = False  # Then a stop would only cut its closing short.
        self._handled: set[int] = set()
        os.register_at_fork(after_in_child=self._let_go)

    def handle(self, number: int) -> None:
        """From now on, unless a task sets a handler of its own."""
        if number not in self._handled and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            self._handled.add(number)
            signal.signal(number, self._stop)

    def is_handler(self, handler: object) -> bool:
        return handler == self._stop

    def _let_go(self) -> None:
        for number in self._handled:
            if self.is_handler(signal.getsignal(number)):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

    def _stop(self, number: int, _: object) -> None:
        # Lightning and others call the handler that they found from their own, and then stop in their own time.
        if self.stopped_by or self.is_leaving or not self.is_handler(signal.getsignal(number)):
            return
        self.stopped_by = number
        self._let_programs_save(number)
        raise residents.Stopped(128 + number)

    def _let_programs_save(self, number: int) -> None:
        """`subprocess.run` kills its program on any exception. Workers of `multiprocessing` get no signal."""
        limits = self._link.limits
        workers = {each.pid for each in multiprocessing.active_children()} | helpers()
        until = time.monotonic() + _CHILDRENS_SHARE * (limits.grace if limits else self._usual_grace)
        stop = StopSignal(number, os.getpid(), spare_runner=True, left_out=workers)
        if not self._link.is_stopping():  # It came from Slurm, which has signalled every process.
            stop.count_all_as_told()
        while time.monotonic() < until:
            stop.send()
            if not stop.is_being_handled(os.getpid()):
                return
            time.sleep(_POLL)

    def die(self) -> None:
        """End by the signal, if one has stopped the function."""
        if self.stopped_by is not None:
            signal.signal(self.stopped_by, signal.SIG_DFL)
            os.kill(os.getpid(), self.stopped_by)


def close_residents(tell: Callable[[str], None]) -> None:
    """Call the `close` of each that has one, and drop them."""
    while residents.copies:
        _, copy = residents.copies.popitem()
        try:
            copy.close()
        except BaseException:
            tell(f"{copy.name} failed to close:\n{traceback.format_exc().rstrip()[-4000:]}")


def flush_files() -> None:
    """Do what the end of an interpreter does for the user's objects: finalise those that are dropped, and flush."""
    gc.collect()
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase) and each not in (sys.stdout, sys.stderr):
            with suppress(Exception):
                each.flush()
