"""The hosts of --hosts as a pool. Dask is imported only when that opens."""

import logging
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from gpulease._jobs.pools.flags import local_options
from gpulease._jobs.pools.pool import Choice, Pool
from gpulease._ledger.ledger import Ledger
from gpulease._model.text import parse_hosts


def cluster_options(flags: Mapping[str, Any], *, needs_folder: bool) -> dict[str, Any]:
    """Return the arguments of `HostsCluster`."""
    return {
        "hosts": flags["hosts"],
        "pool": local_options(flags),
        "folder": os.getcwd() if needs_folder else "",
        "remedy": "Start from one that all hosts share, or move files with --inputs and --outputs.",
        "interface": flags.get("interface"),
        "silence_logs": logging.CRITICAL,
    }


def choose_hosts(
    flags: Mapping[str, Any], *, needs_folder: bool, on_problems: Callable[[Sequence[str]], object] | None
) -> Choice:
    @asynccontextmanager
    async def start(folder: Path) -> AsyncIterator[Pool]:
        import dask.config

        from gpulease._dask.deploy.ssh.cluster import HostsCluster
        from gpulease._jobs.pools.cluster import NO_PROFILE, pool_on

        dask.config.set(NO_PROFILE)
        options = cluster_options(flags, needs_folder=needs_folder)
        cluster = HostsCluster(**options, on_problems=on_problems, asynchronous=True)
        async with pool_on(cluster, folder) as pool:
            if not needs_folder:  # As in the queue, where each job has its own
                pool.on_folder = cluster.check_folders()
            for node in cluster.broker.ledger.nodes.values():
                ledger.add_worker(node.offer)
            yield pool

    ledger = Ledger()
    advice = "With --ranks, one command can span hosts."
    return Choice(", ".join(parse_hosts(flags["hosts"])), ledger, True, start, advice, has_own_environment=True)
