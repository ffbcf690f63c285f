"""The environment variables that tell a task's libraries what they may use."""

import re
from collections.abc import Mapping

from gpulease._host.child.site import gpulease_caps
from gpulease._host.devices import slurm
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.masks import mask_for
from gpulease._host.supervisor.attempt import Attempt
from gpulease._host.supervisor.hook import with_hook
from gpulease._host.supervisor.rank import rank_environment
from gpulease._model.errors import InputError
from gpulease._model.lease import Lease
from gpulease._model.settings import Settings
from gpulease._model.variables import DEFAULT_VARIABLE, LEASE_VARIABLE, RESTARTS_VARIABLE

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# A task is not a rank of the job that started its worker.
_RANK_VARIABLES = re.compile(
    rf"{slurm.RANK_VARIABLES}|(PMI|PMIX|OMPI_COMM_WORLD|MV2_COMM_WORLD|JSM_NAMESPACE|TORCHELASTIC)_\w+"
)
_READ_AT_START = re.compile(r"(LD_|PYTHON|MALLOC_)\w+")
_TORCHRUN_VARIABLES = re.compile(r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)")


def inherited(environ: Mapping[str, str]) -> dict[str, str]:
    """What tasks get of the environment that their worker was started in."""
    under_torchrun = "TORCHELASTIC_RUN_ID" in environ  # Else a RANK is the user's own.
    return {
        name: value
        for name, value in environ.items()
        if name not in (LEASE_VARIABLE, RESTARTS_VARIABLE) and not _RANK_VARIABLES.fullmatch(name)
        if not (under_torchrun and _TORCHRUN_VARIABLES.fullmatch(name))
    }


def runner_environment(
    attempt: Attempt, inventory: Inventory, users: Mapping[str, str], settings: Settings, mailbox: str, *, by_uuid: bool
) -> dict[str, str]:
    """What the attempt's runner adds to `users`, the environment that all tasks inherit."""
    lease, own = attempt.lease, dict(attempt.request.env)
    early = [name for name in own if _READ_AT_START.fullmatch(name) and own[name] != users.get(name)]
    env, users = _thread_variables(attempt, users) | own, {**users, **own}
    if early and not attempt.is_command:
        raise InputError(
            f"env: {early[0]} is read when Python starts, which is too early for a function. Set it before you start "
            "the cluster, or run a gpulease.command."
        )
    env |= mask_for(inventory, lease.gpus, by_uuid=by_uuid) | memory_caps(lease, settings.context_memory, users)
    if lease.group:
        env |= rank_environment(attempt.members, lease.group.rank, lease.restarts, inventory, users)
    return with_hook(env, users, settings, mailbox)


def variables_at_import(attempt: Attempt, users: Mapping[str, str]) -> dict[str, str] | None:
    """What a template must have to import PyTorch for this attempt. None if no template may."""
    submission = attempt.grant.submission
    return (
        None
        if attempt.request.env or (submission and not submission.may_preload)
        else _thread_variables(attempt, users)
    )


def _thread_variables(attempt: Attempt, users: Mapping[str, str]) -> dict[str, str]:
    if attempt.request.cpus:
        return thread_limits(attempt.request.cpus)
    if not attempt.lease.group or "OMP_NUM_THREADS" in users or "OMP_NUM_THREADS" in dict(attempt.request.env):
        return {}
    # As under torchrun. Each of a host's ranks would take all its cores.
    address = attempt.members[attempt.lease.group.rank].address
    is_alone = sum(member.address == address for member in attempt.members) == 1
    return {} if is_alone else {"OMP_NUM_THREADS": "1", DEFAULT_VARIABLE: "OMP_NUM_THREADS"}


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
        size = max(1, lease.gpu_memory - (0 if lease.gpus[0].simulated else context_memory))
        fraction, cupy_limit = size / total, str(size)
        ours[gpulease_caps.BYTES_VARIABLE] = str(size)
    ours[gpulease_caps.FRACTION_VARIABLE] = f"{fraction:.6f}"
    defaults = {
        "CUPY_GPU_MEMORY_LIMIT": cupy_limit,
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    if "XLA_CLIENT_MEM_FRACTION" not in users:  # JAX refuses to start if both spellings are set.
        defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{fraction:.6f}"
    return ours | {name: value for name, value in defaults.items() if name not in users}
