"""The options of tasks and groups: how each is checked, merged and offered as a flag.

A new one needs a row here, a field in `Request`, and the code that acts on it.
"""

import math
import re
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

from gpulease._model.errors import InputError, UnsatisfiableRequestError
from gpulease._model.lease import SET_BY_LEASE
from gpulease._model.request import ALL, MOST_RANKS, WHOLE, Request, Role
from gpulease._model.text import MOST_COUNT, as_written, parse_count, parse_duration, parse_size, plural

STOP_SIGNALS = ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2")
ABOUT_GPUS = ("gpu_memory", "pin", "model")  # The options that make no sense with gpus=0
_MOST_ENV_BYTES = 1 << 16


class Option(NamedTuple):
    parse: Callable[[Any, str], Any]  # Takes the value, and the name that it was given under
    merge: Callable[[Any, Any], Any]  # Of two steps that both have it. None if they cannot agree.
    metavar: str  # Empty for a switch
    help: str
    field: str = ""  # Of `Request`, if that has another name
    repeats: bool = False  # As a flag


def parse_gpu_list(value: object, name: str) -> tuple[int | str, ...]:
    """Parse GPU indices and UUIDs: a single one, a list, or text with commas."""
    items = value.split(",") if isinstance(value, str) else value
    names: list[int | str] = []
    for item in items if isinstance(items, Iterable) else [items]:
        text = str(item).strip()
        if isinstance(item, Integral | str) and text.isascii() and text.isdigit() and len(text) < 8:
            names.append(int(text))
        elif isinstance(item, str) and text.upper().startswith(("GPU-", "MIG-", "SIM-")):
            names.append(text)
        else:
            raise InputError(
                f"{as_written(name, value)}: {item!r} is neither the index nor the UUID of a GPU. "
                "`gpulease devices` shows both."
            )
    if len(set(names)) < len(names):
        raise InputError(f"{as_written(name, value)} names a GPU twice. Name each once.")
    return tuple(names)


def _parse_pin(value: object, name: str) -> tuple[int | str, ...]:
    if pin := parse_gpu_list(value, name):
        return pin
    raise InputError(f"{name} is empty. Name a GPU, or leave it out.")


def _parse_gpus(value: object, name: str) -> tuple[int, int]:
    most = isinstance(value, str) and re.fullmatch(r"all|up to ([1-9][0-9]{0,5})", value)
    if most:
        return int(most[1] or ALL), 0
    if isinstance(value, Real) and not isinstance(value, bool) and not value < 0 and value <= MOST_COUNT:
        amount = float(value)
        if amount.is_integer():
            return int(amount), 0
        # Rounded down, so that three thirds fit; the inner round() undoes 0.29 * 10000 == 2899.99...
        fraction = math.floor(round(amount * WHOLE, 6))
        if amount < 1 and fraction:
            return 0, fraction
    raise InputError(
        f"{as_written(name, value)} must be a whole number, or a fraction of one GPU from 0.0001 to below 1."
    )


