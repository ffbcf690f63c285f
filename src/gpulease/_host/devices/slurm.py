"""What Slurm's variables and commands say about jobs and nodes. A command that fails raises ClusterError."""

import os
import re
import subprocess
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import NamedTuple

from gpulease._model.errors import ClusterError, EndCause, InputError

# Frameworks read these to learn which rank they are.
RANK_VARIABLES = (
    r"SLURM_(NTASKS(_PER_\w+)?|NPROCS|PROCID|LOCALID|NODEID|GTIDS|TASKS_PER_NODE|STEP_NUM_TASKS|STEP_TASKS_PER_NODE)"
)
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SPECIAL_STEPS = 0xFFFFFFF0
_GPU_GRANTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_SHARDS_ON_NODE")
_MPS_GRANT = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
_TIMEOUT = 60
_USERS_FILTERS = ("SQUEUE_", "SINFO_", "SCANCEL_", "SCONTROL_")  # They would hide jobs from us, or change the output.
_SHARE_OF_NODES = re.compile(r" Nodes=(\S+) CPU_IDs=\S+ Mem=\d+ GRES(?:_IDX)?=(\S*)")
_GPU_INDICES = re.compile(r"(?:^|,)gpu\b[^(,]*\(IDX:([\d,-]+)\)")
_FOR_SRUN = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_WORKING_CLUSTER")
_MOST_STEPS_AT_ONCE = 16
_ALIVE = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING", "SIGNALING")


