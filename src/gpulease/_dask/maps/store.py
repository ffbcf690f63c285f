"""The folder of `resume`: the results of one function, each under the digest of its item.

The results are in SQLite, with a log written ahead, so that a commit needs no sync. Only one process has the folder,
which spares that log the shared memory that NFS does not give. After a kill, the latest rows are in that log.

A row of `results` has the digest of an `item`; `repeat`, which counts the earlier items that are equal; the marks of
its `files`, as JSON; the pickle of its `result`; and the id in `batches` of the files that no item of its call names.
"""

import io
import json
import os
import pickle
import sqlite3
import stat
import tempfile
import time
import types
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

from cachetools import LRUCache

from gpulease._dask.maps.identity import Identity, ItemKeys
from gpulease._dask.maps.record import FunctionRecord
from gpulease._dask.maps.stage import Ended, Receipt
from gpulease._host import file_locks
from gpulease._host.child import pickling
from gpulease._host.child.state.dependencies import Dependencies
from gpulease._host.child.state.file_marks import (
    MISSING,
    OUTPUT,
    Marks,
    changed_files,
    mark_of,
    short_name,
    state_of,
    visible,
)
from gpulease._model.errors import GPULeaseError, InputError, TransferError

RESULTS_FILE = "results.sqlite"
LOCK_FILE = "results.lock"
APPLICATION = 0x47504C52
VERSION = 1
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {APPLICATION};
    PRAGMA user_version = {VERSION};
    CREATE TABLE results (
        item BLOB NOT NULL,
        repeat INTEGER NOT NULL,
        files TEXT NOT NULL,
        result BLOB NOT NULL,
        batch INTEGER,
        PRIMARY KEY (item, repeat)
    );
    CREATE TABLE batches (id INTEGER PRIMARY KEY, files TEXT NOT NULL);
    COMMIT;
