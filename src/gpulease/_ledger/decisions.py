"""What the ledger tells its owner to do."""

from collections.abc import Hashable
from typing import NamedTuple

from gpulease._model.gpu import GPU


class Grant(NamedTuple):
    """Run this task on these GPUs, once the earlier leases of its booking have ended."""

    key: Hashable
    lease: int
    booking: int
    worker: str
    gpus: tuple[GPU, ...]
    fraction: int  # Of each GPU, in parts of WHOLE
    gpu_memory: int  # The size of a share, if known
    copy: int = 0  # The process to use. If there is none of this number, one is started.


class GroupGrant(NamedTuple):
    key: Hashable
    ranks: tuple[Grant, ...]


class Recall(NamedTuple):
    """Give this lease back, unless its task has started."""

    lease: int
    worker: str


class Eviction(NamedTuple):
    """This idle process must leave. It comes before the grant that needs its room."""

    copy: int
    worker: str


class Refusal(NamedTuple):
    """These tasks can never run, and no longer wait."""

    keys: tuple[Hashable, ...]
    message: str


Decision = Grant | GroupGrant | Recall | Eviction | Refusal
