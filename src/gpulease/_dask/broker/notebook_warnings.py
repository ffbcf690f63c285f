"""Telling the user of a notebook that their tasks wait behind earlier ones of their own, and how to end those."""

import getpass
import os
import socket
from collections.abc import Collection, Iterable
from weakref import WeakSet

from gpulease._dask.private.client import in_notebook
from gpulease._dask.private.scheduler import DaskScheduler
from gpulease._ledger.leases import LeaseRecord, LeaseTable, TaskRecord
from gpulease._ledger.placement import competes
from gpulease._model.text import plain

_MOST_NAMED = 4
_REMEDY = "To end them, run gpulease.cancel_all(), and then submit again what you want."

tables_here: WeakSet[LeaseTable] = WeakSet()  # Of the brokers in this process


def held_by_earlier_clusters(gpus: Collection[str], own: LeaseTable | None = None) -> str:
    """Describe the tasks of this process's other clusters that hold these GPUs, as after a cell was run again."""
    # Those clusters have other threads, hence the copies.
    leases = [lease for table in list(tables_here) if table is not own for lease in list(table.leases.values())]
    holders = [each for each in leases if not each.reason and any(gpu.uuid in gpus for gpu in each.grant.gpus)]
    if not holders:
        return ""
    return f"Another cluster of this process is still open, and its tasks hold GPUs: {_list(holders)}. {_REMEDY}"


def describe_own_holders(table: LeaseTable) -> str:
    """Describe what else of the user's holds GPUs: another cluster, or the kernel of a notebook that was closed."""
    gpus = {device.gpu.uuid for node in table.ledger.nodes.values() for device in node.devices}
    held = held_by_earlier_clusters(gpus, table)
    if held or not in_notebook():
        return held
    here = (node for node in table.ledger.nodes.values() if node.offer.host == socket.gethostname())
    holders = (device.condition.standing.holder for node in here for device in node.devices)
    pids = sorted({each.pid for each in holders if each and each.user == getpass.getuser()} - {os.getpid()})
    if not pids:
        return ""
    return (
        f"The process {pids[0]} is your own. If it is another notebook, run gpulease.cancel_all() there or shut its "
        f"kernel down. `kill {pids[0]}` ends any."
    )


class Interruptions:
    """Warnings of tasks from an interrupted cell. The interrupt ends the wait, but no task whose future is kept."""

    def __init__(self, dask: DaskScheduler, table: LeaseTable, after_ms: int) -> None:
        self._dask = dask
        self._table = table
        self._after_ms = after_ms
        self._latest_before: dict[str, int] = {}  # The submission, by client
        self._first_after: dict[str, tuple[TaskRecord, int]] = {}  # With when it began to wait

    def note(self, client: str, submission: int) -> None:
        self._latest_before[client] = submission
        self._first_after.pop(client, None)

    def forget(self, client: str) -> None:
        self._latest_before.pop(client, None)
        self._first_after.pop(client, None)

    def waiting(self, task: TaskRecord, now: int) -> None:
        if task.submission > self._latest_before.get(task.owner, task.submission):
            first = self._first_after.get(task.owner)
            if not first or first[0].key not in self._table.ledger.waiting.tickets:
                self._first_after[task.owner] = task, now

    def tick(self, now: int) -> None:
        ledger = self._table.ledger
        for client, (task, since) in list(self._first_after.items()):
            if now < since + self._after_ms:
                continue
            del self._first_after[client]
            if waiting := ledger.waiting.tickets.get(task.key):
                earlier = [
                    lease
                    for lease in self._table.occupants()
                    if lease.owner == client and lease.task.submission <= self._latest_before[client]
                    if not lease.reason and competes(waiting[1], ledger.bookings[lease.grant.lease])
                ]
                if earlier:
                    del self._latest_before[client]
                    behind = f"waits behind tasks from before you interrupted a cell: {_list(earlier)}"
                    self._dask.warn(client, plain(f"The task {task.name} {behind}. {_REMEDY}"))


def _list(leases: Iterable[LeaseRecord]) -> str:
    names = [f"{each.task.name} on {', '.join(each.places()) or 'no GPU'}" for each in leases]
    more = f"; and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return plain("; ".join(names[:_MOST_NAMED]) + more)
