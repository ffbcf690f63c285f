"""A user's own options for sbatch, and how they go together with ours."""

import argparse
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpulease._model.errors import InputError
from gpulease._model.text import parse_count, plural

_WHERE = "--sbatch (job_extra_directives)"
_ONE_OPTION = re.compile(r"(--[\w-]+)=((?!.*\s-).*)", re.DOTALL)

_PARSER = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
_PARSER.add_argument("--gres", action="append", default=[])
_PARSER.add_argument("--gpus", "-G", "--gpus-per-node", "--gpus-per-task")
_PARSER.add_argument("--time", "-t")
_PARSER.add_argument("--nodes", "-N", "--ntasks", "-n", dest="size", action="append", default=[])
_PARSER.add_argument("--array", "-a", "--gpus-per-socket", "--wrap", dest="unfit")
_PARSER.add_argument("--mem-per-cpu", "--mem-per-gpu", dest="memory")
_PARSER.add_argument("--cpus-per-gpu")
_PARSER.add_argument("--mem")
_PARSER.add_argument("--export")
_PARSER.add_argument("--clusters", "--cluster", "-M", default="")
_PARSER.add_argument("--quiet", "-Q", "--wait", "-W", "--test-only", dest="hides_job", action="store_true")

# Those of sbatch's own variables that size a job become directives, where no option says otherwise.
_GPU_VARIABLES = ("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK")
_MEMORY_VARIABLES = {
    "SBATCH_MEM_PER_NODE": "--mem",
    "SBATCH_MEM_PER_CPU": "--mem-per-cpu",
    "SBATCH_MEM_PER_GPU": "--mem-per-gpu",
}
NOT_FOR_SBATCH = {  # They would change a job's size or number, beside whatever its options say.
    *_GPU_VARIABLES,
    *_MEMORY_VARIABLES,
    *("SBATCH_GRES", "SBATCH_CPUS_PER_GPU", "SBATCH_GPUS_PER_SOCKET", "SBATCH_ARRAY_INX", "SBATCH_WAIT"),
}


class JobOptions(NamedTuple):
    gpus: int
    gpu_gres: str  # Our request for them, unless the user has made their own
    other_gres: list[str]
    time: str | None
    replaced: list[str]  # Those of dask-jobqueue's directives that Slurm refuses beside the user's
    clusters: str

    def directives(self, *, site_has_gres: bool) -> list[str]:
        """Return our directives. They come last, and of two --gres the last wins."""
        gres = [self.gpu_gres, *self.other_gres] if self.gpu_gres and site_has_gres else self.other_gres
        directives = [f"--gres={','.join(gres)}"] if gres else []
        if self.gpu_gres and not site_has_gres:
            directives.append("--exclusive")  # Or two jobs would take the same GPUs.
        return directives


def as_directive(typed: str) -> str:
    """Return an option as a directive, with the quotes that the shell has removed from --sbatch=--comment='a b'."""
    if re.search(r"[\n\r]", typed) or not typed.startswith("-"):
        raise InputError(f"--sbatch {typed!r} is not an option of sbatch. Write it like --sbatch=--qos=long.")
    option = _ONE_OPTION.fullmatch(typed)
    if option and re.search(r"""[\s#"'\\]""", option[2]):
        return f"{option[1]}={quoted(option[2])}"
    return typed


def quoted(value: str) -> str:
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def as_arguments(directives: Sequence[str]) -> list[str]:
    """Return the options for sbatch's command line, where they win over its SBATCH_ variables.

    Each value is joined to its option, so that no stray word can be taken for the script.
    """
    options: list[str] = []
    for directive in directives:
        try:
            words = shlex.split(directive, comments=True)
        except ValueError as error:
            raise InputError(f"{_WHERE}: {directive!r} cannot be read: {error}.") from None
        for word in words:
            if word.startswith("-") and word.strip("-"):
                options.append(word)
            elif options and re.fullmatch(r"--[\w-]+|-\w", options[-1]):
                options[-1] += f"={word}" if options[-1].startswith("--") else word
            else:
                raise InputError(f"{_WHERE}: {word!r} is not an option of sbatch. Write it like --qos=long.")
    return options


