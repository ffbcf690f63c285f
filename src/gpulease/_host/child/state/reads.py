"""Which files a process reads and makes: through Python, through the usual native libraries, and through programs."""

import functools
import glob
import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from gpulease._host.child.site.gpulease_imports import when_each_is_imported
from gpulease._host.child.site.gpulease_libraries import actions_for_files
from gpulease._host.child.sources import FileState, file_state, is_library

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect"})
_STARTS = frozenset({"subprocess.Popen", "os.system"})
_WORD = re.compile(r"""[^\s'"=<>|;&(),]+""")
_QUOTED = re.compile(r"""['"]([^'"]+)['"]""")
_READ_NATIVELY = (  # Python does not see these being opened.
    *(".safetensors", ".gguf", ".onnx", ".engine", ".plan", ".tflite", ".pb", ".bin", ".pt", ".ckpt", ".keras"),
    *(".h5", ".hdf5", ".nc", ".parquet", ".arrow", ".feather", ".index", ".faiss", ".model", ".ubj", ".cbm"),
)
_MOST_ENTRIES = 1000
_LONGEST_PATH = 4096
_MOST_NOTED = 100_000

Files = dict[str, FileState | None]


class Reads:
    """A record of the files that are read and the folders that are listed. Make only one: its hooks stay."""

    def __init__(self) -> None:
        self.clear()

        def audit(event: str, arguments: tuple[Any, ...]) -> None:  # Python calls a method far more slowly here.
            if event in _EVENTS and isinstance(arguments[0], str | bytes | os.PathLike):
                self._note_event(event, arguments)
            elif event == "os.rename" and arguments[3] < 0:
                self._note_native("write", arguments[1])
            elif event in _STARTS:
                self._note_program(*(arguments[1:3] if event == "subprocess.Popen" else (arguments, None)))

        sys.addaudithook(audit)
        when_each_is_imported(actions_for_files(self._note_native))
        self._note_missing_files()

    def clear(self) -> None:
        self._read: Files = {}  # With None for those that were looked for in vain
        self._named: Files = {}  # By values, so that native code may have read them
        self._written: set[str] = set()
        self._passed: Files = {}  # To what may read or write them
        self._made: set[str] = set()

    def _note_missing_files(self) -> None:
        """Notice failed checks such as `os.path.exists(path)`, for which Python has no audit event."""
        real = os.stat

        @functools.wraps(real)
        def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
            try:
                return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
            except FileNotFoundError:
                if dir_fd is None and len(self._read) < _MOST_NOTED:
                    with suppress(OSError):
                        name = os.path.abspath(os.fsdecode(path))
                        if _is_data(name):
                            self._read.setdefault(name, None)
                raise

        os.stat = stat
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supporting.add(stat)

    def _note_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        with suppress(OSError, ValueError):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if len(self._read) + len(self._written) > _MOST_NOTED or not _is_data(path):
                return
            if event == "sqlite3.connect":
                self._passed.setdefault(path, file_state(path))
            elif event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._written.update((path, os.path.dirname(path)))
                if arguments[2] & os.O_TRUNC:
                    self._made.add(path)
                elif arguments[2] & (os.O_ACCMODE | os.O_CREAT) == os.O_RDWR:  # As `numpy.memmap` does by default
                    self._passed.setdefault(path, file_state(path))
            elif path not in self._read and not _is_importing(event):
                self._read[path] = file_state(path)

    def _note_native(self, use: str, name: object) -> None:
        if isinstance(name, str | bytes | os.PathLike) and len(self._read) + len(self._made) < _MOST_NOTED:
            with suppress(OSError, ValueError):
                path = os.path.abspath(os.fsdecode(name))
                if use.startswith(("read", "list", "glob")):
                    matches = itertools.islice(glob.iglob(path), _MOST_ENTRIES) if "*" in path else ()
                    for each in filter(_is_data, [path, *matches, *_entries_below(path)]):
                        self._read.setdefault(each, file_state(each))
                elif use not in ("test", "remove", "make_folder") and _is_data(path):
                    self._made.add(path)
                    self._passed.setdefault(path, file_state(path))  # A mode such as "r+" may only read.

    def _note_program(self, command: Any, folder: Any) -> None:
        if len(self._passed) < _MOST_NOTED:
            read, self._read = self._read, {}  # Without our own listings
            with suppress(OSError, TypeError, ValueError):
                self._passed |= {path: state for path, state in files_in(command, folder) if path not in self._passed}
            self._read = read

    def left_unchanged(self) -> Files:
        """Return the files that were given to a program or opened for update, and have turned out to be inputs."""
        return unchanged(self._passed)

    def made(self) -> list[str]:
        """Return the files that were written from their start."""
        return list(self._made)

    def note_paths(self, values: Iterable[object], *, of_any_kind: bool = False) -> None:
        """Count the models and tables that these values name as read, because native code may have read them."""
        read, self._read = self._read, {}  # Without our own listings
        self._named = files_named(values, of_any_kind=of_any_kind) | self._named
        self._read = read

    def take(self) -> Files:
        files = self.so_far()
        self.clear()
        return files

    def so_far(self) -> Files:
        """Return what was read since the last `clear`, without what this process writes.

        A named file that lies beside such a one, and is of its kind, is taken for the output of another copy.
        """
        if not (self._read or self._named):
            return {}
        written = self._written | open_for_writing()
        outputs = set(map(_folder_and_kind, written))
        files = {path: state for path, state in self._named.items() if _folder_and_kind(path) not in outputs}
        files |= {path: state for path, state in self._read.items() if path not in written}
        # Without what it has made since, such as folders
        return {path: state for path, state in files.items() if state or not file_state(path)}

    @contextmanager
    def isolated(self, files: Files) -> Iterator[None]:
        """Add what is read meanwhile to `files`."""
        outer = self._read, self._named, self._written, self._passed, self._made
        self.clear()
        try:
            yield
        finally:
            files |= {path: state for path, state in self.take().items() if path not in files}
            self._read, self._named, self._written, self._passed, self._made = outer


