"""srun starts a command once for each of its tasks. Of those that are the same `gpulease run`, one does the work."""

import fcntl
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from gpulease._cli.plain import tell
from gpulease._host.devices import slurm
from gpulease._jobs.queue.home import is_under_lease
from gpulease._model.errors import InputError


@contextmanager
def once_for_all_tasks(folder: Path) -> Iterator[bool]:
    """Whether this task does the work. The others first wait for it, because some sites end a step with its first task.

    Each may have a script around it that gives it other arguments, so they agree through a claim in `folder`. It
    stays, for a task that starts late.
    """
    environ = os.environ
    if slurm.step_tasks(environ) < 2 or is_under_lease():
        yield True
        return
    me, step = slurm.task_number(environ), f"{slurm.job_id(environ)}.{environ.get('SLURM_STEP_ID')}"
    digest = hashlib.sha256(repr([slurm.step_tasks(environ), *sys.argv[1:]]).encode()).hexdigest()[:12]
    claim = folder / f".srun-{step}-{digest}"
    with ExitStack() as stack:
        try:
            file = stack.enter_context(_claim(claim, me))
            if (owner := int(file.read())) != me:
                tell(f"srun has started this command {slurm.step_tasks(environ)} times. Task {owner} runs it for all.")
                fcntl.flock(file, fcntl.LOCK_SH)
            else:
                fcntl.flock(file, fcntl.LOCK_EX)  # Anew, if it has run the same command before
        except OSError as error:
            raise InputError(
                f"The tasks of srun cannot agree in {folder} on who runs this: {error.strerror}. Leave out srun."
            ) from None
        yield owner == me


@contextmanager
def _claim(claim: Path, me: int) -> Iterator[IO[str]]:
    """It holds the number of the first task to come, which has it locked."""
    claim.parent.mkdir(parents=True, exist_ok=True)
    fd, draft = tempfile.mkstemp(dir=claim.parent, prefix=".srun-")
    with open(fd, "w+") as own:
        try:
            print(me, file=own, flush=True)
            fcntl.flock(own, fcntl.LOCK_EX)
            with suppress(FileExistsError):
                os.link(draft, claim)
        finally:
            os.unlink(draft)
        own.seek(0)
        with open(claim, "r+") as first:
            yield own if os.path.sameopenfile(fd, first.fileno()) else first
