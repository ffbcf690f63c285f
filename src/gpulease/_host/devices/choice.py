"""Choosing some of a host's GPUs, so that two runs do not want the same ones while others idle."""

from collections.abc import Collection

from gpulease._host.devices.discovery import open_probes, read_probes
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.locks import HostLocks
from gpulease._model.gpu import GPU
from gpulease._model.settings import Settings


def choose(
    inventory: Inventory, count: int, pins: Collection[int | str], locks: HostLocks, settings: Settings
) -> list[GPU]:
    """The pinned ones, then free ones. They count as chosen until `locks` is closed."""
    busy = {gpu.uuid for gpu in inventory.gpus if locks.claimed_by_another(gpu.uuid)}
    readings = read_probes(open_probes(inventory.gpus, settings))
    busy.update(uuid for uuid, reading in readings.items() if reading.processes or reading.fault)
    pinned = [gpu for gpu in inventory.gpus if any(map(gpu.is_named, pins))][:count]
    others = [gpu for gpu in inventory.gpus if gpu not in pinned]
    chosen = list(pinned)
    for gpu in pinned:
        locks.choose(gpu.uuid)
    for gpu in sorted(others, key=lambda gpu: gpu.uuid in busy):
        if len(chosen) < count and locks.choose(gpu.uuid):
            chosen.append(gpu)
    chosen += [gpu for gpu in others if gpu not in chosen][: count - len(chosen)]
    return [gpu for gpu in inventory.gpus if gpu in chosen]
