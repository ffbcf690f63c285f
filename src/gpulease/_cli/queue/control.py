"""Finding the queue, and `gpulease queue ...`."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpulease import __version__
from gpulease._cli.plain import tell
from gpulease._cli.settings import queue_folder, read_settings
from gpulease._jobs.queue import home
from gpulease._jobs.queue.environment import for_queue
from gpulease._jobs.queue.home import Queue
from gpulease._jobs.store.jobs import Jobs, State
from gpulease._jobs.store.locks import is_locked
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.units import plural
from gpulease._model.variables import MASK_VARIABLES

if TYPE_CHECKING:
    from gpulease._ledger.ledger import Ledger

POLL = 0.02
_PATIENCE = 10  # Seconds, after which we say what we wait for
_LITTLE_ROOM = 2 << 20


def find_queue() -> Queue | None:
    """One that has work goes on, if a reboot or a kill had ended it."""
    if not home.has_queue(folder := queue_folder()):
        return None
    queue = Queue(folder)
    _replace_other_version(queue)
    revive(queue)
    return queue


def revive(queue: Queue) -> None:
    if queue.revive():
        tell("The queue had been cut off, and is starting again.")


def need_queue() -> Queue:
    if queue := find_queue():
        return queue
    raise InputError("You have no queue on this host yet. `gpulease submit` starts one. For a run, give --run-dir.")


def open_for_work(pool: Mapping[str, Any]) -> Queue:
    """`pool` is empty for whatever it has. Nothing is stored until `want`."""
    queue = Queue(queue_folder())
    _replace_other_version(queue)
    stored = queue.database.note(home.POOL, {})
    if queue.is_running and pool and pool != stored:
        raise InputError(f"Your queue runs already, with {_as_flags(stored)}. To change that: gpulease queue stop")
    if not queue.is_running and home.is_under_lease():
        raise InputError("A queue that a task starts would end with that task. Run `gpulease queue start` outside it.")
    if home.is_remote(pool or stored) or home.is_under_lease():
        return queue
    environ = environ_of(queue)
    for name in (*MASK_VARIABLES, "SLURM_JOB_ID"):
        if name in os.environ and os.environ[name] != environ.get(name):
            there = f"with {name}={environ[name]}" if name in environ else "without it"
            raise InputError(
                f"This shell has {name}={os.environ[name]}, and the queue was started {there}. Unset it, and choose "
                "GPUs with --pin; or run `gpulease queue stop` first."
            )
    return queue


def environ_of(queue: Queue) -> dict[str, str]:
    """That in which it runs, or would."""
    return queue.database.note(home.ENVIRON) if queue.is_running or queue.may_revive else for_queue(os.environ)


def ledger_of(queue: Queue, pool: Mapping[str, Any], *, has_pins: bool = False) -> tuple[Ledger, str]:
    """It says what can never run there. With advice for that case."""
    if home.is_remote(pool):
        from gpulease._cli.pools import choose_pool

        with choose_pool(pool, ()) as chosen:
            return chosen.ledger, chosen.advice
    from gpulease._cli.host import ledger_for
    from gpulease._host.devices.discovery import discover

    count = None if has_pins else pool.get("gpus")  # Which of them the queue has chosen is not known here.
    settings = read_settings()
    inventory = discover(settings, count, pool.get("devices"), pool.get("simulate"), environ=environ_of(queue))
    if pool:
        advice = f"The whole queue has {_as_flags(pool)}. For all GPUs: gpulease queue stop; gpulease queue start"
    else:
        advice = "" if inventory.gpus else "To try it without GPUs: gpulease queue start --simulate 4"
    return ledger_for(inventory, settings), advice


def want(queue: Queue, pool: Mapping[str, Any]) -> None:
    """Within the transaction that stores the work. `launch` comes after."""
    database = queue.database
    if not queue.is_running:
        database.set_note(home.ENVIRON, environ_of(queue))
        database.set_note(home.POOL, pool)
        for name in (home.ACCEPTED, home.PROBLEM, home.DESCRIPTION, home.WARNINGS):
            database.set_note(name, None)
    if not database.note(home.IS_WANTED):
        database.set_note(home.IS_WANTED, True)


def launch(queue: Queue) -> None:
    if queue.start():
        pool = queue.database.note(home.POOL)
        limits = [_as_flags(pool)] if pool else []
        if not home.is_remote(pool):
            limits += (f"{name}={os.environ[name]}" for name in MASK_VARIABLES if name in os.environ)
        with_limits = f", with {' '.join(limits)}" if limits else ""
        tell(f"Started your queue{with_limits}. It runs until `gpulease queue stop`.")
        if not home.is_remote(pool) and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
            tell("It uses only this node of the Slurm job. `gpulease run` uses them all.")
    tell_obstacles(queue)


def obstacles(queue: Queue) -> list[str]:
    """What keeps all its jobs from starting."""
    database, found = queue.database, []
    if not queue.is_running:
        if not queue.jobs.any_going_on():
            return []
        left = plural(queue.jobs.counts()[State.WAITING], "unfinished job")
        return [f"The queue is stopped, with {left}. `{_start_again(queue)}` starts it."]
    if database.note(home.IS_PAUSED):
        found.append("The queue is paused. `gpulease queue resume` lets it go on.")
    if problem := database.note(home.PROBLEM):
        found.append(f"The queue cannot work, and keeps trying: {problem}")
    if (disk := os.statvfs(queue.folder)).f_bavail * disk.f_frsize < _LITTLE_ROOM:
        found.append(f"The disk of {queue.folder} is full. Jobs wait until there is room.")
    return found


def tell_obstacles(queue: Queue) -> None:
    for obstacle in obstacles(queue):
        tell(obstacle)


def start(pool: Mapping[str, Any]) -> None:
    queue = open_for_work(pool)
    if not pool and (queue.is_running or queue.may_revive):
        pool = queue.database.note(home.POOL)
    elif not pool and (earlier := queue.database.note(home.POOL)):
        tell(f"Note: last time it had {_as_flags(earlier)}. With no flags, it takes all GPUs of this host.")
    was_running = queue.is_running
    if not was_running:
        ledger_of(queue, pool)  # It refuses bad flags.
    with queue.database.transaction():
        want(queue, pool)
    queue.start()
    try:
        description = wait_until_up(queue)
    except ClusterError:
        if not was_running:
            _stop(queue)
        raise
    print(f"Your queue {'already ' if was_running else ''}runs, on {description}.")
    tell_obstacles(queue)


def wait_until_up(queue: Queue) -> str:
    """Returns what it runs on."""
    tell_at = time.monotonic() + _PATIENCE
    while not ((description := queue.database.note(home.DESCRIPTION)) and (queue.folder / home.CLUSTER_FILE).exists()):
        if problem := queue.database.note(home.PROBLEM):
            raise ClusterError(f"The queue cannot start: {problem}")
        if not queue.is_running:
            raise ClusterError(f"The queue has ended. There may be more in {queue.folder / home.LOG}.")
        if tell_at and time.monotonic() > tell_at:
            tell("Waiting for the queue to start. It first lets the processes of its earlier jobs end.")
            tell_at = 0
        time.sleep(POLL)
    return str(description)


def stop() -> None:
    if not home.has_queue(folder := queue_folder()):
        print("You have no queue on this host.")
        return
    queue = Queue(folder)
    _stop(queue)
    left = queue.jobs.counts()[State.WAITING]
    later = f" It keeps {plural(left, 'unfinished job')} for `{_start_again(queue)}`." if left else ""
    print(f"Your queue is stopped.{later}")


def _stop(queue: Queue) -> None:
    queue.database.set_note(home.IS_WANTED, False)
    tell_at = time.monotonic() + _PATIENCE
    while queue.is_running:
        if tell_at and time.monotonic() > tell_at:
            pid = queue.database.note(home.ENGINE, {}).get("pid")
            tell(f"Waiting for the queue (pid {pid}) to end. Each running job is killed at the end of its --grace.")
            tell_at = 0
        time.sleep(POLL)
    if queue.database.note(home.ENGINE):  # It was killed, and may have left processes.
        from gpulease._jobs.queue.leftovers import outlast

        outlast(queue.folder, read_settings().grace, remote=False)
    if queue.jobs.counts()[State.RUNNING]:
        queue.jobs.record([], [])


def set_paused(*, paused: bool) -> None:
    queue = find_queue() or Queue(queue_folder())
    with queue.database.transaction():
        queue.database.set_note(home.IS_PAUSED, paused)
        queue.jobs.tell_engine()
    if queue.is_running and queue.database.note(home.DESCRIPTION):
        wait_until_heard(queue.jobs)
    if paused:
        print("Your queue is paused. Running jobs go on, and no other starts.")
    else:
        print("Your queue is not paused now.")
        tell_obstacles(queue)


def wait_until_heard(jobs: Jobs) -> None:
    give_up = time.monotonic() + _PATIENCE
    while jobs.has_changes() and is_locked(jobs.database.folder):
        if time.monotonic() > give_up:
            tell("It is stored, but has not been acted on yet. Is the process that runs the jobs suspended?")
            return
        time.sleep(POLL)


def clear(older_than: float) -> None:
    queue = need_queue()
    count = queue.jobs.clear(time.time() - older_than)
    queue.database.set_note(home.WARNINGS, None)
    print(f"Cleared {plural(count, 'job')} that had ended, with the logs.")


def _replace_other_version(queue: Queue) -> None:
    if not (engine := queue.other_version()):
        return
    which = f"Your queue is run by gpulease {engine['version']} (pid {engine['pid']}), and this is {__version__}."
    if queue.jobs.any_going_on() or home.is_under_lease():
        tell(f"{which} It is replaced once it has no work. To do it now: gpulease queue stop; gpulease queue start")
        return
    tell(f"{which} Replacing it.")
    _stop(queue)
    queue.database.set_note(home.IS_WANTED, True)
    queue.start()


def _start_again(queue: Queue) -> str:
    """On the same GPUs."""
    pool = queue.database.note(home.POOL)
    return f"gpulease queue start {_as_flags(pool)}" if pool else "gpulease queue start"


def _as_flags(pool: Mapping[str, Any]) -> str:
    words = []
    for name, value in pool.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name}"] if each is True else [f"--{name}", str(each)]
    return shlex.join(words) or "all GPUs of this host"
