"""The files that a process has loaded something from, and whether they have changed since."""

import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePath
from typing import Any

from gpulease._host.child.sources import FileState, file_state, is_library

_EVENTS = frozenset({"open", "os.listdir", "os.scandir"})
_READ_NATIVELY = (  # Python does not see these being opened.
    *(".safetensors", ".gguf", ".onnx", ".engine", ".plan", ".tflite", ".pb", ".bin", ".pt", ".ckpt", ".keras"),
    *(".h5", ".hdf5", ".nc", ".parquet", ".arrow", ".feather", ".index", ".faiss", ".model", ".ubj", ".cbm"),
)
_MOST_ENTRIES, _LONGEST_PATH, _MOST_NOTED = 1000, 4096, 100_000

Files = dict[str, FileState | None]


class Reads:
    """Notes each file that Python reads, and each folder that it lists. Make only one: its hook stays for life."""

    def __init__(self) -> None:
        self._read: Files = {}
        self._named: Files = {}
        self._written: set[str] = set()

        def hear(event: str, arguments: tuple[Any, ...]) -> None:  # Python calls a method far more slowly here.
            if event in _EVENTS and isinstance(arguments[0], str | bytes | os.PathLike):
                self._hear(event, arguments)

        sys.addaudithook(hear)
        self._hear_of_missing_files()

    def _hear_of_missing_files(self) -> None:
        """As in `if os.path.exists(path)`. Python has no audit event for that."""
        real = os.stat

        @functools.wraps(real)
        def stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
            try:
                return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
            except FileNotFoundError:
                if dir_fd is None and len(self._read) < _MOST_NOTED:
                    with suppress(OSError):
                        if _is_data(name := os.path.abspath(os.fsdecode(path))):
                            self._read.setdefault(name, None)
                raise

        os.stat = stat
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            supporting.add(stat)

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        with suppress(OSError, ValueError):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if len(self._read) + len(self._written) > _MOST_NOTED or not _is_data(path):
                return
            if event == "open" and arguments[2] & os.O_ACCMODE != os.O_RDONLY:
                self._written.update((path, os.path.dirname(path)))
            elif path not in self._read and not _is_importing(event):
                self._read[path] = file_state(path)

    def note_paths(self, values: Iterable[object], *, of_any_kind: bool = False) -> None:
        """Count the models and tables that these values name as read, because native code may have read them."""
        read, self._read = self._read, {}  # Without our own listings
        self._named = files_named(values, of_any_kind=of_any_kind) | self._named
        self._read = read

    def clear(self) -> None:
        self._read, self._named, self._written = {}, {}, set()

    def take(self) -> Files:
        """What was read since the last `clear`, without what this process writes.

        A named file that lies beside such a one, and is of its kind, is taken for the output of another copy.
        """
        written = self._written | open_for_writing()
        outputs = set(map(_folder_and_kind, written))
        files = {path: state for path, state in self._named.items() if _folder_and_kind(path) not in outputs}
        files |= {path: state for path, state in self._read.items() if path not in written}
        made = [path for path, state in files.items() if state is None and file_state(path)]  # Such as folders
        for path in made:
            del files[path]
        self.clear()
        return files

    @contextmanager
    def apart(self, files: Files) -> Iterator[None]:
        """Add what is read meanwhile to `files`."""
        outer = self._read, self._named, self._written
        self.clear()
        try:
            yield
        finally:
            files |= self.take() | files
            self._read, self._named, self._written = outer


def _folder_and_kind(path: str) -> tuple[str, str]:
    suffix = os.path.splitext(path)[1]
    return (os.path.dirname(path), suffix) if suffix in _READ_NATIVELY else (path, "")


def files_named(values: Iterable[object], *, of_any_kind: bool) -> Files:
    """The models and tables that these values name, or whose folders they name. Other files too if `of_any_kind`."""
    return {path: file_state(path) for path in _paths_among(values, of_any_kind)}


def have_changed(files: Files) -> bool:
    return any(file_state(path) != state for path, state in files.items())


def _is_data(path: str) -> bool:
    is_system = path.startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")
    return not (is_system or path.endswith((".py", ".pyc", ".lock")) or "__pycache__" in path or is_library("", path))


def _is_importing(event: str) -> bool:
    """Python lists the folders of its path, to find modules and the metadata of packages."""
    return event != "open" and "importlib" in sys._getframe(3).f_code.co_filename


def _paths_among(values: Iterable[object], of_any_kind: bool) -> Iterator[str]:
    for value in values:
        if issubclass(type(value), str | PurePath) and 0 < len(name := str(value)) < _LONGEST_PATH and "\n" not in name:
            with suppress(OSError, ValueError):
                path = os.path.abspath(name)
                if os.path.isdir(path):
                    with os.scandir(path) as entries:
                        listed = [each.path for each in itertools.islice(entries, _MOST_ENTRIES)]
                    yield from (each for each in listed if each.endswith(_READ_NATIVELY))
                elif _is_data(path) and (path.endswith(_READ_NATIVELY) or (of_any_kind and os.path.isfile(path))):
                    yield path


def open_for_writing() -> set[str]:
    """The paths of this process's descriptors, without devices such as GPUs."""
    paths = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.lstat(f"/proc/self/fd/{fd}").st_mode & 0o200:
                paths.add(os.readlink(f"/proc/self/fd/{fd}"))
    return {path for path in paths if not path.startswith(("/dev/nvidia", "/dev/dri", "/dev/kfd", "anon_inode"))}
