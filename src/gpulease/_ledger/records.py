"""The ledger's records: who offers what, who holds what, and who waits."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from sortedcontainers import SortedList

from gpulease._ledger.models import Model
from gpulease._ledger.quota import Quota
from gpulease._model.gpu import GPU, Condition, Offer
from gpulease._model.lease import Kept
from gpulease._model.request import WHOLE, Request, Role, describe_roles

NEVER = 2**62  # The deadline of a task with no timeout
NOMINAL_MEMORY = 10**10  # Stands in for a size that the driver does not give, so that fractions work

Order = tuple[float, ...]  # Lower runs first. The first number is the user's priority, negated.


class Demand(NamedTuple):
    """A request, with the restrictions that Dask's own arguments add."""

    request: Request
    workers: frozenset[str] = frozenset()
    resources: tuple[tuple[str, int], ...] = ()
    roles: tuple[Role, ...] = ()  # For a group, whose `request` holds only the time after which all have ended
    folder: str = ""  # Its worker must share this one.
    quota: Quota | None = None  # Of its run or queue

    def describe(self) -> str:
        return describe_roles(self.roles) if self.roles else self.request.describe()

    def requests(self) -> list[tuple[Request, int]]:
        """Return each request with the number of processes that need it."""
        return [(role.request, role.size) for role in self.roles] or [(self.request, 1)]

    @property
    def least_gpus(self) -> int:
        """The fewest GPUs that it can run on."""
        parts = ((WHOLE if each.takes_fewer else each.gpus * WHOLE or each.fraction, n) for each, n in self.requests())
        uses_any = any(request.gpu_count for request, _ in self.requests())
        return max(int(uses_any), -(-sum(part * count for part, count in parts) // WHOLE))

    @property
    def limit(self) -> Quota | None:
        """Its quota, if that limits anything."""
        return self.quota if self.quota and self.quota.is_set else None


class Ticket(NamedTuple):
    """One waiting task. Orders are unique, so tickets compare by order alone."""

    order: Order
    key: Hashable
    function_id: str = ""
    near: frozenset[str] = frozenset()  # The hosts that hold most of its inputs
    model: Model | None = None  # None if it can use no earlier process, and leaves none
    since: int = 0

    @property
    def model_worth_keeping(self) -> Model | None:
        return self.model if self.model and self.model.is_worth_keeping else None


@dataclass(eq=False, slots=True)
class GpuState:
    """The bookings of one GPU, however many workers see it."""

    capacity: int
    booked: int = 0
    bookings: set[Booking] = field(default_factory=set)
    user: Node | None = None  # The worker that runs those bookings
    fault: str = ""
    drained: bool = False
    idle: dict[Copy, int] = field(default_factory=dict)  # With what each holds here. Least recently used first.


@dataclass(eq=False, slots=True)
class WorkerGpu:
    """One worker's view of a GPU."""

    gpu: GPU
    state: GpuState
    condition: Condition = field(default_factory=Condition)
    context: int = 0  # What a process takes of it before it allocates anything
    outside: int = 0  # What outsiders hold of the GPU's `capacity`


@dataclass(eq=False, slots=True)
class Counter:
    """Cores, RAM, slots or one of Dask's resources."""

    total: int
    used: int = 0


@dataclass(slots=True)
class Clock:
    """The time that the ledger was last told."""

    now: int = 0


@dataclass(eq=False, slots=True)
class Node:
    """A worker."""

    offer: Offer
    devices: tuple[WorkerGpu, ...]
    counters: dict[str, Counter]
    neighbours: list[Node]  # All workers of its host, itself included
    clock: Clock
    bookings: set[Booking] = field(default_factory=set)
    idle: dict[Copy, None] = field(default_factory=dict)  # Least recently used first
    exclusive: bool = False
    paused: bool = False
    folders: set[str] | None = None  # Those that it is known to share with the client. None if nobody checks.

    def stops_at(self, request: Request) -> int:
        """Return when such a task must get its stop signal, to have all its grace."""
        offer = self.offer
        return NEVER if offer.ends_at is None else offer.ends_at - max(0, (request.grace_ms or 0) - offer.grace_ms)

    def ends_before(self, request: Request) -> bool:
        if self.offer.ends_at is None:
            return False
        return self.clock.now + (0 if self.offer.is_last else request.timeout_ms) >= self.stops_at(request)


@dataclass(eq=False, slots=True)
class DemandQueue:
    """The tasks that have the same demand. Only the first in the queue needs to be tried."""

    demand: Demand
    needs: tuple[tuple[str, int], ...]  # From the counters
    parts: int  # It cannot start on a worker that has less of GPUs unbooked, in parts of WHOLE...
    room: int  # ...or fewer bytes than this on every GPU
    model: Model | None = None  # If it is a queue for the calls of one model
    tickets: SortedList[Ticket] = field(default_factory=SortedList)
    matches: dict[Node, tuple[WorkerGpu, ...] | None] = field(default_factory=dict)  # A cache
    possible: bool = False  # Known to fit some worker, once it is free
    filled_at: int = 0  # Since when it has not been empty
    served_at: int = 0  # When one of its tasks last got a lease
    passes: int = 0  # How often its first task has been passed, since it became the first
    reserved_on: dict[Node, None] = field(default_factory=dict)  # A reservation for each of its first tasks
    booking_count: int = 0
    roles: list[tuple[DemandQueue, int]] = field(default_factory=list)  # Of a group, each with its size
    reserved: list[Booking] = field(default_factory=list)  # What a group's first task waits for; never booked

    def ranks(self) -> list[DemandQueue]:
        """Return the role of each rank of a group."""
        return [role for role, size in self.roles for _ in range(size)]


Head = tuple[Ticket, DemandQueue]  # A queue, after its first task


@dataclass(eq=False, slots=True)
class Copy:
    """One process with a model in it. At work it has a booking. While idle it holds room that others may take."""

    id: int
    node: Node
    devices: tuple[WorkerGpu, ...]
    model: Model | None = None
    booking: Booking | None = None
    kept: Kept = Kept.NOTHING  # As its agent last said
    ram: int = 0  # What its latest task asked for
    since: int = 0  # When it began to load
    has_run: bool = False
    last_used: int = 0
    priority: float = 0  # Of its latest call, negated

    @property
    def is_loaded(self) -> bool:
        return self.kept is not Kept.NOTHING

    @property
    def is_worth_keeping(self) -> bool:
        return bool(self.model and self.model.is_worth_keeping)

    @property
    def worth(self) -> int:
        """Its rank among idle copies: that of its last use, which counts as later by the time of a load."""
        return self.last_used + (self.model.load_ms if self.model else 0)


@dataclass(eq=False, slots=True)
class Booking:
    """What is set aside on one worker. Its leases use it one after the other, and it ends with the last of them."""

    id: int
    queue: DemandQueue
    node: Node
    devices: tuple[WorkerGpu, ...]
    sizes: tuple[int, ...]  # What it books of each GPU
    since: int  # When its first lease is believed to have started
    deadline: int = 0
    leases: dict[int, Ticket] = field(default_factory=dict)
    group: DemandQueue | None = None  # The task's, if `queue` is only that of a rank's role, or an adopted task's copy
    copy: Copy = field(init=False, repr=False)  # One that is only planned has none.

    def share(self) -> tuple[int, int]:
        """Return its fraction of each GPU in parts of WHOLE, and the size of a share if that is known."""
        request = self.queue.demand.request
        if not (request.is_share and self.devices) or self.devices[0].gpu.exclusive_process:
            return WHOLE, 0
        device = self.devices[0]
        size = self.sizes[0]
        return max(request.fraction, size * WHOLE // device.state.capacity, 1), size if device.gpu.memory else 0

    def book(self) -> None:
        quota = self.queue.demand.quota
        for device, size in zip(self.devices, self.sizes, strict=True):
            if quota:
                quota.take(device.gpu.uuid)
            device.state.booked += size
            device.state.bookings.add(self)
            device.state.user = self.node
        for name, amount in self.queue.needs:
            self.node.counters[name].used += amount
        self.node.bookings.add(self)
        self.node.exclusive = self.queue.demand.request.exclusive

    def unbook(self) -> None:
        quota = self.queue.demand.quota
        for device, size in zip(self.devices, self.sizes, strict=True):
            if quota:
                quota.give_back(device.gpu.uuid)
            device.state.booked -= size
            device.state.bookings.remove(self)
        for name, amount in self.queue.needs:
            self.node.counters[name].used -= amount
        self.node.bookings.remove(self)
        self.node.exclusive = False


class Grant(NamedTuple):
    """An order to run this task on these GPUs, once the earlier leases of its booking have ended."""

    key: Hashable
    lease: int
    booking: int
    worker: str
    gpus: tuple[GPU, ...]
    fraction: int  # Of each GPU, in parts of WHOLE
    gpu_memory: int  # The size of a share, if known
    copy: int = 0  # The process to use. If there is none of this number, one is started.


class Adopted(NamedTuple):
    """What a task, or one of its ranks, was granted by an earlier ledger."""

    gpus: tuple[str, ...]
    fraction: int  # These two are as in `Grant`.
    gpu_memory: int
    has_ended: bool  # Its GPUs may have gone to others since.


class GroupGrant(NamedTuple):
    key: Hashable
    ranks: tuple[Grant, ...]


class Recall(NamedTuple):
    """An order to give this lease back, unless its task has started."""

    lease: int
    worker: str


class Eviction(NamedTuple):
    """An order to end this idle process. It comes before the grant that needs its room."""

    copy: int
    worker: str


class Refusal(NamedTuple):
    """A notice that these tasks can never run, and no longer wait."""

    keys: tuple[Hashable, ...]
    message: str


Decision = Grant | GroupGrant | Recall | Eviction | Refusal
