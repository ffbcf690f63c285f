"""Lease each Python task or shell command its own GPUs, on Dask distributed."""

import sys

import lazy_loader

__version__ = "0.8.0"

# The names are in __init__.pyi. Each is imported on first use: task processes and `--help` must not pay for Dask.
# Each class there has `__module__ = "gpulease"`, so that users' pickles still load after its code has moved.
_import, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# `import *` leaves out two that need extras, `map`, and classes such as `Task` or `Status` that would hide the user's.
__all__ = [name for name in _names if name[0].islower() or name.endswith(("Cluster", "Error", "Warning"))]
__all__ = [name for name in __all__ if name not in ("SLURMCluster", "optuna", "map")]


def __getattr__(name: str) -> object:
    """Import a public name. Some imports draw random numbers, so restore the state that the program may have seeded."""
    random = sys.modules.get("random")
    state = random and random.getstate()
    try:
        return globals().setdefault(name, _import(name))  # Kept, because pickle looks up a class at each use
    finally:
        if random and random.getstate() != state:
            random.setstate(state)
