"""What has run, as far back as the scheduler remembers."""

from collections import deque
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from cachetools import FIFOCache

from gpulease._ledger.leases import LeaseRecord
from gpulease._ledger.models import Model
from gpulease._model.lease import Usage
from gpulease._model.request import WHOLE
from gpulease._model.tries import Try

_MOST_DETAILS = 1000  # Only the latest failures keep their text.


def try_of(lease: LeaseRecord, start: float, end: float, result: str, usage: Usage | None = None) -> Try:
    grant, task = lease.grant, lease.task
    sizes = [gpu.memory for gpu in grant.gpus if gpu.memory]
    return Try(
        name=task.name,
        gpus=tuple(gpu.uuid for gpu in grant.gpus),
        queued=task.queued,
        start=start,
        end=end,
        result=result,
        label=task.label,
        key=str(task.key),
        fraction=grant.fraction / WHOLE,
        leased_memory=grant.gpu_memory or min(sizes, default=None),
        peak_gpu_memory=usage and usage.peak_gpu_memory,
        asked_ram=task.demand.request.memory,
        peak_ram=usage.peak_memory if usage else 0,
    )


class _Entry(NamedTuple):
    serial: int
    client: str
    made: Try
    loaded: Model | None  # What a function may have loaded in it. How long that took is known only from later calls.


class History:
    def __init__(self, length: int) -> None:
        self._tries: deque[_Entry] = deque(maxlen=length)
        self._details: FIFOCache[int, str] = FIFOCache(_MOST_DETAILS)
        self.count = 0
        self.results = dict.fromkeys(("succeeded", "failed", "stopped"), 0)

    def add(self, client: str, made: Try, detail: str, loaded: Model | None = None) -> None:
        self.count += 1
        self.results[made.result] += 1
        self._tries.append(_Entry(self.count, client, made, loaded))
        if detail:
            self._details[self.count] = detail

    def after(self, serial: int, client: str | None = None) -> list[Try]:
        latest = takewhile(lambda entry: entry.serial > serial, reversed(self._tries))
        return list(self._complete(entry for entry in latest if client in (None, entry.client)))[::-1]

    def since(self, moment: float, most: int) -> list[Try]:
        latest = takewhile(lambda entry: entry.made.end >= moment, reversed(self._tries))
        return list(self._complete(islice(latest, most)))[::-1]

    def _complete(self, entries: Iterator[_Entry]) -> Iterator[Try]:
        for serial, _, made, loaded in entries:
            if loaded and loaded.is_load_sure and made.result == "succeeded":
                made = made._replace(load=max(0, made.end - made.start - (loaded.call_ms or 0) / 1000))
            yield made._replace(detail=self._details[serial]) if serial in self._details else made
