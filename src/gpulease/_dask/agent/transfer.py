"""Between a Dask task on a worker and the bytes that a runner takes and gives."""

import asyncio
import pickle
import socket
import sys
from collections.abc import Callable
from typing import NamedTuple, cast

from gpulease._dask.private.execution import Call, TaskFailed, needed_a_worker
from gpulease._dask.tasks.task import Task
from gpulease._host.child import pickling
from gpulease._host.child.shell import CommandResult, ShellCommand
from gpulease._host.child.state.packing import pack_as_it_is
from gpulease._host.child.tensors import Unpickled
from gpulease._host.child.wire import Buffer
from gpulease._host.supervisor.attempt import Outcome
from gpulease._model.errors import CommandFailedError, GPULeaseError, InputError, TransferError
from gpulease._model.messages import PickledError
from gpulease._model.text import plain

_LONGEST_TEXT = 4000
_INLINE_BYTES = 10**6  # Anything larger is handled in a thread, so that the worker stays responsive.


class Packed(NamedTuple):
    function: bytes
    arguments: list[Buffer]
    command: ShellCommand | None = None


async def pack(make_call: Callable[[], Call], input_bytes: int) -> Packed:
    try:
        return await asyncio.to_thread(_pack, make_call) if input_bytes > _INLINE_BYTES else _pack(make_call)
    except InputError:
        raise
    except Exception as error:
        raise TransferError(
            f"The task's arguments could not be pickled for the process that has its GPU: {error!r}. "
            "Pass plain data, and create other objects inside the task."
        ) from error


def _pack(make_call: Callable[[], Call]) -> Packed:
    function, args, kwargs = make_call()
    if isinstance(function, Task) and function._is_command:
        commands = [each for each in (function._load(), *args) if isinstance(each, ShellCommand)]
        if len(args) + len(kwargs) != (function._load() is ShellCommand.__call__):
            raise InputError("A command takes no arguments. Make one gpulease.command() for each command line.")
        return pack_command(commands[0])
    arguments, _ = pickling.dump((args, kwargs))
    return Packed(function._pack() if isinstance(function, Task) else pack_as_it_is(function), arguments)


def pack_command(command: ShellCommand) -> Packed:
    return Packed(b"", [pickle.dumps(((command,), {}))], command)


async def unpack(outcome: Outcome) -> object:
    """The task's result. Raises `TaskFailed` with its exception, if it had one."""
    reply = outcome.reply
    assert reply and outcome.usage
    try:
        if reply.plain and len(outcome.buffers[0]) < _INLINE_BYTES:
            value = pickling.load(outcome.buffers)
        else:  # It may import a framework, which takes seconds.
            value = await asyncio.to_thread(pickling.load, outcome.buffers)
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
    """A failure as Dask's clients take it. It is not opened here, which might import a framework."""
    buffers = [pickle.dumps(outcome.error)] if outcome.error else [bytes(buffer) for buffer in outcome.buffers]
    error = Unpickled(pickling.load, buffers)
    traceback = Unpickled(getattr, error, "__traceback__")
    return PickledError(pickle.dumps(error), pickle.dumps(traceback), plain(outcome.account[-_LONGEST_TEXT:]))
