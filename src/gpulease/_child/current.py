"""The lease of the task that this process runs."""

import os
from functools import lru_cache

from gpulease._model.errors import NoLeaseError
from gpulease._model.lease import Lease, lease_from_json

# In the environment, so that it reaches commands and the processes that a task starts.
LEASE_VARIABLE = "GPULEASE_LEASE"
RESTARTS_VARIABLE = "GPULEASE_RESTARTS"

_parse = lru_cache(maxsize=1)(lease_from_json)


def lease_if_any() -> Lease | None:
    text = os.environ.get(LEASE_VARIABLE)
    return _parse(text, int(os.environ.get(RESTARTS_VARIABLE, 0))) if text else None


def current_lease() -> Lease:
    """The lease of the running task. Also works in the processes and commands that it starts."""
    if lease := lease_if_any():
        return lease
    raise NoLeaseError(
        "current_lease() was called outside a leased task. Wrap the function in gpulease.task "
        "and submit it to a gpulease cluster."
    )
