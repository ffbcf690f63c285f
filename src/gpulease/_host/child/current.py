"""The lease of the task that this process runs."""

import ctypes
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from gpulease._model.errors import NoLeaseError
from gpulease._model.lease import LEASE_VARIABLE, Lease, lease_in

shown: list[Lease | None] = []  # The last is what `current_lease` gives in place of this process's own.
_putenv = ctypes.CDLL(None).putenv
_entries: deque[ctypes.Array[ctypes.c_char]] = deque(maxlen=2)  # The C library points into the last.


def enter_lease(text: str) -> None:
    """Set this process's lease. Through `os.environ`, the C library would keep a copy of every lease for good."""
    name = LEASE_VARIABLE.encode()
    value = text.encode()
    _entries.append(ctypes.create_string_buffer(name + b"=" + value))
    _putenv(_entries[-1])
    os.environ._data[name] = value  # type: ignore[attr-defined]


def is_under_lease() -> bool:
    return LEASE_VARIABLE in os.environ


def lease_if_any() -> Lease | None:
    return lease_in(os.environ)


@contextmanager
def lease_hidden() -> Iterator[None]:
    """Hide the lease on which a map's `prepare` is supervised, which has no GPU."""
    shown.append(None)
    try:
        yield
    finally:
        shown.pop()


def current_lease() -> Lease:
    """Return the lease of the running task. Also works in the processes and commands that it starts."""
    if lease := shown[-1] if shown else lease_if_any():
        return lease
    raise NoLeaseError(
        "current_lease() was called outside a leased task. Wrap the function in gpulease.task "
        "and submit it to a gpulease cluster."
    )
