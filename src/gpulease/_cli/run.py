"""`gpulease run`."""

import asyncio
import gc
import logging
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpulease._cli.dry_run import show_plan
from gpulease._cli.endings import (
    FAILED,
    INTERRUPTED,
    SUCCEEDED,
    raise_if_ending,
    refuse_endless_grace,
    status_at_job_end,
)
from gpulease._cli.output import notify, outliving_the_reader, pass_on, print_json, show_warnings
from gpulease._cli.pool_flags import check_pool_flags, for_queue
from gpulease._cli.pools import Pool, choose_pool, warn_of_missing_folder
from gpulease._cli.progress import RunProgress, print_summary
from gpulease._cli.queue.control import open_for_work
from gpulease._cli.queue.submit import submit_plan
from gpulease._cli.signals import until_interrupted
from gpulease._jobs.plan import sweep
from gpulease._jobs.plan.feed import Feed
from gpulease._jobs.plan.journal import read_journal
from gpulease._jobs.plan.kept import RunFlags, read_flags, write_flags
from gpulease._jobs.plan.options import CommandOptions
from gpulease._jobs.plan.plan import LineError, Plan
from gpulease._jobs.plan.text import read_text
from gpulease._jobs.run.folder import JOURNAL, RunFolder, earlier_folders, new_folder
from gpulease._jobs.run.resume import Earlier
from gpulease._jobs.run.run import Run, Tally
from gpulease._jobs.run.source import read_plan
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.job_end import JobEndedError
from gpulease._model.units import plural

_REDRAW_INTERVAL = 0.25
_INPUT_PATIENCE = 1


class Source(NamedTuple):
    """A file, or a command with parameters."""

    words: Sequence[str]
    params: Sequence[str]
    tables: Sequence[str]

    @property
    def is_sweep(self) -> bool:
        return bool(self.params or self.tables)

    @property
    def name(self) -> str:
        if self.is_sweep:
            return sweep.name_of(self.words)
        return "stdin" if self.words[0] == "-" else self.words[0]


def run_source(
    source: Source, given: RunFlags, run_dir: Path | None, *, resume: bool, dry_run: bool, as_json: bool
) -> int:
    earlier = (run_dir or _folder_to_resume(source, given)) if resume else None
    flags = given.over(read_flags(earlier)) if earlier else given
    if kept := flags.beyond(given):
        notify(f"As in the earlier run: {kept}")
    check_pool_flags(flags.pool)
    if dry_run:
        plan = _plan(source, flags)
        plan.remove_markers()
        done = Earlier(read_journal(earlier / JOURNAL)[0] if earlier else [])
        show_plan(plan, Feed(plan, done.when_done).done_earlier, as_json=as_json)
        return SUCCEEDED
    with outliving_the_reader(), ExitStack() as unless_all_succeed:
        plan = _plan(source, flags)
        unless_all_succeed.callback(plan.remove_markers)
        pins = {name for options in plan.options() for name in options.request.pin}
        with choose_pool(flags.pool, pins, in_steps=True, needs_folder=_needs_folder(plan)) as pool:
            plan.refuse_impossible(pool.ledger, pool.advice)
            if pool.job:
                refuse_endless_grace(plan, pool.job)
            path, started = run_dir or earlier or new_folder(source.name), time.monotonic()
            with closing(RunFolder(path, resume=resume, notify=notify)) as folder:
                if resume and not folder.journal.records:
                    notify(f"There is nothing to resume in {path}, so all commands will run.", "yellow")
                write_flags(path, flags)
                tally, status = _run(plan, folder, pool)
        _sum_up(tally, path, time.monotonic() - started, as_json=as_json)
        if tally.unfinished or tally.failures:
            more = [*([] if run_dir else ["--run-dir", str(path)]), *([] if resume else ["--resume"])]
            end = [*sys.argv, "--"].index("--")
            notify(f"To run what has not succeeded: gpulease {shlex.join([*sys.argv[1:end], *more, *sys.argv[end:]])}")
            return status or FAILED
        unless_all_succeed.pop_all()
        return status


def detach_source(source: Source, flags: RunFlags, *, as_json: bool) -> int:
    pool, plan = for_queue(flags.pool), _plan(source, flags)
    try:
        name = "" if source.is_sweep else plan.job_name or Path(source.name).name
        ids = submit_plan(open_for_work(pool), plan, pool, name=name, is_file=not source.is_sweep)
    except BaseException:
        plan.remove_markers()
        raise
    if as_json:
        print_json({"ids": ids})
    elif ids:
        print(*ids, sep="\n")
    return SUCCEEDED


def _needs_folder(plan: Plan) -> bool:
    return not all(options.moves_files for options in plan.options())


