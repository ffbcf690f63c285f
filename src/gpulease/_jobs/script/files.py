"""Files that tie set-up, or a resumed job, to jobs. Set-up runs first, so it must not need what jobs write."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import PurePath
from typing import NamedTuple

from gpulease._host.calls.files import absolute
from gpulease._jobs.plan.looks import FileAccess, Look
from gpulease._jobs.plan.plan import Check, Job, Plan
from gpulease._jobs.script.obstacles import CannotSpread
from gpulease._jobs.script.order import Kind, Order, Role, Scope
from gpulease._jobs.script.uses import Change

_BETWEEN_WORDS = re.compile(r"""[\s='"<>]+""")
_PATTERNS = (FileAccess.LISTS, FileAccess.READS_MANY, FileAccess.SEARCHES)


class Write(NamedTuple):
    line: int
    program: str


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
        self._listed: defaultdict[str, set[str]] = defaultdict(set)  # By folder, the patterns that jobs look for
        self._found_missing: set[str] = set()
        self._named: dict[str, int] = {}
        self._named_in: dict[str, str] = {}  # The latest in each folder
        self._unread: list[Job] = []  # Most scripts never ask what these name.
        self._work: dict[int, int] = {}  # By line: the number of its latest job that needs a GPU
        self._checks: list[Check] = []
        self._check: Check | None = None
        self._changes_at_check = 0
        self._is_check_placed = False

    def job_added(self, job: Job, changes: Iterable[Change], role: Role) -> None:
        if role is not Role.PROGRESS:
            self._unread.append(job)
        if role is Role.WORK:
            self._work[job.line] = job.number
        for change in changes:
            path = absolute(change.word, change.folder)
            folder, name = os.path.split(path)
            if change.program:
                written = self._patterns[folder] if glob.has_magic(name) else self._written
                written[path] = Write(job.line, change.program)
                if change.replaces:
                    self._makers[change.word.rstrip("/")] = job, tuple(self._order.scopes)
            if not change.replaces and role is Role.CHORE and self._order.implied:
                self._follow_earlier_part(path, job)
        if self._makers:
            job.made_from = self._makers_of(job)

    def job_lists(self, listings: Iterable[tuple[str, str]]) -> None:
        for folder, pattern in listings:
            self._listed[folder].add(pattern.replace("**/", "*"))

    def _follow_earlier_part(self, path: str, job: Job) -> None:
        """Have tools add to a file one after the other. They may join large parts, which sorting would copy again."""
        earlier = self._added_to.get((job.line, path))
        self._added_to[job.line, path] = job
        if earlier and earlier is not job:
            job.after += (earlier,)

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
            self._plan.markers.add(chain[:depth])
        if self._listed and any(map(self._would_be_listed, paths)):
            return "later"
        found = [each for path in paths for each in self._writes_to(path)]
        is_harmless = all(write.program == "rm" or (write.program != "mv" and os.path.isdir(at)) for at, write in found)
        return "now" if not found else "twice" if is_harmless else "later"

    def _would_be_listed(self, path: str) -> bool:
        """Return whether an earlier job would see this folder, or a new one above it, if set-up made it now."""
        chain = [PurePath(path), *PurePath(path).parents]
        return any(
            fnmatchcase(str(new.relative_to(above)), pattern)
            for new in takewhile(lambda each: not os.path.lexists(each), chain)
            for above in new.parents
            for pattern in self._listed.get(str(above), ())
        )

    def offer_spare(self, spare: Job) -> None:
        """Take the rest of the script as one job, which can run instead if a file changes that set-up looks at."""
        self._check = Check(looks=[], spare=spare)
        self._changes_at_check = self._order.changes_at_top
        self._is_check_placed = False

    def place_check(self, *, after_all: bool = True) -> Check | None:
        """Put the latest spare's check in the order, unless jobs have come between. Call it before a loop begins."""
        if not self._check or self._changes_at_check != self._order.changes_at_top:
            return None
        if not self._is_check_placed:
            self._is_check_placed = True
            self._checks.append(self._check)
            self._order.add_check(self._check, after_all=after_all)
        return self._check

    def set_up_looks(self, look: FileAccess, word: str, folder: str, lines: range, values: Sequence[str]) -> None:
        """Raise if jobs may change what set-up sees. `lines` are of the loop that it heads, `values` of its pass."""
        if look in (FileAccess.LISTS, FileAccess.READS_MANY) and not glob.has_magic(word):
            return
        if glob.has_magic(word) and look is FileAccess.MAY_READ:
            look = FileAccess.READS_MANY
        later = Look(word, absolute(word, glob.escape(folder) if look in _PATTERNS else folder), look.name)
        if look in _PATTERNS:
            look = FileAccess.LISTS if glob.has_magic(word) else FileAccess.MAY_READ
        path = absolute(word, glob.escape(folder) if look is FileAccess.LISTS else folder)
        is_missing = not (glob.glob(path) if look is FileAccess.LISTS else os.path.exists(path))
        may_write = CannotSpread(f"it looks at {word}, which the jobs before it may write")
        if look is FileAccess.ENTERS:
            if is_missing and self._order.follows_jobs:
                raise may_write
            return
        is_test = look in (FileAccess.EXISTS, FileAccess.IS_FOLDER)
        is_repeated = path in self._found_missing
        if is_test:
            self._note_test(lines.start, word, path, is_missing=is_missing)
        writer = next((write.line for _, write in self._writes_to(path)), 0) or self._line_adding_to(word, folder, look)
        is_mere_word = look is FileAccess.MAY_READ and is_missing and not re.search(r"/|\.[a-z]", word)
        if not writer and is_missing and look is not FileAccess.IS_FOLDER and not is_mere_word:
            self._read_jobs()
            writer = self._named.get(word, 0)
        if writer:
            raise CannotSpread(f"it looks at {word}, which line {writer} may write")
        if is_mere_word:
            return
        top, *inner = self._order.scopes
        if any(scope.has_worked for scope in inner if scope.kind is not Kind.LOOP):
            raise may_write
        if is_missing and not inner and top.has_sure_work and look is not FileAccess.IS_FOLDER:
            raise may_write
        named = (re.search(rf"(?<!\d){re.escape(each)}(?!\d)", os.path.relpath(path)) for each in values)
        is_own = not values or any(named)  # To this pass
        may_matter = (is_missing or not is_test) and not word.endswith(".sh")
        if (
            may_matter
            and (is_repeated or not is_own or (not is_test and not values))
            and self._other_passes_work(lines)
        ):
            raise may_write
        if top.has_changed_files:
            check = self.place_check(after_all=top.has_sure_work or not is_test)
            if check:
                check.looks.append(later)
            elif top.has_worked:
                raise may_write

    def set_up_ended(self) -> None:
        """Record the files' states only now, so that what set-up itself makes is no change."""
        for check in self._checks:
            check.looks = [look._replace(seen=look.state()) for look in dict.fromkeys(check.looks)]

    def _other_passes_work(self, lines: range) -> bool:
        """Return whether earlier passes have jobs that may write any file, apart from those on these lines."""
        starts = [scope.jobs.start for scope in self._order.scopes if scope.kind is Kind.LOOP]
        return bool(starts) and any(number >= starts[0] and line not in lines for line, number in self._work.items())

    def _note_test(self, line: int, word: str, path: str, *, is_missing: bool) -> None:
        self._plan.tests_files = True
        if is_missing:
            self._found_missing.add(path)
        elif self._order.scopes[-1].kind is Kind.PASS and path not in self._found_missing and _is_empty_folder(path):
            text = f"this finds {word}, which is empty. If a run that was cut off made it, remove it."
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

    def _writes_to(self, path: str) -> Iterator[tuple[str, Write]]:
        """Yield the writes to a path, or to a folder that it lies in."""
        while (folder := os.path.dirname(path)) != path:
            if path in self._written:
                yield path, self._written[path]
            patterns = self._patterns.get(folder, {})
            yield from ((path, write) for pattern, write in patterns.items() if fnmatchcase(path, pattern))
            path = folder
