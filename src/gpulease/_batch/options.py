"""The options of one command of a batch, as flags: on the command line, or on a `#gpulease` line."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from gpulease._core.errors import InputError
from gpulease._core.request import ABOUT_GPUS, MOST_COUNT, OPTIONS, parse_count
from gpulease._files.shipment import Shipment, plan_shipment
from gpulease._runner.shell import ShellJob
from gpulease._tasks.group import group_task
from gpulease._tasks.task import Task

_SWITCHES = ("exclusive", "fresh", "grow_on_oom")
_PATHS = ("inputs", "outputs")
_NUMBERS = ("gpus", "cpus", "ranks", "retries", "priority")
_FLAGS = {name: f"--{name.replace('_', '-')}" for name in (*OPTIONS, *_PATHS, "ranks", "retries", "priority")} | {
    "gpus": "--gpus-per-task"
}


class CommandOptions(NamedTuple):
    task: Task[..., Any]  # Runs a `ShellJob`
    retries: int
    priority: int
    shipment: Shipment


def check_flags(flags: Mapping[str, object]) -> CommandOptions:
    """`flags` holds text as typed, by the name of the Python option."""
    values = {name: _number(value) if name in _NUMBERS else value for name, value in flags.items()}
    if isinstance(models := values.get("model"), str):
        values["model"] = models.split(",")
    retries, priority = values.pop("retries", 0), values.pop("priority", 0)
    inputs, outputs = (_paths(values.pop(name, ())) for name in _PATHS)
    try:
        ranks = values.pop("ranks", None)
        task: Task[..., Any] = Task(ShellJob.__call__, values, is_command=True)
        if ranks is not None:
            task = group_task(task, parse_count(ranks, "ranks", least=1), None, {})
        return CommandOptions(
            task,
            parse_count(retries, "retries"),
            parse_count(priority, "priority", least=-MOST_COUNT),
            plan_shipment(inputs, outputs, os.getcwd()),
        )
    except InputError as error:
        spelled = re.sub(rf"\b({'|'.join(_FLAGS)})=", lambda match: f"{_FLAGS[match[1]]} ", str(error))
        raise InputError(spelled) from None


def override(flags: Mapping[str, object], directive: Mapping[str, object]) -> dict[str, object]:
    """What the command line says about GPUs cannot apply to commands that have none."""
    dropped = ABOUT_GPUS if _number(directive.get("gpus")) == 0 else ()
    return {name: value for name, value in flags.items() if name not in dropped} | dict(directive)


def parse_directive(text: str) -> dict[str, object]:
    """The flags on a `#gpulease` line."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name, flag in _FLAGS.items():
        if name in _PATHS:
            parser.add_argument(flag, dest=name, action="extend", nargs="+")
        else:
            parser.add_argument(
                flag, dest=name, action=argparse.BooleanOptionalAction if name in _SWITCHES else "store"
            )
    try:
        words = shlex.split(text, comments=True)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    flags, unknown = parser.parse_known_args(words)
    if unknown:
        raise InputError(f"{unknown[0]!r} is not an option of a command. These are: {', '.join(_FLAGS.values())}.")
    return vars(flags)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.")


def _paths(lists: Any) -> list[str]:
    return [path for text in lists for path in text.split(",")]


def _number(value: object) -> object:
    for convert in (int, float):
        with suppress(ValueError):
            return convert(str(value))
    return value