def directives_of_variables(environ: Mapping[str, str], directives: Sequence[str], given: set[str]) -> list[str]:
    """Return the directives that follow from SBATCH_ variables, where `directives` and `given` arguments are silent."""
    own = _parse(directives)
    has_gpu_gres = any(_is_gpu(each) or each == "none" for each in _gres_in(own.gres))
    has_gpus = given & {"gpus", "gpu_type"} or own.gpus or has_gpu_gres
    gres = [] if own.gres else _gres_in([environ.get("SBATCH_GRES", "")])
    found = [f"--gres={each}" for each in gres if not (has_gpus and (_is_gpu(each) or each == "none"))]
    if not has_gpus and not any(map(_is_gpu, gres)):
        found += [f"--gpus-per-node={environ[name]}" for name in _GPU_VARIABLES if environ.get(name)][:1]
    if not (given & {"memory", "job_mem"} or own.memory or own.mem):
        found += [f"{option}={environ[name]}" for name, option in _MEMORY_VARIABLES.items() if environ.get(name)][:1]
    if not (given & {"cores", "job_cpu"} or own.cpus_per_gpu) and environ.get("SBATCH_CPUS_PER_GPU"):
        found.append(f"--cpus-per-gpu={environ['SBATCH_CPUS_PER_GPU']}")
    if not own.export and not environ.get("SBATCH_EXPORT", "ALL").upper().startswith("ALL"):
        found.append("--export=ALL")  # Or tasks would run without the user's PATH and variables.
    return found


def _parse(directives: Sequence[str]) -> argparse.Namespace:
    try:
        return _PARSER.parse_known_args(as_arguments(directives))[0]
    except argparse.ArgumentError as error:
        raise InputError(f"{_WHERE}: {error}.") from None


def read_directives(directives: Sequence[str], gpus: object, gpu_type: str | None) -> JobOptions:
    """Read the user's directives. A count among them replaces the default of one GPU, where `gpus` is None."""
    own = _parse(directives)
    if own.hides_job:
        raise InputError(f"{_WHERE}: leave out --quiet, --wait and --test-only. With them, no job can be followed.")
    if own.unfit or set(own.size) - {"1", "1-1"}:
        raise InputError(
            f"{_WHERE}: each job is one worker on one node. For more, raise --jobs (scale in Python), or start "
            "gpulease inside an allocation of several nodes."
        )
    gres = _gres_in(own.gres)
    own_gpus = list(filter(_is_gpu, gres))
    count = (sum(map(_count_of, own_gpus)) or 1) if gpus is None else parse_count(gpus, "gpus")
    if own.gpus:
        asked = own.gpus.rpartition(":")[2]
        if gpu_type or not asked.isdecimal() or count not in (1, int(asked)):
            raise InputError(
                f"{_WHERE} asks for the GPUs {own.gpus!r}. Give one count, and leave out gpus and gpu_type."
            )
        count = int(asked)
    noun = f"{gpu_type} GPU" if gpu_type else "GPU"
    has_other_type = gpu_type and any(gpu_type not in each.split(":") for each in own_gpus)
    if has_other_type or (own_gpus and sum(map(_count_of, own_gpus)) != count):
        raise InputError(
            f"{_WHERE} has --gres={','.join(own_gpus)}, and each job is to have {plural(count, noun)}. "
            "Ask for GPUs with gpus= and gpu_type= (--gpus and --gpu-type)."
        )
    is_ours_needed = count and not (own.gpus or own_gpus or "none" in gres)
    ours = ":".join(filter(None, ["gpu", gpu_type, str(count)])) if is_ours_needed else ""
    replaced = [name for name, given in (("--mem=", own.memory), ("--cpus-per-task=", own.cpus_per_gpu)) if given]
    return JobOptions(count, ours, gres, own.time, replaced, own.clusters)


def _gres_in(lists: Sequence[str]) -> list[str]:
    return [each for text in lists for each in text.split(",") if each]


def _is_gpu(gres: str) -> bool:
    return gres.partition(":")[0] == "gpu"


def _count_of(gres: str) -> int:
    last = gres.rpartition(":")[2]
    return int(last) if last.isdecimal() else 1
