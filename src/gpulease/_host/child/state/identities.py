"""Names for objects of the caller, so that two equal ones stay two after pickling."""

import os
import sys
import threading

from cachetools import LRUCache

_known: LRUCache[int, tuple[object, str]] = LRUCache(1024)  # Each is kept, so that its id stays its own.
_lock = threading.RLock()
_HELD_ONLY_HERE = 2  # Its entry, and the argument of getrefcount


def identity(value: object) -> str:
    with _lock:
        if id(value) not in _known:
            _known[id(value)] = value, os.urandom(8).hex()
        return _known[id(value)][1]


def forget_unused() -> None:
    """Dicts, lists and cells take no weak references."""
    with _lock:
        for address in [each for each, entry in _known.items() if sys.getrefcount(entry[0]) <= _HELD_ONLY_HERE]:
            del _known[address]
