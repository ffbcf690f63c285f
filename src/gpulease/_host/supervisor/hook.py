"""Our side of the hook that keeps a task's Pythons on its lease: its variables, and what it reports."""

import json
import os
import socket
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress

from gpulease._host.child.site import gpulease_hook
from gpulease._model.gpu import GPU
from gpulease._model.lease import Lease
from gpulease._model.settings import Settings
from gpulease._model.variables import SET_BY_LEASE

_LONGEST_LETTER = 8192
_MOST_AT_ONCE = 1000  # Leases of one worker


def with_hook(env: Mapping[str, str], users: Mapping[str, str], settings: Settings, mailbox: str) -> dict[str, str]:
    """Adds what keeps every Python of a task on the masks in `env`."""
    names = (*SET_BY_LEASE, "GPU_DEVICE_ORDINAL") if settings.keep_on_lease else ()
    # First, or under another lease, that one's hook would translate the masks as they are set.
    first = {gpulease_hook.MASKS_VARIABLE: " ".join(f"{name}={env[name]}" for name in names if name in env)}
    return {
        **first,
        **env,
        gpulease_hook.FOLDER_VARIABLE: os.path.dirname(gpulease_hook.__file__),
        gpulease_hook.MAILBOX_VARIABLE: mailbox,
        "PYTHONPATH": gpulease_hook.python_path(users.get("PYTHONPATH")),
    }


def off_lease(lease: Lease, opened: GPU) -> str:
    """For a task that the hook did not reach, in words that can follow its name."""
    leased = " and ".join(f"GPU {own.index}" for own in lease.gpus if not own.simulated) or "no real GPU"
    return (
        f"opened GPU {opened.index}, but leased {leased}. Remove its own CUDA_VISIBLE_DEVICES, and use pin to choose a "
        "GPU. A mask is translated only in a Python that keeps PYTHONPATH, or has gpulease installed."
    )


class Mailbox:
    """Where the hook says that it has translated a mask."""

    def __init__(self) -> None:
        name, self._password = f"gpulease-mail-{os.urandom(8).hex()}", os.urandom(16).hex()
        self.address = f"{name} {self._password}"  # Every user can list the name.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._told: deque[int] = deque(maxlen=_MOST_AT_ONCE)
        self._socket.bind(f"\0{name}")

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Iterator[tuple[int, str]]:
        """Each lease once, with a remark in words that can follow its task's name."""
        with suppress(OSError):
            while True:
                with suppress(ValueError, TypeError):
                    password, lease, name, wanted, kept = json.loads(self._socket.recv(_LONGEST_LETTER))
                    if password == self._password and lease not in self._told:
                        self._told.append(lease)
                        yield lease, _remark(name, wanted, kept)

    def close(self) -> None:
        self._socket.close()


def _remark(name: str, wanted: str, kept: str) -> str:
    entries = [each for each in kept.split(",") if each not in ("", "-1")]
    remark = f"set {name}={wanted}, which was translated into its lease."
    is_short = len(entries) < len(set(wanted.rstrip(",").split(",")))
    return f"{remark} If it needs all that it names, ask for that many GPUs." if is_short else remark
