"""From the flags of a command to the task that runs it."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gpulease._dask.tasks.group import group_task
from gpulease._dask.tasks.task import Task
from gpulease._host.calls.launchers import as_option, gpus_needed, says_how_many
from gpulease._host.child.shell import ShellCommand
from gpulease._host.files.shipment import plan_shipment
from gpulease._jobs.plan.flags import NO_RESOURCES, override, read_values, spell
from gpulease._ledger.records import Demand
from gpulease._model.options import parse_request
from gpulease._model.request import ALL
from gpulease._model.units import parse_count

if TYPE_CHECKING:
    from gpulease._jobs.plan.plan import Shell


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
        self._by_gpus: dict[str, CommandOptions] = {}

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

    def for_command(
        self, text: str, shell: Shell | None = None, *, mask_size: int | None = None, default: int | None = None
    ) -> CommandOptions:
        """With the GPUs that its mask, its launchers or its inner scripts name. `default` is that of `#SBATCH`."""
        folder, variables = (shell and shell.folder) or os.getcwd(), shell.env if shell else {}
        variables = {**dict(self.request.env), **variables} if self.request.env else variables
        needed = 0 if mask_size == 0 else gpus_needed(text, self.flags, folder, variables, mask_size or 0)
        if default is not None and mask_size is None and needed in (0, ALL) and not says_how_many(self.flags):
            return self.with_gpus(default)
        return self._with(as_option(needed)) if needed > (mask_size or 1) else self.with_gpus(mask_size)

    def with_gpus(self, count: int | None) -> CommandOptions:
        """For a job whose own mask names that many. A share is one GPU too, and ranks have a count each."""
        if count is None or self.request.gpu_count in (0, count) or "ranks" in self.flags:
            return self
        return self._with(str(count))

    def _with(self, gpus: str) -> CommandOptions:
        if gpus not in self._by_gpus:
            self._by_gpus[gpus] = CommandOptions(override(self.flags, {"gpus": gpus}))
        return self._by_gpus[gpus]
