"""The lease of the task that this process runs."""

import os

from gpulease._model.errors import NoLeaseError
from gpulease._model.lease import LEASE_VARIABLE, Lease, lease_in


def is_under_lease() -> bool:
    return LEASE_VARIABLE in os.environ


def lease_if_any() -> Lease | None:
    return lease_in(os.environ)


def current_lease() -> Lease:
    """Return the lease of the running task. Also works in the processes and commands that it starts."""
    if lease := lease_if_any():
        return lease
    raise NoLeaseError(
        "current_lease() was called outside a leased task. Wrap the function in gpulease.task "
        "and submit it to a gpulease cluster."
    )
