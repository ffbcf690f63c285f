"""`optimize`: Optuna's `study.optimize`, with each trial under a lease."""

from gpulease._model.errors import InputError

try:
    import optuna  # noqa: F401
except ImportError:
    raise InputError("gpulease.optuna needs Optuna. Install gpulease with its extra: gpulease[optuna].") from None

from gpulease._dask.sweeps.study import optimize

__all__ = ["optimize"]
