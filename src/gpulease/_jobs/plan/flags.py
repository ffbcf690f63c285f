"""The options of one command of a batch, as flags: on the command line, or on a `#gpulease` line."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from gpulease._model.options import ABOUT_GPUS, OPTIONS
from gpulease._model.units import MOST_COUNT, parse_count


class Flag(NamedTuple):
    metavar: str  # Empty for a switch
    help: str
    repeats: bool = False


FLAGS = {name: Flag(option.metavar, option.help, option.repeats) for name, option in OPTIONS.items()} | {
    "ranks": Flag("N", "Start each command N times together, as torchrun does."),
    "retries": Flag("N", "Try a failed command again, up to N times."),
    "priority": Flag("N", "Higher runs first (default 0)."),
    "inputs": Flag("PATHS", "Send these files and folders, and run in a scratch folder.", repeats=True),
    "outputs": Flag("PATHS", "Bring these files and folders back.", repeats=True),
}
NEED_A_CLUSTER = ("ranks", "inputs", "outputs", "exclusive", "grow_on_oom")  # So `exec` has none of them.
NO_RESOURCES = ("env", "priority", "retries", "timeout", "grace", "stop_signal")  # They do not decide where it fits.


def spell(name: str) -> str:
    return "--gpus-per-task" if name == "gpus" else f"--{name.replace('_', '-')}"


def value_of(name: str, typed: Any) -> Any:
    """As Python would be given it."""
    if FLAGS[name].metavar == "N":
        for convert in (int, float, _ratio):
            with suppress(ValueError, ZeroDivisionError):
                return convert(typed)
    if FLAGS[name].metavar == "PATHS":
        return [path for text in typed for path in text.split(",")]
    return typed.split(",") if FLAGS[name].metavar == "NAMES" else typed


def _ratio(text: str) -> float:
    above, below = map(int, text.split("/"))
    return above / below


def priority_in(flags: Mapping[str, Any], name: str = "--priority") -> int:
    return parse_count(value_of("priority", flags.get("priority", 0)), name, least=-MOST_COUNT)


def read_values(flags: Mapping[str, Any]) -> tuple[int, int, dict[str, Any]]:
    """The retries, the priority, and the other options as Python would be given them."""
    values = {name: value_of(name, typed) for name, typed in flags.items() if name != "priority"}
    return parse_count(values.pop("retries", 0), "--retries"), priority_in(flags), values


def override(flags: Mapping[str, Any], directive: Mapping[str, Any]) -> dict[str, object]:
    """What the command line says about GPUs cannot apply to commands that have none."""
    dropped = ABOUT_GPUS if value_of("gpus", directive.get("gpus", "")) == 0 else ()
    added = {
        name: [*(each for each in flags.get(name, ()) if each not in directive[name]), *directive[name]]
        for name in OPTIONS.keys() & directive
        if FLAGS[name].repeats
    }
    return {name: value for name, value in flags.items() if name not in dropped} | dict(directive) | added
