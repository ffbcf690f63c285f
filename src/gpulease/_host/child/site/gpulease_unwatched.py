"""Telling what a program that no watch sees has done to the files that it was given, by comparing before and after.

Somebody else's edit meanwhile is taken for the program's. So only a short run's changes are ever taken back.
This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import os
import stat
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
if TYPE_CHECKING or __package__:
    from gpulease._host.child.site import gpulease_watch as watch
    from gpulease._host.child.site.gpulease_saving import status_of
else:
    import gpulease_watch as watch
    from gpulease_saving import status_of

TICK = 0.02  # Seconds by which the kernel's clock for files may be behind
_SHORT = 60  # Seconds
_MOST_KEPT = 8 << 20  # Bytes of one run's files, in memory. gzip would refuse a file that we had linked to.
_SAMPLE = 4096


def file_status(path: str) -> os.stat_result | None:
    """A folder or a device counts as no file."""
    status = status_of(path)
    return status if status and stat.S_ISREG(status.st_mode) else None


class Run:
    def __init__(self, recorder: watch.Recorder, paths: set[str], new: set[str], *, is_helper: bool) -> None:
        """Note the state of these files, and keep the content of the `new` ones, which no earlier run was given."""
        self.began = time.time()
        self.is_helper = is_helper  # A library's own, such as a tracker's, which makes none of the job's files unasked
        self._recorder = recorder
        self._before = {path: file_status(path) for path in paths}
        self._ends = {path: _ends(path, status.st_size) for path, status in self._before.items() if status}
        self._kept: dict[str, bytes] = {}
        room = _MOST_KEPT
        sizes = [(status.st_size, path) for path, status in self._before.items() if status and path in new]
        for size, path in sorted(sizes):
            room -= size
            if room >= 0 and len(content := _read(path, 0, size)) == size:
                self._kept[path] = content

    def uses(self) -> Iterator[tuple[str, str, object]]:
        """Yield the kind, path and detail of a record for each file, once it has ended."""
        if is_long := time.time() > self.began + _SHORT:
            self._kept.clear()
        after = {path: file_status(path) for path in self._before}
        gone = [path for path, status in self._before.items() if status and not after[path]]
        can_restore = all(path in self._kept or self._recorder.has_changed(path) for path in gone)
        for path, now in after.items():
            before = self._before[path]
            if _version(now) == _version(before):
                yield watch.READ, path, watch.UNSEEN
            elif before and now and self._has_grown(path, before, now):
                if not is_long:  # Undoing would cut these lines out.
                    yield watch.SHELL_APPENDED, path, before.st_size
            elif before:
                yield watch.REPLACED if now else watch.REMOVED, path, self._save(path, before)
            else:  # Undoing removes a new file, unless it may be all that is left of an old one.
                is_new = can_restore if gone else now and now.st_mtime > self.began - TICK
                yield watch.CREATED if is_new else watch.REPLACED, path, watch.UNSEEN

    def _has_grown(self, path: str, before: os.stat_result, now: os.stat_result) -> bool:
        is_longer = now.st_ino == before.st_ino and now.st_size > before.st_size > 0
        return is_longer and _ends(path, before.st_size) == self._ends[path]

    def _save(self, path: str, before: os.stat_result) -> str:
        if path not in self._kept:
            return watch.UNSEEN
        try:
            saved = f"{self._recorder.new_file()}.{watch.UNSEEN}"
            with open(saved, "wb") as file:
                file.write(self._kept[path])
            os.chmod(saved, stat.S_IMODE(before.st_mode))
            os.utime(saved, ns=(before.st_atime_ns, before.st_mtime_ns))
        except OSError:
            return watch.UNSEEN
        return os.path.basename(saved)


def _version(status: os.stat_result | None) -> tuple[int, int, int] | None:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _ends(path: str, size: int) -> bytes:
    """Return the first and last of so many bytes of a file."""
    length = min(size, _SAMPLE)
    return _read(path, 0, length) + _read(path, size - length, length)


def _read(path: str, offset: int, length: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)
    except OSError:
        return b""
