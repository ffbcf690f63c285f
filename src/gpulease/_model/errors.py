"""The errors and the warning that gpulease raises."""

from enum import StrEnum
from typing import Any, NamedTuple, Self


class GPULeaseError(Exception):
    """The base of gpulease's own errors. A task's own exception arrives as itself."""

    __module__ = "gpulease"
    reason = ""  # What became of a task, in words that can follow "It"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "gpulease"  # As tracebacks and pickles name it

    @classmethod
    def about(cls, subject: str, reason: str, details: str = "") -> Self:
        error = cls(f"{subject} {reason}{details}")
        error.reason = reason
        return error


class InputError(GPULeaseError, ValueError):
    """An option, setting or file cannot be used."""


class DriverError(GPULeaseError):
    """A GPU driver is installed but does not work."""


class ClusterError(GPULeaseError):
    """A scheduler, worker or Slurm job cannot start, cannot be reached, or is refused."""


class UnsatisfiableRequestError(GPULeaseError):
    """More was asked for than there can ever be."""


class DeadlockError(GPULeaseError):
    """The task waited for one that needs a GPU, while all were held by tasks that waited too. It was stopped."""


class NoLeaseError(GPULeaseError):
    """GPU code was reached without a lease that covers it."""


class TransferError(GPULeaseError):
    """A function, argument, result or exception could not be pickled, or a command's file could not be moved."""


class TaskTimeoutError(GPULeaseError, TimeoutError):
    """The task ran past its `timeout` and was killed."""


class TaskCrashedError(GPULeaseError):
    """The task's process ended without giving a result."""


class MemoryLimitError(GPULeaseError):
    """The task used more RAM or GPU memory than it asked for, and was killed."""


class CommandFailedError(GPULeaseError):
    """A command exited with a status other than 0."""

    def __init__(self, message: str, returncode: int = 1, stdout: str = "", stderr: str = "") -> None:
        super().__init__(message)
        self.returncode = returncode
        self.stdout = stdout
        self.stderr = stderr
        self.usage: Any = None


class GroupFailedError(GPULeaseError):
    """A rank of a group failed, and all were stopped. `rank` is the first that did, if that is known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class GPULeaseWarning(UserWarning):
    """Something that a user would want to know, such as why a task waits."""

    __module__ = "gpulease"


class EndCause(StrEnum):
    """Why a Slurm job ends, in words that can follow its name."""

    __module__ = "gpulease"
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


class PickledError(NamedTuple):
    """An error as Dask's clients take it. The scheduler need not be able to open it."""

    exception: bytes
    traceback: bytes
    text: str
