"""The commands and their flags. Each imports what it needs when it runs, so that `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from gpulease import __version__
from gpulease._cli.flags import (
    Devices,
    Gpus,
    Interface,
    Json,
    Params,
    Require,
    RunningCluster,
    Simulate,
    Tables,
    pool_flags,
    task_flags,
    value,
    with_flags,
)
from gpulease._cli.queue import commands
from gpulease._jobs.plan.flags import NEED_A_CLUSTER
from gpulease._model.errors import InputError

app = typer.Typer(
    help="Lease each shell command or Python task its own GPUs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


RunDir = Annotated[Path | None, value("--run-dir", "DIR", "Use that run (default: the one here, else your queue).")]
GpuName = Annotated[str, typer.Argument(metavar="GPU", help="An index, HOST:INDEX or a UUID.")]
OnHost = Annotated[str | None, value("--host", "NAME", "The GPU's host.")]
Threads = Annotated[int | None, value("--threads", "N", "How many ordinary Dask tasks run at once.")]
Listen = Annotated[str | None, value("--host", "ADDRESS", "Listen on this address.")]
_ENDS_IN_A_COMMAND = {"allow_interspersed_args": False}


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


class _WithArguments(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class.
            if type(error).__name__ == "NoSuchOption":
                ctx.fail(f"{error.format_message()}\nPut -- before a sweep's command, or before flags for a script.")  # type: ignore[attr-defined]
            raise


@app.command(cls=_WithArguments)
@with_flags(pool=True, task=True)
def run(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A shell script, or one command a line; - reads standard input.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="ARGUMENT", help="For the script. Put -- before any flags.", show_default=False),
    ] = None,
    params: Params = None,
    tables: Tables = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Print the jobs and their order, and start none. A script's set-up lines do run."
        ),
    ] = False,
    unordered: Annotated[
        bool, typer.Option("--unordered", help="Drop the order that a script implies. 'wait' still holds.")
    ] = False,
    detach: Annotated[
        bool, typer.Option("--detach", help="Hand the jobs to your lasting queue, and print their ids.")
    ] = False,
    run_dir: Annotated[
        Path | None, value("--run-dir", "DIR", "For logs and the journal (default: in gpulease-runs/).")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Skip what already succeeded, and keep the earlier flags.")
    ] = False,
    as_json: Json = False,
    **flags: object,
) -> None:
    """Run the jobs of a shell script, a list of commands or a sweep, each on GPUs of its own.

    \b
    gpulease run sweep.sh
    gpulease run --param lr=0.1,0.01 --param seed=1..3 -- python train.py --lr {lr} --seed {seed}

    A line such as "#gpulease --gpus-per-task 2 --timeout 1h" sets options for the lines that follow.
    Exits with 0 if all succeeded, 1 if some failed, 2 on bad input (no job ran), 130 if interrupted, and 75 if
    its own Slurm job ran out of time or was pre-empted.
    """
    from gpulease._cli.run import Source, detach_source, run_source
    from gpulease._cli.srun_tasks import once_for_all_tasks
    from gpulease._jobs.plan.kept import RunFlags
    from gpulease._jobs.run.folder import DEFAULT_PARENT

    source = Source([file, *(arguments or ())], params or (), tables or ())
    if source.is_sweep and "--" in sys.argv and len(source.words) > len(sys.argv) - sys.argv.index("--") - 1:
        raise InputError(f"{file!r} stands before the --. Separate a parameter's values with commas: lr=0.1,0.01.")
    words = source.words if source.is_sweep else source.words[1:]
    given = RunFlags(task_flags(flags), pool_flags(flags), list(words), unordered)
    if detach and (resume or run_dir):
        raise InputError(
            "With --detach the queue keeps the logs and results. Leave out --resume and --run-dir; "
            "`gpulease retry --failed` runs its failed jobs again."
        )
    with once_for_all_tasks(run_dir or DEFAULT_PARENT) as is_ours:
        if is_ours and detach and not dry_run:
            raise typer.Exit(detach_source(source, given, as_json=as_json))
        if is_ours:
            raise typer.Exit(run_source(source, given, run_dir, resume=resume, dry_run=dry_run, as_json=as_json))


@app.command("exec", context_settings=_ENDS_IN_A_COMMAND)
@with_flags(one_task=True, hidden=NEED_A_CLUSTER)
def execute(words: commands.Words, devices: Devices = None, simulate: Simulate = None, **flags: object) -> None:
    """Wait for GPUs, then run one command in this terminal. Exits with its status."""
    from gpulease._cli.terminal.command import execute

    raise typer.Exit(execute(words, task_flags(flags), {"devices": devices, "simulate": simulate}))


app.command(context_settings=_ENDS_IN_A_COMMAND)(commands.submit)
for _command in (commands.jobs, commands.logs, commands.cancel, commands.retry, commands.wait):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(commands.priority)  # So that it can be -1
app.add_typer(commands.queue, name="queue")


@app.command()
def devices(gpus: Gpus = None, devices: Devices = None, simulate: Simulate = None, as_json: Json = False) -> None:
    """List the GPUs that this process may use, and why any other is left out."""
    from gpulease._cli.devices import show_devices
    from gpulease._host.devices.discovery import discover
    from gpulease._model.settings import load_settings

    show_devices(discover(load_settings(), gpus, devices, simulate), as_json=as_json)


@app.command()
def scheduler(
    cluster_file: Annotated[Path, value("--cluster-file", "FILE", "Write the address and credentials here.")],
    host: Listen = None,
    interface: Interface = None,
    port: Annotated[int, value("--port", "N", "Listen on this port (default: any that is free).")] = 0,
    dashboard: Annotated[
        str, value("--dashboard-address", "HOST:PORT", "It has no password (default: 127.0.0.1, any port).")
    ] = "127.0.0.1:0",
    with_worker: Annotated[bool, typer.Option("--with-worker", help="Also offer this host's GPUs.")] = False,
    gpus: Gpus = None,
    devices: Devices = None,
    simulate: Simulate = None,
    threads: Threads = None,
    require: Require = None,
) -> None:
    """Start a cluster that workers on other machines can join. Ctrl-C ends it."""
    from gpulease._cli.serve import serve_scheduler

    pool = {"gpus": gpus, "devices": devices, "simulate": simulate}
    if not with_worker and any(value is not None for value in (*pool.values(), threads, require)):
        raise InputError("Some of these flags describe a worker. Add --with-worker, or remove them.")
    if not 0 <= port < 2**16:
        raise InputError(f"--port {port} is not a port. Give one from 1 to 65535.")
    worker = {"pool": pool, "threads": threads, "require": require} if with_worker else None
    serve_scheduler(cluster_file, {"host": host, "interface": interface}, port, dashboard, worker)


@app.command()
def worker(
    cluster_file: Annotated[Path, value("--cluster-file", "FILE", "The scheduler's file. It need not exist yet.")],
    gpus: Gpus = None,
    devices: Devices = None,
    simulate: Simulate = None,
    threads: Threads = None,
    require: Require = None,
    host: Listen = None,
    interface: Interface = None,
    name: Annotated[str | None, value("--name", "NAME", "A name for Dask's workers=.")] = None,
    wait: Annotated[
        str | None, value("--wait", "TIME", "Give up on the scheduler after this (default: never; 10m if it is lost).")
    ] = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Once a scheduler has gone, wait for the next for ever.")
    ] = False,
    local_directory: Annotated[str | None, value("--local-directory", "DIR", "For scratch files.")] = None,
    resources: Annotated[str, value("--resources", "NAME=N,...", "Dask's other resources.")] = "",
) -> None:
    """Offer this machine's GPUs to a cluster, until Ctrl-C. It rejoins a scheduler that is restarted."""
    from gpulease._cli.serve import parse_resources, serve_worker
    from gpulease._model.units import parse_duration

    pool = {"gpus": gpus, "devices": devices, "simulate": simulate}
    patience = None if wait is None else parse_duration(wait, "--wait", allow_zero=True) / 1000
    options: dict[str, Any] = {
        "threads": threads,
        "host": host,
        "interface": interface,
        "local_directory": local_directory,
    }
    options["resources"] = parse_resources(resources)
    serve_worker(cluster_file, pool, require or (), patience, name, stay=stay, **options)


