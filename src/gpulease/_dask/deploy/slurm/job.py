"""A cluster's Slurm jobs: the script and submission of each, and a watch so that none fails in silence."""

import asyncio
import os
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import SchedulerPlugin, Status

from gpulease._dask.deploy.slurm.directives import NOT_FOR_SBATCH, as_arguments, quoted
from gpulease._dask.private.jobqueue import BaseJob
from gpulease._host.child.shell import last_lines, read_tail
from gpulease._host.devices import slurm
from gpulease._host.devices.slurm import QueuedJob, call_slurm, on_cluster
from gpulease._model.errors import ClusterError, InputError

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
_TICK = 0.25
_QUICKEST_POLL = 1
_SLOWEST_POLL = 20  # Seconds. Slurm is shared, so ask less often while nothing changes.
_RETRY_PAUSE = 60
_FAILED = ("BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "TIMEOUT")
_ENDED = ("CANCELLED", "COMPLETED", "PREEMPTED", *_FAILED)
_MISFITS = ("PartitionConfig", "PartitionTimeLimit", "BadConstraints")  # And any limit "PerJob"
_IN_SERVICE = ("idle", "mix", "alloc", "comp", "plnd")  # With no mark for power saving, no answer or the like


class SlurmJob(BaseJob):
    job_id: str

    def __init__(
        self, scheduler: str, name: str, *, directives: list[str], modules: list[str], flags: list[str], **options: Any
    ) -> None:
        super().__init__(scheduler, name, **options)
        python = options["python"]
        self.quote_log_paths(quoted)
        self.problem = ""  # Why Slurm refused it
        self.cluster = ""  # The one that has the job, if that was a choice
        lines = [f"python={shlex.quote(python or sys.executable)}"]
        if modules:
            lines += [_FIND_MODULES, *(_LOAD_MODULE.format(shlex.quote(module)) for module in modules)]
            lines += [] if python else [_PREFER_MODULES_PYTHON]
        arguments = shlex.join(["--name", name, "--threads", str(self.worker_cores), *flags])
        # With exec, Slurm's signals reach the worker. jobqueue's own arguments are shell text already.
        extra = " ".join(options.get("worker_extra_args") or ())
        command = f'exec "$python" -m gpulease worker {arguments} {extra}'.rstrip()
        self.rewrite(directives, lines, command)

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
        """Return True if the partition has a node for the job that is in service, busy or not."""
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
                path = slurm.error_log(self.job_id, self.cluster) or path
        if not os.path.exists(path):
            return f"It has left no log at {path}. The nodes must be able to write to that folder."
        return f"The end of its log, {path}:\n{last_lines(read_tail(path), 15) or '(empty)'}"

    def _sbatch(self, *options: str) -> str:
        command = [*shlex.split(self.submit_command), *as_arguments(self.directives()), *options]
        env = {name: value for name, value in os.environ.items() if name not in NOT_FOR_SBATCH}
        return call_slurm(command, self.job_script(), env=env)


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


def can_never_start(job: SlurmJob, queued: QueuedJob) -> bool:
    """Return True if a pending job would wait for ever, and False in doubt.

    Slurm's reason is only what its last attempt met, in one partition. A node limit can also mean drained nodes.
    """
    if queued.reason == "DependencyNeverSatisfied":
        return True
    is_misfit = queued.reason.startswith(_MISFITS) or "PerJob" in queued.reason
    if is_misfit and "," not in queued.partitions:
        return True
    if not is_misfit and queued.reason != "PartitionNodeLimit":
        return False
    try:
        states = slurm.partition_states(job.cluster)
    except ClusterError:
        return False
    return all(_is_barred_from(name, job, queued, states) for name in queued.partitions.split(","))


def _is_barred_from(partition: str, job: SlurmJob, queued: QueuedJob, states: list[tuple[str, str, str]]) -> bool:
    own = [(limit, state) for name, limit, state in states if name == partition]
    if not own:
        return False
    with suppress(InputError):  # The job may have "Partition_Limit" for its time.
        if slurm.parse_time(queued.time_limit) > slurm.parse_time(own[0][0]) > 0:
            return True
    return all(state in _IN_SERVICE for _, state in own) and not job.fits(partition)


class JobWatch(SchedulerPlugin):
    """Asks Slurm about the jobs that have no worker.

    One that was pre-empted, or has ended after its worker joined, is replaced. One that has ended before, or can never
    start, fails the tasks that no other worker can run. One that waits for busy or drained nodes goes on waiting.
    """

    name = "gpulease-slurm"

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self.failure: ClusterError | None = None  # The latest job that could not give a worker
        self.retiring: set[str] = set()
        self._failed_at = 0.0
        self._joined: set[str] = set()  # Those of the present jobs that have had a worker
        self._told: set[str] = set()
        self._may_start: set[QueuedJob] = set()  # All jobs are alike, so Slurm is asked once for each reason.

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._joined &= self._cluster.worker_spec.keys()
        self._joined.add(self._cluster.broker.dask.worker_names()[worker])

    def holds_back(self) -> bool:
        """Return True if nothing should be submitted for now, because the next job would most likely fail too."""
        return bool(self.failure) and time.monotonic() - self._failed_at < _RETRY_PAUSE

    async def run(self) -> None:
        pause: float = _QUICKEST_POLL
        next_poll = 0.0
        watched: set[str] = set()
        while True:
            await asyncio.sleep(_TICK)
            absent = self._absent()
            if absent.keys() - watched:
                pause = _QUICKEST_POLL
                next_poll = 0
            watched = set(absent)
            if absent and time.monotonic() >= next_poll:
                await self._poll(absent)
                pause = min(pause * 1.25, _SLOWEST_POLL)
                next_poll = time.monotonic() + pause
            if self._cluster.worker_spec.keys() <= self._present():
                self._fail_what_cannot_run()

    def _present(self) -> set[str]:
        return set(self._cluster.broker.dask.worker_names().values())

    def _absent(self) -> dict[str, SlurmJob]:
        """Return the jobs that should have a worker, but do not."""
        names = self._cluster.worker_spec.keys() - self._present() - self.retiring
        return {name: job for name, job in self._cluster.workers.items() if name in names}

    async def _poll(self, jobs: dict[str, SlurmJob]) -> None:
        try:
            clusters = {job.cluster for job in jobs.values() if job.job_id}
            queues = {cluster: await asyncio.to_thread(slurm.queued_jobs, cluster) for cluster in clusters}
        except ClusterError as error:
            self._tell(f"Cannot ask Slurm about the jobs: {error}")
            return
        for name, job in jobs.items():
            queued = queues.get(job.cluster, {}).get(job.job_id, QueuedJob("", "", "", ""))
            state = queued.state
            never_starts = state == "PENDING" and await self._can_never_start(job, queued)
            has_ended = not state or state in _ENDED
            if name not in self._absent():
                continue
            if job.problem:
                self._give_up(name, job.problem)
            elif state == "PREEMPTED" or (has_ended and name in self._joined):
                self._cluster.replace_job(name)  # Or its time ran out, or its node failed.
            elif has_ended:
                message = f"Slurm job {job.job_id} ended ({state or 'gone'}) before its worker joined."
                self._give_up(name, f"{message} {job.log_tail()}")
            elif never_starts:
                advice = (
                    f"It asks for the time {queued.time_limit} in {queued.partitions}, whose limits sinfo shows. "
                    "Ask for less --time (walltime), or fewer cores or GPUs, or choose another partition."
                )
                self._give_up(name, f"Slurm job {job.job_id} can never start: {queued.reason}. {advice}")
            elif state == "PENDING" and queued.reason != "None":
                self._tell(f"Waiting for Slurm to start a job. Its reason: {queued.reason}.")

    async def _can_never_start(self, job: SlurmJob, queued: QueuedJob) -> bool:
        if queued not in self._may_start and not await asyncio.to_thread(can_never_start, job, queued):
            self._may_start.add(queued)
        return queued not in self._may_start

    def _tell(self, message: str) -> None:
        if message not in self._told and self._cluster.broker.dask.clients():
            self._told.add(message)
            self._cluster.broker.membership.announce(message)

    def _give_up(self, name: str, message: str) -> None:
        self.failure = ClusterError(message)
        self._failed_at = time.monotonic()
        self._cluster.drop_job(name)
        self._cluster.broker.membership.announce(message)

    def _fail_what_cannot_run(self) -> None:
        """Fail the tasks that fit no present worker. Call it only when no job is on its way."""
        broker = self._cluster.broker
        if self.failure:
            if broker.fail_stranded(self.failure, groups=True) and self._cluster.is_adaptive:
                self.failure = None  # The user has heard. New work may try again.
        elif self._cluster.worker_spec and len(broker.ledger.nodes) == len(self._present()):
            broker.fail_stranded(None, groups=self._cluster.is_at_maximum)
