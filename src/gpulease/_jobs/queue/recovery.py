"""What an earlier engine has left: tries to adopt, processes to outlast, and jobs that were cut off."""

import json
import os
import signal
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from gpulease._host.child import tree
from gpulease._host.child.shell import COMMANDS_BYTE
from gpulease._host.parent.folder import Tries, stop_tries
from gpulease._host.parent.record import Record, boot_id
from gpulease._jobs.queue import home
from gpulease._jobs.store.database import AMONG, is_locked
from gpulease._jobs.store.jobs import JobState
from gpulease._jobs.store.restarts import Restart, latest_in, store_restart
from gpulease._model.events import Blame, Setback
from gpulease._model.lease import StopReason

if TYPE_CHECKING:
    from gpulease._jobs.feed import Item
    from gpulease._jobs.queue.feed import QueueFeed

_POLL = 0.1
_MARGIN = 1  # Seconds, for a worker to notice that its engine has gone


class Adoptions(NamedTuple):
    tries: list[tuple["Item", list[Record]]]  # Each with its ranks, in the order in which to adopt them
    unwanted: list[str]  # The keys of those that were cancelled meanwhile


def plan_adoptions(queue: home.Queue, feed: "QueueFeed", tries: Tries) -> Adoptions:
    """Choose the tries whose result is not stored yet. Stop and forget all others, or all if the pool cannot adopt."""
    found = Adoptions([], [])
    for id in list(tries.by_job) if queue.keeps_jobs else ():
        stored = queue.database.rows("SELECT state, round, details FROM jobs WHERE id = ?", id)
        state, round, details = stored[0] if stored else (JobState.CANCELLED, 0, "{}")
        numbers = {each.head.number for each in tries.by_job[id]}
        item = None
        for number in sorted(each for each in numbers if each > latest_in(json.loads(details))["try"]):
            ranks = tries.find(id, number)
            is_wanted = not JobState(state).has_ended and round == ranks[0].head.round
            if len(ranks) < ranks[0].head.ranks or (_have_ended(ranks) and not is_wanted):
                continue
            if item := item or feed.item_of(id, ranks[0].head):
                found.tries.append((item, ranks))
                found.unwanted.extend([] if is_wanted else [item.key])
                _remove_drafts(item, tries)
    found.tries.sort(key=lambda each: _place_in_order(each[1]))
    chosen = {record for _, ranks in found.tries for record in ranks}
    others = [record for record in tries.records if record not in chosen]
    stop_tries(others, StopReason.QUEUE_STOPPED)
    note_cut_off(queue, adopted={item.id for item, _ in found.tries}, begun={record.head.job for record in others})
    tries.forget(others)
    tries.remove_unused_scratch()
    return found


def note_cut_off(queue: home.Queue, *, adopted: Collection[int] = (), begun: Collection[int] = ()) -> None:
    """Let the jobs that are listed as running wait again, but for those `adopted`. Those `begun` had a record."""
    database = queue.database
    earlier: Mapping[str, Any] = database.note(home.ENGINE, {})
    has_rebooted = earlier.get("boot", boot_id()) != boot_id()
    setback = Setback(Blame.CUT_OFF, "the host was restarted" if has_rebooted else "the queue was cut off")

    def change() -> None:
        for id, round, tries in database.rows("SELECT id, round, tries FROM jobs WHERE state = 'running'"):
            if id in adopted:
                continue
            if earlier.get("keeps_jobs") and not has_rebooted and id not in begun:  # It had its GPUs, and no more.
                queue.jobs.uncount([(id, tries)])
            else:
                store_restart(database, Restart(id, round, tries, time.time(), setback))
            database.rows("UPDATE jobs SET state = 'waiting', is_ready = 1 WHERE id = ?", id)
        database.rows(f"UPDATE jobs SET is_holding = 0 WHERE is_holding AND id NOT {AMONG}", json.dumps(list(adopted)))

    database.even_if_full(change)


def outlast_leftovers(folder: Path, grace: float, *, remote: bool) -> None:
    """Wait until nothing of a killed engine on Dask runs. Keepers stop their commands, and then we kill the rest."""
    kill_at = time.monotonic() + grace + _MARGIN
    while True:
        left = _marked(folder)
        if not (left or is_locked(folder, COMMANDS_BYTE) or (remote and time.monotonic() < kill_at)):
            return
        if time.monotonic() >= kill_at:
            tree.send(left, signal.SIGKILL)
        time.sleep(_POLL)


def _have_ended(ranks: list[Record]) -> bool:
    return all(record.ended or record.head.boot != boot_id() for record in ranks)


def _place_in_order(ranks: list[Record]) -> int:
    """Put ended tries first, to be out of the way, and last those with a lost parent, whose GPUs may be another's."""
    if _have_ended(ranks):
        return 0
    return 1 if all(record.ended or record.has_parent() for record in ranks) else 2


def _remove_drafts(item: "Item", tries: Tries) -> None:
    """Remove the outputs that the earlier engine had begun to deliver."""
    for output in item.options.shipment.outputs.values():
        for draft in Path(output).parent.glob(f".{tries.prefix}*"):
            rmtree(draft, ignore_errors=True)


def _marked(folder: Path) -> list[int]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            is_ours = process.pid != os.getpid() and process.uids().real == os.getuid()
            if is_ours and process.environ().get(home.MARK) == str(folder):
                found.append(process.pid)
    return found
