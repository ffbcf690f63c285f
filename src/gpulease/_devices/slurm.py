"""What Slurm has granted this process."""

import re
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from gpulease._model.errors import InputError

# Frameworks read these to learn which rank they are.
RANK_VARIABLES = (
    r"SLURM_(NTASKS(_PER_\w+)?|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASKS_PER_NODE|STEP_NUM_TASKS|STEP_TASKS_PER_NODE)"
)
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_GPU_GRANTS = (
    "SLURM_JOB_GPUS",
    "SLURM_STEP_GPUS",
    "SLURM_GPUS_ON_NODE",
    "SLURM_SHARDS_ON_NODE",
    "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE",
)


def job_id(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_ID", "")


def job_gpus(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_GPUS") or environ.get("SLURM_STEP_GPUS", "")


def is_job_without_gpus(environ: Mapping[str, str]) -> bool:
    """Slurm then sets no mask, so without cgroups the job sees every GPU of its node."""
    return bool(job_id(environ)) and all(environ.get(name, "") == "" for name in _GPU_GRANTS)


def job_cpus(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_CPUS_PER_TASK") or _number(environ, "SLURM_CPUS_ON_NODE")


def job_memory(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_MEM_PER_NODE") << 20


def job_end_time(environ: Mapping[str, str]) -> float | None:
    """In Unix seconds. None outside a job, and for a job with no limit."""
    if not job_id(environ):
        return None
    # Asked first: before Slurm 23.02 there is no variable, and a job may inherit its submitter's.
    with suppress(OSError, subprocess.SubprocessError, InputError):
        command = ["squeue", "--noheader", "--jobs", job_id(environ), "--format", "%L"]
        left = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
        return time.time() + parse_time(left)
    return _number(environ, "SLURM_JOB_END_TIME") or None


def parse_time(text: object) -> int:
    """Seconds, from Slurm's own forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(str(text))
    if not match:
        raise InputError(f"walltime={text!r} is not a time that Slurm reads. Write it like '01:30:00'.")
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part]
    hours, minutes, seconds = [*numbers, 0, 0][:3] if days or len(numbers) == 3 else [0, *numbers, 0][:3]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "") if job_id(environ) else ""
    return int(text) if text.isdigit() else 0
