"""`LocalCluster`: a scheduler in this process, and one worker with this machine's GPUs."""

import logging
import os
import warnings
from collections.abc import Collection, Sequence
from typing import Any

from distributed import Security

from gpulease._dask.broker.broker import Broker
from gpulease._dask.broker.forgotten import held_by_earlier_clusters
from gpulease._dask.deploy.worker import LOOPBACK, WorkerProcess, WorkerRecipe
from gpulease._dask.private.clusters import ProcessCluster, SchedulerWithoutGpuMetrics
from gpulease._host.child.current import lease_if_any
from gpulease._host.devices import slurm
from gpulease._host.devices.discovery import discover
from gpulease._model.errors import ClusterError, GPULeaseWarning
from gpulease._model.settings import load_settings


def scheduler_options(broker: Broker, security: Security, folder: str, dashboard: str | None) -> dict[str, Any]:
    """For a scheduler in this process."""
    return {
        "protocol": "tls",
        "port": 0,
        "security": security,
        "dashboard": dashboard is not None,
        "dashboard_address": dashboard or f"{LOOPBACK}:0",
        "local_directory": folder,
        "plugins": [broker],
    }


def fail_if_abandoned(broker: Broker, workers: Collection[Any]) -> None:
    if workers and all(worker.has_exited for worker in workers):
        problems = " ".join(worker.problem for worker in workers).strip()
        error = broker.endings.own_job_ended or ClusterError(problems or "The cluster's worker was killed or closed.")
        broker.fail_stranded(error, groups=True)


def _warn_of_other_nodes() -> None:
    if (count := slurm.job_node_count(os.environ)) > 1 and not (slurm.step_tasks(os.environ) or lease_if_any()):
        message = f"This uses one of the {count} nodes of its Slurm job. gpulease.AllocationCluster() uses them all."
        warnings.warn(message, GPULeaseWarning, stacklevel=3)


class LocalCluster(ProcessCluster):
    """A Dask cluster on this machine that leases its GPUs to tasks.

    `gpus` is how many to use (default: all that this process may), `devices` lists them by index or UUID,
    and `simulate` stands in for them: `4`, or `"2xA100:80GB,2xT4:16GB"`. `threads` is how many ordinary
    Dask tasks run at once (default: one for each core). `resources` are Dask's other worker resources.
    """

    __module__ = "gpulease"

    def __init__(
        self,
        gpus: int | None = None,
        devices: Sequence[int | str] | None = None,
        simulate: int | str | None = None,
        threads: int | None = None,
        *,
        resources: dict[str, float] | None = None,
        dashboard_address: str | None = f"{LOOPBACK}:0",
        asynchronous: bool = False,
        silence_logs: int = logging.WARNING,
    ) -> None:
        settings = load_settings()
        self._inventory = discover(settings, gpus, devices, simulate)
        if gpus is None and devices is None and simulate is None:
            _warn_of_other_nodes()
        if held := held_by_earlier_clusters({gpu.uuid for gpu in self._inventory.gpus}):
            warnings.warn(held, GPULeaseWarning, stacklevel=2)
        self._recipe = WorkerRecipe(
            self._inventory,
            settings,
            threads,
            remote=False,
            host=LOOPBACK,
            resources=resources,
            silence_logs=silence_logs,
        )
        try:
            security, self._broker = Security.temporary(), Broker(settings, workers_may_join=False)
            scheduler = scheduler_options(self._broker, security, self._recipe.folder, dashboard_address)
            worker = {"cls": WorkerProcess, "options": {"recipe": self._recipe, "security": security}}
            super().__init__(
                lambda: fail_if_abandoned(self._broker, self.workers.values()),
                self._recipe.close,
                scheduler={"cls": SchedulerWithoutGpuMetrics, "options": scheduler | {"host": LOOPBACK}},
                workers={0: worker},
                worker=worker,
                security=security,
                asynchronous=asynchronous,
                silence_logs=silence_logs,
            )
        except BaseException:
            self._recipe.close()
            raise

    def __repr__(self) -> str:
        gpus = ", ".join(gpu.describe() for gpu in self._inventory.gpus)
        return f"<gpulease.LocalCluster with {gpus or 'no GPU'}>"
