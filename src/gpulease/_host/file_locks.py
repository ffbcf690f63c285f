"""Locks on single bytes of a file, with a substitute for file systems that have no locks.

The substitute is a folder beside the file, in which each holder keeps a marker that is named after its process. To
lock, a process makes its marker, and then backs off if it sees another's. No name is used twice, so anyone may remove
the marker of a dead process. Other hosts cannot see the process, so a thread touches the marker to show that it lives.
"""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

EXCLUSIVE = fcntl.F_WRLCK
SHARED = fcntl.F_RDLCK
UNLOCKED = fcntl.F_UNLCK
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_TRIAL_BYTE = 1 << 30
_TOUCH_INTERVAL = 2
_DEAD_AFTER = 50  # Seconds without a touch. Less than any caller's long wait for a lock.


def set_lock(fd: int, byte: int, kind: int = EXCLUSIVE) -> bool:
    """Set the kernel's lock, or return False if another is in the way. It lasts while any process has `fd`."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def unlock_all(fd: int) -> None:
    with suppress(OSError):  # The file may take no locks.
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(UNLOCKED, os.SEEK_SET, 0, 0, 0))


def is_locked_by_another(fd: int, byte: int) -> bool:
    """Return whether the byte is locked through another opening of the file, even by this process."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(EXCLUSIVE, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] != UNLOCKED)


def create_lock_file(path: Path) -> None:
    """Create the file if it is missing, and its folder of markers if the file system has no locks."""
    with open(path, "ab") as file:
        try:
            set_lock(file.fileno(), _TRIAL_BYTE)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            _markers(path).mkdir(exist_ok=True)


def uses_markers(path: Path) -> bool:
    return _markers(path).is_dir()


def is_locked(path: Path, byte: int) -> bool:
    if uses_markers(path):
        return bool(_live_markers(path, byte))
    with suppress(FileNotFoundError), open(path, "rb") as file:
        return is_locked_by_another(file.fileno(), byte)
    return False


@contextmanager
def hold_lock(path: Path, byte: int, kind: int = EXCLUSIVE, *, patience: float = 0.2) -> Iterator[None]:
    """Hold the lock for the block, or raise BlockingIOError. Among markers, a shared lock waits for no other."""
    give_up = time.monotonic() + patience
    pause = 0.002
    while True:
        with ExitStack() as stack:
            if uses_markers(path):
                own = stack.enter_context(_marker(path, byte))
                is_ours = kind == SHARED or _live_markers(path, byte) == [own]
            else:
                file = stack.enter_context(open(path, "rb" if kind == SHARED else "r+b"))
                is_ours = set_lock(file.fileno(), byte, kind)
            if is_ours:
                yield
                return
        if time.monotonic() > give_up:
            raise BlockingIOError(errno.EAGAIN, "Another process has it locked")
        time.sleep(pause * os.urandom(1)[0] / 255)  # At random, or two that back off would meet again.
        pause = min(2 * pause, 0.1)


def _markers(path: Path) -> Path:
    return Path(f"{path}.holders")


@contextmanager
def _marker(path: Path, byte: int) -> Iterator[Path]:
    import threading  # Late, for the sake of `gpulease submit`

    def keep_touching() -> None:
        while not released.wait(_TOUCH_INTERVAL):
            with suppress(OSError):
                marker.touch()

    marker = _markers(path) / f"{byte}_{_host_id()}_{os.getpid()}_{_start_time(os.getpid())}_{os.urandom(4).hex()}"
    released = threading.Event()
    thread = threading.Thread(target=keep_touching, daemon=True)
    thread.start()
    try:
        marker.touch()
        yield marker
    finally:
        released.set()
        thread.join()
        marker.unlink(missing_ok=True)


def _live_markers(path: Path, byte: int) -> list[Path]:
    """Return the markers of the live holders of a byte, and remove those of dead ones."""
    live = []
    for marker in _markers(path).iterdir():
        if marker.name.startswith(f"{byte}_"):
            with suppress(FileNotFoundError):
                if _is_alive(marker):
                    live.append(marker)
                else:
                    marker.unlink()
    return live


def _is_alive(marker: Path) -> bool:
    _, host, pid, start_time, _ = marker.name.split("_")
    if host == _host_id():
        return _start_time(int(pid)) == start_time
    with open(marker, "rb") as file:  # Opening makes NFS ask its server.
        return time.time() - os.fstat(file.fileno()).st_mtime < _DEAD_AFTER


@cache
def _host_id() -> str:
    """Return an id that is the same only for processes that see each other in /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}-{os.geteuid()}"


def _start_time(pid: int) -> str | None:
    """Return when the process started, which tells it from a later one with its pid. Return None if it has ended."""
    with suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return None if fields[0] == "Z" else fields[19]
    return None
