"""The data of a report, read from a run's folder or from the queue's jobs."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from gpulease._host.child.shell import last_lines, read_tail
from gpulease._jobs.plan.plan import place
from gpulease._jobs.results.table import mixed_versions, parameter_table
from gpulease._jobs.run.folder import JOURNAL
from gpulease._jobs.run.resume import UNDONE
from gpulease._jobs.store.database import FILE, Database
from gpulease._jobs.store.jobs import Jobs, JobState
from gpulease._jobs.store.journal import Record, identity_of, read_journal
from gpulease._model.errors import GPULeaseError, InputError
from gpulease._model.events import Try
from gpulease._model.text import as_sentence, without_colour
from gpulease._report import page

_MOST_LOGS_READ = 10_000
_MOST_OUTSIDERS = 100


def report_data(folder: Path) -> dict[str, Any]:
    records, _ = read_journal(folder / JOURNAL)
    if not records:
        raise InputError(f"{folder} holds no run. Give the folder that `gpulease run` named.")
    titles = [f"gpulease run {record['file']}" for record in records if record.get("event") == "started"]
    endings: dict[tuple[str, int, str], Record] = {}
    for record in records:
        if record.get("event") in ("succeeded", "failed"):
            endings[identity_of(record)] = record
        elif record.get("event") == UNDONE:
            endings.pop(tuple(record["job"]), None)
    failed = [
        (f"Line {place(each['line'], each.get('pass', ''))}", each | {"log": str(folder / each["log"])})
        for each in endings.values()
        if each["event"] == "failed"
    ]
    data = _page_data("".join(titles[-1:]), records, len(endings) - len(failed), failed)
    with suppress(GPULeaseError):  # The journal alone is enough for the rest.
        if (folder / FILE).exists():
            with closing(Database(folder.absolute(), durable=False)) as database:
                return _with_parameters(data, Jobs(database))
    return data


def queue_report_data(jobs: Jobs) -> dict[str, Any]:
    records = [json.loads(text) for (text,) in jobs.database.rows("SELECT record FROM history ORDER BY rowid")]
    failed = [(f"Job {job['id']} {job['name']}".strip(), job) for job in jobs.listed("state = 'failed' ORDER BY id")]
    return _with_parameters(_page_data("gpulease queue", records, jobs.counts()[JobState.SUCCEEDED], failed), jobs)


def _with_parameters(data: dict[str, Any], jobs: Jobs) -> dict[str, Any]:
    swept = jobs.listed("json_type(details, '$.params') = 'object' ORDER BY id")
    return data | {"jobs": parameter_table(swept), "advice": [*mixed_versions(jobs), *data["advice"]]}


def _page_data(
    title: str, records: Sequence[Record], succeeded: int, failed: Sequence[tuple[str, Record]]
) -> dict[str, Any]:
    gpus: dict[str, dict[str, Any]] = {}
    lanes: dict[tuple[str, int, str], str] = {}
    renamed: dict[str, str] = {}
    tries = []
    for record in records:
        match record.get("event"):
            case "gpu":
                # Simulated GPUs get new UUIDs in each resumed run, and should still keep their lanes.
                gpu = record["gpu"]
                lane = gpu["host"], gpu["index"], "" if gpu["simulated"] else gpu["uuid"]
                renamed[gpu["uuid"]] = lanes.setdefault(lane, gpu["uuid"])
                gpus.setdefault(renamed[gpu["uuid"]], gpu)
            case "tried":
                tries.append(Try.from_record(record | {"gpus": [renamed.get(uuid, uuid) for uuid in record["gpus"]]}))
    failures = page.equal_once(
        (
            f"{name}: {record['command'][:1000]}",
            f"{as_sentence(record['reason'])}\n{without_colour(last_lines(read_tail(record['log'])))}",
        )
        for name, record in failed[:_MOST_LOGS_READ]
    )
    counts = {"succeeded": succeeded, "failed": len(failed)}
    ordered = sorted(gpus.values(), key=lambda gpu: (gpu["host"], gpu["index"]))
    outsiders = list(dict.fromkeys(each["who"] for each in records if each.get("event") == "outsider"))
    return page.page_data(
        title, ordered, tries, failures=failures, counts=counts, outsiders=outsiders[-_MOST_OUTSIDERS:]
    )
