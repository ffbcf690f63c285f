"""The flags that several commands have."""

import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

import typer

from gpulease._jobs.plan.flags import FLAGS, spell

Command = Callable[..., None]


def value(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Gpus = Annotated[int | None, value("--gpus", "N", "Use this many GPUs (default: all).")]
Devices = Annotated[str | None, value("--devices", "0,2", "Use these GPUs, by index or UUID.")]
Simulate = Annotated[str | None, value("--simulate", "SPEC", "Pretend GPUs: 4, or 2xA100:80GB,2xT4:16GB.")]
RunningCluster = Annotated[Path | None, value("--cluster-file", "FILE", "Use the running cluster that wrote this.")]
Require = Annotated[
    list[str] | None, value("--require", "NAME", "Join only if torch, tensorflow, jax or cupy can use the GPUs.")
]
Interface = Annotated[str | None, value("--interface", "NAME", "Use this network interface, such as ib0.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Params = Annotated[
    list[str] | None, value("--param", "NAME=VALUES", "Sweep a command over 0.1,0.01 or 1..3; may be repeated.")
]
Tables = Annotated[list[str] | None, value("--params", "FILE.csv", "Sweep a command over these rows.")]

_POOL = {
    "gpus": Gpus,
    "devices": Devices,
    "simulate": Simulate,
    "cluster_file": RunningCluster,
    "slurm": Annotated[
        bool | None, typer.Option("--slurm", help="Run in Slurm jobs, each with --gpus GPUs (default 1).")
    ],
    "jobs": Annotated[int | None, value("--jobs", "N", "Slurm: at most this many jobs at once (default 1).")],
    "partition": Annotated[str | None, value("--partition", "NAME", "Slurm: the partition.")],
    "account": Annotated[str | None, value("--account", "NAME", "Slurm: the account.")],
    "time": Annotated[str | None, value("--time", "TIME", "Slurm: each job's time limit (default 00:30:00).")],
    "gpu_type": Annotated[str | None, value("--gpu-type", "NAME", "Slurm: the type of GPU.")],
    "job_cpus": Annotated[int | None, value("--job-cpus", "N", "Slurm: cores of a job (default 4 a GPU).")],
    "job_memory": Annotated[str | None, value("--job-memory", "SIZE", "Slurm: RAM of a job (default 16GB a GPU).")],
    "module": Annotated[list[str] | None, value("--module", "NAME", "Slurm: load this module in each job.")],
    "sbatch": Annotated[
        list[str] | None,
        value("--sbatch", "OPTION", "Slurm: any other option, as --sbatch=--qos=long; may be repeated."),
    ],
    "require": Require,
    "interface": Interface,
}


def with_flags(
    *, pool: bool = False, task: bool = False, one_task: bool = False, hidden: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Typer reads a command's signature. There, its `**flags` become those of a pool, or of a task."""
    added: dict[str, Any] = {f"pool_{name}": annotation for name, annotation in _POOL.items()} if pool else {}
    for name, flag in FLAGS.items() if task or one_task else ():
        kind = list[str] if flag.repeats else str if flag.metavar else bool
        names = ["--gpus", spell(name)] if one_task and name == "gpus" else [spell(name)]
        option = typer.Option(*names, metavar=flag.metavar or None, help=flag.help, show_default=False)
        option.hidden = not flag.help or name in hidden
        added[f"task_{name}"] = Annotated[kind | None, option]

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        more = (Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=each) for name, each in added.items())
        parameters = [*list(signature.parameters.values())[:-1], *more]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def task_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    """Those that were given, by the name of the Python option."""
    return {name[5:]: each for name, each in flags.items() if name.startswith("task_") and each is not None}


def pool_flags(flags: Mapping[str, object]) -> dict[str, Any]:
    """Those that were given, without their first dashes."""
    given = {name[5:]: each for name, each in flags.items() if name.startswith("pool_") and each is not None}
    return {name.replace("_", "-"): str(each) if isinstance(each, Path) else each for name, each in given.items()}
