"""`gpulease jobs`, `logs`, `cancel`, `priority` and `retry`: on the queue, or on a run."""

import codecs
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpulease._cli.flags import CommandParser, parse_id, parse_ranges
from gpulease._host.settings import queue_folder
from gpulease._jobs.plan.flags import priority_in
from gpulease._jobs.queue import control, home
from gpulease._jobs.queue.restart import keep_current
from gpulease._jobs.store.database import FILE, RESTARTABLE_BYTE, Database, StorageError, is_locked
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._model.errors import InputError
from gpulease._model.text import as_sentence, format_duration, plain, plural, without_colour
from gpulease._report.output import notify

_MOST_SHOWN = 20  # Of the waiting jobs, of the failed ones, and of the other ended ones
_POLL = 0.1
_WIDEST_NAME, _WIDEST_REASON, _WIDEST_CAUSE = 40, 24, 32
_CHUNK = 1 << 20


class Target:
    def __init__(self, run_dir: Path | None) -> None:
        self.queue = None if run_dir else control.need_queue()
        self.jobs = self.queue.jobs if self.queue else jobs_of_run(run_dir or Path())
        self._told: set[str] = set()
        self.keep_up()

    def keep_up(self) -> bool:
        """Start a queue that was cut off, and return whether any process is there to run the jobs."""
        if self.queue:
            if not is_locked(self.queue.folder, RESTARTABLE_BYTE):  # An upgrade may have left it unable to go on.
                keep_current(self.queue)
            control.revive(self.queue)
            return self.queue.is_running or (self.queue.may_revive and self.jobs.any_going_on())
        if is_locked(self.jobs.database.folder):
            return True
        if self.jobs.any_going_on():
            with suppress(StorageError, FileNotFoundError):
                last_write = max(os.lstat(each).st_mtime for each in self.jobs.database.folder.iterdir())
                self.jobs.give_up("its run ended first", last_write)
        return False

    def tell_obstacles(self) -> None:
        """Say what keeps the jobs from starting, each thing once."""
        for obstacle in control.obstacles(self.queue) if self.queue else ():
            self._tell_once(obstacle)

    def goes_on(self, ids: Sequence[int], but: Sequence[int] = ()) -> bool:
        """Return whether any of these jobs, or of all, may yet end. A queue that cannot be read just now goes on."""
        try:
            goes_on = self.keep_up() and self.jobs.any_going_on(ids, but)
            if goes_on:
                self.tell_obstacles()
        except (StorageError, OSError) as error:
            if not self.queue or (isinstance(error, FileNotFoundError) and not home.has_queue(self.queue.folder)):
                raise
            self._tell_once(f"Still waiting, though the queue cannot be read: {error}")
            return True
        return goes_on

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            notify(message)

    def wait_until_heard(self) -> None:
        if not self.queue or self.queue.database.note(home.DESCRIPTION):
            control.wait_until_heard(self.jobs)


def jobs_of_run(folder: Path) -> Jobs:
    if not os.path.exists(folder / FILE):
        raise InputError(f"{folder} has no list of jobs. Give the folder that `gpulease run` named, once it has begun.")
    if not os.access(folder / FILE, os.R_OK | os.W_OK):
        raise InputError(f"The jobs in {folder} are another user's, or its disk cannot be written to.")
    return Jobs(Database(folder.absolute(), durable=False))


def jobs(parser: CommandParser) -> None:
    """List the jobs of your queue."""
    parser.add_flag("--all", "", "Leave out none, even if the list is long.")
    args = parser.parse("--run-dir", "--json")
    if not args.run_dir and not home.has_queue(queue_folder()):
        advice = "`gpulease submit` adds one. For a run, give --run-dir."
        print("[]" if args.json else f"You have no jobs on this host. {advice}")
        return
    target = Target(args.run_dir)
    jobs = target.jobs
    if args.json:
        texts = jobs.as_json("true ORDER BY id")
        print("[\n" + ",\n".join(texts) + "\n]" if texts else "[]")
    else:
        counts = {state: count for state, count in jobs.counts().items() if count}
        total = sum(counts.values())
        rows = jobs.listed("true ORDER BY id") if args.all or total <= 5 * _MOST_SHOWN else _most_telling(jobs)
        _print_table(rows)
        summary = ", ".join(f"{count:,} {state}" for state, count in counts.items()) or "No jobs"
        print(f"{summary}. --all shows the other {total - len(rows):,} too." if total > len(rows) else f"{summary}.")
    target.tell_obstacles()


def _most_telling(jobs: Jobs) -> list[dict[str, Any]]:
    parts = (
        ("state = 'running'", "id", -1),
        ("state = 'waiting'", "priority DESC, id", _MOST_SHOWN),
        ("state = 'failed'", "ended DESC", _MOST_SHOWN),
        ("state IN ('succeeded', 'cancelled', 'skipped')", "ended DESC", _MOST_SHOWN),
    )
    chosen = " UNION ".join(
        f"SELECT * FROM (SELECT id FROM jobs WHERE id > 0 AND {states} ORDER BY {order} LIMIT {most})"
        for states, order, most in parts
    )
    return jobs.listed(f"id IN ({chosen}) ORDER BY id")


