"""A run's folder: its journal, its logs, and the lock that keeps it to one run at a time."""

import errno
import fcntl
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from gpulease._host.child.shell import COMMANDS_BYTE
from gpulease._jobs.plan.journal import Journal, identity_of, is_journal_of
from gpulease._jobs.plan.plan import Job
from gpulease._jobs.store import database, locks
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.errors import InputError

DEFAULT_PARENT = Path("gpulease-runs")
JOURNAL = "journal"
CLUSTER_FILE = "cluster.json"  # There while the run goes on, so that `gpulease status` finds it
_EARLIER_COMMANDS_PATIENCE = 60


def earlier_folders(script_name: str) -> list[Path]:
    """The latest first."""
    folders = (DEFAULT_PARENT / f"{_stem(script_name)}-{number}" for number in reversed(_numbers(script_name)))
    return [folder for folder in folders if is_journal_of(folder / JOURNAL, script_name)]


def new_folder(script_name: str) -> Path:
    number = max(_numbers(script_name), default=0)
    try:
        DEFAULT_PARENT.mkdir(exist_ok=True)
        while True:
            number += 1
            with suppress(FileExistsError):  # Another run, started in the same instant
                (folder := DEFAULT_PARENT / f"{_stem(script_name)}-{number}").mkdir()
                return folder
    except OSError as error:
        raise InputError(f"Cannot make a folder in {DEFAULT_PARENT}: {error.strerror}. Use --run-dir.") from None


def _stem(script_name: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(script_name).stem)[:100]


def _numbers(script_name: str) -> list[int]:
    ends = (path.name.removeprefix(f"{_stem(script_name)}-") for path in DEFAULT_PARENT.glob(f"{_stem(script_name)}-*"))
    return sorted(int(end) for end in ends if end.isdecimal())


class RunFolder:
    def __init__(self, path: Path, *, resume: bool, notify: Callable[[str], None]) -> None:
        self.path, self._absolute = path, path.absolute()
        self.lock_file = str(self._absolute / locks.FILE)
        try:
            (path / "logs").mkdir(parents=True, exist_ok=True)
            self._lock_fd = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
            self._old_logs = set(os.listdir(path / "logs"))
        except OSError as error:
            raise InputError(f"Cannot use {path} as the run folder: {error.strerror}. Choose another.") from None
        try:
            if not self._try_lock(locks.OWNER_BYTE):
                raise InputError(f"Another gpulease run is using {path}. Wait for it, or choose another --run-dir.")
            if not resume and (path / JOURNAL).exists() and (path / JOURNAL).stat().st_size:
                raise InputError(f"{path} holds an earlier run. Add --resume to go on with it, or choose another.")
            self._wait_for_earlier_commands(notify)
            self.journal = Journal(path / JOURNAL)
            for name in (database.FILE, f"{database.FILE}-journal"):  # It shows one run; the journal is the record.
                (path / name).unlink(missing_ok=True)
            self.jobs = Jobs(database.Database(self._absolute, durable=False))
        except BaseException:
            os.close(self._lock_fd)
            raise

    def has_new_logs(self) -> bool:
        return any(log.name not in self._old_logs for log in self.path.glob("logs/*"))

    def log_name(self, job: Job) -> str:
        again = "~" if job.suffix else "."  # After a value, a dot would pass for part of it.
        stem = f"line-{job.line:04}{job.suffix}"
        name, number = f"{stem}.log", 1
        while name in self._old_logs:
            number += 1
            name = f"{stem}{again}{number}.log"
        return f"logs/{name}"

    def earlier_log_name(self, job: Job) -> str:
        return self._earlier_logs.get(job.identity, "")

    @cached_property
    def _earlier_logs(self) -> dict[tuple[str, int, str], str]:
        return {identity_of(record): record.get("log", "") for record in self.journal.records if "repeat" in record}

    def log_path(self, job: Job) -> str:
        return f"{self._absolute}/{self.log_name(job)}"

    def close(self) -> None:
        self.journal.close()
        self.jobs.database.close()
        os.close(self._lock_fd)

    def _try_lock(self, byte: int) -> bool:
        try:
            fcntl.lockf(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                return False
            raise InputError(
                f"Cannot lock {self.lock_file}: {error.strerror}. Choose a --run-dir on a file system with locks."
            ) from None
        return True

    def _wait_for_earlier_commands(self, notify: Callable[[str], None]) -> None:
        """Those of a run that was killed get a grace period, and must not overlap with their next try."""
        if not self._try_lock(COMMANDS_BYTE):
            notify("Waiting for the commands of the earlier run to end.")
            give_up = time.monotonic() + _EARLIER_COMMANDS_PATIENCE
            while not self._try_lock(COMMANDS_BYTE):
                if time.monotonic() > give_up:
                    raise InputError(f"Commands of an earlier run in {self.path} still run. End them, then resume.")
                time.sleep(0.05)
            self._old_logs = set(os.listdir(self.path / "logs"))
        fcntl.lockf(self._lock_fd, fcntl.LOCK_UN, 1, COMMANDS_BYTE)
