"""What `attach` sends to a cluster. It travels by value, so it must import gpulease only inside functions."""

from __future__ import annotations

import importlib.util
import pickle
import socket
import sys
from typing import Any

from distributed import WorkerPlugin


def _missing(who: str) -> str:
    if importlib.util.find_spec("gpulease"):
        return ""
    return f"{who} on {socket.gethostname()} has no gpulease. Install it for {sys.executable}."


def check_scheduler(plugin_name: str, dask_scheduler: Any) -> tuple[bool, str]:
    return plugin_name in dask_scheduler.plugins, _missing("The scheduler")


class Bootstrap(WorkerPlugin):
    name = "gpulease-bootstrap"  # BOOTSTRAP_NAME
    idempotent = True

    def __init__(self, options: bytes, present: set[str]) -> None:
        self.options = options
        self.present = present
        self.remarks: list[str] = []

    def check_gpus(self, dask_worker: Any) -> str:
        """Return why this worker's GPUs cannot be used as asked, or ""."""
        if _missing(""):
            return ""
        from gpulease._dask.agent.agent import find_gpus

        try:
            find_gpus(pickle.loads(self.options))
        except Exception as error:
            return f"The worker {dask_worker.name}: {error}"
        return ""

    async def setup(self, worker: Any) -> None:
        who = f"The worker {worker.name} ({worker.address})"
        if missing := _missing(who):
            self.remarks = [f"{missing} Until then it runs no GPU tasks."]
        else:
            try:
                from gpulease._dask.agent.agent import add_agent

                self.remarks = [f"{who} {remark}" for remark in await add_agent(worker, pickle.loads(self.options))]
            except Exception as error:
                self.remarks = [f"{who} runs no GPU tasks: {error}"]
        if worker.address not in self.present:  # `attach` itself reports on those.
            for remark in self.remarks:
                worker.log_event("warn", remark)

    async def teardown(self, worker: Any) -> None:
        if agent := worker.plugins.get("gpulease"):
            await agent.leave()


def remarks_of(dask_worker: Any) -> list[str]:
    return list(getattr(dask_worker.plugins.get(Bootstrap.name), "remarks", []))
