"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is instant."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from gpulease import __version__
from gpulease._core.errors import GPULeaseError

BAD_INPUT, INTERRUPTED = 2, 130

app = typer.Typer(
    help="Lease each shell command or Python task its own GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _value(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Gpus = Annotated[int | None, _value("--gpus", "N", "Use this many GPUs (default: all).")]
Devices = Annotated[str | None, _value("--devices", "0,2", "Use these GPUs, by index or UUID.")]
Simulate = Annotated[str | None, _value("--simulate", "SPEC", "Pretend GPUs: 4, or 2xA100:80GB,2xT4:16GB.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"gpulease {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    file: Annotated[str, typer.Argument(metavar="FILE", help="One shell command a line; - reads standard input.")],
    gpus: Gpus = None,
    devices: Devices = None,
    simulate: Simulate = None,
    gpus_per_task: Annotated[
        str | None, _value("--gpus-per-task", "N", "Whole GPUs (default 1), a fraction of one, or 0.")
    ] = None,
    gpu_memory: Annotated[
        str | None, _value("--gpu-memory", "SIZE", "A share of one GPU; with whole GPUs, their least size.")
    ] = None,
    pin: Annotated[str | None, _value("--pin", "GPUS", "These GPUs, by index or UUID.")] = None,
    host: Annotated[str | None, _value("--host", "NAME", "This host.")] = None,
    model: Annotated[str | None, _value("--model", "NAMES", "Part of the model's name: a100, or a100,h100.")] = None,
    cpus: Annotated[str | None, _value("--cpus", "N", "Cores for each command.")] = None,
    memory: Annotated[str | None, _value("--memory", "SIZE", "RAM for each command, which is killed past it.")] = None,
    timeout: Annotated[str | None, _value("--timeout", "TIME", "Kill a command after 90s, 2h, 01:30:00.")] = None,
    retries: Annotated[str | None, _value("--retries", "N", "Try a failed command again, up to N times.")] = None,
    priority: Annotated[str | None, _value("--priority", "N", "Higher runs first (default 0).")] = None,
    exclusive: Annotated[bool, typer.Option("--exclusive", help="Run nothing else on the worker meanwhile.")] = False,
    fresh: Annotated[bool, typer.Option("--fresh", hidden=True)] = False,  # Commands always are.
    grow_on_oom: Annotated[
        bool, typer.Option("--grow-on-oom", help="Out of GPU memory? Run again with a larger share.")
    ] = False,
    run_dir: Annotated[
        Path | None, _value("--run-dir", "DIR", "For logs and the journal (default: in gpulease-runs/).")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what already succeeded in the run folder.")] = False,
    as_json: Json = False,
) -> None:
    """Run a file of shell commands, each on GPUs of its own.

    A line such as "#gpulease --gpus-per-task 2 --timeout 1h" sets options for the lines that follow.
    Exits with 0 if all succeeded, 1 if some failed, 2 on bad input (nothing ran), 130 if interrupted.
    """
    from gpulease._cli.run import run_file

    flags = {
        "gpus": gpus_per_task,
        "gpu_memory": gpu_memory,
        "pin": pin,
        "host": host,
        "model": model,
        "cpus": cpus,
        "memory": memory,
        "timeout": timeout,
        "retries": retries,
        "priority": priority,
        "exclusive": exclusive,
        "fresh": fresh,
        "grow_on_oom": grow_on_oom,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    pool = {"gpus": gpus, "devices": devices, "simulate": simulate}
    raise typer.Exit(run_file(file, pool, given, run_dir, resume=resume, as_json=as_json))


@app.command()
def devices(gpus: Gpus = None, devices: Devices = None, simulate: Simulate = None, as_json: Json = False) -> None:
    """List the GPUs that this process may use, and why any other is left out."""
    from gpulease._cli.devices import show_devices
    from gpulease._core.settings import load_settings
    from gpulease._devices.discovery import discover

    show_devices(discover(load_settings(), gpus, devices, simulate), as_json=as_json)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(INTERRUPTED))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="gpulease")
    except GPULeaseError as error:
        from gpulease._cli.output import notify

        notify(f"Error: {error}", "bold red")
        sys.exit(BAD_INPUT)
