"""Choosing where a run or the queue sends its commands. Dask is imported only for a cluster or for Slurm."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gpulease._host.devices import slurm
from gpulease._host.devices.discovery import choose, discover
from gpulease._host.offer import ledger_for
from gpulease._host.out_of_service import GpuStore
from gpulease._host.parent.folder import Tries
from gpulease._host.settings import read_settings
from gpulease._host.turns.locks import HostLocks, limits_of_locks
from gpulease._jobs.pools.flags import LOCAL_OPTIONS
from gpulease._jobs.pools.local import open_local_pool
from gpulease._jobs.pools.pool import Choice
from gpulease._model.text import plural
from gpulease._report.output import notify


@contextmanager
def choose_pool(
    flags: Mapping[str, Any],
    pins: Collection[int | str] = (),
    *,
    in_steps: bool = False,
    needs_folder: bool = False,
    out_of_service: Path | None = None,
    owner: int = 0,
    tries: Tries | None = None,
) -> Iterator[Choice]:
    """Yield the pool that the flags describe, not yet open.

    With `in_steps`, it may use all of the Slurm job that this process runs in. With `needs_folder`, its hosts should
    have this folder. A local pool keeps its drains for the next beside the path `out_of_service`, and names the
    process `owner` to other runs, if not this one. With `tries`, it keeps its jobs.
    """
    job = slurm.job_id(os.environ)
    is_on_dask = bool(job) and not tries  # In a Slurm job, a run may have to become a step of its own.
    if is_on_dask or flags.keys() & {"cluster-file", "slurm"}:
        from gpulease._jobs.pools import slurm as on_dask

        own_job = on_dask.own_job() if in_steps and not flags.keys() & {"cluster-file", "slurm"} else None
        if choice := on_dask.choose_other_hosts(flags, own_job, needs_folder=needs_folder):
            yield choice
            return
    settings = read_settings()
    options: dict[str, Any] = {name: flags.get(name) for name in LOCAL_OPTIONS}
    find = partial(discover, settings, simulated_pool=str(out_of_service or ""))
    inventory = find(**options)  # It refuses a count that cannot be met.
    with closing(HostLocks(settings.lock_file, "")) as locks:
        if options["gpus"]:
            chosen = choose(find(None, options["devices"], options["simulate"]), options["gpus"], pins, locks, settings)
            options["devices"] = [gpu.index if gpu.simulated else gpu.uuid for gpu in chosen]
            inventory = find(**options)
        if is_on_dask:
            start = partial(on_dask.open_own_node, options, inventory, own_job)
        else:
            store = GpuStore(out_of_service) if out_of_service else None
            start = partial(open_local_pool, inventory, settings, store, owner, tries)
            for warning in limits_of_locks(settings.lock_file) if inventory.vendors else ():
                notify(f"Warning: {warning}", "yellow")
        noun = "GPU" if options["simulate"] is None else "simulated GPU"
        advice = "" if inventory.gpus else _advice_without_gpus(job)
        yield Choice(plural(len(inventory.gpus), noun), ledger_for(inventory, settings), False, start, advice, job)


def _advice_without_gpus(job: str) -> str:
    login = " This is a login node: --slurm runs it in Slurm jobs." if not job and slurm.is_login_node() else ""
    return f"Add --simulate 4 to try it without GPUs, or --gpus-per-task 0.{login}"
