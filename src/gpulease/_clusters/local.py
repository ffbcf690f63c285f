"""`LocalCluster`: a scheduler in this process, and one worker with this machine's GPUs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from distributed import Scheduler, Security, SpecCluster
from tornado.ioloop import PeriodicCallback

from gpulease._clusters.worker import LOOPBACK, WorkerProcess, WorkerRecipe
from gpulease._core.errors import ClusterError
from gpulease._core.settings import load_settings
from gpulease._devices.discovery import discover
from gpulease._plugins import internals
from gpulease._plugins.broker import Broker
from gpulease._plugins.client_side import prepare_client

_WATCH_MS = 1000


def scheduler_options(broker: Broker, security: Security, folder: str, dashboard: str | None) -> dict[str, Any]:
    """For a scheduler in this process."""
    prepare_client()
    internals.switch_off_dask_nvml()
    return {
        "protocol": "tls",
        "port": 0,
        "security": security,
        "dashboard": dashboard is not None,
        "dashboard_address": dashboard or f"{LOOPBACK}:0",
        "local_directory": folder,
        "plugins": [broker],
    }


class LocalCluster(SpecCluster):
    """A Dask cluster on this machine that leases its GPUs to tasks.

    `gpus` is how many to use (default: all that this process may), `devices` lists them by index or UUID,
    and `simulate` stands in for them: `4`, or `"2xA100:80GB,2xT4:16GB"`. `threads` is how many ordinary
    Dask tasks run at once (default: one for each core). `resources` are Dask's other worker resources.
    """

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
                scheduler={"cls": Scheduler, "options": scheduler | {"host": LOOPBACK}},
                workers={0: worker},
                worker=worker,
                security=security,
                asynchronous=asynchronous,
                silence_logs=silence_logs,
            )
        except BaseException:
            self._recipe.close()
            raise

    _update_worker_status = internals.track_without_closing

    async def _correct_state_internal(self) -> None:
        for name in [name for name, worker in self.workers.items() if worker.has_exited]:
            await self.workers.pop(name).close()  # So that `scale` starts another
        await super()._correct_state_internal()

    async def _start(self) -> None:
        self.periodic_callbacks.setdefault("gpulease", PeriodicCallback(self._fail_if_abandoned, _WATCH_MS))
        await super()._start()

    def _fail_if_abandoned(self) -> None:
        """A nanny restarts its worker, but nothing restarts a nanny."""
        if self.workers and all(worker.has_exited for worker in self.workers.values()):
            self._broker.fail_stranded(ClusterError("The cluster's worker was killed or closed."), groups=True)

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._recipe.close()

    def __repr__(self) -> str:
        gpus = ", ".join(gpu.describe() for gpu in self._inventory.gpus)
        return f"<gpulease.LocalCluster with {gpus or 'no GPU'}>"
