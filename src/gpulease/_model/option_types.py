"""The options as type checkers and editors see them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

if TYPE_CHECKING:
    from datetime import timedelta

Duration: TypeAlias = "str | float | timedelta | None"
Size = str | float | None


class RequestOptions(TypedDict, total=False):
    """All task options but `env`, which a command has as an argument of its own."""

    gpus: float | str | None
    gpu_memory: Size
    pin: int | str | Iterable[int | str] | None
    host: str | None
    model: str | Sequence[str] | set[str] | None
    cpus: int | None
    memory: Size
    exclusive: bool | None
    timeout: Duration
    grace: Duration
    stop_signal: str | int | None
    preemptible: bool | None
    keep_warm: Duration
    fresh: bool | None
    grow_on_oom: bool | None


class TaskOptions(RequestOptions, total=False):
    env: Mapping[str, object] | None


class ResidentOptions(TaskOptions, total=False):
    replicas: int | None
    load_timeout: Duration


class SubmitOptions(TaskOptions, total=False):
    """The task options, with Dask's own."""

    retries: int | None
    priority: float | None
    workers: str | Iterable[str] | None


class GroupOptions(SubmitOptions, total=False):
    key: str | None
    visible: Literal["own", "host"] | None