"""
_LARGEST_RESULT = 999_000_000  # SQLite's limit for a row is 10**9 bytes.
_MOST_FOLDERS = 4
_LOOK_EVERY = 1  # Seconds


class ResultStore:
    """The stored results of one map. Failures are not stored, so their items run again.

    So does an item once a file has changed that it names or that its call has read, or one is gone that its call made.
    """

    def __init__(self, folder: Path, identity: Identity) -> None:
        self._folder = folder
        self._keys = ItemKeys()
        self._look_at = 0.0
        self._verdicts: LRUCache[int, bool] = LRUCache(1024)  # On the files of batches
        # Items may be names in a folder that the function knows.
        self._roots = ["", *[each for each in dict.fromkeys(identity.texts) if os.path.isdir(each)][:_MOST_FOLDERS]]
        with ExitStack() as self._stack, self._explained():
            self._results = self._open()
            has_results = bool(self._results.execute("SELECT 1 FROM results").fetchone())
            self._function = FunctionRecord(folder, identity, has_results=has_results)
            # A temporary file, so that memory does not grow with the items
            self._seen = self._stack.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
            self._seen.executescript(
                "PRAGMA journal_mode = OFF; CREATE TABLE seen (item BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID"
            )
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        with self._stack, suppress(GPULeaseError):
            self._function.forget_own_outputs()

    def look_up(self, arguments: object, index: int) -> tuple[Receipt, tuple[Any, int] | None]:
        """Return the next item's receipt, and its result with that one's size if it is stored and still holds."""
        item, texts = self._keys.of(arguments, index)
        named = {name: state.st_ctime_ns for name, state in self._files_among(texts).items()}
        try:
            receipt = Receipt(item, self._count(item), texts, named)
            query = "SELECT files, batch, result FROM results WHERE item = ? AND repeat = ?"
            row = self._results.execute(query, receipt[:2]).fetchone()
        except sqlite3.Error as error:
            raise self._failure(error) from None
        if row and self._is_current(named.keys(), row[0], row[1]):
            with suppress(Exception):  # Its class may be gone. Then it is computed again.
                return receipt, (pickle.loads(row[2]), len(row[2]))
        return receipt, None

    def _is_current(self, named: Set[str], files: str, of_batch: int | None) -> bool:
        marks = json.loads(files) if files else {}
        if not named <= marks.keys() or changed_files(marks):
            return False
        if not all(mark[0] == MISSING[0] or state_of(name) for name, mark in marks.items()):
            return False
        if of_batch and of_batch not in self._verdicts:  # Some of those files may be of items that were dropped.
            with self._explained():
                (shared,) = self._results.execute("SELECT files FROM batches WHERE id = ?", [of_batch]).fetchone()
            marks = json.loads(shared)
            has_outputs = all(state_of(name) for name, mark in marks.items() if mark[0] == OUTPUT[0])
            self._verdicts[of_batch] = has_outputs and not changed_files(marks)
        return not of_batch or self._verdicts[of_batch]

    def _count(self, item: bytes) -> int:
        if self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?, 0)", [item]).rowcount:
            return 0
        self._seen.execute("UPDATE seen SET count = count + 1 WHERE item = ?", [item])
        return int(self._seen.execute("SELECT count FROM seen WHERE item = ?", [item]).fetchone()[0])

    def save(self, results: Sequence[Ended]) -> None:
        if not results:
            return
        if time.monotonic() >= self._look_at:
            self._function.forget_own_outputs()
            self._look_at = time.monotonic() + _LOOK_EVERY
        calls: dict[int, list[Ended]] = {}
        for each in results:
            calls.setdefault(id(each.item.reads[-1]) if each.item.reads else 0, []).append(each)
        with self._explained(), self._results:
            rows = [row for call in calls.values() for row in self._rows_of(call)]
            self._results.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?)", rows)

    def _rows_of(self, call: list[Ended]) -> list[tuple[object, ...]]:
        """Return the rows of results that have read the same. A file that an item names counts for that item alone."""
        shared = visible(call[0].item.reads[-1]) if len(call) > 1 and call[0].item.reads else {}
        unclaimed = dict(shared)
        rows = []
        for item, value, *_ in call:
            assert item.receipt
            marks: Marks = {}
            for reads in item.reads[:-1] if len(call) > 1 else item.reads:
                marks |= visible(reads)
            for name, state in self._files_among(item.receipt.texts).items():
                # If no read of it was seen, native code may have read it, or the call may have written it.
                is_input = item.receipt.changed_at.get(name) == state.st_ctime_ns
                marks[name] = marks.get(name) or shared.get(name) or (mark_of(name, state) if is_input else OUTPUT)
                unclaimed.pop(name, None)
            if isinstance(value, str | PurePath) and _regular_file(str(value)):
                marks.setdefault(short_name(os.path.abspath(value)), OUTPUT)
            rows.append((*item.receipt[:2], json.dumps(marks) if marks else "", _pickled(value)))
        query = "INSERT INTO batches (files) VALUES (?)"
        of_batch = self._results.execute(query, [json.dumps(unclaimed)]).lastrowid if unclaimed else None
        return [(*row, of_batch) for row in rows]

    def note(self, dependencies: Dependencies) -> None:
        self._function.add(dependencies)

    def _files_among(self, texts: Iterable[str]) -> dict[str, os.stat_result]:
        names = (os.path.join(root, text) if root else text for text in texts for root in self._roots)
        return {short_name(os.path.abspath(name)): state for name in names if (state := _regular_file(name))}

    # Opening

    def _open(self) -> sqlite3.Connection:
        folder = self._folder
        path = folder / RESULTS_FILE
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for each in (path, folder / LOCK_FILE):
            if not each.exists():  # Closing a file would drop this process's locks on it.
                os.close(os.open(each, os.O_WRONLY | os.O_CREAT, 0o600))
        self._check_owner(path)
        file_locks.create_lock_file(folder / LOCK_FILE)
        try:
            self._stack.enter_context(file_locks.hold_lock(folder / LOCK_FILE, 0))
        except BlockingIOError:
            raise InputError(
                f"Another map is using {folder}. Let that end, or close its iterator, or name another folder."
            ) from None
        with suppress(OSError):  # Some file systems have no modes.
            path.chmod(0o600)
        uri = path.as_uri() + ("?vfs=unix-none" if file_locks.uses_markers(folder / LOCK_FILE) else "")
        results = self._stack.enter_context(closing(sqlite3.connect(uri, uri=True, check_same_thread=False)))
        results.execute("PRAGMA locking_mode = EXCLUSIVE")
        kind, version = (results.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version"))
        is_new = not results.execute("SELECT * FROM sqlite_master").fetchone()
        if not is_new and kind != APPLICATION:
            raise InputError(f"{path} is not gpulease's, and was left as it is. Name another folder for resume.")
        if not is_new and version != VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade gpulease, or name another folder.")
        results.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + (_SCHEMA if is_new else ""))
        return results

    def _check_owner(self, path: Path) -> None:
        """Refuse another user's pickles, which could run anything. Some file systems show all files as another's."""
        owner = path.stat().st_uid
        if owner != os.geteuid():
            with tempfile.TemporaryFile(dir=self._folder) as ours:
                if owner != os.fstat(ours.fileno()).st_uid:
                    raise InputError(f"{path} belongs to another user. Name a folder of your own for resume.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> GPULeaseError:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            path = self._folder / RESULTS_FILE
            return InputError(f"{path} is damaged, and was left as it is. Restore it, or name another folder.")
        if isinstance(error, FileExistsError | NotADirectoryError | PermissionError):
            return InputError(
                f"resume cannot use {self._folder}: {error.strerror}. Name a folder that you can write to."
            )
        return GPULeaseError(
            f"Cannot store results in {self._folder}: {getattr(error, 'strerror', error)}. Those stored so far are "
            "safe. Make room there and in the folder for temporary files, and run it again."
        )


class _ResultPickler(pickling.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle the script's classes by name. By value, the next run would get classes that are not its own."""
        if issubclass(type(value), type | types.FunctionType) and pickling.named_as(value) is value:
            return NotImplemented
        return super().reducer_override(value)


def _pickled(result: object) -> memoryview:
    stream = io.BytesIO()
    try:
        _ResultPickler(stream, protocol=5).dump(result)
    except Exception as error:
        raise TransferError(f"resume cannot pickle a result: {error!r}. Return plain data.") from error
    if stream.tell() > _LARGEST_RESULT:
        raise InputError("A result is larger than resume's limit of 999 MB. Save it to a file, and return the path.")
    return stream.getbuffer()


def _regular_file(name: str) -> os.stat_result | None:
    state = state_of(name)
    return state if state and stat.S_ISREG(state.st_mode) else None
