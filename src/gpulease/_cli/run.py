"""`gpulease run`."""

import asyncio
import logging
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import closing, nullcontext
from pathlib import Path

from gpulease._batch.folder import RunFolder, default_folder
from gpulease._batch.run import Run, refuse_impossible
from gpulease._batch.script import Script, read_script
from gpulease._cli.output import notify, print_json, show_warnings
from gpulease._cli.pools import Pool
from gpulease._cli.progress import RunProgress, print_summary
from gpulease._cli.signals import until_interrupted
from gpulease._model.errors import ClusterError, GPULeaseError, InputError
from gpulease._model.units import plural

SUCCEEDED, FAILED, INTERRUPTED = 0, 1, 130
_REDRAW_INTERVAL = 0.25


def run_file(
    file: str, pool: Pool, flags: Mapping[str, object], run_dir: Path | None, *, resume: bool, as_json: bool
) -> int:
    script = _read(file, flags)
    try:
        refuse_impossible(script, pool.ledger)
    except InputError as error:
        raise InputError(f"{error}\n{pool.advice}".strip()) from None
    show_warnings()
    logging.disable(logging.ERROR)  # What matters in Dask's logs also arrives as an error or a warning.
    for warning in script.warnings:
        notify(f"Warning: {warning}", "yellow")
    path = run_dir or default_folder(script.name, resume=resume)
    started = time.monotonic()
    with closing(RunFolder(path, resume=resume, notify=notify)) as folder:
        run, status = Run(script, folder, remote=pool.remote), SUCCEEDED
        if resume and not folder.journal.records:
            notify(f"There is nothing to resume in {path}, so all commands will run.", "yellow")
        if run.tally.left:
            notify(f"Running {plural(run.tally.left, 'command')} on {pool.description}. Logs: {path}/logs")
            try:
                status = INTERRUPTED if asyncio.run(until_interrupted(_execute(run, pool))) else SUCCEEDED
            except GPULeaseError as error:
                if isinstance(error, ClusterError) and not (run.lost_cluster or folder.has_new_logs()):  # Nothing ran.
                    raise
                notify(f"Error: {error}", "bold red")
                status = FAILED
    tally = run.tally
    if as_json:
        counts = {"succeeded": tally.succeeded, "failed": len(tally.failures), "skipped": tally.skipped}
        failures = [failure._asdict() for failure in sorted(tally.failures)]
        print_json(
            {"run_dir": str(path), **counts, "unfinished": tally.left, "failures": failures, "advice": tally.advice}
        )
    else:
        print_summary(tally, time.monotonic() - started, str(path))
    if tally.left or tally.failures:
        end = [*sys.argv, "--"].index("--")
        again = [
            *sys.argv[1:end],
            *([] if run_dir else ["--run-dir", str(path)]),
            *([] if resume else ["--resume"]),
            *sys.argv[end:],
        ]
        notify(f"To run what has not succeeded: gpulease {shlex.join(again)}")
    return status or (FAILED if tally.failures else SUCCEEDED)


def _read(file: str, flags: Mapping[str, object]) -> Script:
    if file == "-" and not sys.stdin:
        raise InputError("Standard input is closed. Pipe the commands in, or name their file.")
    try:
        with nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
            return read_script(stream, "stdin" if file == "-" else file, flags)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give a file with one command on each line.") from None


async def _execute(run: Run, pool: Pool) -> None:
    async def keep_drawing() -> None:
        while True:
            progress.redraw()
            await asyncio.sleep(_REDRAW_INTERVAL)

    async with pool.open() as client:
        run.begin()
        with RunProgress(run.tally) as progress:
            drawing = asyncio.create_task(keep_drawing())
            try:
                await run.execute(client, progress.finished_some)
            except asyncio.CancelledError:
                notify("Interrupted. Stopping the commands that still run. Each is killed at the end of its --grace.")
                raise
            finally:
                drawing.cancel()
