"""A task that needs a lease, and the story of what has happened to it."""

from collections.abc import Hashable
from dataclasses import dataclass

from gpulease._ledger.models import Model
from gpulease._ledger.records import Demand, Order
from gpulease._model.errors import GPULeaseError
from gpulease._model.lease import Usage
from gpulease._model.leased import ModelSpec
from gpulease._model.messages import PickledError, Submission

LONGEST_STORY = 20


@dataclass(eq=False, slots=True)
class TaskRecord:
    key: Hashable
    owner: str  # The client that submitted it
    name: str  # For people
    label: str  # The same for tasks that run one function with one request
    function_id: str
    asked: Demand
    demand: Demand  # Larger than `asked` after running out of memory
    spec: ModelSpec  # What it needs loaded
    model: Model | None = None  # The ledger's record of that, unless its process is never reused
    error: GPULeaseError | PickledError | None = None  # What it fails with instead of running
    submission: int = 0  # Graphs are numbered as they arrive.
    start: Submission | None = None  # What its call starts from
    call_index: int = 0  # In that
    order: Order = ()
    near: frozenset[str] = frozenset()  # The hosts that hold most of its inputs
    queued: float = 0  # In Unix seconds
    not_before: int = 0  # Until then, a try on a lost worker may still be writing its checkpoint
    fresh: bool = False  # It has run out of memory in a warm process
    leases: tuple[int, ...] = ()  # Of its present try. A group has one for each rank.
    restarts: int = 0  # How many of its tries have begun
    job_ends: int = 0  # How many Slurm jobs it has outlasted
    printed: int = 0  # Bytes
    reached: int | None = None  # If it is a batch of calls, as its keeper has said
    usage: Usage | None = None
    began: float | None = None  # Its last try that has ended, in Unix seconds
    places: tuple[str, ...] = ()  # The GPUs of its latest try, with those of all ranks
    story: tuple[tuple[int, str], ...] = ()  # The latest events, with their times

    def note(self, now: int, event: str) -> None:
        if not self.story or self.story[-1][1] != event:  # The ranks of a group all say the same.
            self.story = (*self.story[1 - LONGEST_STORY :], (now, event))
