"""`gpulease run`."""

from __future__ import annotations

import asyncio
import logging
import shlex
import signal
import sys
import time
import warnings
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from distributed import Client

from gpulease._batch.folder import RunFolder, default_folder
from gpulease._batch.run import Run, refuse_impossible
from gpulease._batch.script import Script, read_script
from gpulease._cli.output import notify, print_json
from gpulease._cli.progress import RunProgress, print_summary
from gpulease._clusters.local import LocalCluster
from gpulease._core.errors import GPULeaseError, InputError
from gpulease._core.ledger import Ledger
from gpulease._core.settings import load_settings
from gpulease._core.units import plural
from gpulease._devices.discovery import discover
from gpulease._plugins.agent import make_offer

SUCCEEDED, FAILED, INTERRUPTED = 0, 1, 130
_REDRAW_INTERVAL = 0.25


def run_file(
    file: str,
    pool: Mapping[str, Any],
    flags: Mapping[str, object],
    run_dir: Path | None,
    *,
    resume: bool,
    as_json: bool,
) -> int:
    script = _read(file, flags)
    inventory = discover(load_settings(), **pool)
    ledger = Ledger()
    ledger.add_worker(make_offer(inventory, threads=1))
    try:
        refuse_impossible(script, ledger)
    except InputError as error:
        hint = "" if inventory.gpus else "\nAdd --simulate 4 to try it without GPUs, or --gpus-per-task 0."
        raise InputError(f"{error}{hint}") from None
    for warning in script.warnings:
        notify(f"Warning: {warning}", "yellow")
    path = run_dir or default_folder(script.name, resume=resume)
    started = time.monotonic()
    with closing(RunFolder(path, resume=resume, notify=notify)) as folder:
        run = Run(script, folder)
        run.begin()
        status = SUCCEEDED
        if run.tally.left:
            gpus = plural(len(inventory.gpus), "simulated GPU" if pool["simulate"] is not None else "GPU")
            notify(f"Running {plural(run.tally.left, 'command')} on {gpus}. Logs: {path}/logs")
            warnings.showwarning = lambda message, *_, **__: notify(f"Warning: {message}", "yellow")
            status = asyncio.run(_execute(run, pool))
    tally = run.tally
    if as_json:
        counts = {"succeeded": tally.succeeded, "failed": len(tally.failures), "skipped": tally.skipped}
        failures = [failure._asdict() for failure in sorted(tally.failures)]
        print_json({"run_dir": str(path), **counts, "unfinished": tally.left, "failures": failures})
    else:
        print_summary(tally, time.monotonic() - started, str(path))
    if tally.left or tally.failures:
        again = [
            *sys.argv[1:],
            *([] if run_dir else ["--run-dir", str(path)]),
            *([] if resume else ["--resume"]),
        ]
        notify(f"To run what has not succeeded: gpulease {shlex.join(again)}")
    return status or (FAILED if tally.failures else SUCCEEDED)


def _read(file: str, flags: Mapping[str, object]) -> Script:
    if file == "-":
        return read_script(sys.stdin.buffer, "stdin", flags)
    try:
        with open(file, "rb") as stream:
            return read_script(stream, file, flags)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give a file with one command on each line.") from None


async def _execute(run: Run, pool: Mapping[str, Any]) -> int:
    interrupted = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            asyncio.get_running_loop().add_signal_handler(number, interrupted.set)
    async with (
        LocalCluster(**pool, dashboard_address=None, asynchronous=True, silence_logs=logging.CRITICAL) as cluster,
        Client(cluster, asynchronous=True) as client,
    ):
        with RunProgress(run.tally) as progress:
            work = asyncio.create_task(run.execute(client, progress.finished_some))
            waiters = [work, asyncio.create_task(interrupted.wait())]
            while not work.done() and not interrupted.is_set():
                progress.redraw()
                await asyncio.wait(waiters, timeout=_REDRAW_INTERVAL, return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            try:
                with suppress(asyncio.CancelledError):
                    await work
            except GPULeaseError as error:
                notify(f"Error: {error}", "bold red")
                return FAILED
        if run.tally.left:
            notify("Interrupted. Stopping the commands that still run.")
    return INTERRUPTED if run.tally.left else SUCCEEDED
