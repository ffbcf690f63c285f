"""The settings, for commands that must be quick. Importing Dask's configuration takes longer than all else they do."""

from __future__ import annotations

import os
import site
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpulease._model.text import parse_folder

if TYPE_CHECKING:
    from gpulease._model.settings import Settings

SETTINGS_PREFIX = "DASK_GPULEASE__"


def read_settings() -> Settings:
    """Return the settings, from the variables alone unless Dask's configuration may hold some."""
    from gpulease._model.settings import load_settings, parse_settings

    if _may_be_set_elsewhere() or SETTINGS_PREFIX.rstrip("_") in os.environ:
        return load_settings()
    names = [name for name in os.environ if name.startswith(SETTINGS_PREFIX)]
    return parse_settings({name.removeprefix(SETTINGS_PREFIX).lower(): _value_of(os.environ[name]) for name in names})


def _value_of(text: str) -> object:
    """Read a variable as Dask does."""
    import ast

    with suppress(SyntaxError, ValueError):
        return ast.literal_eval(text)
    return None if text.lower() in ("none", "null") else text


def queue_folder() -> Path:
    """Return the queue's folder. Hosts that share a home each have their own."""
    if given := os.environ.get(f"{SETTINGS_PREFIX}QUEUE_DIR"):
        parent = parse_folder(given, "gpulease.queue-dir")
    elif _may_be_set_elsewhere() and (configured := read_settings().queue_dir):
        parent = configured
    else:
        state = os.environ.get("XDG_STATE_HOME", "")
        parent = os.path.join(state if os.path.isabs(state) else "~/.local/state", "gpulease")
    return Path(os.path.expanduser(parent), f"{os.uname().nodename}-{os.geteuid()}")


def _may_be_set_elsewhere() -> bool:
    """Return whether code, or one of the files that Dask reads, may have changed a setting of ours."""
    if "dask.config" in sys.modules or "DASK_INTERNAL_INHERIT_CONFIG" in os.environ:
        return True
    places = [os.environ.get("DASK_ROOT_CONFIG", "/etc/dask"), os.path.expanduser("~/.config/dask")]
    places += [*(f"{prefix}/etc/dask" for prefix in (sys.prefix, *site.PREFIXES)), os.environ.get("DASK_CONFIG", "")]
    for place in map(Path, filter(None, places)):
        with suppress(OSError):
            for file in place.iterdir() if place.is_dir() else [place]:
                with suppress(OSError):
                    if b"gpulease" in file.read_bytes():
                        return True
    return False
