"""`gpulease status`, `explain`, `drain` and `undrain`."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.text import Text

from gpulease._cli.host import host_status
from gpulease._cli.output import notify, out, print_json, say, table
from gpulease._cli.queue import control
from gpulease._cli.queue.manage import verdict as verdict_on
from gpulease._dask.client.cluster_file import ClusterFile
from gpulease._dask.client.connect import ask_once
from gpulease._dask.client.queries import as_lists
from gpulease._jobs.plan.journal import Record, read_journal
from gpulease._jobs.queue import home
from gpulease._jobs.run.folder import CLUSTER_FILE, DEFAULT_PARENT, JOURNAL
from gpulease._jobs.store.jobs import State
from gpulease._model.errors import ClusterError, InputError
from gpulease._model.messages import Question
from gpulease._model.options import parse_gpu_list
from gpulease._model.settings import load_settings
from gpulease._model.text import as_sentence
from gpulease._model.tries import Try
from gpulease._model.units import plural
from gpulease._report.tables import headline, tables

_WATCH_INTERVAL = 1


class Target:
    """A running cluster: the one of a cluster file, of a run's folder, of the only run here, or of the queue."""

    def __init__(self, cluster_file: Path | None, run_dir: Path | None) -> None:
        if cluster_file and run_dir:
            raise InputError("Give a cluster file or a run's folder, not both.")
        self.run_dir = run_dir or (None if cluster_file else _run_here())
        self.queue = None if cluster_file or self.run_dir else control.find_queue()
        folder = self.run_dir or (self.queue.folder if self.queue and self.queue.is_running else None)
        self._path = cluster_file or (folder and folder / CLUSTER_FILE)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = self.ask(Question.STATUS) if self._path else host_status(load_settings())
        if self.queue:
            if "cluster-file" not in self.queue.database.note(home.POOL, {}):  # The cluster has only some of them.
                counts = self.queue.jobs.counts()
                status |= {name: counts[State(name)] for name in ("succeeded", "failed")}
                status["waiting"] = max(0, counts[State.WAITING] + counts[State.RUNNING] - status["running"])
            status["advice"] += [*control.obstacles(self.queue), *self.queue.database.note(home.WARNINGS, ())]
        return status

    def ask(self, question: Question, **arguments: Any) -> Any:
        if not self._path:
            raise InputError(
                f"No run is going on in {DEFAULT_PARENT}, and your queue does not run. "
                "Give --run-dir DIR, or --cluster-file FILE."
            )
        if self.queue:
            if engine := self.queue.other_version():
                raise ClusterError(f"Only gpulease {engine['version']} can ask your queue that, until it is replaced.")
            control.wait_until_up(self.queue)
        over = f"No run is going on in {self.run_dir}. For one that has ended, use: gpulease report {self.run_dir}"
        if self.run_dir and not self._path.exists():
            raise ClusterError(over)
        found = ClusterFile.read(self._path)
        try:
            if not (problem := found.problem()):
                return as_lists(asyncio.run(ask_once(found, question, **arguments)))
        except OSError:
            problem = "the scheduler has gone away"
        raise ClusterError(over if self.run_dir else f"Cannot use {self._path}: {problem}.")


def _run_here() -> Path | None:
    """Colleagues may have runs in the same folder."""
    own = []
    for path in DEFAULT_PARENT.glob(f"*/{CLUSTER_FILE}"):
        with suppress(OSError, InputError):
            if path.stat().st_uid == os.geteuid() and not ClusterFile.read(path).problem():
                own.append(path.parent)
    if own[1:]:
        raise InputError(
            f"Several runs are going on ({', '.join(map(str, own))}). Give --run-dir DIR, or --cluster-file FILE."
        )
    return own[0] if own else None


def show_status(target: Target, *, watch: bool, as_json: bool) -> None:
    def screen(status: dict[str, Any]) -> Group:
        spaced = (part for each in tables(status) for part in ("", table(*each)))
        dashboard = ("", Text(f"Dashboard: {status['dashboard']}")) if status["dashboard"] else ()
        return Group(Text(headline(status), "bold"), *spaced, *dashboard)

    live = Live(console=out, auto_refresh=False) if watch and out.is_interactive and not as_json else None
    try:
        for status in _statuses(target) if watch else [target.status()]:
            if as_json:
                print_json(status, one_line=watch)
            elif live:
                live.start()
                live.update(screen(status), refresh=True)
            else:
                out.print(screen(status), *([""] if watch else []), soft_wrap=False)
    finally:
        if live:
            live.stop()


def _statuses(target: Target) -> Iterator[dict[str, Any]]:
    yield target.status()
    with suppress(ClusterError):  # What we were watching has ended.
        while True:
            time.sleep(_WATCH_INTERVAL)
            yield target.status()


