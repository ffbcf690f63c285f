"""One Slurm job: its script, its submission, and what Slurm says of it."""

import asyncio
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Status

from gpulease._dask.deploy.slurm.directives import as_arguments, environment_for_sbatch, quoted
from gpulease._dask.private.jobqueue import BaseJob
from gpulease._host.child.shell import last_lines, read_tail
from gpulease._host.devices.slurm_queries import call_slurm, error_log, on_cluster
from gpulease._model.errors import ClusterError

_NO_START_TIME = "allocation failure"  # How --test-only says that it cannot tell when the job would start
_NO_SUCH_NODE = "node configuration is not available"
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
    job_id: str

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
        self.quote_log_paths(quoted)
        self.problem = ""  # Why Slurm refused it
        self.cluster = ""  # The one that has the job, if that was a choice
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
        """Raise if Slurm would refuse the job."""
        try:
            self._sbatch("--test-only")
        except ClusterError as error:
            if _NO_START_TIME not in str(error):
                raise
            # That also comes while nodes are down or a limit is reached. Only a submission tells, and not a held one.
            _cancel(self.cancel_command, *_submitted(self._sbatch("--begin=now+2minutes", "--mail-type=NONE")))

    def fits(self, partition: str) -> bool:
        """Whether the partition has a node for it that is in service, busy or not."""
        try:
            self._sbatch("--test-only", f"--partition={partition}")
        except ClusterError as error:
            return _NO_SUCH_NODE not in str(error)
        return True

    async def start(self) -> None:
        try:
            self.job_id, self.cluster = _submitted(await asyncio.to_thread(self._sbatch))
        except ClusterError as error:
            self.problem = str(error)  # Raised here, it would only be logged.
        self.status = Status.running

    async def close(self) -> None:
        if self.job_id and self.status != Status.closed:
            _cancel(self.cancel_command, self.job_id, self.cluster)  # Not in a thread: at exit, none can start.
        self.status = Status.closed

    def log_tail(self) -> str:
        path = str(Path(self.log_directory, f"{self.job_name}-{self.job_id}.err"))
        if not os.path.exists(path):  # The user may have named another.
            with suppress(ClusterError):
                path = error_log(self.job_id, self.cluster) or path
        if not os.path.exists(path):
            return f"It has left no log at {path}. The nodes must be able to write to that folder."
        return f"The end of its log, {path}:\n{last_lines(read_tail(path), 15) or '(empty)'}"

    def _sbatch(self, *options: str) -> str:
        command = [*shlex.split(self.submit_command), *as_arguments(self.directives()), *options]
        return call_slurm(command, self.job_script(), env=environment_for_sbatch(os.environ))


def _submitted(output: str) -> tuple[str, str]:
    """Return the job's id and cluster. A site's sbatch may print other numbers too."""
    found = re.search(r"Submitted batch job (\d+)(?: on cluster (\S+))?", output)
    found = found or re.search(r"^(\d+)(?:;(\S+))?\s*\Z", output, re.MULTILINE)  # With --parsable
    if not found:
        raise ClusterError(f"sbatch has named no job. It printed: {output.strip() or 'nothing'}")
    return found[1], found[2] or ""


def _cancel(command: str, job: str, cluster: str) -> None:
    with suppress(ClusterError):
        call_slurm([*shlex.split(command), f"--user={os.getuid()}", *on_cluster(cluster), job])
