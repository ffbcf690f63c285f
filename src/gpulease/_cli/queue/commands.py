"""The queue's commands and their flags. Each imports what it needs when it runs."""

from pathlib import Path
from typing import Annotated

import typer

from gpulease._cli.flags import Json, Params, Tables, pool_flags, task_flags, value, with_flags
from gpulease._cli.queue.ids import parse_id, parse_ranges
from gpulease._jobs.plan.flags import priority_in
from gpulease._model.errors import InputError

Words = Annotated[
    list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments, or one line for the shell.")
]
Id = Annotated[str, typer.Argument(metavar="ID", help="As `gpulease jobs` shows it.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="ID...", help="Such as 7 or 10-20.", show_default=False)]
OfRun = Annotated[Path | None, value("--run-dir", "DIR", "Use that run's jobs, not your queue's.")]

queue = typer.Typer(help="Start, stop, pause or clear your lasting queue on this host.", no_args_is_help=True)


@with_flags(one_task=True)
def submit(
    words: Words,
    after: Annotated[list[str] | None, value("--after", "ID,ID", "Start only once these have succeeded.")] = None,
    name: Annotated[str, value("--name", "NAME", "For `gpulease jobs` to show.")] = "",
    params: Params = None,
    tables: Tables = None,
    **flags: object,
) -> None:
    """Add a command to your lasting queue, and print its id.

    It runs in this folder and with this environment, also after you log out.
    """
    from gpulease._cli.queue.submit import submit

    submit(words, task_flags(flags), params or (), tables or (), name=name, after=after or ())


def jobs(
    everything: Annotated[bool, typer.Option("--all", help="Of a long list, leave none out.")] = False,
    run_dir: OfRun = None,
    as_json: Json = False,
) -> None:
    """List the jobs of your queue."""
    from gpulease._cli.queue.manage import show_jobs

    show_jobs(run_dir, everything=everything, as_json=as_json)


def logs(
    id: Id,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    run_dir: OfRun = None,
) -> None:
    """Print a job's output."""
    from gpulease._cli.queue.manage import show_log

    show_log(run_dir, parse_id(id), follow=follow)


def cancel(ids: Ids = None, run_dir: OfRun = None) -> None:
    """Stop jobs, or keep them from starting. Those that come after them are skipped."""
    from gpulease._cli.queue import manage

    if not ids:
        raise InputError("Give the ids of the jobs to cancel, as in 7 or 10-20. `gpulease jobs` lists them.")
    manage.cancel(run_dir, parse_ranges(ids))


def priority(
    id: Id, priority: Annotated[str, typer.Argument(metavar="N", help="Higher runs first.")], run_dir: OfRun = None
) -> None:
    """Move a job up or down."""
    from gpulease._cli.queue.manage import set_priority

    set_priority(run_dir, parse_id(id), priority_in({"priority": priority}, "The priority"))


def retry(
    ids: Ids = None, failed: Annotated[bool, typer.Option("--failed", help="All that have failed.")] = False
) -> None:
    """Run ended jobs again, and then those that were skipped because of them."""
    from gpulease._cli.queue import manage

    manage.retry(parse_ranges(ids), failed=failed)


def wait(ids: Ids = None, run_dir: OfRun = None) -> None:
    """Wait until these jobs, or all, have ended. Exits with 0 only if all succeeded."""
    from gpulease._cli.queue import manage

    raise typer.Exit(manage.wait(run_dir, parse_ranges(ids)))


@queue.command()
@with_flags(pool=True)
def start(**flags: object) -> None:
    """Start it, on these GPUs. The first `submit` starts it on all."""
    from gpulease._cli.pool_flags import for_queue
    from gpulease._cli.queue import control

    control.start(for_queue(pool_flags(flags)))


@queue.command()
def stop() -> None:
    """End its processes. Running jobs are stopped, and run again when it next starts."""
    from gpulease._cli.queue import control

    control.stop()


@queue.command()
def pause() -> None:
    """Start no more jobs. Those that run go on."""
    from gpulease._cli.queue import control

    control.set_paused(paused=True)


@queue.command()
def resume() -> None:
    """Start jobs again."""
    from gpulease._cli.queue import control

    control.set_paused(paused=False)


@queue.command()
def clear(
    older_than: Annotated[str, value("--older-than", "TIME", "Only those that ended this long ago, such as 7d.")] = "0",
) -> None:
    """Forget the jobs that have ended, and remove their logs."""
    from gpulease._cli.queue import control
    from gpulease._model.units import parse_duration

    age = parse_duration(older_than, "--older-than", allow_zero=True) / 1000
    if age and not older_than.strip("0123456789. "):
        raise InputError(f"--older-than needs a unit, as in {older_than}d or {older_than}h.")
    control.clear(age)
