"""Dask calls a function on the client, with tiny made-up data, to learn the type of its result.

For a GPU function, that call must not happen there.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from gpulease._core.errors import NoLeaseError

_OPTIONAL = ("dask.array.utils", "compute_meta")  # Dask carries on if this one fails.
_TRIAL_CALLERS = {
    _OPTIONAL,
    ("dask.array.core", "apply_infer_dtype"),
    ("dask.array.routines", "apply_along_axis"),
    ("dask.dataframe.dask_expr._expr", "emulate"),
    ("xarray.core.parallel", "infer_template"),
}
_PATIENCE = 60
_PRIORITY = 2**40


def trial_caller() -> tuple[str, str] | None:
    frame = sys._getframe(1) if "dask" in sys.modules else None
    while frame:
        if (caller := (frame.f_globals.get("__name__", ""), frame.f_code.co_name)) in _TRIAL_CALLERS:
            return caller
        frame = frame.f_back
    return None


def run_trial(caller: tuple[str, str], name: str, call: Callable[[], Any]) -> Any:
    """Make the call on the cluster, under a lease."""
    client = None if caller == _OPTIONAL else _usable_client()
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
