"""What a job takes from whoever submitted it: the environment, and perhaps a snapshot of the code."""

import os
import re
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from gpulease._host.child.process_limits import ProcessLimits
from gpulease._host.child.site import gpulease_hook, gpulease_snapshot
from gpulease._model.lease import CAP_VARIABLES, DEFAULT_VARIABLE, LEASE_VARIABLE, RESTARTS_VARIABLE, SET_BY_LEASE

set_by_lease: dict[str, str] = {}
_OF_ONE_HOST = re.compile(
    r"SLURMD?_\w+|HOSTNAME|TMPDIR|DISPLAY|KRB5CCNAME|XDG_(RUNTIME_DIR|SESSION_\w+)|DBUS_SESSION_BUS_ADDRESS"
    r"|SSH_(AUTH_SOCK|AGENT_PID|CLIENT|CONNECTION|TTY)"
)
# A variable that names a folder, and those that are of no use on a host that lacks it
_GO_WITH_FOLDER = {
    "HOME": ("HOME", "USER", "LOGNAME"),
    "VIRTUAL_ENV": ("VIRTUAL_ENV", "PATH"),
    "CONDA_PREFIX": ("CONDA_PREFIX", "PATH"),
}
_BIN = os.path.join(os.path.dirname(__file__), "bin")


def for_jobs(environ: Mapping[str, str]) -> dict[str, str]:
    """Leave out our own variables, and those that a lease sets."""
    return {name: value for name, value in environ.items() if not name.startswith(("GPULEASE_", *SET_BY_LEASE))}


def for_other_hosts(environ: Mapping[str, str]) -> dict[str, str]:
    """Leave out the variables of one machine or login."""
    return {name: value for name, value in environ.items() if not _OF_ONE_HOST.fullmatch(name)}


def added_to_this_host(environ: Mapping[str, str]) -> dict[str, str]:
    """Return this process's variables with another host's added, but for a home or a Python that is not here."""
    missing = (name for name in _GO_WITH_FOLDER if name in environ and not os.path.isdir(environ[name]))
    useless = {each for name in missing for each in _GO_WITH_FOLDER[name]}
    return {**os.environ, **{name: value for name, value in environ.items() if name not in useless}}


def present_umask() -> int:
    umask = os.umask(0o077)
    os.umask(umask)
    return umask


def note_lease_variables(variables: Mapping[str, str]) -> None:
    """Remember the variables that a runner is about to set."""
    set_by_lease.update(variables)
    if variables.get("PYTHONPATH") == gpulease_hook.python_path(os.environ.get("PYTHONPATH")):
        set_by_lease["PYTHONPATH"] = ""  # Only the hook was added, and it will go before the submitter's.


def is_default(name: str) -> bool:
    """Return whether the user's own value of this variable wins over the lease's."""
    return name in CAP_VARIABLES or name == set_by_lease.get(DEFAULT_VARIABLE)


class Submitter(NamedTuple):
    environ: Mapping[str, str]
    umask: int
    is_here: bool  # On another host, the variables are added to the worker's.
    limits: ProcessLimits | None = None

    def environment(self) -> dict[str, str]:
        """Return the job's environment. As anywhere, the user's own caps on memory stand."""
        users = dict(self.environ) if self.is_here else added_to_this_host(self.environ)
        ours = {name: value for name, value in set_by_lease.items() if not (is_default(name) and name in users)}
        if "XLA_CLIENT_MEM_FRACTION" in users:  # JAX refuses to start if both spellings are set.
            ours.pop("XLA_PYTHON_CLIENT_MEM_FRACTION", None)
        if ours.get("PYTHONPATH") == "":
            ours["PYTHONPATH"] = gpulease_hook.python_path(users.get("PYTHONPATH"))
        return users | ours | {name: os.environ[name] for name in (LEASE_VARIABLE, RESTARTS_VARIABLE)}


class Snapshot(NamedTuple):
    folder: str
    taken: float  # Equal snapshots share a folder, so this is not in there.
    earlier_jobs: tuple[float, float] = (0, 0)  # From when to when those ran that this job comes after

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return what a job needs, beyond `environ`, for its Pythons and shells to read from the snapshot."""
        start_up = os.path.join(_BIN, "snapshot.bash")
        began, ended = self.earlier_jobs
        earlier = environ.get("BASH_ENV", "")
        return {
            gpulease_snapshot.VARIABLE: f"{self.taken},{began},{ended},{time.time()} {self.folder}",
            gpulease_snapshot.HELPER_VARIABLE: os.path.join(_BIN, "gpulease-snapshot"),
            "GPULEASE_SNAPSHOT_PYTHON": sys.executable,
            "GPULEASE_SNAPSHOT_PATH": os.pathsep.join([__file__.rsplit("/", 4)[0], *filter(os.path.isabs, sys.path)]),
            "GPULEASE_BASH_ENV": "" if earlier == start_up else earlier,
            "BASH_ENV": start_up,
        }
