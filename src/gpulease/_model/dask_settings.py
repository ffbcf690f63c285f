"""Dask's own settings. One that it cannot read ends in an error that does not name it, or in a hang."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from gpulease._model.errors import InputError

_PARSERS: list[Callable[[str], object]] = [float, parse_bytes, parse_timedelta]


def check_dask_settings() -> None:
    """Refuse text that is not a number, size or time where the default is one. Needs `distributed` imported."""
    for defaults in dask.config.defaults:
        for name, default in _flatten("distributed", defaults.get("distributed", {})):
            value = dask.config.get(name, None)
            if not isinstance(value, str) or value == default or "environ" in name:
                continue
            parsers = _PARSERS[:1] if isinstance(default, float) else _PARSERS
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
