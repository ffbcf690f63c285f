"""What a task asks for, and the checking of the options that say so."""

from __future__ import annotations

import difflib
import math
import signal
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import NamedTuple

from gpulease._core.errors import InputError, UnsatisfiableRequestError
from gpulease._core.units import format_duration, format_size, parse_duration, parse_size, plural

WHOLE = 10_000  # Fractions are counted in parts of this, so that they add up exactly.
MOST_COUNT = 1_000_000
OPTIONS = (
    "gpus",
    "gpu_memory",
    "pin",
    "host",
    "model",
    "cpus",
    "memory",
    "exclusive",
    "timeout",
    "grace",
    "stop_signal",
    "fresh",
    "grow_on_oom",
)
STOP_SIGNALS = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
ABOUT_GPUS = ("gpu_memory", "pin", "model")  # The options that make no sense with gpus=0


class Request(NamedTuple):
    """Checked options. Zero or empty means "not asked for"."""

    gpus: int = 0  # Whole GPUs
    fraction: int = 0  # Of one GPU, in parts of WHOLE
    gpu_memory: int = 0
    pin: tuple[int | str, ...] = ()
    host: str = ""
    model: tuple[str, ...] = ()
    cpus: int = 0
    memory: int = 0
    exclusive: bool = False
    timeout_ms: int = 0
    fresh: bool = False
    grow_on_oom: bool = False
    grace_ms: int | None = None  # None: the setting
    stop_signal: str = ""  # One of STOP_SIGNALS

    @property
    def is_share(self) -> bool:
        return not self.gpus and bool(self.fraction or self.gpu_memory)

    @property
    def gpu_count(self) -> int:
        """How many GPUs the task sees."""
        return self.gpus or int(self.is_share)

    def grace(self, default: float) -> float:
        return default if self.grace_ms is None else self.grace_ms / 1000

    def describe(self) -> str:
        size = format_size(self.gpu_memory)
        if self.gpus:
            parts = [plural(self.gpus, "GPU") + (f" of at least {size}" if self.gpu_memory else "")]
        elif self.fraction:
            parts = [f"{self.fraction / WHOLE:g} of a GPU" + (f", at least {size}" if self.gpu_memory else "")]
        else:
            parts = [f"{size} of one GPU" if self.gpu_memory else "no GPU"]
        optional = (
            (self.pin, f"pinned to {', '.join(map(str, self.pin))}"),
            (self.model, f"model {' or '.join(self.model)}"),
            (self.host, f"on host {self.host}"),
            (self.cpus, plural(self.cpus, "CPU")),
            (self.memory, f"{format_size(self.memory)} of RAM"),
            (self.exclusive, "a worker to itself"),
            (self.timeout_ms, f"for up to {format_duration(self.timeout_ms / 1000)}"),
        )
        return ", ".join(parts + [text for asked, text in optional if asked])


def parse_request(options: Mapping[str, object]) -> Request:
    """Check a task's options. `None` leaves an option unset."""
    for name in options:
        if name not in OPTIONS:
            raise InputError(_unknown_option(name))
    given = {name: value for name, value in options.items() if value is not None}
    pin = parse_gpu_list(given["pin"], "pin") if "pin" in given else ()
    if "pin" in given and not pin:
        raise InputError("pin is empty. Name a GPU, or leave it out.")
    if "gpus" in given:
        gpus, fraction = _parse_gpus(given["gpus"])
    else:
        gpus, fraction = (0 if "gpu_memory" in given else len(pin) or 1), 0
    if given.get("gpus") == 0 and (clash := [n for n in ABOUT_GPUS if n in given]):
        raise InputError(f"gpus=0 asks for no GPU, so {clash[0]}={given[clash[0]]!r} cannot apply. Remove one of them.")
    if pin and gpus > len(pin):
        raise InputError(f"gpus={gpus}, but pin names only {plural(len(pin), 'GPU')}. Make them agree.")
    return Request(
        gpus=gpus,
        fraction=fraction,
        gpu_memory=parse_size(given["gpu_memory"], "gpu_memory") if "gpu_memory" in given else 0,
        pin=pin,
        host=_parse_text(given["host"], "host") if "host" in given else "",
        model=_parse_models(given["model"]) if "model" in given else (),
        cpus=parse_count(given["cpus"], "cpus", least=1) if "cpus" in given else 0,
        memory=parse_size(given["memory"], "memory") if "memory" in given else 0,
        exclusive=_parse_flag(given, "exclusive"),
        timeout_ms=parse_duration(given["timeout"], "timeout") if "timeout" in given else 0,
        fresh=_parse_flag(given, "fresh"),
        grow_on_oom=_parse_flag(given, "grow_on_oom"),
        grace_ms=parse_duration(given["grace"], "grace", allow_zero=True) if "grace" in given else None,
        stop_signal=_parse_signal(given["stop_signal"]) if "stop_signal" in given else "",
    )


