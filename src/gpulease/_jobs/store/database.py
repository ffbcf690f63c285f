"""The SQLite file of a list of jobs. Commands and the engine talk only through it, so its version is their protocol.

It has a rollback journal, not WAL, which needs shared memory that NFS does not give, and disk space even to read.
Where the file system has no locks, SQLite takes none, and the folder's lock file guards each use. SQLite's own
`unix-dotfile` does not say whose its lock is, and in older versions never rolls back a killed writer's changes.

A queue must be able to cancel jobs on a full disk. So its journal stays, as large as the file, and the file holds a
reserve: a note of zeros, whose pages such a change may have. A copy-on-write file system, such as ZFS or Btrfs,
does not keep that room for it.

In a queue's folder this is the record of the jobs, with their environments, so only its owner may read it. In a run's
folder it shows the latest run, and the journal is the record.
"""

import errno
import json
import os
import signal
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from gpulease._host import file_locks
from gpulease._model.errors import GPULeaseError, InputError

FILE = "jobs.sqlite"
LOCK_FILE = "lock"  # Its byte 1 is `COMMANDS_BYTE`, which running commands share.
OWNER_BYTE = 0  # Held by the run or queue that has the folder
_DATABASE_BYTE = 2  # Held while the database is in use, where SQLite cannot lock it
WAITER_BYTE = 3  # Shared by all that run `gpulease wait`
RESTARTABLE_BYTE = 4  # Taken before the first. The queues of earlier versions lack it.
FIRST_JOB_BYTE = 100  # From here on, one for each job, which it holds while it runs `gpulease wait`
ON_END_BYTE = 1 << 40  # From here on, one for each command of --on-end, which is held while it runs
AMONG = "IN (SELECT value FROM json_each(?))"  # Takes a JSON list, which unlike a list of parameters has no limit
UNFINISHED = "state IN ('waiting', 'running')"
APPLICATION = 0x47504C51
VERSION = 1
PATIENCE = 60  # Seconds, with another process's lock
_RESERVE = "reserve"
_LEAST_RESERVE = 256 << 10
T = TypeVar("T")
_IF_BUSY = "A gpulease command that was suspended may hold it: let that go on, or end it."
_IF_FULL = "Its disk may be full: make room, and try again."
_SCHEMA = f"""
    PRAGMA application_id = {APPLICATION};
    PRAGMA user_version = {VERSION};
    CREATE TABLE notes (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE contexts (id INTEGER PRIMARY KEY AUTOINCREMENT, value TEXT UNIQUE NOT NULL);
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,  -- Below 0 for a point in a script's order
        state TEXT NOT NULL,
        name TEXT NOT NULL,
        command TEXT NOT NULL,
        priority INTEGER NOT NULL,
        log TEXT NOT NULL,
        submitted REAL NOT NULL,
        context INTEGER,
        details TEXT NOT NULL,
        kind TEXT NOT NULL,  -- The same for jobs that ask for the same
        is_needed INTEGER NOT NULL,  -- If not, its failure holds up nothing.
        is_ready INTEGER NOT NULL,  -- It waits, and for no other job.
        is_holding INTEGER NOT NULL DEFAULT 0,  -- Its processes are there, though it may be cancelled.
        round INTEGER NOT NULL DEFAULT 0,  -- Of `gpulease retry`
        tries INTEGER NOT NULL DEFAULT 0,
        started REAL,
        ended REAL,
        gpus TEXT NOT NULL DEFAULT '[]',
        reason TEXT NOT NULL DEFAULT ''
    );
    CREATE INDEX by_state ON jobs (state);
    CREATE INDEX ready ON jobs (kind, priority DESC, id) WHERE is_ready;
    CREATE INDEX holding ON jobs (id) WHERE is_holding;
    CREATE TABLE follows (earlier INTEGER, job INTEGER, bar INTEGER NOT NULL, PRIMARY KEY (earlier, job)) WITHOUT ROWID;
    CREATE INDEX bars ON follows (job, bar);
    -- For the engine to act on
    CREATE TABLE changes (serial INTEGER PRIMARY KEY AUTOINCREMENT, job INTEGER);
    CREATE TABLE history (time REAL NOT NULL, record TEXT NOT NULL)
"""


def is_locked(folder: Path, byte: int = OWNER_BYTE) -> bool:
    return file_locks.is_locked(folder / LOCK_FILE, byte)


def _journal_size(file_size: int) -> int:
    return file_size + file_size // 16 + 2 * _LEAST_RESERVE


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class StorageError(GPULeaseError):
    """The file cannot be read or written just now. Nothing of the failed change is stored."""


class BusyError(StorageError):
    """Another process has it locked."""


