"""This host's GPUs, seen with no cluster."""

import os
import socket
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from gpulease._host.devices.board import Board
from gpulease._host.devices.discovery import discover, open_probes, read_probes
from gpulease._host.devices.inventory import Inventory, Reading
from gpulease._host.devices.locks import HostLocks, limits_of_locks
from gpulease._host.devices.outsiders import Outsiders
from gpulease._host.devices.turns import hear_all, holders_in, user_name, waiters_in
from gpulease._ledger.ledger import Ledger
from gpulease._model.gpu import Condition, Offer
from gpulease._model.settings import Settings

WORKER = "here"


def ledger_for(inventory: Inventory, settings: Settings) -> Ledger:
    cpus, memory = len(os.sched_getaffinity(0)), os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    ledger, host = Ledger(), socket.gethostname()
    offer = Offer(WORKER, host, inventory.gpus, inventory.distances, cpus, memory, note=inventory.note)
    ledger.add_worker(replace(offer, context_memory=settings.context_memory))
    return ledger


class Lookout:
    """For a process that has nothing on the GPUs itself."""

    def __init__(self, inventory: Inventory, settings: Settings, locks: HostLocks) -> None:
        self._locks, self._probes = locks, open_probes(inventory.gpus, settings)
        self._outsiders = {gpu.uuid: Outsiders(settings.outside_tolerance, gpu, locks.within) for gpu in inventory.gpus}
        self.readings: dict[str, Reading] = {}

    def look(self) -> None:
        marked = set(filter(self._locks.marked_by_another, self._outsiders))
        self.readings = read_probes(self._probes)
        for uuid, reading in self.readings.items():
            # Another run's processes look like strangers, but they make way when we claim the GPU.
            if not (reading.error or reading.fault or uuid in marked or self._locks.marked_by_another(uuid)):
                self._outsiders[uuid].update_while_absent(reading, frozenset(), quiet=True)

    def condition(self, uuid: str) -> Condition:
        outsiders, reading = self._outsiders[uuid], self.readings.get(uuid, Reading())
        return Condition(
            outside_memory=outsiders.memory,
            outside_work=outsiders.working,
            other_run=self._locks.claimed_by_another(uuid),
            stuck=f"its driver answers {reading.error!r}" if reading.error else "",
            fault=reading.fault,
            other_idle=self._locks.marked_by_another(uuid),
        )


def host_status(settings: Settings) -> dict[str, Any]:
    """With the keys of a cluster's status."""
    inventory = discover(settings)
    with closing(HostLocks(settings.lock_file, "")) as locks, closing(Board(locks.scope, only_looks=True)) as board:
        hear_all(board)
        uuids = {gpu.uuid for gpu in inventory.gpus}
        entries = [each for each in board.entries() if uuids.intersection(each.gpus)]
        lookout = Lookout(inventory, settings, locks)
        lookout.look()
        holders, now, gpus = holders_in(entries), time.time(), []
        for gpu in inventory.gpus:
            condition, reading = lookout.condition(gpu.uuid), lookout.readings.get(gpu.uuid, Reading())
            holder = holders.get(gpu.uuid)
            is_held = bool(holder or condition.other_run)
            row: dict[str, object] = {
                "leased": gpu.memory and (gpu.memory if is_held else 0),
                "leased_fraction": float(is_held),
                "used": reading.used,
                "utilisation": reading.utilisation,
                "outside_memory": condition.outside_memory,
                "health": condition._replace(other_run=is_held).health(condition.fault),
                "holders": [],
                "held_by": holder and holder.as_data(now),
                "loaded": [],
            }
            gpus.append(gpu.as_data() | row)
        frozen = [f"A run of {user_name(user)} (pid {pid}) does not answer." for user, pid in board.unheard()]
    advice = [*frozen, *limits_of_locks(settings.lock_file)]
    counts = dict.fromkeys(("workers", "running", "waiting", "succeeded", "failed"), 0)
    return {"scheduler": None, "dashboard": None, **counts, "gpus": gpus, "queue": [], "models": []} | {
        "others_waiting": [waiter.as_data(now) for waiter in waiters_in(entries)],
        "advice": advice if gpus else [f"This host has no GPUs for you. {inventory.note}".strip()],
    }
