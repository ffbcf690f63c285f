"""The folder of `resume`: the results of one function, each under the digest of its item.

The results are in SQLite, with a log written ahead, so that a commit needs no sync. Only one process has the folder,
which spares that log the shared memory that NFS does not give.
"""

import hashlib
import io
import json
import os
import pickle
import sqlite3
import stat
import tempfile
import time
import types
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpulease._dask.maps.identity import Identity, ItemKeys
from gpulease._host import file_locks
from gpulease._host.child import pickling
from gpulease._host.child.state.loads import files_named
from gpulease._host.json_file import JsonFormat
from gpulease._model.errors import GPULeaseError, InputError, TransferError

RESULTS_FILE = "results.sqlite"
FUNCTION_FILE = "function.json"
LOCK_FILE = "results.lock"
APPLICATION = 0x47504C52
VERSION = 1
_FUNCTION = JsonFormat("gpulease-resume", VERSION, "record of a map's function", "name another folder")
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {APPLICATION};
    PRAGMA user_version = {VERSION};
    CREATE TABLE results (
        item BLOB NOT NULL,
        repeat INTEGER NOT NULL,
        files TEXT NOT NULL,
        result BLOB NOT NULL,
        PRIMARY KEY (item, repeat)
    );
    COMMIT;
"""
_LARGEST_RESULT = 999_000_000  # SQLite's limit for a row is 10**9 bytes.
_LARGEST_READ = 1 << 20  # Up to this size a file counts by its content, and above it by its time.
_MOST_FOLDERS = 4
_LOOK_EVERY = 1  # Seconds
_MOST_SHOWN = 5

Mark = tuple[int, int, str]  # A file's size, when it last changed, and the digest of a small one


class Receipt(NamedTuple):
    """Where an item's result belongs."""

    item: bytes
    repeat: int  # How many earlier items are equal to it. Each has a result of its own, as in a loop.
    texts: list[str]  # That may name files


