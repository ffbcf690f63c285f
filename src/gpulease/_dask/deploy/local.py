"""`LocalCluster`: a scheduler in this process, and one worker with this machine's GPUs."""

import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any

from distributed import Security

from gpulease._dask.broker.broker import Broker
from gpulease._dask.broker.notebook_warnings import held_by_earlier_clusters
from gpulease._dask.deploy.worker import LOOPBACK, WorkerProcess, WorkerRecipe
from gpulease._dask.private.clusters import ProcessCluster
from gpulease._host.child.current import lease_if_any
from gpulease._host.devices import slurm
from gpulease._host.devices.discovery import discover
from gpulease._model.errors import GPULeaseWarning
from gpulease._model.settings import load_settings


def scheduler_options(broker: Broker, security: Security, folder: str, dashboard: str | None) -> dict[str, Any]:
    return {
        "protocol": "tls",
        "port": 0,
        "security": security,
        "dashboard": dashboard is not None,
        "dashboard_address": dashboard or f"{LOOPBACK}:0",
        "local_directory": folder,
        "plugins": [broker],
    }


def _warn_of_other_nodes() -> None:
    count = slurm.job_node_count(os.environ)
    if count > 1 and not (slurm.step_tasks(os.environ) or lease_if_any()):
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
        options: dict[str, Any] = {"host": LOOPBACK, "resources": resources, "silence_logs": silence_logs}
        recipe = WorkerRecipe(self._inventory, settings, threads, remote=False, **options)
        with self._setting_up() as undo:
            undo.callback(recipe.close)
            security = Security.temporary()
            broker = Broker(settings, workers_may_join=False)
            scheduler = scheduler_options(broker, security, recipe.folder, dashboard_address) | {"host": LOOPBACK}
            spec = {"cls": WorkerProcess, "options": {"recipe": recipe, "security": security}}
            super().__init__(
                scheduler, workers={0: spec}, worker=spec, asynchronous=asynchronous, silence_logs=silence_logs
            )

    def __repr__(self) -> str:
        gpus = ", ".join(gpu.describe() for gpu in self._inventory.gpus)
        return f"<gpulease.LocalCluster with {gpus or 'no GPU'}>"
