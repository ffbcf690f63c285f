"""This host's GPUs, seen with no cluster."""

import time
from contextlib import closing
from typing import Any

from gpulease._host.devices.discovery import discover, open_probes, read_probes
from gpulease._host.devices.inventory import Reading
from gpulease._host.devices.outsiders import Outsiders
from gpulease._host.turns.board import Board
from gpulease._host.turns.locks import HostLocks, limits_of_locks
from gpulease._host.turns.turns import holders_in, user_name, waiters_in
from gpulease._model.gpu import Condition
from gpulease._model.settings import Settings


def host_status(settings: Settings) -> dict[str, Any]:
    """Return the state of this host's GPUs, with the keys of a cluster's status."""
    inventory = discover(settings)
    with closing(HostLocks(settings.lock_file, "")) as locks, closing(Board(locks.scope, only_looks=True)) as board:
        board.hear_all()
        uuids = {gpu.uuid for gpu in inventory.gpus}
        entries = [each for each in board.entries() if uuids.intersection(each.gpus) and not each.is_frozen]
        marked = set(filter(locks.marked_by_another, uuids))
        readings = read_probes(open_probes(inventory.gpus, settings))
        marked.update(filter(locks.marked_by_another, uuids))
        holders = holders_in(entries)
        now = time.time()
        gpus = []
        for gpu in inventory.gpus:
            reading = readings.get(gpu.uuid, Reading())
            outsiders = Outsiders(settings.outside_tolerance, gpu, locks.within)
            # Another run's processes look like strangers, but they make way when the GPU is claimed.
            if gpu.uuid in readings and not (reading.error or reading.fault or gpu.uuid in marked):
                outsiders.update_while_absent(reading, frozenset(), quiet=True)
            holder = holders.get(gpu.uuid)
            is_held = bool(holder or locks.claimed_by_another(gpu.uuid))
            condition = Condition(
                outside_memory=outsiders.memory,
                outside_work=outsiders.working,
                other_run=is_held,
                stuck=f"its driver answers {reading.error!r}" if reading.error else "",
                fault=reading.fault,
                other_idle=locks.marked_by_another(gpu.uuid),
            )
            row: dict[str, object] = {
                "leased": gpu.memory and (gpu.memory if is_held else 0),
                "leased_fraction": float(is_held),
                "used": reading.used,
                "utilisation": reading.utilisation,
                "unused_seconds": now - holder.unused_since if holder and holder.unused_since else None,
                "outsiders": [each._asdict() for each in outsiders.named()],
                "outside_memory": condition.outside_memory,
                "health": condition.health(condition.fault),
                "holders": [],
                "held_by": holder and holder.as_data(now),
                "loaded": [],
            }
            gpus.append(gpu.as_data() | row)
        silent = board.unheard() + [(each.user, each.pid) for each in board.entries() if each.is_frozen]
    frozen = [f"A run of {user_name(user)} (pid {pid}) does not answer." for user, pid in silent]
    advice = [*frozen, *limits_of_locks(settings.lock_file)]
    counts = dict.fromkeys(("workers", "running", "waiting", "succeeded", "failed"), 0)
    return {"scheduler": None, "dashboard": None, **counts, "gpus": gpus, "queue": [], "models": []} | {
        "others_waiting": [waiter.as_data(now) for waiter in waiters_in(entries)],
        "advice": advice if gpus else [f"This host has no GPUs for you. {inventory.note}".strip()],
    }
