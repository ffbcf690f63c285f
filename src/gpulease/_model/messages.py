"""The pickled messages between gpulease's processes, by sender and receiver. `shipment.py` has those about files."""

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum, StrEnum
from typing import Any, NamedTuple

from gpulease._model.errors import EndCause, PickledError
from gpulease._model.gpu import Condition, Offer, Use, Waiter
from gpulease._model.lease import Kept, Rerun, StopReason, Usage
from gpulease._model.request import Member, ModelSpec, Request
from gpulease._model.turns import Want

PROTOCOL = "18"  # Raise it with any change to these, or to what they hold.
PLUGIN_NAME = "gpulease"
BOOTSTRAP_NAME = "gpulease-bootstrap"  # The plugin by which `attach` gives each worker an agent
TASKS_CLIENT = "gpulease-task"  # The name of a client inside a lease
LOG_TOPIC = "gpulease-log"  # Of the events that carry a task's log records, each with the client that it is for
PINGS_PER_TIMEOUT = 10
UNOPENED_AFTER = 60  # Seconds after which a task that has not opened its GPU is reported
KEPT_OUTPUT = 1 << 20  # Bytes of each task, from their end


# Agent to broker, on Dask's own stream and in order with its messages


class WillLeave(NamedTuple):
    """The time at which the worker will stop its tasks and leave. It is sent again if that changes."""

    job: str  # Its Slurm job, if it is in one
    seconds_left: float | None
    cause: EndCause | None  # None if it is not Slurm's doing, or not known yet


class Join(NamedTuple):
    offer: Offer
    ending: WillLeave | None


class ConditionChanged(NamedTuple):
    uuid: str
    condition: Condition


class LeaseEnded(NamedTuple):
    """The task's processes are idle or gone."""

    lease: int
    result: str  # As in `Try`
    usage: Usage | None = None  # None if the task never started
    ended: float = 0  # On the scheduler's clock
    detail: str = ""  # The end of its error
    stop: StopReason | None = None
    rerun: Rerun | None = None
    kept: Kept | None = None  # None while its process runs another lease's call
    was_first: bool = False  # It was the first call of its model in its process.
    load_time: float = 0  # The part of its time that a resident's constructor took
    load_error: PickledError | None = None
    has_begun: bool = False  # It has, though it has no `usage`, if its worker is closing.
    reason: str = ""  # Why a command failed, in words that can follow "It"
    remarks: tuple[str, ...] = ()


class Loaded(NamedTuple):
    """A resident's constructor has returned."""

    copy: int
    seconds: float


class Unloaded(NamedTuple):
    """An idle process is leaving, though the broker has not asked for that."""

    copy: int


class Readings(NamedTuple):
    gpus: dict[str, Use]  # By UUID
    unopened: list[int]  # The leases whose tasks have not opened their GPUs in UNOPENED_AFTER


class Remark(NamedTuple):
    lease: int | None  # It is for that task's client, or with None for all clients.
    text: str


class Printed(NamedTuple):
    """A task's output, from its keeper."""

    lease: int
    label: bytes  # For each line, in a rank
    follows_gap: bool
    lines: bytes
    unfinished: bytes  # In place of what was unfinished before


class Reached(NamedTuple):
    """A keeper's count of the calls that can have begun, in a batch that has closed or was cut short."""

    lease: int
    calls: int


class Rescued(NamedTuple):
    """A piece of the results that a batch had when its process ended. From its keeper."""

    lease: int
    data: bytes
    is_last: bool


class Exited(NamedTuple):
    """A command in a terminal has ended, and has left other processes running. From its keeper."""

    keeper: int
    code: int


class Rivals(NamedTuple):
    waiters: tuple[Waiter, ...] | None  # None if no other run may use this worker's GPUs, and nobody looks


class GiveWay(NamedTuple):
    """A lease is being stopped for another run, and the other ranks of its group must go too."""

    lease: int


class Ping(NamedTuple):
    """A check that the scheduler lives, sent only where that is on its own and could be lost."""

    timeout: float  # The worker's own: after so many seconds with no answer, it stops its tasks.

    @property
    def interval(self) -> float:
        """The seconds until the next. They are few, so that a ping is missed before TCP gives up on a cut link."""
        return min(self.timeout / PINGS_PER_TIMEOUT, 5)


