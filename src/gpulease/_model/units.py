"""Sizes and durations, to and from the way people write them."""

import math
import re
from numbers import Integral, Real

from gpulease._model.errors import InputError

MOST_COUNT = 1_000_000
_SMALLEST_BARE_SIZE = 1_000_000
_LARGEST_SIZE = 2**60
_LONGEST_SECONDS = 10 * 365 * 24 * 3600
_CLOCK_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def as_written(name: str, value: object) -> str:
    """An argument in Python, or a flag."""
    return f"{name} {value!r}" if name.startswith("--") else f"{name}={value!r}"


def parse_count(value: object, name: str, *, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= MOST_COUNT:
        raise InputError(f"{as_written(name, value)} must be a whole number from {least:,} to {MOST_COUNT:,}.")
    return int(value)


def parse_folder(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.startswith(("/", "~")):
        raise InputError(f"{name}={value!r} must be an absolute path.")
    return value


def parse_size(value: object, name: str, *, allow_zero: bool = False) -> int:
    """Bytes, from `"10GB"`, `"512 MiB"` or a number."""
    text = str(value).strip()
    try:
        if isinstance(value, bool) or not isinstance(value, Real | str) or not re.search(r"\d", text):
            raise ValueError
        size = _bytes(text)
        bare = 0 if text[-1].isalpha() else float(text)
    except (ValueError, OverflowError):
        raise InputError(f"{as_written(name, value)} is not a size. Write it like '10GB' or '512 MiB'.") from None
    if 0 < bare < _SMALLEST_BARE_SIZE:
        raise InputError(f"{as_written(name, value)} is ambiguous. Give a unit, such as '{text}GB' or '{text}MB'.")
    if not 0 <= size <= _LARGEST_SIZE or (size == 0 and not allow_zero):
        raise InputError(f"{as_written(name, value)} is out of range. Give a size above 0, such as '10GB'.")
    return size


def _bytes(text: str) -> int:
    if text.isdecimal():
        return int(text)
    from dask.utils import parse_bytes  # Late, since importing Dask takes a new task process 0.2 s.

    return int(parse_bytes(text))


def parse_duration(value: object, name: str, *, allow_zero: bool = False) -> int:
    """Milliseconds, from `"90s"`, `"2h"`, `"01:30:00"`, a timedelta or a number of seconds."""
    try:
        seconds = _seconds(value)
    except (ValueError, KeyError, IndexError, TypeError, OverflowError):
        raise InputError(
            f"{as_written(name, value)} is not a duration. Write it like '90s', '2h' or '01:30:00'."
        ) from None
    if not 0 <= seconds <= _LONGEST_SECONDS or (seconds == 0 and not allow_zero):
        raise InputError(f"{as_written(name, value)} is out of range. Give a time above 0 and up to 10 years.")
    return math.ceil(round(seconds * 1000, 6))


def _seconds(value: object) -> float:
    if hasattr(value, "total_seconds"):
        return float(value.total_seconds())
    if isinstance(value, bool) or not isinstance(value, Real | str):
        raise TypeError
    if not isinstance(value, str):
        return float(value)
    text = value.strip()
    if clock := _CLOCK_TIME.fullmatch(text):
        days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    if not re.search(r"\d", text):
        raise ValueError
    from dask.utils import parse_timedelta

    return -1 if text.startswith("-") else float(parse_timedelta(text))


def format_size(size: int) -> str:
    for unit, scale in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if size >= scale:
            return f"{round(size / scale, 2):g} {unit}"
    return f"{size} B"


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{round(seconds, 2 if seconds < 10 else 0):g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min"), (0 if hours else rest, "s"))
    return " ".join(f"{amount} {unit}" for amount, unit in parts if amount)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
