"""The environment variables that tell a task's libraries what they may use."""

from __future__ import annotations

from collections.abc import Mapping

from gpulease._core.lease import Lease
from gpulease._runner.site import gpulease_caps

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)


def thread_limits(cpus: int) -> dict[str, str]:
    return dict.fromkeys(THREAD_VARIABLES, str(cpus)) if cpus else {}


def memory_caps(lease: Lease, context_memory: int, users: Mapping[str, str]) -> dict[str, str]:
    """The caps for a share. A variable that the user's own environment sets is left as it is."""
    if lease.fraction >= 1:
        return {}
    ours = {}
    fraction, cupy_limit = lease.fraction, f"{lease.fraction * 100:g}%"
    if lease.gpu_memory and (total := lease.gpus[0].memory):
        # A framework's cap covers its own allocations only, and the CUDA context comes on top.
        size = max(lease.gpu_memory - context_memory, lease.gpu_memory // 2)
        fraction, cupy_limit = size / total, str(size)
        ours[gpulease_caps.BYTES_VARIABLE] = str(size)
    ours[gpulease_caps.FRACTION_VARIABLE] = f"{fraction:.6f}"
    ours["PYTHONPATH"] = gpulease_caps.python_path(users)
    defaults = {
        "CUPY_GPU_MEMORY_LIMIT": cupy_limit,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if "XLA_CLIENT_MEM_FRACTION" not in users:  # JAX refuses to start if both spellings are set.
        defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.6f}"
    return ours | {name: value for name, value in defaults.items() if name not in users}
