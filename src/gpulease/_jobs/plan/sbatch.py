"""The `#SBATCH` lines at the head of a script."""

import getpass
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from gpulease._host.calls.launchers import gpus_of_slurm, says_how_many
from gpulease._jobs.plan.plan import MOST_JOBS, CommandOptions, Job, Plan, Shell
from gpulease._jobs.plan.text import as_str, options_of_shebang, read_text, with_plain_line_ends
from gpulease._model.errors import InputError

_SHORT = {"a": "array", "G": "gpus", "J": "job-name", "o": "output", "e": "error", "N": "nodes"}
_READ = {*_SHORT.values(), "gres", "gpus-per-node"}
_HEAD = re.compile(rb"(?>[ \t]*+(?:#[^\n]*+)?\n)*+")
_INDICES = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?")


def read_sbatch(name: str, options: CommandOptions, arguments: Sequence[str]) -> Plan:
    with open(name, "rb") as file:
        return Sbatch(with_plain_line_ends(read_text(file, name), name), name).plan_whole(options, arguments)


class Sbatch:
    def __init__(self, source: bytes, name: str) -> None:
        """Read the lines. As with sbatch, they end at the first command."""
        self.source = source
        self.name = name
        self._id = time.time_ns() // 10**6
        self._options: dict[str, str] = {}
        self._lines: dict[str, int] = {}
        head = _HEAD.match(source + b"\n")
        for number, line in enumerate(as_str(head[0] if head else b"").splitlines(), 1):
            if re.match(r"#SBATCH\s", line):
                for option, value in self._options_on(number, line):
                    self._options[option] = value
                    self._lines[option] = number
        if not re.fullmatch(r"1(-\d+)?", self._options.get("nodes", "1")):
            remedy = "Hand it to sbatch, or start its program with gpulease's --ranks."
            raise self._error("nodes", f"This asks for several nodes, and a job runs on one. {remedy}")
        self._underscored = {name.replace("-", "_"): value for name, value in self._options.items()}
        self.is_array = "array" in self._options
        self.job_name = self._options.get("job-name", "")
        self.variables = {"SLURM_SUBMIT_DIR": os.getcwd()} if self._options else {}

    def __bool__(self) -> bool:
        return bool(self._options)

    def gpus(self, options: CommandOptions) -> int | None:
        """Return the number of GPUs, or None if the lines name none or the user's flags do."""
        return None if says_how_many(options.flags) else gpus_of_slurm(self._underscored)

    def plan_whole(self, options: CommandOptions, arguments: Sequence[str]) -> Plan:
        """Plan one job that runs all of the script, or one for each index of its array."""
        plan = Plan(self.name, is_script=True)
        indices, at_once = self._indices() if self.is_array else ([None], 0)
        # As under sbatch, it runs as it is now, whatever becomes of the file.
        set_up = f"__gl_script={shlex.quote(as_str(self.source))}; set -- {shlex.join(arguments)}"
        command = options_of_shebang(self.source) + 'eval "$__gl_script"'
        text = shlex.join(["bash", self.name, *arguments])
        count = self.gpus(options)
        options = options.for_command(text) if count is None else options.with_gpus(count)
        for index in indices:
            label = "" if index is None else f"task={index}"
            shown = text if index is None else f"SLURM_ARRAY_TASK_ID={index} {text}"
            job = Job(line=self._lines.get("array", 1), label=label, text=shown, command=command, options=options)
            job.params = () if index is None else (("task", str(index)),)
            job.set_up = set_up
            job.digest = options.env_digest
            job.shell = Shell(env=self._of_array(index, indices), script=self.name)
            if at_once:
                job.is_needed = False  # The next in line starts however this one ends.
                job.after = (plan.jobs[-at_once],) if len(plan.jobs) >= at_once else ()
                job.why = f"the array runs {at_once} at once"
            plan.add(job)
        plan.all_at_once = "the tasks of the array, each of which runs the whole script. %N in --array limits them."
        self.apply_to(plan, appends=False)
        return plan

    def apply_to(self, plan: Plan, *, appends: bool = True) -> None:
        """Give its jobs the variables and the output files."""
        plan.job_name = self.job_name
        if ignored := [name for name in self._options if name not in _READ]:
            flags = ", ".join(f"--{name}" if name[1:] else f"-{name}" for name in ignored)
            plan.note(self._lines[ignored[0]], f"these #SBATCH options are ignored: {flags}.")
        for job in plan.jobs:
            job.shell = job.shell._replace(env={**self.variables, **job.shell.env})
            index = job.shell.env.get("SLURM_ARRAY_TASK_ID") if self.is_array else None
            own = self.shell_variables(index, job.options.request.gpu_count)
            job.set_up = "".join(f"{name}={shlex.quote(value)}; " for name, value in own.items()) + job.set_up
            if "SLURM_JOB_ID" in own and index is None:  # A resumed run has another, and so other folders.
                job.digest = f"{job.digest}{self._id}"
            output, error = (self._copy_to(name, index, appends=appends) for name in ("output", "error"))
            redirections = f"> >({output})" * bool(output) + (f" 2> >({error} >&3)" if error else " 2>&1")
            if output or error:  # The log still gets both. The subshell keeps a `wait` from waiting for tee.
                job.command = f"exec 3>&2 {redirections} 3>&-; ( {job.command}\n)"

    def shell_variables(self, index: str | None = None, gpus: int = 0) -> dict[str, str]:
        """Return the Slurm variables that the script uses. If exported, they would make libraries look for a job."""
        values = {
            "SLURM_JOB_ID": self._id_of(index),
            "SLURM_JOBID": self._id_of(index),
            "SLURM_JOB_NAME": self.job_name or os.path.basename(self.name),
            "SLURM_CPUS_PER_TASK": self._underscored.get("cpus_per_task") or self._options.get("c") or "1",
            "SLURM_GPUS_ON_NODE": str(gpus or gpus_of_slurm(self._underscored) or 1),
            "SLURM_NNODES": "1",
            "SLURM_JOB_NUM_NODES": "1",
        }
        used = {name: value for name, value in values.items() if self and name.encode() in self.source}
        return {name: value for name, value in used.items() if index is not None or name not in os.environ}

    def _id_of(self, index: str | None) -> str:
        return f"{self._id}{index or ''}"

    def _options_on(self, number: int, line: str) -> Iterator[tuple[str, str]]:
        try:
            words = shlex.split(re.sub(r"\s#.*", "", line))[1:]
        except ValueError as error:
            raise InputError(f"{self.name}, line {number}: {error}.") from None
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if word.startswith("--"):
                name, _, value = word[2:].partition("=")
            elif word.startswith("-") and word[1:]:
                name = _SHORT.get(word[1], word[1])
                value = word[2:].removeprefix("=")
            else:
                continue
            yield name, value or ("" if following.startswith("-") else following)

    def _indices(self) -> tuple[Sequence[int | None], int]:
        """Return the array's indices, and how many may run at once: 0 for any number."""
        listed, percent, limit = self._options["array"].strip("[]").partition("%")
        parts = [_INDICES.fullmatch(each) for each in listed.strip("[]").split(",")]
        ranges = [range(int(each[1]), int(each[2] or each[1]) + 1, int(each[3] or 1)) for each in parts if each]
        if len(ranges) < len(parts) or not all(ranges) or (percent and not re.fullmatch(r"[0-9]{1,9}", limit)):
            raise self._error("array", "Cannot read this --array. Write it as 0-7, 1,4,9, 0-20:5 or 0-99%4.")
        if sum(map(len, ranges)) > MOST_JOBS:
            raise self._error("array", f"A run may have {MOST_JOBS:,} jobs. Split this array.")
        self._step = ranges[0].step
        return sorted({index for each in ranges for index in each}), int(limit or 0)

    def _of_array(self, index: int | None, indices: Sequence[int | None]) -> dict[str, str]:
        if index is None:
            return {}
        values = {"JOB_ID": self._id, "TASK_ID": index, "TASK_COUNT": len(indices), "TASK_STEP": self._step}
        ends = {"TASK_MIN": indices[0], "TASK_MAX": indices[-1]}
        return {f"SLURM_ARRAY_{name}": str(value) for name, value in (values | ends).items()}

    def _copy_to(self, option: str, index: str | None, *, appends: bool) -> str:
        """Return the command that writes a stream to the file that this option names."""
        pattern = self._options.get(option)
        if not pattern:
            return ""
        own_id = self._id_of(index)
        values = {"A": str(self._id), "a": index or "0", "j": own_id, "J": own_id, "N": os.uname().nodename, "%": "%"}
        values["x"] = self.job_name or os.path.basename(self.name)
        with suppress(OSError, KeyError):
            values["u"] = getpass.getuser()
        name = re.sub(r"%(\d?)(.)", lambda found: values.get(found[2], found[0]).zfill(int(found[1] or 0)), pattern)
        path = os.path.abspath(name)
        is_shared = appends or (index is not None and not re.search(r"%\d?[ajJ]", pattern))
        is_shared |= self._options.get("output") == self._options.get("error")
        tee = f"tee {'-a ' if is_shared else ''}{shlex.quote(path)}"
        # It must outlive a stop signal, to pass on the job's last words.
        return f"trap '' TERM INT USR1 USR2; mkdir -p {shlex.quote(os.path.dirname(path))}; exec {tee}"

    def _error(self, option: str, message: str) -> InputError:
        return InputError(f"{self.name}, line {self._lines[option]}: {message}")
