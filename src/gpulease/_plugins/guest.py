"""Adding an agent to a worker that gpulease did not start."""

from __future__ import annotations

import functools
import os
import socket
from typing import NamedTuple

from distributed import Worker

from gpulease._core.settings import Settings
from gpulease._devices.cuda_mask import is_cuda_open
from gpulease._devices.discovery import discover
from gpulease._devices.inventory import Inventory
from gpulease._devices.visibility import mask_for
from gpulease._plugins.agent import Agent


class Terms(NamedTuple):
    """What was passed to `attach`, and by whom."""

    settings: Settings
    gpus: object
    devices: object
    simulate: object
    simulated_pool: str
    client_process: tuple[str, int]


def process_identity() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@functools.cache
def _environment_before_hiding() -> dict[str, str]:
    return dict(os.environ)


def _environment(terms: Terms) -> dict[str, str]:
    return dict(os.environ) if terms.client_process == process_identity() else _environment_before_hiding()


def find_gpus(terms: Terms) -> Inventory:
    pool = terms.gpus, terms.devices, terms.simulate
    return discover(terms.settings, *pool, environ=_environment(terms), simulated_pool=terms.simulated_pool)


async def join(worker: Worker, terms: Terms) -> list[str]:
    """Returns what the user should know about this worker."""
    inventory = find_gpus(terms)
    in_client = terms.client_process == process_identity()
    agent = Agent(inventory, terms.settings, _environment(terms), remote=not in_client, owns_process=not in_client)
    await worker.plugin_add(plugin=agent, name=agent.name, catch_errors=False)
    if not in_client:
        os.environ.update(mask_for(inventory))
    if in_client and inventory.vendors:
        return ["runs in your own process, so its ordinary tasks still see the GPUs. Use worker processes."]
    if not in_client and is_cuda_open():
        return ["has already opened a GPU, so its ordinary tasks still see it. Restart it: client.restart()."]
    return []
