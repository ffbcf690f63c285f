"""`gpulease queue` and its subcommands."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress

from gpulease import __version__
from gpulease._cli.flags import POOL_FLAGS, Command, CommandParser, pool_flags
from gpulease._host.settings import SETTINGS_PREFIX, queue_folder, read_settings
from gpulease._jobs.pools.flags import for_queue, limit_in, with_limit
from gpulease._jobs.queue import control, home
from gpulease._jobs.queue import restart as processes
from gpulease._jobs.queue.submission import remove_unused_records, remove_unused_snapshots
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import JobState
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.text import parse_duration, plural
from gpulease._report.output import notify


def queue(parser: CommandParser) -> int | None:
    """Start, stop, restart, limit, pause or clear your lasting queue on this host."""
    commands: dict[str, Command] = {
        command.__name__: command for command in (start, stop, restart, limit, pause, resume, clear)
    }
    return parser.run_subcommand(commands, commands.__getitem__)


def start(parser: CommandParser) -> None:
    """Start the queue on these GPUs. The first `submit` starts it on all."""
    parser.group_rare_flags()
    parser.add_limit_flag()
    pool = for_queue(pool_flags(parser.parse(*POOL_FLAGS)))
    queue = control.open_for_work(pool)
    if limit_in(pool) is not None:
        _set_limit(queue, None)
    if not pool and (queue.is_running or queue.may_revive):
        pool = queue.database.note(home.POOL)
    elif not pool and (earlier := queue.database.note(home.POOL)):
        notify(f"Note: last time it had {control.as_flags(earlier)}. With no flags, it takes all GPUs of this host.")
    if not queue.is_running:
        control.ledger_of(queue, pool)  # It refuses bad flags.
    with queue.database.transaction():
        was_running = control.want(queue, pool)
    queue.start()
    try:
        description = control.wait_until_up(queue)
    except ClusterError:
        if not was_running:
            processes.stop(queue)
        raise
    print(f"Your queue {'already ' if was_running else ''}runs, on {with_limit(description, queue.limit_with(pool))}.")
    control.tell_obstacles(queue)


def stop(parser: CommandParser) -> None:
    """End the queue's processes. Running jobs are stopped, and run again when it next starts."""
    parser.parse()
    if not (queue := _thawed_queue()):
        return
    processes.stop(queue)
    left = queue.jobs.counts()[JobState.WAITING]
    later = f" It keeps {plural(left, 'unfinished job')} for `{control.start_command(queue)}`." if left else ""
    print(f"Your queue is stopped.{later}")


def restart(parser: CommandParser) -> None:
    """Replace the queue's processes with the installed version. Running jobs go on."""
    parser.parse()
    if not (queue := _thawed_queue()):
        return
    if not (queue.database.note(home.IS_WANTED) and (queue.is_running or queue.may_revive)):
        raise InputError(f"Your queue is stopped. `{control.start_command(queue)}` starts it.")
    settings = {name: value for name, value in os.environ.items() if name.startswith(SETTINGS_PREFIX)}
    environ = queue.database.note(home.ENVIRON, {}) | settings
    read_settings()  # It refuses bad ones.
    queue.set_notes({home.IS_ASLEEP: None, home.PROBLEM: None, home.ENVIRON: environ})
    processes.restart(queue)
    description = control.wait_until_up(queue)
    running = queue.jobs.counts()[JobState.RUNNING]
    with_jobs = f", with {plural(running, 'running job')}" if running else ""
    print(f"Your queue has restarted as gpulease {__version__}, on {description}{with_jobs}.")
    control.tell_obstacles(queue)


def _thawed_queue() -> home.Queue | None:
    if not home.has_queue(folder := queue_folder()):
        print("You have no queue on this host.")
        return None
    processes.thaw(folder)
    return home.Queue(folder)


def limit(parser: CommandParser) -> None:
    """Hold at most N GPUs, whichever are free. It counts at once, and stops no job."""
    parser.takes_negative_numbers = True
    parser.add_positional("N", "A number, or none. Without it, print the present limit.", nargs="?")
    given = parser.parse().n
    queue = control.find_queue() or home.Queue(queue_folder())
    pool = queue.database.note(home.POOL, {})
    if given is not None:
        if not re.fullmatch(r"[0-9]{1,6}|none", given.lower()):
            raise InputError(f"{given!r} is no limit. Give a number of GPUs, or none.")
        if pool.get("gpus") == 0 and not home.is_remote(pool) and given != "0":
            raise InputError("Your queue was started with no GPUs. Run `gpulease queue stop`, and start it with some.")
        _set_limit(queue, int(given) if given.isdigit() else "none")
    most = queue.limit_with(pool)
    print("Your queue has no limit." if most is None else f"Your queue holds at most {plural(most, 'GPU')}.")
    query = "SELECT count(DISTINCT place.value) FROM jobs, json_each(gpus) AS place WHERE is_holding"
    if most is not None and (held := queue.database.value(query)) > most:
        print(f"Its running jobs have {held}, and go on.")
    control.tell_obstacles(queue)


def _set_limit(queue: home.Queue, most: int | str | None) -> None:
    _tell_engine(queue, {home.LIMIT: most, home.ACCEPTED: None})


def _tell_engine(queue: home.Queue, notes: Mapping[str, object]) -> None:
    def change() -> None:
        queue.set_notes(notes)
        queue.jobs.tell_engine()

    queue.database.even_if_full(change)
    if queue.is_running and queue.database.note(home.DESCRIPTION):
        control.wait_until_heard(queue.jobs)


def pause(parser: CommandParser, *, paused: bool = True) -> None:
    """Start no more jobs. Running jobs go on."""
    parser.parse()
    queue = control.find_queue() or home.Queue(queue_folder())
    _tell_engine(queue, {home.IS_PAUSED: paused})
    if paused:
        print("Your queue is paused. Running jobs go on, and no other starts.")
    else:
        print("Your queue is not paused now.")
        control.tell_obstacles(queue)


def resume(parser: CommandParser) -> None:
    """Start jobs again."""
    pause(parser, paused=False)


def clear(parser: CommandParser) -> None:
    """Forget the jobs that have ended, and remove their logs and snapshots."""
    parser.add_flag("--older-than", "TIME", "Only those that ended this long ago, such as 7d.", default="0")
    older_than = parser.parse().older_than
    age = parse_duration(older_than, "--older-than", allow_zero=True) / 1000
    if age and not older_than.strip("0123456789. "):
        raise InputError(f"--older-than needs a unit, as in {older_than}d or {older_than}h.")
    queue = control.need_queue()
    count = queue.jobs.clear(time.time() - age)
    queue.set_notes({home.WARNINGS: None})
    with suppress(StorageError):
        remove_unused_snapshots(queue)
        with queue.database.transaction():
            remove_unused_records(queue.jobs)
        queue.database.shrink()
    print(f"Cleared {plural(count, 'job')} that had ended, with the logs.")
