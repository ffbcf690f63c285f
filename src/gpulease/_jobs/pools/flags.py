"""The flags that say where commands run. They are kept without their first dashes."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gpulease._model.errors import InputError
from gpulease._model.text import parse_count, parse_hosts

if TYPE_CHECKING:
    from gpulease._host.devices.inventory import Inventory
    from gpulease._model.settings import Settings

LOCAL_OPTIONS = ("gpus", "devices", "simulate")
REMOTE_KINDS = ("cluster-file", "slurm", "hosts")
SLURM_OPTIONS = {  # SLURMCluster's name for each flag
    "partition": "queue",
    "account": "account",
    "time": "walltime",
    "gpu-type": "gpu_type",
    "job-cpus": "cores",
    "job-memory": "memory",
    "module": "modules",
    "require": "require",
    "interface": "interface",
    "sbatch": "job_extra_directives",
}


def check_pool_flags(flags: Mapping[str, Any]) -> None:
    has_network = "hosts" in flags or ("SLURM_JOB_ID" in os.environ and "cluster-file" not in flags)
    if "slurm" not in flags and flags.keys() & {"jobs", *SLURM_OPTIONS} - ({"interface"} if has_network else set()):
        raise InputError("Some of these flags describe Slurm jobs. Add --slurm, or remove them.")
    parse_count(flags.get("jobs", 1), "--jobs", least=1)
    parse_count(flags.get("gpus", 0), "--gpus")
    others = [name for name in REMOTE_KINDS if name in flags]
    if others[1:]:
        raise InputError(f"--{others[0]} and --{others[1]} are two different pools. Choose one.")
    if "hosts" in flags:
        parse_hosts(flags["hosts"])
    elif others and (local := [name for name in ("devices", "simulate") if name in flags]):
        raise InputError(f"--{local[0]} chooses this machine's GPUs, so it cannot go with --{others[0]}. Remove one.")


def limit_in(flags: Mapping[str, Any]) -> int | None:
    """Return the most GPUs to hold at once. With --slurm, --gpus is the size of a job."""
    return None if "slurm" in flags else flags.get("gpus")


def with_limit(description: str, limit: int | None) -> str:
    return f"{description}, at most {limit} at a time" if limit is not None else description


def local_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `discover`. A limit leaves out no GPU, except that 0 needs no driver."""
    count = 0 if flags.get("gpus") == 0 else None
    return {"gpus": count, "devices": flags.get("devices"), "simulate": flags.get("simulate")}


def find_gpus(flags: Mapping[str, Any], settings: "Settings", **options: Any) -> "Inventory":
    """Return this host's GPUs, and refuse a limit above their number. `options` are for `discover`."""
    from gpulease._host.devices.discovery import discover  # Late, for the sake of `gpulease submit`

    options |= local_options(flags)
    inventory = discover(settings, **options)
    if flags.get("gpus", 0) > len(inventory.gpus):
        discover(settings, **options | {"gpus": flags["gpus"]})  # It says why there are not so many.
    return inventory


def for_queue(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Check the flags, and make their paths absolute, because the queue has a folder of its own."""
    check_pool_flags(flags)
    return {name: os.path.abspath(value) if name == "cluster-file" else value for name, value in flags.items()}