class ResultStore:
    def __init__(self, folder: Path, identity: Identity) -> None:
        self._folder = folder
        self._keys = ItemKeys()
        self._look_at = 0.0
        # Items may be names in a folder that the function knows.
        self._roots = ["", *[each for each in dict.fromkeys(identity.texts) if os.path.isdir(each)][:_MOST_FOLDERS]]
        with ExitStack() as self._stack, self._explained():
            self._results = self._open()
            self._function = self._check_function(identity)
            # A temporary file, so that memory does not grow with the items
            self._seen = self._stack.enter_context(closing(sqlite3.connect("", check_same_thread=False)))
            self._seen.executescript(
                "PRAGMA journal_mode = OFF; CREATE TABLE seen (item BLOB PRIMARY KEY, count INTEGER) WITHOUT ROWID"
            )
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        with self._stack, suppress(GPULeaseError):
            self._forget_own_outputs()

    def look_up(self, arguments: object, index: int) -> tuple[Receipt, tuple[Any, int] | None]:
        """Return the next item's receipt, and its result with that one's size if it is stored and still holds."""
        item, texts = self._keys.of(arguments, index)
        try:
            receipt = Receipt(item, self._count(item), texts)
            query = "SELECT files, result FROM results WHERE item = ? AND repeat = ?"
            row = self._results.execute(query, receipt[:2]).fetchone()
        except sqlite3.Error as error:
            raise self._failure(error) from None
        if row:
            marks = json.loads(row[0]) if row[0] else {}
            files = self._files_among(texts)
            if files.keys() == marks.keys() and all(_still_holds(marks[name], name, files[name]) for name in files):
                with suppress(Exception):  # Its class may be gone. Then it is computed again.
                    return receipt, (pickle.loads(row[1]), len(row[1]))
        return receipt, None

    def _count(self, item: bytes) -> int:
        if self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?, 0)", [item]).rowcount:
            return 0
        self._seen.execute("UPDATE seen SET count = count + 1 WHERE item = ?", [item])
        return int(self._seen.execute("SELECT count FROM seen WHERE item = ?", [item]).fetchone()[0])

    def save(self, results: Sequence[tuple[Receipt | None, object]]) -> None:
        """Store the results, with the state that their items' files have now: a call may have written them."""
        if not results:
            return
        rows = []
        for receipt, result in results:
            assert receipt
            marks = {name: _mark(name, state) for name, state in self._files_among(receipt.texts).items()}
            rows.append((receipt.item, receipt.repeat, json.dumps(marks) if marks else "", _pickled(result)))
        if time.monotonic() >= self._look_at:
            self._forget_own_outputs()
        with self._explained(), self._results:
            self._results.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", rows)

    def _files_among(self, texts: Iterable[str]) -> dict[str, os.stat_result]:
        names = (os.path.join(root, text) if root else text for text in texts for root in self._roots)
        return {name: state for name in names if (state := _state_of(name))}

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

    def _check_function(self, identity: Identity) -> dict[str, Any]:
        """Return the record of the function, once it is sure that the stored results are this one's."""
        path = self._folder / FUNCTION_FILE
        parts = identity.parts()
        if path.exists() and self._results.execute("SELECT 1 FROM results").fetchone():
            record = _FUNCTION.read(path, _parse_function)
            # A part that only one has comes with a change to another, or from a module that was imported by chance.
            changed = [label for label, digest in parts.items() if record["parts"].get(label, digest) != digest]
            changed += (f"the file {name}" for name in _changed_files(record["files"]))
            if changed:
                raise InputError(_refusal(self._folder, record["name"], identity.name, changed))
            return record
        named = (_short_name(name) for name in files_named(identity.texts, of_any_kind=True))
        files = {name: _mark(name, state) for name in named if (state := _state_of(name))}
        record = {"name": identity.name, "parts": parts, "files": files}
        _FUNCTION.write(path, record)
        return record

    def _forget_own_outputs(self) -> None:
        """Stop checking the function's files that change while it runs, such as a log. They are no inputs."""
        if changed := _changed_files(self._function["files"]):
            for name in changed:
                del self._function["files"][name]
            _FUNCTION.write(self._folder / FUNCTION_FILE, self._function, "The results so far are safe.")
        self._look_at = time.monotonic() + _LOOK_EVERY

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


def _parse_function(stored: dict[str, Any]) -> dict[str, Any]:
    return {"name": str(stored["name"]), "parts": dict(stored["parts"]), "files": dict(stored["files"])}


def _refusal(folder: Path, then: str, now: str, changed: list[str]) -> str:
    shown = ", ".join(changed[:_MOST_SHOWN]) + (" and more" if len(changed) > _MOST_SHOWN else "")
    whose = f"{then}, not of {now}" if then != now else f"{now} as it was earlier. What has changed since: {shown}"
    return (
        f"{folder} holds the results of {whose}. Name another folder, or delete this one. If the stored results are "
        f"still right, delete only its {FUNCTION_FILE} to keep them."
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


# Files


def _short_name(path: str) -> str:
    """Return the path from the current folder if it lies below that, so that a project can be moved."""
    return path.removeprefix(os.path.join(os.getcwd(), ""))


def _state_of(name: str) -> os.stat_result | None:
    try:
        state = os.stat(name)
    except (OSError, ValueError):
        return None
    return state if stat.S_ISREG(state.st_mode) else None


def _mark(name: str, state: os.stat_result) -> Mark:
    content = ""
    if state.st_size <= _LARGEST_READ:
        with suppress(OSError), open(name, "rb") as file:
            content = hashlib.sha256(file.read(_LARGEST_READ)).hexdigest()[:32]
    return state.st_size, state.st_mtime_ns, content


def _still_holds(mark: Mark, name: str, state: os.stat_result) -> bool:
    size, changed_at, content = mark
    return size == state.st_size and (changed_at == state.st_mtime_ns or "" != content == _mark(name, state)[2])


def _changed_files(marks: dict[str, Mark]) -> list[str]:
    return [name for name, mark in marks.items() if (state := _state_of(name)) and not _still_holds(mark, name, state)]
