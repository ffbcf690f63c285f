"""A report from a run's folder."""

from pathlib import Path
from typing import Any

from gpulease._batch.folder import JOURNAL
from gpulease._batch.journal import command_of, read_journal
from gpulease._batch.plan import place
from gpulease._child.shell import last_lines, read_tail
from gpulease._model.errors import InputError
from gpulease._model.text import as_sentence, without_colour
from gpulease._model.tries import Try
from gpulease._report import page

_MOST_LOGS_READ = 10_000


def report_data(folder: Path) -> dict[str, Any]:
    records, _ = read_journal(folder / JOURNAL)
    if not records:
        raise InputError(f"{folder} holds no run. Give the folder that `gpulease run` named.")
    gpus: dict[str, dict[str, Any]] = {}
    lanes: dict[tuple[str, int, str], str] = {}
    renamed: dict[str, str] = {}
    tries, endings, title = [], {}, ""
    for record in records:
        match record.get("event"):
            case "started":
                title = f"gpulease run {record['file']}"
            case "gpu":
                # Simulated GPUs get new UUIDs in each resumed run, and should still keep their lanes.
                gpu = record["gpu"]
                lane = gpu["host"], gpu["index"], "" if gpu["simulated"] else gpu["uuid"]
                renamed[gpu["uuid"]] = lanes.setdefault(lane, gpu["uuid"])
                gpus.setdefault(renamed[gpu["uuid"]], gpu)
            case "tried":
                tries.append(Try.from_record(record | {"gpus": [renamed.get(uuid, uuid) for uuid in record["gpus"]]}))
            case "succeeded" | "failed":
                endings[command_of(record)] = record
    failed = [record for record in endings.values() if record["event"] == "failed"]
    failures = page.equal_once(
        (
            f"Line {place(record['line'], record.get('pass', ''))}: {record['command'][:1000]}",
            f"{as_sentence(record['reason'])}\n{without_colour(last_lines(read_tail(str(folder / record['log']))))}",
        )
        for record in failed[:_MOST_LOGS_READ]
    )
    counts = {"succeeded": len(endings) - len(failed), "failed": len(failed)}
    ordered = sorted(gpus.values(), key=lambda gpu: (gpu["host"], gpu["index"]))
    return page.page_data(title, ordered, tries, failures=failures, counts=counts)
