"""Lease each Python task or shell command its own GPUs, on Dask distributed."""

import sys

import lazy_loader

__version__ = "0.3.0"

# The names are in __init__.pyi. Each is imported on first use: task processes and `--help` must not pay for Dask.
_import, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
# Two need extras, and one would hide the built-in.
__all__ = [name for name in _names if name not in ("SLURMCluster", "optuna", "map")]


def __getattr__(name: str) -> object:
    """Some of those imports draw random numbers, and a program may have seeded before its first use of a name."""
    random = sys.modules.get("random")
    state = random and random.getstate()
    try:
        return _import(name)
    finally:
        if random and random.getstate() != state:
            random.setstate(state)
