"""The settings under `gpulease.*` in Dask's configuration."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpulease._core.errors import InputError
from gpulease._core.request import parse_count
from gpulease._core.units import parse_duration, parse_size


@dataclass(frozen=True)
class Settings:
    """Times are in seconds and sizes in bytes. docs/reference.md says what each one does."""

    grace: float = 3
    kill_timeout: float = 10
    idle_timeout: float = 60
    poll_interval: float = 0.25
    warn_after: float = 2
    contact_timeout: float = 120
    input_cache: int = 20 * 10**9
    history: int = 100_000
    max_passes: int = 8
    outside_tolerance: int = 10**9
    context_memory: int = 10**9
    lock_file: str = "/dev/full"
    system_root: str = "/"


def _seconds(value: object, name: str) -> float:
    return parse_duration(value, name) / 1000


def _seconds_or_zero(value: object, name: str) -> float:
    return parse_duration(value, name, allow_zero=True) / 1000


def _size(value: object, name: str) -> int:
    return parse_size(value, name, allow_zero=True)


def _path(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.startswith("/"):
        raise InputError(f"{name}={value!r} must be an absolute path.")
    return value


_PARSERS: dict[str, Callable[[object, str], Any]] = {
    "grace": _seconds_or_zero,
    "kill-timeout": _seconds,
    "idle-timeout": _seconds_or_zero,
    "poll-interval": _seconds,
    "warn-after": _seconds_or_zero,
    "contact-timeout": _seconds,
    "input-cache": _size,
    "history": parse_count,
    "max-passes": parse_count,
    "outside-tolerance": _size,
    "context-memory": _size,
    "lock-file": _path,
    "system-root": _path,
}


def load_settings() -> Settings:
    import dask.config

    configured = dask.config.get("gpulease", None) or {}
    if not isinstance(configured, Mapping):
        raise InputError("The setting gpulease must hold other settings, such as gpulease.grace.")
    values = {}
    for written, value in configured.items():
        name = str(written).replace("_", "-")
        if name not in _PARSERS:
            closest = difflib.get_close_matches(name, _PARSERS, n=1, cutoff=0)[0]
            raise InputError(f"There is no setting gpulease.{name}. Did you mean gpulease.{closest}?")
        if value is not None:
            values[name.replace("-", "_")] = _PARSERS[name](value, f"gpulease.{name}")
    return Settings(**values)
