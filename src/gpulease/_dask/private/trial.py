"""Recognising the calls that Dask makes only to learn the type of a result. This imports nothing of Dask."""

import sys

OPTIONAL = ("dask.array.utils", "compute_meta")  # Dask carries on if this one fails.
_TRIAL_CALLERS = {
    OPTIONAL,
    ("dask.array.core", "apply_infer_dtype"),
    ("dask.array.routines", "apply_along_axis"),
    ("dask.dataframe.dask_expr._expr", "emulate"),
    ("xarray.core.parallel", "infer_template"),
}


def trial_caller() -> tuple[str, str] | None:
    frame = sys._getframe(1) if "dask" in sys.modules else None
    while frame:
        caller = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if caller in _TRIAL_CALLERS:
            return caller
        frame = frame.f_back
    return None