class Leave(NamedTuple):
    """The agent was removed from a worker that stays."""


_AboutWorker = Join | WillLeave | ConditionChanged | Readings | Rivals | Ping | Leave
_AboutTasks = LeaseEnded | Loaded | Unloaded | Remark | Printed | Reached | Rescued | Exited | GiveWay
ToBroker = _AboutWorker | _AboutTasks


# Broker to agent, likewise


class Granted(NamedTuple):
    """A lease for a task. It comes just before the task itself."""

    key: Hashable | None  # None for a rank of a group
    lease: int
    booking: int
    gpus: list[str]
    fraction: int
    gpu_memory: int
    request: Request
    function_id: str
    model: ModelSpec
    copy: int  # The process to use, or to start
    restarts: int = 0
    may_grow: bool = False
    submissions: tuple[int, int] = (0, 0)  # The number of the graph that it came in, and of the latest
    priority: float = 0
    preemptible: bool = False  # A rank is only if all of its group are.
    submission: "Submission | None" = None
    call_index: int = 0  # Of its call in that
    began: float = 0  # In Unix seconds, if it runs already and is adopted


class Wanted(NamedTuple):
    """The wants of the waiting tasks, for a worker that has rivals. They lapse unless they are sent again."""

    wants: tuple[Want, ...]


class Reprioritise(NamedTuple):
    lease: int
    priority: float


class Revoke(NamedTuple):
    lease: int
    reason: StopReason  # A lease that is RECALLED stays if its task has started.
    unless_running: bool = False  # If it is, another `Revoke` follows when it takes too long.


class Unload(NamedTuple):
    """An order to end an idle process. It comes before the grant that needs its room."""

    copy: int


class Lead(NamedTuple):
    """An order to lead a group. It replaces the grant of the one Dask task that stands for the group."""

    key: Hashable
    members: list[Member]


class Disband(NamedTuple):
    key: Hashable


class Pardon(NamedTuple):
    uuid: str  # The GPU whose fault is to be forgotten


class Pong(NamedTuple):
    """The answer to a Ping."""


class Depart(NamedTuple):
    """No waiting task fits into the rest of the worker's job, so the worker need not stay."""


class Dismiss(NamedTuple):
    """The broker was removed, so the agent must go too."""


ToAgent = Granted | Wanted | Reprioritise | Revoke | Unload | Lead | Disband | Pardon | Pong | Depart | Dismiss


# Client to broker, on Dask's own stream


class Submitter(NamedTuple):
    """What this client submits from now on comes from that lease's task."""

    lease: int


class Waiting(NamedTuple):
    """What a leased task's main thread waits for, with no timeout."""

    lease: int
    serial: int  # Of that wait, or 0 for none
    keys: tuple[Hashable, ...] | None  # None at a Queue, Variable, Event or Lock


class Interrupted(NamedTuple):
    """The user has interrupted a notebook's cell."""


class Submission(NamedTuple):
    """What the calls of this client's next graph start from."""

    token: bytes  # The same for all graphs of one `gpulease.map`
    state: bytes  # A pickled `CallerState`
    serial: int = 0  # How many submissions its process had made before
    seeds: tuple[int, ...] = ()
    generators: Mapping[str, bytes] = {}  # Their states, by identity
    folders: tuple[str, ...] = ()  # In which the caller finds its own modules
    may_preload: bool = True  # It changes no variable that PyTorch may read on import.
    first: int = 0  # The index of the graph's first call
    owner: str = ""  # The client. The broker fills this in.


FromClient = Submitter | Submission | Waiting | Interrupted


# A group's leader to the agents of its ranks, each as a call that is answered


class FindPorts(NamedTuple):
    number: int


class RunRank(NamedTuple):
    members: Sequence[Member]
    rank: int
    packed: Any  # The function and its arguments


ToRank = FindPorts | RunRank | Revoke


# Anyone to the broker. Arguments and answers are plain data, so that other versions can at least shake hands.


