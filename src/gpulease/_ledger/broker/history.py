"""The latest tries, for reports. All but the newest few are compressed."""

import pickle
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from cachetools import FIFOCache

from gpulease._ledger.models import Model
from gpulease._model.events import Try

_MOST_DETAILS = 1000  # Only the latest failures keep their text.
_BLOCK = 500  # Tries


class _Entry(NamedTuple):
    serial: int
    client: str
    made: Try


class History:
    def __init__(self, length: int) -> None:
        self._length = length
        self._newest: list[_Entry] = []
        self._block = max(1, min(_BLOCK, length))
        self._blocks: deque[bytes] = deque(maxlen=length // self._block + 1)
        self._details: FIFOCache[int, str] = FIFOCache(_MOST_DETAILS)
        # What a function may have loaded in a try. How long that took is known only from later calls.
        self._loaded: FIFOCache[int, Model] = FIFOCache(2 * self._block)
        self.count = 0
        self.results = dict.fromkeys(("succeeded", "failed", "stopped"), 0)

    def add(self, client: str, made: Try, detail: str, loaded: Model | None = None) -> None:
        self.count += 1
        self.results[made.result] += 1
        self._newest.append(_Entry(self.count, client, made))
        if detail:
            self._details[self.count] = detail
        if loaded and made.result == "succeeded":
            self._loaded[self.count] = loaded
        if len(self._newest) == 2 * self._block:  # The half that stays serves those who ask often.
            rows = [(each.serial, each.client, tuple(self._with_load(each))) for each in self._newest[: self._block]]
            self._blocks.append(zlib.compress(pickle.dumps(rows), level=1))
            del self._newest[: self._block]

    def after(self, serial: int, client: str | None = None) -> list[Try]:
        latest = islice(self._backwards(), max(0, self.count - serial))
        return self._complete(entry for entry in latest if client in (None, entry.client))

    def since(self, moment: float, most: int) -> list[Try]:
        latest = takewhile(lambda entry: entry.made.end >= moment, self._backwards())
        return self._complete(islice(latest, most))

    def _backwards(self) -> Iterator[_Entry]:
        return islice(self._all_backwards(), self._length)

    def _all_backwards(self) -> Iterator[_Entry]:
        yield from reversed(self._newest)
        for block in reversed(self._blocks):
            for serial, client, fields in reversed(pickle.loads(zlib.decompress(block))):
                yield _Entry(serial, client, Try(*fields))

    def _complete(self, backwards: Iterable[_Entry]) -> list[Try]:
        tries = []
        for entry in backwards:
            made = self._with_load(entry)
            tries.append(made._replace(detail=self._details[entry.serial]) if entry.serial in self._details else made)
        return tries[::-1]

    def _with_load(self, entry: _Entry) -> Try:
        made = entry.made
        loaded = self._loaded.get(entry.serial)
        if loaded and loaded.is_load_sure:
            return made._replace(load=max(0, made.end - made.start - (loaded.call_ms or 0) / 1000))
        return made
