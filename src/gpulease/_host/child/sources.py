"""The files of the user's own modules, which may be edited while processes that have imported them stay warm."""

import os
import sys
import sysconfig
import time
import types
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from os import stat  # A runner replaces the one in `os`.
from pathlib import Path
from typing import Any

_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})

FileState = tuple[int, int, int]  # When a file last changed, its size and its inode

edited: list[str] = []  # Files that `note_edits` found to differ from what was submitted


def is_library(module_name: str, path: str) -> bool:
    ours = module_name.partition(".")[0] in ("gpulease", "dask", "distributed")  # Wherever they are installed
    return ours or _is_installed(path) or _is_generated(module_name, path)


def _is_installed(path: str) -> bool:
    return path.startswith(_LIBRARIES) or "-packages/" in path


def _is_generated(module_name: str, path: str) -> bool:
    """Return whether a library has written this code as it ran, as `torch.compile` and Triton do."""
    if "/torchinductor_" in path or "/.triton/" in path:
        return True
    package, dot, _ = module_name.partition(".")
    is_unimported = bool(dot) and _attribute_of(module_name, "__spec__", "") is None
    return is_unimported and _is_installed(str(_attribute_of(package, "__file__", "")))


def _attribute_of(module_name: str, name: str, default: object) -> object:
    try:  # Plain getattr would make a lazy module load.
        return object.__getattribute__(sys.modules[module_name], "__dict__")[name]
    except (AttributeError, KeyError):
        return default


def users_file(module_name: str) -> str | None:
    if module_name == "__main__":
        return None
    path = _attribute_of(module_name, "__file__", None)
    return path if isinstance(path, str) and not is_library(module_name, path) else None


def is_users(value: Any) -> bool:
    """Return True for the user's own module, class or function, and for a library's wrapper of such a function."""
    if isinstance(value, types.ModuleType):
        return bool(users_file(value.__name__))
    module = str(getattr(value, "__module__", ""))
    if type(value) is types.FunctionType and not is_library(module, value.__code__.co_filename):
        return not value.__code__.co_filename.startswith("<frozen")
    return module == "__main__" or bool(users_file(module))


def file_state(path: str) -> FileState | None:
    try:
        found = stat(path)
    except OSError:
        return None
    return found.st_ctime_ns, found.st_size, found.st_ino


def checksum(module_name: str) -> int | None:
    path = users_file(module_name)
    return _checksum(path, file_state(path)) if path else None


@lru_cache(maxsize=256)
def _checksum(path: str, _: FileState | None) -> int | None:
    with suppress(OSError):
        return zlib.crc32(Path(path).read_bytes())
    return None


def note_edits(checksums: Mapping[str, int]) -> None:
    """Note which of a function's modules are not as they were when it was pickled."""
    edited.extend(users_file(name) or name for name, then in checksums.items() if checksum(name) not in (None, then))


class Imports:
    """What this process has imported of the user's code."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        self._seen = set(ignored)
        self._files: dict[str, FileState | None] = {}
        self._current_for = -1  # The latest submission that was made before we last found nothing edited
        self._noted_at = time.time_ns()
        self._doubtful = False

    def edits(self) -> list[tuple[str, FileState | None]]:
        """Return the files that have changed since they were first noted, with their present state."""
        self._note()
        states = ((path, file_state(path)) for path in list(self._files))
        return [(path, now) for path, now in states if now != self._files[path]]

    def suit(self, submission: int, latest_submission: int) -> bool:
        """Return True if no file had been edited when that submission was made."""
        if submission > self._current_for:
            if self.edits() or self._doubtful:
                return False
            self._current_for = latest_submission
        return True

    def _note(self) -> None:
        began = time.time_ns()
        if len(sys.modules) != len(self._seen):
            names = list(sys.modules)
            for path in filter(None, (users_file(name) for name in names if name not in self._seen)):
                self._files[path] = state = file_state(path)
                # We cannot tell whether it changed before its import or after.
                self._doubtful |= state is not None and state[0] >= self._noted_at
            self._seen = set(names)
        self._noted_at = began
