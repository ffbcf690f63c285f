"""Whether a GPU could ever serve a request, whatever runs on it now."""

from enum import StrEnum

from gpulease._model.gpu import GPU
from gpulease._model.request import Request


class Cause(StrEnum):
    """What can stand between a task and a GPU or a worker."""

    # These never pass.
    NOT_PINNED = "not-pinned"
    OTHER_MODEL = "other-model"
    TOO_SMALL = "too-small"
    SIZE_UNKNOWN = "size-unknown"
    MIG_ALONE = "mig-alone"
    OTHER_VENDOR = "other-vendor"
    OTHER_HOST = "other-host"
    OTHER_WORKER = "other-worker"
    TOO_FEW_GPUS = "too-few-gpus"
    TOO_LITTLE = "too-little"
    QUARANTINED = "quarantined"
    # These pass when someone else acts.
    DRAINED = "drained"
    STUCK = "stuck"
    OTHER_RUN = "other-run"
    OUTSIDE_USE = "outside-use"
    PAUSED = "paused"
    ENDING = "ending"
    # These pass as our own tasks end: the task only waits its turn.
    LEASED = "leased"
    RESERVED = "reserved"
    USED_UP = "used-up"
    EXCLUSIVE = "exclusive"

    @property
    def passes(self) -> bool:
        return list(Cause).index(self) >= list(Cause).index(Cause.DRAINED)


OWN_TURN = frozenset({Cause.LEASED, Cause.RESERVED, Cause.USED_UP, Cause.EXCLUSIVE})


def mismatch(request: Request, gpu: GPU) -> Cause | None:
    if request.pin and not any(map(gpu.is_named, request.pin)):
        return Cause.NOT_PINNED
    if request.model and not any(part in gpu.model.lower() for part in request.model):
        return Cause.OTHER_MODEL
    if request.gpu_memory and gpu.memory is None:
        return Cause.SIZE_UNKNOWN
    if request.gpu_memory > (gpu.memory or 0):
        return Cause.TOO_SMALL
    if request.gpus > 1 and gpu.is_mig:
        return Cause.MIG_ALONE
    return None


def is_host(host: str, wanted: str) -> bool:
    """Whether `wanted` names `host`, either of them with or without its domain."""
    host = host.lower()
    return host == wanted or host.startswith(f"{wanted}.") or wanted.startswith(f"{host}.")
