"""How a runner leaves: a stop unwinds its function, its residents are closed, and its files are flushed."""

import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpulease._host.child.call_checks import helpers
from gpulease._host.child.link import Link
from gpulease._host.child.state import residents
from gpulease._host.child.state.reads import open_for_writing
from gpulease._host.child.stop_signal import StopSignal

_MOST_OF_THE_GRACE = 0.9
_POLL = 0.02
# Wrappers such as gzip's have the place 1.
_CLOSING_ORDER: dict[type, int] = {io.TextIOWrapper: 0, io.BufferedWriter: 2, io.BufferedRandom: 2, io.FileIO: 3}


class Unwinder:
    def __init__(self, link: Link, usual_grace: float) -> None:
        self._link = link
        self._usual_grace = usual_grace
        self.stopped_by: int | None = None
        self.is_leaving = False  # Then a stop would only cut its closing short.
        self._handled: set[int] = set()
        self._open_at_start = open_for_writing()
        os.register_at_fork(after_in_child=self._reset_handlers)

    def handle(self, number: int) -> None:
        """Unwind on this signal from now on, unless a task sets a handler of its own."""
        if number not in self._handled and signal.getsignal(number) is signal.SIG_DFL:
            self._handled.add(number)
            signal.signal(number, self._stop)

    def is_handler(self, handler: object) -> bool:
        return handler == self._stop

    def _reset_handlers(self) -> None:
        for number in self._handled:
            if self.is_handler(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)

    def _stop(self, number: int, _: object) -> None:
        # Lightning and others call the handler that they found from their own, and then stop in their own time.
        if self.stopped_by or self.is_leaving or not self.is_handler(signal.getsignal(number)):
            return
        self.stopped_by = number
        self._let_programs_save(number)
        raise residents.Stopped(128 + number)

    def _let_programs_save(self, number: int) -> None:
        """Signal and await its programs, which `subprocess.run` would kill. Workers of a loader or pool live on."""
        workers = {each.pid for each in multiprocessing.active_children() if each.daemon} | helpers()
        until = time.monotonic() + self._time_allowed()
        stop = StopSignal(number, os.getpid(), spare_runner=True, left_out=workers)
        if not self._link.is_stopping():  # It came from Slurm, which has signalled every process.
            stop.count_all_as_told()
        while time.monotonic() < until:
            stop.send()
            if not stop.is_being_handled(os.getpid()):
                return
            time.sleep(_POLL)

    def _time_allowed(self) -> float:
        return _MOST_OF_THE_GRACE * (self._link.limits.grace if self._link.limits else self._usual_grace)

    def close_residents(self) -> None:
        """Call the `close` of each that has one, and drop them."""
        while residents.copies:
            _, copy = residents.copies.popitem()
            late = f"{copy.name} was still closing at the end of its grace, and is killed. Raise its grace."
            alarm = threading.Timer(self._time_allowed(), self._tell, [late])
            alarm.start()
            try:
                copy.close()
            except BaseException:
                self._tell(f"{copy.name} failed to close:\n{traceback.format_exc().rstrip()[-4000:]}")
            alarm.cancel()

    def _tell(self, text: str) -> None:
        print(f"gpulease: {text}", file=sys.stderr)  # Its client may have closed.
        self._link.tell(text)

    def exit_by_signal(self) -> None:
        """End by the signal, if one has stopped the function."""
        if self.stopped_by is not None:
            signal.signal(self.stopped_by, signal.SIG_DFL)
            os.kill(os.getpid(), self.stopped_by)

    @contextmanager
    def files_closed_last(self) -> Iterator[None]:
        """Finalise the objects that are dropped meanwhile, and then close the files that are open for writing.

        The collector would finalise a file before the wrappers that still have data for it.
        """
        has_finaliser = any(hasattr(type(each.instance), "__del__") for each in residents.copies.values())
        is_needed = has_finaliser or not open_for_writing() <= self._open_at_start  # With PyTorch, it takes 0.2 s.
        files = _file_objects() if is_needed else []
        try:
            yield
            if is_needed:
                gc.collect()
        finally:
            for file in sorted(files, key=lambda file: _CLOSING_ORDER.get(type(file), 1)):
                with suppress(Exception):
                    if file.writable() and not _is_standard(file):
                        file.close()


def _file_objects() -> list[io.IOBase]:
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, io.IOBase)}
    return [each for each in objects if type(each) in kinds]


def _is_standard(file: io.IOBase) -> bool:
    with suppress(OSError):
        return file.fileno() <= 2
    return False
