"""The caller's side: it serves a command's inputs, and takes in its outputs and its log.

A worker shows the signed shipment with each request, and gets at nothing that the shipment does not name.
"""

import asyncio
import atexit
import hmac
import itertools
import os
import pickle
import secrets
import shutil
import stat
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.log import NEXT_TRY, LossyLog
from gpulease._host.files.shipment import CHUNK, MOST_FILES, Entry, FileAnswer, FileRequest, Shipment, root_of
from gpulease._model.errors import GPULeaseError


class SignedShipment(NamedTuple):
    server: str
    body: bytes
    signature: bytes

    def shipment(self) -> Shipment:
        return pickle.loads(self.body)  # type: ignore[no-any-return]


class _Draft(NamedTuple):
    folder: Path
    log: str | None  # Of its job, which is the same for all tries


class FileServer:
    """Answers each `FileRequest` by the method `do_` and its action."""

    def __init__(self) -> None:
        self.id = secrets.token_hex(16)
        self._key = secrets.token_bytes(32)
        # Outputs gather in a hidden folder beside their place, until all have arrived.
        self._drafts: dict[tuple[str, str], _Draft] = {}  # By delivery and output
        self.draft_prefix = ".gpulease-"
        self._logs_behind: dict[str, LossyLog] = {}  # By path
        self._logs_lock = threading.Lock()
        atexit.register(self._discard_all, os.getpid())

    def sign(self, shipment: Shipment) -> SignedShipment:
        body = pickle.dumps(shipment)
        return SignedShipment(self.id, body, hmac.digest(self._key, body, "sha256"))

    async def answer(self, request: bytes) -> bytes:
        return pickle.dumps(await asyncio.to_thread(self.serve, pickle.loads(request)))

    def serve(self, request: FileRequest) -> FileAnswer:
        signed = SignedShipment(*request.shipment)
        if not hmac.compare_digest(signed.signature, hmac.digest(self._key, signed.body, "sha256")):
            return FileAnswer("These files were not offered.")
        try:
            return FileAnswer("", getattr(self, f"do_{request.action}")(signed.shipment(), *request.arguments))
        except OSError as error:
            return FileAnswer(f"{error.strerror}: {error.filename or 'while writing'} (on the side that submitted it).")
        except GPULeaseError as error:
            return FileAnswer(str(error))

    def do_list(self, shipment: Shipment) -> list[Entry]:
        found = (entry for name, path in shipment.inputs.items() for entry in walk(name, Path(path)))
        return list_within_limit(found, "inputs")

    def do_read(self, shipment: Shipment, name: str, version: str, offset: int) -> bytes:
        root = _root(name, shipment.inputs)
        with open(shipment.inputs[root] + name[len(root) :], "rb") as file:
            data = os.pread(file.fileno(), CHUNK, offset)
            if _version(os.fstat(file.fileno())) != version:
                raise GPULeaseError(f"The input {file.name} changed while it was being sent.")
        return data

    def do_log(self, shipment: Shipment, is_new_try: bool, data: bytes) -> None:
        assert shipment.log
        if is_new_try:  # An earlier one may have lost its worker while its outputs were on their way.
            self._discard(key for key, draft in self._drafts.copy().items() if draft.log == shipment.log)
        if not shipment.is_log_lossy:
            with open(shipment.log, "ab") as file:
                file.write(NEXT_TRY * bool(file.tell() and is_new_try) + data)
            return
        with self._logs_lock:
            log = self._logs_behind.pop(shipment.log, None) or LossyLog(shipment.log)
            if is_new_try:
                log.separate_from_earlier_try()
            log.write(data)
            self._logs_behind[shipment.log] = log
        self.catch_up_logs()

    def catch_up_logs(self) -> bool:
        """Write what logs have held back, or that they have lost lines. Returns whether any is still behind."""
        with self._logs_lock:
            for path, log in list(self._logs_behind.items()):
                log.write(b"")
                if not log.is_behind:
                    self._logs_behind.pop(path).close()
            return bool(self._logs_behind)

    def do_write(self, shipment: Shipment, delivery: str, name: str, mode: int, offset: int, data: bytes) -> None:
        root = _root(name, shipment.outputs)
        if (delivery, root) not in self._drafts:
            parent = Path(shipment.outputs[root]).parent
            parent.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(prefix=self.draft_prefix, dir=parent))
            self._drafts[delivery, root] = _Draft(folder, shipment.log)
        draft = Path(f"{self._drafts[delivery, root].folder}/output{name[len(root) :]}")
        if stat.S_ISDIR(mode):
            draft.mkdir(exist_ok=True)
            return
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode & 0o777 | 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def do_commit(self, shipment: Shipment, delivery: str) -> None:
        """Move a delivery's outputs into place, now that all have arrived."""
        try:
            moves: list[tuple[Path, Path]] = []  # Planned in full first, so that an obstacle moves nothing
            for root, path in shipment.outputs.items():
                if draft := self._drafts.get((delivery, root)):
                    moves += _moves(draft.folder / "output", Path(path).resolve())
            for source, target in moves:
                os.replace(source, target)
        finally:
            self.do_discard(shipment, delivery)

    def do_discard(self, shipment: Shipment, delivery: str) -> None:
        self._discard((delivery, root) for root in shipment.outputs)

    def _discard(self, keys: Iterable[tuple[str, str]]) -> None:
        for key in keys:
            if draft := self._drafts.pop(key, None):
                shutil.rmtree(draft.folder, ignore_errors=True)

    def _discard_all(self, pid: int) -> None:
        if pid == os.getpid():  # Not at the exit of a fork
            self._discard(list(self._drafts))


