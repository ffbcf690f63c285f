"""Stopping and replacing the queue's processes: on request, after an upgrade, or to be rid of `nice` and `ulimit`."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpulease import __version__
from gpulease._host.child.current import is_under_lease
from gpulease._host.child.process_limits import ProcessLimits
from gpulease._host.settings import read_settings
from gpulease._jobs.queue import home
from gpulease._jobs.queue.build import Build, this_build
from gpulease._jobs.queue.home import Queue
from gpulease._jobs.store.database import RESTARTABLE_BYTE, is_locked
from gpulease._jobs.store.jobs import JobState
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.lease import StopReason
from gpulease._report.output import notify

if TYPE_CHECKING:
    import psutil

_POLL = 0.02
_PATIENCE = 10  # Seconds, after which we say what we wait for
_KILL_AFTER = 5
_DO_IT_NOW = "To stop them and do it now: gpulease queue stop; gpulease queue start"


def keep_current(queue: Queue, *, is_submitting: bool = False) -> str:
    """Restart a queue that is outdated, or cannot give its jobs their submitters' limits.

    If that has to wait for running jobs, return a message that says so. It has to on other machines, and under a
    version before 0.4.0, where jobs have no parents of their own and end with the engine.
    """
    if not queue.is_running:
        return ""
    stored = queue.database.note(home.BUILD) if is_locked(queue.folder, RESTARTABLE_BYTE) else None
    is_outdated = not stored or this_build().replaces(Build(*stored))
    if not queue.is_running:  # It has just fallen asleep.
        return ""
    if stored and queue.keeps_jobs:
        gains, loses = _effect_on_limits(queue, is_submitting=is_submitting, is_needed=is_outdated)
        if (is_outdated or gains) and queue.may_revive and not (loses or is_under_lease()):
            if is_outdated:
                notify(
                    f"Restarting your queue with the gpulease that is installed now ({__version__}). Its jobs go on."
                )
            restart(queue)
    elif is_outdated:
        which = f"Your queue is run by {'an earlier build' if stored else 'an earlier version'} of gpulease"
        if is_under_lease() or not (queue.may_revive and _is_idle(queue)):
            when = "It is replaced once it has no work, or is paused and no job runs."
            return f"{which}, whose jobs would end with it. {when} {_DO_IT_NOW}"
        notify(f"{which}. Replacing it with {__version__}.")
        _stop_and_start(queue)
    return ""


def restart(queue: Queue) -> None:
    """Replace the queue's processes with those of this installation. It refuses if that would end a job."""
    if is_under_lease():
        raise InputError("A queue that a task starts would end with that task. Restart it from a shell.")
    if not queue.may_revive:
        raise InputError("Your queue has the GPUs of a Slurm job. Restart it from a shell in that job.")
    if queue.is_running and not (queue.keeps_jobs and is_locked(queue.folder, RESTARTABLE_BYTE)):
        if queue.database.value("SELECT 1 FROM jobs WHERE is_holding"):
            raise InputError(
                "Your queue uses other machines, or is of an earlier version, so its running jobs would end with "
                f"it. Run `gpulease queue pause`, and restart it once they have finished. {_DO_IT_NOW}"
            )
        _stop_and_start(queue)
        return
    _end_processes(queue)
    queue.start()


def stop(queue: Queue) -> None:
    """End the queue and its jobs, and return when all their processes are gone."""
    from gpulease._host.parent.record import paths_in

    queue.set_notes({home.IS_WANTED: False})
    _wait_for_end(queue)
    if paths_in(queue.folder) and queue.keeps_jobs and not is_under_lease():  # An engine knows what their ends mean.
        queue.start()
        _wait_for_end(queue)
    if (earlier := queue.database.note(home.ENGINE)) and not queue.is_running:
        _stop_without_engine(queue, keeps_jobs=bool(earlier.get("keeps_jobs")))


def thaw(folder: Path) -> None:
    """Let the queue's processes go on if they are frozen, since they may have its list locked."""
    _send(_processes(folder), signal.SIGCONT)


