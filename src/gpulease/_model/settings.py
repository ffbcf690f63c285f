"""The settings under `gpulease.*` in Dask's configuration."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from gpulease._model.errors import InputError
from gpulease._model.text import parse_count, parse_duration, parse_folder, parse_size


def _seconds(value: object, name: str, *, allow_zero: bool = False) -> float:
    return parse_duration(value, name, allow_zero=allow_zero) / 1000


_seconds_or_zero = partial(_seconds, allow_zero=True)
_size = partial(parse_size, allow_zero=True)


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
    """The settings, in seconds and bytes. docs/reference.md says what each one does."""

    grace: float = _setting(3, _seconds_or_zero)
    kill_timeout: float = _setting(10, _seconds)
    idle_timeout: float = _setting(60, _seconds_or_zero)
    poll_interval: float = _setting(0.25, _seconds)
    warn_after: float = _setting(2, _seconds_or_zero)
    unused_after: float = _setting(600, _seconds)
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

    check_dask_settings()
    return parse_settings(dask.config.get("gpulease", None) or {})


def parse_settings(configured: object) -> Settings:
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


def check_dask_settings() -> None:
    """Refuse text that is not a number, size or time where Dask's default is one. Needs `distributed` imported.

    A setting that Dask cannot read ends in an error that does not name it, or in a hang.
    """
    import dask.config
    from dask.utils import parse_bytes, parse_timedelta

    for defaults in dask.config.defaults:
        for name, default in _flatten("distributed", defaults.get("distributed", {})):
            value = dask.config.get(name, None)
            if not isinstance(value, str) or value == default or "environ" in name:
                continue
            parsers: list[Any] = [float] if isinstance(default, float) else [float, parse_bytes, parse_timedelta]
            fitting = [parse for parse in parsers if _can_read(parse, default)]
            if fitting and not any(_can_read(parse, value) for parse in fitting):
                raise InputError(f"Dask's setting {name}={value!r} cannot be read. Write it like {default!r}.")


def _flatten(prefix: str, settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(f"{prefix}.{key}", value)
        else:
            yield f"{prefix}.{key}", value


def _can_read(parse: Callable[[str], object], value: object) -> bool:
    with suppress(ValueError, LookupError):
        parse(str(value))
        return True
    return False
