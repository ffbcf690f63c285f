"""What Slurm has granted this process."""

from __future__ import annotations

import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from gpulease._core.errors import InputError
from gpulease._core.units import parse_duration

_GPU_GRANTS = (
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
)


def is_job_without_gpus(environ: Mapping[str, str]) -> bool:
    """Slurm then sets no mask, so without cgroups the job sees every GPU of its node."""
    return "SLURM_JOB_ID" in environ and all(environ.get(name, "") == "" for name in _GPU_GRANTS)


def granted(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "") if "SLURM_JOB_ID" in environ else ""
    return int(text) if text.isdigit() else 0


def job_end_time(environ: Mapping[str, str]) -> float | None:
    """In Unix seconds. None outside a job, and for a job with no limit."""
    if "SLURM_JOB_ID" not in environ:
        return None
    # Asked first: before Slurm 23.02 there is no variable, and a job may inherit its submitter's.
    with suppress(OSError, subprocess.SubprocessError, InputError):
        command = ["squeue", "--noheader", "--jobs", environ["SLURM_JOB_ID"], "--format", "%L"]
        left = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
        return time.time() + parse_duration(f"0:{left:0>5}" if left.count(":") == 1 else left, "") / 1000
    return granted(environ, "SLURM_JOB_END_TIME") or None