def _print_table(jobs: Sequence[Mapping[str, Any]]) -> None:
    if not jobs:
        return
    now = time.time()
    here = f"{os.uname().nodename}:"
    headings = ("ID", "STATE", "PRIORITY", "GPUS", "TIME", "RESTARTS", "NAME", "COMMAND")
    rows = [_cells(job, now, here) for job in jobs]
    used = [column for column in range(len(headings) - 1) if any(row[column] for row in rows)]
    widths = [max(len(row[column]) for row in (headings, *rows)) for column in used]
    layout = "".join(f"{{{column}:{width}}}  " for column, width in zip(used, widths, strict=True)) + "{7}"
    most = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    print(plain("\n".join(_shortened(layout.format(*row), most) for row in (headings, *rows))))


def _cells(job: Mapping[str, Any], now: float, here: str) -> tuple[str, ...]:
    has_run = job["started"] and job["state"] not in (JobState.WAITING, JobState.SKIPPED)
    took = format_duration(round(max(0, (job["ended"] or now) - job["started"]), 1)) if has_run else ""
    gpus = ",".join(place.removeprefix(here) for place in job["gpus"]) if has_run else ""
    why = job["reason"].partition("\n")[0].partition(" (")[0].replace("exited with status", "exit").rstrip(".")
    state = job["state"] + (f" ({_shortened(why, _WIDEST_REASON)})" if why else "")
    name = _shortened(" ".join(job["name"].split()), _WIDEST_NAME)
    restarts = job["restarts"] and f"{len(job['restarts'])} ({_shortened(job['restarts'][-1]['cause'], _WIDEST_CAUSE)})"
    command = job["command"].replace("\n", " ")
    return str(job["id"]), state, str(job["priority"] or ""), gpus, took, restarts or "", name, command


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def logs(parser: CommandParser) -> None:
    """Print a job's output."""
    parser.add_positional("ID", "As `gpulease jobs` shows it.")
    parser.add_flag("-f --follow", "", "Go on until the job has ended.")
    args = parser.parse("--run-dir")
    id = parse_id(args.id)
    target = Target(args.run_dir)
    path = target.jobs.get(id)["log"]
    position = 0
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    while True:
        goes_on = args.follow and target.goes_on([id])
        with suppress(FileNotFoundError, IsADirectoryError, *[PermissionError] * goes_on), open(path, "rb") as log:
            log.seek(position)
            while data := log.read(_CHUNK):
                position += len(data)
                if sys.stdout.isatty():  # Progress bars may go back to the start of their line, and no more.
                    data = "\r".join(map(plain, without_colour(decoder.decode(data)).split("\r"))).encode()
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
        if not goes_on:
            break
        time.sleep(_POLL)
    job = target.jobs.get(id)
    if job["state"] != JobState.SUCCEEDED and (job["state"] != JobState.RUNNING or not position):
        notify(verdict(job))


def verdict(job: Mapping[str, Any]) -> str:
    state = JobState(job["state"])
    reason = job["reason"].rstrip(".")
    if state is JobState.FAILED:
        return f"Job {job['id']} failed. {as_sentence(reason)}."
    verb = "has" if state is JobState.SUCCEEDED else "was" if state.has_ended else "is"
    return f"Job {job['id']} {verb} {state}{f': {reason}' if reason else ''}."


def cancel(parser: CommandParser) -> None:
    """Stop jobs, or keep them from starting. The jobs that come after them are skipped."""
    parser.add_positional("ID", "Such as 7 or 10-20.", nargs="*")
    args = parser.parse("--run-dir")
    if not (ranges := parse_ranges(args.id)):
        raise InputError("Give the ids of the jobs to cancel, as in 7 or 10-20. `gpulease jobs` lists them.")
    target = Target(args.run_dir)
    before = target.jobs.cancel(target.jobs.within(ranges))
    target.wait_until_heard()
    late = {id: state for id, state in before.items() if state.has_ended and state is not JobState.SKIPPED}
    if late:
        id, state = next(iter(late.items()))
        more = f", and so had {len(late) - 1:,} more" if len(late) > 1 else ""
        notify(f"Job {id} had ended already ({state}){more}.")
    print(f"Cancelled {plural(len(before) - len(late), 'job')}.")


def priority(parser: CommandParser) -> None:
    """Move a job up or down."""
    parser.takes_negative_numbers = True
    parser.add_positional("ID", "As `gpulease jobs` shows it.")
    parser.add_positional("N", "Higher runs first.")
    args = parser.parse("--run-dir")
    id = parse_id(args.id)
    value = priority_in({"priority": args.n}, "The priority")
    target = Target(args.run_dir)
    target.jobs.set_priority(id, value)
    target.wait_until_heard()
    print(f"Job {id} has priority {value}.")


def retry(parser: CommandParser) -> None:
    """Run ended jobs again, and then those skipped because of them."""
    parser.add_positional("ID", "Such as 7 or 10-20.", nargs="*")
    parser.add_flag("--failed", "", "Retry all that have failed.")
    args = parser.parse()
    ranges = parse_ranges(args.id)
    if bool(ranges) == args.failed:
        raise InputError("Give the ids of the jobs to run again, or else --failed.")
    control.need_queue()
    queue = control.open_for_work({})
    with queue.database.transaction():
        ids = queue.jobs.within(ranges) or [job["id"] for job in queue.jobs.listed("state = 'failed'")]
        queue.jobs.retry(ids)
        was_on = bool(ids) and control.want(queue, queue.database.note(home.POOL, {}))
    print(f"Queued {plural(len(ids), 'job')} again.")
    if ids:
        control.launch(queue, was_on=was_on)
