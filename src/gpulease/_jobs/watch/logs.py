"""The folder in which watched jobs leave their records. `gpulease_watch` has the format, and its name the version."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.site import gpulease_watch as watch

FOLDER = "watch-1"
_CHUNK = 1 << 18


class Access(NamedTuple):
    job: int
    kind: str
    time: float
    detail: str
    path: str
    is_asked: bool = False  # It has not happened: the job waits for an answer.


class JobLog:
    def __init__(self, folder: str, key: str, job: int) -> None:
        self.base = f"{folder}/{key}"
        self.job = job
        self.offset = 0  # As far as it has been judged

    @property
    def exists(self) -> bool:
        return os.path.exists(self.base + watch.LOG)

    def create(self) -> None:
        """Make it before the job does. On NFS, another host's new file may stay unseen for a minute."""
        with suppress(OSError):
            Path(self.base + watch.LOG).touch(0o600)

    def read(self, offset: int) -> tuple[list[Access], int]:
        """Return some records from this offset on, and the offset after them."""
        try:
            with open(self.base + watch.LOG, "rb", buffering=0) as file:
                whole, end, _ = os.pread(file.fileno(), _CHUNK, offset).rpartition(b"\0")
        except OSError:
            return [], offset
        found = []
        for record in whole.decode(errors="surrogateescape").split("\0") if end else ():
            with suppress(ValueError):  # Torn, as by a full disk
                kind, time, detail, path = record.split("\1", 3)
                found.append(Access(self.job, kind[-1:], int(time) / 1e9, detail, path, kind.startswith(watch.ASKING)))
        return found, offset + len(whole) + len(end)

    def __iter__(self) -> Iterator[Access]:
        offset = 0
        while (chunk := self.read(offset))[1] > offset:
            yield from chunk[0]
            offset = chunk[1]

    def note_end(self, appended: list[str]) -> None:
        with suppress(OSError), open(self.base + watch.LOG, "ab") as file:
            file.write(watch.encode(watch.ENDED, ""))
            for path in appended:
                with suppress(OSError):
                    file.write(watch.encode(watch.ENDED, path, os.path.getsize(path)))

    def add(self, kind: str, path: str, detail: str) -> None:
        with open(self.base + watch.LOG, "ab") as file:
            file.write(watch.encode(kind, path, detail))

    def copy_of(self, path: str) -> str:
        return watch.copy_of(self.base, path)

    def saved(self, name: str) -> str:
        return f"{self.base}{watch.SAVED}/{name}"

    def answer(self, text: str) -> bool:
        with suppress(OSError):
            return bool(Path(self.base + watch.ANSWER).write_text(text))
        return False

    @property
    def is_stopped(self) -> bool:
        with suppress(OSError):
            return Path(self.base + watch.ANSWER).read_text() == watch.STOP
        return False

    def drop_copies(self) -> None:
        for access in self if os.path.isdir(self.base + watch.SAVED) else ():
            if access.kind in (watch.REPLACED, watch.REMOVED, watch.REMOVED_TREE) and access.detail:
                remove(self.saved(access.detail))

    def delete(self) -> None:
        for ending in (watch.LOG, watch.SAVED, watch.ANSWER):
            remove(self.base + ending)
        self.offset = 0


def shared_watch_folder(name: str) -> str:
    """Return a folder for jobs on other hosts, which may not see that of their run or queue."""
    return os.path.abspath(f".gpulease-{FOLDER}-{name}")


def keys_in(folder: str) -> list[str]:
    with suppress(OSError):
        return sorted({stem for stem, ending in map(os.path.splitext, os.listdir(folder)) if ending})
    return []


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except IsADirectoryError:
        shutil.rmtree(path, ignore_errors=True)
    except OSError:
        pass
