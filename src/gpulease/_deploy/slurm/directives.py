"""A user's own options for sbatch, and how they go together with ours."""

import argparse
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from gpulease._model.errors import InputError
from gpulease._model.units import parse_count, plural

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


class JobOptions(NamedTuple):
    gpus: int
    gpu_gres: str  # Our request for them, unless the user has made their own
    other_gres: list[str]
    time: str | None
    replaced: list[str]  # Those of dask-jobqueue's directives that Slurm refuses beside the user's

    def directives(self, *, site_has_gres: bool) -> list[str]:
        """They come last, and of two --gres the last wins."""
        gres = [self.gpu_gres, *self.other_gres] if self.gpu_gres and site_has_gres else self.other_gres
        directives = [f"--gres={','.join(gres)}"] if gres else []
        if self.gpu_gres and not site_has_gres:
            directives.append("--exclusive")  # Or two jobs would take the same GPUs.
        return directives


def as_directive(typed: str) -> str:
    """The shell has removed the quotes of --sbatch=--comment='a b'."""
    if re.search(r"[\n\r]", typed) or not typed.startswith("-"):
        raise InputError(f"--sbatch {typed!r} is not an option of sbatch. Write it like --sbatch=--qos=long.")
    option = _ONE_OPTION.fullmatch(typed)
    if option and re.search(r"""[\s#"'\\]""", option[2]):
        escaped = option[2].replace("\\", "\\\\").replace('"', '\\"')
        return f'{option[1]}="{escaped}"'
    return typed


def read_directives(directives: Sequence[str], gpus: object, gpu_type: str | None) -> JobOptions:
    """A count among the directives replaces the default of one GPU."""
    words = []
    for directive in directives:
        try:
            words += shlex.split(directive)
        except ValueError as error:
            raise InputError(f"{_WHERE}: {directive!r} cannot be read: {error}.") from None
    try:
        own = _PARSER.parse_known_args(words)[0]
    except argparse.ArgumentError as error:
        raise InputError(f"{_WHERE}: {error}.") from None
    if own.unfit or set(own.size) - {"1", "1-1"}:
        raise InputError(
            f"{_WHERE}: each job is one worker on one node. For more, raise --jobs (scale in Python), or start "
            "gpulease inside an allocation of several nodes."
        )
    count = parse_count(gpus, "gpus")
    if own.gpus:
        asked = own.gpus.rpartition(":")[2]
        if gpu_type or not asked.isdecimal() or count not in (1, int(asked)):
            raise InputError(
                f"{_WHERE} asks for the GPUs {own.gpus!r}. Give one count, and leave out gpus and gpu_type."
            )
        count = int(asked)
    gres = [each for text in own.gres for each in text.split(",")]
    own_gpus = [each for each in gres if each.partition(":")[0] == "gpu"]
    if own_gpus and sum(map(_count_of, own_gpus)) != count:
        raise InputError(
            f"{_WHERE} has --gres={','.join(own_gpus)}, and each job is to have {plural(count, 'GPU')}. "
            "Ask for GPUs with gpus= and gpu_type= (--gpus and --gpu-type)."
        )
    is_ours_needed = count and not (own.gpus or own_gpus or "none" in gres)
    ours = ":".join(filter(None, ["gpu", gpu_type, str(count)])) if is_ours_needed else ""
    replaced = [name for name, given in (("--mem=", own.memory), ("--cpus-per-task=", own.cpus_per_gpu)) if given]
    return JobOptions(count, ours, gres, own.time, replaced)


def _count_of(gres: str) -> int:
    last = gres.rpartition(":")[2]
    return int(last) if last.isdecimal() else 1
