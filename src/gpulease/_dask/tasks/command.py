"""`command`: a shell command as a task."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Unpack

from gpulease._dask.tasks.task import Task
from gpulease._host.calls.launchers import with_launchers
from gpulease._host.child.shell import CommandResult, ShellCommand
from gpulease._host.files.server import file_server
from gpulease._host.files.shipment import plan_shipment
from gpulease._model.errors import InputError
from gpulease._model.option_types import RequestOptions
from gpulease._model.options import parse_variables
from gpulease._model.text import check_length

PathLike = str | os.PathLike[str]


def command(
    cmd: str | Sequence[PathLike | int | float],
    *,
    inputs: PathLike | Sequence[PathLike] | None = None,
    outputs: PathLike | Sequence[PathLike] | None = None,
    env: Mapping[str, object] | None = None,
    cwd: PathLike | None = None,
    **options: Unpack[RequestOptions],
) -> Task[[], CommandResult]:
    """Return a task that runs `cmd`: a string through a shell, a list without one.

    `env` adds to the worker's environment. `cwd` defaults to the current folder. The result has
    `returncode`, `stdout`, `stderr` and `usage`; a status other than 0 raises `CommandFailedError`.

    With `inputs` or `outputs` (files and folders, relative to `cwd`), the command runs in a scratch folder
    on its worker, and needs no shared disk.
    """
    folder = os.path.abspath(cwd or ".")
    shipment = plan_shipment(inputs, outputs, folder)
    job = ShellCommand(
        _check_command(cmd),
        parse_variables(env or {}, "env"),
        cwd=None if cwd is None else folder,
        caller_cwd=folder,
        shipment=file_server.sign(shipment) if shipment.inputs or shipment.outputs else None,
    )
    text = job.command if isinstance(job.command, str) else shlex.join(job.command)
    return Task(job, with_launchers(options, text, folder, job.env), is_command=True)


def _check_command(cmd: object) -> str | tuple[str, ...]:
    if isinstance(cmd, str):
        words: tuple[str, ...] = (cmd,)
    elif isinstance(cmd, list | tuple) and all(isinstance(w, str | os.PathLike | int | float) for w in cmd):
        words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in cmd)
    else:
        raise InputError(f"A command is a string or a list of strings, not {cmd!r}.")
    if not words or not words[0].strip():
        raise InputError("The command is empty.")
    if any("\0" in word for word in words):
        raise InputError("The command holds a NUL character, which no program can be given. Remove it.")
    for word in words:
        check_length(word)
    return cmd if isinstance(cmd, str) else words
