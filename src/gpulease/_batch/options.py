"""From the flags of a command to the task that runs it."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpulease._batch.flags import spell, value_of
from gpulease._child.shell import ShellCommand
from gpulease._files.shipment import Shipment, plan_shipment
from gpulease._model.options import parse_request
from gpulease._model.units import MOST_COUNT, parse_count
from gpulease._tasks.group import group_task
from gpulease._tasks.task import Task


class CommandOptions(NamedTuple):
    task: Task[..., Any]  # Runs a `ShellCommand`
    retries: int
    priority: int
    shipment: Shipment
    env_digest: str


def check_flags(flags: Mapping[str, object]) -> CommandOptions:
    """`flags` holds text as typed, by the name of the Python option."""
    values = {name: value_of(name, typed) for name, typed in flags.items()}
    retries = parse_count(values.pop("retries", 0), "--retries")
    priority = parse_count(values.pop("priority", 0), "--priority", least=-MOST_COUNT)
    shipment = plan_shipment(values.pop("inputs", ()), values.pop("outputs", ()), os.getcwd())
    ranks = values.pop("ranks", None)
    env = parse_request(values, spell).env  # First here, so that errors name the flags.
    task: Task[..., Any] = Task(ShellCommand.__call__, values, is_command=True)
    if ranks is not None:
        task = group_task(task, parse_count(ranks, "--ranks", least=1), None, {})
    digest = hashlib.sha256(json.dumps(env).encode()).hexdigest()[:16] if env else ""
    return CommandOptions(task, retries, priority, shipment, digest)
