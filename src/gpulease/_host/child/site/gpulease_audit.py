"""Watching the files and ports that this Python process uses, through audit events and a few wrappers.

It must cost next to nothing for each file, so once a process has read many, it records a pattern in their place.
seccomp would see every program and library, but makes opens fail with EINTR.
This runs in any Python from 3.8 on.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import sys
import time
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from functools import partial
    from typing import Any

    from gpulease._host.child.site import gpulease_appends as appends
    from gpulease._host.child.site import gpulease_programs as programs
    from gpulease._host.child.site import gpulease_watch as watch
else:
    from _functools import partial  # The module around it takes milliseconds to import.

_MOST_NAMED = 256  # Files of one kind of use, before some become a pattern
_MOST_PATTERNS = 64
_MOST_SIBLINGS = 7  # Patterns in one folder, before that becomes one
_WRITES = os.O_WRONLY | os.O_RDWR
_MAY_CREATE = os.O_CREAT | os.O_APPEND
_IMPORTERS = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "pkg_resources")
_GLOBBERS = ("glob", "pathlib")
_SIZE_OF_PATH = 4096
_HOMES = {"posix": "os", "posixpath": "os.path", "genericpath": "os.path"}  # Where a wrapper is put, for pickle


def install(terms: str) -> Watcher | None:
    global appends, programs, watch  # A snapshot needs only `wrap`, and so need not import these.
    appends, programs, watch = map(__import__, ("gpulease_appends", "gpulease_programs", "gpulease_watch"))
    try:
        watcher = Watcher(terms)
    except (OSError, ValueError):  # Its folder is gone.
        return None
    watcher.install()
    return watcher


class _Many:
    """The files of one kind of use. A pattern stands for those that it fits."""

    def __init__(self, kind: str, recorder: watch.Recorder) -> None:
        self._kind = kind
        self._recorder = recorder
        self._named: list[str] = []
        self._patterns: list[tuple[str, str]] = []  # Each is a start and an end.
        self.known: set[object] = set()

    def fits(self, path: str) -> bool:
        for start, end in self._patterns:  # noqa: SIM110  This runs for each file, and `any` is slower.
            if path.startswith(start) and path.endswith(end):
                return True
        return False

    def count(self, path: str) -> None:
        self._named.append(path)
        if len(self._named) >= _MOST_NAMED:
            self._add_pattern()

    def _add_pattern(self) -> None:
        """Add the narrowest pattern that fits many of the files."""
        counts: dict[tuple[str, str], int] = {}
        for path in self._named:
            extension = os.path.splitext(path)[1] if len(self._patterns) < _MOST_PATTERNS else ""
            for start in (path[: place + 1] for place, letter in enumerate(path) if letter == "/"):
                for end in {extension if extension[1:].isalpha() else "", ""}:
                    counts[start, end] = counts.get((start, end), 0) + 1
        least = _MOST_NAMED // 2 if len(self._patterns) < _MOST_PATTERNS else _MOST_NAMED
        start, end = max((each for each in counts if counts[each] >= least), key=lambda each: (len(each[0]), each[1]))
        above = start[: start.rfind("/", 0, -1) + 1]
        if sum(each.startswith(above) and its_end == end for each, its_end in self._patterns) >= _MOST_SIBLINGS:
            start = above
            self._patterns = [each for each in self._patterns if not (each[0].startswith(above) and each[1] == end)]
        self._recorder.add(self._kind, os.path.realpath(start), f"**/*{end}")
        self._patterns.insert(0, (start, end))
        self._named = [path for path in self._named if not self.fits(path)]
        self.known.clear()


class _Wrapper(partial):  # type: ignore[type-arg]
    """A built-in function's stand-in, which is pickled by its name and never bound as a method."""

    def __get__(self, *_: Any) -> _Wrapper:
        return self

    def __reduce__(self) -> Any:
        return self.__dict__["__name__"]


def wrap(original: Any, call: Any) -> Any:
    """Return `call` in the guise of a function of `os`, `os.path` or `io`."""
    wrapper = _Wrapper(call)
    wrapper.__dict__.update({name: getattr(original, name) for name in ("__name__", "__qualname__", "__doc__")})
    wrapper.__dict__.update(__wrapped__=original, __module__=_HOMES.get(original.__module__, "builtins"))
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if original in able:
            able.add(wrapper)
    return wrapper


