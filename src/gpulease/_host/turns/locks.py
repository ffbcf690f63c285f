"""Locks that keep all gpulease workers of one host, whoever runs them, off each other's GPUs.

They are byte-range locks on a file that every user may write to. The kernel drops them when the last
process that holds the descriptor is gone, so none goes stale, and the default file, /dev/full, is on
every Linux host and is shared even by jobs that have a private /tmp. Apptainer's --contain leaves it
out but passes the host's /dev/zero in, so that stands in for it. Under gVisor neither takes locks, so a
file in /tmp does.

Only these locks keep two runs off one GPU, so runs that disagree on turns never book one twice. Containers have a
/dev of their own, and need one file that is mounted into all.

A queued job has the same locks on /dev/null too, as its standard input: Python's subprocess closes all above 2.
"""

import errno
import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from gpulease._host.file_locks import EXCLUSIVE, SHARED, UNLOCKED, is_locked_by_another, set_lock
from gpulease._model.errors import InputError
from gpulease._model.lease import MAILBOX_VARIABLE, lease_in
from gpulease._model.settings import Settings

_SPARE_DEVICE = "/dev/zero"
_SPARE_FILE = "/tmp/gpulease.lock"
_NO_DEFAULT_FILE = (
    "There is no /dev/full here, so gpulease takes turns only with runs in containers like this one. It notices the "
    "host's other runs only once they use a GPU. Bind /dev/full in, as with apptainer --bind /dev/full."
)


@lru_cache(maxsize=8192)
def _offset(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


def limits_of_locks(path: str) -> list[str]:
    """Return a warning if the locks in this file will not be the whole host's."""
    return [_NO_DEFAULT_FILE] if path == Settings.lock_file and not os.path.exists(path) else []


def _open(path: str) -> int:
    """Open the lock file, or what stands in for a default one that is missing or takes no locks."""
    fd = os.open(_SPARE_DEVICE if limits_of_locks(path) else path, os.O_RDWR)
    try:
        set_lock(fd, _offset("trial"), SHARED)
    except OSError as error:
        os.close(fd)
        if error.errno != errno.ENOLCK or path != Settings.lock_file:
            raise
        with suppress(FileExistsError):
            Path(_SPARE_FILE).touch(exist_ok=False)
            os.chmod(_SPARE_FILE, 0o666)
        return os.open(_SPARE_FILE, os.O_RDWR | os.O_NOFOLLOW)
    return fd


class HostLocks:
    """Two locks for each GPU: a claim, while a task has it, and a mark, while idle processes may have it open."""

    def __init__(self, path: str, cluster: str, environ: Mapping[str, str] = os.environ) -> None:
        """Open the lock file. Under a lease, the locks exclude only the other runs under that lease."""
        try:
            self.fd = _open(path)
        except OSError as error:
            raise InputError(
                f"Cannot use the lock file {path}: {error.strerror}. "
                "Set gpulease.lock-file to an existing file that all users of this host may write to."
            ) from None
        self._path = path
        self._null = os.open(os.devnull, os.O_RDONLY)
        self._cluster = cluster
        status = os.fstat(self.fd)
        self.scope = f"{status.st_dev}-{status.st_ino}"  # The same for all who share these locks
        self._claims: set[str] = set()
        self.within = lease_in(environ)
        self._leased = tuple(gpu.uuid for gpu in self.within.gpus) if self.within else ()
        if self.within and self._leased:  # Only the mailbox tells leases of different clusters apart.
            self.scope += f"-{_offset(f'{self.within.id} {environ.get(MAILBOX_VARIABLE)}'):x}"

    def is_ours(self, uuid: str) -> bool:
        return uuid in self._claims

    def claim(self, uuid: str) -> bool:
        if uuid in self._claims:
            return True
        # The cluster's tag comes first and goes last, so that our own workers never take us for strangers.
        self._set(f"{uuid} {self._cluster}", SHARED)
        if self._set(uuid, EXCLUSIVE):
            self._set(f"{uuid} warm", SHARED)
            self._claims.add(uuid)
            return True
        self._set(f"{uuid} {self._cluster}", UNLOCKED)
        return False

    def release(self, uuid: str) -> None:
        """Give up the claim, but keep the mark."""
        self._claims.discard(uuid)
        self._set(uuid, UNLOCKED)
        self._set(f"{uuid} {self._cluster}", UNLOCKED)

    def unmark(self, uuid: str) -> None:
        self._set(f"{uuid} warm", UNLOCKED)

    def claimed_by_another(self, uuid: str) -> bool:
        """Return whether anyone else has the claim, be it a worker of our own cluster."""
        return self._held_by_another(uuid)

    def claimed_by_another_run(self, uuid: str) -> bool:
        return self._held_by_another(uuid) and not self._held_by_another(f"{uuid} {self._cluster}")

    def marked_by_another(self, uuid: str) -> bool:
        return self._held_by_another(f"{uuid} warm")

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._null)

    def _offset(self, name: str) -> int:
        return _offset(f"{name} {self.scope}" if name.startswith(self._leased) else name)

    def _set(self, name: str, kind: int) -> bool:
        return set_lock(self.fd, self._offset(name), kind)

    def _held_by_another(self, name: str) -> bool:
        offset = self._offset(name)
        with suppress(OSError):  # Under gVisor it takes no locks.
            if is_locked_by_another(self._null, offset):
                return True
        return is_locked_by_another(self.fd, offset)


