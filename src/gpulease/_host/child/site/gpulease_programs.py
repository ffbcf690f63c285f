"""Watching the programs that this Python starts, where they are not Python.

The job's runner reads each command as it does the job's own text. A program whose words do not tell, such as a
compiled one, is judged once it has ended: it has written the files that changed while it ran, if it was given their
names or the job goes on to read or move them. Their old content is then lost, but for what it has only appended to.

This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import os
import stat
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
if TYPE_CHECKING or __package__:
    from gpulease._host.child.site import gpulease_watch as watch
    from gpulease._host.child.site.gpulease_saving import status_of
else:
    import gpulease_watch as watch
    from gpulease_saving import status_of

# What a command does to a path
WRITES, APPENDS, APPENDS_UNLISTED, REMOVES = "writes", "appends", "appends unlisted", "removes"
MAKES_FOLDER, MOVES_TO, COPIES_TO = "makes folder", "moves to", "copies to"
TESTS, READS, LISTS, NAMES, RUNS_UNWATCHED = "tests", "reads", "lists", "names", "runs unwatched"

_MOST_RUNS = 256  # That are remembered once they have ended
_MOST_REMEMBERED = 10_000
_TAIL = 4096  # Bytes. If a file has grown and still has these in their place, it was appended to.
_TICK = 0.02  # Seconds by which the kernel's clock for files may be behind


def address_of(terms: watch.Terms) -> str:
    return f"\0gpulease-watch {terms.began} {terms.id}"


def record(recorder: watch.Recorder, use: str, path: str, pattern: str) -> None:
    """Record what a command is about to do. A listing has a pattern below its path."""
    if use == RUNS_UNWATCHED or recorder.is_shared(f"{path}/{pattern}" if use == LISTS else path):
        return
    path = os.path.realpath(path) if use in (READS, LISTS) else recorder.resolve(path)
    if use == WRITES:
        recorder.write(path)
    elif use in (APPENDS, APPENDS_UNLISTED):
        recorder.append(path, watch.APPENDED if use == APPENDS else watch.SHELL_APPENDED)
    elif use == REMOVES:
        recorder.remove(path)
    elif use == MAKES_FOLDER:
        recorder.make_folder(path)
    elif use in (MOVES_TO, COPIES_TO):
        recorder.put(path, unlinks=use == MOVES_TO)
    elif use == TESTS:
        recorder.test(path)
    elif use == READS:
        recorder.read(path)
    elif use == NAMES:
        recorder.add(watch.NAMED, path)
    elif use == LISTS:  # It goes by which files and folders fit, and may read them.
        recorder.add(watch.TESTED_MANY, path, pattern)
        recorder.add(watch.READ_MANY, path, pattern)


class _Run:
    """An unwatched program, with the state of its files as it starts."""

    def __init__(self, paths: set[str]) -> None:
        self.began = time.time()
        self.before = {path: (status, _tail(path, status)) for path in paths for status in [status_of(path)]}


class Programs:
    def __init__(self, recorder: watch.Recorder, report: Any) -> None:
        """`report` calls a function where the watch does not see its files, and returns its result."""
        self._recorder = recorder
        self._report = report
        self._running: dict[int, _Run] = {}  # By pid
        self._ended: list[tuple[float, float]] = []  # From when to when each has run
        self._noted: set[tuple[str, str]] = set()

    def install(self, wrap: Any, when_imported: Any) -> None:
        next_system = os.system
        next_waitpid = os.waitpid

        def system(command: Any) -> int:
            run = self._report(self._start, [command], True, None, None)
            try:
                return next_system(command)
            finally:
                self._report(self._end, run)

        def waitpid(pid: int, options: int) -> tuple[int, int]:
            found = next_waitpid(pid, options)
            if found[0] in self._running:
                self._report(self._end, self._running.pop(found[0], None))
            return found

        os.system = wrap(next_system, system)
        os.waitpid = wrap(next_waitpid, waitpid)
        when_imported("subprocess", self._take_over_popen)

    def _take_over_popen(self, subprocess: Any) -> None:
        next_execute = subprocess.Popen._execute_child

        def execute(process: Any, args: Any, executable: Any, *more: Any) -> None:
            _, _, _, folder, env, _, _, is_shell, *_ = more
            args = args if isinstance(args, (str, bytes, os.PathLike)) else list(args)
            run = self._report(self._start, args if isinstance(args, list) else [args], is_shell, folder, env)
            next_execute(process, args, executable, *more)
            if run:
                self._running[process.pid] = run

        subprocess.Popen._execute_child = execute

    def note_input(self, path: str) -> None:
        """Take a file that the job is about to read or move for a program's work, if it changed while that ran."""
        status = status_of(path) if self._ended and not self._recorder.is_shared(path) else None
        if status and _version(status) and status.st_ctime > self._recorder.began:
            for began, ended in self._ended:
                if began - _TICK < status.st_ctime < ended:
                    self._note(watch.REPLACED, self._recorder.resolve(path), began)
                    return

    def _start(self, given: list[Any], is_shell: bool, folder: Any, env: Any) -> _Run | None:
        words = [os.fsdecode(word) for word in given]
        if not is_shell and os.path.basename(words[0]).startswith("python"):  # It watches itself.
            return None
        text = words[0] if is_shell else " ".join("'" + word.replace("'", "'\\''") + "'" for word in words)
        variables = [f"{os.fsdecode(name)}={os.fsdecode(value)}" for name, value in (env or os.environ).items()]
        uses = self._ask([text, os.path.abspath(os.fsdecode(folder or ".")), *variables])
        is_unwatched = any(use == RUNS_UNWATCHED for use, _, _ in uses)
        for use, path, pattern in uses:
            if use in (READS, REMOVES, NAMES):
                self.note_input(path)
            if is_unwatched and use == REMOVES and not status_of(path):  # The program is to make it first.
                use = WRITES
            if use != NAMES:
                record(self._recorder, use, path, pattern)
        if not is_unwatched:
            return None
        self._note(watch.RAN_UNWATCHED, "")
        paths = (path for use, path, _ in uses if use in (NAMES, READS) and not self._recorder.is_shared(path))
        named = set(map(os.path.realpath, paths))
        for path in named:
            self._note(watch.NAMED, path)
        return _Run(named)

    def _ask(self, fields: list[str]) -> list[tuple[str, str, str]]:
        import _socket

        runner = _socket.socket(_socket.AF_UNIX)
        try:
            runner.settimeout(None)
            runner.connect(address_of(self._recorder.terms))
            user = int.from_bytes(runner.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 8)[4:], sys.byteorder)
            if user not in (os.geteuid(), 0):  # Anyone may take the address once the runner has gone.
                return []
            runner.sendall(os.fsencode("\0".join(fields)), _socket.MSG_NOSIGNAL)
            runner.shutdown(_socket.SHUT_WR)
            answer = os.fsdecode(b"".join(iter(lambda: runner.recv(1 << 16), b""))).split("\0")
        finally:
            runner.close()
        return list(zip(answer[::3], answer[1::3], answer[2::3]))  # noqa: B905

    def _end(self, run: _Run | None) -> None:
        if run:
            ended = time.time()
            self._ended = [*self._ended[-_MOST_RUNS:], (run.began, ended)]
            self._recorder.add(watch.RAN_UNWATCHED, "", ended, run.began)
            for path, (before, tail) in run.before.items():
                self._judge(path, before, tail, run.began)

    def _judge(self, path: str, before: os.stat_result | None, tail: bytes, began: float) -> None:
        now = status_of(path)
        if _version(now) == _version(before):
            self._note(watch.READ, path, began)
        elif not (before and now):
            self._note(watch.CREATED if now else watch.REMOVED, path, began)
        else:
            has_grown = now.st_ino == before.st_ino and now.st_size > before.st_size and _tail(path, before) == tail
            if has_grown:
                self._recorder.add(watch.SHELL_APPENDED, path, before.st_size, began)
            if not (has_grown and tail):  # What it has done to an empty file may be either.
                self._note(watch.REPLACED, path, began)

    def _note(self, kind: str, path: str, when: float = 0) -> None:
        """Add a record, once."""
        if (kind, path) not in self._noted:
            if len(self._noted) > _MOST_REMEMBERED:
                self._noted.clear()
            self._noted.add((kind, path))
            self._recorder.add(kind, path, watch.UNSEEN, when)


def _version(status: os.stat_result | None) -> tuple[int, int, int] | None:
    """Return what shows a write. A folder or a device counts as no file."""
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status and stat.S_ISREG(status.st_mode) else None


def _tail(path: str, status: os.stat_result | None) -> bytes:
    """Return the bytes that are where the file ended when it had this status."""
    if not (status and _version(status)):
        return b""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), min(_TAIL, status.st_size), max(0, status.st_size - _TAIL))
    except OSError:
        return b""
