"""`gpulease wait`, on the queue or on a run."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from gpulease._cli.flags import CommandParser, parse_ranges
from gpulease._cli.target import Target
from gpulease._host.file_locks import SHARED, hold_lock
from gpulease._host.file_watch import FileWatch
from gpulease._host.settings import queue_folder
from gpulease._jobs.queue import control, home
from gpulease._jobs.store import on_end
from gpulease._jobs.store.database import FILE, FIRST_JOB_BYTE, LOCK_FILE, WAITER_BYTE, StorageError, is_locked
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.errors import ClusterError, DeadlockError, InputError
from gpulease._model.lease import ON_END_VARIABLE
from gpulease._report.output import notify

_LIVENESS_POLL = 1  # No watch tells of an engine that is killed, or that runs on another host.
_STUCK_AFTER = 3  # Seconds in which nothing has changed


def wait(parser: CommandParser) -> int:
    """Wait until these jobs, or all, have ended, and print their summary. Exits with 0 only if all succeeded."""
    parser.add_positional("ID", "Such as 7 or 10-20.", nargs="*")
    args = parser.parse("--run-dir")
    ranges = parse_ranges(args.id)
    if not (args.run_dir or ranges or home.has_queue(queue_folder())):
        notify("You have no jobs on this host.")
        return 0
    target = Target(args.run_dir)
    jobs = target.jobs
    folder = jobs.database.folder
    own = int(os.environ.get("GPULEASE_JOB_ID", 0)) if os.environ.get(home.MARK) == str(folder) else 0
    with ExitStack() as stack:
        for byte in (WAITER_BYTE, *([FIRST_JOB_BYTE + own] if own else ())) if target.queue else ():
            stack.enter_context(hold_lock(folder / LOCK_FILE, byte, SHARED))
        began = time.time()
        ids = jobs.within(ranges)
        left_out = _left_out(jobs, own)
        if ids and set(ids) <= set(left_out):
            raise InputError(f"This is job {own}. It cannot wait for itself, nor for a job that comes after it.")
        watch = stack.enter_context(closing(FileWatch(folder / FILE)))
        changed_at = time.monotonic()
        named = set(ids)
        awaited = [*ids, *(id for id, those in on_end.pending(jobs) if named.issuperset(those))]
        while target.goes_on(awaited, left_out):
            time.sleep(control.POLL)  # A busy engine writes all the time.
            if watch.wait(_LIVENESS_POLL):
                changed_at = time.monotonic()
            with suppress(StorageError, OSError, ClusterError):
                left_out = _left_out(jobs, own)
                if own and target.queue and time.monotonic() > changed_at + _STUCK_AFTER:
                    _refuse_deadlock(target.queue, own)
        target.tell_obstacles()
        return _sum_up(jobs, ids, left_out, began, is_run=not target.queue)


def _left_out(jobs: Jobs, own: int) -> list[int]:
    """Return what may be waiting for this very command: its own job, those after it, and commands of --on-end."""
    end_commands = [id for id, _ in on_end.pending(jobs)] if own or ON_END_VARIABLE in os.environ else []
    return [*(jobs.with_followers(own) if own else ()), *end_commands]


def _refuse_deadlock(queue: home.Queue, own: int) -> None:
    """Raise if every running job is in `gpulease wait`, and the others need nothing but what those hold."""
    from gpulease._jobs.pools import contact
    from gpulease._model.messages import Question

    running = [id for (id,) in queue.database.rows("SELECT id FROM jobs WHERE is_holding")]
    if not all(is_locked(queue.folder, FIRST_JOB_BYTE + id) for id in running):
        return
    if control.obstacles(queue) or not queue.keeps_jobs:  # A cluster may grow, and has other clients.
        return
    status = contact.ask(queue.folder, Question.STATUS)
    if not status["others_waiting"] and all(gpu["health"] == "ok" for gpu in status["gpus"]):
        raise DeadlockError(
            f"Job {own} would wait for ever: each running job is in `gpulease wait`, for one of those or for a job "
            "that needs what they hold. Give `wait` the ids that it needs, or submit its last part with --after."
        )


def _sum_up(jobs: Jobs, ids: Sequence[int], left_out: Sequence[int], began: float, *, is_run: bool) -> int:
    """Print the summary, and return the exit status."""
    from gpulease._jobs.results.summary import MOST_SHOWN, tally_of

    among = f"id NOT IN ({','.join(map(str, left_out))})" + (f" AND id IN ({','.join(map(str, ids))})" if ids else "")
    tally = tally_of(jobs, among, is_run=is_run)
    # Last, so that a job that is cleared just now is seen in one place or the other.
    cleared = jobs.cleared_since(began)
    gone = sorted(cleared.keys() & ids if ids else cleared)
    tally.others += (f"Job {id} did not succeed ({cleared[id]}), and has been cleared." for id in gone[:MOST_SHOWN])
    tally.others += on_end.failures(jobs, range(min(ids), max(ids) + 1) if ids else None)
    for line in tally.lines("line" if is_run else "job", jobs.database.folder):
        notify(*line)
    return int(bool(gone) or tally.succeeded < tally.total)
