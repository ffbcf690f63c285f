"""Text to and from people: sizes, durations, and users' own words, which a terminal must show as text."""

import math
import re
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from string import ascii_lowercase

from gpulease._model.errors import InputError

LONGEST_ARGUMENT = 128 * 1024 - 1  # Linux's own limit, in bytes
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*[mK]")
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
MOST_COUNT = 1_000_000
_MOST_HOSTS = 256
_SMALLEST_BARE_SIZE = 1_000_000
_LARGEST_SIZE = 2**60
_LONGEST_SECONDS = 10 * 365 * 24 * 3600
_CLOCK_TIME = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")
_BYTES = {"": 1, "b": 1} | {
    prefix + rest: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for rest, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_TIMES = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_TIMES_BELOW_A_SECOND = {"millisecond": 1e-3, "microsecond": 1e-6, "nanosecond": 1e-9}
_SECONDS = {"": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_SECONDS |= {word[0]: length for word, length in _TIMES.items()}
_SECONDS |= {word + end: length for word, length in (_TIMES | _TIMES_BELOW_A_SECOND).items() for end in ("", "s")}


def plain(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def without_colour(output: str) -> str:
    return _COLOUR_CODE.sub("", output)


def as_sentence(reason: str) -> str:
    return f"It {reason}" if reason[:1].islower() else reason


def check_length(argument: str) -> None:
    if len(argument.encode(errors="replace")) > LONGEST_ARGUMENT:
        raise InputError("The command is longer than Linux allows (128 KiB). Put it in a script and run that.")


def as_written(name: str, value: object) -> str:
    """Show an option as the user wrote it: as an argument in Python, or as a flag."""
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
    """Return bytes, from `"10GB"`, `"512 MiB"` or a number."""
    text = str(value).strip()
    try:
        if isinstance(value, bool) or not isinstance(value, Real | str):
            raise ValueError
        size = int(text) if text.isdecimal() else int(_amount(text, _BYTES))
        bare = 0 if text[-1].isalpha() else float(text)
    except (ValueError, KeyError, OverflowError):
        raise InputError(f"{as_written(name, value)} is not a size. Write it like '10GB' or '512 MiB'.") from None
    if 0 < bare < _SMALLEST_BARE_SIZE:
        raise InputError(f"{as_written(name, value)} is ambiguous. Give a unit, such as '{text}GB' or '{text}MB'.")
    if not 0 <= size <= _LARGEST_SIZE or (size == 0 and not allow_zero):
        raise InputError(f"{as_written(name, value)} is out of range. Give a size above 0, such as '10GB'.")
    return size


def _amount(text: str, units: Mapping[str, float]) -> float:
    """Read a number and its unit as Dask does. Importing Dask for that would take longer than a whole `submit`."""
    text = text.replace(" ", "").lower()
    number = text.rstrip(ascii_lowercase)
    return float(number) * units[text.removeprefix(number)]


def parse_duration(value: object, name: str, *, allow_zero: bool = False) -> int:
    """Return milliseconds, from `"90s"`, `"2h"`, `"01:30:00"`, a timedelta or a number of seconds."""
    try:
        seconds = _seconds(value)
    except (ValueError, KeyError, TypeError, OverflowError):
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
    return _amount(text, _SECONDS)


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


def parse_hosts(value: object) -> list[str]:
    """Return the names in a list, or in text with commas, each once. None can be taken for an option of ssh."""
    given = [value] if isinstance(value, str) else value
    names = (
        [name for each in given for name in str(each).replace(",", " ").split()] if isinstance(given, Iterable) else []
    )
    if not 0 < len(names) <= _MOST_HOSTS:
        raise InputError(f"Give from 1 to {_MOST_HOSTS} hosts as ssh knows them, such as gpu1,gpu2.")
    for name in names:
        if not re.fullmatch(r"(ssh://\S+)|[\w][\w.@%+-]*|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:]*", name):
            raise InputError(f"{name!r} is not a host for ssh. Put a port or any other option in ~/.ssh/config.")
    return list(dict.fromkeys(names))