def walk(name: str, path: Path, *, within: Path | None = None, parents: tuple[str, ...] = ()) -> Iterator[Entry]:
    """Yield the entries, parents before their contents. Links are followed, but not out of `within`."""
    if within and not path.resolve().is_relative_to(within):
        raise GPULeaseError(f"The output {name} is a link that leads out of the command's folder. Copy the file.")
    if not path.exists():
        raise GPULeaseError(f"{name} cannot be sent: it is gone, or is a link to nothing.")
    status = path.stat()
    version = _version(status)
    if stat.S_ISREG(status.st_mode):
        yield Entry(name, status.st_mode, status.st_size, version)
    elif not stat.S_ISDIR(status.st_mode) or version in parents:
        raise GPULeaseError(f"{name} cannot be sent: it is a special file, or a link that loops.")
    else:
        yield Entry(name, status.st_mode)
        for child in sorted(path.iterdir()):
            yield from walk(f"{name}/{child.name}", child, within=within, parents=(*parents, version))


def list_within_limit(found: Iterator[Entry], what: str) -> list[Entry]:
    entries = list(itertools.islice(found, MOST_FILES + 1))
    if len(entries) > MOST_FILES:
        raise GPULeaseError(f"The {what} hold more than {MOST_FILES:,} files. Pack them in an archive.")
    return entries


def _version(status: os.stat_result) -> str:
    return f"{status.st_dev}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _root(name: str, roots: dict[str, str]) -> str:
    if root := root_of(name, roots):
        return root
    raise GPULeaseError(f"{name!r} is not among the command's files.")


def _moves(draft: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """Yield the moves that put a draft in place. A folder is merged into one that exists, for many commands to fill."""
    if not os.path.lexists(target) or not (draft.is_dir() or target.is_dir()):
        yield draft, target
    elif draft.is_dir() and target.is_dir() and not target.is_symlink():
        for child in draft.iterdir():
            yield from _moves(child, target / child.name)
    else:
        raise GPULeaseError(f"The output cannot replace {target}, which is a link or of another kind. Move it away.")


file_server = FileServer()
