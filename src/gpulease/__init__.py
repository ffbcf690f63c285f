"""Lease each Python task or shell command its own GPUs, on Dask distributed."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from gpulease._clusters.attach import attach as attach
    from gpulease._clusters.connect import connect as connect
    from gpulease._clusters.local import LocalCluster as LocalCluster
    from gpulease._clusters.queries import report as report
    from gpulease._clusters.queries import status as status
    from gpulease._clusters.queries import usage as usage
    from gpulease._clusters.slurm.cluster import SLURMCluster as SLURMCluster
    from gpulease._core.errors import ClusterError as ClusterError
    from gpulease._core.errors import CommandFailedError as CommandFailedError
    from gpulease._core.errors import DriverError as DriverError
    from gpulease._core.errors import GPULeaseError as GPULeaseError
    from gpulease._core.errors import GPULeaseWarning as GPULeaseWarning
    from gpulease._core.errors import GroupFailedError as GroupFailedError
    from gpulease._core.errors import MemoryLimitError as MemoryLimitError
    from gpulease._core.errors import NoLeaseError as NoLeaseError
    from gpulease._core.errors import TaskCrashedError as TaskCrashedError
    from gpulease._core.errors import TaskTimeoutError as TaskTimeoutError
    from gpulease._core.errors import UnsatisfiableRequestError as UnsatisfiableRequestError
    from gpulease._runner.current import current_lease as current_lease
    from gpulease._tasks.command import command as command
    from gpulease._tasks.group import init_jax as init_jax
    from gpulease._tasks.group import run_group as run_group
    from gpulease._tasks.task import task as task

# Imported on first use: task processes and `gpulease --help` must not pay for Dask.
_HOMES = {
    "ClusterError": "_core.errors",
    "CommandFailedError": "_core.errors",
    "DriverError": "_core.errors",
    "GPULeaseError": "_core.errors",
    "GPULeaseWarning": "_core.errors",
    "GroupFailedError": "_core.errors",
    "LocalCluster": "_clusters.local",
    "MemoryLimitError": "_core.errors",
    "NoLeaseError": "_core.errors",
    "SLURMCluster": "_clusters.slurm.cluster",
    "TaskCrashedError": "_core.errors",
    "TaskTimeoutError": "_core.errors",
    "UnsatisfiableRequestError": "_core.errors",
    "attach": "_clusters.attach",
    "command": "_tasks.command",
    "connect": "_clusters.connect",
    "current_lease": "_runner.current",
    "init_jax": "_tasks.group",
    "report": "_clusters.queries",
    "run_group": "_tasks.group",
    "status": "_clusters.queries",
    "task": "_tasks.task",
    "usage": "_clusters.queries",
}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES.keys() - {"SLURMCluster"})  # That one needs an extra.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'gpulease' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"gpulease.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return [*_HOMES, "__version__"]
