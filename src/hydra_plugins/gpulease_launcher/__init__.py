"""`hydra/launcher=gpulease`. Every Hydra program imports this at its start, so Dask is imported only on use."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from hydra_plugins.gpulease_launcher import _config  # noqa: F401


class GPULeaseLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from gpulease._dask.sweeps.multirun import Multirun

        self._multirun = Multirun(hydra_context, task_function, config, self._options)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)
