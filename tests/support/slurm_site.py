"""For the tests that run inside tests/slurm/sandbox."""

import os
import subprocess
from pathlib import Path

import pytest
from work import wait_for

IN_SANDBOX = [
    pytest.mark.slurm,
    pytest.mark.skipif("GPULEASE_TEST_SLURM" not in os.environ, reason="needs root and Slurm; see tests/slurm/sandbox"),
]


def jobs(states="PENDING,RUNNING"):
    command = ["squeue", "--all", "--noheader", "--format=%i", f"--states={states}"]
    return subprocess.check_output(command, text=True, env={"SLURM_CONF": os.environ["SLURM_CONF"]}).split()


def scontrol_jobs():
    return subprocess.check_output(["scontrol", "show", "jobs"], text=True)


def end_soon(job, seconds=5):
    subprocess.run(["scontrol", "update", f"JobId={job}", f"EndTime=now+{seconds}"], check=True)


def start_again():
    """The one job that is being requeued. Slurm would let it wait for two minutes, and keep a limit that was moved."""
    (job,) = wait_for(lambda: jobs("PENDING"))
    wait_for(lambda: job not in jobs("COMPLETING"))
    # Not at once: a node refuses a job that starts in the second in which its last credential was revoked.
    subprocess.run(["scontrol", "update", f"JobId={job}", "TimeLimit=10", "StartTime=now+2"], check=True)


class Batch:
    """A batch script that has been submitted."""

    def __init__(self, script, *options):
        command = ["sbatch", "--parsable", "--time=10", "--open-mode=append", *options]
        self.id = subprocess.check_output(command, input=f"#!/bin/bash\n{script}", text=True).strip()

    @property
    def output(self):
        path = Path(f"slurm-{self.id}.out")
        return path.read_text() if path.exists() else ""

    def wait(self):
        """Returns its output."""
        wait_for(lambda: self.id not in jobs("PENDING,RUNNING,COMPLETING"), 200)
        assert "Traceback" not in self.output, self.output
        return self.output
