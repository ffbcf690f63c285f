"""What the scheduler looks for in a graph."""

from enum import IntEnum, auto
from typing import Any, NamedTuple

from gpulease._model.request import Request

MARK = "gpulease_gpus"  # The attribute by which a `partial` asks for GPUs


class ModelKind(IntEnum):
    """How much is known of what a task keeps in its process."""

    FUNCTION = auto()  # Nothing, but a slow first call may be a load.
    MIXED = auto()  # A task's steps have a resident among them.
    RESIDENT = auto()  # Its constructor is timed, and its calls are not.


class ModelSpec(NamedTuple):
    """What a task needs loaded. Tasks with the same id can use each other's processes."""

    id: str
    name: str = ""
    kind: ModelKind = ModelKind.FUNCTION
    replicas: int = 0  # Or no limit


class Leased:
    """Something that runs only under a lease. Its members are private, because users hold such objects."""

    _request: Request
    _is_command = False

    def _function_id(self) -> str:
        """The same for all that run the same function."""
        raise NotImplementedError

    def _model(self) -> ModelSpec | None:
        """None for a function."""
        return None


class Wrapper:
    """What a decorator of ours leaves under the name of a function or class."""

    def _unwrap(self) -> Any:
        raise NotImplementedError

    def _contents(self) -> object:
        """All that it may run, as far as this process has that."""
        return self._unwrap()

    def _reduce_within_a_task(self) -> tuple[Any, ...]:
        raise NotImplementedError
