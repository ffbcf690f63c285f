"""Giving a job of the queue the environment that it was submitted in, and not the queue's own."""

import os
from collections.abc import Mapping
from typing import NamedTuple

from gpulease._host.child.site import gpulease_hook
from gpulease._model.variables import CAP_VARIABLES, DEFAULT_VARIABLE, LEASE_VARIABLE, RESTARTS_VARIABLE

set_by_lease: dict[str, str] = {}


def note_lease_variables(variables: Mapping[str, str]) -> None:
    """In a runner, before it sets them."""
    set_by_lease.update(variables)
    if variables.get("PYTHONPATH") == gpulease_hook.python_path(os.environ.get("PYTHONPATH")):
        set_by_lease["PYTHONPATH"] = ""  # Only the hook was added, and it will go before the submitter's.


def is_default(name: str) -> bool:
    """Whether the user's own value of this variable wins over the lease's."""
    return name in CAP_VARIABLES or name == set_by_lease.get(DEFAULT_VARIABLE)


class Submitter(NamedTuple):
    environ: Mapping[str, str]
    umask: int
    is_here: bool  # On another host, the variables are added to the worker's.

    def environment(self) -> dict[str, str]:
        """As anywhere, the user's own caps on memory stand."""
        users = {**({} if self.is_here else os.environ), **self.environ}
        ours = {name: value for name, value in set_by_lease.items() if not (is_default(name) and name in users)}
        if "XLA_CLIENT_MEM_FRACTION" in users:  # JAX refuses to start if both spellings are set.
            ours.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        if ours.get("PYTHONPATH") == "":
            ours["PYTHONPATH"] = gpulease_hook.python_path(users.get("PYTHONPATH"))
        return users | ours | {name: os.environ[name] for name in (LEASE_VARIABLE, RESTARTS_VARIABLE)}