class Question(StrEnum):
    HANDSHAKE = "gpulease_handshake"
    WITHDRAW = "gpulease_withdraw"
    WAS_CUT_OFF = "gpulease_was_cut_off"
    STATUS = "gpulease_status"
    EXPLAIN = "gpulease_explain"
    DRAIN = "gpulease_drain"
    HISTORY = "gpulease_history"
    USAGE = "gpulease_usage"
    FOLLOW = "gpulease_follow"
    LOGS = "gpulease_logs"
    REACHED = "gpulease_reached"
    REMAINS = "gpulease_remains"
    STOP_NOW = "gpulease_stop_now"
    CANCEL_ALL = "gpulease_cancel_all"
    PAUSE = "gpulease_pause"
    LIMIT = "gpulease_limit"
    PRIORITY = "gpulease_priority"
    FILES = "gpulease_files"
    OFFER_FILES = "gpulease_offer_files"
    SERVE_FILES = "gpulease_serve_files"


# Supervisor to template and keeper, and back


class Launch(NamedTuple):
    """What a runner starts with."""

    env: dict[str, str]
    path: list[str]
    folder: str
    grace: float  # Unless a call has its own
    silence: float  # Of the worker, after which the scheduler may run the task elsewhere
    label: bytes  # For each line of a rank's output
    in_notebook: bool = False  # The worker's output shows in one.
    on_dask_import: bytes = b""  # A pickled function, which takes the runner's link


class Order(bytes, Enum):
    STOP = b"stop"
    STOP_WITH_STACK = b"stack"
    RETIRE = b"retire"
    KILL = b"kill"
    ALIVE = b"alive"
    SHOW_STACK = b"show"


class Started(NamedTuple):
    keeper: int
    runner: int


class Stopping(NamedTuple):
    """The keeper stops the runner, though the worker has not asked it to."""

    timed_out: int | None  # The lease, or None if the worker fell silent


class Loading(NamedTuple):
    """The runner has entered a resident's constructor, or left it."""

    began: bool
    seconds: float | None = None  # If the constructor returned


class Stack(NamedTuple):
    text: str  # As faulthandler writes it


class EventPiece(NamedTuple):
    """Of a pickled topic and message for Dask's log of events."""

    sender: int  # A thread
    data: bytes
    left: int  # Of the whole, with this piece


class Ended(NamedTuple):
    code: int
    stack: str
    grace_ran_out: bool  # On a process that was handling the stop signal


# Supervisor to runner, and back


class Limits(NamedTuple):
    """When and how the keeper stops one call."""

    lease: int
    timeout: float  # Or 0
    grace: float
    signal: int
    is_command: bool = False


class Forwarded(NamedTuple):
    """One `client.forward_logging`."""

    logger: str | None
    level: int
    topic: str
    loggers_level: int  # On the worker


class Call(NamedTuple):
    """The head of a message to a runner. Its buffers are the pickled `(args, kwargs)`."""

    function: bytes
    lease: str  # As JSON
    restarts: int
    is_command: bool
    limits: Limits | None  # None for a function with no timeout, which is stopped in the usual way
    submissions: tuple[int, int]  # As in `Granted`
    lease_id: int
    label: bytes  # For each line of its output, where people read that
    forwarded: tuple[Forwarded, ...]
    submission: Submission | None
    call_index: int
    has_real_gpus: bool


class Reply(NamedTuple):
    """The head of a runner's answer. Its buffers are the pickled result or exception."""

    failure: str = ""  # The traceback as text, if the task raised
    reason: str = ""  # As in `LeaseEnded`
    plain: bool = False  # Unpickling imports nothing
    out_of_memory: bool = False
    must_retire: bool = False  # The process must run no other task
    personal: bool = False  # ...or no other function's
    wall_time: float = 0
    load_time: float = 0  # The part of that in residents' constructors
    load_failed: bool = False  # What it raised came from one
    cpu_time: float = 0
    peak_memory: int = 0
    stopped: bool = False  # It had been told to stop, so it is unfinished whatever it gave
    outdated: bool = False  # It did not run, because the process holds code or data that has changed since
    remarks: tuple[str, ...] = ()  # For the task's client, in words that can follow its name
    printed: bool = False  # Its keeper has sent output or events, which come first.
    continues: bool = False  # It has taken the next call from its mailbox
    imports_torch: bool = False  # This first task of a process could have used a template with PyTorch
