"""`gpulease run`."""

import asyncio
import gc
import logging
import os
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpulease._cli import run_in_slurm
from gpulease._cli.progress import RunProgress, show_plan
from gpulease._cli.run_in_slurm import FAILED, INTERRUPTED, JOB_ENDED, SUCCEEDED
from gpulease._cli.submit import Extras, submit_plan
from gpulease._host.child import tree
from gpulease._host.devices.slurm import job_id
from gpulease._host.signals import fork_out_of_shells_job, until_interrupted
from gpulease._jobs.engine import Engine
from gpulease._jobs.on_end import run_on_end
from gpulease._jobs.plan import sweep
from gpulease._jobs.plan.plan import CommandOptions, Job, LineError, Plan
from gpulease._jobs.plan.text import read_text
from gpulease._jobs.pools.choice import choose_pool
from gpulease._jobs.pools.flags import check_pool_flags, for_queue, limit_in, with_limit
from gpulease._jobs.pools.pool import Choice
from gpulease._jobs.queue.control import open_for_work
from gpulease._jobs.queue.home import is_remote
from gpulease._jobs.results.summary import Tally
from gpulease._jobs.results.table import mixed_versions, run_twice
from gpulease._jobs.run.folder import JOURNAL, RunFlags, RunFolder, earlier_folders, new_folder, read_flags, write_flags
from gpulease._jobs.run.resume import Earlier, find_done, find_retried
from gpulease._jobs.run.run import Run
from gpulease._jobs.run.source import read_plan
from gpulease._jobs.store.journal import read_journal
from gpulease._model.errors import ClusterError, GPULeaseError, InputError, JobEndedError
from gpulease._model.text import plural
from gpulease._report.advice import advise
from gpulease._report.output import notify, outliving_the_reader, pass_on, print_json, say, show_warnings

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
    source: Source,
    given: RunFlags,
    run_dir: Path | None,
    *,
    resume: bool,
    dry_run: bool = False,
    as_json: bool = False,
    choose: Callable[[Plan], set[Job]] | None = None,
) -> int:
    """Run it, and return the exit status. For a retry, `choose` gives the jobs, and may change their options."""
    earlier = (run_dir or _folder_to_resume(source, given)) if resume else None
    flags = given.over(read_flags(earlier)) if earlier else given
    if not choose and (kept := flags.beyond(given)):
        notify(f"As in the earlier run: {kept}")
    check_pool_flags(flags.pool)
    if dry_run:
        plan = _plan(source, flags)
        plan.remove_markers()
        done = Earlier(read_journal(earlier / JOURNAL)[0] if earlier else [])
        show_plan(plan, find_done(plan, done.when_done).jobs, as_json=as_json)
        return SUCCEEDED
    with outliving_the_reader(), ExitStack() as unless_all_succeed:
        plan = _plan(source, flags)
        unless_all_succeed.callback(plan.remove_markers)
        chosen = choose(plan) if choose else None
        # A local pool must go on watching its commands, and free the GPUs of those that end.
        is_local = not (is_remote(flags.pool) or job_id(os.environ))
        front = fork_out_of_shells_job() if is_local else 0
        needs_folder = not all(options.moves_files for options in plan.options())
        pool = choose_pool(flags.pool, in_steps=True, needs_folder=needs_folder, owner=front)
        plan.refuse_impossible(pool.ledger, pool.advice, limit_in(flags.pool))
        if pool.job:
            run_in_slurm.refuse_endless_grace(plan, pool.job)
        path = run_dir or earlier or new_folder(source.name)
        started = time.monotonic()
        with closing(RunFolder(path, resume=resume, notify=notify)) as folder:
            if resume and not folder.journal.records:
                notify(f"There is nothing to resume in {path}, so all commands will run.", "yellow")
            write_flags(path, flags)
            tally, status = _run(plan, folder, pool, flags, front, chosen)
        tally.seconds = time.monotonic() - started
        _sum_up(tally, path, as_json=as_json)
        if choose:
            return status or (FAILED if tally.unfinished or tally.failures else SUCCEEDED)
        is_last = status != JOB_ENDED  # Else --on-end is left to the run that goes on in the next Slurm job.
        if flags.on_end and is_last:
            reason = run_on_end(flags.on_end, tally, tally.lines("line", path), os.environ, stdout=2)
            if reason:
                notify(f"Warning: the --on-end command {reason}.", "yellow")
        if tally.unfinished or tally.failures:
            more = [*([] if run_dir else ["--run-dir", str(path)]), *([] if resume else ["--resume"])]
            end = [*sys.argv, "--"].index("--")
            notify(f"To run what has not succeeded: gpulease {shlex.join([*sys.argv[1:end], *more, *sys.argv[end:]])}")
            return status or FAILED
        unless_all_succeed.pop_all()
        return status


