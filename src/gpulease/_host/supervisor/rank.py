"""The environment in which the frameworks find the other ranks of a group."""

import json
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import psutil

from gpulease._host.child.site import gpulease_caps
from gpulease._host.devices.inventory import Inventory
from gpulease._host.devices.masks import mask_for
from gpulease._model.gpu import GPU
from gpulease._model.roles import Group, Member


def free_ports(address: str, count: int) -> list[int]:
    with ExitStack() as stack:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return [
            stack.enter_context(socket.create_server((address, 0), family=family)).getsockname()[1]
            for _ in range(count)
        ]


def group_of(members: Sequence[Member], rank: int) -> Group:
    me, earlier = members[rank], members[:rank]
    return Group(
        rank=rank,
        size=len(members),
        local_rank=sum(other.worker == me.worker for other in earlier),
        role=me.role.name,
        role_index=sum(other.role.name == me.role.name for other in earlier),
        peers=tuple(_endpoint(member, 0) for member in members),
    )


def rank_environment(
    members: Sequence[Member], rank: int, restarts: int, inventory: Inventory, users: Mapping[str, str]
) -> dict[str, str]:
    me, first, group = members[rank], members[0], group_of(members, rank)
    neighbours = [member for member in members if member.worker == me.worker]
    workers = list(dict.fromkeys(member.worker for member in members))
    cluster: dict[str, list[str]] = {}
    for member, peer in zip(members, group.peers, strict=True):
        cluster.setdefault(member.role.name, []).append(peer)
    addresses = ",".join(dict.fromkeys(member.address for member in members))
    env = {
        "MASTER_ADDR": first.address,
        "MASTER_PORT": str(first.ports[1]),
        "RANK": str(rank),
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
        "JAX_COORDINATOR_ADDRESS": _endpoint(first, 2),
        "JAX_COORDINATOR_BIND_ADDRESS": _endpoint(first, 2),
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


def _endpoint(member: Member, which: int) -> str:
    address = f"[{member.address}]" if ":" in member.address else member.address
    return f"{address}:{member.ports[which]}"


def _interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == address for entry in entries)), None)
