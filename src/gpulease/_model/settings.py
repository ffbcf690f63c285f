"""The settings under `gpulease.*` in Dask's configuration."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from gpulease._model.errors import InputError
from gpulease._model.units import parse_count, parse_duration, parse_folder, parse_size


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


def _switch(value: object, name: str) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"{name}={value!r} must be true or false.")
    return str(value).lower() == "true"


def _setting(default: Any, parse: Callable[[object, str], Any]) -> Any:
    return field(default=default, metadata={"parse": parse})


@dataclass(frozen=True)
class Settings:
    """Times are in seconds and sizes in bytes. docs/reference.md says what each one does."""

    grace: float = _setting(3, _seconds_or_zero)
    kill_timeout: float = _setting(10, _seconds)
    idle_timeout: float = _setting(60, _seconds_or_zero)
    poll_interval: float = _setting(0.25, _seconds)
    warn_after: float = _setting(2, _seconds_or_zero)
    contact_timeout: float = _setting(120, _seconds)
    slurm_poll: float = _setting(30, _seconds)
    max_job_ends: int = _setting(10, partial(parse_count, least=1))
    input_cache: int = _setting(20 * 10**9, _size)
    history: int = _setting(100_000, parse_count)
    max_passes: int = _setting(8, parse_count)
    least_run: float = _setting(30, _seconds_or_zero)
    outside_tolerance: int = _setting(10**9, _size)
    context_memory: int = _setting(10**9, _size)
    keep_on_lease: bool = _setting(True, _switch)
    lock_file: str = _setting("/dev/full", _path)
    queue_dir: str | None = _setting(None, parse_folder)
    system_root: str = _setting("/", _path)


SETTINGS = {each.name.replace("_", "-"): each for each in fields(Settings)}


def load_settings() -> Settings:
    import dask.config

    from gpulease._model.dask_settings import check_dask_settings

    check_dask_settings()
    configured = dask.config.get("gpulease", None) or {}
    if not isinstance(configured, Mapping):
        raise InputError("The setting gpulease must hold other settings, such as gpulease.grace.")
    values = {}
    for written, value in configured.items():
        name = str(written).replace("_", "-")
        if name not in SETTINGS:
            closest = difflib.get_close_matches(name, SETTINGS, n=1, cutoff=0)[0]
            raise InputError(f"There is no setting gpulease.{name}. Did you mean gpulease.{closest}?")
        if value is not None:
            values[SETTINGS[name].name] = SETTINGS[name].metadata["parse"](value, f"gpulease.{name}")
    return Settings(**values)
