"""Files that tie set-up to jobs, or jobs to each other. Set-up runs first, so it must not need what jobs write."""

from __future__ import annotations

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import NamedTuple

from gpulease._batch.plan import Job, Plan, Step
from gpulease._batch.script.order import Order, Scope
from gpulease._model.errors import InputError

ONE_JOB = "Put the lines that belong together in ( ), which makes them one job, or split the script in two."
_BETWEEN_WORDS = re.compile(r"""[\s='"<>]+""")


class Look(Enum):
    """How set-up uses a file."""

    EXISTS = auto()
    IS_FOLDER = auto()
    ENTERS = auto()
    READS = auto()
    MAY_READ = auto()  # A word that is a file only if there is one of that name
    LISTS = auto()  # A pattern


class Write(NamedTuple):
    line: int
    program: str


@dataclass(slots=True, eq=False, kw_only=True)
class Check(Step):
    """Set-up has looked at a file, which the jobs before this point must leave as it was."""

    where: str
    word: str
    path: str
    look: Look
    seen: object = None

    def state(self) -> object:
        if self.look is Look.LISTS:
            return sorted(glob.glob(self.path))
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        return (
            (status.st_size, status.st_mtime_ns) if self.look in (Look.READS, Look.MAY_READ) else bool(status.st_size)
        )

    def objection(self) -> str:
        if self.state() == self.seen:
            return ""
        return (
            f"{self.where} looked at {self.word} before any job ran, and that has changed since. What follows was not "
            "run. --resume reads the script again, and goes on from the files as they are now."
        )


def absolute(word: str, folder: str) -> str:
    return os.path.normpath(os.path.join(folder, os.path.expanduser(word)))


def changed_by(program: str, arguments: Sequence[str], folder: str) -> list[str]:
    """The files that a tool replaces or removes."""
    operands = [word for word in arguments if word and not word.startswith("-")]
    if program in ("cp", "mv", "ln", "rsync") and len(operands) > 1:
        *sources, target = operands
        into = target.endswith("/") or len(sources) > 1 or os.path.isdir(absolute(target, folder))
        made = [os.path.join(target, os.path.basename(each.rstrip("/"))) for each in sources] if into else [target]
        return made + sources * (program == "mv")
    if program == "sed" and any(re.match(r"-\w*i|--in-place", word) for word in arguments):
        return operands[-1:]
    return operands if program in ("rm", "rmdir", "truncate") or (program == "tee" and "-a" not in arguments) else []


class Files:
    def __init__(self, plan: Plan, order: Order) -> None:
        self._plan, self._order = plan, order
        self._written: dict[str, Write] = {}
        self._patterns: defaultdict[str, dict[str, Write]] = defaultdict(dict)  # By folder
        self._replaced: dict[str, tuple[Job, tuple[Scope, ...]]] = {}
        self._named: dict[str, int] = {}
        self._unread: list[Job] = []  # Most scripts never ask what these name.
        self._checks: list[Check] = []

    def job_added(self, job: Job) -> None:
        self._unread.append(job)

    def job_writes(self, job: Job, program: str, path: str, *, replaces: bool) -> bool:
        """Returns whether two passes of a loop must take turns for it."""
        folder, name = os.path.split(path)
        (self._patterns[folder] if glob.has_magic(name) else self._written)[path] = Write(job.line, program)
        if not replaces:
            return False
        earlier, self._replaced[path] = self._replaced.get(path), (job, tuple(self._order.scopes))
        return earlier is not None and self._order.keep_apart(job, *earlier)

    def when_to_make(self, paths: Sequence[str]) -> str:
        """For mkdir: "now"; "later", as a job; or "twice", so that set-up can enter what an earlier job removes."""
        found = [each for path in paths for each in self._writes_to(path)]
        is_harmless = all(write.program == "rm" or (write.program != "mv" and os.path.isdir(at)) for at, write in found)
        return "now" if not found else "twice" if is_harmless else "later"

    def set_up_looks(self, line: int, look: Look, word: str, folder: str) -> None:
        if look is Look.LISTS and not glob.has_magic(word):
            return
        look = Look.LISTS if glob.has_magic(word) and look is Look.MAY_READ else look
        path = absolute(word, glob.escape(folder) if look is Look.LISTS else folder)
        is_missing = not (glob.glob(path) if look is Look.LISTS else os.path.exists(path))
        if look is Look.ENTERS:
            if is_missing and self._order.follows_jobs:
                raise InputError(f"The folder {word} does not exist before the jobs above have run. {ONE_JOB}")
            return
        writer = next((write.line for _, write in self._writes_to(path)), 0)
        if writer or (is_missing and look is not Look.IS_FOLDER and (writer := self._naming(word, look))):
            raise InputError(f"This needs {word} before any job has run, but line {writer} may write it. {ONE_JOB}")
        scope = self._order.scopes[-1]
        if is_missing and scope.has_sure_work and look in (Look.EXISTS, Look.READS, Look.LISTS):
            raise InputError(f"This needs {word} before any job has run, but the jobs above may write it. {ONE_JOB}")
        if self._order.follows_jobs:
            self._checks.append(Check(where=self._plan.where(line), word=word, path=path, look=look))
            is_test = look in (Look.EXISTS, Look.IS_FOLDER)
            self._order.add_check(self._checks[-1], after_all=scope.has_sure_work or not is_test)

    def set_up_ended(self) -> None:
        """Only now, so that what set-up itself makes is no change."""
        for check in self._checks:
            check.seen = check.state()

    def _naming(self, word: str, look: Look) -> int:
        for job in self._unread:
            self._named.update(dict.fromkeys(_BETWEEN_WORDS.split(job.text), job.line))
        self._unread.clear()
        is_surely_a_file = look is not Look.MAY_READ or re.search(r"/|\.[a-z]", word)
        return self._named.get(word, 0) if is_surely_a_file else 0

    def _writes_to(self, path: str) -> Iterator[tuple[str, Write]]:
        """To it, or to a folder that it lies in."""
        while (folder := os.path.dirname(path)) != path:
            if path in self._written:
                yield path, self._written[path]
            patterns = self._patterns.get(folder, {})
            yield from ((path, write) for pattern, write in patterns.items() if fnmatchcase(path, pattern))
            path = folder
