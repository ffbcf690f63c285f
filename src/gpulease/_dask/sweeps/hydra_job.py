"""One job of a Hydra multirun, under its lease."""

import os
import pickle
from typing import Any

from gpulease._host.child.state import residents
from gpulease._model.errors import InputError


def run(folder: str, packed: bytes, config: bytes) -> Any:
    """It is opened only here, because the scheduler need not have Hydra."""
    from hydra.core.plugins import Plugins
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobStatus, run_job, setup_globals

    if not os.path.isdir(folder):
        raise InputError(f"{os.uname().nodename} has no {folder}. Start the multirun in a folder that all hosts share.")
    state, context, function = residents.runner.open(packed)
    Plugins.instance()  # First, or plugins would store their options again in the state that has them.
    Singleton.set_state(state)
    setup_globals()
    ended = run_job(
        hydra_context=context,
        task_function=function,
        config=pickle.loads(config),
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
    )
    if ended.status is JobStatus.FAILED:
        raise ended._return_value  # Or retries and grow_on_oom would take it for a success.
    return ended
