"""`gpulease explain`: the broker's answer where it has the task, and else what the list of jobs or the journal says."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpulease._cli.flags import CommandParser
from gpulease._cli.status import PoolTarget
from gpulease._cli.target import jobs_of_run
from gpulease._jobs.pools import contact
from gpulease._jobs.queue import control, home
from gpulease._jobs.results.table import verdict
from gpulease._jobs.run.folder import JOURNAL
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._jobs.store.journal import Record, read_journal
from gpulease._model.errors import InputError
from gpulease._model.events import Try
from gpulease._model.messages import Question
from gpulease._model.text import as_sentence, plural
from gpulease._report.output import notify, print_json, say


def explain(parser: CommandParser) -> None:
    """Say why a task waits."""
    parser.add_positional("KEY", "A task's key or its start, a run's line, or a job of your queue.")
    args = parser.parse("--run-dir", "--cluster-file", "--json")
    target = PoolTarget(args.cluster_file, args.run_dir)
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


def _explain_job(target: PoolTarget, queue: home.Queue, id: int) -> dict[str, Any]:
    job = queue.jobs.get(id)
    if not JobState(job["state"]).has_ended:
        return _explain_unfinished(target, queue.jobs, job, f"job-{id}-", control.obstacles(queue))
    rows = queue.database.rows("SELECT record FROM history WHERE instr(record, ?)", f'"key": "job-{id}-')
    noticed = _noticed([json.loads(text) for (text,) in rows])
    log = [f"Log: {job['log']}"] if os.path.exists(job["log"]) else []
    return _answer(id, job["command"], " ".join([verdict(job), *noticed, *log])) | {"restarts": job["restarts"]}


def _explain_unfinished(
    target: PoolTarget, jobs: Jobs, job: dict[str, Any], key: str, obstacles: Sequence[str] = ()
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


def _explain_line(target: PoolTarget, folder: Path, line: int) -> dict[str, Any]:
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
