"""Making Dask's streams answer at once while little goes through them.

Dask holds each message back for 2 to 10 ms in case more follow. A GPU idles meanwhile.
"""

import math
import pickle
import time
from weakref import WeakSet

from distributed import Client, Scheduler
from distributed.batched import BatchedSend

from gpulease._dask.private.patches import Patches
from gpulease._model.messages import PLUGIN_NAME, FromClient

_FEW_MESSAGES = 40  # Within about _WINDOW
_WINDOW = 0.04  # Seconds


class _PromptSend(BatchedSend):
    _counted, _counted_at, _recent = 0, 0.0, 0.0
    _paused_until: float | None = None

    @property
    def next_deadline(self) -> float | None:
        return self._paused_until

    @next_deadline.setter
    def next_deadline(self, deadline: float | None) -> None:
        """Dask sets it as it sends each batch. The pause saves work only while many messages come."""
        now = time.monotonic()
        self._recent = self._recent * math.exp((self._counted_at - now) / _WINDOW) + self.message_count - self._counted
        self._counted, self._counted_at = self.message_count, now
        self._paused_until = deadline if self._recent > _FEW_MESSAGES else None


class PromptStreams:
    def __init__(self, patches: Patches) -> None:
        self._streams: WeakSet[BatchedSend] = WeakSet()
        patches.callback(self._undo)

    def add(self, stream: BatchedSend | None) -> None:
        if type(stream) is BatchedSend:
            stream.__class__ = _PromptSend
            self._streams.add(stream)

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        """Both ways, if the client is in this process."""
        if type(stream := scheduler.client_comms.get(client)) is BatchedSend:
            self.add(stream)
            for each in list(Client._instances):
                if getattr(each, "id", None) == client:
                    self.add(each.scheduler_comm)

    def _undo(self) -> None:
        for stream in self._streams:
            stream.__class__ = BatchedSend


def tell_broker(client: Client, message: FromClient) -> None:
    """In order with Dask's own messages."""
    client._send_to_scheduler({"op": PLUGIN_NAME, "message": pickle.dumps(message)})
