"""A nanny that knows why its worker could not start, and does not try for ever."""

import asyncio
import errno
import logging
import tempfile
from typing import Any

from distributed import Nanny, Status, Worker

from gpulease._host.child.shell import describe_exit
from gpulease._model.errors import ClusterError, GPULeaseError

_MOST_FAILED_RESTARTS = 3  # In a row. One may be bad luck, such as a kill while it starts.
_ABOUT_START = ("Failed to start", "Failed to initialize", "Failed to restart", "Worker failed to connect")


def cause_of(error: BaseException) -> str:
    """Describe what is behind Dask's "failed to start"."""
    while isinstance(error, RuntimeError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, GPULeaseError):
        return str(error)
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
        return f"{cause}. Make room in {tempfile.gettempdir()}, or set TMPDIR."
    return cause


def _is_not_about_start(record: logging.LogRecord) -> bool:
    """The user gets the cause as an error, in place of Dask's tracebacks."""
    return not str(record.msg).startswith(_ABOUT_START)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    return not record.exc_info


class _Worker(Worker):
    """An error loses its cause on its way to the nanny, so this puts the cause in its text."""

    _problem = ""

    async def start_unsafe(self) -> Any:
        try:
            return await super().start_unsafe()
        except Exception as error:
            self._problem = cause_of(error)  # Now, because closing a half-made worker may fail too.
            raise

    async def __aenter__(self) -> Any:
        logging.getLogger("distributed.nanny").addFilter(_is_not_about_start)
        logging.getLogger("distributed.worker").addFilter(_has_no_traceback)
        try:
            return await super().__aenter__()
        except Exception as error:
            raise ClusterError(self._problem or cause_of(error)) from None
        finally:
            logging.getLogger("distributed.worker").removeFilter(_has_no_traceback)


class ExplainingNanny(Nanny):
    def __init__(self, scheduler: str, **options: Any) -> None:
        super().__init__(scheduler, worker_class=_Worker, **options)
        logging.getLogger("distributed.nanny").addFilter(_is_not_about_start)
        self.reasons: list[str] = []  # For closing
        self.problem = ""  # Why the latest start of its worker failed
        self.has_given_up = asyncio.Event()
        self._failures = 0
        self._exit_code = 0

    def close_gracefully(self, reason: str = "nanny-close-gracefully") -> None:
        self.reasons.append(reason)
        super().close_gracefully(reason)

    async def instantiate(self) -> Status:
        try:
            status = await super().instantiate()
        except TimeoutError:
            self._note_failure(f"it has not joined the scheduler in {self.death_timeout:g} s.")
            raise
        except Exception as error:
            self._note_failure(cause_of(error))
            raise
        if status == Status.running:
            self.problem, self._failures = "", 0
        else:
            self._note_failure(f"its process {describe_exit(self._exit_code)}.")
        return status

    def _note_failure(self, problem: str) -> None:
        self.problem = problem
        self._failures += 1
        if self._failures >= _MOST_FAILED_RESTARTS:
            self.has_given_up.set()

    def _on_worker_exit_sync(self, exitcode: int) -> None:
        self._exit_code = exitcode
        super()._on_worker_exit_sync(exitcode)