def show_explanation(target: Target, key: str, *, as_json: bool) -> None:
    is_line = key.isascii() and key.isdigit()
    if is_line:
        answer = _explain_job(target, target.queue, int(key[:18])) if target.queue else _explain_line(target, int(key))
    else:
        answer = target.ask(Question.EXPLAIN, name=key)
    if answer["count"] > 1:
        raise InputError(
            f"{plural(answer['count'], 'task')} match {key!r}, such as {', '.join(answer['matches'])}. Give more."
        )
    if not answer["count"] and target.queue:
        raise InputError(f"{key!r} is not a job's id. Give a number that `gpulease jobs` shows.")
    if not answer["count"]:
        why = "It holds no job, or its job still waits for earlier ones" if is_line else "It may have been released"
        raise InputError(f"The cluster knows no {'line' if is_line else 'task'} {key}. {why}.")
    if as_json:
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
    if answer.get("story"):
        say("So far:")
        for entry in answer["story"]:
            say(f"  {time.strftime('%X', time.localtime(entry['time']))} {entry['event']}")


def _explain_job(target: Target, queue: home.Queue, id: int) -> dict[str, Any]:
    job = queue.jobs.get(id)
    if State(job["state"]).has_ended:
        rows = queue.database.rows("SELECT record FROM history WHERE instr(record, ?)", f'"key": "job-{id}-')
        noticed = _noticed([json.loads(text) for (text,) in rows])
        reasons = [verdict_on(job), *noticed, f"Log: {job['log']}" if os.path.exists(job["log"]) else ""]
    elif awaited := queue.jobs.awaited_by(id):
        reasons = [f"It comes after job {', '.join(map(str, awaited[:3]))}{' and more' if awaited[3:] else ''}."]
    elif job["state"] == State.RUNNING or not (reasons := control.obstacles(queue)):
        answer: dict[str, Any] = target.ask(Question.EXPLAIN, name=f"job-{id}-")
        if answer["count"] == 1:
            return answer
        reasons = ["It waits for its turn, behind other jobs of your queue."]
    return _answer(id, job["command"], " ".join(reasons).strip())


def _answer(key: int, name: str, verdict: str) -> dict[str, Any]:
    """In the scheduler's form, for a job that it does not have."""
    return {"count": 1, "key": str(key), "name": name, "verdict": verdict, "asks_for": None, "hosts": {}, "story": []}


def _explain_line(target: Target, line: int) -> dict[str, Any]:
    records = read_journal(target.run_dir / JOURNAL)[0] if target.run_dir and target.run_dir.is_dir() else []
    started = next((record for record in reversed(records) if record.get("event") == "started"), {})
    line = next((first for first, last in started.get("continued", ()) if first <= line <= last), line)
    recorded = target.run_dir and _recorded(target.run_dir, records, line)
    try:
        answer: dict[str, Any] = target.ask(Question.EXPLAIN, name=f"line-{line}-{started.get('run', '')}")
        if answer["count"] > 1 and started:
            notify(f"Line {line} has {answer['count']:,} jobs in the cluster. This is the first.")
            answer = target.ask(Question.EXPLAIN, name=answer["matches"][0])
    except ClusterError:
        if not recorded:
            raise
        return recorded
    return recorded if recorded and not answer["count"] else answer


def _recorded(run_dir: Path, records: list[Record], line: int) -> dict[str, Any] | None:
    """How its job ended; of several, one that failed."""
    latest = list({each.get("pass"): each for each in records if each.get("line") == line}.values())
    if not latest:
        return None
    failed = [each for each in latest if each["event"] == "failed"]
    record = failed[0] if failed else latest[-1]
    tries = [each for each in records if each.get("event") == "tried" and each.get("key", "") == record.get("key")]
    ending = f"{as_sentence(record.get('reason', 'succeeded')).rstrip('.')}."
    verdict = " ".join([ending, *_noticed(tries), f"Log: {run_dir / record['log']}"])
    if record.get("pass"):
        counts = f"{len(latest) - len(failed):,} of its passes succeeded, and {len(failed):,} failed."
        verdict = f"{counts} For {record['pass']}: {verdict}"
    return _answer(line, record["command"], verdict)


def _noticed(tries: list[Record]) -> list[str]:
    return list(dict.fromkeys(f"It {remark}" for each in tries for remark in Try.from_record(each).noticed))


def set_drained(target: Target, gpu: str, host: str | None, *, drained: bool) -> None:
    if ":" in gpu:
        host, _, gpu = gpu.rpartition(":")
    names = parse_gpu_list(gpu, "GPU")
    meant = target.ask(Question.DRAIN, names=names, host=host, drained=drained)["gpus"]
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
