"""The exit statuses of `gpulease run`, and what the end of its own Slurm job means for it."""

import time
from contextlib import suppress

from gpulease._cli.output import notify
from gpulease._host.devices.slurm_queries import job_status
from gpulease._jobs.plan.plan import Plan
from gpulease._jobs.run.run import Run
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.job_end import EndCause, JobEndedError
from gpulease._model.settings import load_settings
from gpulease._model.units import format_duration

SUCCEEDED, FAILED, JOB_ENDED, INTERRUPTED = 0, 1, 75, 130
_SLURM_PATIENCE = 2


def refuse_endless_grace(plan: Plan, job: str) -> None:
    """Such a command would wait for the end of the job."""
    with suppress(ClusterError):
        status, settings = job_status(job, _SLURM_PATIENCE), load_settings()
        grace = max((each.request.grace(settings.grace) for each in plan.options()), default=0)
        if status.is_alive and status.end and 0 < (left := status.end - time.time()) < grace:
            raise InputError(
                f"Slurm job {job} has {format_duration(left)} left, and commands stop {format_duration(grace)} before "
                "its end, for their grace. Raise its --time, or lower --grace."
            )


def status_at_job_end(run: Run, error: JobEndedError) -> int:
    """Scripts ask for another job on JOB_ENDED, so that must not come without end."""
    notify(str(error), "yellow")
    if error.cause is EndCause.CANCELLED:
        return INTERRUPTED
    if error.cause is EndCause.TIME_LIMIT and not run.has_begun_any:
        notify("Error: no command could start in this job. Raise its --time.", "bold red")
        return FAILED
    return FAILED if run.fail_overdue(load_settings().max_job_ends) else JOB_ENDED


def raise_if_ending(job: str) -> None:
    """Slurm's own signal may be what has interrupted the run."""
    try:
        status = job_status(job, _SLURM_PATIENCE)
    except ClusterError:
        return
    if status.is_ending:
        raise JobEndedError.of(job, status.cause)
