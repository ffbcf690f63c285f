"""What the scheduler looks for in a graph."""

from enum import IntEnum, auto
from typing import NamedTuple

from gpulease._model.request import Request


class ModelKind(IntEnum):
    """How much is known of what a task keeps in its process."""

    UNSEEN = auto()  # Its code shows nothing, but its first call may still be slow.
    LOADER = auto()  # Its code fills a global or a cache.
    RESIDENT = auto()  # Its constructor is timed, and its calls are not.


class ModelSpec(NamedTuple):
    """What a task needs loaded. Tasks with the same id can use each other's processes."""

    id: str
    name: str = ""
    kind: ModelKind = ModelKind.UNSEEN
    replicas: int = 0  # Or no limit


class Leased:
    """Something that runs only under a lease. Its members are private, because users hold such objects."""

    _request: Request
    _is_command = False

    def _function_id(self) -> str:
        """The same for all that run the same function."""
        raise NotImplementedError

    def _model(self) -> ModelSpec | None:
        """None if its code shows no model."""
        return None
