"""What Slurm's own commands say about jobs and nodes. Each raises ClusterError if Slurm cannot be asked."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from typing import NamedTuple

from gpulease._model.errors import ClusterError
from gpulease._model.job_end import EndCause

_PATIENCE = 60
_USERS_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")  # They would hide jobs from us, or change the output.
_SHARE_OF_NODES = re.compile(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\d+ GRES(?:_IDX)?=(\S*)")
_GPU_INDICES = re.compile(r"(?:^|,)gpu\b[^(,]*\(IDX:([\d,-]+)\)")
_ALIVE = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")


class JobStatus(NamedTuple):
    is_alive: bool
    end: float | None  # In Unix seconds
    cause: EndCause  # Of that end

    @property
    def is_ending(self) -> bool:
        return not self.is_alive or self.cause is EndCause.PREEMPTED


class JobNode(NamedTuple):
    name: str
    gpus: tuple[int, ...]  # Slurm's numbers for those that the job has there


def call_slurm(command: list[str], script: str = "", patience: float = _PATIENCE) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_FILTERS)}
    env["SLURM_TIME_FORMAT"] = "%s"
    try:
        done = subprocess.run(
            command,
            input=script,
            env=os.environ if script else env,  # A job inherits its submitter's variables.
            capture_output=True,
            text=True,
            errors="surrogateescape",
            timeout=patience,
        )
    except OSError:
        raise ClusterError(f"There is no {command[0]} here. Run this where you submit Slurm jobs.") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} has not answered for {patience:g} s. Is Slurm running?") from None
    if done.returncode:
        what = "Slurm refused the job" if script else f"{command[0]} failed"
        raise ClusterError(f"{what}:\n{done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def job_states() -> dict[str, tuple[str, str]]:
    """State and reason of this user's jobs, by id. Slurm forgets a job some minutes after its end."""
    rows = _squeue(f"--user={os.getuid()}", "JobID State Reason", _PATIENCE)
    return {job: (state, reason) for job, state, reason in rows}


def job_status(job: str, patience: float) -> JobStatus:
    rows = _squeue(f"--jobs={job}", "JobID State EndTime PreemptTime Reason", patience)
    for id, state, end, preempted, reason in rows:
        if id == job:  # An array's id lists all its jobs.
            is_alive = state in _ALIVE
            cause = EndCause.CANCELLED
            if preempted.isdigit() or state == "PREEMPTED":
                cause = EndCause.PREEMPTED
            elif is_alive or reason == "TimeLimit" or state == "TIMEOUT":
                cause = EndCause.TIME_LIMIT
            return JobStatus(is_alive, int(end) if end.isdigit() else None, cause)
    raise ClusterError(f"Slurm knows no job {job}.")


def job_nodes(job: str) -> list[JobNode]:
    """Empty unless it is running."""
    records = call_slurm(["scontrol", "--details", "--oneliner", "show", "job", job]).splitlines()
    running = (each for each in records if each.startswith(f"JobId={job} ") and " JobState=RUNNING " in each)
    return [
        JobNode(name, tuple(index for ranges in _GPU_INDICES.findall(gres) for index in _expand(ranges)))
        for names, gres in _SHARE_OF_NODES.findall(next(running, ""))
        for name in node_names(names)
    ]


def node_names(hostlist: str) -> list[str]:
    return call_slurm(["scontrol", "show", "hostnames", hostlist]).split() if "[" in hostlist else hostlist.split(",")


def own_node(environ: Mapping[str, str], nodes: Collection[JobNode]) -> JobNode | None:
    """The one that this process runs on. None in the shell that salloc starts on a login node."""
    if "SLURMD_NODENAME" in environ:
        names = [environ["SLURMD_NODENAME"]]
    else:  # It may have come by ssh.
        names = [*call_slurm(["scontrol", "show", "aliases"]).split(), os.uname().nodename.partition(".")[0]]
    return next((node for node in nodes if node.name in names), None)


def node_address(name: str) -> str:
    address = re.search(r"\bNodeAddr=(\S+)", call_slurm(["scontrol", "--oneliner", "show", "node", name]))
    return address[1] if address else name


def hands_out_gpus(node: str = "") -> bool:
    """Whether Slurm knows of GPUs on this node, or on any. At some sites, a job has all those of its nodes."""
    command = ["sinfo", "--all", "--noheader", "--format=%G", *([f"--nodes={node}"] if node else [])]
    listed = call_slurm(command)
    if not listed.strip():
        raise ClusterError("sinfo shows no node.")
    return bool(re.search(r"(?m)(^|,)gpu\b", listed))


def is_login_node() -> bool:
    """For a host that has no GPU."""
    try:
        return bool(call_slurm(["sinfo", "--all", "--noheader", "--format=%P"], patience=10).strip())
    except ClusterError:
        return False


def _squeue(selection: str, fields: str, patience: float) -> list[list[str]]:
    """Only the last field may hold any text."""
    names = fields.split()
    columns = ",".join(f"{name}:|" for name in names)
    output = call_slurm(
        ["squeue", "--all", "--noheader", "--states=all", selection, f"--Format={columns}"], "", patience
    )
    rows = (line.removesuffix("|").split("|", len(names) - 1) for line in output.splitlines())
    return [row for row in rows if len(row) == len(names)]


def _expand(ranges: str) -> list[int]:
    bounds = (part.split("-") for part in ranges.split(","))
    return [index for each in bounds for index in range(int(each[0]), int(each[-1]) + 1)]
