"""The worker's side: a scratch folder for each command, filled before it runs and sent back after."""

import asyncio
import errno
import itertools
import os
import shutil
import socket
import stat
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpulease._host.child.log import NEXT_TRY
from gpulease._host.child.shell import ShellCommand
from gpulease._host.files.server import SignedShipment, list_within_limit, walk
from gpulease._host.files.shipment import CHUNK, MOST_FILES, Entry, FileRequest, root_of
from gpulease._model.errors import TransferError

Ask = Callable[[FileRequest], Awaitable[Any]]

_MOST_SEARCHED = 16 * CHUNK  # Other ranks write to the same log.
_LOG_INTERVAL = 1


def delivery_name(worker: str, lease: int) -> str:
    return f"{worker} {lease}"


class InputCache:
    """One worker's inputs. Each version of a file is fetched once."""

    def __init__(self, folder: Path, ask: Ask, cache_size: int) -> None:
        self.folder = folder
        self.ask = ask
        self._cache_size = cache_size
        self._cache: dict[tuple[str, str], tuple[Path, int, asyncio.Task[None]]] = {}  # Least recently used first
        self._users: Counter[tuple[str, str]] = Counter()

    def make_folder(self) -> None:
        """Make the folder, also if it was removed. Others know its name by then, and may have taken it."""
        self.folder.parent.parent.mkdir(parents=True, exist_ok=True)
        self.folder.parent.mkdir(mode=0o700, exist_ok=True)
        if self.folder.parent.lstat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "It is another user's")
        self.folder.mkdir(exist_ok=True)

    async def copy(self, signed: SignedShipment, entry: Entry, target: Path) -> None:
        """Copy an input to `target`, and first fetch it if the cache lacks that version."""
        key = signed.server, entry.version
        if (earlier := self._cache.get(key)) and earlier[2].done() and not earlier[0].exists():
            self._evict(key)  # The folder was cleaned, as /tmp often is.
        path = self.folder / f"input-{uuid.uuid4().hex}"
        cached = self._cache.pop(key, None) or (path, entry.size, asyncio.create_task(self._fetch(signed, entry, path)))
        path, _, fetching = self._cache[key] = cached
        self._users[key] += 1
        try:
            await asyncio.shield(fetching)  # Other commands may be waiting for it too.
            # A copy, not a link: a command may change its inputs.
            await asyncio.to_thread(shutil.copyfile, path, target)
            target.chmod(entry.mode & 0o777)
        finally:
            self._users -= Counter([key])
            if fetching.done() and (fetching.cancelled() or fetching.exception()):
                self._evict(key)

    def trim(self) -> None:
        """Evict the least recently used inputs, down to the cache's size and `MOST_FILES`. The latest always stays."""
        size = sum(size for _, size, _ in self._cache.values())
        for key in [key for key in self._cache if key not in self._users][:-1]:
            if size > self._cache_size or len(self._cache) > MOST_FILES:
                size -= self._cache[key][1]
                self._evict(key)

    def _evict(self, key: tuple[str, str]) -> None:
        if cached := self._cache.pop(key, None):
            cached[2].cancel()
            cached[0].unlink(missing_ok=True)

    async def _fetch(self, signed: SignedShipment, entry: Entry, path: Path) -> None:
        with open(path, "wb") as file:
            for offset in range(0, entry.size, CHUNK):
                data = await self.ask(FileRequest(signed, "read", (entry.name, entry.version, offset)))
                await asyncio.to_thread(file.write, data)


