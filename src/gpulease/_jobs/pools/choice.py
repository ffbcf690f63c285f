"""Choosing where a run or the queue sends its commands. Dask is imported only for other hosts."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from gpulease._host.devices import slurm
from gpulease._host.offer import ledger_for
from gpulease._host.out_of_service import GpuStore
from gpulease._host.parent.folder import Tries
from gpulease._host.settings import read_settings
from gpulease._host.turns.locks import limits_of_locks
from gpulease._jobs.pools.flags import find_gpus, local_options
from gpulease._jobs.pools.local import open_local_pool
from gpulease._jobs.pools.pool import Choice
from gpulease._model.text import plural
from gpulease._report.output import notify


def choose_pool(
    flags: Mapping[str, Any],
    *,
    in_steps: bool = False,
    needs_folder: bool = False,
    out_of_service: Path | None = None,
    owner: int = 0,
    tries: Tries | None = None,
    on_hosts: Callable[[Sequence[str]], object] | None = None,
) -> Choice:
    """Return the pool that the flags describe, not yet open.

    With `in_steps`, it may use all of the Slurm job that this process runs in. With `needs_folder`, its hosts should
    have this folder. A local pool keeps its drains for the next beside the path `out_of_service`, and names the
    process `owner` to other runs, if not this one. With `tries`, it keeps its jobs. `on_hosts` hears what is wrong
    with those of --hosts, in place of warnings.
    """
    if "hosts" in flags:
        from gpulease._jobs.pools.ssh import choose_hosts

        return choose_hosts(flags, needs_folder=needs_folder, on_problems=on_hosts)
    job = slurm.job_id(os.environ)
    is_on_dask = bool(job) and not tries  # In a Slurm job, a run may have to become a step of its own.
    if is_on_dask or flags.keys() & {"cluster-file", "slurm"}:
        from gpulease._jobs.pools import slurm as on_dask

        own_job = on_dask.own_job() if in_steps and not flags.keys() & {"cluster-file", "slurm"} else None
        if choice := on_dask.choose_other_hosts(flags, own_job, needs_folder=needs_folder):
            return choice
    settings = read_settings()
    options = local_options(flags)
    inventory = find_gpus(flags, settings, simulated_pool=str(out_of_service or ""))
    if is_on_dask:
        start = partial(on_dask.open_own_node, options, inventory, own_job)
    else:
        store = GpuStore(out_of_service) if out_of_service else None
        start = partial(open_local_pool, inventory, settings, store, owner, tries)
        for warning in limits_of_locks(settings.lock_file) if inventory.vendors else ():
            notify(f"Warning: {warning}", "yellow")
    noun = "GPU" if options["simulate"] is None else "simulated GPU"
    advice = "" if inventory.gpus else _advice_without_gpus(job)
    return Choice(plural(len(inventory.gpus), noun), ledger_for(inventory, settings), False, start, advice, job)


def _advice_without_gpus(job: str) -> str:
    login = " This is a login node: --slurm runs it in Slurm jobs." if not job and slurm.is_login_node() else ""
    return f"Add --simulate 4 to try it without GPUs, or --gpus-per-task 0.{login}"