class Watcher:
    def __init__(self, terms: str) -> None:
        libraries = (os.path.dirname(os.__file__), os.path.dirname(__file__), f"{sys.prefix}/lib", f"{sys.prefix}/bin")
        self._recorder = recorder = watch.Recorder(watch.Terms(terms), libraries)
        self._programs = programs.Programs(recorder, self.report)
        self._reads = _Many(watch.READ_MANY, recorder)
        self._tests = _Many(watch.TESTED_MANY, recorder)
        self._folder = ""
        self._busy: set[int] = set()  # The threads that are in this code, whose own files are none of the job's
        self._stems: dict[str, str] = {}  # A path that it has found, by what is left without the number at its end
        self._ports: set[tuple[str, int]] = set()
        self._handlers: dict[str, Any] = {
            "open": self._open,
            "os.remove": lambda path, fd: self._change(recorder.remove, path, fd),
            "os.rmdir": lambda path, fd: self._change(self._remove_folder, path, fd),
            "os.mkdir": lambda path, _, fd: self._change(self._make_folder, path, fd),
            "os.truncate": lambda path, _: self._change(recorder.write, path),
            "os.symlink": lambda _, path, fd: self._change(self._link, path, fd),
            "os.link": lambda _, path, __, fd: self._change(self._link, path, fd),
            "os.rename": self._rename,
            "os.chdir": self._forget_folder,
            "socket.bind": lambda _, address: self._use_address(watch.BOUND, address),
        }
        if recorder.has_rivals:
            self._handlers.update(dict.fromkeys(("os.listdir", "os.scandir"), self._list))
            self._handlers["glob.glob"] = lambda pattern, _: self.glob(pattern)
            self._handlers["pathlib.Path.glob"] = lambda folder, pattern: self.glob(f"{folder}/{pattern}")
            self._handlers["pathlib.Path.rglob"] = lambda folder, pattern: self.glob(f"{folder}/**/{pattern}")
            self._handlers["sqlite3.connect"] = self._open_database
            self._handlers["socket.connect"] = lambda _, address: self._use_address(watch.CONNECTED, address)

    def install(self) -> None:
        handlers = self._handlers
        report = self.report
        create_quickly = self._recorder.create_quickly
        shared = self._recorder.shared_starts

        def hear(event: str, arguments: Any) -> None:
            if event in handlers:
                path = arguments[0]
                if event == "open" and path.__class__ is str:
                    if path.startswith(shared):  # As for each import
                        return
                    if arguments[2] & _MAY_CREATE == os.O_CREAT and create_quickly(path):
                        return
                report(handlers[event], *arguments)

        sys.addaudithook(hear)
        tracker = appends.Tracker(self._recorder, report)
        builtins.open = io.open = wrap(io.open, tracker.tracking(io.open))
        if self._recorder.has_rivals:  # Python has no audit event for these.
            os.stat = self._testing(os.stat)
            os.access = self._testing(os.access)
            os.path.islink = self._testing(os.path.islink)
            os.path.lexists = self._testing(os.path.lexists)
        for stream in (sys.stdout, sys.stderr):
            report(tracker.track, stream)

    def watch_programs(self) -> None:
        """Call this last, so that commands are seen before a snapshot changes them."""
        if self._recorder.has_rivals:
            self._programs.install(wrap, __import__("gpulease_imports").when_imported)

    def report(self, handler: Any, *arguments: Any) -> Any:
        """Return what a handler does, or None. No error of ours may reach the program."""
        thread = get_ident()
        if thread in self._busy:
            return None
        recorder = self._recorder
        if not recorder.has_rivals and time.time() > recorder.began + watch.FIRST_SECONDS_OF_NAMES:
            self._handlers.clear()
            return None
        self._busy.add(thread)
        try:
            return handler(*arguments)
        except Exception as error:
            is_lost = getattr(error, "errno", None) == errno.EBADF and recorder.forget_closed()
        finally:
            self._busy.discard(thread)
        return self.report(handler, *arguments) if is_lost else None

    # For libraries that open files from native code

    def read(self, name: Any) -> None:
        path = self._absolute(name)
        reads = self._reads
        if not self._recorder.has_rivals or not path:
            return
        if self._programs.has_started_unwatched:
            self._programs.note_input(path)
        if reads.fits(path) or path in reads.known:
            return
        reads.known.add(path)
        if self._recorder.is_shared(path):
            if len(reads.known) > 100 * _MOST_NAMED:
                reads.known.clear()
            return
        real = os.path.realpath(path)
        for each in {self._recorder.resolve(path), real}:
            self._recorder.read(each)
        if not path.endswith(".py"):  # A pattern for a project's source would be as wide as the project.
            reads.count(path)

    def read_all(self, name: Any) -> None:
        """Record the reading of a file, or of all that is in a folder."""
        if isinstance(name, str) and "*" in name and self._recorder.has_rivals:
            self.glob(name, watch.READ_MANY)
        elif os.path.isdir(name) and self._recorder.has_rivals:
            self._change(lambda path: self._recorder.add(watch.READ_MANY, path, "**/*"), name)
        else:
            self.read(name)

    def write(self, name: Any) -> None:
        self._change(self._recorder.write, name)

    def overwrite(self, name: Any) -> None:
        self._change(lambda path: self._recorder.write(path, empties=True), name)

    def put(self, name: Any) -> None:
        self._change(lambda path: self._recorder.put(path, unlinks=False), name)

    def replace(self, name: Any) -> None:
        self._change(self._link, name)

    def remove(self, name: Any) -> None:
        self._change(self._recorder.remove, name)

    def make_folder(self, name: Any) -> None:
        self._change(self._make_folder, name)

    def list_folder(self, name: Any) -> None:
        self._note_listing(self._absolute(name), "*")

    def bind(self, port: int) -> None:
        self._use_address(watch.BOUND, ("", port))

    # Audit events

    def _absolute(self, name: Any, folder_fd: int = -1) -> str:
        """Return "" for a descriptor or an open file."""
        if name.__class__ is not str:
            if not isinstance(name, (str, bytes, os.PathLike)):
                return ""
            name = os.fsdecode(name)
        if name.startswith("/") or len(name) > _SIZE_OF_PATH:
            return str(name) if len(name) <= _SIZE_OF_PATH else ""
        if folder_fd >= 0:
            return f"{os.readlink(f'/proc/self/fd/{folder_fd}')}/{name}"
        self._folder = self._folder or os.getcwd()
        return f"{self._folder}/{name}"

    def _forget_folder(self, _: object) -> None:
        self._folder = ""
        self._recorder.busy_folders.clear()

    def _change(self, action: Any, name: Any, folder_fd: int = -1) -> None:
        path = self._absolute(name, folder_fd)
        if path and not self._recorder.is_shared(path):
            action(self._recorder.resolve(path))

    def _open(self, name: Any, _: object, flags: int) -> None:
        if not flags & (_WRITES | os.O_CREAT):
            self.read(name)
        elif not flags & os.O_APPEND:
            path = self._absolute(name)
            if path and not self._recorder.is_shared(path):
                empties = flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC
                real = self._recorder.resolve(path)
                self._note_name_of_file(real)
                self._recorder.write(real, empties=empties)
                self._recorder.note_busy(os.fsdecode(name), real)
        else:
            self._change(self._append, name)

    def _open_database(self, name: Any) -> None:
        """Take it for a write unless it is read-only, since SQLite's own reads and writes are not seen."""
        name = os.fsdecode(name)
        options = ""
        if name.startswith("file:"):
            from urllib.parse import unquote, urlsplit

            address = urlsplit(name)
            name = unquote(address.path)
            options = address.query
        path = self._absolute(name)
        if name in ("", ":memory:") or "mode=memory" in options or self._recorder.is_shared(path):
            return
        self.read(path)
        is_protected = os.path.exists(path) and not os.access(path, os.W_OK)
        if not (is_protected or "mode=ro" in options or "immutable=1" in options):
            for ending in ("", "-journal", "-wal", "-shm"):  # Left by an undone try, they would spoil the database.
                self.write(os.path.realpath(path) + ending)

    def _append(self, path: str) -> None:
        if path not in self._recorder.appended:
            self._note_name_of_file(path)
            self._recorder.append(path)

    def _link(self, path: str) -> None:
        self._recorder.write(path, unlinks=True)

    def _rename(self, source: Any, target: Any, source_fd: int, target_fd: int) -> None:
        moved = self._absolute(source, source_fd)
        self._programs.note_input(moved)
        is_folder = os.path.isdir(moved)
        put = self._recorder.put if is_folder else self._recorder.write
        self._change(lambda path: put(path, unlinks=True), target, target_fd)
        self._change(self._recorder.remove, source, source_fd)

    def _remove_folder(self, path: str) -> None:
        if not os.listdir(path):
            self._recorder.remove(path)

    def _make_folder(self, path: str) -> None:
        stem = path.rstrip("0123456789")
        has_counted = stem != path and not stem.endswith("/") and self._stems.get(stem, path) != path
        if has_counted and not os.path.lexists(path):  # As in exp, exp2, exp3
            self.glob(f"{stem}*")
        self._note_name(path)
        self._recorder.make_folder(path)

    def _note_name(self, path: str) -> None:
        timed = watch.timed_part(path, self._recorder.began, time.time())
        if timed and not any(os.path.basename(timed) in text for text in (*sys.argv, *os.environ.values())):
            self._recorder.name_by_time(timed)

    def _note_name_of_file(self, path: str) -> None:
        """Only a job's first such file counts, early and in its own folder, since each costs time."""
        recorder = self._recorder
        is_early = recorder.has_rivals and time.time() < recorder.began + watch.FIRST_SECONDS_OF_NAMES
        if is_early and not recorder.has_named and path.startswith(f"{os.getcwd()}/"):
            self._note_name(path)

    def _list(self, name: Any) -> None:
        caller = sys._getframe(3)  # Above `report` and `hear`
        module = caller.f_globals.get("__name__", "")
        is_glob = module.startswith(_GLOBBERS) and caller.f_code.co_name not in ("iterdir", "walk")
        if not is_glob and not module.startswith(_IMPORTERS):  # A glob has an event of its own, with the pattern.
            self._note_listing(self._absolute("." if name is None else name), "*")

    def glob(self, pattern: Any, kind: str = "") -> None:
        names = self._absolute(pattern).split("/")
        fixed = next((place for place, name in enumerate(names) if set(name) & set("*?[")), len(names) - 1)
        self._note_listing("/".join(names[:fixed]), "/".join(names[fixed:]), kind)

    def _note_listing(self, folder: str, pattern: str, kind: str = "") -> None:
        path = f"{folder}/"
        if folder and self._recorder.has_rivals and not self._tests.fits(path) and not self._recorder.is_shared(path):
            self._recorder.add(kind or watch.LISTED, os.path.realpath(folder), pattern)
            self._tests.count(path)

    def _use_address(self, kind: str, address: Any) -> None:
        if not isinstance(address, tuple) or not address[1] or (kind, address[1]) in self._ports:
            return
        if kind == watch.BOUND or str(address[0]).startswith(("127.", "::1", "0.0.0.0", "localhost")):
            self._recorder.use_port(kind, address[1])
            self._ports.add((kind, address[1]))

    # Wrappers

    def _testing(self, original: Any) -> Any:
        shared = self._recorder.shared_starts
        fits = self._tests.fits

        def call(path: Any, *arguments: Any, **options: Any) -> Any:
            is_passed = path.__class__ is str and (path.startswith(shared) or fits(path))
            if not is_passed and options.get("dir_fd") is None:
                self.report(self.test, path)
            return original(path, *arguments, **options)

        return wrap(original, call)

    def test(self, name: Any) -> None:
        path = self._absolute(name)
        tests = self._tests
        if not path or tests.fits(path) or path.endswith(".py") or self._recorder.is_shared(path):
            return
        exists = os.path.lexists(path)
        if (path, exists) not in tests.known:
            tests.known.add((path, exists))
            real = self._recorder.resolve(path)
            self._recorder.test(real)
            tests.count(path)
            if exists and len(self._stems) < _MOST_NAMED:
                self._stems.setdefault(real.rstrip("0123456789"), real)
