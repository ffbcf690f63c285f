"""Between a Dask task on a worker and the bytes that a runner takes and gives."""

from __future__ import annotations

import asyncio
import pickle
import re
import socket
import sys
from typing import NamedTuple, cast

import cloudpickle
from dask.typing import Key

from gpulease._core.errors import CommandFailedError, GPULeaseError, InputError, TransferError
from gpulease._plugins import execution, internals
from gpulease._runner import pickling
from gpulease._runner.attempt import Outcome
from gpulease._runner.shell import CommandResult, ShellJob
from gpulease._runner.wire import Buffer
from gpulease._tasks.task import Task

_NO_DASK_HERE = re.compile(
    r"^No (worker|global client|clients) found|object not properly initialized|NoneType.*'(asyncio_loop|semaphore_\w+)'"
    r"|^Missing dependency "
)
_RUN_JOB = pickle.dumps(ShellJob.__call__)
_INLINE_BYTES = 10**6  # Anything larger is handled in a thread, so that the worker stays responsive.


class Packed(NamedTuple):
    function: bytes
    arguments: list[Buffer]
    job: ShellJob | None = None  # If it is a command


async def pack(node: internals.GraphNode, inputs: dict[Key, object], input_bytes: int) -> Packed:
    try:
        return await asyncio.to_thread(_pack, node, inputs) if input_bytes > _INLINE_BYTES else _pack(node, inputs)
    except InputError:
        raise
    except Exception as error:
        raise TransferError(
            f"The task's arguments could not be pickled for the process that has its GPU: {error!r}. "
            "Pass plain data, and create other objects inside the task."
        ) from error


def _pack(node: internals.GraphNode, inputs: dict[Key, object]) -> Packed:
    function, args, kwargs = execution.call_of(node, inputs)
    if isinstance(function, Task) and function._is_command:
        jobs = [each for each in (function._load(), *args) if isinstance(each, ShellJob)]
        if len(args) + len(kwargs) != (function._load() is ShellJob.__call__):
            raise InputError("A command takes no arguments. Make one gpulease.command() for each command line.")
        return pack_command(jobs[0])
    arguments, _ = pickling.dump((args, kwargs))
    return Packed(function._pack() if isinstance(function, Task) else cloudpickle.dumps(function), arguments)


def pack_command(job: ShellJob) -> Packed:
    return Packed(_RUN_JOB, [pickle.dumps(((job,), {}))], job)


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
    if reply.failure and type(value) in (ValueError, RuntimeError, AttributeError) and _NO_DASK_HERE.search(str(value)):
        raise GPULeaseError(
            "A leased task runs outside its Dask worker, so it cannot use get_worker(), get_client(), "
            "worker_client(), futures, persisted collections, or Dask's Lock, Semaphore, Event, Queue and "
            "Variable. Do that in an ordinary task, which submits the GPU work."
        ) from cast(Exception, value)
    if reply.failure:
        raise execution.TaskFailed(value)
    return value
