"""A keeper passes its runner's output on to the worker's own, and reports it for `gpulease.logs`.

It has a thread to itself, because a terminal that blocks must not delay a kill.
"""

import fcntl
import math
import os
import pickle
import select
import socket
import stat
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress

from gpulease._host.child.lines import SettledLines, WholeLines, labelled
from gpulease._host.child.link import CommandOutput, Link
from gpulease._model.messages import KEPT_OUTPUT, EventPiece, Launch, Printed

_REPORT_EVERY = 0.2
_LARGEST_REPORT = 1 << 15
_LONGEST_UNFINISHED = 1000
_LARGEST_READ = 1 << 16
_FIRST_BAR_PAUSE, _LONGEST_BAR_PAUSE = 2, 60  # Seconds between the lines that show a progress bar
_ERASE_LINE = b"\r\x1b[K"  # A progress bar of the user's own process may stand there.


class Output:
    def __init__(self, link: Link, launch: Launch, control: socket.socket) -> None:
        self._link = link
        self._control = control
        self._screens = {source: _Screen(target, launch) for target, source in link.output_sources.items()}
        self._rank_label = launch.label
        self._lease = 0
        self._label = b""
        self._streams: defaultdict[int, SettledLines] = defaultdict(SettledLines)  # By descriptor
        self._unreported = bytearray()
        self._dropped = False
        self._of_command: deque[CommandOutput] = deque()
        self._of_command_bytes = 0
        self._report_at = math.inf
        self._poller = select.poll()
        for fd in (*self._screens, link.keepers_notes.fileno()):
            self._poller.register(fd, select.POLLIN)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def finish(self) -> None:
        """Pass on the last output, once the runner and all that it started are gone."""
        self._link.keepers_notes.shutdown(socket.SHUT_RD)
        self._thread.join(1)
        if self._thread.is_alive():
            self._report(patience=0)

    def _serve(self) -> None:
        while True:
            wait = None if self._report_at == math.inf else max(0, self._report_at - time.monotonic()) * 1000
            for fd, _ in self._poller.poll(wait):
                if fd in self._screens:
                    self._read(fd, _LARGEST_READ)
                elif not (note := self._link.keepers_notes.recv(2 * _LARGEST_READ)):
                    return self._flush()
                else:
                    self._take(pickle.loads(note))
            if time.monotonic() >= self._report_at:
                self._record_commands()
                self._report(patience=0)

    def _take(self, note: CommandOutput | EventPiece | None) -> None:
        if isinstance(note, CommandOutput):
            self._follow_the_runner()
            self._put_by(note)
        elif note:
            self._send(note, patience=None)
        else:
            self._link.has_output = False
            self._flush()
            self._link.keepers_notes.send(b"flushed")

    def _read(self, source: int, size: int) -> None:
        self._link.has_output = True  # Before the pipe is empty, so that the runner sees the one or the other
        self._follow_the_runner()
        try:
            data = os.read(source, size)
        except BlockingIOError:
            return
        if data:
            self._screens[source].show(data, self._record(source, data), self._streams[source], self._label)
        else:
            self._poller.unregister(source)

    def _follow_the_runner(self) -> None:
        """Note whose output comes next. A runner that has printed waits for a flush, so no line is mislabelled."""
        lease, label = self._link.present_call()
        if lease != self._lease:
            self._end_lines()
        self._lease = lease
        self._label = label

    def _put_by(self, output: CommandOutput) -> None:
        """Keep output until the next report, so that what a command writes in bulk is mostly dropped unread."""
        self._of_command.append(output)
        self._of_command_bytes += len(output.data)
        while self._of_command_bytes > 2 * KEPT_OUTPUT:
            self._of_command_bytes -= len(self._of_command.popleft().data)
            self._unreported = bytearray()
            self._dropped = True
        self._report_at = min(self._report_at, time.monotonic() + _REPORT_EVERY)

    def _record_commands(self) -> None:
        while self._of_command:
            stream, data = self._of_command.popleft()
            self._record(-stream, data)
        self._of_command_bytes = 0

    def _record(self, stream: int, data: bytes) -> bytes:
        self._unreported += (lines := self._streams[stream].feed(data))
        if len(self._unreported) > KEPT_OUTPUT:
            del self._unreported[:-KEPT_OUTPUT]
            self._dropped = True
        self._report_at = min(self._report_at, time.monotonic() + _REPORT_EVERY)
        return lines

    def _flush(self) -> None:
        waiting = {fd for fd, events in self._poller.poll(0) if events & select.POLLIN}
        for source in waiting & self._screens.keys():
            self._read(source, fcntl.fcntl(source, fcntl.F_GETPIPE_SZ))
        self._end_lines()

    def _end_lines(self) -> None:
        self._record_commands()
        ends = {stream: self._record(stream, b"") for stream in self._streams}
        if ends:
            self._report(patience=None)
        for source in ends.keys() & self._screens.keys():
            self._screens[source].show(b"", ends[source], self._streams[source], self._label)
        self._streams.clear()

    def _report(self, patience: float | None) -> None:
        states = (each.unfinished[:_LONGEST_UNFINISHED] for each in list(self._streams.values()))
        unfinished = b"\n".join(state for state in states if state.strip())
        self._report_at = time.monotonic() + _REPORT_EVERY
        while True:
            size = self._unreported.rfind(b"\n", 0, _LARGEST_REPORT) + 1 or _LARGEST_REPORT
            lines = bytes(self._unreported[:size])
            if not self._send(Printed(self._lease, self._rank_label, self._dropped, lines, unfinished), patience):
                return
            del self._unreported[:size]
            self._dropped = False
            if not self._unreported:
                self._report_at = math.inf
                return

    def _send(self, message: Printed | EventPiece, patience: float | None) -> bool:
        """Send once the socket is writable. On Linux it is then mostly empty, which leaves room for the keeper."""
        poller = select.poll()
        poller.register(self._control, select.POLLOUT)
        if not poller.poll(patience):
            return False
        with suppress(OSError):  # The worker is gone.
            self._control.send(pickle.dumps(message))
        return True


