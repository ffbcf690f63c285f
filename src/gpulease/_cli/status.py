"""The commands that look at GPUs and pools: `devices`, `status` and `report`, with `drain` and `undrain`."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpulease import __version__
from gpulease._cli.flags import CommandParser
from gpulease._host.devices.discovery import discover
from gpulease._host.settings import read_settings
from gpulease._host.status import host_status
from gpulease._jobs.pools import contact
from gpulease._jobs.queue import control, home
from gpulease._jobs.run.folder import DEFAULT_PARENT, JOURNAL
from gpulease._jobs.run.report import queue_report_data, report_data
from gpulease._jobs.store import on_end
from gpulease._jobs.store.database import FILE, StorageError
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.messages import Question
from gpulease._model.options import parse_gpu_list
from gpulease._model.text import format_size
from gpulease._report.output import console, notify, print_json, say, table
from gpulease._report.page import write_report
from gpulease._report.tables import headline, tables

_WATCH_INTERVAL = 1


class PoolTarget:
    """A running cluster: the one of a cluster file, of a run's folder, of the only run here, or of the queue."""

    def __init__(self, cluster_file: Path | None, run_dir: Path | None) -> None:
        if cluster_file and run_dir:
            raise InputError("Give a cluster file or a run's folder, not both.")
        self.run_dir = run_dir or (None if cluster_file else _run_here())
        self.queue = None if cluster_file or self.run_dir else control.find_queue()
        self._cluster_file = cluster_file
        is_on = self.queue and (self.queue.is_running or self.queue.is_asleep)
        self._folder = self.run_dir or (self.queue.folder if self.queue and is_on else None)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = {}
        if self._cluster_file or self._folder:
            with suppress(StorageError):  # A sleeping queue cannot wake on a full disk.
                status = self.ask(Question.STATUS)
        status = status or host_status(read_settings())
        if self.queue:
            if "cluster-file" not in self.queue.database.note(home.POOL, {}):  # The cluster has only some of them.
                counts = self.queue.jobs.counts()
                status |= {name: counts[JobState(name)] for name in ("succeeded", "failed")}
                status["waiting"] = max(0, counts[JobState.WAITING] + counts[JobState.RUNNING] - status["running"])
            status["queue"] += _followers(self.queue.jobs)
            status["advice"] += [*control.hindrances(self.queue), *self.queue.database.note(home.WARNINGS, ())]
            status["advice"] += on_end.failures(self.queue.jobs)
        return status

    def ask(self, question: Question, **arguments: Any) -> Any:
        if self._cluster_file:
            try:
                return contact.ask_cluster(self._cluster_file, question, **arguments)
            except ConnectionError as problem:
                raise ClusterError(f"Cannot use {self._cluster_file}: {problem}.") from None
        if not self._folder:
            raise InputError(
                f"No run is going on in {DEFAULT_PARENT}, and your queue does not run. "
                "Give --run-dir DIR, or --cluster-file FILE."
            )
        engine = self.queue.database.note(home.ENGINE) if self.queue and self.queue.is_running else None
        if engine and engine["version"] != __version__ and not engine.get("keeps_jobs"):
            raise ClusterError(f"Only gpulease {engine['version']} can ask your queue that, until it is replaced.")
        for _ in range(2):  # A queue may fall asleep just as it is asked.
            if self.queue:
                control.wait_until_up(self.queue)
            with suppress(ConnectionError):
                return contact.ask(self._folder, question, **arguments)
        if self.queue:
            raise ClusterError(f"Your queue does not answer. There may be more in {self._folder / home.LOG}.")
        raise ClusterError(
            f"No run is going on in {self.run_dir}. For one that has ended, use: gpulease report {self.run_dir}"
        )


def _followers(jobs: Jobs) -> list[dict[str, Any]]:
    """Return a group of waiting tasks, in the broker's form, for the jobs that it lacks because they follow others."""
    query = "SELECT count(*), min(id), name FROM jobs WHERE state = 'waiting' AND id > 0 AND NOT is_ready"
    count, id, name = jobs.database.rows(query)[0]
    if not count:
        return []
    awaited = jobs.awaited_by(id)
    reason = f"the end of job {min(awaited)}{' and others' if awaited[1:] else ''}" if awaited else "earlier jobs"
    return [{"count": count, "asks_for": "", "reason": reason, "first": f"job-{id}", "job": {"id": id, "name": name}}]


def _run_here() -> Path | None:
    """Return this user's one run that goes on in this folder. Colleagues may have runs there too."""
    own = []
    for folder in DEFAULT_PARENT.glob("*/"):
        with suppress(OSError):
            if (folder / JOURNAL).stat().st_uid == os.geteuid() and contact.is_open(folder):
                own.append(folder)
    if own[1:]:
        raise InputError(
            f"Several runs are going on ({', '.join(map(str, own))}). Give --run-dir DIR, or --cluster-file FILE."
        )
    return own[0] if own else None