def parse_count(value: object, name: str, *, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= MOST_COUNT:
        raise InputError(f"{name}={value!r} must be a whole number from {least:,} to {MOST_COUNT:,}.")
    return int(value)


def parse_gpu_list(value: object, name: str) -> tuple[int | str, ...]:
    """Indices and UUIDs, from one of them, a list, or text with commas."""
    if isinstance(value, str):
        items: Iterable[object] = value.split(",")
    else:
        items = value if isinstance(value, Iterable) else [value]
    names: list[int | str] = []
    for item in items:
        text = str(item).strip()
        if isinstance(item, Integral | str) and text.isascii() and text.isdigit() and len(text) < 8:
            names.append(int(text))
        elif isinstance(item, str) and text.upper().startswith(("GPU-", "MIG-", "SIM-")):
            names.append(text)
        else:
            raise InputError(
                f"{name}={value!r}: {item!r} is neither the index nor the UUID of a GPU. `gpulease devices` shows both."
            )
    if len(set(names)) < len(names):
        raise InputError(f"{name}={value!r} names a GPU twice. Name each once.")
    return tuple(names)


def merge_requests(first: Request, second: Request) -> Request:
    """One request that satisfies both, for steps that run one after the other in one task."""
    gpus = max(first.gpus, second.gpus)
    pin = tuple(name for name in first.pin or second.pin if name in (second.pin or first.pin))
    models = {max(a, b, key=len) for a in first.model for b in second.model if a in b or b in a}
    clashes = {
        "pin": (first.pin or second.pin) and len(pin) < max(gpus, 1),
        "model": first.model and second.model and not models,
        "host": first.host and second.host and first.host != second.host,
        "stop_signal": first.stop_signal and second.stop_signal and first.stop_signal != second.stop_signal,
    }
    for name, clash in clashes.items():
        if clash:
            raise UnsatisfiableRequestError(
                f"Two steps of one task disagree on {name}: one asks for {first.describe()}; the other "
                f"for {second.describe()}. Run them as separate tasks, or make their options agree."
            )
    return Request(
        gpus=gpus,
        fraction=0 if gpus else max(first.fraction, second.fraction),
        gpu_memory=max(first.gpu_memory, second.gpu_memory),
        pin=pin,
        host=first.host or second.host,
        model=tuple(sorted(models)) or first.model or second.model,
        cpus=max(first.cpus, second.cpus),
        memory=max(first.memory, second.memory),
        exclusive=first.exclusive or second.exclusive,
        timeout_ms=first.timeout_ms + second.timeout_ms if first.timeout_ms and second.timeout_ms else 0,
        fresh=first.fresh or second.fresh,
        grow_on_oom=first.grow_on_oom or second.grow_on_oom,
        grace_ms=max((each.grace_ms for each in (first, second) if each.grace_ms is not None), default=None),
        stop_signal=first.stop_signal or second.stop_signal,
    )


def _unknown_option(name: str) -> str:
    if name in ("retries", "priority", "workers"):
        return f"{name} is Dask's own option: pass it to client.submit() or client.map()."
    close = difflib.get_close_matches(name, OPTIONS, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(OPTIONS)}."
    return f"There is no option {name!r}. {remedy}"


def _parse_gpus(value: object) -> tuple[int, int]:
    if isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value <= MOST_COUNT:
        amount = float(value)
        if amount.is_integer():
            return int(amount), 0
        # Rounded down, so that three thirds fit; the inner round() undoes 0.29 * 10000 == 2899.99...
        if amount < 1 and (fraction := math.floor(round(amount * WHOLE, 6))):
            return 0, fraction
    raise InputError(f"gpus={value!r} must be a whole number, or a fraction of one GPU from 0.0001 to below 1.")


def _parse_text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name}={value!r} must be text that is not empty.")
    return value.strip().lower()


def _parse_models(value: object) -> tuple[str, ...]:
    alternatives = list(value) if isinstance(value, list | tuple | set) and value else [value]
    return tuple(sorted({_parse_text(model, "model") for model in alternatives}))


def _parse_signal(value: object) -> str:
    written = str(value).strip().upper().removeprefix("SIG")
    for name in STOP_SIGNALS:
        if written in (name, str(signal.Signals[f"SIG{name}"].value)):
            return name
    raise InputError(f"stop_signal={value!r} must be one of {', '.join(STOP_SIGNALS)}.")


def _parse_flag(given: Mapping[str, object], name: str) -> bool:
    value = given.get(name, False)
    if not isinstance(value, bool):
        raise InputError(f"{name}={value!r} must be True or False.")
    return value
