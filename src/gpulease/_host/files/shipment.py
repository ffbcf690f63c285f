"""Which files belong to a command, and where each lies on the caller's side and in the scratch folder."""

import os
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

from gpulease._model.errors import InputError

CHUNK = 4 << 20
MOST_FILES = 100_000  # Among one command's inputs, and among its outputs


class Entry(NamedTuple):
    """A file or folder, by its name in the scratch folder."""

    name: str
    mode: int
    size: int = 0
    version: str = ""  # Changes when an input does


class Shipment(NamedTuple):
    inputs: dict[str, str]  # The caller's path, by name in the scratch folder
    outputs: dict[str, str]
    log: str | None = None
    is_log_lossy: bool = False  # As a queued job's is


class FileRequest(NamedTuple):
    """An agent's request to the client that submitted a command. It goes through the broker, under `PROTOCOL`."""

    shipment: tuple[str, bytes, bytes]  # As that client signed it
    action: Literal["list", "read", "log", "write", "commit", "discard"]
    arguments: tuple[Any, ...] = ()


class FileAnswer(NamedTuple):
    problem: str
    value: Any = None


def plan_shipment(inputs: object, outputs: object, base: str, *, checks_inputs: bool = True) -> Shipment:
    """Name the files. Relative paths keep their shape in the scratch folder; others keep their last part."""
    shipment = Shipment(_by_name(inputs, "inputs", base), _by_name(outputs, "outputs", base))
    for path in shipment.inputs.values() if checks_inputs else ():
        if not os.path.exists(path):
            raise InputError(f"The input {path} does not exist.")
        if not (os.path.isfile(path) or os.path.isdir(path)) or not os.access(path, os.R_OK):
            raise InputError(f"The input {path} is not a file or folder that can be read.")
    return shipment


def root_of(name: str, roots: Iterable[str]) -> str | None:
    """Return the input or output that `name` is, or lies in."""
    path = PurePath(name)
    safe = not path.is_absolute() and ".." not in path.parts
    return next((root for root in roots if safe and path.is_relative_to(root)), None)


def _by_name(paths: object, option: str, base: str) -> dict[str, str]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths or []
    if not isinstance(listed, Iterable) or isinstance(listed, dict | bytes):
        raise InputError(f"{option}={paths!r} must be a list of paths.")
    named: dict[str, str] = {}
    for given in listed:
        if not isinstance(given, str | os.PathLike) or "\0" in str(given):
            raise InputError(f"{option}: {given!r} is not a path.")
        written = PurePath(os.path.normpath(given))
        name = written.name if written.is_absolute() or ".." in written.parts else str(written)
        if name in ("", ".", ".."):
            raise InputError(f"{option}: {str(given)!r} has no name of its own. Name the files or folders in it.")
        path = os.path.normpath(os.path.join(base, written))
        if named.setdefault(name, path) != path:
            raise InputError(f"{option}: {named[name]} and {path} would both be called {name}. Rename one.")
    return named
