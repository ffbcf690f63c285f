"""The journal of a run: one checksummed JSON record a line, only ever appended to.

It is not SQLite because run folders are often on network file systems, and because a damaged line here
costs that line alone. A line is the CRC-32 of a JSON object in 8 hexadecimal digits, a space, and the object. The
first is the header. The others have an `event`, and readers skip those that they do not know:

    started    `time`, `file`; optionally `run` (its id), `continued` (the first and last line of each command that has
               several) and `to_do` (each job's line, pass and program, if the script tests for files)
    succeeded  `command`, `repeat` (how many earlier jobs are equal) and `env` (a digest), which identify the job;
               `line`, `time`, `log`; optionally `pass` and its task's `key`
    failed     The same, and `reason`
    began      A try in the run's own Slurm job: `job` (those three as a list) and `run`
    undone     The earlier result of this `job` is void.
    gpu        `gpu`, as in `gpulease devices --json`
    outsider   `who` (its GPU, user and pid, as text), and as `end` when that was noted
    tried      One try, for reports, with the fields of `Try`
"""

import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpulease._model.errors import GPULeaseError, InputError

FORMAT = "gpulease-journal"
VERSION = 1
_HEADER = {"format": FORMAT, "version": VERSION}

Record = dict[str, Any]


def read_journal(path: Path) -> tuple[list[Record], int]:
    """Return the records after the header, and how many bytes of the file are whole."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return [], 0
    except OSError as error:
        raise InputError(f"Cannot read the journal {path}: {error.strerror}.") from None
    *lines, torn = data.split(b"\n")
    if _parse(torn) is not None:  # An editor dropped the final newline.
        lines.append(torn)
        torn = b""
    elif not lines and not _encode(_HEADER).startswith(torn):
        lines.append(torn)
    records = []
    for number, line in enumerate(lines, 1):
        record = _parse(line)
        if record is None and line.strip():
            raise InputError(
                f"The journal {path} is damaged at line {number}, and was left as it is. Delete that line and "
                "resume: all other results are kept, and its own command runs again."
            )
        if record is None:
            continue
        if "format" not in record:
            records.append(record)
        elif record["format"] != FORMAT or record.get("version") != VERSION:
            raise InputError(
                f"The journal {path} has format version {record.get('version')}, and this gpulease reads "
                f"version {VERSION}. Upgrade gpulease."
            )
    return records, len(data) - len(torn)


def identity_of(record: Record) -> tuple[str, int, str]:
    """Return what identifies the command that a record of success or failure is about."""
    return record["command"], record["repeat"], record.get("env", "")


def is_journal_of(path: Path, script_name: str) -> bool:
    """Return whether the journal is this script's. A damaged one counts, so that opening it says what to do."""
    try:
        with open(path, "rb") as file:
            file.readline()  # The header
            first = file.readline()
    except OSError:
        return False
    ran = (_parse(first.rstrip(b"\n")) or {}).get("file", script_name)
    return bool(first) and os.path.abspath(ran) == os.path.abspath(script_name)


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.records, self._size = read_journal(path)
        try:
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)  # It holds commands, with their secrets.
            with suppress(OSError):  # Some file systems have no modes.
                os.fchmod(self._fd, 0o600)
            os.ftruncate(self._fd, self._size)  # What a crash left half written was never recorded.
        except OSError as error:
            raise InputError(f"Cannot write the journal {path}: {error.strerror}.") from None

    def append(self, records: Iterable[Record]) -> None:
        """Append the records. They survive a crash of this process at once, and one of the host after `sync`."""
        if os.fstat(self._fd).st_size > self._size:  # Without locks, other hosts take a suspended run for dead.
            raise GPULeaseError(f"Another run has written to the journal {self._path}, so this one stops.")
        data = b"".join(map(_encode, records))
        if not self._size:
            data = _encode(_HEADER) + data
        elif os.pread(self._fd, 1, self._size - 1) != b"\n":
            data = b"\n" + data
        try:
            written = 0
            while written < len(data):
                written += os.pwrite(self._fd, data[written:], self._size + written)
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._fd, self._size)
            raise self._failure(error) from None
        self._size += len(data)

    def sync(self) -> None:
        try:
            os.fdatasync(self._fd)
        except OSError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        os.close(self._fd)

    def _failure(self, error: OSError) -> GPULeaseError:
        return GPULeaseError(
            f"Cannot write the journal {self._path}: {error.strerror}. The results recorded so far are safe. "
            "Make room, then resume."
        )


def _encode(record: Record) -> bytes:
    body = json.dumps(record, separators=(",", ":")).encode()
    return b"%08x %s\n" % (zlib.crc32(body), body)


def _parse(line: bytes) -> Record | None:
    checksum, _, body = line.rstrip(b"\r").partition(b" ")
    if not body.startswith(b"{") or checksum != b"%08x" % zlib.crc32(body):
        return None
    return json.loads(body)  # type: ignore[no-any-return]
