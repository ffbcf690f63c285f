"""What a running task holds, and what it used."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from functools import cache
from typing import NamedTuple

from gpulease._core.gpu import GPU
from gpulease._core.matching import is_host, mismatch
from gpulease._core.request import WHOLE, Request
from gpulease._core.roles import Group


@dataclass(frozen=True, slots=True)
class Lease:
    """One try of one task's hold on its GPUs."""

    id: int
    gpus: tuple[GPU, ...]  # In the order that CUDA numbers them inside the task
    fraction: float = 1.0  # Of each GPU
    gpu_memory: int | None = None  # The size of a share; None for whole GPUs, or where it is unknown
    group: Group | None = None  # In a rank of a group
    restarts: int = 0  # How many earlier tries the task has had, whatever ended them

    def covers(self, request: Request) -> bool:
        """Whether a function with this request may run in place, under this lease."""
        suitable = [
            gpu
            for gpu in self.gpus
            if not mismatch(request, gpu) and (not request.host or is_host(gpu.host, request.host))
        ]
        if len(suitable) < request.gpu_count:
            return False
        if self.fraction >= 1 or not request.gpu_count:
            return True
        return (
            request.is_share
            and round(self.fraction * WHOLE) >= request.fraction
            and (self.gpu_memory or 0) >= request.gpu_memory
        )


class Usage(NamedTuple):
    """What one try of a task used. Times are in seconds, sizes in bytes."""

    wall_time: float
    cpu_time: float
    peak_memory: int
    peak_gpu_memory: int | None = None  # None where the driver gave no figure


def lease_to_json(lease: Lease) -> str:
    gpus = ",".join(map(_gpu_to_json, lease.gpus))
    rest = json.dumps(
        {
            "id": lease.id,
            "fraction": lease.fraction,
            "gpu_memory": lease.gpu_memory,
            "group": lease.group and asdict(lease.group),
        }
    )
    return f'{{"gpus":[{gpus}],{rest[1:]}'


@cache
def _gpu_to_json(gpu: GPU) -> str:
    return json.dumps(asdict(gpu))


def lease_from_json(text: str, restarts: int = 0) -> Lease:
    fields = json.loads(text)
    if group := fields["group"]:
        fields["group"] = Group(**{**group, "peers": tuple(group["peers"])})
    return Lease(**{**fields, "gpus": tuple(GPU(**gpu) for gpu in fields["gpus"])}, restarts=restarts)
