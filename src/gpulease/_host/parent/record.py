"""The record of a try, and what its parent and an engine tell each other. The two may be of different versions.

A record is a file of JSON lines. The engine writes the first, before it forks the parent. The parent adds a line when
the command has begun and one when all has ended, and sends the same lines to each engine that connects to it.
The engine removes the file once the list of jobs has the result. Readers skip keys and events that they do not know.
"""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gpulease._host.peers import is_own
from gpulease._model.errors import InputError

FORMAT = "gpulease-try"
VERSION = 1  # Also of the orders
FOLDER = "running"  # In the queue's
LONGEST_LINE = 1 << 16
TERMINATED = "TERMINATED"  # Among the names of `StopReason`: the parent got SIGTERM.
_ROOM_FOR_EVENTS = 12 << 10


class Head(NamedTuple):
    job: int
    round: int
    submitted: float
    number: int  # Among the job's tries, from 1
    rank: int
    ranks: int
    tag: int  # Random. It names the parent's socket and a lock, and all processes of the try bear it.
    boot: str
    gpus: Sequence[str]
    fraction: int  # These two are as in `Granted`.
    gpu_memory: int
    log: str
    scratch: str  # Its folder, if it has inputs or outputs
    signal: int
    grace: float


class Began(NamedTuple):
    time: float
    pid: int  # The parent's
    pipe: int  # The inode of the command's output


class Ended(NamedTuple):
    time: float
    code: int
    reason: str = ""  # Why it failed, in words that can follow "It"
    stop: str = ""  # The name of a `StopReason`, if it was stopped
    output: str = ""  # The end of it
    out_of_memory: bool = False
    grace_ran_out: bool = False
    cpu_time: float = 0
    peak_memory: int = 0
    peak_gpu_memory: int = 0
    remarks: Sequence[str] = ()


class Order(NamedTuple):
    """An engine's message. One that stops nothing says that the engine lives, and holds the job to its memory."""

    stop: str = ""
    at_once: bool = False  # With no signal and no grace


def to_line(message: Head | Began | Ended | Order) -> bytes:
    start = {"format": FORMAT} if isinstance(message, Head) else {"event": type(message).__name__.lower()}
    return json.dumps({**start, "version": VERSION, **message._asdict()}).encode() + b"\n"


def read_order(line: bytes) -> Order:
    return Order(**_known(json.loads(line), Order._fields))


def _known(fields: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@dataclass(eq=False)
class Record:
    path: Path
    head: Head
    began: Began | None = None
    ended: Ended | None = None
    is_adopted: bool = False  # By this engine, from an earlier one

    @property
    def address(self) -> str:
        return f"\0gpulease-parent-{self.head.tag:x}"

    def create(self) -> int:
        """Write the file, with room for the parent's lines. Returns a descriptor at its head's end."""
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        line = to_line(self.head)
        with ExitStack() as undo:
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            undo.callback(self.path.unlink)
            undo.callback(os.close, fd)
            with open(fd, "wb", closefd=False) as file:
                file.write(line + b" " * _ROOM_FOR_EVENTS)
            os.lseek(fd, len(line), os.SEEK_SET)
            undo.pop_all()
        return fd

    def connect(self) -> socket.socket | None:
        """Return a connection to the parent, or None if that is gone. It does not block."""
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        if connection.connect_ex(self.address) or not is_own(connection):
            connection.close()
            return None
        return connection

    def has_parent(self) -> bool:
        if connection := self.connect():
            connection.close()
        return bool(connection)

    def take(self, line: bytes) -> None:
        """Take in a line of the parent's. One that is cut short counts for nothing."""
        with suppress(ValueError, TypeError, KeyError):
            fields = json.loads(line)
            if fields["event"] == "began":
                self.began = Began(**_known(fields, Began._fields))
            elif fields["event"] == "ended":
                self.ended = Ended(**_known(fields, Ended._fields))

    def read_again(self) -> None:
        with suppress(FileNotFoundError):
            for line in self.path.read_bytes().splitlines()[1:]:
                self.take(line)


def paths_in(queue: Path) -> list[Path]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return [queue / FOLDER / name for name in os.listdir(queue / FOLDER) if name.endswith(".json")]
    return []


def read_record(path: Path) -> Record | None:
    """Return the record, or None if it has no whole first line. Then it has no parent either."""
    try:
        first, *others = path.read_bytes().splitlines()
        fields = json.loads(first)
        version = fields["version"]
        record = Record(path, Head(**_known(fields, Head._fields))) if version == VERSION else None
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        return None
    if not record:
        raise InputError(
            f"{path} has format version {version}, and this gpulease reads version {VERSION}. Upgrade gpulease."
        )
    for line in others:
        record.take(line)
    return record