def _parse_text(value: object, name: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{as_written(name, value)} must be text that is not empty.")
    return value.strip().lower()


def _parse_models(value: object, name: str) -> tuple[str, ...]:
    alternatives = list(value) if isinstance(value, list | tuple | set) and value else [value]
    return tuple(sorted({_parse_text(model, name) for model in alternatives}))


def _parse_signal(value: object, name: str) -> str:
    written = str(value).strip().upper().removeprefix("SIG")
    for known in STOP_SIGNALS:
        if written in (known, str(signal.Signals[f"SIG{known}"].value)):
            return known
    raise InputError(f"{as_written(name, value)} must be one of {', '.join(STOP_SIGNALS)}.")


def parse_variables(value: object, name: str) -> dict[str, str]:
    """Parse a dict of variables, or flags such as `["A=1"]`."""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        if bare := [each for each in value if "=" not in each]:
            raise InputError(f"{as_written(name, bare[0])} has no value. Write it as NAME=VALUE.")
        value = dict(each.split("=", 1) for each in value)
    if not isinstance(value, Mapping):
        raise InputError(f"{as_written(name, value)} must be a dict of variables.")
    variables = {str(variable): str(text) for variable, text in value.items()}
    for variable, text in variables.items():
        if not variable or "=" in variable or "\0" in variable + text:
            raise InputError(
                f"{name}: {variable!r} cannot be set. Names must not hold '=', and nothing may hold a NUL."
            )
    return variables


def _parse_env(value: object, name: str) -> tuple[tuple[str, str], ...]:
    if isinstance(value, Mapping) and any(isinstance(each, bytes | None) for each in value.values()):
        raise InputError(f"{name}: a value is None or bytes. Give text or a number, or leave that variable out.")
    variables = parse_variables(value, name)
    if ours := [each for each in variables if each in SET_BY_LEASE or each.startswith("GPULEASE_")]:
        raise InputError(f"{name}: the lease sets {ours[0]}. Remove it, and use options such as pin.")
    if len(repr(variables).encode()) > _MOST_ENV_BYTES:
        raise InputError(f"{name} is larger than the limit of 64 KiB. Put the data in a file.")
    return tuple(sorted(variables.items()))


def _parse_switch(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{as_written(name, value)} must be True or False.")
    return value


def _if_equal(first: str, second: str) -> str | None:
    return first if first == second else None


def _merge_envs(first: tuple[tuple[str, str], ...], second: tuple[tuple[str, str], ...]) -> object:
    both = sorted({*first, *second})
    return tuple(both) if len(dict(both)) == len(both) else None


def _common_pins(first: tuple[int | str, ...], second: tuple[int | str, ...]) -> tuple[int | str, ...] | None:
    return tuple(name for name in first if name in second) or None


def _common_models(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...] | None:
    return tuple(sorted({max(a, b, key=len) for a in first for b in second if a in b or b in a})) or None


_parse_grace = partial(parse_duration, allow_zero=True)

OPTIONS = {
    "gpus": Option(_parse_gpus, max, "N", "Whole GPUs (default 1), a fraction of one, all, or 0."),
    "gpu_memory": Option(parse_size, max, "SIZE", "A share of one GPU; with whole GPUs, their least size."),
    "pin": Option(_parse_pin, _common_pins, "GPUS", "These GPUs, by index or UUID."),
    "host": Option(_parse_text, _if_equal, "NAME", "This host."),
    "model": Option(_parse_models, _common_models, "NAMES", "Part of the model's name: a100, or a100,h100."),
    "cpus": Option(partial(parse_count, least=1), max, "N", "Cores for each command."),
    "memory": Option(parse_size, max, "SIZE", "RAM for each command, which is killed past it."),
    "exclusive": Option(_parse_switch, max, "", "Run nothing else on the worker meanwhile."),
    "timeout": Option(parse_duration, int.__add__, "TIME", "Kill a command after 90s, 2h, 01:30:00.", "timeout_ms"),
    "grace": Option(_parse_grace, max, "TIME", "From the stop signal to SIGKILL (default 3s).", "grace_ms"),
    "stop_signal": Option(_parse_signal, _if_equal, "NAME", "The signal that asks a command to stop (default TERM)."),
    "preemptible": Option(_parse_switch, max, "", "Give way to higher priorities and other users, and run again."),
    "env": Option(_parse_env, _merge_envs, "NAME=VALUE", "Add this variable. May be repeated.", repeats=True),
    "keep_warm": Option(_parse_grace, max, "TIME", "", "keep_warm_ms"),  # A command leaves nothing to keep.
    "fresh": Option(_parse_switch, max, "", ""),  # Commands always are, so the flag is hidden.
    "grow_on_oom": Option(_parse_switch, max, "", "Out of GPU memory? Run again with a larger share."),
}


def parse_request(
    options: Mapping[str, object], spell: Callable[[str], str] = str, also: Sequence[str] = ()
) -> Request:
    """Check a task's options. `None` leaves one unset. Errors name each as `spell` does, and suggest `also`."""
    for name in options:
        if name not in OPTIONS:
            raise InputError(_unknown_option(name, [*OPTIONS, *also]))
    given = {name: value for name, value in options.items() if value is not None}
    fields = {OPTIONS[name].field or name: OPTIONS[name].parse(value, spell(name)) for name, value in given.items()}
    pin = fields.get("pin", ())
    gpus, fraction = fields.pop("gpus", (0 if "gpu_memory" in given else len(pin) or 1, 0))
    for name in ABOUT_GPUS:
        if given.get("gpus") == 0 and name in given:
            clash = as_written(spell(name), given[name])
            raise InputError(
                f"{as_written(spell('gpus'), 0)} asks for no GPU, so {clash} cannot apply. Remove one of them."
            )
    if pin and gpus > len(pin):
        asked = as_written(spell("gpus"), gpus)
        raise InputError(f"{asked}, but pin names only {plural(len(pin), 'GPU')}. Make them agree.")
    return Request(gpus, fraction, takes_fewer=isinstance(given.get("gpus"), str), **fields)


def merge_requests(first: Request, second: Request) -> Request:
    """Return one request that satisfies both, for steps that run one after the other in one task."""
    merged: dict[str, Any] = {"fraction": 0 if first.gpus or second.gpus else max(first.fraction, second.fraction)}
    for name, option in OPTIONS.items():
        field = option.field or name
        given = [getattr(each, field) for each in (first, second) if getattr(each, field) != getattr(Request(), field)]
        if given:
            merged[field] = value = option.merge(*given) if len(given) == 2 else given[0]
            if value is None or (name == "pin" and len(value) < merged.get("gpus", 1)):
                raise UnsatisfiableRequestError(
                    f"Two steps of one task disagree on {name}: one asks for {first.describe()}; the other "
                    f"for {second.describe()}. Run them as separate tasks, or make their options agree."
                )
    if not (first.timeout_ms and second.timeout_ms):
        merged["timeout_ms"] = 0  # One of them may take any time.
    merged["preemptible"] = first.preemptible and second.preemptible
    needs_exactly = any(each.gpus > 1 and not each.takes_fewer for each in (first, second))
    merged["takes_fewer"] = (first.takes_fewer or second.takes_fewer) and not needs_exactly
    return Request(**merged)


def _unknown_option(name: str, known: Sequence[str]) -> str:
    if name in ("retries", "priority", "workers"):
        return f"{name} is Dask's own option: pass it to client.submit() or client.map()."
    if name in ("replicas", "load_timeout"):
        return f"{name} is an option of gpulease.resident, which takes a class that loads its model in __init__."
    import difflib  # Late, for the sake of `gpulease submit`

    close = difflib.get_close_matches(name, known, n=1)
    remedy = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
    return f"There is no option {name!r}. {remedy}"


def parse_roles(size: object, roles: Mapping[Any, Any] | None, options: Mapping[str, Any]) -> tuple[Role, ...]:
    """Return the roles that `roles` describes, or else one of that `size`. `options` apply to all."""
    common = {"visible": None if roles is None else "own", **options}
    given = {"worker": size} if roles is None else roles
    parsed = tuple(_role(name, each, common) for name, each in given.items())
    total = sum(role.size for role in parsed)
    if size is not None and size != total:
        raise InputError(f"size={size!r}, but the roles add up to {total}. Leave size out.")
    if total > MOST_RANKS:
        raise InputError(f"A group may have {MOST_RANKS:,} ranks, not {total:,}.")
    if all(role.serves for role in parsed):
        raise InputError("Every role only serves, so the group would never end. Give one serves=False.")
    return parsed


def group_request(roles: Sequence[Role]) -> Request:
    """Return what the group asks for as a whole, beside what its ranks do."""
    timeouts = [role.request.timeout_ms for role in roles if not role.serves]
    preemptible = all(role.request.preemptible for role in roles)
    return Request(timeout_ms=max(timeouts) if all(timeouts) else 0, preemptible=preemptible)


def _role(name: object, given: object, common: Mapping[str, Any]) -> Role:
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"The role {name!r} needs a plain name, such as 'worker'.")
    own = dict(given) if isinstance(given, Mapping) else {"size": given}
    if own.get("gpus") == 0:  # What is said for all roles about their GPUs cannot apply to this one.
        common = {option: value for option, value in common.items() if option not in ABOUT_GPUS}
    options = {**common, **own}
    size = parse_count(options.pop("size", 1), "size", least=1)
    serves = options.pop("serves", name == "ps")
    visible = options.pop("visible")
    if visible not in (None, "own", "host") or not isinstance(serves, bool):
        raise InputError(f"The role {name}: visible must be 'own' or 'host', and serves True or False.")
    if options.get("pin") is not None and options.get("gpus") is None and options.get("gpu_memory") is None:
        options["gpus"] = 1  # The pins are those that the ranks share out among them.
    request = parse_request(options | {"fresh": True})
    if request.grow_on_oom:
        raise InputError("grow_on_oom does not work for a group. Ask for enough memory.")
    return Role(name, size, request, serves, visible or "")
