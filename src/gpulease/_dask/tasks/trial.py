"""Dask calls a function on the client, with tiny made-up data, to learn the type of its result.

For a GPU function, that call must not happen there.
"""

import sys
from collections.abc import Callable
from typing import Any

from gpulease._dask.private.trial import OPTIONAL
from gpulease._model.errors import NoLeaseError

_PATIENCE = 60
_PRIORITY = 2**40


def run_trial(caller: tuple[str, str], name: str, call: Callable[[], Any]) -> Any:
    """Make the call on the cluster, under a lease."""
    client = None if caller == OPTIONAL else _usable_client()
    if client:
        future = client.submit(call, pure=False, priority=_PRIORITY)
        try:
            sys.modules["distributed"].wait(future, timeout=_PATIENCE)
        except TimeoutError:
            future.cancel()
        else:
            return future.result()
    raise NoLeaseError(
        f"Dask tried to call {name} here to learn the type of its result, and no GPU could be leased for that. "
        "Tell Dask the type, with dtype= or meta= (in xarray, template=)."
    )


def _usable_client() -> Any:
    try:
        client = sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None
    return None if client.asynchronous else client
