"""The commands that look at GPUs and pools: `devices`, `status`, `explain` and `report`, with `drain` and `undrain`."""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpulease import __version__
from gpulease._cli.flags import CommandParser
from gpulease._cli.target import jobs_of_run
from gpulease._host.devices.discovery import discover
from gpulease._host.settings import read_settings
from gpulease._host.status import host_status
from gpulease._jobs.pools import contact
from gpulease._jobs.queue import control, home
from gpulease._jobs.results.table import verdict
from gpulease._jobs.run.folder import DEFAULT_PARENT, JOURNAL
from gpulease._jobs.run.report import queue_report_data, report_data
from gpulease._jobs.store import on_end
from gpulease._jobs.store.database import FILE, StorageError
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._jobs.store.journal import Record, read_journal
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.events import Try
from gpulease._model.messages import Question
from gpulease._model.options import parse_gpu_list
from gpulease._model.text import as_sentence, format_size, plural
from gpulease._report.output import console, notify, print_json, say, table
from gpulease._report.page import write_report
from gpulease._report.tables import headline, tables

_WATCH_INTERVAL = 1


class Target:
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
    target = Target(args.cluster_file, args.folder or args.run_dir)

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


def _statuses(target: Target) -> Iterator[dict[str, Any]]:
    yield target.status()
    with suppress(ClusterError):  # What we were watching has ended.
        while True:
            time.sleep(_WATCH_INTERVAL)
            yield target.status()


def explain(parser: CommandParser) -> None:
    """Say why a task waits."""
    parser.add_positional("KEY", "A task's key or its start, a run's line, or a job of your queue.")
    args = parser.parse("--run-dir", "--cluster-file", "--json")
    target = Target(args.cluster_file, args.run_dir)
    key = args.key
    is_line = key.isascii() and key.isdigit()
    if is_line and target.queue:
        answer = _explain_job(target, target.queue, int(key[:18]))
    elif is_line and target.run_dir:
        answer = _explain_line(target, target.run_dir, int(key[:18]))
    else:
        answer = target.ask(Question.EXPLAIN, name=f"line-{key}-" if is_line else key)
    if answer["count"] > 1:
        raise InputError(
            f"{plural(answer['count'], 'task')} match {key!r}, such as {', '.join(answer['matches'])}. Give more."
        )
    if not answer["count"] and target.queue:
        raise InputError(f"{key!r} is not a job's id. Give a number that `gpulease jobs` shows.")
    if not answer["count"]:
        why = "It may hold no job" if is_line else "It may have been released"
        raise InputError(f"The cluster knows no {'line' if is_line else 'task'} {key}. {why}.")
    if args.json:
        print_json(answer)
        return
    say(answer["verdict"], "bold")
    say(f"Task: {answer['name']}")
    if answer["asks_for"]:
        say(f"It asks for: {answer['asks_for']}")
    for host, details in answer["hosts"].items():
        say(f"{host} offers: {'; '.join(details['offers'])}")
        for obstacle in details["obstacles"]:
            say(f"  {obstacle}")
    for restart in answer.get("restarts", ()):
        moment = time.strftime("%F %X", time.localtime(restart["time"]))
        say(f"Restarted after try {restart['try']} ended at {moment}, because {restart['cause']}.")
    if answer.get("story"):
        say("So far:")
        for entry in answer["story"]:
            say(f"  {time.strftime('%X', time.localtime(entry['time']))} {entry['event']}")


def _explain_job(target: Target, queue: home.Queue, id: int) -> dict[str, Any]:
    job = queue.jobs.get(id)
    if not JobState(job["state"]).has_ended:
        return _explain_unfinished(target, queue.jobs, job, f"job-{id}-", control.obstacles(queue))
    rows = queue.database.rows("SELECT record FROM history WHERE instr(record, ?)", f'"key": "job-{id}-')
    noticed = _noticed([json.loads(text) for (text,) in rows])
    log = [f"Log: {job['log']}"] if os.path.exists(job["log"]) else []
    return _answer(id, job["command"], " ".join([verdict(job), *noticed, *log])) | {"restarts": job["restarts"]}


