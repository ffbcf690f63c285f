"""Advice from what was measured. Where the driver gave no figures, there is none on memory."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gpulease._model.events import UNOPENED_REMEDY, Try
from gpulease._model.settings import Settings
from gpulease._model.text import format_duration, format_size, plural

_GB = 10**9
_MOST_ADVICE = 10
_WORTH_SAVING = 60  # Seconds
_WORTH_KEEPING = 5  # Seconds


def by_label(tries: Iterable[Try]) -> list[tuple[str, list[Try]]]:
    """Return the tries grouped by label, the largest group first."""
    labels: dict[str, list[Try]] = {}
    for each in tries:
        labels.setdefault(each.label, []).append(each)
    return sorted(labels.items(), key=lambda item: -len(item[1]))


def advise(tries: Collection[Try]) -> list[str]:
    usable = (each for each in tries if each.result == "succeeded" and each.gpus and each.peak_gpu_memory is not None)
    advice = _remarks(tries)
    for label, measured in by_label(usable):
        if unopened := [each for each in measured if not each.peak_gpu_memory]:
            their = "its" if len(unopened) == 1 else "their"
            who = f"{plural(len(unopened), 'task')} never opened {their} GPU, such as: {unopened[0].title}."
            advice.append(f"{who} {UNOPENED_REMEDY}")
        if sharing := _advise_on_sharing([each for each in measured if each.peak_gpu_memory], label):
            advice.append(sharing)
    return advice[:_MOST_ADVICE]


def advise_on_loads(models: Iterable[Mapping[str, Any]]) -> list[str]:
    advice = []
    for model in models:
        wasted = model["loading_seconds"] * model["reloads"] / max(model["loads"], 1)
        if model["reloads"] > 1 and wasted >= max(_WORTH_KEEPING, model["working_seconds"] / 4):
            lost = format_duration(round(wasted))
            work = format_duration(round(model["working_seconds"], 1))
            advice.append(
                f"{model['name']} was loaded again {model['reloads']} times, which took {lost}, against {work} at "
                "work. If models take turns, give each a gpu_memory so that several fit on a GPU, or submit more "
                "calls at once. If calls are far apart, raise keep_warm. A crash, a timeout or a cancelled call also "
                "costs a load."
            )
    return advice[:_MOST_ADVICE]


def _remarks(tries: Iterable[Try]) -> list[str]:
    names: dict[str, dict[str, Try]] = {}
    for each in tries:
        for remark in each.remarks:
            names.setdefault(remark, {})[each.key] = each
    advice = []
    for remark, tasks in names.items():
        first, *others = tasks.values()
        like = f", like {plural(len(others), 'other')}," if others else ""
        who = f"The task {first.name}" + (f" ({first.job})" if first.job else "")
        advice.append(f"{who}{like} {remark}")
    return advice


def _advise_on_sharing(tries: list[Try], label: str) -> str:
    if not tries or any(len(each.gpus) > 1 or not each.leased_memory for each in tries):
        return ""
    if max(each.start for each in tries) - min(each.start for each in tries) < _WORTH_SAVING:
        return ""  # Had all started at once, little would be gained.
    if max(each.start - each.queued for each in tries) < _WORTH_SAVING:
        return ""  # They did not wait for GPUs.
    peak = max(each.peak_gpu_memory or 0 for each in tries)
    leased = min(each.leased_memory or 0 for each in tries)
    card = min(round((each.leased_memory or 0) / each.fraction) for each in tries)
    # A share caps its framework below its size, by more than the peak may hold of a context.
    share = math.ceil((1.1 * peak + Settings.context_memory) / _GB)
    if 2 * share * _GB > leased:
        return ""
    option = f"--gpu-memory {share}GB" if label.startswith("command") else f'gpu_memory="{share}GB"'
    return (
        f"{plural(len(tries), 'task')} ({label}) peaked at {format_size(peak)} of {format_size(leased)}: "
        f"with {option}, {card // (share * _GB)} would fit on each GPU."
    )
