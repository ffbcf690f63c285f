"""Making a plain `srun` inside a job run its command on that job's lease."""

import os
import re
from collections.abc import Mapping

_SHIMS = os.path.join(os.path.dirname(__file__), "bin")


def path_with_srun(command: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Not for every job: libraries take an `srun` on the PATH for a sign of Slurm."""
    if "SLURM_JOB_ID" in environ or "SLURM_SUBMIT_DIR" in environ or re.search(r"\bsrun\b", command):
        return {"PATH": os.pathsep.join([_SHIMS, environ.get("PATH", os.defpath)])}
    return {}