class _Screen:
    """The worker's standard output or error. Where people read it, each line names its task."""

    def __init__(self, fd: int, launch: Launch) -> None:
        self._fd = fd
        self._is_read = launch.in_notebook or os.isatty(fd)
        self._erase = _ERASE_LINE if os.isatty(fd) and os.environ.get("TERM") != "dumb" else b""
        self._plain = WholeLines(launch.label)
        self._bar_pause = 0.0
        self._bar_due = 0.0
        self._mixes_long_writes = False
        with suppress(OSError):
            self._mixes_long_writes = stat.S_ISFIFO(mode := os.fstat(fd).st_mode) or stat.S_ISSOCK(mode)

    def show(self, data: bytes, lines: bytes, stream: SettledLines, label: bytes) -> None:
        """Write output. `lines` are what `stream` has made of `data`."""
        if not self._is_read:
            self._write(self._plain.feed(data))
            return
        now = time.monotonic()
        if not data or not self._bar_pause:
            self._bar_pause = _FIRST_BAR_PAUSE * bool(data)
            self._bar_due = now + _FIRST_BAR_PAUSE
        if stream.is_bar and stream.unfinished.strip() and now >= self._bar_due:
            self._bar_pause = min(1.5 * self._bar_pause, _LONGEST_BAR_PAUSE)
            lines = lines + stream.unfinished + b"\n"
            self._bar_due = now + self._bar_pause
        if lines:
            self._write(self._erase + labelled(lines, label))

    def _write(self, text: bytes) -> None:
        if text:
            self._lock(fcntl.LOCK_EX)
            with suppress(OSError):
                while text:
                    text = text[os.write(self._fd, text) :]
            self._lock(fcntl.LOCK_UN)

    def _lock(self, action: int) -> None:
        if self._mixes_long_writes:
            with suppress(OSError):
                fcntl.lockf(self._fd, action)
