"""Making Dask's streams answer at once while little goes through them. This uses Dask's private parts.

Dask holds each message back for 2 to 10 ms in case more follow. A GPU idles meanwhile.
"""

from __future__ import annotations

from distributed import Client, Scheduler
from distributed.batched import BatchedSend

_FEW_MESSAGES = 4


class _PromptSend(BatchedSend):
    _counted = 0
    _paused_until: float | None = None

    @property
    def next_deadline(self) -> float | None:
        return self._paused_until

    @next_deadline.setter
    def next_deadline(self, deadline: float | None) -> None:
        """Dask sets it as it sends each batch. Only after a large one does the pause save work."""
        size, self._counted = self.message_count - self._counted, self.message_count
        self._paused_until = deadline if size > _FEW_MESSAGES else None


def send_promptly(stream: BatchedSend | None) -> None:
    if type(stream) is BatchedSend:
        stream.__class__ = _PromptSend


def answer_promptly(scheduler: Scheduler, client: str) -> None:
    """Both ways, if the client is in this process."""
    stream = scheduler.client_comms.get(client)
    if type(stream) is BatchedSend:
        send_promptly(stream)
        for each in list(Client._instances):
            if getattr(each, "id", None) == client:
                send_promptly(each.scheduler_comm)
