"""`gpulease queue` and its subcommands."""

import os
import time
from contextlib import suppress

from gpulease import __version__
from gpulease._cli.flags import POOL_FLAGS, Command, CommandParser, pool_flags
from gpulease._host.settings import SETTINGS_PREFIX, queue_folder, read_settings
from gpulease._jobs.pools.flags import for_queue
from gpulease._jobs.queue import control, home
from gpulease._jobs.queue import restart as processes
from gpulease._jobs.store.database import StorageError
from gpulease._jobs.store.jobs import JobState
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.text import parse_duration, plural
from gpulease._report.output import notify


def queue(parser: CommandParser) -> int | None:
    """Start, stop, restart, pause or clear your lasting queue on this host."""
    commands: dict[str, Command] = {
        command.__name__: command for command in (start, stop, restart, pause, resume, clear)
    }
    return parser.run_subcommand(commands, commands.__getitem__)


def start(parser: CommandParser) -> None:
    """Start the queue on these GPUs. The first `submit` starts it on all."""
    pool = for_queue(pool_flags(parser.parse(*POOL_FLAGS)))
    queue = control.open_for_work(pool)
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
    print(f"Your queue {'already ' if was_running else ''}runs, on {description}.")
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


def pause(parser: CommandParser, *, paused: bool = True) -> None:
    """Start no more jobs. Running jobs go on."""
    parser.parse()
    queue = control.find_queue() or home.Queue(queue_folder())

    def change() -> None:
        queue.database.set_note(home.IS_PAUSED, paused)
        queue.jobs.tell_engine()

    queue.database.even_if_full(change)
    if queue.is_running and queue.database.note(home.DESCRIPTION):
        control.wait_until_heard(queue.jobs)
    if paused:
        print("Your queue is paused. Running jobs go on, and no other starts.")
    else:
        print("Your queue is not paused now.")
        control.tell_obstacles(queue)


def resume(parser: CommandParser) -> None:
    """Start jobs again."""
    pause(parser, paused=False)


def clear(parser: CommandParser) -> None:
    """Forget the jobs that have ended, and remove their logs."""
    parser.add_flag("--older-than", "TIME", "Only those that ended this long ago, such as 7d.", default="0")
    older_than = parser.parse().older_than
    age = parse_duration(older_than, "--older-than", allow_zero=True) / 1000
    if age and not older_than.strip("0123456789. "):
        raise InputError(f"--older-than needs a unit, as in {older_than}d or {older_than}h.")
    queue = control.need_queue()
    count = queue.jobs.clear(time.time() - age)
    queue.set_notes({home.WARNINGS: None})
    with suppress(StorageError):
        queue.database.shrink()
    print(f"Cleared {plural(count, 'job')} that had ended, with the logs.")
