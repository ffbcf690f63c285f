"""Measuring what the processes of each task hold, of RAM and of the GPUs."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from gpulease._host.child import tree
from gpulease._host.devices.inventory import Probe, Reading


class Tree(NamedTuple):
    pids: frozenset[int]
    memory: int = 0
    cpu_time: float = 0


class Sample(NamedTuple):
    readings: dict[str, Reading]
    trees: dict[int, Tree]  # By keeper
    strangers: frozenset[int]  # Processes on the GPUs that are certainly not ours
    unknown: frozenset[int] = frozenset()  # Those that may be

    def held_by(self, keeper: int, uuid: str) -> int | None:
        """Return how much of this GPU the keeper's processes hold, or None if they have not opened it."""
        processes = self.readings.get(uuid, Reading()).processes or {}
        sizes = [size or 0 for pid, size in processes.items() if pid in self.trees[keeper].pids]
        return sum(sizes) if sizes else None


def take_sample(probes: Sequence[Probe], memory_limits: Mapping[int, int]) -> Sample:
    """Measure GPUs and tasks, which blocks. `memory_limits` has each task's keeper, with its limit on RAM or 0."""
    readings = {uuid: reading for probe in probes for uuid, reading in probe.read().items()}
    listed = {pid for reading in readings.values() for pid in reading.processes or ()}
    if not listed and not memory_limits:
        return Sample(readings, {}, frozenset())
    ours = tree.family(*{os.getpid(), *memory_limits})  # An adopted keeper is not our descendant.
    trees = {keeper: _measure_tree(tree.below(keeper, ours), limit) for keeper, limit in memory_limits.items()}
    # In a container the driver may give the host's ids, which mean nothing here.
    others = frozenset(listed.difference(ours.keys() - {os.getpid()}))
    strangers = frozenset(filter(tree.exists, others))
    return Sample(readings, trees, strangers, others - strangers)


def _measure_tree(members: list[int], limit: int) -> Tree:
    memory = 0
    cpu_time = 0.0
    for pid in members:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            memory += process.memory_info().rss
            cpu_time += sum(process.cpu_times()[:4])
    if len(members) > 1 and memory > limit > 0:
        # Forked data loaders share most of their pages. Counting those once is slow, so only do it now.
        memory = 0
        for pid in members:
            with suppress(psutil.Error):
                memory += psutil.Process(pid).memory_full_info().pss
    return Tree(frozenset(members), memory, cpu_time)
