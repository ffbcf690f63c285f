"""Adding an agent to a worker that gpulease did not start."""

import os
import socket
from typing import NamedTuple
from weakref import WeakValueDictionary

from distributed import Worker

from gpulease._dask.agent.agent import Agent
from gpulease._host.devices.cuda_mask import is_cuda_open
from gpulease._host.devices.discovery import discover
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.locks import HostLocks
from gpulease._host.devices.masks import mask_for
from gpulease._model.settings import Settings

_agents: WeakValueDictionary[str, Agent] = WeakValueDictionary()  # By worker


class AttachOptions(NamedTuple):
    """What was passed to `attach`, and by whom."""

    settings: Settings
    gpus: object
    devices: object
    simulate: object
    simulated_pool: str
    client_process: tuple[str, int]


def process_identity() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def find_gpus(options: AttachOptions) -> Inventory:
    HostLocks(options.settings.lock_file, "").close()  # A bad setting is refused before anything has changed.
    pool = options.gpus, options.devices, options.simulate
    return discover(options.settings, *pool, simulated_pool=options.simulated_pool)


async def join(worker: Worker, options: AttachOptions) -> list[str]:
    """Returns what the user should know about this worker."""
    if earlier := _agents.pop(worker.id, None):
        await earlier.leave()  # It may still be stopping its tasks, and only then undoes its changes.
    inventory = find_gpus(options)
    in_client = options.client_process == process_identity()
    agent = Agent(inventory, options.settings, dict(os.environ), remote=not in_client, owns_process=not in_client)
    await worker.plugin_add(plugin=agent, name=agent.name, catch_errors=False)
    _agents[worker.id] = agent
    if not in_client:
        mask = mask_for(inventory)
        agent.hidden = {name: os.environ.get(name) for name in mask}
        os.environ.update(mask)
    if in_client and inventory.vendors:
        return ["runs in your own process, so its ordinary tasks still see the GPUs. Use worker processes."]
    if not in_client and is_cuda_open():
        return ["has already opened a GPU, so its ordinary tasks still see it. Restart it: client.restart()."]
    return []
