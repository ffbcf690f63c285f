"""The ranks of a group."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpulease._model.request import Request
from gpulease._model.units import plural

MOST_RANKS = 4096


class Role(NamedTuple):
    name: str
    size: int
    request: Request  # Of each rank
    serves: bool = False  # Its ranks are stopped when the others have returned
    visible: str = ""  # "own" or "host". Empty: the host's part of the group, but for TensorFlow.


@dataclass(frozen=True, slots=True)
class Group:
    """What a rank knows about its group."""

    rank: int
    size: int
    local_rank: int  # Among the ranks of its host
    role: str
    role_index: int  # Among the ranks of its role
    peers: tuple[str, ...]  # "address:port" for each rank. The port is free for that rank to listen on.


class Member(NamedTuple):
    """One rank, as the group's leader knows it."""

    role: Role
    worker: str
    lease: int
    gpus: tuple[str, ...]
    address: str = ""  # Of its host
    ports: tuple[int, ...] = ()  # Its own. Rank 0 also has PyTorch's and JAX's.


def describe_roles(roles: Sequence[Role]) -> str:
    parts = (f"{plural(role.size, 'rank')} with {role.request.describe()}" for role in roles)
    return f"a group of {'; '.join(parts)}"
