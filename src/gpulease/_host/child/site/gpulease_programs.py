"""Watching the programs that this Python starts, where they are not Python.

The job's runner reads each command as it does the job's own text. A program whose words do not tell, such as a
compiled one, has written the files that changed while it ran, if it was given them or the job goes on to use them.

This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any
if TYPE_CHECKING or __package__:
    from gpulease._host.child.site import gpulease_watch as watch
    from gpulease._host.child.site.gpulease_unwatched import TICK, Run, file_status
else:
    import gpulease_watch as watch
    from gpulease_unwatched import TICK, Run, file_status

# What a command does to a path
WRITES, APPENDS, APPENDS_UNLISTED, REMOVES = "writes", "appends", "appends unlisted", "removes"
MAKES_FOLDER, MOVES_TO, COPIES_TO = "makes folder", "moves to", "copies to"
TESTS, READS, LISTS, NAMES, RUNS_UNWATCHED = "tests", "reads", "lists", "names", "runs unwatched"

_CHANGES = (watch.CREATED, watch.REMOVED, watch.SHELL_APPENDED)
_MOST_RUNS = 256  # That are remembered once they have ended
_MOST_REMEMBERED = 10_000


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


class Programs:
    def __init__(self, recorder: watch.Recorder, report: Any) -> None:
        """`report` calls a function where the watch does not see its files, and returns its result."""
        self._recorder = recorder
        self._report = report
        self.has_started_unwatched = False
        self._running: dict[int, Run] = {}  # By pid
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
        atexit.register(self._report, self._end_all)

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
        recorder = self._recorder
        status = None if recorder.is_shared(path) else file_status(path)
        if not status or status.st_ctime < recorder.began:
            return
        path = recorder.resolve(path)
        if recorder.has_changed(path) or any((kind, path) in self._noted for kind in _CHANGES):
            return
        running = [(run.began, time.time()) for run in list(self._running.values()) if not run.is_helper]
        for began, ended in self._ended + running:
            if began - TICK < status.st_ctime < ended:
                self._note(watch.REPLACED, path, watch.UNSEEN, began)

    def _start(self, given: list[Any], is_shell: bool, folder: Any, env: Any) -> Run | None:
        recorder = self._recorder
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
            if use != NAMES:
                record(recorder, use, path, pattern)
            if use == REMOVES and is_unwatched and not recorder.is_shared(path):  # The program may make it first.
                self._note(watch.REPLACED, recorder.resolve(path), watch.UNSEEN)
        if not is_unwatched:
            return None
        self.has_started_unwatched = True
        self._note(watch.RAN_UNWATCHED, "")
        paths = (path for use, path, _ in uses if use in (NAMES, READS))
        named = {os.path.realpath(path) for path in paths if not recorder.is_shared(path)}
        new = {path for path in named if self._note(watch.NAMED, path, watch.UNSEEN)}
        return Run(recorder, named, new, is_helper=not is_shell and "-packages/" in words[0])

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

    def _end(self, run: Run | None) -> None:
        if not run:
            return
        if not run.is_helper:
            ended = time.time()
            self._ended = [*self._ended[-_MOST_RUNS:], (run.began, ended)]
            self._recorder.add(watch.RAN_UNWATCHED, "", ended, run.began)
        for kind, path, detail in run.uses():
            self._note(kind, path, detail, run.began)

    def _end_all(self) -> None:
        """Judge the programs that nobody has waited for, as after `os.popen(...).read()`."""
        while self._running:
            self._end(self._running.popitem()[1])

    def _note(self, kind: str, path: str, detail: object = "", when: float = 0) -> bool:
        """Add a record unless there is one, and return whether it is new."""
        if (kind, path) in self._noted:
            return False
        if len(self._noted) > _MOST_REMEMBERED:
            self._noted.clear()
        self._noted.add((kind, path))
        self._recorder.add(kind, path, detail, when)
        return True