class CommandFiles:
    """The files of one try. Outputs travel only after a success, and its log as it grows."""

    def __init__(
        self, cache: InputCache, command: ShellCommand, rank: int | None, delivery: str, scratch: str = ""
    ) -> None:
        """Plan the files. Of a group's ranks, only the first must make every output, and the leader commits all."""
        self._rank = rank
        self._cache = cache
        self._signed = SignedShipment(*command.shipment or ())
        self._shipment = shipment = self._signed.shipment()
        self._id = delivery
        name = uuid.uuid4().hex
        self._scratch = Path(scratch or cache.folder / f"scratch-{name}")
        self._log = cache.folder / f"log-{name}"
        self._log_sent: int | None = None
        self._unconfirmed: tuple[int, bytes] | None = None  # How long the caller's log was, and what was then sent
        self._finished = asyncio.Event()
        self._following_log: asyncio.Task[None] | None = None
        self.command = replace(
            command,
            shipment=None,
            cwd=str(self._scratch) if shipment.inputs or shipment.outputs else command.cwd,
            log=str(self._log) if shipment.log else command.log,
        )

    async def fetch_inputs(self) -> None:
        shipment = self._shipment
        try:
            self._cache.make_folder()
            self._scratch.mkdir(mode=0o700)
            for name in (*shipment.inputs, *shipment.outputs):
                (self._scratch / name).parent.mkdir(parents=True, exist_ok=True)
            for entry in await self._ask("list") if shipment.inputs else ():
                assert root_of(entry.name, shipment.inputs)
                if stat.S_ISDIR(entry.mode):
                    (self._scratch / entry.name).mkdir(exist_ok=True)
                else:
                    await self._cache.copy(self._signed, entry, self._scratch / entry.name)
        except OSError as error:
            if error.errno is None:
                raise  # The connection, not the disk
            raise TransferError(
                f"The command's inputs cannot be written to {self._cache.folder} on {socket.gethostname()}: "
                f"{error.strerror}. Make room there, or choose another folder with TMPDIR or --local-directory."
            ) from None
        finally:
            with suppress(OSError):
                self._cache.trim()
        if shipment.log:
            self._following_log = asyncio.create_task(self._follow_log())

    async def finish_log(self) -> None:
        self._finished.set()
        if self._following_log and not self._following_log.cancelled():
            await self._following_log

    async def deliver_outputs(self) -> None:
        entries = await asyncio.to_thread(self._list_outputs)
        try:
            for entry in entries:
                for offset in range(0, max(entry.size, 1), CHUNK):
                    data = await asyncio.to_thread(_read, self._scratch / entry.name, offset) if entry.size else b""
                    await self._ask("write", self._id, entry.name, entry.mode, offset, data)
            if entries and self._rank is None:
                await self._ask("commit", self._id)
        except BaseException:
            with suppress(Exception):
                async with asyncio.timeout(5):
                    await self._ask("discard", self._id)
            raise

    def leave_log(self) -> None:
        """Append what could not be sent to the caller's log, which works if this host shares the caller's disk."""
        if self._following_log:
            self._following_log.cancel()
        with suppress(OSError), open(self._log, "rb") as own:
            self._log.unlink()
            self._confirm_from_disk()
            if self._shipment.log and own.seek(0, os.SEEK_END) > own.seek(self._log_sent or 0):
                with open(self._shipment.log, "ab") as callers:
                    callers.write(NEXT_TRY * bool(callers.tell() and self._log_sent is None and self._rank is None))
                    shutil.copyfileobj(own, callers)

    def _confirm_from_disk(self) -> None:
        """Look for the last piece in the caller's log. A closing caller may have written it, and not said so."""
        if self._unconfirmed and self._shipment.log:
            length, data = self._unconfirmed
            with suppress(OSError), open(self._shipment.log, "rb") as callers:
                callers.seek(length)
                if data and data in callers.read(_MOST_SEARCHED):
                    self._log_sent = (self._log_sent or 0) + len(data)

    async def clean_up(self, *, keep_scratch: bool = False) -> None:
        self.leave_log()
        if not keep_scratch and self._scratch.exists():
            await asyncio.to_thread(shutil.rmtree, self._scratch, ignore_errors=True)

    def _list_outputs(self) -> list[Entry]:
        names = [name for name in self._shipment.outputs if not self._rank or (self._scratch / name).exists()]
        if missing := [name for name in names if not (self._scratch / name).exists()]:
            made = ", ".join(sorted(each.name for each in self._scratch.glob("*"))[:10]) or "nothing"
            raise TransferError.about("The command", f"did not make its output {missing[0]}. Its folder holds: {made}.")
        found = (walk(name, self._scratch / name, within=self._scratch.resolve()) for name in sorted(names))
        return list_within_limit(itertools.chain(*found), "outputs")

    async def _follow_log(self) -> None:
        last = False
        while not last:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOG_INTERVAL):
                    await self._finished.wait()
            last = self._finished.is_set()
            while self._log.exists():
                data = _read(self._log, self._log_sent or 0)
                if not data and self._log_sent is not None:
                    break
                self._unconfirmed = _length(self._shipment.log), data
                await self._ask("log", self._log_sent is None and self._rank is None, data)
                self._log_sent = (self._log_sent or 0) + len(data)
                self._unconfirmed = None

    async def _ask(self, action: Any, *arguments: Any) -> Any:
        return await self._cache.ask(FileRequest(self._signed, action, arguments))


def _read(path: Path, offset: int) -> bytes:
    with open(path, "rb") as file:
        return os.pread(file.fileno(), CHUNK, offset)


def _length(path: str | None) -> int:
    with suppress(OSError):  # This host may not share the caller's disk.
        return os.path.getsize(path or "")
    return 0
