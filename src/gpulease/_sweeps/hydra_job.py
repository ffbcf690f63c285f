"""One job of a Hydra multirun, under its lease."""

import os
import pickle
import sys
from typing import Any

from gpulease._child.caller import script_arguments
from gpulease._model.errors import InputError


def run(folder: str, path: list[str], arguments: list[str], packed: bytes, config: bytes) -> Any:
    """It is opened only here, where the script's own modules can be found as they were at its start."""
    from hydra.core.plugins import Plugins
    from hydra.core.singleton import Singleton
    from hydra.core.utils import JobStatus, run_job, setup_globals

    if not os.path.isdir(folder):
        raise InputError(f"{os.uname().nodename} has no {folder}. Start the multirun in a folder that all hosts share.")
    os.chdir(folder)
    sys.path[:0] = [entry for entry in path if entry not in sys.path]
    state, context, function = pickle.loads(packed)
    Plugins.instance()  # First, or plugins would store their options again in the state that has them.
    Singleton.set_state(state)
    setup_globals()
    with script_arguments(arguments):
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
