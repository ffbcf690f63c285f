"""The files of the user's own modules, which may be edited while processes that have imported them stay warm."""

import os
import pickle
import sys
import sysconfig
import time
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})

_State = tuple[int, int]  # When a file last changed, and its size

edited: list[str] = []  # Files that `load_checked` found to differ from what was submitted


def is_library(module_name: str, path: str) -> bool:
    ours = module_name.partition(".")[0] in ("gpulease", "dask", "distributed")  # Wherever they are installed
    return ours or path.startswith(_LIBRARIES) or "-packages/" in path


def users_file(module_name: str) -> str | None:
    """The file of an imported module, unless it is a library's."""
    if module_name == "__main__":
        return None
    try:  # Plain getattr would make a lazy module load.
        path = object.__getattribute__(sys.modules[module_name], "__dict__")["__file__"]
    except (AttributeError, KeyError):
        return None
    return path if isinstance(path, str) and not is_library(module_name, path) else None


def _state(path: str) -> _State | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ctime_ns, found.st_size


def checksum(module_name: str) -> int | None:
    path = users_file(module_name)
    return _checksum(path, _state(path)) if path else None


@lru_cache(maxsize=256)
def _checksum(path: str, _: _State | None) -> int | None:
    with suppress(OSError):
        return zlib.crc32(Path(path).read_bytes())
    return None


def load_checked(packed: bytes, checksums: Mapping[str, int]) -> Any:
    """Unpickle a function, and note which of its modules are not as they were when it was pickled."""
    function = pickle.loads(packed)
    edited.extend(users_file(name) or name for name, then in checksums.items() if checksum(name) not in (None, then))
    return function


class Imports:
    """What this process has imported of the user's code."""

    def __init__(self, ignored: Iterable[str] = ()) -> None:
        self._seen = set(ignored)
        self._count = len(self._seen)
        self._files: dict[str, _State | None] = {}
        self._current_for = -1  # The latest submission that was made before we last found nothing edited
        self._noted_at = time.time_ns()
        self._doubtful = False

    def edits(self) -> list[tuple[str, _State | None]]:
        """The files that have changed since they were first noted, with their present state."""
        self._note()
        return [(path, now) for path, state in list(self._files.items()) if (now := _state(path)) != state]

    def suit(self, submission: int, latest_submission: int) -> bool:
        """Whether no file had been edited when that submission was made."""
        if submission > self._current_for:
            if self.edits() or self._doubtful:
                return False
            self._current_for = latest_submission
        return True

    def _note(self) -> None:
        began = time.time_ns()
        if len(sys.modules) != self._count:
            names = list(sys.modules)
            for path in filter(None, (users_file(name) for name in names if name not in self._seen)):
                self._files[path] = state = _state(path)
                # We cannot tell whether it changed before its import or after.
                self._doubtful |= state is not None and state[0] >= self._noted_at
            self._seen, self._count = set(names), len(names)
        self._noted_at = began