def _folder_to_resume(source: Source, given: RunFlags) -> Path | None:
    """The latest that had the same arguments or command, or else the latest."""
    folders = earlier_folders(source.name)
    for folder in folders if given.arguments else ():
        with suppress(InputError):
            if read_flags(folder).arguments == given.arguments:
                return folder
    return next(iter(folders), None)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A long plan is millions of objects, none of them garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_without_collecting()
def _plan(source: Source, flags: RunFlags) -> Plan:
    options = CommandOptions(flags.task)
    if source.is_sweep:
        plan = sweep.plan_sweep(source.words, source.params, source.tables, options)
    else:
        try:
            with _open(source.words[0]) as stream:
                text = read_text(stream, source.name)
        except OSError as error:
            remedy = "Give a shell script, or a file with one command on each line."
            if source.words[1:] and shutil.which(source.words[0]):
                remedy += " A command after -- needs --param or --params."
            raise InputError(f"Cannot read {source.words[0]}: {error.strerror}. {remedy}") from None
        plan = read_plan(text, source.name, options, flags.arguments, ordered=not flags.unordered, show=pass_on)
    for note in plan.notes:
        notify(f"Note: {note}", "yellow")
    if overview := plan.overview(ordered=not flags.unordered):
        notify(overview)
    return plan


@contextmanager
def _open(file: str) -> Iterator[BinaryIO]:
    if file == "-" and not sys.stdin:
        raise InputError("Standard input is closed. Pipe the commands in, or name their file.")
    what = "standard input" if file == "-" else file
    reminder = threading.Timer(_INPUT_PATIENCE, notify, [f"Reading {what} to its end. No command starts before that."])
    reminder.start()
    try:
        if file == "-":
            yield sys.stdin.buffer
        else:
            with open(file, "rb") as stream:
                yield stream
    finally:
        reminder.cancel()


def _run(plan: Plan, folder: RunFolder, pool: Pool) -> tuple[Tally, int]:
    show_warnings()
    logging.disable(logging.ERROR)  # What matters in Dask's logs also arrives as an error or a warning.
    earlier = Earlier(folder.journal.records)
    feed = Feed(plan, earlier.when_done)
    if earlier.successes and not plan.tests_files and all(job.is_progress for job in feed.done_earlier):
        why = "If that is a surprise, look for a value or an exported variable that has changed, such as a date."
        notify(f"Note: none of these jobs is known to be done, so all will run. {why}", "yellow")
    run, status = Run(plan, feed, folder, remote=pool.remote, in_slurm_job=bool(pool.job)), SUCCEEDED
    if run.tally.left:
        notify(f"Running {plural(run.tally.left, 'command')} on {pool.description}. Logs: {folder.path}/logs")
        try:
            status = INTERRUPTED if asyncio.run(until_interrupted(_execute(run, plan, pool))) else SUCCEEDED
            if status and pool.job:
                raise_if_ending(pool.job)
        except LineError:
            raise
        except JobEndedError as error:
            status = status_at_job_end(run, error)
        except GPULeaseError as error:
            has_run_any = run.engine.lost_cluster or folder.has_new_logs()
            if isinstance(error, ClusterError) and not has_run_any:
                raise
            notify(f"Error: {error}", "bold red")
            status = FAILED
    for objection in dict.fromkeys(feed.objections) if run.tally.not_run else ():
        notify(f"Error: {objection}", "bold red")
    run.tally.advice += earlier.warnings(plan, feed)
    return run.tally, status


async def _execute(run: Run, plan: Plan, pool: Pool) -> None:
    async def keep_drawing() -> None:
        while True:
            progress.redraw()
            await asyncio.sleep(_REDRAW_INTERVAL)

    async with pool.open() as client:
        if pool.remote:
            plan.refuse_impossible(pool.ledger, pool.advice)
            if _needs_folder(plan):
                await warn_of_missing_folder(client)
        run.begin()
        with RunProgress(run.tally) as progress:
            drawing = asyncio.create_task(keep_drawing())
            try:
                await run.execute(client, progress.finished_some, pass_on)
            except asyncio.CancelledError:
                notify("Interrupted. Stopping the commands that still run. Each is killed at the end of its --grace.")
                raise
            finally:
                drawing.cancel()


def _sum_up(tally: Tally, path: Path, seconds: float, *, as_json: bool) -> None:
    if not as_json:
        print_summary(tally, seconds, str(path))
        return
    counts = {"succeeded": tally.succeeded, "failed": len(tally.failures), "skipped": tally.skipped}
    counts |= {"unfinished": tally.unfinished, "not_run": tally.not_run}
    failures = [failure.to_json() for failure in sorted(tally.failures)]
    print_json({"run_dir": str(path), **counts, "failures": failures, "advice": tally.advice})
