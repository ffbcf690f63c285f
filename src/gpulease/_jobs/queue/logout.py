"""Keeping the queue alive where systemd would end it with the login or the terminal that it was started in."""

import os
import pwd
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LOGIN = ("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")
_LINGERERS = Path("/var/lib/systemd/linger")
# With Delegate, one job that runs out of memory does not stop the whole scope.
_OWN_SCOPE = ("systemd-run", "--user", "--scope", "--quiet", "--collect", "--property=Delegate=yes")
_PATIENCE = 5  # Seconds
_WILL_END = "systemd will end your queue and its jobs when you log out."
_NO_LINGER = f"{_WILL_END} To prevent that, run `loginctl enable-linger` once."
NO_SCOPE = (
    f"{_WILL_END} It could not get a scope of its own from `systemd-run --user`. "
    "Run `loginctl enable-linger`, log in again, and run `gpulease queue restart` before you submit more."
)


class Escape(NamedTuple):
    prefix: tuple[str, ...] = ()  # For the guardian's command line
    warning: str = ""


def plan_escape() -> Escape:
    """Return how to start the queue so that it outlives a logout.

    A scope under the user's own systemd outlives each session, but not the last one, unless the user lingers. A session
    that is not killed outlives them all, so there the queue stays where it is.
    """
    with suppress(OSError, KeyError):
        cgroups = Path("/proc/self/cgroup").read_text()
        is_in_session = re.search(r"/session-\w+\.scope", cgroups)
        if is_in_session or re.search(r"/user@\d+\.service/", cgroups):
            user = pwd.getpwuid(os.getuid()).pw_name
            if not is_in_session or _kills_sessions_of(user):
                return Escape(_OWN_SCOPE, "" if (_LINGERERS / user).exists() else _NO_LINGER)
    return Escape()


def _kills_sessions_of(user: str) -> bool:
    """Ask logind, and judge its answers as it does."""
    command = ["busctl", "get-property", *_LOGIN, "KillUserProcesses", "KillOnlyUsers", "KillExcludeUsers"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_PATIENCE, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return False
    kills, only, excluded = [*answer.splitlines(), "", "", ""][:3]
    spared = re.findall(r'"(.*?)"', excluded) or ["root"]
    chosen = re.findall(r'"(.*?)"', only)
    return user not in spared and (user in chosen if chosen else kills == "b true")