def _explain_unfinished(
    target: Target, jobs: Jobs, job: dict[str, Any], key: str, obstacles: Sequence[str] = ()
) -> dict[str, Any]:
    """Say why a job of a run or of the queue waits, or where it runs. `key` is the start of its key in the pool."""
    if awaited := jobs.awaited_by(job["id"]):
        names = [f"job {id}" if target.queue else jobs.get(id)["name"] for id in awaited[:3]]
        obstacles = [f"It comes after {', '.join(names)}{' and more' if awaited[3:] else ''}."]
    elif job["state"] == JobState.WAITING and job["reason"] and not obstacles:
        obstacles = [f"It {job['reason']}."]
    elif job["state"] == JobState.RUNNING or not obstacles:
        answer: dict[str, Any] = target.ask(Question.EXPLAIN, name=key)
        if answer["count"]:
            answer = answer if answer["count"] == 1 else target.ask(Question.EXPLAIN, name=answer["matches"][0])
            return answer | {"restarts": job["restarts"]}
        obstacles = [f"It waits for its turn, behind other jobs of your {'queue' if target.queue else 'run'}."]
    return _answer(job["id"], job["command"], " ".join(obstacles)) | {"restarts": job["restarts"]}


def _answer(key: int, name: str, text: str) -> dict[str, Any]:
    """Return an explanation in the broker's form, for a job that it does not have."""
    return {"count": 1, "key": str(key), "name": name, "verdict": text, "asks_for": None, "hosts": {}, "story": []}


def _explain_line(target: Target, folder: Path, line: int) -> dict[str, Any]:
    records = read_journal(folder / JOURNAL)[0] if folder.is_dir() else []
    started = next((record for record in reversed(records) if record.get("event") == "started"), {})
    line = next((first for first, last in started.get("continued", ()) if first <= line <= last), line)
    of_line = f"(name = 'line {line}' OR name LIKE 'line {line} (%')"
    jobs = jobs_of_run(folder) if contact.is_open(folder) else None
    unfinished = f"{of_line} AND state IN ('waiting', 'running') ORDER BY state != 'running', NOT is_ready, id"
    if jobs and (found := jobs.listed(unfinished)):
        if found[1:]:
            notify(f"Line {line} has {len(found):,} unfinished jobs. This is the first.")
        return _explain_unfinished(target, jobs, found[0], f"line-{line}-{started.get('run', '')}")
    if recorded := _recorded(folder, records, line):
        return recorded
    if jobs and (found := jobs.listed(f"{of_line} LIMIT 1")):
        return _answer(line, found[0]["command"], verdict(found[0]))
    return dict(target.ask(Question.EXPLAIN, name=f"line-{line}-{started.get('run', '')}"))


def _recorded(run_dir: Path, records: list[Record], line: int) -> dict[str, Any] | None:
    """Say how the line's job ended. Of several, one that failed is chosen."""
    latest = list({each.get("pass"): each for each in records if each.get("line") == line}.values())
    if not latest:
        return None
    failed = [each for each in latest if each["event"] == "failed"]
    record = failed[0] if failed else latest[-1]
    tries = [each for each in records if each.get("event") == "tried" and each.get("key", "") == record.get("key")]
    ending = f"{as_sentence(record.get('reason', 'succeeded')).rstrip('.')}."
    text = " ".join([ending, *_noticed(tries), f"Log: {run_dir / record['log']}"])
    if record.get("pass"):
        counts = f"{len(latest) - len(failed):,} of its passes succeeded, and {len(failed):,} failed."
        text = f"{counts} For {record['pass']}: {text}"
    return _answer(line, record["command"], text)


def _noticed(tries: list[Record]) -> list[str]:
    return list(dict.fromkeys(f"It {remark}" for each in tries for remark in Try.from_record(each).all_remarks))


def drain(parser: CommandParser, *, drained: bool = True) -> None:
    """Take a GPU out of service, but let its tasks finish."""
    parser.add_positional("GPU", "An index, HOST:INDEX or a UUID.")
    parser.add_flag("--host", "NAME", "The GPU's host.")
    args = parser.parse("--run-dir", "--cluster-file")
    host, _, gpu = args.gpu.rpartition(":")
    host = host or args.host
    names = parse_gpu_list(gpu, "GPU")
    meant = Target(args.cluster_file, args.run_dir).ask(Question.DRAIN, names=names, host=host, drained=drained)["gpus"]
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
