"""The records of a queue's tries, and the scratch folders that go with them."""

import hashlib
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir

from gpulease._host.child import tree
from gpulease._host.parent.record import FOLDER, LONGEST_LINE, Head, Order, Record, paths_in, read_record, to_line
from gpulease._host.parent.survivors import end_survivors
from gpulease._model.lease import StopReason

_POLL = 0.02


class Tries:
    def __init__(self, queue: Path) -> None:
        """Read the records that earlier engines have left, and drop those of tries that never began."""
        self.folder = queue / FOLDER
        # How the names of this queue's temporary folders begin
        self.prefix = f"gpulease-{hashlib.sha256(os.fsencode(queue)).hexdigest()[:12]}-"
        self.on_trouble: Callable[[], object] = bool  # No try can begin just now.
        self.by_job: dict[int, list[Record]] = {}
        for path in paths_in(queue):
            record = read_record(path)
            if record and _may_have_begun(record):
                self.by_job.setdefault(record.head.job, []).append(record)
            else:
                path.unlink(missing_ok=True)

    @property
    def records(self) -> list[Record]:
        return [record for records in self.by_job.values() for record in records]

    def new_record(self, head: Head) -> Record:
        """Return a record that is not written yet. Call `keep` once it is."""
        return Record(self.folder / f"{head.job}-{head.tag:x}.json", head)

    def keep(self, record: Record) -> None:
        self.by_job.setdefault(record.head.job, []).append(record)

    def find(self, job: int, number: int) -> list[Record]:
        """Return the records of one try, by rank."""
        found = (record for record in self.by_job.get(job, ()) if record.head.number == number)
        return sorted(found, key=lambda record: record.head.rank)

    def forget(self, records: Iterable[Record]) -> None:
        for record in list(records):
            siblings = self.by_job[record.head.job]
            siblings.remove(record)
            if not siblings:
                del self.by_job[record.head.job]
            with suppress(OSError):  # The next engine sees that its result is stored.
                record.path.unlink()
            if record.head.scratch:
                threading.Thread(target=shutil.rmtree, args=(record.head.scratch, True)).start()

    def new_scratch(self) -> Path:
        return Path(gettempdir(), f"{self.prefix}{os.urandom(16).hex()}")

    def remove_unused_scratch(self) -> None:
        used = {record.head.scratch for record in self.records}
        for folder in Path(gettempdir()).glob(f"{self.prefix}*"):
            with suppress(OSError):
                if str(folder) not in used and folder.lstat().st_uid == os.geteuid():
                    shutil.rmtree(folder, ignore_errors=True)


def _may_have_begun(record: Record) -> bool:
    """Return whether it has. If the engine was killed just after asking for a parent, it is about to."""
    if not record.began and record.has_parent():
        return True
    record.read_again()
    return bool(record.began)


def stop_tries(records: Iterable[Record], why: StopReason) -> None:
    """Stop tries that no engine has, and return when their processes are gone. Their records stay."""
    going_on = [record for record in records if not record.ended]
    connections = {record: connection for record in going_on if (connection := record.connect())}
    for record, connection in connections.items():
        with suppress(OSError):
            tree.send([record.began.pid] if record.began else [], signal.SIGCONT)
            connection.send(to_line(Order(why.name)))
    for record, connection in connections.items():
        with suppress(OSError), connection:
            connection.setblocking(True)
            while not record.ended and (line := connection.recv(LONGEST_LINE)):
                record.take(line)
    endings = [end_survivors(record) for record in going_on if not record.ended]
    while endings := [ending for ending in endings if next(ending, None) is not None]:
        time.sleep(_POLL)