def job_id(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_ID", "")


def job_gpus(environ: Mapping[str, str]) -> str:
    return environ.get("SLURM_JOB_GPUS") or environ.get("SLURM_STEP_GPUS", "")


def is_job_without_mask(environ: Mapping[str, str]) -> bool:
    """Return whether this is a job that names no GPU. Without cgroups it sees all of its node's, its own or not."""
    return bool(job_id(environ)) and not any(map(environ.get, (*_GPU_GRANTS, _MPS_GRANT)))


def job_cpus(environ: Mapping[str, str]) -> int:
    """Return the job's cores on this node, or this task's if srun has started several. 0 outside a job."""
    own = _number(environ, "SLURM_CPUS_PER_TASK")
    all_tasks = _number(environ, "SLURM_CPUS_ON_NODE")
    return (own or all_tasks) if step_tasks(environ) > 1 else (all_tasks or own)


def job_node_count(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_JOB_NUM_NODES")


def as_in_component(environ: Mapping[str, str], part: int | None) -> dict[str, str]:
    """Return a heterogeneous job's variables with those of one component in place of the first one's."""
    if not part:
        return dict(environ)
    suffix = f"_HET_GROUP_{part}"
    shared = {name: value for name, value in environ.items() if f"{name}_HET_GROUP_0" not in environ}
    own = {name.removesuffix(suffix): value for name, value in environ.items() if name.endswith(suffix)}
    return shared | own | {"SLURM_JOB_ID": job_id(environ)}


def step_tasks(environ: Mapping[str, str]) -> int:
    """Return how many tasks srun has started with this one: 0 in a batch script, and in the shell of salloc."""
    return _number(environ, "SLURM_STEP_NUM_TASKS") if _number(environ, "SLURM_STEP_ID") < _SPECIAL_STEPS else 0


def is_started_by_slurm() -> bool:
    """Return whether no script is in between, so that Slurm's signals and its grace are this process's own."""
    return os.environ.get("SLURM_TASK_PID") == str(os.getpid())


def task_number(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_PROCID")


def job_memory(environ: Mapping[str, str]) -> int:
    return _number(environ, "SLURM_MEM_PER_NODE") << 20


def job_end_time(environ: Mapping[str, str]) -> float | None:
    """Return the job's end in Unix seconds, as it was at its start. Slurm sets it from 23.02 on."""
    return _number(environ, "SLURM_JOB_END_TIME") or None


def parse_time(text: object) -> int:
    """Return seconds, from Slurm's own forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. 0 is no limit."""
    if str(text).lower() in ("infinite", "unlimited"):
        return 0
    match = _TIME.fullmatch(str(text))
    if not match:
        raise InputError(f"walltime={text!r} is not a time that Slurm reads. Write it like '01:30:00'.")
    days, *parts = match.groups()
    numbers = [int(part) for part in parts if part]
    hours, minutes, seconds = [*numbers, 0, 0][:3] if days or len(numbers) == 3 else [0, *numbers, 0][:3]
    return ((int(days or 0) * 24 + hours) * 60 + minutes) * 60 + seconds


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "") if job_id(environ) else ""
    return int(text) if text.isdigit() else 0


class JobStatus(NamedTuple):
    is_alive: bool
    end: float | None  # In Unix seconds
    cause: EndCause  # Of that end

    @property
    def is_ending(self) -> bool:
        return not self.is_alive or self.cause is EndCause.PREEMPTED


class QueuedJob(NamedTuple):
    state: str
    partitions: str
    time_limit: str
    reason: str


class JobNode(NamedTuple):
    name: str
    gpus: tuple[int, ...]  # Slurm's numbers for those that the job has there
    part: int | None = None  # Which component of a heterogeneous job it belongs to

    @property
    def label(self) -> str:
        """The name of its worker. Two components may have the same node."""
        return f"{self.name}+{self.part}" if self.part else self.name


def call_slurm(
    command: list[str],
    script: str = "",
    patience: float = _TIMEOUT,
    *,
    env: Mapping[str, str] | None = None,
    may_fail: bool = False,
) -> str:
    """Run one of Slurm's commands, and return what it prints. With `may_fail`, its exit status is ignored."""
    env = _query_environment() if env is None else env
    try:
        done = subprocess.run(
            command, input=script, env=env, capture_output=True, text=True, errors="surrogateescape", timeout=patience
        )
    except OSError:
        raise ClusterError(f"There is no {command[0]} here. Run this where you submit Slurm jobs.") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} has not answered for {patience:g} s. Is Slurm running?") from None
    if done.returncode and not may_fail:
        what = "Slurm refused the job" if script else f"{command[0]} failed"
        raise ClusterError(f"{what}:\n{done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def _query_environment() -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_FILTERS)}
    if "SLURMD_NODENAME" in env:  # A job's number means a job of its own cluster.
        env.pop("SLURM_CLUSTERS", None)
    return env | {"SLURM_TIME_FORMAT": "%s"}


def on_cluster(cluster: str) -> list[str]:
    """Return the option that reaches another cluster. Without it, a job's number names a different job."""
    return [f"--clusters={cluster}"] if cluster else []


def step_on(job: str, node: JobNode) -> tuple[list[str], dict[str, str]]:
    """Return the start of a command that runs one process with all of the job's share of a node, and its variables."""
    command = ["srun", f"--jobid={job}", f"--nodelist={node.name}", "--nodes=1", "--ntasks=1", "--quiet"]
    command += ["--overlap", "--whole", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--job-name=gpulease"]
    command += [] if node.part is None else [f"--het-group={node.part}"]
    command += [_gpus_option(len(node.gpus))] if node.gpus else []
    # srun would take the job's tasks, cores and GPUs for each task as its own options.
    env = {name: value for name, value in _query_environment().items() if not name.startswith(("SLURM_", "SRUN_"))}
    return command, env | {name: value for name, value in _query_environment().items() if name in _FOR_SRUN}


def _gpus_option(gpus: int) -> str:
    """Return srun's option. On uneven nodes, Slurm 24.11 hangs with the first, and 22.05 refuses the second."""
    return f"--gpus={gpus}" if _major_version() < 23 else f"--gpus-per-node={gpus}"


@cache
def _major_version() -> int:
    found = re.search(r"(\d+)\.\d+", call_slurm(["scontrol", "--version"]))
    return int(found[1]) if found else 0


def queued_jobs(cluster: str) -> dict[str, QueuedJob]:
    """Return this user's jobs, by id. Slurm forgets a job some minutes after its end."""
    selection = [f"--user={os.getuid()}", *on_cluster(cluster)]
    rows = _squeue(selection, "JobID State Partition TimeLimit Reason", _TIMEOUT)
    return {job: QueuedJob(*fields) for job, *fields in rows}


def partition_states(cluster: str) -> list[tuple[str, str, str]]:
    """Return each partition's name and time limit, once for each state that its nodes are in."""
    listed = call_slurm(["sinfo", "--all", "--noheader", "--format=%R|%l|%t", *on_cluster(cluster)])
    return re.findall(r"(?m)^(.+)\|(.+)\|(.+)$", listed)


def error_log(job: str, cluster: str) -> str:
    """Return the path of a job's standard error."""
    record = call_slurm(["scontrol", *on_cluster(cluster), "show", "job", job])
    path = re.search(r"(?m)^ *StdErr=(.*?) *$", record)
    return path[1] if path else ""


def job_status(job: str, patience: float) -> JobStatus:
    """Return whether the job lives, when it ends, and why. A living one ends at its time limit, unless pre-empted."""
    rows = _squeue([f"--jobs={job}"], "JobID State EndTime PreemptTime Reason", patience)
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
    """Return the nodes of a running job, those of all its components if it is heterogeneous."""
    # Where PrivateData hides the nodes, it fails after printing all that we need.
    records = call_slurm(["scontrol", "--details", "--oneliner", "show", "job", job], may_fail=True).splitlines()
    if not any(record.startswith("JobId=") for record in records):
        return _nodes_by_trial(job)
    nodes = []
    for record in records:
        part = re.search(rf" HetJobId={re.escape(job)} HetJobOffset=(\d+)", record)
        if (part or record.startswith(f"JobId={job} ")) and " JobState=RUNNING " in record:
            for names, gres in _SHARE_OF_NODES.findall(record):
                gpus = tuple(index for ranges in _GPU_INDICES.findall(gres) for index in _expand(ranges))
                nodes += [JobNode(name, gpus, int(part[1]) if part else None) for name in node_names(names)]
    return nodes


def _nodes_by_trial(job: str) -> list[JobNode]:
    """Count each node's GPUs by trying steps, the only way where PrivateData crashes scontrol (Slurm 22.05)."""
    nodes = []
    for id, state, leader, part, names in _squeue([f"--jobs={job}"], "JobID State HetJobID HetJobOffset NodeList", 60):
        if job in (id, leader) and state == "RUNNING":
            nodes += [JobNode(name, (), int(part) if part.isdigit() else None) for name in node_names(names)]
    with ThreadPoolExecutor(_MOST_STEPS_AT_ONCE) as threads:
        return list(threads.map(partial(_with_most_gpus, job), nodes))


def _with_most_gpus(job: str, node: JobNode) -> JobNode:
    """Ask for steps with ever more GPUs, until Slurm refuses."""
    found = node
    with suppress(ClusterError):
        for number in count(1):
            listed = _variable_on(job, node, "SLURM_STEP_GPUS", _gpus_option(number), "--immediate=10")
            gpus = tuple(_expand(listed))
            if len(gpus) < number:
                break
            found = node._replace(gpus=gpus)
    return found


def _variable_on(job: str, node: JobNode, name: str, *options: str) -> str:
    command, env = step_on(job, node)
    return call_slurm([*command, *options, "printenv", name], env=env).strip()


def node_names(hostlist: str) -> list[str]:
    return call_slurm(["scontrol", "show", "hostnames", hostlist]).split() if "[" in hostlist else hostlist.split(",")


def own_node(environ: Mapping[str, str], nodes: Collection[JobNode]) -> JobNode | None:
    """Return the node that this process runs on, or None in the shell that salloc starts on a login node."""
    if "SLURMD_NODENAME" in environ:
        names = [environ["SLURMD_NODENAME"]]
    else:  # It may have come by ssh.
        names = [*call_slurm(["scontrol", "show", "aliases"]).split(), os.uname().nodename.partition(".")[0]]
    return next((node for node in nodes if node.name in names), None)


def node_address(name: str) -> str:
    address = re.search(r"\bNodeAddr=(\S+)", call_slurm(["scontrol", "--oneliner", "show", "node", name]))
    return address[1] if address else name


def address_seen_from(job: str, node: JobNode) -> str:
    """Return this host's address, as that node sees it. This takes a step, but works under PrivateData."""
    return _variable_on(job, node, "SLURM_LAUNCH_NODE_IPADDR")


def hands_out_gpus(node: str = "", cluster: str = "") -> bool:
    """Return whether Slurm knows of GPUs on this node, or on any. At some sites, a job has all those of its nodes."""
    command = ["sinfo", "--all", "--noheader", "--format=%G", *([f"--nodes={node}"] if node else [])]
    listed = call_slurm([*command, *on_cluster(cluster)])
    if not re.sub(r"(?m)^CLUSTER: .*", "", listed).strip():
        raise ClusterError("sinfo shows no node.")
    return bool(re.search(r"(?m)(^|,)gpu\b", listed))


def is_login_node() -> bool:
    """Return whether Slurm answers here. Ask only on a host that has no GPU."""
    try:
        return bool(call_slurm(["sinfo", "--all", "--noheader", "--format=%P"], patience=10).strip())
    except ClusterError:
        return False


def _squeue(selection: list[str], fields: str, patience: float) -> list[list[str]]:
    """Return squeue's rows. Only the last field may hold any text."""
    names = fields.split()
    columns = ",".join(f"{name}:|" for name in names)
    command = ["squeue", "--all", "--noheader", "--states=all", *selection, f"--Format={columns}"]
    output = call_slurm(command, "", patience)
    rows = (line.removesuffix("|").split("|", len(names) - 1) for line in output.splitlines())
    return [row for row in rows if len(row) == len(names)]


def _expand(ranges: str) -> list[int]:
    bounds = (part.split("-") for part in ranges.split(","))
    return [index for each in bounds for index in range(int(each[0]), int(each[-1]) + 1)]