def _stop_without_engine(queue: Queue, *, keeps_jobs: bool) -> None:
    """Stop what an engine has left that was killed, or cannot start. The records of tries stay for the next."""
    from gpulease._host.parent.folder import Tries, stop_tries
    from gpulease._jobs.queue.recovery import note_cut_off, outlast_leftovers

    stop_tries(Tries(queue.folder).records, StopReason.QUEUE_STOPPED)
    if keeps_jobs:
        queue.database.even_if_full(lambda: queue.jobs.record([], []))
    else:
        outlast_leftovers(queue.folder, read_settings().grace, remote=False)
        note_cut_off(queue)


def _wait_for_end(queue: Queue) -> None:
    """Wait until the queue has ended, or another command has made it wanted again."""
    tell_at = time.monotonic() + _PATIENCE
    while queue.is_running and not queue.database.note(home.IS_WANTED):
        if tell_at and time.monotonic() > tell_at:
            pid = queue.database.note(home.ENGINE, {}).get("pid")
            notify(f"Waiting for the queue (pid {pid}) to end. Each running job is killed at the end of its --grace.")
            tell_at = 0
        time.sleep(_POLL)


def _stop_and_start(queue: Queue) -> None:
    stop(queue)
    queue.set_notes({home.IS_WANTED: True, home.IS_ASLEEP: None})
    queue.start()


def _is_idle(queue: Queue) -> bool:
    """Return whether stopping it would cost no job. After an upgrade, a guardian may find no engine to start."""
    if not queue.jobs.any_going_on():
        return True
    if queue.database.note(home.IS_PAUSED) and not queue.jobs.has_changes():
        return not queue.jobs.counts()[JobState.RUNNING]
    return bool(queue.database.note(home.ENGINE)) and not _has_engine(queue)


def _has_engine(queue: Queue) -> bool:
    return os.path.exists(f"/proc/{queue.database.note(home.ENGINE, {}).get('pid')}")


def _effect_on_limits(queue: Queue, *, is_submitting: bool, is_needed: bool) -> tuple[bool, bool]:
    """Return whether any job that waits would gain by a queue that is started from here, and whether any would lose.

    Only root can undo `nice` or a hard `ulimit`, so a queue cannot give a job more than it has inherited itself.
    """
    ours = ProcessLimits.of_this_process()
    theirs = ProcessLimits(*queue.database.note(home.LIMITS, ours))
    if not (theirs.withheld_from(ours) or (is_needed and ours.withheld_from(theirs))):
        return False, False
    query = "SELECT value FROM contexts WHERE id IN (SELECT context FROM jobs WHERE state = 'waiting')"
    waiting = [home.limits_in(json.loads(text)) for (text,) in queue.database.rows(query)]
    wanted = list(filter(None, [*waiting, ours if is_submitting else None]))
    gains = any(theirs.withheld_from(each) and not ours.withheld_from(each) for each in wanted)
    loses = any(ours.withheld_from(each) and not theirs.withheld_from(each) for each in wanted)
    return gains, loses


def _end_processes(queue: Queue) -> None:
    """End the guardian and the engine, also if they are frozen."""
    give_up = time.monotonic() + _PATIENCE
    while not (processes := _processes(queue.folder)) and queue.is_running:  # They may be starting.
        if time.monotonic() > give_up:
            raise ClusterError(f"The processes that hold {queue.folder} cannot be seen from here, as in a container.")
        time.sleep(_POLL)
    _send(processes, signal.SIGTERM, signal.SIGCONT)
    kill_at = time.monotonic() + _KILL_AFTER
    while processes := list(filter(_is_alive, processes)):
        if time.monotonic() > kill_at:
            _send(processes, signal.SIGKILL)
        time.sleep(_POLL)


def _processes(queue: Path) -> "list[psutil.Process]":
    import psutil  # Late, for the sake of `gpulease submit`

    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            match process.cmdline():
                case [_, "-P", "-m", str(main), "guardian" | "engine", folder, *_] if main.endswith(".queue.daemon"):
                    if process.uids().real == os.getuid() and os.path.samefile(folder, queue):
                        found.append(process)
    return found


def _is_alive(process: "psutil.Process") -> bool:
    from gpulease._host.child import tree

    return process.is_running() and not tree.is_zombie(process.pid)


def _send(processes: "list[psutil.Process]", *numbers: int) -> None:
    for process in processes:
        with suppress(OSError):
            for number in numbers:
                os.kill(process.pid, number)
