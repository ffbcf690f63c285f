"""The check that two processes can work together. It is all plain text, so that any two versions can make it."""

import platform
import socket
import sys
from collections.abc import Mapping

import distributed

import gpulease
from gpulease._model.messages import PROTOCOL

_MUST_AGREE = {"protocol": "gpulease protocol", "python": "Python", "distributed": "Dask distributed"}


def identity() -> dict[str, str]:
    return {
        "protocol": PROTOCOL,
        "gpulease": gpulease.__version__,
        "python": platform.python_version(),
        "distributed": distributed.__version__,
        "host": socket.gethostname(),
        "executable": sys.executable,
    }


def incompatibility(role: str, theirs: Mapping[str, str], scheduler: Mapping[str, str]) -> str:
    """Return why a worker or client cannot work with the scheduler, or "". Patch releases may differ."""
    differing = [name for name in _MUST_AGREE if theirs.get(name, "").split(".")[:2] != scheduler[name].split(".")[:2]]
    if not differing:
        return ""

    def describe(side: Mapping[str, str]) -> str:
        versions = " and ".join(f"{_MUST_AGREE[name]} {side.get(name, 'unknown')}" for name in differing)
        return f"on {side.get('host')} has {versions} (gpulease {side.get('gpulease')}, in {side.get('executable')})"

    return (
        f"The {role} {describe(theirs)}, but the scheduler {describe(scheduler)}. "
        f"The {role} is refused: install the same versions on both."
    )
