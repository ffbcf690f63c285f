"""What Slurm has granted this process, as far as its variables say."""

import os
import re
from collections.abc import Mapping

from gpulease._model.errors import InputError

# Frameworks read these to learn which rank they are.
RANK_VARIABLES = (
    r"SLURM_(NTASKS(_PER_\w+)?|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASKS_PER_NODE|STEP_NUM_TASKS|STEP_TASKS_PER_NODE)"
)
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SPECIAL_STEPS = 0xFFFFFFF0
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


def is_job_without_mask(environ: Mapping[str, str]) -> bool:
    """Without cgroups it sees every GPU of its node, whichever are its own."""
    return bool(job_id(environ)) and all(environ.get(name, "") == "" for name in _GPU_GRANTS)


def job_cpus(environ: Mapping[str, str]) -> int:
    own, all_tasks = _number(environ, "SLURM_CPUS_PER_TASK"), _number(environ, "SLURM_CPUS_ON_NODE")
    return (own or all_tasks) if step_tasks(environ) > 1 else (all_tasks or own)


def job_node_count(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_JOB_NUM_NODES")


def as_in_component(environ: Mapping[str, str], part: int | None) -> dict[str, str]:
    """Return a heterogeneous job's variables with those of one component in place of the first one's."""
    if not part:
        return dict(environ)
    suffix = f"_HET_GROUP_{part}"
    shared = {name: value for name, value in environ.items() if f"{name}_HET_GROUP_0" not in environ}
    own = {name.removesuffix(suffix): value for name, value in environ.items() if name.endswith(suffix)}
    return shared | own | {"SLURM_JOB_ID": job_id(environ)}


def step_tasks(environ: Mapping[str, str]) -> int:
    """How many tasks srun has started with this one. 0 in a batch script, and in the shell of salloc."""
    return _number(environ, "SLURM_STEP_NUM_TASKS") if _number(environ, "SLURM_STEP_ID") < _SPECIAL_STEPS else 0


def is_started_by_slurm() -> bool:
    """With no script in between, so that Slurm's signals and its grace are this process's own."""
    return os.environ.get("SLURM_TASK_PID") == str(os.getpid())


def task_number(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_PROCID")


def job_memory(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_MEM_PER_NODE") << 20


def job_end_time(environ: Mapping[str, str]) -> float | None:
    """In Unix seconds, as it was at the job's start. Slurm sets it from 23.02 on."""
    return _number(environ, "SLURM_JOB_END_TIME") or None


def parse_time(text: object) -> int:
    """Seconds, from Slurm's own forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. 0 is no limit."""
    if str(text).lower() in ("infinite", "unlimited"):
        return 0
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
