"""What is done about a clash, and what the user is told: turns, a later start, or a wait for a port."""

import math
import re
import time
from collections.abc import Callable, Iterable, Sequence

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.books import Books
from gpulease._jobs.watch.clashes import shown
from gpulease._jobs.watch.index import CHANGES, FOLDERS, WRITES
from gpulease._jobs.watch.logs import Access
from gpulease._jobs.watch.starts import Starts

_JUST_BEFORE_FAILING = 10  # Seconds
_PORT_IN_USE = re.compile("address already in use|EADDRINUSE", re.IGNORECASE)
_WORD = re.compile(r"[A-Za-z]+|\d+")
_DATE_OR_TIME = re.compile(r"\d{2,4}(?:[-_:.T]?\d\d){2,5}")
_EXISTS = re.compile("FileExistsError|File exists")


class Remedies:
    def __init__(self, books: Books, starts: Starts, tell: Callable[[str], object]) -> None:
        self._books = books
        self._starts = starts
        self._tell = tell
        self._mended: dict[str, float] = {}  # When a job was first started again for each path, on the user's word
        self._told: set[str] = set()
        self.pulled: set[int] = set()  # Asked back from the pool, as they had not started

    def for_failure(self, id: int, output: str) -> None:
        """Look for a clash behind a failure, where the records alone show none."""
        if id not in self._starts.restarted and _PORT_IN_USE.search(output):
            self._note_port_in_use(id)
        elif id not in self._starts.restarted and _EXISTS.search(output):
            self._note_folder_in_the_way(id)

    def take_turns(self, earlier: Access, later: Access) -> str:
        lane = self._books.terms[later.job].lane_beside(self._books.terms[earlier.job])
        assert lane
        cause = self._books.describe(later, earlier)
        self.impose_turns(lane.line, cause)
        return cause

    def impose_turns(self, line: int, cause: str, advice: str = "give each its own files and ports") -> None:
        if line in self._starts.in_turns:
            return
        self._starts.in_turns.add(line)
        self._tell(
            f"{cause}. So the passes or calls from line {line} now take turns, and what has gone wrong runs again. "
            f"To have them side by side, {advice}."
        )
        self._pull(id for id, terms in self._books.in_pool.items() if not self._starts.is_its_turn(terms))

    def stagger(self, second: Access, first: Access) -> bool:
        """Start a job again later, if the two have only named a file by the same second. Returns whether they have."""
        began = self._books.running.get(second.job, math.inf)
        if began > second.time or not (second.kind in CHANGES and first.kind in CHANGES):
            return False
        if not watch.timed_part(second.path, began - 1, second.time):
            return False
        self._stagger(second, self._books.describe(second, first), [] if second.is_asked else [first.job])
        return True

    def keep_order_of_names(self, asked: Access) -> None:
        """Start a job again later, if its folder sorts by the time, and an earlier job has yet to make its own."""
        books = self._books
        before = self._starts.unnamed_before(asked.job, books.terms[asked.job])
        began = books.running.get(asked.job, 0)
        if (
            not (before and asked.detail)
            or asked.job in books.doomed
            or asked.time > began + watch.FIRST_SECONDS_OF_NAMES
        ):
            return
        ours, theirs = (set(_WORD.findall(books.progress.command_of(id))) for id in (asked.job, before))
        before_time = "".join(_DATE_OR_TIME.split(asked.detail)[:-1])
        if (ours - theirs).isdisjoint(_WORD.findall(before_time)):
            names = [books.progress.name_of(id) for id in (asked.job, before)]
            self._stagger(asked, f"{names[0]} makes {shown(asked.path)} before {names[1]} has made its own", [])

    def _stagger(self, access: Access, cause: str, others: Iterable[int]) -> None:
        program = self._books.terms[access.job].program
        if program not in self._starts.staggered:
            self._tell(f"{cause}: its name is the time. So one starts again, and such jobs start a second apart.")
            self._pull(id for id, terms in self._books.in_pool.items() if terms.program == program)
        self._starts.stagger(program, 2 * (access.time - self._books.running[access.job]) + 2)
        for job in [access.job, *others]:
            self._start_again(job, cause)

    def on_users_word(self, second: Access, first: Access) -> None:
        """Mend a clash between jobs that the user has put side by side: only in its first seconds, and only once."""
        kinds = WRITES + watch.TIMED_FOLDER + watch.BOUND
        began = self._books.running.get(second.job, 0)
        if first.job not in self._books.running or not (second.kind in kinds and first.kind in kinds):
            return
        if second.job in self._starts.restarted:
            if second.is_asked:
                self._tell_once(
                    "shared", f"{self._books.describe(second, first)}. They still run side by side, as asked."
                )
            return
        if second.time > began + watch.FIRST_SECONDS_OF_NAMES or self.stagger(second, first) or not second.is_asked:
            return
        cause = self._books.describe(second, first)
        if second.kind == watch.BOUND:
            self._wait_for_port(second.job, [first.job], cause)
        elif second.time < began + watch.FIRST_SECONDS and began < self._mended.setdefault(second.path, time.time()):
            self._tell_once("again", f"{cause}. So it starts again, once.")
            self._starts.not_before[second.job] = time.time() + 1
            self._start_again(second.job, cause)

    def tell_of_losses(self, paths: Iterable[str]) -> None:
        for path in paths:
            self._tell_once(
                "loss",
                f"A program that is not watched has changed {shown(path)}, and that cannot be undone. If it goes on "
                "from what the file holds, restore that and run again with 'wait' at the end of the loop's body.",
            )

    def _wait_for_port(self, id: int, holders: Sequence[int], cause: str) -> None:
        terms = self._books.terms[id]
        if holders := [each for each in holders if terms.is_background or each not in self._books.background]:
            self._tell_once("port", f"{cause}. So it starts again once that port is free. Use $GPULEASE_PORT instead.")
            self._starts.alone[id] = {terms.program, *(self._books.terms[each].program for each in holders)}
            self._start_again(id, cause)

    def _start_again(self, id: int, cause: str) -> None:
        self._starts.restarted.add(id)
        self._books.doom(id, cause)

    def _note_port_in_use(self, id: int) -> None:
        """Mend a clash over a port that native code has opened."""
        terms = self._books.terms[id]
        others = [
            each for each in self._books.running if each != id and self._books.terms[each].program == terms.program
        ]
        cause = f"{self._books.progress.name_of(id)} found its port in use"
        lanes = (terms.lane_beside(self._books.terms[each]) for each in self._books.running)
        if lane := next(filter(None, lanes), None):
            self.impose_turns(lane.line, cause)
            others = [each for each in self._books.running if each != id]
        if lane or time.time() < self._books.running.get(id, 0) + watch.FIRST_SECONDS_OF_NAMES:
            self._wait_for_port(id, others, cause)

    def _note_folder_in_the_way(self, id: int) -> None:
        """Mend a failure to make a folder that another job has just made."""
        for ours in self._books.index.of(id, FOLDERS)[-1:]:
            for theirs in self._books.index.at(ours.path, watch.MADE_FOLDER, but=id):
                has_raced = self._books.index.has_within(id, ours.path, watch.MISSED)
                if time.time() > ours.time + _JUST_BEFORE_FAILING:
                    return
                if has_raced:
                    self._start_again(id, self._books.describe(ours, theirs))
                elif theirs.job > id and self._books.terms[id].lane_beside(self._books.terms[theirs.job]):
                    self._books.doom(theirs.job, self.take_turns(ours, theirs))
                    self._start_again(id, self._books.describe(ours, theirs))

    def _tell_once(self, topic: str, text: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            self._tell(text)

    def _pull(self, ids: Iterable[int]) -> None:
        waiting = set(ids) - self._books.running.keys()
        self._books.unwanted |= waiting
        self.pulled |= waiting
