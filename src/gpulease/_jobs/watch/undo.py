"""Taking back what jobs have done to files, so that they can run again as if for the first time.

Appended lines are cut out of their file. Where it is not known who wrote which, all their jobs are undone together.
"""

import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from gpulease._host.child.site import gpulease_watch as watch
from gpulease._jobs.watch.appends import Appended, Appends, size_of, without
from gpulease._jobs.watch.index import APPENDS, CREATIONS, FOLDERS, WRITES, Index
from gpulease._jobs.watch.logs import Access, JobLog, remove
from gpulease._jobs.watch.times import CLOCK_SLACK, restore_folder_times


class Undo:
    def __init__(self, folder: str, index: Index, logs: Mapping[int, JobLog]) -> None:
        self._index = index
        self._logs = logs
        self._appends = Appends(folder)

    def entangled(self, jobs: Collection[int]) -> dict[int, str]:
        """Return the other jobs whose lines in a file depend on those of these jobs, each with that file.

        Either the lines cannot be told apart, or the others have seen that the file had its header.
        """
        found: dict[int, str] = {}
        for path in self._appended_by(jobs):
            appended = self._appended_to(path)
            ours = [appended[job] for job in jobs if job in appended]
            exact = (span for each in appended.values() for span in each.exact)
            doubtful = without((span for each in ours for span in each.guessed), exact)
            starts = (start for each in ours for start, stop in (*each.exact, *each.guessed) if stop > start)
            if 0 in starts or any(each.job in jobs and each.detail == "-1" for each in self._index.at(path, APPENDS)):
                found |= {each.job: path for each in self._index.at(path, watch.FOUND) if each.job not in jobs}
            for job, each in appended.items():
                if job not in jobs and without(doubtful, each.guessed) != doubtful:
                    found[job] = path
        return found

    def undo(self, jobs: Collection[int], asked_for: Iterable[str]) -> None:
        """Undo the jobs, whose processes are gone. What others have changed since stays, as do their folders."""
        accesses = [each for job in jobs for each in self._logs[job] if not each.is_asked]
        ends = {each.job: each.time for each in sorted(accesses, key=lambda each: each.time)}
        changes = [each for each in accesses if each.kind in WRITES + watch.MADE_FOLDER]
        latest: defaultdict[str, float] = defaultdict(float)
        for change in changes:
            latest[change.path] = max(latest[change.path], ends[change.job])
        kept = {path for path, end in latest.items() if _changed_at(path) > end + CLOCK_SLACK}
        kept.update(each.path for each in changes if self._may_be_edit(each))
        above = {str(folder) for path in asked_for for folder in Path(path).parents}
        kept.update(each.path for each in changes if each.kind == watch.MADE_FOLDER and each.path in above)
        full_folders = []
        for change in sorted(changes, key=lambda each: -each.time):
            if change.path not in kept and not self._is_needed(change, jobs):
                try:
                    self._take_back(change)
                except OSError:
                    full_folders += [change.path] if change.kind == watch.MADE_FOLDER else []
        for path in {each.path for each in accesses if each.kind in APPENDS and not self._may_be_edit(each)}:
            with suppress(OSError):
                self._take_out(path, jobs)
        for path in sorted(full_folders, reverse=True):  # They may have held only appended files, such as a log.
            with suppress(OSError):
                os.rmdir(path)
        restore_folder_times(self._index, jobs)

    def _may_be_edit(self, change: Access) -> bool:
        """Return whether an unwatched program was only taken to have changed a file that existed."""
        if change.kind == watch.SHELL_APPENDED:
            is_guess = self._index.has_within(change.job, change.path, watch.NAMED)
        else:
            is_guess = change.kind != watch.CREATED and change.detail.endswith(watch.UNSEEN)
        return is_guess and self._index.is_input(change.path)

    def _is_needed(self, change: Access, jobs: Collection[int]) -> bool:
        """Return whether a job that goes on counts on the folder, or has changed the file later."""
        if change.kind == watch.MADE_FOLDER:
            kinds = FOLDERS + watch.FOUND + watch.MISSED + WRITES + APPENDS
            users = [*self._index.at(change.path, kinds), *self._index.below(change.path, kinds)]
        else:
            users = [each for each in self._index.at(change.path, WRITES) if each.time > change.time]
        return any(each.job not in jobs for each in users)

    def _take_back(self, change: Access) -> None:
        saved = self._logs[change.job].saved(change.detail)
        if change.kind == watch.MADE_FOLDER:
            os.rmdir(change.path)
        elif change.kind in CREATIONS:
            remove(change.path)
        elif change.detail and os.path.lexists(saved):
            os.makedirs(os.path.dirname(change.path), exist_ok=True)
            if change.kind == watch.REMOVED_TREE and os.path.isdir(change.path):
                _merge(saved, change.path)
            elif saved.endswith(watch.IN_PLACE):
                shutil.copy2(saved, change.path)
            else:
                remove(change.path)
                shutil.move(saved, change.path)

    def _appended_by(self, jobs: Collection[int]) -> set[str]:
        return {each.path for job in jobs for each in self._index.of(job, APPENDS)}

    def _appended_to(self, path: str) -> dict[int, Appended]:
        jobs = {each.job for each in self._index.at(path, APPENDS)}
        return {job: self._appends.of(self._logs[job], path) for job in jobs}

    def _take_out(self, path: str, jobs: Collection[int]) -> None:
        appended = self._appended_to(path)
        others = (span for job, each in appended.items() if job not in jobs for span in each.exact)
        ours = (span for job, each in appended.items() if job in jobs for span in (*each.exact, *each.guessed))
        unwanted = without(ours, others)
        if unwanted and unwanted[-1][1] <= size_of(path):  # Else somebody has replaced it.
            self._appends.cut(path, unwanted)
        was_made = any(each.detail == "-1" for each in self._index.at(path, APPENDS))
        if was_made and not size_of(path) and appended.keys() <= set(jobs):
            os.unlink(path)


def _merge(saved: str, folder: str) -> None:
    """Put back what a folder has lost."""
    for name in os.listdir(saved):
        if not os.path.lexists(f"{folder}/{name}"):
            shutil.move(f"{saved}/{name}", f"{folder}/{name}")
        elif os.path.isdir(f"{saved}/{name}") and not os.path.islink(f"{saved}/{name}"):
            _merge(f"{saved}/{name}", f"{folder}/{name}")


def _changed_at(path: str) -> float:
    with suppress(OSError):
        return os.lstat(path).st_mtime
    return 0
