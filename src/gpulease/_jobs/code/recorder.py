"""Recording the version of its code with each try, without holding up the engine."""

import asyncio
import json
import queue
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import NamedTuple

from gpulease._jobs.code.version import LONGEST_WALK, Version, version_of
from gpulease._jobs.store.database import Database
from gpulease._jobs.store.restarts import MOST_KEPT

_LONGEST_WAIT = 0.3  # Seconds, for the engine, which stores a later answer when it comes
_SHARE_OF_TIME = 0.02  # When jobs start so fast that looking would take more, an answer is used again...
_BURST = 0.5  # ...once it has taken this many seconds more...
_OLDEST_ANSWER = 2  # ...and for this long.
_OVERHEAD = 0.005  # Seconds that any look counts for, since the engine waits for its thread to start and to answer
_AFTER_GIVING_UP = 600


class _Look(NamedTuple):
    answer: Future[Version | None]
    began: float


class VersionRecorder:
    """Looks at each try's project as it starts, in a thread, and keeps the answers until they are stored."""

    def __init__(self) -> None:
        self._unstored: list[tuple[int, int, Future[Version | None]]] = []  # With the job and the number of the try
        self._latest: dict[str, _Look] = {}  # By folder
        self._too_large: dict[str, float] = {}  # Until when
        self._requests: queue.SimpleQueue[tuple[str, Future[Version | None]]] = queue.SimpleQueue()
        self._paid_until = 0.0
        self._is_looking = False
        self._lock = threading.Lock()

    def note_start(self, id: int, number: int, code: str | Version | None) -> None:
        """`code` is the job's folder, or the version in its snapshot."""
        if isinstance(code, str):
            answer = self._ask(code)
        else:
            answer = Future()
            answer.set_result(code)
        self._unstored.append((id, number, answer))

    @property
    def is_waiting(self) -> bool:
        return bool(self._unstored)

    async def wait_briefly(self) -> None:
        if pending := {answer for _, _, answer in self._unstored if not answer.done()}:
            await asyncio.wait(map(asyncio.wrap_future, pending), timeout=_LONGEST_WAIT)

    def answered(self) -> list[tuple[int, int, Version]]:
        """Return the versions that are known by now, for `store_versions`. Call `forget` once they are stored."""
        self._unstored = [each for each in self._unstored if not each[2].done() or each[2].result()]
        return [(id, number, found) for id, number, each in self._unstored if each.done() and (found := each.result())]

    def forget(self, stored: Iterable[tuple[int, int, Version]]) -> None:
        tries = {(id, number) for id, number, _ in stored}
        self._unstored = [each for each in self._unstored if each[:2] not in tries]

    def _ask(self, folder: str) -> Future[Version | None]:
        now = time.monotonic()
        if latest := self._latest.get(folder):
            is_over_budget = self._paid_until > now + _BURST / _SHARE_OF_TIME and now < latest.began + _OLDEST_ANSWER
            has_begun = latest.answer.running() or latest.answer.done()
            if is_over_budget or not has_begun or now < self._too_large.get(folder, 0):
                return latest.answer
        for old in [each for each, look in self._latest.items() if now > look.began + 2 * _AFTER_GIVING_UP]:
            del self._latest[old]
            self._too_large.pop(old, None)
        look = self._latest[folder] = _Look(Future(), now)
        with self._lock:
            self._requests.put((folder, look.answer))
            if not self._is_looking:  # No executor, whose thread would hold up the exit
                self._is_looking = True
                threading.Thread(target=self._look, daemon=True).start()
        return look.answer

    def _look(self) -> None:
        while True:
            with self._lock:
                if self._requests.empty():
                    self._is_looking = False
                    return
                folder, answer = self._requests.get()
            answer.set_running_or_notify_cancel()
            began = time.monotonic()
            found = version_of(folder)
            now = time.monotonic()
            cost = min(_OVERHEAD + now - began, _BURST)
            self._paid_until = max(self._paid_until, now) + cost / _SHARE_OF_TIME
            if not found and now - began >= LONGEST_WALK:
                self._too_large[folder] = now + _AFTER_GIVING_UP
            answer.set_result(found)


def store_versions(database: Database, tries: Iterable[tuple[int, int, Version]]) -> None:
    for id, number, version in tries:
        if text := database.value("SELECT details FROM jobs WHERE id = ?", id):
            details = json.loads(text)
            earlier = [each for each in details.get("code", ()) if each["try"] != number]
            details["code"] = [*earlier, {"try": number, **version._asdict()}][-MOST_KEPT:]
            database.rows("UPDATE jobs SET details = ? WHERE id = ?", json.dumps(details), id)
