"""The environment variables that tell a task's libraries what they may use."""

import json
import re
from collections.abc import Mapping, Sequence

import psutil

from gpulease._host.child.site import gpulease_caps
from gpulease._host.devices import slurm
from gpulease._host.devices.inventory import Inventory, mask_for
from gpulease._host.supervisor.attempt import Attempt, endpoint
from gpulease._host.supervisor.hook import with_hook
from gpulease._model.errors import InputError
from gpulease._model.gpu import GPU
from gpulease._model.lease import DEFAULT_VARIABLE, LEASE_VARIABLE, RESTARTS_VARIABLE, Group, Lease
from gpulease._model.request import Member
from gpulease._model.settings import Settings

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
    """Return the part of the worker's environment that tasks get."""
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
    """Return what the attempt's runner adds to `users`, the environment that all tasks inherit."""
    lease = attempt.lease
    own = dict(attempt.request.env)
    early = [name for name in own if _READ_AT_START.fullmatch(name) and own[name] != users.get(name)]
    env = _thread_variables(attempt, users) | own
    users = {**users, **own}
    if early and not attempt.is_command:
        raise InputError(
            f"env: {early[0]} is read when Python starts, which is too early for a function. Set it before you start "
            "the cluster, or run a gpulease.command."
        )
    env |= mask_for(inventory, lease.gpus, by_uuid=by_uuid) | memory_caps(lease, settings.context_memory, users)
    if lease.group:
        env |= rank_environment(attempt.members, lease.group, lease.restarts, inventory, users)
    return with_hook(env, users, settings, mailbox)


def variables_at_import(attempt: Attempt, users: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables with which a template may import PyTorch for this attempt, or None if none may."""
    submission = attempt.grant.submission
    if attempt.request.env or (submission and not submission.may_preload):
        return None
    return _thread_variables(attempt, users)


def _thread_variables(attempt: Attempt, users: Mapping[str, str]) -> dict[str, str]:
    if attempt.request.cpus:
        return dict.fromkeys(THREAD_VARIABLES, str(attempt.request.cpus))
    if not attempt.lease.group or "OMP_NUM_THREADS" in users or "OMP_NUM_THREADS" in dict(attempt.request.env):
        return {}
    # As under torchrun. Each of a host's ranks would take all its cores.
    address = attempt.members[attempt.lease.group.rank].address
    is_alone = sum(member.address == address for member in attempt.members) == 1
    return {} if is_alone else {"OMP_NUM_THREADS": "1", DEFAULT_VARIABLE: "OMP_NUM_THREADS"}


def memory_caps(lease: Lease, context_memory: int, users: Mapping[str, str]) -> dict[str, str]:
    """Return the caps for a share. A variable that the user's own environment sets is left as it is."""
    if lease.fraction >= 1:
        return {}
    ours = {}
    fraction = lease.fraction
    cupy_limit = f"{lease.fraction * 100:g}%"
    if lease.gpu_memory and (total := lease.gpus[0].memory):
        # A framework's cap covers its own allocations only, and the CUDA context comes on top.
        size = max(1, lease.gpu_memory - (0 if lease.gpus[0].simulated else context_memory))
        fraction = size / total
        cupy_limit = str(size)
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


def rank_environment(
    members: Sequence[Member], group: Group, restarts: int, inventory: Inventory, users: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables by which the frameworks find the other ranks of a group."""
    me = members[group.rank]
    first = members[0]
    neighbours = [member for member in members if member.worker == me.worker]
    workers = list(dict.fromkeys(member.worker for member in members))
    cluster: dict[str, list[str]] = {}
    for member, peer in zip(members, group.peers, strict=True):
        cluster.setdefault(member.role.name, []).append(peer)
    addresses = ",".join(dict.fromkeys(member.address for member in members))
    env = {
        "MASTER_ADDR": first.address,
        "MASTER_PORT": str(first.ports[1]),
        "RANK": str(group.rank),
        "WORLD_SIZE": str(group.size),
        "LOCAL_WORLD_SIZE": str(len(neighbours)),
        "GROUP_RANK": str(workers.index(me.worker)),
        "GROUP_WORLD_SIZE": str(len(workers)),
        "ROLE_NAME": group.role,
        "ROLE_RANK": str(group.role_index),
        "ROLE_WORLD_SIZE": str(me.role.size),
        "TORCHELASTIC_RUN_ID": f"gpulease-{first.lease}",  # By this, Lightning knows that it need start no ranks.
        "TORCHELASTIC_RESTART_COUNT": str(restarts),
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": users.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
        "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": group.role, "index": group.role_index}}),
        "JAX_COORDINATOR_ADDRESS": endpoint(first, 2),
        "JAX_COORDINATOR_BIND_ADDRESS": endpoint(first, 2),
        # gRPC would send the ranks' traffic to a proxy, and hang.
        "no_proxy": ",".join(filter(None, [users.get("no_proxy") or users.get("NO_PROXY"), addresses])),
    }
    # Left to itself, Gloo goes by the host's name, which often means loopback.
    if "GLOO_SOCKET_IFNAME" not in users and (interface := _interface_with(me.address)):
        env["GLOO_SOCKET_IFNAME"] = interface
    gpus = {gpu.uuid: gpu for gpu in inventory.gpus}
    own = [gpus[uuid] for uuid in me.gpus]
    if not own:
        return env | {"LOCAL_RANK": str(group.local_rank)}
    # NCCL needs every rank of a host to see the same GPUs, in the same order.
    of_host = [gpus[uuid] for uuid in dict.fromkeys(uuid for member in neighbours for uuid in member.gpus)]
    can_share_view = not any(gpu.is_mig or gpu.vendor != own[0].vendor for gpu in of_host)
    visible = me.role.visible or ("own" if me.role.request.is_share else "")
    if visible == "own" or not can_share_view:
        return env | _view(own, own, inventory)
    if not visible:
        env[gpulease_caps.TENSORFLOW_VIEW_VARIABLE] = json.dumps(_view(own, own, inventory))
    return env | _view(own, of_host, inventory)


def _view(own: Sequence[GPU], shown: Sequence[GPU], inventory: Inventory) -> dict[str, str]:
    ordinals = [str(shown.index(gpu)) for gpu in own]
    return mask_for(inventory, shown) | {"LOCAL_RANK": ordinals[0], "JAX_LOCAL_DEVICE_IDS": ",".join(ordinals)}


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