@app.command()
@with_flags(pool=True)
def doctor(as_json: Json = False, **flags: object) -> None:
    """Say why each installed framework does or does not see the GPUs. Exits with 1 if something is wrong.

    With --slurm it submits a real job, as `run` would with the same flags, and checks there.
    """
    from gpulease._cli.doctor import run_doctor

    raise typer.Exit(run_doctor(pool_flags(flags), as_json=as_json))


@app.command()
def status(
    folder: Annotated[Path | None, typer.Argument(metavar="RUN_DIR", help="As --run-dir.", show_default=False)] = None,
    run_dir: RunDir = None,
    cluster_file: RunningCluster = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    as_json: Json = False,
) -> None:
    """Show who has each GPU, and why the others wait. With no run or queue, those of this host."""
    from gpulease._cli.look import Target, show_status

    show_status(Target(cluster_file, folder or run_dir), watch=watch, as_json=as_json)


@app.command()
def explain(
    key: Annotated[
        str, typer.Argument(metavar="KEY", help="A task's key or its start, a run's line, or a job of your queue.")
    ],
    run_dir: RunDir = None,
    cluster_file: RunningCluster = None,
    as_json: Json = False,
) -> None:
    """Say why a task waits."""
    from gpulease._cli.look import Target, show_explanation

    show_explanation(Target(cluster_file, run_dir), key, as_json=as_json)


@app.command()
def drain(gpu: GpuName, host: OnHost = None, run_dir: RunDir = None, cluster_file: RunningCluster = None) -> None:
    """Take a GPU out of service. The tasks that it has finish."""
    from gpulease._cli.look import Target, set_drained

    set_drained(Target(cluster_file, run_dir), gpu, host, drained=True)


@app.command()
def undrain(gpu: GpuName, host: OnHost = None, run_dir: RunDir = None, cluster_file: RunningCluster = None) -> None:
    """Put a drained or quarantined GPU back in service."""
    from gpulease._cli.look import Target, set_drained

    set_drained(Target(cluster_file, run_dir), gpu, host, drained=False)


@app.command()
def report(
    run_dir: Annotated[
        Path | None,
        typer.Argument(
            metavar="RUN_DIR", help="The folder of a run, ended or not (default: your queue).", show_default=False
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Default: report.html in that folder.")
    ] = None,
) -> None:
    """Write one HTML page about a run or your queue, and print its path."""
    from gpulease._cli.output import say
    from gpulease._cli.queue.control import need_queue
    from gpulease._jobs.run.folder import JOURNAL
    from gpulease._jobs.run.report import queue_report_data, report_data
    from gpulease._jobs.store.database import FILE
    from gpulease._report.page import write_report

    queue = None if run_dir else need_queue()
    folder = queue.folder if queue else run_dir or Path()
    path = output or folder / "report.html"
    if path.resolve() in ((folder / JOURNAL).resolve(), (folder / FILE).resolve()):
        raise InputError(f"{path} is the run's journal or its list of jobs. Write the report to another file.")
    write_report(queue_report_data(queue.jobs) if queue else report_data(folder), path)
    say(str(path))