def _entries_below(folder: str) -> list[str]:
    if not file_state(folder) or not os.path.isdir(folder):
        return []
    entries = (os.path.join(root, name) for root, folders, files in os.walk(folder) for name in folders + files)
    return list(itertools.islice(entries, _MOST_ENTRIES))


def _folder_and_kind(path: str) -> tuple[str, str]:
    suffix = os.path.splitext(path)[1]
    return (os.path.dirname(path), suffix) if suffix in _READ_NATIVELY else (path, "")


def files_named(values: Iterable[object], *, of_any_kind: bool) -> Files:
    """Return the models and tables that these values or their folders name, and other files if `of_any_kind`."""
    return {path: file_state(path) for path in _paths_among(values, of_any_kind)}


def files_in(command: Iterable[Any], folder: Any) -> Iterator[tuple[str, FileState | None]]:
    """Yield the files that a command's arguments name, or words and patterns in those, with their states."""
    arguments = map(os.fsdecode, command)
    words = (word for each in arguments for word in (each, *_WORD.findall(each), *_QUOTED.findall(each)))
    folders = [os.path.abspath(os.fsdecode(folder or ""))]
    for before, word in itertools.pairwise(["", *itertools.islice(words, _MOST_ENTRIES)]):
        if before == "cd":
            folders.append(os.path.join(folders[-1], word))
        for root in folders:
            matches = glob.iglob(word, root_dir=root) if "*" in word or "?" in word else ()
            for name in (word, *itertools.islice(matches, _MOST_ENTRIES)):
                path = os.path.abspath(os.path.join(root, name))
                state = file_state(path)  # First, because `isfile` would count each other word as a missing file
                if state and os.path.isfile(path) and not path.startswith(("/dev/std", "/proc/")):
                    yield path, state


def unchanged(files: Files) -> Files:
    """Return the files that are as they were. SQLite may still hold a database's changes in its log."""
    same = {path: state for path, state in files.items() if state and file_state(path) == state}
    return {path: state for path, state in same.items() if not file_state(f"{path}-wal")}


def have_changed(files: Files) -> bool:
    return any(file_state(path) != state for path, state in files.items())


def _is_data(path: str) -> bool:
    is_system = path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
    return not (is_system or path.endswith((".py", ".pyc", ".lock")) or "__pycache__" in path or is_library("", path))


def _is_importing(event: str) -> bool:
    """Return True while Python lists the folders of its path, to find modules and the metadata of packages."""
    return event != "open" and "importlib" in sys._getframe(3).f_code.co_filename


def _paths_among(values: Iterable[object], of_any_kind: bool) -> Iterator[str]:
    for value in values:
        name = str(value) if issubclass(type(value), str | PurePath) else ""
        if 0 < len(name) < _LONGEST_PATH and "\n" not in name:
            with suppress(OSError, ValueError):
                path = os.path.abspath(name)
                if os.path.isdir(path):
                    with os.scandir(path) as entries:
                        listed = [each.path for each in itertools.islice(entries, _MOST_ENTRIES)]
                    yield from (each for each in listed if each.endswith(_READ_NATIVELY))
                elif _is_data(path) and (path.endswith(_READ_NATIVELY) or (of_any_kind and os.path.isfile(path))):
                    yield path


def open_for_writing() -> set[str]:
    """Return the paths of this process's writable descriptors, without devices such as GPUs."""
    paths = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.lstat(f"/proc/self/fd/{fd}").st_mode & 0o200:
                paths.add(os.readlink(f"/proc/self/fd/{fd}"))
    return {path for path in paths if not path.startswith(("/dev/nvidia", "/dev/dri", "/dev/kfd", "anon_inode"))}
