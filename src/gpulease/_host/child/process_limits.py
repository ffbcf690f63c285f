"""What a process inherits from `nice`, `taskset` and `ulimit`."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

_RESOURCES = {name: number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
_RESOURCES.pop("RLIMIT_OFILE", None)  # Another name of RLIMIT_NOFILE
_ENOUGH_FILES = 64  # For a job's parent
# Those that bound one program. The others count for all of a user, or suit a machine, as that on locked memory does.
_OF_A_PROGRAM = {f"RLIMIT_{name}" for name in ("AS", "CORE", "CPU", "DATA", "FSIZE", "NOFILE", "STACK")}


class ProcessLimits(NamedTuple):
    """Plain data, which the list of jobs stores as JSON."""

    nice: int
    cores: list[int]  # Empty if they come from another host
    ulimits: dict[str, list[int | None]]  # Soft and hard. None is no limit.

    @classmethod
    def of_this_process(cls) -> ProcessLimits:
        ulimits = {name: _ulimit(number) for name, number in _RESOURCES.items()}
        return cls(os.getpriority(os.PRIO_PROCESS, 0), sorted(os.sched_getaffinity(0)), ulimits)

    def for_other_hosts(self) -> ProcessLimits:
        """Return those that mean the same on any machine."""
        ulimits = {name: limit for name, limit in self.ulimits.items() if name in _OF_A_PROGRAM}
        return ProcessLimits(self.nice, [], ulimits)

    def withheld_from(self, wanted: ProcessLimits) -> list[str]:
        """Name what a process with these limits cannot give its child. Only root can undo `nice` or a hard limit."""
        lower = [name for name in self.ulimits if name in wanted.ulimits and self._hard(name) < wanted._hard(name)]
        return [*[f"nice {self.nice}"] * (self.nice > wanted.nice), *(f"{name} {self._hard(name)}" for name in lower)]

    def prepare(self) -> Callable[[], None] | None:
        """Return what a child must call to have these limits, if anything. Without that, it starts much sooner.

        Usually only the limit on open files differs, so this process takes that one itself. But it does not for another
        host's job, whose runner goes on to serve other submitters.
        """
        if not self.cores:
            return self._prepare_from_other_host()
        if (self.ulimits.get("RLIMIT_NOFILE", [0])[0] or 0) >= _ENOUGH_FILES:
            self._apply_ulimit("RLIMIT_NOFILE")
        return None if self == self.of_this_process() else self._apply

    def _prepare_from_other_host(self) -> Callable[[], None] | None:
        """As `prepare`. In a Slurm job the site has chosen the ulimits, since a login node's would end most jobs."""
        own = self.of_this_process()
        wanted = {} if "SLURM_JOB_ID" in os.environ else self.ulimits
        differing = {name: limit for name, limit in wanted.items() if limit != own.ulimits.get(name)}
        if not differing and self.nice <= max(own.nice, 0):
            return None
        return ProcessLimits(max(self.nice, own.nice), own.cores, differing)._apply

    def _apply(self) -> None:
        """Give this process the limits, as far as it may."""
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, self.nice)
        with suppress(OSError):
            os.sched_setaffinity(0, self.cores)
        for name in self.ulimits.keys() & _RESOURCES:
            self._apply_ulimit(name)

    def _apply_ulimit(self, name: str) -> None:
        soft, hard = self.ulimits[name]
        ceiling = _ulimit(_RESOURCES[name])[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(_RESOURCES[name], (_lower(soft, ceiling), _lower(hard, ceiling)))

    def _hard(self, name: str) -> float:
        hard = self.ulimits[name][1]
        return math.inf if hard is None else hard


def lift_limits() -> None:
    """Undo what can be undone of this process's `taskset`, and of the `ulimit`s that could end it."""
    with suppress(OSError):
        os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    for name in ("AS", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC"):
        number = _RESOURCES[f"RLIMIT_{name}"]
        hard = resource.getrlimit(number)[1]
        with suppress(OSError, ValueError):
            resource.setrlimit(number, (hard, hard))


def _lower(*limits: int | None) -> int:
    return min((each for each in limits if each is not None), default=resource.RLIM_INFINITY)


def _ulimit(number: int) -> list[int | None]:
    return [None if each == resource.RLIM_INFINITY else each for each in resource.getrlimit(number)]
