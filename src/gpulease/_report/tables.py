"""A cluster's status as tables, for terminals and notebooks alike."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from gpulease._model.events import JobName
from gpulease._model.gpu import Outsider
from gpulease._model.text import format_duration, plain, plural

Table = tuple[Sequence[str], list[list[str]]]

_MOST_HOLDERS = 3


class Status(dict[str, Any]):
    """What `gpulease status --json` prints. A notebook shows it as tables."""

    __module__ = "gpulease"

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            style = "text-align: left; white-space: pre-line"
            inner = "".join(f'<{tag} style="{style}">{html.escape(plain(cell))}</{tag}>' for cell in cells)
            return f"<tr>{inner}</tr>"

        contents = (row("th", names) + "".join(row("td", cells) for cells in rows) for names, rows in tables(self))
        body = "".join(f"<table>{rows}</table>" for rows in contents)
        # The class keeps Jupyter from reading dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{headline(self)}</p>{body}</div>'


def headline(status: Mapping[str, Any]) -> str:
    gpus = plural(len(status["gpus"]), "GPU")
    if not status["scheduler"]:
        return f"You have no run going on here, and no queue running. This host has {gpus}."
    counts = (f"{status[name]:,} {name}" for name in ("running", "waiting", "succeeded", "failed"))
    return f"{gpus} on {plural(status['workers'], 'worker')}: {', '.join(counts)}"


def tables(status: Mapping[str, Any]) -> list[Table]:
    several_hosts = len({gpu["host"] for gpu in status["gpus"]}) > 1
    gpus = []
    for gpu in status["gpus"]:
        name = f"{gpu['host']}:{gpu['index']}" if several_hosts else str(gpu["index"])
        model = gpu["model"].removeprefix("NVIDIA ") + (" (simulated)" if gpu["simulated"] else "")
        sizes = f"{_gigabytes(gpu['leased'])}/{_gigabytes(gpu['memory'])}"
        leased = sizes if gpu["memory"] else f"{gpu['leased_fraction']:.0%}"
        load = "-" if gpu["utilisation"] is None else f"{gpu['utilisation']}%"
        gpus.append([name, model, leased, _gigabytes(gpu["used"]), load, "\n".join(remarks_on(gpu)) or "free"])
    queue = [[count_of(group), group["asks_for"], group["reason"]] for group in status["queue"]]
    models = []
    for model in status["models"]:
        copies, loads, calls = (f"{model[name]:,}" for name in ("copies", "loads", "calls"))
        loading, working = (format_duration(round(model[name], 1)) for name in ("loading_seconds", "working_seconds"))
        models.append([model["name"], copies, loads, loading, calls, working])
    others = [
        [_who(each), f"{each['tasks']:,}", str(each["gpus"]), format_duration(round(each["seconds"]))]
        for each in status.get("others_waiting", ())
    ]
    all_tables = (
        (("GPU", "Model", "Leased GB", "Used", "Load", "Holders and health"), gpus),
        (("Tasks", "Ask for", "Waiting for"), queue),
        (("Others who wait", "Tasks", "GPUs each", "For"), others),
        (("Loaded model", "Copies", "Loads", "Loading", "Calls", "At work"), models),
        (("Advice",), [[text] for text in status["advice"]]),
    )
    return [(headings, rows) for headings, rows in all_tables if rows]


def _gigabytes(size: int | None) -> str:
    return "-" if size is None else f"{round(size / 10**9, 1):g}"


def _who(other: Mapping[str, Any]) -> str:
    return f"{other['user']}, pid {other['pid']}" + (", frozen" if other["frozen"] else "")


def count_of(group: Mapping[str, Any]) -> str:
    """Say how many tasks wait, and which job is the first."""
    first = f", first {_shortened(JobName(**group['job']).describe())}" if group.get("job") else ""
    return f"{group['count']:,}{first}"


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return f"{name[:57]}..." if len(name) > 60 else name


def remarks_on(gpu: Mapping[str, Any]) -> list[str]:
    """Say what is wrong with a GPU, and who has it."""
    holders = gpu["holders"]
    remarks = [] if gpu["health"] == "ok" else [gpu["health"]]
    if other := gpu.get("held_by"):
        remarks.append(f"{_who(other)} ({format_duration(round(other['seconds']))})")
    if gpu["outside_memory"]:
        remarks.append(f"outsiders hold {_gigabytes(gpu['outside_memory'])} GB")
    outsiders = gpu.get("outsiders", [])
    remarks += (Outsider(**each).describe() for each in outsiders[:_MOST_HOLDERS])
    for holder in holders[:_MOST_HOLDERS]:
        job = f"{_shortened(JobName(**holder['job']).describe())}: " if holder.get("job") else ""
        remarks.append(f"{job}{_shortened(holder['name'])} ({format_duration(round(holder['seconds']))})")
    if len(holders) > _MOST_HOLDERS:
        remarks.append(f"and {len(holders) - _MOST_HOLDERS} more")
    if gpu.get("unused_seconds"):
        remarks.append(f"unused for {format_duration(round(gpu['unused_seconds']))}")
    for each in gpu["loaded"]:
        remarks.append(f"{each['name']}: {'loaded, idle' if each['state'] == 'idle' else each['state']}")
    return remarks
