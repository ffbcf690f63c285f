"""`LocalCluster`: a scheduler in this process, and one worker with this machine's GPUs."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Scheduler, Security, SpecCluster
from distributed.deploy.spec import ProcessInterface
from distributed.system import MEMORY_LIMIT

from gpulease._clusters.launcher import Launcher, Plan
from gpulease._core.request import parse_count
from gpulease._core.settings import Settings, load_settings
from gpulease._devices.discovery import discover
from gpulease._devices.inventory import Inventory
from gpulease._devices.locks import HostLocks
from gpulease._devices.visibility import mask_for
from gpulease._plugins import fusion, internals
from gpulease._plugins.agent import Agent
from gpulease._plugins.broker import Broker

LOOPBACK = "127.0.0.1"


class WorkerProcess(ProcessInterface):
    """What `SpecCluster` starts and closes."""

    def __init__(self, scheduler: str, name: object, spare: list[Launcher], env: dict[str, str], plan: Plan) -> None:
        super().__init__()
        self._launcher = spare.pop() if spare else Launcher(env)
        self._plan = plan._replace(scheduler=scheduler, nanny_options=plan.nanny_options | {"name": name})

    async def start(self) -> None:
        try:
            await asyncio.to_thread(self._launcher.start, self._plan)
        except BaseException:
            await self.close()
            raise
        await super().start()

    async def close(self) -> None:
        await self._launcher.close(self._plan.patience + 5)
        await super().close()


def worker_environment(inventory: Inventory) -> dict[str, str]:
    """A worker sees no GPU, which is what hides them from ordinary tasks."""
    dask_defaults = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    env = {name: os.environ.get(name, str(value)) for name, value in dask_defaults.items() if value is not None}
    # Workers must agree on hashes; Dask's nanny uses this seed too.
    return env | {"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "6640"} | mask_for(inventory)


def worker_plan(inventory: Inventory, settings: Settings, folder: str, **nanny_options: Any) -> Plan:
    defaults = {
        "memory_limit": MEMORY_LIMIT,
        "local_directory": folder,
        "plugins": [Agent(inventory, settings, dict(os.environ))],
        "dashboard_address": f"{LOOPBACK}:0",
        "dashboard": False,
    }
    # A client puts itself in the configuration as the default scheduler.
    config = {name: value for name, value in dask.config.config.items() if name not in ("scheduler", "shuffle")}
    return Plan("", defaults | nanny_options, config, folder, 1.25 * settings.grace + 3)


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
        threads = CPU_COUNT if threads is None else parse_count(threads, "threads", least=1)
        self._inventory = inventory = discover(settings, gpus, devices, simulate)
        HostLocks(settings.lock_file, "").close()  # A bad setting is better refused here than in the worker.
        env = worker_environment(inventory)
        self._spare = [Launcher(env)]
        self._folder = make_folder()
        try:
            security = Security.temporary()
            shared = {"host": LOOPBACK, "protocol": "tls", "security": security}
            plan = worker_plan(
                inventory,
                settings,
                self._folder,
                nthreads=threads,
                resources=resources,
                silence_logs=silence_logs,
                **shared,
            )
            scheduler = shared | {
                "port": 0,
                "dashboard": dashboard_address is not None,
                "dashboard_address": dashboard_address or f"{LOOPBACK}:0",
                "local_directory": self._folder,
                "plugins": [Broker(settings, workers_may_join=False)],
            }
            worker = {"cls": WorkerProcess, "options": {"spare": self._spare, "env": env, "plan": plan}}
            fusion.warn_about_dataframe_annotations()
            internals.switch_off_dask_nvml()
            super().__init__(
                scheduler={"cls": Scheduler, "options": scheduler},
                workers={0: worker},
                worker=worker,
                security=security,
                asynchronous=asynchronous,
                silence_logs=silence_logs,
            )
        except BaseException:
            self._clean_up()
            raise

    async def _close(self) -> None:
        try:
            await super()._close()
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        while self._spare:
            self._spare.pop().abandon()
        shutil.rmtree(self._folder, ignore_errors=True)

    def __repr__(self) -> str:
        return f"<gpulease.LocalCluster with {', '.join(gpu.describe() for gpu in self._inventory.gpus) or 'no GPU'}>"


def make_folder() -> str:
    """A private folder for one cluster's spilled data and other scratch files."""
    parent = dask.config.get("temporary-directory", None)
    if parent:
        os.makedirs(parent, exist_ok=True)
    return tempfile.mkdtemp(prefix="gpulease-", dir=parent)
