"""Finding and starting the queue, and saying what is in its way."""

from __future__ import annotations

import json
import os
import shlex
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpulease._host.child.current import is_under_lease
from gpulease._host.settings import queue_folder, read_settings
from gpulease._jobs.pools.flags import find_gpus, limit_in
from gpulease._jobs.queue import home
from gpulease._jobs.queue.home import Queue, for_queue
from gpulease._jobs.queue.restart import keep_current
from gpulease._jobs.store import on_end
from gpulease._jobs.store.database import is_locked
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.lease import MASK_VARIABLES
from gpulease._model.text import plural
from gpulease._report.output import notify

if TYPE_CHECKING:
    from gpulease._ledger.ledger import Ledger

POLL = 0.02
_PATIENCE = 10  # Seconds, after which we say what we wait for
_MOST_STARTS = 2  # For one question. The first may meet processes that are just leaving.
_LITTLE_ROOM = 2 << 20


def find_queue() -> Queue | None:
    """Return the user's queue, and start it again if a reboot or a kill has cut off its work."""
    if not home.has_queue(folder := queue_folder()):
        return None
    queue = Queue(folder)
    if postponed := keep_current(queue):
        notify(postponed)
    revive(queue)
    return queue


def revive(queue: Queue) -> None:
    """Start a queue that was cut off, and give it a moment to find out what has become of its jobs."""
    if queue.revive():
        notify("The queue had been cut off, and is starting again.")
        give_up = time.monotonic() + _PATIENCE
        while queue.is_running and time.monotonic() < give_up:
            if queue.database.note(home.DESCRIPTION) or queue.database.note(home.PROBLEM):
                return
            time.sleep(POLL)


def need_queue() -> Queue:
    if queue := find_queue():
        return queue
    raise InputError("You have no queue on this host yet. `gpulease submit` starts one. For a run, give --run-dir.")


def open_for_work(pool: Mapping[str, Any], *, must_be_current: bool = False) -> Queue:
    """Return the queue, if it can take work from this shell. An empty `pool` means whatever it has."""
    queue = Queue(queue_folder())
    if postponed := keep_current(queue, is_submitting=True):
        if must_be_current:
            raise InputError(f"It could not do that yet. {postponed}")
        notify(postponed)
    stored = queue.database.note(home.POOL, {})
    if pool and pool != stored and (queue.is_running or _has_tries(queue)):
        remedy = "gpulease queue limit N" if pool == stored | {"gpus": limit_in(pool)} else "gpulease queue stop"
        raise InputError(f"Your queue runs already, with {as_flags(stored)}. To change that: {remedy}")
    if is_under_lease() and not (queue.is_running or (queue.may_revive and pool in ({}, stored))):
        raise InputError("A queue that a task starts would end with that task. Run `gpulease queue start` outside it.")
    if home.is_remote(pool or stored) or is_under_lease():
        return queue
    environ = environ_of(queue)  # Jobs get the queue's GPUs, so a shell that means others must not submit.
    for name in (*MASK_VARIABLES, "SLURM_JOB_ID"):
        if name in home.of_shell(os.environ) and os.environ[name] != environ.get(name):
            there = f"with {name}={environ[name]}" if name in environ else "without it"
            raise InputError(
                f"This shell has {name}={os.environ[name]}, and the queue was started {there}. Unset it, and choose "
                "GPUs with --pin; or run `gpulease queue stop` first."
            )
    return queue


def _has_tries(queue: Queue) -> bool:
    """Return whether jobs may be running, though no engine does."""
    from gpulease._host.parent.record import paths_in

    return queue.may_revive and bool(paths_in(queue.folder))


def environ_of(queue: Queue) -> dict[str, str]:
    """Return the environment in which the queue runs, or would."""
    return queue.database.note(home.ENVIRON) if queue.is_running or queue.may_revive else for_queue(os.environ)


def ledger_of(queue: Queue, pool: Mapping[str, Any]) -> tuple[Ledger, str]:
    """Return a ledger that says what can never run in the queue, and advice for that case."""
    if home.is_remote(pool):
        from gpulease._jobs.pools.choice import choose_pool

        chosen = choose_pool(pool)
        return chosen.ledger, chosen.advice
    from gpulease._host.offer import ledger_for

    settings = read_settings()
    inventory = find_gpus(pool, settings, environ=environ_of(queue))
    if pool:
        advice = f"The whole queue has {as_flags(pool)}. For all GPUs: gpulease queue stop; gpulease queue start"
    else:
        advice = "" if inventory.gpus else "To try it without GPUs: gpulease queue start --simulate 4"
    return ledger_for(inventory, settings), advice


def want(queue: Queue, pool: Mapping[str, Any]) -> bool:
    """Store that the queue is to run, in the transaction of its work. Returns whether it was on, if only asleep."""
    database = queue.database
    was_on = queue.is_running or (queue.may_revive and pool == database.note(home.POOL))
    if not was_on:
        for drains in queue.folder.glob(f"{home.DRAINS}.*"):
            drains.unlink()
        database.set_note(home.ENVIRON, environ_of(queue))
        database.set_note(home.POOL, pool)
        for name in (home.ACCEPTED, home.PROBLEM, home.DESCRIPTION, home.WARNINGS, home.HOSTS):
            database.set_note(name, None)
    if not database.note(home.IS_WANTED):
        database.set_note(home.IS_WANTED, True)
    if database.note(home.IS_ASLEEP):
        database.set_note(home.IS_ASLEEP, None)
        database.set_note(home.ACCEPTED, None)  # The host's GPUs may have changed.
    return was_on