class QueueLocks(HostLocks):
    """The locks of a queue, which hands each claim over to its job. So that lasts as long as the job, and no longer.

    Jobs that share a GPU share its claim. Nobody else joins them, because a first claim must be exclusive.
    """

    def __init__(self, path: str, cluster: str, environ: Mapping[str, str] = os.environ) -> None:
        super().__init__(path, cluster, environ)
        self.tries: dict[int, Collection[str]] = {}  # The GPUs of those that the queue has booked, by tag

    def is_ours(self, uuid: str) -> bool:
        return uuid in self._claims or self._is_with_a_job(uuid)

    def claim(self, uuid: str) -> bool:
        if uuid in self._claims:
            return True
        # In this order, so that the claim cannot lapse in between if that job ends.
        if not (self._set(uuid, EXCLUSIVE) or (self._set(uuid, SHARED) and self._is_with_a_job(uuid))):
            self._set(uuid, UNLOCKED)
            return False
        self._set(f"{uuid} warm", SHARED)
        self._claims.add(uuid)
        return True

    def hand_over(self, tag: int, gpus: Collection[str]) -> tuple[int, int]:
        """Move the claims on these GPUs to two new descriptors, of the lock file and of /dev/null, and return those."""
        for uuid in gpus:
            self._set(uuid, SHARED)
        fds = self.share(gpus, f"try {tag}")
        self.tries[tag] = gpus
        for uuid in gpus:
            self.release(uuid)
            self.unmark(uuid)
        return fds

    def share(self, gpus: Collection[str], *others: str) -> tuple[int, int]:
        """Return two new descriptors that keep other runs off these GPUs, and have the `others` locked too."""
        fds = _open(self._path), os.open(os.devnull, os.O_RDWR)
        for fd in fds:
            for name in (*gpus, *(f"{uuid} warm" for uuid in gpus), *others):
                with suppress(OSError):
                    set_lock(fd, self._offset(name), SHARED)
        return fds

    def is_alive(self, tag: int) -> bool:
        """Return whether any process of this try has its locks."""
        return self._held_by_another(f"try {tag}")

    def _held_by_another(self, name: str) -> bool:
        return not self._is_with_a_job(name.partition(" ")[0]) and super()._held_by_another(name)

    def _is_with_a_job(self, uuid: str) -> bool:
        return any(self.is_alive(tag) for tag, gpus in self.tries.items() if uuid in gpus)
