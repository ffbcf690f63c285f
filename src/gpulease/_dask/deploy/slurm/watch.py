"""Following a cluster's jobs, so that none fails in silence."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from distributed import SchedulerPlugin

from gpulease._dask.deploy.slurm.job import SlurmJob
from gpulease._host.devices.slurm import parse_time
from gpulease._host.devices.slurm_queries import QueuedJob, partition_states, queued_jobs
from gpulease._model.errors import ClusterError, InputError

_TICK = 0.25
_QUICKEST_POLL, _SLOWEST_POLL = 1, 20  # Seconds. Slurm is shared, so ask less often while nothing changes.
_RETRY_PAUSE = 60
_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_MISFITS = ("PartitionConfig", "PartitionTimeLimit", "BadConstraints")  # And any limit "PerJob"
_IN_SERVICE = ("idle", "mix", "alloc", "comp", "plnd")  # With no mark for power saving, no answer or the like


def can_never_start(job: SlurmJob, queued: QueuedJob) -> bool:
    """Whether a pending job would wait for ever. In doubt it would not.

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
        states = partition_states(job.cluster)
    except ClusterError:
        return False
    return all(_is_barred_from(name, job, queued, states) for name in queued.partitions.split(","))


def _is_barred_from(partition: str, job: SlurmJob, queued: QueuedJob, states: list[tuple[str, str, str]]) -> bool:
    own = [(limit, state) for name, limit, state in states if name == partition]
    if not own:
        return False
    with suppress(InputError):  # The job may have "Partition_Limit" for its time.
        if parse_time(queued.time_limit) > parse_time(own[0][0]) > 0:
            return True
    return all(state in _IN_SERVICE for _, state in own) and not job.fits(partition)


class JobWatch(SchedulerPlugin):
    name = "gpulease-slurm"

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self.failure: ClusterError | None = None  # The latest job that could not give a worker
        self.retiring: set[str] = set()
        self._failed_at = 0.0
        self._joined: set[str] = set()
        self._told: set[str] = set()
        self._may_start: set[QueuedJob] = set()  # All jobs are alike, so Slurm is asked once for each reason.

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._joined.add(self._cluster.broker.dask.worker_names()[worker])

    def holds_back(self) -> bool:
        """Whether to submit nothing for now, because the next job would most likely fail too."""
        return bool(self.failure) and time.monotonic() - self._failed_at < _RETRY_PAUSE

    async def run(self) -> None:
        pause, next_poll = float(_QUICKEST_POLL), 0.0
        watched: set[str] = set()
        while True:
            await asyncio.sleep(_TICK)
            absent = self._absent()
            if absent.keys() - watched:
                pause, next_poll = _QUICKEST_POLL, 0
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
        """The jobs that should have a worker, but do not."""
        names = self._cluster.worker_spec.keys() - self._present() - self.retiring
        return {name: job for name, job in self._cluster.workers.items() if name in names}

    async def _poll(self, jobs: dict[str, SlurmJob]) -> None:
        try:
            clusters = {job.cluster for job in jobs.values() if job.job_id}
            queues = {cluster: await asyncio.to_thread(queued_jobs, cluster) for cluster in clusters}
        except ClusterError as error:
            self._tell(f"Cannot ask Slurm about the jobs: {error}")
            return
        for name, job in jobs.items():
            queued = queues.get(job.cluster, {}).get(job.job_id, QueuedJob("", "", "", ""))
            state, reason = queued.state, queued.reason
            is_hopeless = state == "PENDING" and await self._is_hopeless(job, queued)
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
            elif is_hopeless:
                advice = (
                    f"It asks for the time {queued.time_limit} in {queued.partitions}, whose limits sinfo shows. "
                    "Ask for less --time (walltime), or fewer cores or GPUs, or choose another partition."
                )
                self._give_up(name, f"Slurm job {job.job_id} can never start: {reason}. {advice}")
            elif state == "PENDING" and reason != "None":
                self._tell(f"Waiting for Slurm to start a job. Its reason: {reason}.")

    async def _is_hopeless(self, job: SlurmJob, queued: QueuedJob) -> bool:
        if queued in self._may_start:
            return False
        if await asyncio.to_thread(can_never_start, job, queued):
            return True
        self._may_start.add(queued)
        return False

    def _tell(self, message: str) -> None:
        if message not in self._told and self._cluster.broker.dask.clients():
            self._told.add(message)
            self._cluster.broker.membership.announce(message)

    def _give_up(self, name: str, message: str) -> None:
        self.failure, self._failed_at = ClusterError(message), time.monotonic()
        self._cluster.drop_job(name)
        self._cluster.broker.membership.announce(message)

    def _fail_what_cannot_run(self) -> None:
        """No job is on its way, so the workers that we have are all there will be."""
        broker = self._cluster.broker
        if self.failure:
            if broker.fail_stranded(self.failure, groups=True) and self._cluster.is_adaptive:
                self.failure = None  # The user has heard. New work may try again.
        elif self._cluster.worker_spec and len(broker.ledger.nodes) == len(self._present()):
            broker.fail_stranded(None, groups=self._cluster.is_at_maximum)
