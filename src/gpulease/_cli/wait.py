"""`gpulease wait`, on the queue or on a run."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from gpulease._cli.flags import CommandParser, parse_ranges
from gpulease._cli.jobs import Target, verdict
from gpulease._host.file_locks import SHARED, hold_lock
from gpulease._host.file_watch import FileWatch
from gpulease._host.settings import queue_folder
from gpulease._jobs.queue import control, home
from gpulease._jobs.store.database import FILE, FIRST_JOB_BYTE, LOCK_FILE, WAITER_BYTE, StorageError, is_locked
from gpulease._jobs.store.jobs import Jobs
from gpulease._model.errors import ClusterError, DeadlockError, InputError
from gpulease._report.output import notify

_MOST_SHOWN = 20
_LIVENESS_POLL = 1  # No watch tells of an engine that is killed, or that runs on another host.
_STUCK_AFTER = 3  # Seconds in which nothing has changed


def wait(parser: CommandParser) -> int:
    """Wait until these jobs, or all, have ended. Exits with 0 only if all succeeded."""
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
        left_out = jobs.with_followers(own) if own else []
        if ids and set(ids) <= set(left_out):
            raise InputError(f"This is job {own}. It cannot wait for itself, nor for a job that comes after it.")
        watch = stack.enter_context(closing(FileWatch(folder / FILE)))
        changed_at = time.monotonic()
        while target.goes_on(ids, left_out):
            time.sleep(control.POLL)  # A busy engine writes all the time.
            if watch.wait(_LIVENESS_POLL):
                changed_at = time.monotonic()
            with suppress(StorageError, OSError, ClusterError):
                left_out = jobs.with_followers(own) if own else []
                if own and target.queue and time.monotonic() > changed_at + _STUCK_AFTER:
                    _refuse_deadlock(target.queue, own)
        target.tell_obstacles()
        return _sum_up(jobs, ids, left_out, began)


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


def _sum_up(jobs: Jobs, ids: Sequence[int], left_out: Sequence[int], began: float) -> int:
    """Name the jobs that did not succeed, and return the exit status."""
    among = f"id NOT IN ({','.join(map(str, left_out))})" + (f" AND id IN ({','.join(map(str, ids))})" if ids else "")
    if failed := jobs.listed(f"state = 'failed' AND {among} ORDER BY id"):
        from gpulease._cli.progress import print_failures
        from gpulease._jobs.run.run import Failure

        failures = [Failure.of(job["id"], job["command"], job["reason"], job["log"]) for job in failed]
        print_failures(failures, "job", notify)
    others = f"state NOT IN ('succeeded', 'failed') AND {among}"
    count = jobs.database.value(f"SELECT count(*) FROM jobs WHERE id > 0 AND {others}")
    verdicts = [verdict(job) for job in jobs.listed(f"{others} ORDER BY id LIMIT {_MOST_SHOWN}")]
    # Last, so that a job that is cleared just now is seen in one place or the other.
    cleared = jobs.cleared_since(began)
    gone = sorted(cleared.keys() & ids if ids else cleared)
    verdicts += (f"Job {id} did not succeed ({cleared[id]}), and has been cleared." for id in gone[:_MOST_SHOWN])
    count += len(gone)
    for line in verdicts[:_MOST_SHOWN]:
        notify(line)
    if count > _MOST_SHOWN:
        notify(f"{count - _MOST_SHOWN:,} more did not succeed.")
    return int(bool(failed or count))
