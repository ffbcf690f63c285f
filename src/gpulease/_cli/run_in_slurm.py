"""`gpulease run` inside a Slurm job: which of srun's tasks does the work, and its exit status when the job ends."""

import hashlib
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpulease._host.child.current import is_under_lease
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm import job_status
from gpulease._host.file_locks import SHARED, create_lock_file, hold_lock, is_locked
from gpulease._jobs.plan.plan import Plan
from gpulease._jobs.run.run import Run
from gpulease._jobs.watch.logs import remove
from gpulease._model.errors import ClusterError, EndCause, InputError, JobEndedError
from gpulease._model.settings import load_settings
from gpulease._model.text import format_duration
from gpulease._report.output import notify

SUCCEEDED, FAILED, JOB_ENDED, INTERRUPTED = 0, 1, 75, 130
_SLURM_PATIENCE = 2
_POLL = 0.25


def refuse_endless_grace(plan: Plan, job: str) -> None:
    """Refuse a grace that is longer than the rest of the job: its command would never start."""
    with suppress(ClusterError):
        status = job_status(job, _SLURM_PATIENCE)
        default = load_settings().grace
        grace = max((each.request.grace(default) for each in plan.options()), default=0)
        left = (status.end or 0) - time.time()
        if status.is_alive and 0 < left < grace:
            raise InputError(
                f"Slurm job {job} has {format_duration(left)} left, and commands stop {format_duration(grace)} before "
                "its end, for their grace. Raise its --time, or lower --grace."
            )


def status_at_job_end(run: Run, error: JobEndedError) -> int:
    """Return the exit status. Scripts ask for another job on JOB_ENDED, so that must not come without end."""
    notify(str(error), "yellow")
    if error.cause is EndCause.CANCELLED:
        return INTERRUPTED
    if error.cause is EndCause.TIME_LIMIT and not run.has_begun_any:
        notify("Error: no command could start in this job. Raise its --time.", "bold red")
        return FAILED
    return FAILED if run.fail_overdue(load_settings().max_job_ends) else JOB_ENDED


def raise_if_ending(job: str) -> None:
    """Raise `JobEndedError` if it is Slurm's own signal that has interrupted the run."""
    status = None
    with suppress(ClusterError):
        status = job_status(job, _SLURM_PATIENCE)
    if status and status.is_ending:
        raise JobEndedError.of(job, status.cause)


@contextmanager
def once_for_all_tasks(folder: Path) -> Iterator[bool]:
    """Yield whether this task does the work. The others first wait, because some sites end a step with its first task.

    Each may have a script around it that gives it other arguments, so they agree through a claim in `folder`. It
    stays for a task that starts late, until a later run finds that its Slurm job has ended.
    """
    tasks = slurm.step_tasks(os.environ)
    if tasks < 2 or is_under_lease():
        yield True
        return
    me = str(slurm.task_number(os.environ))
    step = f"{slurm.job_id(os.environ)}.{os.environ.get('SLURM_STEP_ID')}"
    digest = hashlib.sha256(repr([tasks, *sys.argv[1:]]).encode()).hexdigest()[:12]
    claim = folder / f".srun-{step}-{digest}"
    lock_file = Path(f"{claim}.lock")
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            create_lock_file(lock_file)
            stack.enter_context(hold_lock(lock_file, 0, SHARED))  # First, so that no claim is seen without its lock
            with suppress(FileExistsError):
                claim.symlink_to(me)
            owner = os.readlink(claim)
            if owner != me:
                stack.close()
                notify(f"srun has started this command {tasks} times. Task {owner} runs it for all.")
                while is_locked(lock_file, 0):
                    time.sleep(_POLL)
        except OSError as error:
            raise InputError(
                f"The tasks of srun cannot agree in {folder} on who runs this: {error.strerror}. Leave out srun."
            ) from None
        if owner == me:
            _remove_old_claims(folder)
        yield owner == me


def _remove_old_claims(folder: Path) -> None:
    """Remove this user's claims of the Slurm jobs that have ended."""
    with suppress(OSError, ClusterError):
        old = {}
        for lock_file in folder.glob(".srun-*.lock"):
            job = lock_file.name.removeprefix(".srun-").partition(".")[0]
            is_own = lock_file.stat().st_uid == os.geteuid()
            if is_own and job != slurm.job_id(os.environ) and not is_locked(lock_file, 0):
                old[lock_file] = job
        known = slurm.queued_jobs("") if old else {}
        for lock_file in [lock_file for lock_file, job in old.items() if job not in known]:
            for path in folder.glob(f"{lock_file.stem}*"):
                remove(str(path))
