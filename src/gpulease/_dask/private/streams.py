"""Changes to how Dask sends things.

It holds each message back for 2 to 10 ms in case more follow, while a GPU idles. It keeps the last thousand, with the
arguments of their tasks, for debugging. And it sends PyTorch's tensors through NumPy, which knows neither bfloat16, fp8
nor sparse tensors, and unties tied weights.
"""

import math
import pickle
import sys
import time
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Client, Scheduler
from distributed.batched import BatchedSend

from gpulease._dask.private.patches import Patches, SharedPatches
from gpulease._host.child import pickling
from gpulease._model.messages import PLUGIN_NAME, FromClient

_FEW_MESSAGES = 40  # Within about _WINDOW
_WINDOW = 0.04  # Seconds
_serialize: Any = import_module("distributed.protocol.serialize")  # A function of the same name hides it.
_worker: Any = import_module("distributed.worker")
_SHORT_TEXT = 1000
_PACKAGES = ("torch", "torchvision")

scattering = ContextVar("gpulease_scattering", default=False)  # In a client, to a cluster that has gpulease


class _PromptSend(BatchedSend):
    _counted = 0
    _counted_at = _recent = 0.0
    _paused_until: float | None = None

    @property
    def next_deadline(self) -> float | None:
        return self._paused_until

    @next_deadline.setter
    def next_deadline(self, deadline: float | None) -> None:
        """Keep Dask's pause after a batch only while many messages come, because only then does it save work."""
        now = time.monotonic()
        self._recent = self._recent * math.exp((self._counted_at - now) / _WINDOW) + self.message_count - self._counted
        self._counted = self.message_count
        self._counted_at = now
        self._paused_until = deadline if self._recent > _FEW_MESSAGES else None


class PromptStreams:
    def __init__(self, patches: Patches) -> None:
        self._streams: WeakKeyDictionary[BatchedSend, Any] = WeakKeyDictionary()  # With their logs
        patches.callback(self._undo)

    def add(self, stream: BatchedSend | None) -> None:
        if type(stream) is BatchedSend:
            stream.__class__ = _PromptSend
            self._streams[stream] = stream.recent_message_log
            stream.recent_message_log = deque(maxlen=0)

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        """Speed up a client's stream, and both ways if the client is in this process."""
        if type(scheduler.client_comms.get(client)) is BatchedSend:
            self.add(scheduler.client_comms[client])
            for each in list(Client._instances):
                if getattr(each, "id", None) == client:
                    self.add(each.scheduler_comm)

    def _undo(self) -> None:
        for stream, log in self._streams.items():
            stream.recent_message_log = log
            stream.__class__ = BatchedSend


def spare_joining_clients(patches: Patches, scheduler: Any) -> None:
    """Keep news for all clients, as of a cancelling, from one whose greeting is not sent. It must get that alone."""
    report = scheduler.report

    def report_to_the_greeted(message: dict[str, Any], ts: Any = None, client: str | None = None) -> None:
        streams = scheduler.client_comms
        joining = {} if ts or client else {name: each for name, each in streams.items() if not each.batch_count}
        for name in joining:
            del streams[name]
        try:
            report(message, ts, client)
        finally:
            streams.update(joining)

    patches.replace(scheduler, "report", report_to_the_greeted)


def send_scalars_plainly(patches: Patches) -> None:
    """Have this worker put numbers and short texts into its answer as they are. Dask takes 0.1 ms to frame each."""
    to_serialize = _worker.to_serialize

    def unless_scalar(value: Any) -> Any:
        kind = type(value)
        is_small = (kind is int and abs(value) < 2**63) or (
            kind is str and len(value) < _SHORT_TEXT and value.isascii()
        )
        return value if is_small or kind in (float, bool, type(None)) else to_serialize(value)

    patches.replace(_worker, "to_serialize", unless_scalar)


def tell_broker(client: Client, message: FromClient) -> None:
    """Send a message to the broker, in order with Dask's own."""
    client._send_to_scheduler({"op": PLUGIN_NAME, "message": pickle.dumps(message)})


@SharedPatches
def whole_tensors_when_scattering(patches: Patches) -> None:
    dispatch = _serialize.dask_serialize.dispatch

    def dispatch_others(kind: type) -> Any:
        if _sends_tensors_whole() and any(base.__module__.partition(".")[0] in _PACKAGES for base in kind.__mro__):
            raise TypeError(f"{kind} is pickled")  # Then Dask also keeps a dict of tensors in one piece.
        return dispatch(kind)

    patches.replace(_serialize.dask_serialize, "dispatch", dispatch_others)
    patches.update(_serialize.families, {"pickle": (_dumps, _serialize.families["pickle"][1], True)})


@SharedPatches
def whole_tensors_always(patches: Patches) -> None:
    """Patch a process that has an agent."""
    patches.enter_context(whole_tensors_when_scattering.held_by(""))


def _sends_tensors_whole() -> bool:
    return bool(whole_tensors_always.clusters) or scattering.get()


def _dumps(value: object, context: Any = None) -> Any:
    if "torch" in sys.modules and _sends_tensors_whole():
        with suppress(Exception):  # Dask knows how to pickle a few more things, and how to report the rest.
            frames = [memoryview(frame) for frame in pickling.dump(value)[0]]
            return {"serializer": "pickle", "writeable": tuple(not each.readonly for each in frames[1:])}, frames
    return _serialize.pickle_dumps(value, context)
