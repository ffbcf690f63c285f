"""Writing a command's log, on a disk that may fail."""

import ctypes
import errno
import os
from contextlib import suppress

from gpulease._model.errors import GPULeaseError
from gpulease._model.text import plural

NEXT_TRY = b"\n--- gpulease: next try ---\n"
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_MOST_HELD_BACK = 16 << 20
_ROOM_FOR_NOTE = 4096
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_fallocate = ctypes.CDLL(None).fallocate


class LogFullError(GPULeaseError):
    """The disk has no room for a command's log."""

    __module__ = "gpulease"


def open_log(path: str) -> int:
    """Open a log to append to. Its folder is made again if it was removed, but not the one above."""
    with suppress(FileExistsError):
        if not os.path.isdir(folder := os.path.dirname(path) or "."):
            os.mkdir(folder, 0o700)
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def reserve_room(fd: int) -> None:
    """Give an empty log its first block, so that it can say what it has lost. Not every file system can."""
    _fallocate(fd, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(_ROOM_FOR_NOTE))


def add_to_log(path: str, line: str) -> None:
    """Append a line of its own to a log. One that is full or gone is reported by its command."""
    with suppress(OSError), open(os.open(path, os.O_RDWR | os.O_APPEND), "r+b") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 1))
        start = "" if log.read(1) in (b"", b"\n") else "\n"
        log.write(f"{start}{line}\n".encode(errors="replace"))


class Log:
    """A log that its command cannot do without: a write that fails is an error."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        self._path = path
        self._fd = fd
        self._unwritten = bytearray()

    def separate_from_earlier_try(self) -> None:
        with suppress(OSError):
            if os.fstat(self._fd).st_size if self._fd else os.path.getsize(self._path):
                self._unwritten += NEXT_TRY

    def write(self, data: bytes) -> None:
        self._unwritten += data
        try:
            self._flush()
        except OSError as error:
            kind = LogFullError if error.errno in DISK_FULL else GPULeaseError
            raise kind(f"Cannot write the log {self._path}: {error.strerror}. The command was stopped.") from None

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _flush(self) -> None:
        if self._fd is None:
            self._fd = open_log(self._path)
        while self._unwritten:
            del self._unwritten[: os.write(self._fd, self._unwritten)]


class LossyLog(Log):
    """A log that never stops its command. A full disk costs lines, and other errors only delay them for a while."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        super().__init__(path, fd)
        self.lost = 0  # Lines, in all
        self._gap = 0  # Those that the log does not mention yet
        self._cause = ""

    @property
    def is_behind(self) -> bool:
        """Return whether to call `write` again soon, even with no data."""
        return bool(self._gap or self._unwritten)

    def write(self, data: bytes) -> None:
        self._unwritten += data
        try:
            self._reopen_if_removed()
            self._note_gap()
            self._flush()
        except OSError as error:
            self._cause = error.strerror or ""
            if error.errno in DISK_FULL or len(self._unwritten) > _MOST_HELD_BACK:
                self._drop()

    def close(self) -> None:
        """Close the log. If there is no room to say that lines were lost, that takes the place of the last ones."""
        self.write(b"")
        self._drop()
        with suppress(OSError):
            if self._gap:
                with open(self._path, "r+b", buffering=0) as log:
                    note = self._note(f"at least {plural(self._gap, 'line')}")
                    log.seek(max(0, log.seek(0, os.SEEK_END) - len(note)))
                    log.write(note)
        with suppress(OSError):
            super().close()

    def describe_loss(self) -> str:
        """Say what was lost, in words that can follow the command's name."""
        return f"lost {plural(self.lost, 'line')} of its log: {self._cause}." if self.lost else ""

    def _reopen_if_removed(self) -> None:
        """Let go of a log that was removed to make room."""
        if self._fd is not None and not os.fstat(self._fd).st_nlink:
            super().close()

    def _note_gap(self) -> None:
        if not self._gap:
            return
        if self._fd is None:
            self._fd = open_log(self._path)
        note = self._note(plural(self._gap, "line"))
        if os.write(self._fd, note) < len(note):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._gap = 0

    def _note(self, amount: str) -> bytes:
        return f"\ngpulease: the log has lost {amount} here: {self._cause}.\n".encode()

    def _drop(self) -> None:
        lines = self._unwritten.count(b"\n") or int(bool(self._unwritten) and not self._gap)
        self._gap += lines
        self.lost += lines
        self._unwritten.clear()
