"""What the ledger tells its owner to do."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from gpulease._core.gpu import GPU


class Grant(NamedTuple):
    """Run this task on these GPUs, once the earlier leases of its lane have ended."""

    key: Hashable
    lease: int
    lane: int
    worker: str
    gpus: tuple[GPU, ...]
    fraction: int  # Of each GPU, in parts of WHOLE
    gpu_memory: int  # The size of a share, if known
    restarts: int = 0  # The task's earlier tries. The ledger's owner counts them.


class GroupGrant(NamedTuple):
    key: Hashable
    ranks: tuple[Grant, ...]


class Recall(NamedTuple):
    """Give this lease back, unless its task has started."""

    lease: int
    worker: str


class Refusal(NamedTuple):
    """These tasks can never run, and no longer wait."""

    keys: tuple[Hashable, ...]
    message: str


Decision = Grant | GroupGrant | Recall | Refusal
