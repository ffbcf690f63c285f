"""What keeps a job from the pool once those that it follows have succeeded: a port, failures, or a clash."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpulease._host.child.shell import FailureLimit, ShellCommand
from gpulease._jobs.store.jobs import Jobs, Running
from gpulease._jobs.terms import Terms
from gpulease._jobs.watch.logs import remove
from gpulease._jobs.watch.referee import Referee
from gpulease._model.text import plural

_EAGER_POLL, _POLL = 0.05, 0.5  # Seconds between two looks at the records of watched jobs
_EAGER_FOR = 15  # After a start, when most files are opened
_FAILURES = "failures"


class _Failures(NamedTuple):
    """How many jobs of a submission with `--max-failures` have failed."""

    terms: Terms
    failed: int

    @property
    def are_too_many(self) -> bool:
        return self.failed >= self.terms.max_failures


class Gates:
    def __init__(
        self,
        jobs: Jobs,
        find: Callable[[str], tuple[int, Terms] | None],
        tell: Callable[[str], object],
        *,
        remote: bool,
    ) -> None:
        """`find` gives the job of a key in a folder of records."""
        self._jobs = jobs
        self._find = find
        self._tell = tell
        self._remote = remote
        self._taken: dict[int, Terms] = {}
        self._referees: dict[range, Referee] = {}  # By submission
        self._ports: dict[str, dict[int, Terms]] = {}  # The jobs in the pool that name each
        self._failures: dict[range, _Failures] = {}  # By submission
        self._unwanted: set[int] = set()
        self._running: set[int] = set()
        self._awaits_start = False
        self._eager_until = self._next_look = 0.0

    def begin_round(self) -> None:
        self._awaits_start = False
        for referee in self._referees.values():
            referee.begin_round()

    def obstacle(self, id: int, terms: Terms, *, is_retried: bool) -> str:
        """Return what the job waits for, or "" if it may start."""
        if terms.max_failures and self._has_too_many_failures(terms) and not is_retried:
            return "will not start, as too many jobs have failed"
        for port, is_launchers in terms.ports.items() if not self._remote else ():
            for other, theirs in self._ports.get(port, {}).items():
                # Within a script, one may be the other's client.
                is_shared = terms.is_script and terms.submission == theirs.submission
                if not is_shared or (is_launchers and theirs.ports[port]):
                    return f"waits for port {port}, which {self._jobs.progress.name_of(other)} names too"
        if terms.after and self._jobs.progress.may_be_undone(terms.after):
            return "waits until no clash can undo the job that it comes after"
        if terms.awaits_background and self._has_background_to_start(id, terms):
            self._awaits_start = True
            return "waits for a job in the background to start"
        return self._referee(terms).obstacle(id, terms) if terms.key else ""

    def why_hopeless(self, id: int, terms: Terms) -> str:
        return self._referee(terms).why_hopeless(id) if terms.key else ""

    def take(self, id: int, terms: Terms, command: ShellCommand, retries: int, *, is_retried: bool) -> ShellCommand:
        """Note that the job goes to the pool, and return its command with what its host must know."""
        if not (terms.folder or terms.ports):
            return command
        assert command.batch
        self._taken[id] = terms
        for port in terms.ports:
            self._ports.setdefault(port, {})[id] = terms
        ports = sorted(port for port, is_launchers in terms.ports.items() if is_launchers or not terms.is_script)
        limit = FailureLimit(f"{terms.folder}/{_FAILURES}/{id}", terms.max_failures, retries)
        batch = command.batch._replace(
            watch=self._referee(terms).take(id, terms) if terms.key else "",
            ports=tuple(ports) if self._remote else (),
            limit=limit if terms.max_failures and not is_retried else None,
        )
        return replace(command, batch=batch)

    def review(self, running: Sequence[Running], ended: Mapping[int, str | None], unused: Collection[int]) -> None:
        """Take in the news. `ended` has the output of each job that failed, and `unused` those that never began."""
        now = time.monotonic()
        self._running = {each.id for each in running}
        if any(time.time() < each.started + _EAGER_FOR for each in running):
            self._eager_until = now + _POLL
        is_due = now >= self._next_look
        if is_due:
            self._next_look = now + _EAGER_POLL / 2
        for referee in self._referees.values():
            own = {id: output for id, output in ended.items() if id in referee.books.in_pool}
            never = [id for id in unused if id in referee.books.in_pool]
            if own or never or referee.books.doomed or (is_due and referee.books.in_pool):
                referee.review(running, own, never)
        for id in self._taken.keys() & {*ended, *unused}:
            for port in self._taken.pop(id).ports:
                del self._ports[port][id]
                if not self._ports[port]:
                    del self._ports[port]

    def is_doomed(self, id: int) -> bool:
        return any(id in referee.books.doomed for referee in self._referees.values())

    def given_up(self, *, has_failures: bool) -> list[tuple[range, str]]:
        """Return the submissions whose waiting jobs are to be skipped, and why. A clash may yet undo a failure."""
        if has_failures:
            self._failures = {ids: self._count_failures(each.terms) for ids, each in self._failures.items()}
        full = {ids: each.failed for ids, each in self._failures.items() if each.are_too_many}
        if has_failures:
            self._unwanted.update(id for ids in full for id in self._taken if id in ids)
        busy = {terms.submission for terms in self._taken.values()} if full else set()
        return [(ids, f"{plural(full[ids], 'job')} had failed (--max-failures)") for ids in full if ids not in busy]

    def take_unwanted(self, under_way: Collection[int]) -> set[int]:
        """Return the jobs to take out of the pool. Those of the last call have been."""
        unwanted = self._unwanted.difference(under_way)
        self._unwanted = set()
        for referee in self._referees.values():
            referee.books.confirm_stops()
            unwanted |= referee.books.unwanted
            referee.books.unwanted = set()
        return unwanted

    def take_verdicts(self) -> tuple[dict[int, str], dict[int, str]]:
        """Return the jobs whose results no longer count, and those that have been undone, each with the cause."""
        doomed: dict[int, str] = {}
        undone: dict[int, str] = {}
        for referee in self._referees.values():
            doomed |= referee.books.newly_doomed
            undone |= referee.books.newly_undone
            referee.books.newly_doomed = {}
            referee.books.newly_undone = {}
        return doomed, undone

    @property
    def is_timing(self) -> bool:
        """Whether a job may start although none has ended."""
        return self._awaits_start or any(referee.starts.is_timing for referee in self._referees.values())

    def longest_sleep(self) -> float | None:
        if any(referee.books.doomed or referee.starts.is_timing for referee in self._referees.values()):
            return _EAGER_POLL
        if not any(referee.books.in_pool for referee in self._referees.values()):
            return None
        return _EAGER_POLL if time.monotonic() < self._eager_until else _POLL

    def close(self) -> None:
        while self._referees:
            self._referees.popitem()[1].close()

    def remove_finished(self) -> None:
        """Remove the records of the submissions that have no job left. A retry on this host may still need them."""
        for ids, referee in list(self._referees.items()):
            if (
                not (referee.books.in_pool or referee.books.doomed)
                and self._jobs.progress.first_unfinished(ids.start) >= ids.stop
            ):
                self._referees.pop(ids).close()
                if self._remote or not self._jobs.progress.folders_for_retries(ids):
                    remove(referee.books.folder)
                self._failures.pop(ids, None)

    def _has_background_to_start(self, id: int, terms: Terms) -> bool:
        waiting = (
            other for other, theirs in self._taken.items() if theirs.is_background and other not in self._running
        )
        return any(terms.submission.start <= other < id for other in waiting)

    def _referee(self, terms: Terms) -> Referee:
        if terms.submission not in self._referees:
            referee = Referee(terms.folder, self._jobs.progress, self._tell, remote=self._remote)
            referee.load(self._find)
            self._referees[terms.submission] = referee
        return self._referees[terms.submission]

    def _has_too_many_failures(self, terms: Terms) -> bool:
        if terms.submission not in self._failures:
            self._failures[terms.submission] = self._count_failures(terms)
        return self._failures[terms.submission].are_too_many

    def _count_failures(self, terms: Terms) -> _Failures:
        failed = self._jobs.progress.failed_among(terms.submission)
        self._referee(terms)  # It makes the folder, and removes it at the end.
        with suppress(OSError):
            self._list_failures(Path(terms.folder, _FAILURES), failed)
        return _Failures(terms, len(failed))

    def _list_failures(self, folder: Path, failed: Collection[int]) -> None:
        """Bring the files in line with the list of jobs. One of a job in the pool is ahead of that."""
        folder.mkdir(exist_ok=True)
        listed = {int(path.name) for path in folder.iterdir()}
        for id in set(failed) - listed:
            (folder / str(id)).touch()
        for id in listed - {*failed, *self._taken}:
            (folder / str(id)).unlink()
