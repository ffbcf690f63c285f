"""What this process has to offer a ledger: its GPUs, cores and RAM."""

import math
import os
import resource
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from gpulease._host.devices import slurm
from gpulease._host.devices.inventory import Inventory
from gpulease._ledger.ledger import Ledger
from gpulease._model.gpu import Offer
from gpulease._model.settings import Settings

WORKER = "here"  # The name of the one worker in a ledger of this host alone
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus(environ: Mapping[str, str]) -> int:
    """Return the cores of our Slurm job, or else the fewest that our affinity and cgroups allow."""
    quotas = [*_limits("cpu.max"), *_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    counts = (math.ceil(quota / period) for quota, period in quotas if quota > 0)
    return slurm.job_cpus(environ) or min([len(os.sched_getaffinity(0)), *counts])


def usable_memory(environ: Mapping[str, str]) -> int:
    """Return the RAM of our Slurm job, or else the least of the host's, our cgroups' and our `ulimit -m`."""
    names = ("memory.max", "memory.high", "memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes")
    limits = [size for name in names for (size,) in _limits(name)]
    limits += (os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_RSS)[1])
    return slurm.job_memory(environ) or min(size for size in limits if size > 0)


def _limits(*names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for a container's cgroup and for this process's own. "max" yields nothing."""
    folders = [_CGROUPS]
    with suppress(OSError):
        folders.append(_CGROUPS / Path("/proc/self/cgroup").read_text().rpartition(":")[2].strip("/\n"))
    for folder in folders:
        with suppress(OSError, ValueError):
            yield [int(word) for name in names for word in (folder / name).read_text().split()]


def make_offer(inventory: Inventory, settings: Settings, threads: int = 1) -> Offer:
    return Offer(
        worker=WORKER,
        host=socket.gethostname(),
        gpus=inventory.gpus,
        distances=inventory.distances,
        cpus=usable_cpus(os.environ),
        memory=usable_memory(os.environ),
        allocation=f"{slurm.job_id(os.environ)} {os.environ.get('SLURMD_NODENAME')} {sorted(os.sched_getaffinity(0))}",
        slots=threads,
        grace_ms=int(settings.grace * 1000),
        context_memory=settings.context_memory,
        note=inventory.note,
    )


def ledger_for(inventory: Inventory, settings: Settings) -> Ledger:
    """Return a ledger with this host alone, which can say what will never run here."""
    ledger = Ledger()
    ledger.add_worker(make_offer(inventory, settings))
    return ledger
