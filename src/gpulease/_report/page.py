"""The one HTML page: a report when its data is inside it, and the dashboard when it fetches that."""

import json
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from gpulease._model.errors import InputError
from gpulease._model.events import Try
from gpulease._model.text import plain
from gpulease._report.advice import advise, advise_on_loads, by_label

_MOST_FAILURES = 200
_MOST_LABELS = 50


def page_data(
    title: str,
    gpus: Sequence[Mapping[str, Any]],
    tries: Sequence[Try],
    models: Sequence[Mapping[str, Any]] = (),
    **extra: object,
) -> dict[str, Any]:
    lanes = {gpu["uuid"]: number for number, gpu in enumerate(gpus)}
    names: dict[str, int] = {}
    origin = min((each.start for each in tries), default=0)
    rows = []
    for each in tries:
        start = round(each.start - origin, 3)
        end = round(each.end - origin, 3)
        for uuid in each.gpus:
            if uuid in lanes:
                name = names.setdefault(each.title, len(names))
                rows.append([lanes[uuid], start, end, each.fraction, each.result, name, round(each.load, 3)])
    counts = {result: sum(each.result == result for each in tries) for result in ("succeeded", "failed", "stopped")}
    return {
        "title": title,
        "origin": origin,
        "gpus": list(gpus),
        "names": list(names),
        "rows": rows,
        "counts": counts,
        "failures": equal_once((each.title, each.detail) for each in tries if each.result == "failed"),
        "sorts": _label_rows(tries),
        "models": list(models),
        "advice": advise_on_loads(models) + advise(tries),
        **extra,
    }


def equal_once(failures: Iterable[tuple[str, str]]) -> list[list[Any]]:
    """Return a row for each distinct failure text: the first name that has it, the text, and its count."""
    rows: dict[str, list[Any]] = {}
    for name, text in failures:
        rows.setdefault(text, [name, text, 0])[2] += 1
    return list(rows.values())[:_MOST_FAILURES]


def _label_rows(tries: Sequence[Try]) -> list[dict[str, Any]]:
    rows = []
    for label, alike in by_label(each for each in tries if each.result != "running")[:_MOST_LABELS]:
        waits = sorted(max(0, each.start - each.queued) for each in alike)
        peaks = [each.peak_gpu_memory for each in alike if each.peak_gpu_memory is not None]
        rows.append(
            {
                "sort": label,
                "count": len(alike),
                "median_wait": waits[len(waits) // 2],
                "longest_wait": waits[-1],
                "leased": max(each.leased_memory or 0 for each in alike),
                "peak": max(peaks, default=None),
                "asked_ram": max(each.asked_ram for each in alike),
                "peak_ram": max(each.peak_ram for each in alike),
            }
        )
    return rows


def _readable(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _readable(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_readable(each) for each in value]
    return plain(value) if isinstance(value, str) else value


def to_json(data: dict[str, Any]) -> str:
    # With no "<" left, nothing in it can end the script element that holds it.
    readable = {name: value if name == "rows" else _readable(value) for name, value in data.items()}
    return json.dumps(readable, separators=(",", ":")).replace("<", "\\u003c")


def render(data: dict[str, Any] | None) -> str:
    template = resources.files(__package__).joinpath("page.html").read_text()
    return template.replace("DATA_GOES_HERE", to_json(data) if data else "null")


def write_report(data: dict[str, Any], path: Path) -> None:
    try:
        path.write_text(render(data), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write the report {path}: {error.strerror}.") from None