def launch(queue: Queue, *, was_on: bool) -> None:
    if queue.start() and not was_on:
        pool = queue.database.note(home.POOL)
        limits = [as_flags(pool)] if pool else []
        if not home.is_remote(pool):
            limits += (f"{name}={os.environ[name]}" for name in MASK_VARIABLES if name in home.of_shell(os.environ))
        with_limits = f", with {' '.join(limits)}" if limits else ""
        notify(f"Started your queue{with_limits}. It takes jobs until `gpulease queue stop`.")
        if isinstance(limit := queue.database.note(home.LIMIT), int):
            notify(f"It holds at most {plural(limit, 'GPU')}, as `gpulease queue limit` has set.")
        if not home.is_remote(pool) and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
            notify("It uses only this node of the Slurm job. `gpulease run` uses them all.")
    tell_obstacles(queue)


def obstacles(queue: Queue) -> list[str]:
    """Return what keeps all its jobs from starting."""
    found = []
    if not queue.is_running:
        if not queue.jobs.any_going_on():
            return []
        if queue.may_revive:  # Another command is starting it, unless only a task has looked.
            return ["The queue is not running. Any gpulease command outside a job starts it."] * is_under_lease()
        waiting = queue.jobs.counts()[JobState.WAITING]
        left = plural(waiting, "unfinished job") if waiting or not on_end.pending(queue.jobs) else "an --on-end to run"
        return [f"The queue is stopped, with {left}. `{start_command(queue)}` starts it."]
    if queue.is_suspended:
        found.append(home.SUSPENDED)
    if queue.database.note(home.IS_PAUSED):
        found.append("The queue is paused. `gpulease queue resume` lets it go on.")
    if problem := queue.database.note(home.PROBLEM):
        found.append(f"The queue cannot work, and keeps trying: {problem}")
    disk = os.statvfs(queue.folder)
    if disk.f_bavail * disk.f_frsize < _LITTLE_ROOM:
        found.append(f"The disk of {queue.folder} is full, or nearly. Once it is, logs lose lines, and no job starts.")
    for folder in (queue.folder / "logs", queue.folder / "running"):
        if folder.exists() and not os.access(folder, os.W_OK | os.X_OK):
            found.append(f"No job can start, because you may not write to {folder}.")
    return found


def hindrances(queue: Queue) -> list[str]:
    """Return what keeps all its jobs from starting, or some."""
    found = obstacles(queue)
    if queue.is_running:
        found += queue.database.note(home.HOSTS, ())
        limit = queue.database.note(home.LIMIT)  # Under --gpus, a wider job would have been refused.
        if isinstance(limit, int) and (wide := _beyond_limit(queue, limit)):
            remedy = "`gpulease queue limit` raises that."
            found.append(f"Job {wide} needs more than the limit of {plural(limit, 'GPU')}. {remedy}")
    return found


def _beyond_limit(queue: Queue, limit: int) -> int:
    """Return a job that is ready, and that `queue limit` has left too few GPUs for; or 0."""
    from gpulease._jobs.plan.plan import CommandOptions

    kinds = queue.database.rows("SELECT kind, min(id) FROM jobs WHERE is_ready AND kind LIKE '{%' GROUP BY kind")
    return min(
        (id for kind, id in kinds if CommandOptions(json.loads(kind), folder="/").demand.least_gpus > limit), default=0
    )


def tell_obstacles(queue: Queue) -> None:
    for obstacle in hindrances(queue):
        notify(obstacle)


def wait_until_up(queue: Queue) -> str:
    """Wake the queue if it sleeps, and wait until its pool is open. Returns what it runs on."""
    from gpulease._jobs.pools import contact

    if queue.is_running and queue.is_suspended:
        raise ClusterError(home.SUSPENDED)
    starts = 0
    tell_at = time.monotonic() + _PATIENCE
    while not ((description := queue.database.note(home.DESCRIPTION)) and contact.is_open(queue.folder)):
        if queue.is_asleep:
            with queue.database.transaction():
                want(queue, queue.database.note(home.POOL))
        if problem := queue.database.note(home.PROBLEM):
            raise ClusterError(f"The queue cannot start: {problem}")
        if not queue.is_running:
            if starts >= _MOST_STARTS or not queue.may_revive:
                raise ClusterError(f"The queue has ended. There may be more in {queue.folder / home.LOG}.")
            starts += queue.start() or is_under_lease()  # Else another command is starting it.
        if tell_at and time.monotonic() > tell_at:
            notify("Waiting for the queue to start. It first lets the processes of its earlier jobs end.")
            tell_at = 0
        time.sleep(POLL)
    return str(description)


def wait_until_heard(jobs: Jobs) -> None:
    give_up = time.monotonic() + _PATIENCE
    while jobs.has_changes() and is_locked(jobs.database.folder):
        if time.monotonic() > give_up:
            notify("It is stored, but has not been acted on yet. Is the process that runs the jobs suspended?")
            return
        time.sleep(POLL)


def start_command(queue: Queue) -> str:
    """Return the command that starts it on the same GPUs."""
    pool = queue.database.note(home.POOL)
    return f"gpulease queue start {as_flags(pool)}" if pool else "gpulease queue start"


def as_flags(pool: Mapping[str, Any]) -> str:
    words = []
    for name, value in pool.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name}"] if each is True else [f"--{name}", str(each)]
    return shlex.join(words) or "all GPUs of this host"
