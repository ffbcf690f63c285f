"""One Slurm job: its script, its submission, and what Slurm says of it."""

import asyncio
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Status

from gpulease._child.shell import last_lines, read_tail
from gpulease._dask.jobqueue import BaseJob
from gpulease._devices.slurm_queries import call_slurm
from gpulease._model.errors import ClusterError

_FIND_MODULES = """\
for init in /etc/profile.d/modules.sh /etc/profile.d/*lmod.sh /etc/profile; do
    type module >/dev/null 2>&1 || { [ -r "$init" ] && . "$init"; }
done
python_before=$(command -v python3 python)"""
_LOAD_MODULE = 'module load {0} || {{ echo "gpulease: cannot load the module" {0} >&2; exit 1; }}'
_PREFER_MODULES_PYTHON = """\
for candidate in $(command -v python3 python); do
    grep -qxF "$candidate" <<<"$python_before" || { python=$candidate; break; }
done"""


class SlurmJob(BaseJob):
    def __init__(
        self,
        scheduler: str,
        name: str,
        *,
        directives: Sequence[str],
        modules: Sequence[str],
        worker_flags: Sequence[str],
        python: str | None,
        **options: Any,
    ) -> None:
        super().__init__(scheduler, name, python=python, **options)
        self.problem = ""  # Why Slurm refused it
        lines = [f"python={shlex.quote(python or sys.executable)}"]
        if modules:
            lines += [_FIND_MODULES, *(_LOAD_MODULE.format(shlex.quote(module)) for module in modules)]
            lines += [] if python else [_PREFER_MODULES_PYTHON]
        flags = shlex.join(["--name", name, "--threads", str(self.worker_cores), *worker_flags])
        # With exec, Slurm's signals reach the worker. jobqueue's own arguments are shell text already.
        extra = " ".join(options.get("worker_extra_args") or ())
        command = f'exec "$python" -m gpulease worker {flags} {extra}'.rstrip()
        self.rewrite(list(directives), lines, command)

    def check(self) -> None:
        """Raises if Slurm would refuse the job."""
        call_slurm([*shlex.split(self.submit_command), "--test-only"], self.job_script())

    async def start(self) -> None:
        try:
            output = await asyncio.to_thread(call_slurm, shlex.split(self.submit_command), self.job_script())
            self.note_submitted(output)
        except ClusterError as error:
            self.problem = str(error)  # Raised here, it would only be logged.
        self.status = Status.running

    async def close(self) -> None:
        if self.job_id and self.status != Status.closed:
            with suppress(ClusterError):  # Not in a thread: this also runs at exit, when none can start.
                call_slurm([*shlex.split(self.cancel_command), self.job_id])
        self.status = Status.closed

    def log_tail(self) -> str:
        path = Path(self.log_directory, f"{self.job_name}-{self.job_id}.err")
        return f"The end of its log, {path}:\n{last_lines(read_tail(str(path)), 15) or '(empty)'}"
