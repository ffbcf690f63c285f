"""Converting between a task and the bytes that a runner takes and gives."""

import asyncio
import pickle
import re
import socket
import sys
from typing import NamedTuple, cast

from gpulease._host.child.shell import CommandResult, ShellCommand
from gpulease._host.child.wire import Buffer, Unpickled, load
from gpulease._host.supervisor.attempt import Outcome
from gpulease._model.errors import CommandFailedError, GPULeaseError, PickledError, TransferError
from gpulease._model.text import plain

_LONGEST_TEXT = 4000
INLINE_BYTES = 10**6  # Anything larger is handled in a thread, so that the worker stays responsive.
_NO_DASK_HERE = re.compile(
    r"^No (worker|global client|clients) found|object not properly initialized|NoneType.*'(asyncio_loop|semaphore_\w+)'"
    r"|^Missing dependency "
)


class Returned(NamedTuple):
    value: object
    start: float  # On the scheduler's clock
    stop: float


class TaskFailed(Exception):
    """The carrier of a task's own exception, which may be one that must not pass through a coroutine."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class RunAgain(Exception):
    """The task needs another lease, which costs it no retry."""


class Packed(NamedTuple):
    function: bytes
    arguments: list[Buffer]
    command: ShellCommand | None = None


def pack_command(command: ShellCommand) -> Packed:
    return Packed(b"", [pickle.dumps(((command,), {}))], command)


async def unpack(outcome: Outcome) -> object:
    """Return the task's result. Raises `TaskFailed` with its exception, if it had one."""
    reply = outcome.reply
    assert reply and outcome.usage
    try:
        if reply.plain and len(outcome.buffers[0]) < INLINE_BYTES:
            value = load(outcome.buffers)
        else:  # It may import a framework, which takes seconds.
            value = await asyncio.to_thread(load, outcome.buffers)
    except Exception as error:
        what = "exception" if reply.failure else "result"
        raise TransferError(
            f"The task's {what} could not be unpickled by its worker on {socket.gethostname()}: {error!r}. "
            f"It must load without a GPU, in {sys.executable}.\n{reply.failure[-6000:]}".rstrip()
        ) from error
    if isinstance(value, CommandResult | CommandFailedError):
        value.usage = outcome.usage
    if reply.failure and needed_a_worker(value):
        raise GPULeaseError(
            "A leased task runs outside its Dask worker, so it has no get_worker(), and it computes collections in "
            "its own process. It has get_client(), and inside `with worker_client():` it computes on the cluster."
        ) from cast(Exception, value)
    if reply.failure:
        raise TaskFailed(value)
    return value


def pickled_error(outcome: Outcome) -> PickledError:
    """Return a failure as Dask's clients take it. It is not opened here, which might import a framework."""
    buffers = [pickle.dumps(outcome.error)] if outcome.error else [bytes(buffer) for buffer in outcome.buffers]
    error = Unpickled(load, buffers)
    traceback = Unpickled(getattr, error, "__traceback__")
    return PickledError(pickle.dumps(error), pickle.dumps(traceback), plain(outcome.account[-_LONGEST_TEXT:]))


def needed_a_worker(error: object) -> bool:
    """Return whether a task raised this by using Dask from its own process. Dask has no class for such errors."""
    return type(error) in (ValueError, RuntimeError, AttributeError) and bool(_NO_DASK_HERE.search(str(error)))
