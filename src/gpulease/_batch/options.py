"""From the flags of a command to the task that runs it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

from gpulease._batch.flags import NO_RESOURCES, override, read_values, spell
from gpulease._child.shell import ShellCommand
from gpulease._files.shipment import plan_shipment
from gpulease._ledger.records import Demand
from gpulease._model.options import parse_request
from gpulease._model.units import parse_count
from gpulease._tasks.group import group_task
from gpulease._tasks.task import Task


class CommandOptions:
    def __init__(self, flags: Mapping[str, object], line: int = 0, folder: str = "") -> None:
        """`flags` holds text as typed, by the name of the Python option. `line` is the one that set them."""
        self.flags, self.line = flags, line
        self.retries, self.priority, values = read_values(flags)
        self.shipment = plan_shipment(values.pop("inputs", ()), values.pop("outputs", ()), folder or os.getcwd())
        ranks = values.pop("ranks", None)
        self.request = parse_request(values, spell)  # First here, so that errors name the flags.
        self.task: Task[..., Any] = Task(ShellCommand.__call__, values, is_command=True)
        if ranks is not None:
            self.task = group_task(self.task, parse_count(ranks, "--ranks", least=1), None, {})
        env = self.request.env
        self.env_digest = hashlib.sha256(json.dumps(env).encode()).hexdigest()[:16] if env else ""
        ignored = (*NO_RESOURCES, "inputs", "outputs")
        self.resources: Hashable = repr(sorted(each for each in flags.items() if each[0] not in ignored))
        self._by_count: dict[int, CommandOptions] = {}

    @property
    def demand(self) -> Demand:
        return Demand(self.task._request, roles=self.task._roles)

    @property
    def moves_files(self) -> bool:
        return bool(self.shipment.inputs or self.shipment.outputs)

    @cached_property
    def light(self) -> CommandOptions:
        """For a line such as `echo` or `mv`."""
        kept = {name: value for name, value in self.flags.items() if name in (*NO_RESOURCES, "host")}
        return CommandOptions(kept | {"gpus": "0"})

    def with_gpus(self, count: int | None) -> CommandOptions:
        """For a job whose own mask names that many. A share is one GPU too, and ranks have a count each."""
        if count is None or self.request.gpu_count in (0, count) or "ranks" in self.flags:
            return self
        if count not in self._by_count:
            self._by_count[count] = CommandOptions(override(self.flags, {"gpus": str(count)}))
        return self._by_count[count]