def detach_source(source: Source, flags: RunFlags, *, as_json: bool) -> int:
    pool = for_queue(flags.pool)
    plan = _plan(source, flags)
    try:
        name = "" if source.is_sweep else plan.job_name or Path(source.name).name
        extras = Extras(flags.on_end, flags.snapshot)
        queue = open_for_work(pool, must_be_current=any(extras))
        ids = submit_plan(queue, plan, pool, extras, name=name, is_file=not source.is_sweep)
    except BaseException:
        plan.remove_markers()
        raise
    if as_json:
        print_json({"ids": ids})
    elif ids:
        print(*ids, sep="\n")
    return SUCCEEDED


def _folder_to_resume(source: Source, given: RunFlags) -> Path | None:
    """Return the latest folder that had the same arguments or command, or else the latest."""
    folders = earlier_folders(source.name)
    for folder in folders if given.arguments else ():
        with suppress(InputError):
            if read_flags(folder).arguments == given.arguments:
                return folder
    return next(iter(folders), None)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Keep the garbage collector off a plan, which may be millions of objects and has no garbage."""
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
    plan.max_failures = flags.max_failures
    for note in plan.notes:
        notify(f"Note: {note}", "yellow")
    if overview := plan.overview():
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


def _run(
    plan: Plan, folder: RunFolder, pool: Choice, flags: RunFlags, front: int, chosen: set[Job] | None
) -> tuple[Tally, int]:
    show_warnings()
    logging.disable(logging.ERROR)  # What matters in Dask's logs also arrives as an error or a warning.
    earlier = Earlier(folder.journal.records)
    done = find_retried(plan, earlier, chosen) if chosen else find_done(plan, earlier.when_done)
    if earlier.successes and not chosen and not plan.tests_files and all(job.is_progress for job in done.jobs):
        why = "If that is a surprise, look for a value or an exported variable that has changed, such as a date."
        notify(f"Note: none of these jobs is known to be done, so all will run. {why}", "yellow")
    run = Run(plan, done, folder, pool, flags)
    run.is_suspended = lambda: bool(front) and tree.is_stopped(front)
    status = SUCCEEDED
    if run.tally.left:
        where = with_limit(pool.description, run.limit)
        notify(f"Running {plural(run.tally.left, 'command')} on {where}. Logs: {folder.path}/logs")
        try:
            status = INTERRUPTED if asyncio.run(until_interrupted(_execute(run, plan, folder, pool))) else SUCCEEDED
            if status and pool.job:
                run_in_slurm.raise_if_ending(pool.job)
        except LineError:
            raise
        except JobEndedError as error:
            status = run_in_slurm.status_at_job_end(run, error)
        except GPULeaseError as error:
            has_run_any = run.may_have_started or folder.has_new_logs()
            if isinstance(error, ClusterError) and not has_run_any:
                raise
            notify(f"Error: {error}", "bold red")
            status = FAILED
    run.close()
    if run.tally.not_run and 0 < plan.max_failures <= len(run.tally.failures):
        run.tally.advice.append(f"No job was started after {plural(plan.max_failures, 'failure')} (--max-failures).")
    run.tally.advice += [*mixed_versions(run.jobs), *run_twice(run.jobs), *advise(run.measured)]
    run.tally.advice += earlier.warnings(plan, done)
    return run.tally, status


async def _execute(run: Run, plan: Plan, folder: RunFolder, choice: Choice) -> None:
    async def keep_drawing() -> None:
        while sys.stderr.isatty():
            if not run.is_suspended():
                progress.redraw()
            await asyncio.sleep(_REDRAW_INTERVAL)

    async with choice.open(folder.path) as pool:
        if choice.remote:
            plan.refuse_impossible(choice.ledger, choice.advice)
        run.begin()
        with RunProgress(run.tally) as progress:
            run.on_progress = progress.finished_some
            run.show = pass_on
            run.notify = lambda text: notify(f"Note: {text}", "yellow")
            drawing = asyncio.create_task(keep_drawing())
            try:
                await Engine(pool, run).execute()
            except asyncio.CancelledError:
                notify("Interrupted. Stopping the commands that still run. Each is killed at the end of its --grace.")
                raise
            finally:
                drawing.cancel()
                run.may_have_started = pool.is_lost
                folder.journal.sync()


def _sum_up(tally: Tally, path: Path, *, as_json: bool) -> None:
    if not as_json:
        for line in tally.lines("line", path):
            say(*line)
        return
    counts = {"succeeded": tally.succeeded, "failed": len(tally.failures), "skipped": tally.skipped}
    counts |= {"unfinished": tally.unfinished, "not_run": tally.not_run}
    failures = [failure.to_json() for failure in sorted(tally.failures)]
    print_json({"run_dir": str(path), **counts, "failures": failures, "advice": tally.advice})