def devices(parser: CommandParser) -> None:
    """List the GPUs that this process may use, and why others are left out."""
    args = parser.parse("--gpus", "--devices", "--simulate", "--json")
    inventory = discover(read_settings(), args.gpus, args.devices, args.simulate)
    remarks = [f"Left out: GPU {entry.index} ({entry.model}): {entry.reason}" for entry in inventory.left_out]
    if not inventory.gpus:
        remarks = remarks or ["To try gpulease without any, add --simulate 4."]
        remarks.insert(0, f"No GPUs. {inventory.note}".strip())
    if args.json:
        print_json([gpu.as_data() for gpu in inventory.gpus])
    elif inventory.gpus:
        rows = []
        for gpu in inventory.gpus:
            mode = " (simulated)" if gpu.simulated else " (exclusive-process)" if gpu.exclusive_process else ""
            rows.append((gpu.index, gpu.model + mode, format_size(gpu.memory) if gpu.memory else "unknown", gpu.uuid))
        console().print(table(("GPU", "Model", "Memory", "UUID"), rows), soft_wrap=False)
    for remark in remarks:
        (notify if args.json else say)(remark)


def status(parser: CommandParser) -> None:
    """Show who has each GPU, and why the others wait. With no run or queue, shows this host's GPUs."""
    parser.add_positional("RUN_DIR", "As --run-dir.", nargs="?", type=Path, dest="folder")
    parser.add_flag("--watch", "", "Keep it up to date, until Ctrl-C.")
    args = parser.parse("--run-dir", "--cluster-file", "--json")
    target = PoolTarget(args.cluster_file, args.folder or args.run_dir)

    from rich.console import Group
    from rich.live import Live
    from rich.text import Text

    def screen(status: dict[str, Any]) -> Group:
        spaced = (part for each in tables(status) for part in ("", table(*each)))
        dashboard = ("", Text(f"Dashboard: {status['dashboard']}")) if status["dashboard"] else ()
        return Group(Text(headline(status), "bold"), *spaced, *dashboard)

    out = console()
    live = Live(console=out, auto_refresh=False) if args.watch and out.is_interactive and not args.json else None
    try:
        for status in _statuses(target) if args.watch else [target.status()]:
            if args.json:
                print_json(status, one_line=args.watch)
            elif live:
                live.start()
                live.update(screen(status), refresh=True)
            else:
                out.print(screen(status), *([""] if args.watch else []), soft_wrap=False)
    finally:
        if live:
            live.stop()


def _statuses(target: PoolTarget) -> Iterator[dict[str, Any]]:
    yield target.status()
    with suppress(ClusterError):  # What we were watching has ended.
        while True:
            time.sleep(_WATCH_INTERVAL)
            yield target.status()


def drain(parser: CommandParser, *, drained: bool = True) -> None:
    """Take a GPU out of service, but let its tasks finish."""
    parser.add_positional("GPU", "An index, HOST:INDEX or a UUID.")
    parser.add_flag("--host", "NAME", "The GPU's host.")
    args = parser.parse("--run-dir", "--cluster-file")
    host, _, gpu = args.gpu.rpartition(":")
    host = host or args.host
    names = parse_gpu_list(gpu, "GPU")
    meant = PoolTarget(args.cluster_file, args.run_dir).ask(Question.DRAIN, names=names, host=host, drained=drained)[
        "gpus"
    ]
    for name, matches in zip(names, meant, strict=True):
        places = [f"{match['host']}:{match['index']}" for match in matches]
        if len(matches) != 1:
            raise InputError(
                f"GPU {name} could be {' or '.join(places[:8])}. Write it so, or give its UUID."
                if matches
                else f"The cluster has no GPU {name}{f' on {host}' if host else ''}. `gpulease status` lists them."
            )
    meaning = {"ok": "in service", "draining": "draining: its tasks finish, and it gets no more"}
    for (match,) in meant:
        say(f"GPU {match['host']}:{match['index']} is {meaning.get(match['health'], match['health'])}.")


def undrain(parser: CommandParser) -> None:
    """Put a drained or quarantined GPU back in service."""
    drain(parser, drained=False)


def report(parser: CommandParser) -> None:
    """Write one HTML page about a run or your queue, and print its path."""
    parser.add_positional(
        "RUN_DIR", "The folder of a run, ended or not (default: your queue).", Path, "folder", nargs="?"
    )
    parser.add_flag("-o --output", "FILE", "Default: report.html in that folder.", type=Path)
    args = parser.parse("--run-dir")
    run_dir = args.folder or args.run_dir
    queue = None if run_dir else control.need_queue()
    folder = queue.folder if queue else run_dir
    path = args.output or folder / "report.html"
    if path.resolve() in ((folder / JOURNAL).resolve(), (folder / FILE).resolve()):
        raise InputError(f"{path} is the run's journal or its list of jobs. Write the report to another file.")
    write_report(queue_report_data(queue.jobs) if queue else report_data(folder), path)
    say(str(path))
