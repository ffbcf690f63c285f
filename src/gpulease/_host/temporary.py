"""Temporary folders that do not pile up after kills, and marks that tell a shared folder from a namesake."""

import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpulease._host.file_locks import create_lock_file, hold_lock, is_locked

_LOCK = ".lock"
_WAS_LOCKED = ".was-locked"  # Without it, a folder that is being made would look abandoned.


class OwnFolder:
    """A new private folder, which is locked until it is closed and removed.

    If its process is killed, the next one that this user makes beside it on this host removes it.
    """

    def __init__(self, parent: str | Path, prefix: str = "gpulease-") -> None:
        # The host is in the name because, on some shared disks, a lock shows only on its own host.
        prefix += hashlib.sha256(f"{socket.gethostname()} {os.geteuid()}".encode()).hexdigest()[:6] + "-"
        for earlier in Path(parent).glob(f"{prefix}*"):
            _remove_if_abandoned(earlier)
        self.path = tempfile.mkdtemp(prefix=prefix, dir=parent)
        with ExitStack() as undo:
            undo.callback(shutil.rmtree, self.path, ignore_errors=True)
            create_lock_file(Path(self.path, _LOCK))
            undo.enter_context(hold_lock(Path(self.path, _LOCK), 0))
            Path(self.path, _WAS_LOCKED).touch()
            self._undo = undo.pop_all()

    def close(self) -> None:
        self._undo.close()

    def __enter__(self) -> str:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _remove_if_abandoned(folder: Path) -> None:
    """Remove the folder if its lock is free. A lock file that a cleaner of /tmp has taken proves nothing."""
    with suppress(OSError):
        if (folder / _WAS_LOCKED).exists() and (folder / _LOCK).exists() and not is_locked(folder / _LOCK, 0):
            shutil.rmtree(folder)


@contextmanager
def marked(folder: str) -> Iterator[str]:
    """Yield a path that only the hosts with this very folder have. If it takes no file, that is the folder itself.

    A copy under the same path does not count as shared: it would have other code, and keep the outputs.
    """
    with ExitStack() as stack:
        path = folder
        with suppress(OSError):
            path = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".gpulease-", dir=folder)).name
        yield path
