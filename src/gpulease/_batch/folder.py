"""A run's folder: its journal, its logs, and the lock that keeps it to one run at a time."""

import errno
import fcntl
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

from gpulease._batch.journal import Journal, command_of, is_journal_of
from gpulease._batch.script import Line
from gpulease._child.shell import COMMANDS_BYTE
from gpulease._model.errors import InputError

DEFAULT_PARENT = Path("gpulease-runs")
JOURNAL = "journal"
CLUSTER_FILE = "cluster.json"  # There while the run goes on, so that `gpulease status` finds it
_RUN_BYTE = 0
_EARLIER_COMMANDS_PATIENCE = 60


def default_folder(script_name: str, *, resume: bool) -> Path:
    """A new folder for this file, or with `resume` its latest."""
    stem = re.sub(r"[^\w.-]", "_", Path(script_name).stem)[:100]
    numbered = re.compile(rf"{re.escape(stem)}-(\d+)")
    try:
        DEFAULT_PARENT.mkdir(exist_ok=True)
        numbers = sorted(int(m[1]) for name in os.listdir(DEFAULT_PARENT) if (m := numbered.fullmatch(name)))
        for folder in (DEFAULT_PARENT / f"{stem}-{number}" for number in reversed(numbers if resume else [])):
            if is_journal_of(folder / JOURNAL, script_name):
                return folder
        latest = max(numbers, default=0)
        while True:
            latest += 1
            with suppress(FileExistsError):  # Another run, started in the same instant
                (DEFAULT_PARENT / f"{stem}-{latest}").mkdir()
                return DEFAULT_PARENT / f"{stem}-{latest}"
    except OSError as error:
        raise InputError(f"Cannot make a folder in {DEFAULT_PARENT}: {error.strerror}. Use --run-dir.") from None


class RunFolder:
    def __init__(self, path: Path, *, resume: bool, notify: Callable[[str], None]) -> None:
        self.path, self._absolute = path, path.absolute()
        self.lock_file = str(self._absolute / "lock")
        try:
            (path / "logs").mkdir(parents=True, exist_ok=True)
            self._lock_fd = os.open(self.lock_file, os.O_RDWR | os.O_CREAT, 0o666)
            self._old_logs = set(os.listdir(path / "logs"))
        except OSError as error:
            raise InputError(f"Cannot use {path} as the run folder: {error.strerror}. Choose another.") from None
        try:
            if not self._try_lock(_RUN_BYTE):
                raise InputError(f"Another gpulease run is using {path}. Wait for it, or choose another --run-dir.")
            if not resume and (path / JOURNAL).exists() and (path / JOURNAL).stat().st_size:
                raise InputError(f"{path} holds an earlier run. Add --resume to go on with it, or choose another.")
            self._wait_for_earlier_commands(notify)
            self.journal = Journal(path / JOURNAL)
        except BaseException:
            os.close(self._lock_fd)
            raise
        self._succeeded = {command_of(r) for r in self.journal.records if r.get("event") == "succeeded"}

    def has_succeeded(self, line: Line) -> bool:
        """By its text and variables, not its number, so that lines may be added and moved."""
        return (line.text, line.repeat, line.env) in self._succeeded

    def has_new_logs(self) -> bool:
        return any(log.name not in self._old_logs for log in self.path.glob("logs/*"))

    def log_name(self, line: Line) -> str:
        names = (f"line-{line.number:04}{f'.{n}' * (n > 1)}.log" for n in count(1))
        return f"logs/{next(name for name in names if name not in self._old_logs)}"

    def log_path(self, line: Line) -> str:
        return f"{self._absolute}/{self.log_name(line)}"

    def close(self) -> None:
        self.journal.close()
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
