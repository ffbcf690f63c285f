"""Our side of the hook that keeps a task's Pythons on its lease: its variables, and what it reports."""

import json
import os
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

from gpulease._host.child.site import gpulease_hook
from gpulease._model.gpu import GPU
from gpulease._model.lease import QUEUE_MAIN, SET_BY_LEASE, Lease
from gpulease._model.settings import Settings

_LONGEST_LETTER = 8192
_MOST_AT_ONCE = 1000  # Leases of one worker


def with_hook(env: Mapping[str, str], users: Mapping[str, str], settings: Settings, mailbox: str) -> dict[str, str]:
    """Return `env` with the variables that keep every Python of a task on its masks."""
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
    """Describe a task that the hook did not reach, in words that can follow its name."""
    leased = " and ".join(f"GPU {own.index}" for own in lease.gpus if not own.simulated) or "no real GPU"
    return (
        f"opened GPU {opened.index}, but leased {leased}. Remove its own CUDA_VISIBLE_DEVICES, and use pin to choose a "
        "GPU. A mask is translated only in a Python that keeps PYTHONPATH, or has gpulease installed."
    )


def ask_to_wake(queue: Path) -> bool:
    """From inside a task, have the holder of its lease start the queue in this folder. Returns whether that listens."""
    name, _, password = os.environ.get(gpulease_hook.MAILBOX_VARIABLE, "").partition(" ")
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        return bool(sender.sendto(json.dumps([password, str(queue)]).encode(), f"\0{name}"))
    return False


class Mailbox:
    """The socket on which the hook says that it has translated a mask, and a task asks to wake its user's queue."""

    def __init__(self) -> None:
        name = f"gpulease-mail-{os.urandom(8).hex()}"
        self._password = os.urandom(16).hex()
        self.address = f"{name} {self._password}"  # Every user can list the name.
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._told: deque[int] = deque(maxlen=_MOST_AT_ONCE)
        self._socket.bind(f"\0{name}")

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Iterator[tuple[int, str]]:
        """Yield each lease once, with a remark in words that can follow its task's name."""
        with suppress(OSError):
            while True:
                with suppress(ValueError, TypeError):
                    match json.loads(self._socket.recv(_LONGEST_LETTER)):
                        case [self._password, str(queue)]:
                            threading.Thread(target=_wake, args=(queue,), daemon=True).start()
                        case [self._password, lease, name, wanted, kept] if lease not in self._told:
                            self._told.append(lease)
                            yield lease, _remark(name, wanted, kept)

    def close(self) -> None:
        self._socket.close()


def _wake(queue: str) -> None:
    """Start the queue, away from our terminal, our pipes and the signals for our process group."""
    command = [sys.executable, "-P", "-m", QUEUE_MAIN, "wake", queue]
    subprocess.run(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True, check=False)


def _remark(name: str, wanted: str, kept: str) -> str:
    entries = [each for each in kept.split(",") if each not in ("", "-1")]
    remark = f"set {name}={wanted}, which was translated into its lease."
    is_short = len(entries) < len(set(wanted.rstrip(",").split(",")))
    return f"{remark} If it needs all that it names, ask for that many GPUs." if is_short else remark
