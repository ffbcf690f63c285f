"""The flags of a run, kept in its folder so that they stand when it is resumed."""

import json
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from gpulease._jobs.plan.flags import override, spell
from gpulease._model.errors import InputError

FORMAT, VERSION = "gpulease-flags", 1
FILE = "flags.json"
_POOL_KINDS = {"devices", "simulate", "cluster-file", "slurm"}


class RunFlags(NamedTuple):
    """Only those that were given."""

    task: dict[str, Any]  # By the name of the Python option
    pool: dict[str, Any]  # By the flag, without its first dashes
    arguments: list[str]
    unordered: bool

    def over(self, earlier: "RunFlags") -> "RunFlags":
        kinds = _POOL_KINDS if "slurm" in earlier.pool else _POOL_KINDS | {"gpus"}
        is_other_pool = kinds & (self.pool.keys() - earlier.pool.keys())
        return RunFlags(
            override(earlier.task, self.task),
            self.pool if is_other_pool else earlier.pool | self.pool,
            self.arguments or earlier.arguments,
            self.unordered or earlier.unordered,
        )

    def beyond(self, given: "RunFlags") -> str:
        """What it has more than `given`, as one would type it, but for the values of variables."""
        words = ["--unordered"] if self.unordered and not given.unordered else []
        flags = [(f"--{name}", value) for name, value in self.pool.items() if value != given.pool.get(name)]
        flags += ((spell(name), value) for name, value in self.task.items() if value != given.task.get(name))
        for flag, value in flags:
            for each in value if isinstance(value, list) else [value]:
                shown = f"{each.split('=')[0]}=..." if flag == "--env" else str(each)
                words += [flag] if each is True else [flag, shown]
        return shlex.join(words + (["--", *self.arguments] if self.arguments != given.arguments else []))


def read_flags(folder: Path) -> RunFlags:
    path = folder / FILE
    try:
        stored = json.loads(path.read_bytes())
        if (stored["format"], stored["version"]) == (FORMAT, VERSION):
            return RunFlags(*(stored[name] for name in RunFlags._fields))
        problem = f"It has format version {stored['version']}. Upgrade gpulease, or delete"
    except (FileNotFoundError, NotADirectoryError):
        return RunFlags({}, {}, [], False)
    except OSError as error:
        problem = f"{error.strerror}. Delete"
    except (ValueError, KeyError, TypeError):
        problem = "It is damaged. Delete"
    raise InputError(f"Cannot read the earlier flags in {path}. {problem} that file and give the flags again.")


def write_flags(folder: Path, flags: RunFlags) -> None:
    """For the owner alone: --env may hold a secret."""
    try:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            new = Path(scratch, FILE)
            new.touch(mode=0o600)
            new.write_text(json.dumps({"format": FORMAT, "version": VERSION} | flags._asdict()))
            os.replace(new, folder / FILE)
    except OSError as error:
        raise InputError(f"Cannot write {folder / FILE}: {error.strerror}. Make room, or use --run-dir.") from None
