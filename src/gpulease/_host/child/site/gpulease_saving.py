"""Saving a file or folder that a watched job is about to change, by a link or a move where that will do.

This runs in any Python from 3.8 on, so it imports next to nothing.
"""

from __future__ import annotations

import os
import stat

_LARGEST_COPY = 1 << 30  # Links and moves, on one file system, have no limit.

_lstat = os.lstat  # Before they are wrapped
_stat = os.stat
_access = os.access


def status_of(path: str) -> os.stat_result | None:
    try:
        return _lstat(path)
    except OSError:
        return None


def save(path: str, saved: str, status: os.stat_result, *, empties: bool, unlinks: bool) -> bool:
    """Put what is at `path` at `saved` too, and return whether that has worked. With `empties`, it may empty it."""
    is_plain = status.st_nlink == 1 and status.st_uid == os.geteuid() and _access(path, os.W_OK)
    try:
        if unlinks and not stat.S_ISDIR(status.st_mode):
            os.link(path, saved, follow_symlinks=False)
        elif empties and is_plain and status.st_size > 1 << 20:  # Moving it costs nothing.
            os.rename(path, saved)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
            os.chmod(path, stat.S_IMODE(status.st_mode))
    except OSError:  # Such as another file system
        pass
    if not status_of(saved):
        _copy(path, saved, status)
    return bool(status_of(saved))


def _copy(path: str, saved: str, status: os.stat_result) -> None:
    import shutil

    def copy_file(source: str, target: str) -> None:
        room = os.statvfs(os.path.dirname(target))
        if _stat(source).st_size > min(_LARGEST_COPY, room.f_bavail * room.f_frsize // 4):
            raise OSError
        shutil.copy2(source, target)

    def link_or_copy(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            copy_file(source, target)

    try:
        if stat.S_ISDIR(status.st_mode):
            shutil.copytree(path, saved + "~", symlinks=True, copy_function=link_or_copy)
        elif stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(path), saved + "~")
        else:
            copy_file(path, saved + "~")
        os.rename(saved + "~", saved)
    except OSError:
        pass
