"""The end of a Slurm job, in words for its user."""

from enum import StrEnum

from gpulease._model.errors import ClusterError, TaskTimeoutError


class EndCause(StrEnum):
    TIME_LIMIT = "is at its time limit"
    PREEMPTED = "is pre-empted"
    CANCELLED = "was cancelled"

    def of(self, job: str) -> str:
        return f"Slurm job {job} {self}"


class JobEndedError(ClusterError):
    """The cluster has no workers but those of its own job, which is ending."""

    cause: EndCause

    @classmethod
    def of(cls, job: str, cause: EndCause) -> "JobEndedError":
        error = cls(f"{cause.of(job)}, so the work that is left cannot run in it.")
        error.cause = cause
        return error


def too_many_ends(subject: str, count: int) -> TaskTimeoutError:
    return TaskTimeoutError.about(
        subject,
        f"was stopped by the end of {count} Slurm jobs, and has not finished. Raise --time (walltime= in Python), or "
        "have it go on from a checkpoint. If it does that already, raise the setting gpulease.max-job-ends.",
    )