class Database:
    def __init__(self, folder: Path, *, durable: bool = True) -> None:
        self.folder = folder
        self._path = folder / FILE
        self._is_locked = False
        with self._explained():
            self._needs_lock = file_locks.uses_markers(folder / LOCK_FILE)
            if not self._path.exists():  # Closing a file would drop this process's locks on it.
                os.close(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600))
            uri = self._path.absolute().as_uri() + ("?vfs=unix-none" if self._needs_lock else "")
            self._connection = sqlite3.connect(uri, uri=True, timeout=PATIENCE, isolation_level=None)
        self.rows(f"PRAGMA journal_mode = {'PERSIST' if durable else 'TRUNCATE'}")
        self.rows(f"PRAGMA synchronous = {'FULL' if durable else 'OFF'}")
        if self._format() == (0, 0):
            with self.transaction():
                if self._format() == (0, 0):  # Another process may have been quicker.
                    for statement in _SCHEMA.split(";\n"):
                        self.rows(statement)
        application, version = self._format()
        if application != APPLICATION:
            raise InputError(f"{self._path} is not gpulease's. Move it away.")
        if version != VERSION:
            raise InputError(
                f"{self._path} has format version {version}, and this gpulease reads version {VERSION}. "
                "Upgrade gpulease."
            )

    def rows(self, query: str, *values: object) -> list[Any]:
        """Return all rows at once, so that a slow reader holds no lock."""
        with self._explained(), self._lock():
            return self._connection.execute(query, values).fetchall()

    def value(self, query: str, *values: object) -> Any:
        return next((row[0] for row in self.rows(query, *values)), None)

    def many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self._explained(), self._lock():
            self._connection.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        with self._lock():
            self.rows("BEGIN IMMEDIATE")
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])  # Ctrl-Z would hold up everyone else.
            try:
                yield
                self.rows("COMMIT")
            finally:
                try:
                    with self._explained():
                        self._connection.rollback()
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def even_if_full(self, change: Callable[[], T]) -> T:
        """Make a change in one transaction. If there is no room for it, make it again, in place of the reserve."""
        try:
            with self.transaction():
                return change()
        except BusyError:
            raise
        except StorageError:
            with self.transaction():
                self.rows("DELETE FROM notes WHERE name = ?", _RESERVE)
                return change()

    def keep_reserve(self) -> None:
        """Fit the reserve and the journal to the file. Call it in a transaction that adds rows, after those."""
        reserve = self.value("SELECT length(value) FROM notes WHERE name = ?", _RESERVE) or 0
        wanted = _LEAST_RESERVE + (self._size("page_count - freelist_count") - reserve) // 4
        if not wanted <= reserve <= 4 * wanted:
            self.rows("REPLACE INTO notes VALUES (?, zeroblob(?))", _RESERVE, wanted * 3 // 2)
        size = self._size("page_count")
        with self._explained(), open(f"{self._path}-journal", "ab", opener=_private) as journal:
            if journal.tell() < size + size // 100 + _LEAST_RESERVE:
                os.posix_fallocate(journal.fileno(), 0, _journal_size(size))

    def shrink(self) -> None:
        """Give the disk back the room of deleted rows, if that is most of the file."""
        if self._size("freelist_count") < 4 * _LEAST_RESERVE + self._size("page_count") // 2:
            return
        with self.transaction():
            self.keep_reserve()
        self.rows(f"PRAGMA journal_size_limit = {_journal_size(self._size('page_count - freelist_count'))}")
        self.rows("VACUUM")

    def set_patience(self, seconds: float) -> None:
        """Wait only so long for another process's lock."""
        self.rows(f"PRAGMA busy_timeout = {round(seconds * 1000)}")

    def note(self, name: str, default: Any = None) -> Any:
        """Return a note's value. A note that was set to None counts as missing."""
        stored = self.value("SELECT value FROM notes WHERE name = ? AND value != 'null'", name)
        return default if stored is None else json.loads(stored)

    def set_note(self, name: str, value: object) -> None:
        self.rows("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def others_changes(self) -> int:
        """Return a number that changes whenever another process has written."""
        return int(self.value("PRAGMA data_version"))

    def close(self) -> None:
        self._connection.close()

    def _size(self, pages: str) -> int:
        tables = "pragma_page_size, pragma_page_count, pragma_freelist_count"
        return int(self.value(f"SELECT page_size * ({pages}) FROM {tables}"))

    def _format(self) -> tuple[int, int]:
        application, version = self.rows("SELECT * FROM pragma_application_id, pragma_user_version")[0]
        return application, version

    def _lock(self) -> ExitStack:
        """Take the lock that stands in for SQLite's, if one is needed. Leaving the returned context releases it."""
        if not self._needs_lock or self._is_locked:
            return ExitStack()
        with self._explained(), ExitStack() as stack:
            stack.enter_context(file_locks.hold_lock(self.folder / LOCK_FILE, _DATABASE_BYTE, patience=PATIENCE))
            stack.enter_context(open(self._path, "r+b"))  # NFS drops its stale cache on open, and writes back on close.
            self._is_locked = True
            stack.callback(setattr, self, "_is_locked", False)
            return stack.pop_all()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise BusyError(f"Cannot use {self._path}: database is locked. {_IF_BUSY}") from None
        except OSError as error:
            remedy = f" {_IF_FULL}" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
            raise StorageError(f"Cannot use {self._path}: {error.strerror}.{remedy}") from None
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise BusyError(f"Cannot use {self._path}: {error}. {_IF_BUSY}") from None
            remedy = _IF_FULL if os.access(self._path, os.R_OK | os.W_OK) else "It is gone, or you may not write to it."
            raise StorageError(f"Cannot use {self._path}: {error}. {remedy}") from None
        except sqlite3.DatabaseError as error:
            if type(error) is not sqlite3.DatabaseError:
                raise
            raise InputError(f"{self._path} is damaged ({error}), and was left as it is. Move it away.") from None
