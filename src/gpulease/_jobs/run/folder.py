"""A run's folder: its journal, logs and flags, and the lock that keeps it to one run at a time."""

import hashlib
import re
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpulease._host.child.shell import COMMANDS_BYTE
from gpulease._host.file_locks import create_lock_file, hold_lock, uses_markers
from gpulease._host.json_file import JsonFormat
from gpulease._jobs.plan.flags import override, spell
from gpulease._jobs.plan.plan import Job
from gpulease._jobs.pools.flags import REMOTE_KINDS
from gpulease._jobs.run.earlier import read_earlier_jobs
from gpulease._jobs.store import database
from gpulease._jobs.store.database import LOCK_FILE, OWNER_BYTE, is_locked
from gpulease._jobs.store.jobs import Jobs
from gpulease._jobs.store.journal import Journal, identity_of, is_journal_of
from gpulease._model.errors import InputError

DEFAULT_PARENT = Path("gpulease-runs")
JOURNAL = "journal"
_EARLIER_COMMANDS_PATIENCE = 60
FILE = "flags.json"
_FORMAT = JsonFormat("gpulease-flags", 1, "file of earlier flags", "delete that file and give the flags again")
_POOL_KINDS = {"devices", "simulate", *REMOTE_KINDS}


def earlier_folders(script_name: str) -> list[Path]:
    """Return the folders of this script's earlier runs, the latest first."""
    folders = (DEFAULT_PARENT / f"{_stem(script_name)}-{number}" for number in reversed(_numbers(script_name)))
    return [folder for folder in folders if is_journal_of(folder / JOURNAL, script_name)]


def new_folder(script_name: str) -> Path:
    number = max(_numbers(script_name), default=0)
    try:
        DEFAULT_PARENT.mkdir(exist_ok=True)
        while True:
            number += 1
            folder = DEFAULT_PARENT / f"{_stem(script_name)}-{number}"
            with suppress(FileExistsError):  # Another run, started in the same instant
                folder.mkdir()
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
        self.path = path
        self._absolute = path.absolute()
        self.lock_file = str(self._absolute / LOCK_FILE)
        with ExitStack() as stack:
            self._lock(stack)
            if not resume and (path / JOURNAL).exists() and (path / JOURNAL).stat().st_size:
                raise InputError(f"{path} holds an earlier run. Add --resume to go on with it, or choose another.")
            self._wait_for_earlier_commands(notify)
            self._old_logs = {log.name for log in path.glob("logs/*")}
            self.journal = stack.enter_context(closing(Journal(path / JOURNAL)))
            self.earlier_jobs = read_earlier_jobs(self._absolute) if resume else {}
            for name in (database.FILE, f"{database.FILE}-journal"):  # It shows one run; the journal is the record.
                (path / name).unlink(missing_ok=True)
            self.jobs = Jobs(stack.enter_context(closing(database.Database(self._absolute, durable=False))))
            self._resources = stack.pop_all()

    def has_new_logs(self) -> bool:
        return any(log.name not in self._old_logs for log in self.path.glob("logs/*"))

    def log_name(self, job: Job) -> str:
        """Return a name that no earlier run has used, as in line-0007.2.log. Retries append to the same log."""
        again = "~" if job.suffix else "."  # After a value, a dot would pass for part of it.
        stem = f"line-{job.line:04}{job.suffix}"
        name = f"{stem}.log"
        number = 1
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

    def place_for(self, name: str, *, remote: bool) -> Path:
        """Return a folder that its jobs can use. Other hosts see the present folder, if they share any."""
        if remote and not self._absolute.is_relative_to(Path.cwd()):
            return Path(f".gpulease-{name}-{hashlib.sha256(bytes(self._absolute)).hexdigest()[:16]}").absolute()
        return self._absolute / name

    def close(self) -> None:
        self._resources.close()

    def _lock(self, stack: ExitStack) -> None:
        lock_file = Path(self.lock_file)
        try:
            (self.path / "logs").mkdir(parents=True, exist_ok=True)
            create_lock_file(lock_file)
            stack.enter_context(hold_lock(lock_file, OWNER_BYTE))
        except BlockingIOError:
            note = " One that was killed on another host counts for a minute more." if uses_markers(lock_file) else ""
            raise InputError(
                f"Another gpulease run is using {self.path}. Wait for it, or choose another --run-dir.{note}"
            ) from None
        except OSError as error:
            raise InputError(f"Cannot use {self.path} as the run folder: {error.strerror}. Choose another.") from None

    def _wait_for_earlier_commands(self, notify: Callable[[str], None]) -> None:
        """Wait until a killed run's commands have used their grace period, so that none overlaps with its next try."""
        if is_locked(self.path, COMMANDS_BYTE):
            notify("Waiting for the commands of the earlier run to end.")
        give_up = time.monotonic() + _EARLIER_COMMANDS_PATIENCE
        while is_locked(self.path, COMMANDS_BYTE):
            if time.monotonic() > give_up:
                raise InputError(f"Commands of an earlier run in {self.path} still run. End them, then resume.")
            time.sleep(0.05)


class RunFlags(NamedTuple):
    """The flags that the user gave, without defaults. `flags.json` has these fields, for `--resume` and `retry`."""

    task: dict[str, Any]  # By the name of the Python option
    pool: dict[str, Any]  # By the flag, without its first dashes
    arguments: list[str]
    unordered: bool
    max_failures: int = 0
    on_end: str = ""
    snapshot: bool = False
    source: dict[str, Any] | None = None  # Its `folder`, and the fields of its `Source`

    def over(self, earlier: "RunFlags") -> "RunFlags":
        """Return the earlier flags, overridden by these. Another kind of pool drops all earlier pool flags."""
        is_other_pool = _POOL_KINDS & (self.pool.keys() - earlier.pool.keys())
        return RunFlags(
            override(earlier.task, self.task),
            self.pool if is_other_pool else earlier.pool | self.pool,
            self.arguments or earlier.arguments,
            self.unordered or earlier.unordered,
            self.max_failures or earlier.max_failures,
            self.on_end or earlier.on_end,
            self.snapshot or earlier.snapshot,
            self.source,
        )

    def beyond(self, given: "RunFlags") -> str:
        """Return the flags that `given` lacks, as one would type them. The values of variables are hidden."""
        words = ["--unordered"] if self.unordered and not given.unordered else []
        words += ["--max-failures", str(self.max_failures)] if self.max_failures != given.max_failures else []
        words += ["--snapshot"] if self.snapshot and not given.snapshot else []
        words += ["--on-end", "..."] if self.on_end != given.on_end else []
        flags = [(f"--{name}", value) for name, value in self.pool.items() if value != given.pool.get(name)]
        flags += ((spell(name), value) for name, value in self.task.items() if value != given.task.get(name))
        for flag, value in flags:
            for each in value if isinstance(value, list) else [value]:
                shown = f"{each.split('=')[0]}=..." if flag == "--env" else str(each)
                words += [flag] if each is True else [flag, shown]
        return shlex.join(words + (["--", *self.arguments] if self.arguments != given.arguments else []))


def read_flags(folder: Path) -> RunFlags:
    def parse(stored: dict[str, Any]) -> RunFlags:
        return RunFlags(**{name: stored[name] for name in RunFlags._fields if name in stored})

    return _FORMAT.read(folder / FILE, parse, if_missing=RunFlags({}, {}, [], False))


def write_flags(folder: Path, flags: RunFlags) -> None:
    _FORMAT.write(folder / FILE, flags._asdict(), "Make room, or use --run-dir.")
