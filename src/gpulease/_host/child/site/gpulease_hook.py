"""Keeping a Python process on its lease, whatever mask it inherits or sets.

It runs at the start of any Python, 2.7 too, so it imports next to nothing, and its types are comments.

A mask is translated as Python starts, and on each write. A deleted one is restored only in the next process, because
DeepSpeed relies on deleting it. Other programs are left to the monitor: traps in bash would clobber BASH_REMATCH, and
Landlock or namespaces would break sudo, rootless containers and NCCL.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401  For a type comment

FOLDER_VARIABLE = "GPULEASE_HOOK"  # Where gpulease.pth finds this file
MASKS_VARIABLE = "GPULEASE_MASKS"  # The lease's own values: "NAME=2,1 NAME=0,1"
MAILBOX_VARIABLE = "GPULEASE_MAILBOX"  # "SOCKET PASSWORD"
PORT_VARIABLE = "GPULEASE_PORT"
WATCH_VARIABLE = "GPULEASE_WATCH"  # What `gpulease_watch.Recorder` takes
_FOR_CAPS = ("GPULEASE_MEMORY_FRACTION", "GPULEASE_TENSORFLOW_VIEW")
_ORDER = "CUDA_DEVICE_ORDER"

_putenv = os.putenv
_set_item = os.environ.__class__.__setitem__


def python_path(current):
    # type: (str | None) -> str
    here = os.path.dirname(__file__)
    entries = current.split(os.pathsep) if current else []
    return os.pathsep.join([here] + [entry for entry in entries if entry != here])


def install():
    # type: () -> None
    if not getattr(os.putenv, "keeps_on_lease", False):  # This file may be imported under two names.
        _translating_putenv.keeps_on_lease = True  # type: ignore[attr-defined]
        os.putenv = _translating_putenv  # type: ignore[assignment]
        os.environ.__class__.__setitem__ = _translating_set_item  # type: ignore[method-assign]
        if sys.version_info >= (3, 8):
            when_imported = _beside("gpulease_imports").when_imported
            _beside("gpulease_children").children.keep_on_lease(sys.modules[__name__], when_imported)
    for name, leased in masks().items():
        os.environ[name] = os.environ.get(name, leased)


def _beside(name):
    # type: (str) -> Any
    """Import a file of this folder as this one was: from PYTHONPATH, or as a part of gpulease."""
    name = __name__.replace("gpulease_hook", name)
    __import__(name)
    return sys.modules[name]


def has_caps():
    # type: () -> bool
    return any(name in os.environ for name in _FOR_CAPS)


def translate(wanted, leased):
    # type: (str, str) -> str
    """Map a mask onto the lease. An entry that is in it stays; another becomes that at its place, or the next free."""
    entries = [entry.strip() for entry in wanted.strip().strip("\"'").split(",") if entry.strip()]
    if not entries or entries[0].startswith("-") or entries[0].lower() in ("none", "cpu", "nodevfiles"):
        return wanted
    lease = leased.split(",")
    if entries == ["all"]:
        return leased
    chosen = []  # type: list[str]
    for entry in entries:
        if entry in lease:
            options = [entry]
        else:
            start = int(entry) % len(lease) if entry.isdigit() else 0
            options = [each for each in lease[start:] + lease[:start] if each not in entries]
        chosen += [each for each in options if each not in chosen][:1]
    return ",".join(chosen)


def masks():
    # type: () -> dict[str, str]
    pairs = (each.partition("=") for each in os.environ.get(MASKS_VARIABLE, "").split())
    return {name: value for name, _, value in pairs}


def value_on_lease(name, value):
    # type: (str | bytes, str | bytes) -> str | bytes
    if isinstance(name, bytes) and isinstance(value, bytes) and bytes is not str:  # type: ignore[comparison-overlap]
        return os.fsencode(value_on_lease(os.fsdecode(name), os.fsdecode(value)))
    if not (isinstance(name, str) and isinstance(value, str) and "_DEVICE" in name):
        return value
    leased = masks().get(name)
    if leased is None or _names_own_gpus(value):
        return value
    if name == _ORDER:  # In any other order, the lease's numbers mean other cards.
        return leased
    kept = translate(value, leased)
    if kept != value:
        _report(name, value, kept)
    return kept


def _names_own_gpus(mask):
    # type: (str) -> bool
    lease = os.environ.get("GPULEASE_LEASE", "")
    return all(entry.startswith(("GPU-", "MIG-")) and '"' + entry in lease for entry in mask.split(","))


def _report(*translation):
    # type: (str) -> None
    """Report a translation to the mailbox. Stderr will not do, being part of the job's result."""
    import json
    import socket

    address, _, password = os.environ.get(MAILBOX_VARIABLE, "").partition(" ")
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        lease = json.loads(os.environ["GPULEASE_LEASE"])["id"]
        letter = json.dumps([password, lease] + [part[:200] for part in translation])
        sender.sendto(letter.encode(), socket.MSG_DONTWAIT, "\0" + address)
    except (KeyError, EnvironmentError):  # Nobody listens, as in a container with a network of its own.
        pass
    finally:
        sender.close()


def _translating_putenv(name, value):
    # type: (str | bytes, str | bytes) -> None
    _putenv(name, value_on_lease(name, value))


def _translating_set_item(environ, name, value):
    # type: (os._Environ[str], str, str) -> None
    _set_item(environ, name, value_on_lease(name, value))  # type: ignore[arg-type]
