"""The flags that say where commands run. They are kept without their first dashes."""

import os
from collections.abc import Mapping
from typing import Any

from gpulease._model.errors import InputError
from gpulease._model.text import parse_count

LOCAL_OPTIONS = ("gpus", "devices", "simulate")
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
    in_a_job = {"interface"} if "SLURM_JOB_ID" in os.environ and "cluster-file" not in flags else set()
    if "slurm" not in flags and flags.keys() & {"jobs", *SLURM_OPTIONS} - in_a_job:
        raise InputError("Some of these flags describe Slurm jobs. Add --slurm, or remove them.")
    parse_count(flags.get("jobs", 1), "--jobs", least=1)
    others = [name for name in ("cluster-file", "slurm") if name in flags]
    local = [name for name in LOCAL_OPTIONS if name in flags and not ("slurm" in flags and name == "gpus")]
    if others[1:]:
        raise InputError("--cluster-file and --slurm are two different pools. Choose one.")
    if local and others:
        raise InputError(f"--{local[0]} chooses this machine's GPUs, so it cannot go with --{others[0]}. Remove one.")


def for_queue(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Check the flags, and make their paths absolute, because the queue has a folder of its own."""
    check_pool_flags(flags)
    return {name: os.path.abspath(value) if name == "cluster-file" else value for name, value in flags.items()}
