"""Files that tie set-up, or a resumed job, to jobs. Set-up runs first, so it must not need what jobs write."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import NamedTuple

from gpulease._jobs.plan.plan import Job, Plan, Step
from gpulease._jobs.script.order import Kind, Order, Role, Scope
from gpulease._jobs.script.uses import Change, absolute
from gpulease._model.errors import InputError

ONE_JOB = "Put the lines that belong together in ( ), which makes them one job, or split the script in two."
_BETWEEN_WORDS = re.compile(r"""[\s='"<>]+""")


class FileAccess(Enum):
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
    """A file that set-up has looked at, which the jobs before this point must leave as it was."""

    where: str
    word: str
    path: str
    look: FileAccess
    seen: object = None

    def state(self) -> object:
        if self.look is FileAccess.LISTS:
            return sorted(glob.glob(self.path))
        try:
            status = os.stat(self.path)
        except OSError:
            return None
        if self.look in (FileAccess.READS, FileAccess.MAY_READ):
            return status.st_size, status.st_mtime_ns
        return bool(status.st_size)

    def objection(self) -> str:
        if self.state() == self.seen:
            return ""
        return (
            f"{self.where} looked at {self.word} before any job ran, and that has changed since. What follows was not "
            "run. --resume reads the script again, and goes on from the files as they are now."
        )


def _is_empty_folder(path: str) -> bool:
    return os.path.isdir(path) and next(glob.iglob("*", root_dir=path, include_hidden=True), None) is None


class Files:
    def __init__(self, plan: Plan, order: Order) -> None:
        self._plan = plan
        self._order = order
        self._written: dict[str, Write] = {}
        self._patterns: defaultdict[str, dict[str, Write]] = defaultdict(dict)  # By folder
        self._added_to: dict[tuple[int, str], Job] = {}  # By line and path
        self._makers: dict[str, tuple[Job, tuple[Scope, ...]]] = {}  # By the file as it was written
        self._found_missing: set[str] = set()
        self._named: dict[str, int] = {}
        self._named_in: dict[str, str] = {}  # The latest in each folder
        self._unread: list[Job] = []  # Most scripts never ask what these name.
        self._checks: list[Check] = []

    def job_added(self, job: Job, changes: Iterable[Change], role: Role) -> None:
        if role is not Role.PROGRESS:
            self._unread.append(job)
        for change in changes:
            path = absolute(change.word, change.folder)
            folder, name = os.path.split(path)
            if change.program:
                written = self._patterns[folder] if glob.has_magic(name) else self._written
                written[path] = Write(job.line, change.program)
                if change.replaces:
                    self._makers[change.word.rstrip("/")] = job, tuple(self._order.scopes)
            if not change.replaces:
                self._add_to(path, change.word, job, role)
        if self._makers:
            job.made_from = self._makers_of(job)

    def _add_to(self, path: str, word: str, job: Job, role: Role) -> None:
        earlier = self._added_to.get((job.line, path))
        self._added_to[job.line, path] = job
        if not earlier or earlier is job:
            return
        if role is Role.CHORE and self._order.implied:  # Such as joining the parts of a result
            job.after += (earlier,)
        else:
            self._plan.note(job.line, f"passes that overlap add to {word} side by side, so in any order.", "adding")

    def _makers_of(self, job: Job) -> tuple[Job, ...]:
        """Return the jobs that last replaced a file that this one names, or a folder above one, other passes aside."""
        found: dict[Job, None] = {}
        for word in _BETWEEN_WORDS.split(job.text):
            while word:
                maker, scopes = self._makers.get(word, (job, ()))
                if maker is not job and not self._order.is_other_pass(scopes):
                    found[maker] = None
                word = word.rpartition("/")[0]
        return tuple(found)

    def when_to_make(self, paths: Sequence[str]) -> str:
        """Say when mkdir runs: "now"; "later", as a job; or "twice", so that set-up can enter what a job removes."""
        for path in paths if self._found_missing else ():
            chain = [path, *map(str, PurePath(path).parents)]
            depth = max((number for number, each in enumerate(chain, 1) if each in self._found_missing), default=0)
            self._plan.markers.update(chain[:depth])
        found = [each for path in paths for each in self._writes_to(path)]
        is_harmless = all(write.program == "rm" or (write.program != "mv" and os.path.isdir(at)) for at, write in found)
        return "now" if not found else "twice" if is_harmless else "later"

    def set_up_looks(self, line: int, look: FileAccess, word: str, folder: str) -> None:
        if look is FileAccess.LISTS and not glob.has_magic(word):
            return
        look = FileAccess.LISTS if glob.has_magic(word) and look is FileAccess.MAY_READ else look
        path = absolute(word, glob.escape(folder) if look is FileAccess.LISTS else folder)
        is_missing = not (glob.glob(path) if look is FileAccess.LISTS else os.path.exists(path))
        if look is FileAccess.ENTERS:
            if is_missing and self._order.follows_jobs:
                raise InputError(f"The folder {word} does not exist before the jobs above have run. {ONE_JOB}")
            return
        is_test = look in (FileAccess.EXISTS, FileAccess.IS_FOLDER)
        if is_test:
            self._note_test(line, word, path, is_missing=is_missing)
        writer = next((write.line for _, write in self._writes_to(path)), 0) or self._line_adding_to(word, folder, look)
        if not writer and is_missing and look is not FileAccess.IS_FOLDER:
            writer = self._line_naming(word, look)
        if writer:
            raise InputError(f"This needs {word} before any job has run, but line {writer} may write it. {ONE_JOB}")
        scope = self._order.scopes[-1]
        if is_missing and scope.has_sure_work and look in (FileAccess.EXISTS, FileAccess.READS, FileAccess.LISTS):
            raise InputError(f"This needs {word} before any job has run, but the jobs above may write it. {ONE_JOB}")
        if self._order.follows_jobs:
            self._checks.append(Check(where=self._plan.where(line), word=word, path=path, look=look))
            self._order.add_check(self._checks[-1], after_all=scope.has_sure_work or not is_test)

    def set_up_ended(self) -> None:
        """Record the files' states only now, so that what set-up itself makes is no change."""
        for check in self._checks:
            check.seen = check.state()

    def _note_test(self, line: int, word: str, path: str, *, is_missing: bool) -> None:
        self._plan.tests_files = True
        if is_missing:
            self._found_missing.add(path)
        elif self._order.scopes[-1].kind is Kind.PASS and path not in self._found_missing and _is_empty_folder(path):
            text = f"this finds {word}, which is empty. If a run that was killed made it, remove it."
            self._plan.note(line, text, "empty folder")

    def _read_jobs(self) -> None:
        for job in self._unread:
            words = _BETWEEN_WORDS.split(job.text)
            self._named.update(dict.fromkeys(words, job.line))
            self._named_in.update((word.rpartition("/")[0], word) for word in words if "/" in word)
        self._unread.clear()

    def _line_adding_to(self, word: str, folder: str, look: FileAccess) -> int:
        """Return the line of a job that names a new file among those that this lists, or 0."""
        if look is not FileAccess.LISTS and not (look is FileAccess.READS and os.path.isdir(absolute(word, folder))):
            return 0
        self._read_jobs()
        pattern = word if look is FileAccess.LISTS else os.path.join(word, "*")
        named = self._named_in.get(os.path.dirname(pattern), "")
        is_new = named and fnmatchcase(named, pattern) and not glob.glob(absolute(named, folder))
        return self._named[named] if is_new else 0

    def _line_naming(self, word: str, look: FileAccess) -> int:
        self._read_jobs()
        is_surely_a_file = look is not FileAccess.MAY_READ or re.search(r"/|\.[a-z]", word)
        return self._named.get(word, 0) if is_surely_a_file else 0

    def _writes_to(self, path: str) -> Iterator[tuple[str, Write]]:
        """Yield the writes to a path, or to a folder that it lies in."""
        while (folder := os.path.dirname(path)) != path:
            if path in self._written:
                yield path, self._written[path]
            patterns = self._patterns.get(folder, {})
            yield from ((path, write) for pattern, write in patterns.items() if fnmatchcase(path, pattern))
            path = folder
