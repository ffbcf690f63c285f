"""Finding out whether a program that no watch sees may run beside itself. What it does cannot be undone.

So it keeps bash's order, until one run has succeeded and changed no file but those that its job is known to write.
A change by anyone else counts against it, which costs only speed.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from gpulease._jobs.code.sources import is_foreign
from gpulease._jobs.terms import Terms
from gpulease._jobs.watch.clashes import shown
from gpulease._jobs.watch.removals import Removals

_LONGEST_SURVEY = 1  # Seconds, for which the engine stands still


class State(NamedTuple):
    inode: int
    changed: int
    size: int
    is_entered: bool  # It is a folder, and the survey has what is in it.


_NOT_ENTERED = State(0, 0, 0, False)

Survey = dict[str, State]
Step = tuple[int, int, str]  # A loop's line, a place in its passes, and the program there


class Trials:
    def __init__(self, watch_folder: str, tell: Callable[[str], object]) -> None:
        self._watch_folder = os.path.realpath(watch_folder)
        self._tell = tell
        self._is_harmless: dict[Step, bool] = {}
        self._on_trial: dict[int, tuple[Survey | None, Removals]] = {}

    def keeps_order(self, id: int, terms: Terms) -> bool:
        return bool(terms.unwatched_in) and not self._is_harmless.get(_step(id, terms))

    def begin(self, id: int, terms: Terms) -> None:
        if terms.unwatched_in and _step(id, terms) not in self._is_harmless:
            before = self._survey(terms.unwatched_in)
            self._on_trial[id] = before, Removals(path for path, state in (before or {}).items() if state.is_entered)

    def end(self, id: int) -> None:
        if id in self._on_trial:
            self._on_trial.pop(id)[1].close()

    def close(self) -> None:
        for id in list(self._on_trial):
            self.end(id)

    def judge(self, id: int, terms: Terms, name: str, is_recorded: Callable[[str], bool]) -> None:
        """Decide by a job that has succeeded, if it was on trial."""
        if id not in self._on_trial:
            return
        before, removals = self._on_trial[id]
        after = None if before is None else self._survey(terms.unwatched_in)
        gone = removals.paths()
        if before is None or after is None or gone is None:
            cause = f"{name} has too many files around it to tell which it writes"
        else:
            own = tuple(map(os.path.realpath, terms.own_paths))
            changed = _changed(before, after, gone)
            shared = min((path for path in changed if not (path.startswith(own) or is_recorded(path))), default="")
            cause = shared and f"{name} seems to write {shown(shared)}"
        self._is_harmless[_step(id, terms)] = not cause
        if cause:
            self._tell(
                f"{cause}. Only Python is watched, so the passes or calls from line {terms.lanes[-1].line} take turns. "
                "To have them side by side, have each write files of its own."
            )

    def _survey(self, places: Iterable[str]) -> Survey | None:
        """Return the state of all in these places but logs and libraries, or None if that takes too long."""
        deadline = time.monotonic() + _LONGEST_SURVEY
        our_output = {os.path.realpath(f"/proc/self/fd/{fd}") for fd in (1, 2)}
        found: Survey = {}
        tops = set(map(os.path.realpath, places))
        pending = list(tops)
        while pending:
            if time.monotonic() > deadline:
                return None
            path = pending.pop()
            if path in found or path in our_output or path == self._watch_folder:
                continue
            with suppress(OSError):
                status = os.stat(path)
                found[path] = State(status.st_ino, status.st_ctime_ns, status.st_size, False)
                if not stat.S_ISDIR(status.st_mode):
                    continue
                if path in tops or not (is_foreign(path) or path == os.path.dirname(self._watch_folder)):
                    with os.scandir(path) as entries:
                        pending += (os.path.realpath(each) if each.is_symlink() else each.path for each in entries)
                    found[path] = found[path]._replace(is_entered=True)
                else:
                    found[path] = _NOT_ENTERED
        return found


def _changed(before: Survey, after: Survey, gone: set[str]) -> set[str]:
    """Return what has changed. A folder counts if no entry explains that: on another host, a file came and went."""
    inodes = [{(path, state.inode) for path, state in each.items()} for each in (before, after)]
    entries = gone | {path for path, _ in inodes[0] ^ inodes[1]}
    changed = gone | {path for path, _ in before.items() ^ after.items()}
    return {path for path in changed - set(map(os.path.dirname, entries)) if after.get(path) != _NOT_ENTERED}


def _step(id: int, terms: Terms) -> Step:
    lane = terms.lanes[-1]
    return lane.line, id - lane.start, terms.program
